"""Dependent launch: lets a short kernel start while the one before it is still running.

    release_next_kernel()        the next one may start, too
    prefetch(cache, ...)         arguments are fetched into L2 meanwhile
    w = load(weights, ...)       and what is not being written, into registers
    wait_for_earlier_kernels()

That hides the launch and the first trip to memory, which are most of a short kernel's time.

XLA counterpart: programmatic dependent launch (PDL).
"""

from collections.abc import Mapping
from typing import NamedTuple

from xlapy.device import DeviceDescription
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.accesses import Accesses
from xlapy.passes.fusion.cost_model import is_one_wave
from xlapy.passes.fusion.planner import Estimate
from xlapy.passes.fusion.work import is_read_whole, preloadable

LONGEST_LAUNCHES = 30  # A longer kernel gains too little for the freedom that its loads lose.
FEWEST_PREFETCHED_BYTES = 1 << 10


class Overlap(NamedTuple):
    settled: list[Instruction]  # The inputs that no earlier kernel writes.
    preloaded: list[Instruction]
    prefetched: dict[Instruction, int]  # How many bytes of each.
    prefetching_blocks: int
    releases: bool


def plan_overlap(
    accesses: Accesses,
    inputs: Mapping[Instruction, bool | None],
    estimate: Estimate,
    device: DeviceDescription,
) -> Overlap | None:
    """An input is `True` if no earlier kernel writes it, and `False` for any other argument."""
    if not device.is_hopper or estimate.seconds > LONGEST_LAUNCHES * device.launch_cost:
        return None
    # Blocks that wait would take the places of those of a second wave.
    is_resident = is_one_wave(estimate.work, device)
    settled = [x for x, is_settled in inputs.items() if is_settled]
    preloaded = preloadable(accesses, settled) if is_resident else []
    most = device.l2_size // 3

    def is_wanted(x: Instruction) -> bool:
        if is_resident:
            return FEWEST_PREFETCHED_BYTES <= x.array.nbytes <= device.l2_size // 8
        # A kernel of several waves fetches the start of a large operand, if it has to wait at all.
        return x.array.nbytes > most and x in settled and None in inputs.values()

    given = (x for x in inputs if inputs[x] is not None and x not in preloaded and is_wanted(x))
    prefetched = {x: min(x.array.nbytes, most) for x in given if is_read_whole(x, accesses)}
    blocks = estimate.work.blocks if is_resident else device.processors
    return Overlap(settled, preloaded, prefetched, blocks, is_resident)
