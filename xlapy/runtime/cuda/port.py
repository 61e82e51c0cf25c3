"""How the host reaches a GPU's memory in the middle of a program.

A transfer goes through pinned memory, on the stream of the kernels. The host waits for an event
behind what it fetches. That event is also behind the last `store`, so the pinned bytes are free.

XLA counterpart: HostSendThunk and HostRecvThunk, with their HostSendRecvAsyncEvents.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from xlapy.program import ALIGNMENT
from xlapy.runtime.array import Bytes
from xlapy.runtime.cuda.driver import check, cu, gpu
from xlapy.runtime.cuda.pinned import PinnedBlock
from xlapy.runtime.ranks.job import Clique
from xlapy.runtime.ranks.lanes import Lane, Port, view


def _offsets(sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate((n + -n % ALIGNMENT for n in sizes), initial=0))


class CudaPort(Port):
    lanes: ClassVar[dict[Clique, Lane]] = {}

    def __init__(self) -> None:
        self.gpu, self.size = gpu().activate(), 0
        self.stream, self.pinned = self.gpu.stream, PinnedBlock(0)
        self.fetched = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, cu.cuEventDestroy, self.fetched).atexit = False

    def connect(self, job: Any, clique: Clique) -> Lane:
        from xlapy.runtime.cuda.nccl import NcclLane

        return NcclLane(job, clique)

    def reserve(self, sizes: Sequence[int]) -> None:
        if (size := _offsets(sizes)[-1]) > self.size:
            self.pinned, self.size = PinnedBlock(size), size

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            check(cu.cuMemcpyAsync(target, source, size, self.stream))

    def zero(self, target: int, size: int) -> None:
        if size:
            check(cu.cuMemsetD8Async(target, 0, size, self.stream))

    def _places(self, sizes: Iterable[int]) -> list[int]:
        return [self.pinned.address + offset for offset in _offsets(sizes)[:-1]]

    def fetch(self, buffers: Sequence[tuple[int, int]]) -> list[Bytes]:
        pairs = list(zip(self._places(size for _, size in buffers), buffers, strict=True))
        for place, (address, size) in pairs:
            self.copy(place, address, size)
        check(cu.cuEventRecord(self.fetched, self.stream))
        check(cu.cuEventSynchronize(self.fetched))
        return [view(place, size) for place, (_, size) in pairs]

    def store(self, addresses: Sequence[int], contents: Sequence[Bytes]) -> None:
        self.gpu.activate()  # A callback may have used another context.
        places = self._places(data.size for data in contents)
        super().store(places, contents)
        for address, place, data in zip(addresses, places, contents, strict=True):
            self.copy(address, place, data.size)
