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


def cold_seconds(runner: Runner, blocks: list[Block], flush: Callable[[], None]) -> float:
    """The median of some runs. `flush` also keeps the device busy until each has been queued."""
    stream, times = gpu().activate().stream, []
    start, stop = (check(cu.cuEventCreate(0)) for _ in range(2))
    for _ in range(TRIALS):
        flush()
        check(cu.cuEventRecord(start, stream))
        runner.execute(blocks)
        check(cu.cuEventRecord(stop, stream))
        check(cu.cuEventSynchronize(stop))
        times.append(check(cu.cuEventElapsedTime(start, stop)) / 1e3)
    for event in start, stop:
        check(cu.cuEventDestroy(event))
    return float(statistics.median(times))
