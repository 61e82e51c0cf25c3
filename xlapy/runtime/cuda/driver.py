"""The GPU: its context, the one stream on which all of xlapy's work runs, and its memory.

With one stream, work runs in the order of the calls. So a block can be reused, or freed, as soon
as Python drops it, although kernels that use it may still be queued.

XLA counterpart: StreamExecutor.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, Self

import numpy as np

from xlapy import launcher
from xlapy.device import A100, H100, DeviceDescription
from xlapy.errors import DeviceError
from xlapy.program import ALIGNMENT
from xlapy.runtime.array import Block, Bytes

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError("the cuda backend needs xlapy's `cuda` extra") from error

__all__ = ["BorrowedBlock", "CudaBlock", "check", "cu", "gpu"]

OLDEST_DRIVER = 13000  # CUDA 13.0.
SMALL_BYTES = 8


def check(outcome: tuple[Any, ...]) -> Any:
    """What a driver call returns after its status, which must be success."""
    if outcome[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceError("the GPU is out of memory")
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
        self.returning = threading.Lock()

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.device)))

    def activate(self) -> Self:
        """Makes the context current, which is a state of each thread."""
        cu.cuCtxSetCurrent(self.context)
        return self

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


@cache
def gpu() -> Gpu:
    return Gpu()


class CudaBlock(Block):
    __slots__ = ("gpu", "is_exported")

    kind = "cuda"

    def __init__(self, size: int) -> None:
        self.address, self.is_exported = 0, False
        self.gpu = gpu().activate()
        # The padding lets a vector load run past the last element.
        padded = (size // ALIGNMENT + 1) * ALIGNMENT
        self.address = int(check(cu.cuMemAllocAsync(padded, self.gpu.stream)))

    def __del__(self, cu: Any = cu) -> None:  # Globals may be gone when the interpreter exits.
        if self.address:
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
        return cls.holding(data) if data.size > SMALL_BYTES else _number(data.tobytes())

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
        check(cu.cuStreamSynchronize(self.gpu.activate().stream))
        self.gpu.return_borrowed()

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

    __slots__ = ("owner",)

    is_borrowed = True

    def __init__(self, address: int, owner: Any) -> None:
        self.address, self.owner, self.is_exported, self.gpu = address, owner, False, gpu()
        self.gpu.return_borrowed()

    def __del__(self, cu: Any = cu, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.gpu.activate()
            if self.is_exported:
                cu.cuCtxSynchronize()
            self.gpu.borrowed.append((_recorded(self.gpu.stream), self.owner))
