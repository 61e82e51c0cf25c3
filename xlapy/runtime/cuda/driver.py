"""The GPU: its context, the one stream on which all of xlapy's work runs, and its memory.

With one stream, work runs in the order of the calls. So a block can be reused, or freed, as soon
as Python drops it, although kernels that use it may still be queued.

XLA counterpart: StreamExecutor.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections import deque
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, Self

import numpy as np

from xlapy import launcher
from xlapy.device import A100, H100, DeviceDescription
from xlapy.errors import DeviceError, OutOfMemoryError
from xlapy.program import ALIGNMENT
from xlapy.runtime.array import Block, Bytes
from xlapy.runtime.dlpack import Memory

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError("the cuda backend needs xlapy's `cuda` extra") from error

__all__ = ["BorrowedBlock", "CudaBlock", "check", "cu", "gpu"]

OLDEST_DRIVER = 13000  # CUDA 13.0.
NUMBER_BYTES = 8
UPLOAD_BYTES, UPLOADS = 1 << 16, 64  # How large, and how many, the copies that nobody waits for.


def check(outcome: tuple[Any, ...]) -> Any:
    """What a driver call returns after its status, which must be success."""
    if outcome[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    if outcome[0]:
        raise DeviceError(f"the CUDA driver reported {outcome[0].name}")
    return outcome[1] if len(outcome) == 2 else outcome[1:]


class Gpu:
    def __init__(self) -> None:
        try:
            check(cu.cuInit(0))
        except (RuntimeError, OSError, DeviceError) as error:
            raise DeviceError(f"no NVIDIA GPU is usable: {error}") from None
        self.number = launcher.local_rank() % check(cu.cuDeviceGetCount())
        self.device = check(cu.cuDeviceGet(self.number))
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        if self.capability < (8, 0) or check(cu.cuDriverGetVersion()) < OLDEST_DRIVER:
            raise DeviceError("xlapy needs a GPU of sm_80 or later, and a driver for CUDA 13")
        self.context = check(cu.cuDevicePrimaryCtxRetain(self.device))
        self.activate()
        # Not a non-blocking stream, so it is ordered with other libraries' default stream.
        self.stream = check(cu.cuStreamCreate(0))
        self.borrowed: deque[tuple[Any, Any]] = deque()  # Owners, each after its last use's event.
        self.uploads: list[bytes] = []  # The sources of queued copies.
        self.returning, self.uploading = threading.Lock(), threading.Lock()

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.device)))

    def activate(self) -> Self:
        """Makes the context current, which is a state of each thread."""
        cu.cuCtxSetCurrent(self.context)
        return self

    def holder_of(self, address: int) -> int:
        """The number of the GPU whose memory has an address."""
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(check(cu.cuPointerGetAttribute(ordinal, address)))

    def allocate(self, size: int) -> int:
        try:
            return int(check(cu.cuMemAllocAsync(size, self.stream)))
        except OutOfMemoryError:  # Python's collector does not know that the GPU is full.
            gc.collect()
            self.synchronize()
        try:
            return int(check(cu.cuMemAllocAsync(size, self.stream)))
        except OutOfMemoryError as error:
            free = check(cu.cuMemGetInfo())[0]
            raise OutOfMemoryError(f"{error} for {size:,} more bytes; {free:,} are free") from None

    def upload(self, address: int, data: bytes) -> None:
        """Queues a copy, and keeps its source until some later wait."""
        with self.uploading:
            self.uploads.append(data)
            check(cu.cuMemcpyHtoDAsync(address, data, len(data), self.stream))
            if len(self.uploads) >= UPLOADS:
                check(cu.cuStreamSynchronize(self.stream))
                self.uploads.clear()

    def synchronize(self) -> None:
        check(cu.cuStreamSynchronize(self.activate().stream))
        self.return_borrowed()

    def wait_for(self, stream: int | None) -> None:
        """Makes our stream wait for the work that is queued on another."""
        if stream not in (None, 1):  # Ours already waits for the default stream.
            _order(stream, self.stream)

    def return_borrowed(self) -> None:
        """Lets go of the other libraries' arrays that no queued kernel reads any longer."""
        if self.borrowed and self.returning.acquire(blocking=False):
            try:
                while self.borrowed and not cu.cuEventQuery(self.borrowed[0][0])[0]:
                    cu.cuEventDestroy(self.borrowed.popleft()[0])
            finally:
                self.returning.release()

    @cached_property
    def description(self) -> DeviceDescription:
        """A known GPU of the same generation, with this one's own sizes."""
        like = H100 if self.capability >= (9, 0) else A100
        architecture = "sm_{}{}".format(*self.capability) + "a" * (self.capability == (9, 0))
        return replace(
            like,
            architecture=architecture,
            processors=self.attribute("MULTIPROCESSOR_COUNT"),
            l2_size=self.attribute("L2_CACHE_SIZE"),
            threads_per_processor=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        )


