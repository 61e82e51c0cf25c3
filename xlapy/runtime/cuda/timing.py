"""Times a program on the device, with a cold cache."""

import statistics
from collections.abc import Callable

from xlapy.runtime.array import Block
from xlapy.runtime.cuda.driver import CudaBlock, check, cu, gpu
from xlapy.runtime.executable import Runner

TRIALS = 7


class Part(CudaBlock):
    """Some bytes of another block."""

    __slots__ = ("whole",)

    def __init__(self, whole: Block, offset: int) -> None:
        self.whole, self.address, self.gpu = whole, whole.address + offset, gpu()

    def __del__(self) -> None:  # type: ignore[override]
        """The bytes are not its own to free."""


def device_seconds(launch: Callable[[], object]) -> float:
    stream = gpu().activate().stream
    start, stop = events = [check(cu.cuEventCreate(0)) for _ in range(2)]
    check(cu.cuEventRecord(start, stream))
    launch()
    check(cu.cuEventRecord(stop, stream))
    check(cu.cuEventSynchronize(stop))
    seconds = float(check(cu.cuEventElapsedTime(start, stop))) / 1e3
    for event in events:
        check(cu.cuEventDestroy(event))
    return seconds


def cold_seconds(runner: Runner, blocks: list[Block], flush: Callable[[], None]) -> float:
    """The median of some runs. `flush` also keeps the device busy until each has been queued."""
    times = []
    for _ in range(TRIALS):
        flush()
        times.append(device_seconds(lambda: runner.execute(blocks)))
    return statistics.median(times)
