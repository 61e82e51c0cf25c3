"""Maths functions without branches, so that they run on whole vectors, as libm's cannot.

Each reduces its argument to a short interval, where a few terms of a Taylor series are exact to
the last bit or so. NaN, infinities, signed zeros and subnormals come out as libm has them.
docs/numerics.md gives the errors.

XLA counterpart: the intrinsics of xla/codegen, such as its exp and tanh.
"""

import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction

import numpy as np

from xlapy.codegen.language.arithmetic import absolute, copy_sign, fma, round_nearest_even, select
from xlapy.codegen.language.tile import Tile, as_tile, cast, reinterpret
from xlapy.hlo.element_type import F32, F64, S32, integer_type

LARGEST_ANGLE = 2.0**28  # Past this, two doubles hold too few digits of pi.
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")

# A weighted least-squares fit of erf(x) / x by a ratio of polynomials in x * x, up to x = 3.92.
_ERF_NUMERATOR = 1.12837915, 0.190407408, 0.0527488518, 0.00376565873, 2.84883901e-4, 2.05008294e-6
_ERF_DENOMINATOR = 1, 0.502076913, 0.114109505, 0.0149692996, 0.0011625461, 3.8091732e-5


def _polynomial(x: Tile, coefficients: Iterable[float]) -> Tile:
    *lower, highest = coefficients
    total = as_tile(highest, x.dtype)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def _in_two(value: Decimal, like: Tile) -> tuple[float, float]:
    """A constant as the nearest float and the rest."""
    high = float(like.dtype.numpy.type(value))
    return high, float(value - Decimal(high))


def _clamped(x: Tile, lower: float, upper: float) -> Tile:
    x = select(x > upper, upper, x)  # A NaN stays.
    return select(x < lower, lower, x)


def _mantissa_bits(x: Tile) -> int:
    return int(np.finfo(x.dtype.numpy).nmant)


def _power_of_two(n: Tile, like: Tile) -> Tile:
    return reinterpret(
        (n + (np.finfo(like.dtype.numpy).maxexp - 1)) << _mantissa_bits(like), like.dtype
    )


def _reduced_exponential(x: Tile) -> tuple[Tile, Tile]:
    """An integer `n` and a small `p` with `exp(x) = 2^n * (1 + p)`."""
    # Adding this makes the hardware round to an integer, and leaves that in the lowest bits.
    magic, integer = 1.5 * 2 ** _mantissa_bits(x), integer_type("signed", x.dtype.bits)
    shifted = fma(x, 1 / math.log(2), magic)
    high, low = _in_two(Decimal(2).ln(), x)
    r = fma(shifted - magic, -low, fma(shifted - magic, -high, x))
    series = _polynomial(r, (1 / math.factorial(k) for k in range(2, 8 if x.dtype is F32 else 14)))
    n = reinterpret(shifted, integer) - reinterpret(as_tile(magic, x.dtype), integer)
    return n, fma(r * r, series, r)


def exponential(x: Tile) -> Tile:
    limit = 105 if x.dtype is F32 else 750
    n, p = _reduced_exponential(_clamped(x, -limit, limit))
    # It is scaled in two steps, so that it can overflow or be subnormal.
    both, bits = n + 2 * (np.finfo(x.dtype.numpy).maxexp - 1), _mantissa_bits(x)
    first = both >> 1 << bits
    half, rest = reinterpret(first, x.dtype), reinterpret((both << bits) - first, x.dtype)
    return fma(p, half, half) * rest


def small_power_of_two(x: Tile) -> Tile:
    """Of an f32. What would be subnormal is 0, which saves the second scaling of `exponential`."""
    magic, x = 1.5 * 2**23, _clamped(x, -127, 128)
    shifted = x + magic
    series = _polynomial(
        x - (shifted - magic), (math.log(2) ** k / math.factorial(k) for k in range(7))
    )
    n = reinterpret(shifted, S32) - reinterpret(as_tile(magic, F32), S32)
    return series * _power_of_two(n, x)


def _moderate_exponential_minus_one(x: Tile) -> Tile:
    n, p = _reduced_exponential(x)
    scale = _power_of_two(n, x)
    return fma(p, scale, scale - 1)


def exponential_minus_one(x: Tile) -> Tile:
    moderate = _moderate_exponential_minus_one(_clamped(x, -40, 40))
    return select(x > 40, exponential(x), copy_sign(moderate, x))


def tanh(x: Tile) -> Tile:
    size = absolute(x)
    t = _moderate_exponential_minus_one(select(size > 20, 40, size + size))
    return copy_sign(t / (t + 2), x)


