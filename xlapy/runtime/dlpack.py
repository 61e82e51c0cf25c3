"""DLPack in both directions, for any element type and for either kind of memory.

To export, NumPy makes the capsule, for unsigned integers of the same width at the same address, and
with it keeps the owner alive. Only the type and the device are then corrected. NumPy never reads
the memory, so it may be a GPU's.

To import, a capsule is read but not marked as used. So it goes on owning the memory, and its own
destructor gives that back.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xlapy.hlo.element_type import BY_NAME, ElementType
from xlapy.hlo.shape import Dims, Shape
from xlapy.indexing.expression import strides

CPU, CUDA, CUDA_HOST, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 11, 13

_KINDS = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}
_FORMATS = "f8e3m4 f8e4m3 f8e4m3b11fnuz f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz"
_CODES = {"bf16": 4} | {name: code for code, name in enumerate(_FORMATS.split(), 7)}
_VERSIONED_HEADER_BYTES = 32  # A version, a context, a deleter and flags come before the tensor.
_FLAGS_OFFSET, _READ_ONLY, _IS_COPIED = 24, 1, 2


def _code(dtype: ElementType) -> int:
    return _CODES.get(dtype.name, _KINDS[dtype.kind])


_TYPES = {(_code(t), t.bits): t for t in BY_NAME.values() if t.kind != "token" and t.bits >= 8}


class _TensorHeader(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class Memory(NamedTuple):
    """Where an array's elements are, and what keeps them there."""

    address: int
    shape: Shape
    strides: Dims | None  # In bytes. `None` means row-major.
    is_writable: bool
    owner: Any

    @property
    def is_dense(self) -> bool:
        dims, width = self.shape.dims, self.shape.dtype.bits // 8
        steps = zip(dims, self.strides or (), strides(dims), strict=False)
        return all(size == 1 or step == dense * width for size, step, dense in steps)

    def as_words(self) -> Any:
        """A NumPy array on this memory, of a type as wide that NumPy's protocols can name."""
        dtype = self.shape.dtype
        interface = {
            "version": 3,
            "shape": self.shape.dims,
            "typestr": dtype.numpy.str if dtype.kind == "complex" else f"<u{dtype.bits // 8}",
            "data": (self.address, not self.is_writable),
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def as_numpy(self) -> Any:
        dtype = self.shape.dtype.numpy
        return self.as_words().view(dtype) if self.shape.size else np.empty(self.shape.dims, dtype)


def _opened(capsule: Any) -> tuple[_TensorHeader, ctypes.c_uint64 | None]:
    """The tensor in a capsule, and its flags if it is of a version that has them."""
    if not _is_named(capsule, b"dltensor_versioned"):
        return _TensorHeader.from_address(_pointer_in(capsule, b"dltensor")), None
    start = _pointer_in(capsule, b"dltensor_versioned")
    if (major := ctypes.c_uint32.from_address(start).value) != 1:  # Its layout may be another.
        raise BufferError(f"xlapy reads version 1 of DLPack, not {major}")
    flags = ctypes.c_uint64.from_address(start + _FLAGS_OFFSET)
    return _TensorHeader.from_address(start + _VERSIONED_HEADER_BYTES), flags


def export(memory: Memory, device: tuple[int, int], max_version: Any, is_copied: bool) -> Any:
    capsule = memory._replace(is_writable=True).as_words().__dlpack__(max_version=max_version)
    tensor, flags = _opened(capsule)
    if flags is not None:
        flags.value = _READ_ONLY * (not memory.is_writable) | _IS_COPIED * is_copied
    tensor.device_type, tensor.device_id, tensor.code = *device, _code(memory.shape.dtype)
    return capsule


def memory_of(x: Any, stream: int | None) -> Memory:
    """Asks an array for its memory, and its library to make `stream` wait until that is filled."""
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # It is from before DLPack had versions.
        capsule = x.__dlpack__(stream=stream)
    tensor, flags = _opened(capsule)
    if (dtype := _TYPES.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise BufferError(f"HLO has no type for DLPack's code {tensor.code} of {tensor.bits} bits")
    shape, steps = Shape(dtype, tuple(tensor.shape[: tensor.ndim])), None
    if tensor.strides:
        # The product wraps round as in C, for a library that divided a negative stride unsigned.
        in_bytes = (step * tensor.bits // 8 for step in tensor.strides[: tensor.ndim])
        steps = tuple(ctypes.c_int64(step).value for step in in_bytes)
    # A host array from before DLPack had flags may be immutable, and `jit` would write to it.
    is_writable = tensor.device_type != CPU if flags is None else not flags.value & _READ_ONLY
    return Memory((tensor.data or 0) + tensor.byte_offset, shape, steps, is_writable, capsule)
