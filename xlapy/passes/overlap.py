"""Dependent launch: lets a short kernel start while the one before it is still running.

    release_next_kernel()        the next one may start, too
    prefetch(weights, ...)       what no kernel writes is fetched into L2 meanwhile
    wait_for_earlier_kernels()

That hides the launch and the first trip to memory, which are most of a short kernel's time.

XLA counterpart: programmatic dependent launch (PDL).
"""

from typing import NamedTuple

from xlapy.device import DeviceDescription
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.accesses import Accesses
from xlapy.passes.fusion.cost_model import resident_blocks
from xlapy.passes.fusion.planner import Estimate
from xlapy.passes.fusion.work import is_read_whole

LONGEST_LAUNCHES = 30  # A longer kernel gains too little for the freedom that its loads lose.
FEWEST_PREFETCHED_BYTES = 1 << 10


class Overlap(NamedTuple):
    settled: list[Instruction]  # The inputs that no kernel writes.
    prefetched: list[Instruction]
    releases: bool


def plan_overlap(
    accesses: Accesses, settled: list[Instruction], estimate: Estimate, device: DeviceDescription
) -> Overlap | None:
    if not device.is_hopper or estimate.seconds > LONGEST_LAUNCHES * device.launch_cost:
        return None
    # Blocks that wait would take the places of those of a second wave.
    work = estimate.work
    is_one_wave = work.blocks <= device.processors * resident_blocks(work, device)
    prefetched = [
        x
        for x in settled
        if FEWEST_PREFETCHED_BYTES <= x.array.nbytes <= device.l2_size // 8
        if is_one_wave and is_read_whole(x, accesses)
    ]
    return Overlap(settled, prefetched, is_one_wave)
