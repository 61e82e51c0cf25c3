"""Between NumPy arrays and the bytes that kernels see.

NumPy gives a 4-bit element a byte of its own. In device memory two share one, the first lowest.

>>> import ml_dtypes
>>> pack(np.array([1, -1, 2], ml_dtypes.int4)).tobytes().hex()
'f102'
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import Shape


def pack(array: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    """The row-major bytes of an array, without a copy where it already has that form."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    bits = BY_NUMPY[array.dtype].bits
    if bits >= 8:
        return raw
    packed = np.zeros(-(-raw.size * bits // 8), np.uint8)
    for position in range(8 // bits):
        part = raw[position :: 8 // bits]
        packed[: part.size] |= (part & (2**bits - 1)) << (position * bits)
    return packed


def unpack(raw: npt.NDArray[np.uint8], shape: Shape) -> npt.NDArray[Any]:
    raw, bits = raw[: shape.nbytes], shape.dtype.bits
    if bits < 8:
        fields = raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        raw = fields.reshape(-1)[: shape.size]
    return raw.view(shape.dtype.numpy).reshape(shape.dims)
