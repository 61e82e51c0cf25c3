"""The time that a kernel takes: a launch, plus whichever resource it runs out of first.

>>> from xlapy.device import H100
>>> copy = KernelWork(1, 65536, 128, 32, 20, 1, 0, memory_bytes=3e8, l2_bytes=3e8, cache_lines=32)
>>> round(estimate(copy, H100) * 1e6)
106

Pass another function as `Options(cost_model=...)` to steer fusion and the choice of plans.

XLA counterpart: GpuPerformanceModel, which has no term for occupancy or latency.
"""

from xlapy.device import DeviceDescription
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.work import KernelWork

OVERLAP = 0.95  # How much of the other resources' time hides behind the scarcest one's.
DEPENDENT_ISSUE_CLOCKS = 3  # Between two instructions of one GPU thread.
BARRIER_CLOCKS = 200  # With the shuffles before it.
MAX_RESIDENT_BLOCKS = 32
FILL_ROUND_TRIPS = 3
SECONDS_A_BLOCK = 0.5e-9


def resident_blocks(work: KernelWork, device: DeviceDescription) -> int:
    """Occupancy: how many blocks one processor holds at a time."""
    by_registers = device.registers_per_processor // (work.registers * work.threads)
    by_threads = device.threads_per_processor // work.threads
    by_shared = device.shared_bytes_per_processor // (work.shared_bytes + 1024)
    return max(1, min(by_registers, by_threads, by_shared, MAX_RESIDENT_BLOCKS))


def is_one_wave(work: KernelWork, device: DeviceDescription) -> bool:
    return work.blocks <= device.processors * resident_blocks(work, device)


def leaves_room(work: KernelWork, device: DeviceDescription) -> bool:
    """Whether all its blocks fit beside those of another kernel, so that it can start early."""
    return is_one_wave(work, device) and resident_blocks(work, device) > 1


def bounds(work: KernelWork, device: DeviceDescription) -> dict[str, float]:
    """The time that each resource would need if it were the only one."""
    blocks = ceil_div(work.blocks, device.processors)  # On the busiest processor.
    times = {
        "memory": work.memory_bytes / device.memory_bandwidth,
        "l2": work.l2_bytes / work.blocks * blocks * device.processors / device.l2_bandwidth,
        "l1": work.cache_lines * blocks / device.clock,
        "compute": work.flops
        * work.threads
        * blocks
        / device.instructions_per_clock
        / device.clock,
    }
    if device.is_gpu:
        times["tensor"] = work.tensor_products * blocks / device.tensor_rate / device.clock
        # Blocks run in waves, and a wave lasts as long as one thread, however idle the rest is.
        clocks = work.flops * DEPENDENT_ISSUE_CLOCKS + work.barriers * BARRIER_CLOCKS
        waves = max(1, blocks / resident_blocks(work, device))
        times["latency"] = waves * (
            work.round_trips * device.memory_latency + clocks / device.clock
        )
    return times


def estimate(work: KernelWork, device: DeviceDescription) -> float:
    times = bounds(work, device).values()
    fixed = work.launches * device.launch_cost
    if device.is_gpu:  # The first wave cannot start all at once.
        fixed += min(work.blocks, device.processors * 8) * SECONDS_A_BLOCK
    if work.shared_bytes:
        # A pipeline fills and drains in each block, which only the blocks beside it can hide.
        blocks = ceil_div(work.blocks, device.processors)
        fixed += (
            blocks * FILL_ROUND_TRIPS * device.memory_latency / resident_blocks(work, device) ** 2
        )
    return fixed + OVERLAP * max(times) + (1 - OVERLAP) * sum(times)
