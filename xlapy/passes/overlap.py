"""Dependent launch: lets a short kernel start while the one before it is still running.

    release_next_kernel()        the next one may start, too
    prefetch(cache, ...)         arguments are fetched into L2 meanwhile
    w = load(weights, ...)       and what no kernel writes, into registers
    wait_for_earlier_kernels()

That hides the launch and the first trip to memory, which are most of a short kernel's time.

XLA counterpart: programmatic dependent launch (PDL).
"""

from collections.abc import Mapping
from typing import NamedTuple

from xlapy.device import DeviceDescription
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.accesses import Accesses
from xlapy.passes.fusion.cost_model import resident_blocks
from xlapy.passes.fusion.dot_plan import DotPlan
from xlapy.passes.fusion.planner import Estimate
from xlapy.passes.fusion.reads import is_fixed
from xlapy.passes.fusion.work import extent, is_read_whole

LONGEST_LAUNCHES = 30  # A longer kernel gains too little for the freedom that its loads lose.
FEWEST_PREFETCHED_BYTES = 1 << 10
MOST_PRELOADED = 96  # Registers.


class Overlap(NamedTuple):
    settled: list[Instruction]  # The inputs that no kernel writes.
    preloaded: list[Instruction]
    prefetched: list[Instruction]
    releases: bool


def plan_overlap(
    accesses: Accesses,
    inputs: Mapping[Instruction, bool | None],
    estimate: Estimate,
    device: DeviceDescription,
) -> Overlap | None:
    """An input is `True` if no kernel writes it, and `False` if it is an argument that one does."""
    if not device.is_hopper or estimate.seconds > LONGEST_LAUNCHES * device.launch_cost:
        return None
    # Blocks that wait would take the places of those of a second wave.
    work = estimate.work
    is_one_wave = work.blocks <= device.processors * resident_blocks(work, device)
    settled = [x for x, is_settled in inputs.items() if is_settled]
    fixed = [x for x in settled if all(map(is_fixed, accesses.loads.get(x, ())))]
    held = sum(extent(i)[0] * x.array.dtype.bits for x in fixed for i in accesses.loads.get(x, ()))
    # Before a product's long sweep, the operands of its epilogue would only take up registers.
    is_long = isinstance(accesses.plan, DotPlan) or accesses.nest is not None
    preloaded = fixed if is_one_wave and not is_long and held <= 32 * MOST_PRELOADED else []
    prefetched = [
        x
        for x, is_settled in inputs.items()
        if is_settled is not None and x not in preloaded
        if FEWEST_PREFETCHED_BYTES <= x.array.nbytes <= device.l2_size // 8
        if is_one_wave and is_read_whole(x, accesses)
    ]
    return Overlap(settled, preloaded, prefetched, is_one_wave)
