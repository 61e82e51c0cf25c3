"""Times a program on the device, with a cold cache."""

from functools import cache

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


@cache
def _events() -> list[object]:
    return [check(cu.cuEventCreate(0)) for _ in range(2)]


def cold_seconds(runner: Runner, blocks: list[Block]) -> float:
    device, (start, stop), times = gpu().activate(), _events(), []
    size = 2 * device.description.l2_size
    filler = CudaBlock(size)
    for _ in range(TRIALS):
        # Filling the cache also keeps the device busy until the launch has been queued.
        check(cu.cuMemsetD8Async(filler.address, 0, size, device.stream))
        check(cu.cuEventRecord(start, device.stream))
        runner.execute(blocks)
        check(cu.cuEventRecord(stop, device.stream))
        check(cu.cuEventSynchronize(stop))
        times.append(check(cu.cuEventElapsedTime(start, stop)) / 1e3)
    return float(sorted(times)[TRIALS // 2])
