"""What each elementwise HLO op means in a kernel, where no Python operator already says it.

A function has the name of its opcode. It never traps, whatever its operands, so a kernel may
compute on lanes whose result it will throw away.

XLA counterpart: ElementalIrEmitter.
"""

import math
from collections.abc import Callable

from xlapy.codegen.language.tile import (
    Tile,
    Value,
    as_tile,
    broadcast_together,
    cast,
    elementwise,
    machine,
    narrow,
    reinterpret,
    unify,
    widen,
)
from xlapy.hlo.element_type import PRED, U64, integer_type

__all__ = [
    "absolute",
    "add",
    "atan2",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "clamp",
    "cosine",
    "count_leading_zeros",
    "divide",
    "erf",
    "exponential",
    "exponential_minus_one",
    "fast_exponential",
    "floor",
    "fma",
    "is_finite",
    "log",
    "log_plus_one",
    "logistic",
    "maximum",
    "minimum",
    "mulhi",
    "multiply",
    "popcnt",
    "power",
    "remainder",
    "round_nearest_afz",
    "round_nearest_even",
    "rsqrt",
    "rsqrt_of_normal",
    "select",
    "shift_left",
    "shift_right_arithmetic",
    "shift_right_logical",
    "shifted_exponential",
    "sign",
    "sine",
    "sqrt",
    "tan",
    "tanh",
]  # fmt: skip


def _primitive(name: str) -> Callable[..., Tile]:
    return lambda *operands: elementwise(name, *operands)


add, multiply, maximum, minimum = map(_primitive, ("add", "multiply", "maximum", "minimum"))
bitwise_and, bitwise_or, bitwise_xor = map(_primitive, ("and", "or", "xor"))
fma, sqrt, rsqrt, cbrt, erf = map(_primitive, ("fma", "sqrt", "rsqrt", "cbrt", "erf"))
floor, ceil, round_nearest_even = map(_primitive, ("floor", "ceil", "round-nearest-even"))
exponential, exponential_minus_one = map(_primitive, ("exponential", "exponential-minus-one"))
log, log_plus_one, tanh = map(_primitive, ("log", "log-plus-one", "tanh"))
sine, cosine, tan, atan2 = map(_primitive, ("sine", "cosine", "tan", "atan2"))
copy_sign = _primitive("copy-sign")


def rsqrt_of_normal(x: Tile) -> Tile:
    """For an f32 that cannot be subnormal, which spares a GPU three instructions in four."""
    data = machine().shortcut("rsqrt", x.dtype, x)
    return rsqrt(x) if data is None else Tile(x.dtype, x.shape, data)


def fast_exponential(x: Tile) -> Tile:
    """For weights in f32: the error grows with `x` to 2^-17 of the result, and subnormals are 0."""
    return elementwise("power-of-two", x * math.log2(math.e))


def shifted_exponential(x: Tile, gain: Tile, shift: Tile) -> Tile:
    """`fast_exponential(x * gain - shift)` in two instructions, for a shift of moderate size."""
    return elementwise("power-of-two", fma(x, gain * math.log2(math.e), shift * -math.log2(math.e)))


def select(condition: Value, x: Value, y: Value) -> Tile:
    choices, dtype, weak = unify(x, y)
    operands = broadcast_together(as_tile(condition, PRED), *choices)
    return Tile(dtype, operands[0].shape, machine().apply("select", *operands), weak)


def clamp(lower: Value, x: Value, upper: Value) -> Tile:
    return minimum(maximum(x, lower), upper)


def absolute(x: Tile) -> Tile:
    return elementwise("abs", x) if x.dtype.is_float else select(x < 0, -x, x)


def sign(x: Tile) -> Tile:
    return select(x > 0, 1, select(x < 0, -1, x))  # Keeps a NaN, and the sign of a zero.


def is_finite(x: Tile) -> Tile:
    return absolute(widen(x)) < float("inf")


def logistic(x: Tile) -> Tile:
    return narrow(1 / (1 + exponential(-widen(x))), x.dtype)


def round_nearest_afz(x: Tile) -> Tile:
    size = absolute(widen(x))
    whole = floor(size)
    return narrow(copy_sign(select(size - whole >= 0.5, whole + 1, whole), widen(x)), x.dtype)


def _safe_divisor(x: Tile, y: Tile) -> Tile:
    """`y`, or 1 where the hardware would trap: that gives the right answer for `MIN / -1`."""
    traps = y == 0
    if x.dtype.kind == "signed":
        traps |= (x == x.dtype.limits[0]) & (y == -1)
    return select(traps, 1, y)


def divide(x: Tile, y: Tile) -> Tile:
    return x / y if x.dtype.is_float else select(y == 0, -1, x / _safe_divisor(x, y))


def remainder(x: Tile, y: Tile) -> Tile:
    if x.dtype.is_float:
        return elementwise("remainder", x, y)
    return select(y == 0, x, elementwise("remainder", x, _safe_divisor(x, y)))


def power(x: Tile, y: Tile) -> Tile:
    if x.dtype.is_float:
        return elementwise("power", x, y)
    result, square = as_tile(1, x.dtype), x
    for bit in range(x.dtype.bits):
        result, square = select(y >> bit & 1 != 0, result * square, result), square * square
    return select((y < 0) & (absolute(x) != 1), 0, result)


def _as(kind: str, x: Tile) -> Tile:
    """The bits of an integer as a signed or an unsigned one."""
    dtype = integer_type("signed" if kind == "signed" else "unsigned", x.dtype.bits)
    return narrow(cast(widen(x), dtype.compute_type), dtype)


def _shift(x: Tile, count: Tile, shift: Callable[[Tile, Tile], Tile]) -> Tile:
    bits, count = x.dtype.bits, _as("unsigned", count)
    shifted = shift(_as("unsigned", x), count & (bits - 1))
    return _as(x.dtype.kind, select(count < bits, shifted, 0))


def shift_left(x: Tile, count: Tile) -> Tile:
    return _shift(x, count, lambda bits, n: bits << n)


def shift_right_logical(x: Tile, count: Tile) -> Tile:
    return _shift(x, count, lambda bits, n: bits >> n)


def shift_right_arithmetic(x: Tile, count: Tile) -> Tile:
    limited = minimum(_as("unsigned", count), x.dtype.bits - 1)
    return _as(x.dtype.kind, _as("signed", x) >> _as("signed", limited))


def popcnt(x: Tile) -> Tile:
    return _as(x.dtype.kind, elementwise("popcnt", _as("unsigned", x)))


def count_leading_zeros(x: Tile) -> Tile:
    spare = x.dtype.compute_type.bits - x.dtype.bits
    count = elementwise("count-leading-zeros", widen(_as("unsigned", x))) - spare
    return narrow(cast(count, x.dtype.compute_type), x.dtype)


def mulhi(x: Tile, y: Tile) -> Tile:
    dtype = x.dtype
    if dtype.bits < 64:
        double = integer_type(dtype.kind, 2 * dtype.compute_type.bits)
        product = cast(widen(x), double) * cast(widen(y), double)
        return narrow(cast(product >> dtype.bits, dtype.compute_type), dtype)
    # Long multiplication in 32-bit digits; a negative factor then owes the other one.
    (a, b), (c, d) = ((reinterpret(z, U64) >> 32, reinterpret(z, U64) & 0xFFFFFFFF) for z in (x, y))
    middle = a * d + (b * d >> 32)
    high = reinterpret(a * c + (middle >> 32) + (b * c + (middle & 0xFFFFFFFF) >> 32), dtype)
    return high - select(x < 0, y, 0) - select(y < 0, x, 0)
