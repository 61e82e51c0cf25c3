"""Conversions between element types. A type's HLO name is its function: `bf16(x)`, `f32(0.5)`."""

from dataclasses import dataclass

import ml_dtypes

from xlapy.codegen.language.arithmetic import absolute, copy_sign, select
from xlapy.codegen.language.tile import (
    Tile,
    Value,
    as_tile,
    cast,
    machine,
    narrow,
    reinterpret,
    widen,
)
from xlapy.hlo.element_type import (
    BF16,
    BY_NAME,
    F16,
    F32,
    F64,
    PRED,
    U32,
    ElementType,
    integer_type,
)


@dataclass(frozen=True)
class Type:
    """An element type, as a kernel names it. Calling it is HLO's `convert`."""

    dtype: ElementType

    def __call__(self, x: Value) -> Tile:
        dtype = self.dtype
        if not isinstance(x, Tile):
            return as_tile(x, dtype)
        if x.dtype is dtype and not x.weak:
            return x
        is_exact = dtype in (BF16, F16) and x.dtype.is_integer and x.dtype.bits <= 8
        if is_exact and (data := machine().shortcut("convert", dtype, x)) is not None:
            return Tile(dtype, x.shape, data)
        x = widen(x)
        if dtype is PRED:
            return x != 0
        if x.dtype.is_float and dtype.is_integer:
            return narrow(_saturate(x, dtype), dtype)
        if x.dtype is F64 and dtype is F16:
            return narrow(_round_to_odd(x), dtype)
        return narrow(cast(x, dtype.compute_type), dtype)


def _saturate(x: Tile, dtype: ElementType) -> Tile:
    lowest, highest = dtype.limits
    too_low, too_high = x <= float(lowest), x >= float(highest)
    inside = cast(select(too_low | too_high | (x != x), 0, x), dtype.compute_type)
    return select(too_low, lowest, select(too_high, highest, inside))


def _round_to_odd(x: Tile) -> Tile:
    """An f32 whose last bit records any inexactness, so that rounding it again is right."""
    nearest = cast(x, F32)
    bits, back = reinterpret(nearest, U32), cast(nearest, F64)
    truncated = select(absolute(back) > absolute(x), bits - 1, bits)
    return reinterpret(select(back != x, truncated | 1, bits), F32)


def to_bits(x: Tile) -> Tile:
    """The bits of an element as an unsigned integer of at least a byte."""
    word = integer_type("unsigned", max(8, x.dtype.bits))
    if x.dtype is PRED:
        return cast(x, word)
    return (
        reinterpret(x, word) & (2**x.dtype.bits - 1) if x.dtype.bits < 8 else reinterpret(x, word)
    )


def from_bits(bits: Tile, dtype: ElementType) -> Tile:
    """The element whose bits are the lowest of an unsigned integer."""
    if dtype is PRED:
        return bits != 0
    if dtype.is_float:
        return reinterpret(bits & (2**dtype.bits - 1) if dtype.bits < 8 else bits, dtype)
    return narrow(reinterpret(bits, dtype.compute_type), dtype)


def bitcast(x: Tile, to: Type) -> Tile:
    return from_bits(to_bits(x), to.dtype)


def total_order(x: Tile) -> Tile:
    """An integer that compares as the float `x` does under `TOTALORDER`."""
    key = widen(from_bits(to_bits(x), integer_type("signed", x.dtype.bits)))
    return select(key < 0, key ^ (2 ** (x.dtype.bits - 1) - 1), key)


def reduce_precision(x: Tile, exponent_bits: int, mantissa_bits: int) -> Tile:
    info, rounded = ml_dtypes.finfo(x.dtype.numpy), x
    if (dropped := int(info.nmant) - mantissa_bits) > 0:
        bits = to_bits(x)
        bits += (bits >> dropped & 1) + (2 ** (dropped - 1) - 1)
        rounded = from_bits(bits >> dropped << dropped, x.dtype)
    if exponent_bits < info.nexp:
        bias, size = 2 ** (exponent_bits - 1) - 1, absolute(widen(rounded))
        size = select(
            size < 2.0 ** (1 - bias), 0, select(size >= 2.0 ** (bias + 1), float("inf"), size)
        )
        rounded = narrow(copy_sign(size, widen(rounded)), x.dtype)
    return select(x != x, x, rounded)


TYPES = {name: Type(dtype) for name, dtype in BY_NAME.items() if dtype.kind != "complex"}
globals().update(TYPES)

__all__ = ["bitcast", "reduce_precision", "total_order", *TYPES]
