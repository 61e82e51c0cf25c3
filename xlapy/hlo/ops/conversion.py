"""Ops that change the type or the precision of elements.

>>> from xlapy.hlo.element_type import S8
>>> Convert(S8).evaluate(np.float32([-1.9, 300, np.nan]))  # Truncates and saturates.
array([ -1, 127,   0], dtype=int8)
"""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from xlapy.hlo.attributes import INTEGER
from xlapy.hlo.element_type import BY_NUMPY, PRED, ElementType
from xlapy.hlo.ops.base import Array, attribute, declared, require
from xlapy.hlo.ops.elementwise import Pointwise, widen
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import Shape


@dataclass(frozen=True)
class Convert(Pointwise, opcode="convert"):
    dtype: ElementType = declared("dtype")

    def infer(self, x: Shape) -> Shape:
        return x.with_dtype(self.dtype)

    def evaluate(self, x: Array) -> Array:
        if self.dtype is PRED:
            return np.asarray(widen(x) != 0)
        x = widen(x if self.dtype.kind == "complex" or x.dtype.kind != "c" else x.real)
        if self.dtype.is_integer and x.dtype.kind == "f":
            wide = self.dtype.compute_type.numpy
            lowest, highest = (wide.type(limit) for limit in self.dtype.limits)
            inside = np.where((lowest < x) & (x < highest), x, 0).astype(wide)
            x = np.where(x <= lowest, lowest, np.where(x >= highest, highest, inside))
        if self.dtype.is_float and self.dtype.bits < 8:
            x = np.where(x != x, np.nan, x)  # It has no NaN, and the sign of one must not show.
        if self.dtype.numpy == np.float16:
            return x.astype(np.float16)
        return x.astype(self.dtype.compute_type.numpy).astype(self.dtype.numpy, copy=False)


@dataclass(frozen=True)
class BitcastConvert(Pointwise, opcode="bitcast-convert"):
    """Keeps the bits. A wider element is a last axis of narrower ones, lowest bits first."""

    dtype: ElementType = declared("dtype")

    def infer(self, x: Shape) -> Shape:
        if self.dtype.bits < x.dtype.bits:
            return Shape(self.dtype, (*x.dims, x.dtype.bits // self.dtype.bits))
        if (parts := self.dtype.bits // x.dtype.bits) > 1:
            require(x.dims[-1:] == (parts,), f"the last dimension of {x} must be {parts}")
            return Shape(self.dtype, x.dims[:-1])
        return x.with_dtype(self.dtype)

    def evaluate(self, x: Array) -> Array:
        return unpack(pack(x), self.infer(Shape(BY_NUMPY[x.dtype], x.shape)))


@dataclass(frozen=True)
class ReducePrecision(Pointwise, opcode="reduce-precision"):
    """Rounds as a narrower float would, but keeps the type. That float has no subnormals."""

    exponent_bits: int = attribute("exponent_bits", INTEGER)
    mantissa_bits: int = attribute("mantissa_bits", INTEGER)

    def infer(self, x: Shape) -> Shape:
        require(x.dtype.is_float, f"it does not accept {x.dtype}")
        require(self.exponent_bits > 0 <= self.mantissa_bits, "it needs at least one exponent bit")
        return x.with_dims(x.dims)

    def evaluate(self, x: Array) -> Array:
        info, word = ml_dtypes.finfo(x.dtype), np.dtype(f"u{x.itemsize}")
        rounded = x
        if (dropped := info.nmant - self.mantissa_bits) > 0:
            bits = x.view(word)
            half = word.type(2 ** (dropped - 1) - 1) + (bits >> dropped & 1)
            rounded = np.asarray((bits + half) >> dropped << dropped).view(x.dtype)
        result = widen(rounded)
        if self.exponent_bits < info.nexp:
            bias = 2 ** (self.exponent_bits - 1) - 1
            size = np.where(abs(result) >= 2.0 ** (bias + 1), np.inf, abs(result))
            result = np.copysign(np.where(size < 2.0 ** (1 - bias), 0, size), result)
        return np.where(x != x, x, np.asarray(result).astype(x.dtype))