def log(x: Tile) -> Tile:
    info, bits, integer = (
        np.finfo(x.dtype.numpy),
        _mantissa_bits(x),
        integer_type("signed", x.dtype.bits),
    )
    is_subnormal = x < float(info.smallest_normal)
    word = reinterpret(select(is_subnormal, x * 2.0**bits, x), integer)
    # x = 2^n * (1 + f), with 1 + f between the roots of one half and of two.
    n = (word - reinterpret(as_tile(math.sqrt(0.5), x.dtype), integer)) >> bits
    f = reinterpret(word - (n << bits), x.dtype) - 1
    exponent = cast(select(is_subnormal, n - bits, n), x.dtype)
    # log(1 + f) = 2 * atanh(s) = f - s * (f - 2 * s^2 / 3 - 2 * s^4 / 5 - ...)
    s = f / (f + 2)
    series = _polynomial(s * s, (2 / k for k in range(3, 11 if x.dtype is F32 else 23, 2)))
    high, low = _in_two(Decimal(2).ln(), x)
    result = fma(exponent, high, fma(s, fma(s * s, series, -f), fma(exponent, low, f)))
    return select(
        (x > 0) & (x < math.inf), result, select(x == 0, -math.inf, select(x < 0, math.nan, x))
    )


def log_plus_one(x: Tile) -> Tile:
    u = x + 1
    lost = (x - (u - 1)) / u  # What rounding `u` dropped, to first order.
    return select(u == 1, x, log(u) + select((u > 0) & (u < math.inf), lost, 0))


def erf(x: Tile) -> Tile:
    x = _clamped(x, -3.92, 3.92)
    ratio = x * _polynomial(x * x, _ERF_NUMERATOR) / _polynomial(x * x, _ERF_DENOMINATOR)
    return select(absolute(x) > 3.9, copy_sign(1, x), _clamped(ratio, -1, 1))


def _shifted_sine(x: Tile, quarter_turns: int) -> Tile:
    """`sin(x + quarter_turns * pi / 2)`, below `LARGEST_ANGLE`."""
    wide = cast(x, F64)
    n, rest = round_nearest_even(wide * (2 / math.pi)), _HALF_PI
    for _ in range(2 if x.dtype is F32 else 3):
        wide, rest = fma(n, -float(rest), wide), rest - Fraction(float(rest))
    r, terms = cast(wide, x.dtype), 11 if x.dtype is F32 else 19
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(j, terms, 2)] for j in (3, 0))
    quadrant = cast(n, S32) + quarter_turns
    size = select(
        quadrant & 1 == 0, fma(r * r * r, _polynomial(r * r, odd), r), _polynomial(r * r, even)
    )
    return select(quadrant & 2 == 0, size, -size)


def sine(x: Tile) -> Tile:
    return select(x == 0, x, _shifted_sine(x, 0))


def cosine(x: Tile) -> Tile:
    return _shifted_sine(x, 1)


def atan2(y: Tile, x: Tile) -> Tile:
    a, b = absolute(y), absolute(x)
    is_steep = a > b
    slope = select(is_steep, b, a) / select(is_steep, a, b)
    slope = select(a == b, select(a == 0, a, 1), slope)  # Neither 0 / 0 nor inf / inf.
    is_high = slope > math.tan(math.pi / 8)
    t = select(is_high, (slope - 1) / (slope + 1), slope)
    terms = range(1, 10 if x.dtype is F32 else 22)
    angle = fma(t * t * t, _polynomial(t * t, ((-1) ** k / (2 * k + 1) for k in terms)), t)
    angle = select(is_high, angle + math.pi / 4, angle)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return copy_sign(select(copy_sign(1, x) < 0, math.pi - angle, angle), y)


def power(x: Tile, y: Tile) -> Tile:
    """For f32, in f64: the exponential magnifies the error of the logarithm."""
    size = cast(exponential(cast(y, F64) * log(cast(absolute(x), F64))), F32)
    size = select((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1, size)
    is_whole, is_even = (round_nearest_even(z) == z for z in (y, y * 0.5))
    signed = select(is_whole & ~is_even, copy_sign(size, x), size)
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


FOR_F64: dict[str, Callable[..., Tile]] = {
    "exponential": exponential,
    "exponential-minus-one": exponential_minus_one,
    "tanh": tanh,
    "log": log,
    "log-plus-one": log_plus_one,
    "sine": sine,
    "cosine": cosine,
    "atan2": atan2,
}
FOR_F32: dict[str, Callable[..., Tile]] = FOR_F64 | {"erf": erf, "power": power}
