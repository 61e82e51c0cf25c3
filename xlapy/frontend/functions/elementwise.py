"""What NumPy's elementwise functions compute, in terms of HLO's.

The two differ at the edges. HLO's integer division truncates and gives -1 for `x / 0`; NumPy's
floors and gives 0. Each formula keeps its accuracy near zero, does not overflow before its result
does, and feeds a branch that is not taken only values whose gradient is finite.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from xlapy.frontend import graphs
from xlapy.frontend.functions.base import (
    Value,
    check,
    common_dims,
    element_type,
    implements,
    inexact,
    lift,
    make,
    promote,
    spread,
    stand_in,
)
from xlapy.frontend.functions.ufuncs import UFUNCS, formula
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.reduction import simple_combiner
from xlapy.runtime.operators import COMPARISONS

OPCODES: dict[Any, str] = {
    np.add: "add", np.subtract: "subtract", np.multiply: "multiply", np.divide: "divide",
    np.maximum: "maximum", np.minimum: "minimum", np.negative: "negate", np.positive: "copy",
    np.fabs: "abs", np.sign: "sign", np.sqrt: "sqrt", np.cbrt: "cbrt", np.exp: "exponential",
    np.expm1: "exponential-minus-one", np.log: "log", np.log1p: "log-plus-one", np.sin: "sine",
    np.cos: "cosine", np.tan: "tan", np.tanh: "tanh", np.arctan2: "atan2", np.bitwise_and: "and",
    np.bitwise_or: "or", np.bitwise_xor: "xor", np.invert: "not", np.left_shift: "shift-left",
}  # fmt: skip
LARGEST_UNROLLED_POWER = 8  # Its multiplications err by less than the power function.


def primitive(opcode: str, *operands: Value) -> Any:
    return make(ops.Elementwise(opcode), *operands)


def detached(x: Value) -> Any:
    return Tracer(graphs.detach(x.instruction))


def _kind(x: Value) -> str:
    return element_type(x.dtype).kind


def real_only(x: Value) -> Any:
    if _kind(x) == "complex":
        raise TypeError("xlapy traces it only for real numbers")
    return x


def _compare(direction: str, x: Value, y: Value) -> Any:
    if x.dtype != y.dtype:  # NumPy has loops that compare an s64 with a u64 exactly.
        signed, apply = x if _kind(x) == "signed" else y, COMPARISONS[direction.lower()]
        if_negative = apply(*((-1, 0) if signed is x else (0, -1)))
        return np.where(signed < 0, if_negative, apply(lift(x, np.uint64), lift(y, np.uint64)))
    return make(ops.Compare(direction), x if direction in ("EQ", "NE") else real_only(x), y)


UFUNCS.update({ufunc: partial(primitive, opcode) for ufunc, opcode in OPCODES.items()})
UFUNCS.update({ufunc: partial(_compare, name.upper()) for name, ufunc in COMPARISONS.items()})


@implements(np.where)
def where(condition: Value, *choices: Value) -> Any:
    if not choices:
        return np.nonzero(condition)
    operands = [lift(condition, bool), *promote(*choices)]
    dims = common_dims(*operands)
    return Tracer(builder.select(*(spread(x, dims) for x in operands)))


def _rounding(opcode: str, x: Value) -> Any:
    if _kind(x) == "complex":
        return primitive("complex", primitive(opcode, x.real), primitive(opcode, x.imag))
    return primitive(opcode, x) if _kind(x) == "float" else x


def _bits(x: Value) -> Any:
    return x.view(f"i{x.dtype.itemsize}")


def _fmod(x: Value, y: Value) -> Any:
    rest = primitive("remainder", x, y)
    return rest if _kind(x) == "float" else np.where(y == 0, 0, rest)


_SHORT_FORMULAS: dict[Any, Any] = {
    np.absolute: lambda x: x if _kind(x) in ("pred", "unsigned") else primitive("abs", x),
    np.floor: partial(_rounding, "floor"),
    np.ceil: partial(_rounding, "ceil"),
    np.rint: partial(_rounding, "round-nearest-even"),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: primitive("divide", np.ones_like(x), x),
    np.conjugate: lambda x: primitive("complex", x.real, -x.imag) if _kind(x) == "complex" else x,
    np.fmod: _fmod,
    np.fmax: lambda x, y: np.where(x != x, y, np.where(y != y, x, np.maximum(x, y))),
    np.fmin: lambda x, y: np.where(x != x, y, np.where(y != y, x, np.minimum(x, y))),
    np.logical_and: lambda x, y: lift(x, bool) & lift(y, bool),
    np.logical_or: lambda x, y: lift(x, bool) | lift(y, bool),
    np.logical_xor: lambda x, y: lift(x, bool) ^ lift(y, bool),
    np.logical_not: lambda x: ~lift(x, bool),
    np.right_shift: lambda x, y: primitive(
        "shift-right-arithmetic" if _kind(x) == "signed" else "shift-right-logical", x, y
    ),
    np.bitwise_count: lambda x: primitive("popcnt", abs(x)),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: (abs(x.real) == np.inf) | (abs(x.imag) == np.inf),
    np.isfinite: lambda x: (abs(x.real) < np.inf) & (abs(x.imag) < np.inf),
    np.signbit: lambda x: _bits(x) < 0,
    np.copysign: lambda x, y: np.where(np.signbit(x) == np.signbit(y), x, -x),
    np.heaviside: lambda x, y: np.where(x == 0, y, np.where(x < 0, 0, np.sign(x))),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.exp2: lambda x: 2**x,
    np.float_power: np.power,
    np.floor_divide: lambda x, y: np.divmod(x, y)[0],
    np.remainder: lambda x, y: np.divmod(x, y)[1],
    np.arctan: lambda x: np.arctan2(real_only(x), 1),
    np.arcsin: lambda x: np.arctan2(real_only(x), np.sqrt((1 - x) * (1 + x))),
    np.arccos: lambda x: np.arctan2(np.sqrt((1 - x) * (1 + real_only(x))), x),
    np.arctanh: lambda x: (np.log1p(real_only(x)) - np.log1p(-x)) / 2,
}
_SHORT_FORMULAS |= {
    np.radians: _SHORT_FORMULAS[np.deg2rad],
    np.degrees: _SHORT_FORMULAS[np.rad2deg],
}
for _ufunc, _function in _SHORT_FORMULAS.items():
    formula(_ufunc)(_function)


@formula(np.divmod)
def _divmod(x: Value, y: Value) -> tuple[Any, Any]:
    rest = np.fmod(x, y)
    rounds_up = (rest != 0) & ((rest < 0) != (y < 0))
    floored_rest = np.where(rounds_up, rest + y, rest)
    if _kind(x) != "float":
        return np.where(y == 0, 0, primitive("divide", x, y) - rounds_up), floored_rest
    # `floor(x / y)` would be one too high where the division rounds up to a whole number.
    quotient = np.copysign(np.rint((x - rest) / y - rounds_up), x / y)
    signed_rest = np.where(rest == 0, np.copysign(rest, y), floored_rest)
    return np.where(y == 0, detached(x / y), quotient), signed_rest


@formula(np.modf)
def _modf(x: Value) -> tuple[Any, Any]:
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


@formula(np.power)
def _power(x: Value, y: Value) -> Any:
    exponent, is_float = builder.constant_value(y.instruction), _kind(x) == "float"
    if exponent is None or _kind(x) == "complex":
        if _kind(x) == "signed":
            check(y >= 0, "an integer is raised to a negative power.", "Convert it to a float.")
        return primitive("power", x, y) if exponent != 2 else x * x
    if not is_float and exponent < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    if exponent in range(LARGEST_UNROLLED_POWER + 1):
        return _repeated_product(x, int(exponent))
    if exponent in (0.5, -1):
        return np.sqrt(x) if exponent > 0 else 1 / x
    if exponent == -0.5:  # Unlike `rsqrt`, a power takes -0 to +inf, and -inf to 0.
        is_safe = _has_no_minus(x.instruction)
        return primitive("rsqrt", x if is_safe else np.where(x == -np.inf, np.inf, x + 0.0))
    return primitive("power", x, y)


def _has_no_minus(x: Instruction, depth: int = 12) -> bool:
    """Whether `x` is plainly neither negative nor -0, as a mean of squares is."""
    if (fill := builder.constant_value(x)) is not None:
        return not np.signbit(fill)
    if x.op.opcode in ("abs", "exponential") or (
        x.op.opcode == "multiply" and len({*x.operands}) < 2
    ):
        return x.array.dtype.is_float
    is_sum = isinstance(x.op, ops.Reduce) and simple_combiner(x.op.combiner) == "add"
    keeps = is_sum or x.op.opcode in (
        "add",
        "multiply",
        "divide",
        "broadcast",
        "reshape",
        "convert",
    )
    keeps &= x.array.dtype.is_float and depth > 0
    return keeps and all(_has_no_minus(y, depth - 1) for y in x.operands)


def _repeated_product(x: Value, count: int) -> Any:
    if count < 2:
        return x if count else np.ones_like(x)
    square = np.square(_repeated_product(x, count // 2))
    return square * x if count % 2 else square


def _logarithm(base: int, x: Value) -> Any:
    result = np.log(x) * (1 / math.log(base))
    if _kind(x) == "complex":
        return result
    # Programs take the floor of these, so a power of the base must give a whole number.
    error = detached(result - np.rint(result))
    return np.where(abs(error) <= np.finfo(x.dtype).eps * 2 * abs(result), result - error, result)


formula(np.log2)(partial(_logarithm, 2))
formula(np.log10)(partial(_logarithm, 10))


@formula(np.logaddexp)
def _logaddexp(x: Value, y: Value) -> Any:
    high, low = np.maximum(x, y), np.minimum(x, y)
    return high + np.log1p(np.exp(np.where(np.isinf(high), -np.inf, low - high)))


@formula(np.logaddexp2)
def _logaddexp2(x: Value, y: Value) -> Any:
    return np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


@formula(np.hypot)
def _hypot(x: Value, y: Value) -> Any:
    largest = detached(np.maximum(abs(x), abs(y)))
    scale = np.where(largest == 0, 1, largest)
    length = scale * np.sqrt((x / scale) ** 2 + (y / scale) ** 2)
    return np.where(np.isinf(x) | np.isinf(y), np.inf, length)


def _half_exp(x: Value) -> Any:
    """`exp(x) / 2`, which is finite for a little longer than `exp(x)` is."""
    root = np.exp(x / 2)
    return root / 2 * root


@formula(np.cosh)
def _cosh(x: Value) -> Any:
    return _half_exp(x) + _half_exp(-x)


@formula(np.sinh)
def _sinh(x: Value) -> Any:
    near = np.where(is_small := abs(x) < 1, x, 0)
    return np.where(is_small, (np.expm1(near) - np.expm1(-near)) / 2, _half_exp(x) - _half_exp(-x))


def _large(x: Value) -> Any:
    """Where adding 1 to the square of `x` changes nothing."""
    return x > np.finfo(x.dtype).eps ** -0.5


@formula(np.arcsinh)
def _arcsinh(x: Value) -> Any:
    size = np.where(is_negative := np.signbit(real_only(x)), -x, x)
    near, far = np.where(_large(size), 0, size), np.where(_large(size), size, 1)
    result = np.log1p(near + near * near / (1 + np.sqrt(1 + near * near)))
    result = np.where(_large(size), np.log(far) + math.log(2), result)
    return np.where(is_negative, -result, result)


@formula(np.arccosh)
def _arccosh(x: Value) -> Any:
    excess = np.where(_large(real_only(x)), 2, x) - 1
    result = np.log1p(excess + np.sqrt(excess) * np.sqrt(excess + 2))
    return np.where(_large(x), np.log(x) + math.log(2), result)


def _nextafter(x: Value, y: Value) -> Any:
    bits = _bits(x)
    stepped = np.where((x < y) == (x > 0), bits + 1, bits - 1).view(x.dtype)
    smallest = np.copysign(np.ones_like(bits).view(x.dtype), y)
    moved = np.where(x == y, x if x.dtype == np.float16 else y, np.where(x == 0, smallest, stepped))
    return np.where((x != x) | (y != y), np.nan, moved)


UFUNCS[np.nextafter] = _nextafter


@implements(np.clip)
def clip(
    a: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if (dtype := element_type((a := lift(a)).dtype)).is_integer:  # NumPy lets a bound be too wide.
        low = None if type(low) is int and low <= dtype.limits[0] else low
        high = None if type(high) is int and high >= dtype.limits[1] else high
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.round, np.around)
def round_(a: Value, decimals: int = 0) -> Any:
    if _kind(a) in ("signed", "unsigned"):
        return a if decimals >= 0 else lift(np.round(inexact(a), decimals), a.dtype)
    scale = 10.0 ** abs(decimals)
    if not decimals:
        return np.rint(a)
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@implements(np.isclose)
def isclose(
    a: Value, b: Value, rtol: Value = 1e-5, atol: Value = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = (lift(x, np.result_type(stand_in(a), stand_in(b), 1.0)) for x in (a, b))
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


@implements(np.nan_to_num)
def nan_to_num(x: Value, *, nan: Value = 0.0, posinf: Value = None, neginf: Value = None) -> Any:
    if _kind(real_only(x)) != "float":
        return x
    highest = np.nextafter(x.dtype.type(np.inf), x.dtype.type(0))
    fills = nan, highest if posinf is None else posinf, -highest if neginf is None else neginf
    return select([x != x, x == np.inf, x == -np.inf], [lift(y, x.dtype) for y in fills], x)


@implements(np.select)
def select(condlist: list[Value], choicelist: list[Value], default: Value = 0) -> Any:
    *choices, default = promote(*choicelist, default)
    cases = list(zip(condlist, choices, strict=True))
    return reduce(lambda rest, case: where(case[0], case[1], rest), reversed(cases), default)


@implements(np.sinc)
def sinc(x: Value) -> Any:
    angle = math.pi * np.where(x == 0, 1, inexact(x))
    return np.where(x == 0, 1, np.sin(angle) / angle)


@implements(np.angle)
def angle(z: Value, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag, z.real)
    return np.rad2deg(radians) if deg else radians


implements(np.allclose)(lambda *arguments, **keywords: isclose(*arguments, **keywords).all())
implements(np.isposinf)(lambda x: x == np.inf)
implements(np.isneginf)(lambda x: x == -np.inf)
