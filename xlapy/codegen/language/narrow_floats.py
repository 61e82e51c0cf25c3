"""Any float narrower than f32, to and from f32, in integer arithmetic.

A machine uses these for each format that its hardware does not convert. Rounding is to nearest,
ties to even. What overflows becomes infinity, NaN or the largest value, as the format has it.
"""

import ml_dtypes
import numpy as np

from xlapy.codegen.language.arithmetic import absolute, select
from xlapy.codegen.language.tile import Tile, cast, reinterpret
from xlapy.hlo.element_type import BF16, F32, U16, U32, ElementType, integer_type


class _Format:
    def __init__(self, dtype: ElementType) -> None:
        info = ml_dtypes.finfo(dtype.numpy)
        self.word = integer_type("unsigned", max(8, dtype.bits))
        self.dropped = 23 - int(info.nmant)  # How many more mantissa bits an f32 has.
        self.rebias = (126 + int(info.minexp)) << 23
        self.smallest_normal = float(info.smallest_normal)
        self.step = float(info.smallest_subnormal)
        self.sign = 1 << (dtype.bits - 1)
        with np.errstate(all="ignore"):
            special = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype.numpy)
        self.largest, self.overflow, self.nan, self.minus_zero = special.view(
            self.word.numpy
        ).tolist()
        self.has_infinity = dtype.limits[1] == np.inf


def _round_off(bits: Tile, dropped: int) -> Tile:
    return (bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped


def encode(x: Tile, dtype: ElementType) -> Tile:
    form, bits = _Format(dtype), reinterpret(x, U32)
    if dtype is BF16:  # The upper half of an f32, so subnormals and infinities need no care.
        return reinterpret(cast(select(x != x, bits >> 16 | 64, _round_off(bits, 16)), U16), dtype)
    size = absolute(x)
    normal = _round_off(reinterpret(size, U32) - form.rebias, form.dropped)
    # Adding a float whose last bit weighs one step makes the hardware round to whole steps.
    magic = np.float32(form.step * 2**23)
    subnormal = reinterpret(size + float(magic), U32) - int(magic.view(np.uint32))
    code = select(size < form.smallest_normal, subnormal, normal)
    code = select(code > form.largest, form.overflow, code)
    code |= select((bits >> 31 != 0) & ((code != 0) | bool(form.minus_zero)), form.sign, bits & 0)
    return reinterpret(cast(select(x != x, form.nan, code), form.word), dtype)


def decode(x: Tile) -> Tile:
    form = _Format(x.dtype)
    bits = cast(reinterpret(x, form.word), U32)
    if x.dtype is BF16:
        return reinterpret(bits << 16, F32)
    code = bits & (form.sign - 1)
    normal = reinterpret((code << form.dropped) + form.rebias, F32)
    size = select(code < 1 << (23 - form.dropped), cast(code, F32) * form.step, normal)
    size = select(code > form.largest, float("nan"), size)
    if form.has_infinity:
        size = select(code == form.overflow, float("inf"), size)
    if not form.minus_zero:
        size = select(bits == form.sign, float("nan"), size)
    return select(bits >= form.sign, -size, size)
