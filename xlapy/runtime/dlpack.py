"""Exports an array's memory through DLPack, for any element type and for either kind of memory.

NumPy makes the capsule, for unsigned integers of the same width at the same address, and with it
keeps the owner alive. Only the type and the device are then corrected. NumPy never reads the
memory, so it may be a GPU's.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from xlapy.hlo.element_type import ElementType

CPU, CUDA = 1, 2

_KINDS = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}
_FORMATS = "f8e3m4 f8e4m3 f8e4m3b11fnuz f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz"
_CODES = {"bf16": 4} | {name: code for code, name in enumerate(_FORMATS.split(), 7)}
_VERSIONED_HEADER_BYTES = 32  # A version, a context, a deleter and flags come before the tensor.


class _TensorHeader(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule(
    interface: dict[str, Any], owner: Any, dtype: ElementType, device: int, max_version: Any
) -> Any:
    """`interface` describes the memory, as `__array_interface__` does."""
    stand_in = dtype.numpy.str if dtype.kind == "complex" else f"<u{dtype.bits // 8}"
    view = np.asarray(
        SimpleNamespace(__array_interface__=interface | {"typestr": stand_in}, owner=owner)
    )
    is_versioned = max_version is not None and max_version[0] >= 1
    exported = view.__dlpack__(max_version=max_version)
    start = _pointer_in(exported, b"dltensor_versioned" if is_versioned else b"dltensor")
    tensor = _TensorHeader.from_address(start + _VERSIONED_HEADER_BYTES * is_versioned)
    tensor.device_type, tensor.code = device, _CODES.get(dtype.name, _KINDS[dtype.kind])
    return exported
