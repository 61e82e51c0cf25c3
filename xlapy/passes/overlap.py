"""Dependent launch: lets a short kernel start while the one before it is still running.

    release_next_kernel()        the next one may start, too
    prefetch(cache, ...)         arguments are fetched into L2 meanwhile
    w = load(weights, ...)       and what is not being written, into registers
    wait_for_earlier_kernels()

That hides the launch and the first trip to memory, which are most of a short kernel's time.

XLA counterpart: programmatic dependent launch (PDL).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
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


def arguments(entry: Computation) -> set[Instruction]:
    found = set(entry.parameters)
    for x in entry.post_order():
        if isinstance(x.op, ops.GetTupleElement) and x.operands[0] in found:
            found.add(x)
    return found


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
    # A kernel of several waves fetches the start of a large operand, if it has to wait at all.
    most = device.l2_size // 8 if is_resident else math.inf if None in inputs.values() else 0
    prefetched = {
        x: min(x.array.nbytes, device.l2_size // 3)
        for x, is_settled in inputs.items()
        if is_settled is not None and x not in preloaded
        if FEWEST_PREFETCHED_BYTES <= x.array.nbytes <= most and is_read_whole(x, accesses)
    }
    blocks = estimate.work.blocks if is_resident else device.processors
    return Overlap(settled, preloaded, prefetched, blocks, is_resident)