def _recorded(stream: Any) -> Any:
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    check(cu.cuEventRecord(event, stream))
    return event


def _order(earlier: Any, later: Any) -> None:
    event = _recorded(earlier)
    check(cu.cuStreamWaitEvent(later, event, 0))
    check(cu.cuEventDestroy(event))


_gpu, _creation = cache(Gpu), threading.Lock()


@cache
def gpu() -> Gpu:
    with _creation:  # A cache alone lets two threads make one each, with a stream each.
        return _gpu()


class CudaBlock(Block):
    __slots__ = ("gpu", "is_exported")

    kind = "cuda"

    def __init__(self, size: int) -> None:
        self.address, self.is_exported = 0, False
        self.gpu = gpu().activate()
        # The padding lets a vector load run past the last element.
        self.address = self.gpu.allocate((size // ALIGNMENT + 1) * ALIGNMENT)

    def __del__(self, cu: Any = cu, is_finalizing: Any = sys.is_finalizing) -> None:
        if self.address and not is_finalizing():  # By then the driver's functions may be gone.
            cu.cuCtxSetCurrent(self.gpu.context)
            if self.is_exported:
                cu.cuCtxSynchronize()  # Another library's stream may still be reading it.
            cu.cuMemFreeAsync(self.address, self.gpu.stream)

    @classmethod
    def holding(cls, data: Bytes) -> Self:
        block = cls(data.size)
        check(cu.cuMemcpyHtoDAsync(block.address, data.ctypes.data, data.size, block.gpu.stream))
        block.wait()  # From pinned memory the copy is still going, and `data` may change next.
        return block

    @classmethod
    def lending(cls, data: Bytes) -> Block:
        if data.size <= NUMBER_BYTES:
            return _number(data.tobytes())
        if data.size > UPLOAD_BYTES:
            return cls.holding(data)
        block = cls(data.size)
        block.gpu.upload(block.address, data.tobytes())
        return block

    def read(self, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        check(
            cu.cuMemcpyDtoHAsync(data.ctypes.data, self.address, size, self.gpu.activate().stream)
        )
        self.wait()
        return data

    def copy(self, size: int) -> Block:
        twin = CudaBlock(size)
        check(cu.cuMemcpyDtoDAsync(twin.address, self.address, size, self.gpu.stream))
        return twin

    def wait(self) -> None:
        self.gpu.synchronize()

    def export(self, stream: int | None) -> None:
        self.is_exported = True
        self.gpu.activate()
        if stream not in (-1, None, 1):  # The default stream already waits for ours.
            _order(self.gpu.stream, stream)


class _NumberBlock(CudaBlock):
    __slots__ = ()

    is_borrowed = True  # From the cache below, so a donation must copy it.


@lru_cache(maxsize=256)
def _number(raw: bytes) -> Block:
    """A number or a key travels inside the commands, so the host need not wait for a copy."""
    block = _NumberBlock(len(raw))
    for offset in range(0, len(raw), 4):
        word = int.from_bytes(raw[offset : offset + 4], "little")
        check(cu.cuMemsetD32Async(block.address + offset, word, 1, block.gpu.stream))
    return block


class BorrowedBlock(CudaBlock):
    """Another library's memory. It may reuse that at once, so the owner outlives queued kernels."""

    __slots__ = ("is_read_only", "owner", "stream")

    is_borrowed = True

    def __init__(self, address: int, memory: Memory, stream: int | None) -> None:
        """`stream` is the one that its library uses, if that is known."""
        self.address, self.is_exported, self.gpu = address, False, gpu()
        self.owner, self.is_read_only, self.stream = memory.owner, not memory.is_writable, stream
        self.gpu.return_borrowed()

    def __del__(self, cu: Any = cu, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.gpu.activate()
            if self.is_exported:
                cu.cuCtxSynchronize()
            event = _recorded(self.gpu.stream)
            if self.stream not in (None, 1):  # Its next work there may be to write the array.
                cu.cuStreamWaitEvent(self.stream, event, 0)
            self.gpu.borrowed.append((event, self.owner))
