"""Borrows the memory of another library's array, by DLPack or `__cuda_array_interface__`.

Host memory becomes a NumPy array. GPU memory becomes an `Array`, after xlapy's stream has been made
to wait for the work that fills it. Kernels need their operands dense and aligned, so any other GPU
array is copied there.

XLA counterpart: DLPackManagedTensorToBuffer and CudaArrayInterfaceToBuffer.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from xlapy.errors import ArgumentError, DeviceError
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import Shape
from xlapy.program import ALIGNMENT
from xlapy.runtime import dlpack
from xlapy.runtime.array import Array, HostBlock, as_numpy, form_of
from xlapy.runtime.dlpack import Memory
from xlapy.runtime.strided import dense_copy


def borrow(x: Any) -> Any:
    """`x` as an `Array` or a NumPy array, without a copy if that can be."""
    if type(x) is Array:
        x._readable()
        return x
    if isinstance(x, np.ndarray | np.generic):
        return as_numpy(x, "it")
    try:
        if hasattr(x, "__dlpack__"):
            return _from_dlpack(x)
        if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
            return _from_cuda_interface(x, interface)
    except (AttributeError, BufferError, DeviceError, RuntimeError, TypeError, ValueError) as error:
        try:  # Its library may still be able to copy it to the host, as JAX does a 4-bit array.
            return as_numpy(x, "it")
        except ArgumentError:
            raise ArgumentError(f"it cannot be shared: {error}") from None
    return as_numpy(x, "it")


def share(array: Any) -> Array:
    """An `Array` on the memory of another library's array, which must not be written meanwhile."""
    if type(x := borrow(array)) is Array:
        return x
    form = form_of(Shape(BY_NUMPY[x.dtype], x.shape), HostBlock)
    return Array(form, HostBlock.lending(form.encode(np.require(x, requirements="A"))))


def _from_dlpack(x: Any) -> Any:
    kind, number = x.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.ROCM_HOST):
        try:
            values = np.asarray(x)  # This is quicker, and its library checks more.
        except TypeError:  # PyTorch has no NumPy type for bf16.
            values = np.empty(0, object)
        return values if values.dtype in BY_NUMPY else dlpack.memory_of(x, None).as_numpy()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise BufferError(f"it is on a device of DLPack's type {kind}; move it to the host")
    from xlapy.runtime.cuda.driver import gpu

    _require_gpu(gpu().number, number)
    return _on_gpu(dlpack.memory_of(x, int(gpu().activate().stream)))


def _from_cuda_interface(x: Any, interface: dict[str, Any]) -> Array:
    from xlapy.runtime.cuda.driver import gpu

    dtype = np.dtype(interface["typestr"])
    if dtype not in BY_NUMPY or interface.get("mask") is not None or interface.get("stream") == 0:
        raise BufferError("its __cuda_array_interface__ has a mask, stream 0 or an unknown type")
    shape, (address, is_read_only) = (
        Shape(BY_NUMPY[dtype], (*interface["shape"],)),
        interface["data"],
    )
    device, stream = gpu().activate(), interface.get("stream")
    if shape.size:
        _require_gpu(device.number, device.holder_of(address))
    device.wait_for(stream)
    return _on_gpu(Memory(address, shape, interface.get("strides"), not is_read_only, x), stream)


def _require_gpu(ours: int, number: int) -> None:
    if number != ours:
        raise BufferError(f"it is on GPU {number}, and xlapy uses GPU {ours}")


def _on_gpu(memory: Memory, stream: int | None = None) -> Array:
    from xlapy.runtime.cuda.driver import BorrowedBlock, CudaBlock

    form = form_of(memory.shape, CudaBlock)
    block_at = partial(BorrowedBlock, memory=memory, stream=stream)
    if not form.size:
        return Array(form, CudaBlock(0))
    if not memory.is_dense:
        return dense_copy(memory, "cuda", block_at)
    block = block_at(memory.address)
    return Array(form, block.copy(form.size) if memory.address % ALIGNMENT else block)
