"""Ops that combine the elements at one index: a table of functions, compare, select and clamp.

Where the StableHLO specification leaves a result open, these give XLA's: integers wrap, `x / 0`
is -1, `x % 0` is `x`, and a shift past the width loses every bit.

>>> Elementwise("divide").evaluate(np.int8([-7, -128]), np.int8([2, 3]))
array([ -3, -42], dtype=int8)
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xlapy.hlo.attributes import choice
from xlapy.hlo.element_type import BY_NAME, BY_NUMPY, PRED
from xlapy.hlo.ops.base import OPS, Array, Maps, Op, attribute, identity_map, require, scalar_map
from xlapy.hlo.shape import Shape


class Pointwise(Op):
    """An op whose result at an index depends on its operands at that index alone."""

    def operand_maps(self, result: Shape, *operands: Shape) -> Maps:
        return tuple(identity_map(result) if x.rank else scalar_map(result) for x in operands)


def widen(x: Array) -> Array:
    return x.astype(BY_NUMPY[x.dtype].compute_type.numpy, copy=False)


def _precisely(function: Callable[..., Any]) -> Callable[..., Any]:
    """An oracle should be better than what it checks, so this works in double precision."""
    return lambda *xs: function(*(widen(x).astype(np.result_type(widen(x), float)) for x in xs))


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: function(*map(widen, xs))


def _bits(x: Array) -> tuple[Array, int]:
    """The bit patterns of integers as u64, and their width."""
    width = BY_NUMPY[x.dtype].bits
    return widen(x).astype(np.uint64) & np.uint64(2**width - 1), width


def _remainder(x: Array, y: Array) -> Array:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _divide(x: Array, y: Array) -> Array:
    return x / y if x.dtype.kind in "fc" else np.where(y == 0, ~y, (x - np.fmod(x, y)) // y)


def _extremum(prefer: Callable[[Any, Any], Any]) -> Callable[[Array, Array], Array]:
    def choose(x: Array, y: Array) -> Array:
        if x.dtype.kind != "f":
            return np.where(prefer(x, y), x, y)
        by_sign = (x == y) & prefer(np.signbit(y), np.signbit(x))  # -0 is below +0.
        return np.where(prefer(x, y) | by_sign | np.isnan(x), x, y)

    return _widened(choose)


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind in "fc":
        return _precisely(np.power)(x, y)
    return np.where(y >= 0, x ** np.maximum(y, 0), np.where(abs(x) == 1, x ** (y & 1), 0))


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, np.sign(x))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _shift(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    # NumPy shifts everything out past 64 bits, as HLO does past the type's width.
    return lambda x, y: function(_bits(x)[0], _bits(y)[0])


def _shift_right_arithmetic(x: Array, y: Array) -> Any:
    bits, width = _bits(x)
    signed = (bits << np.uint64(64 - width)).astype(np.int64) >> (64 - width)
    return signed >> np.minimum(_bits(y)[0], 63).astype(np.int64)


def _count_leading_zeros(x: Array) -> Any:
    bits, width = _bits(x)
    return sum(bits >> np.uint64(position) == 0 for position in range(width))


def _multiply_high(x: Array, y: Array) -> Any:
    product = widen(x).astype(object) * widen(y).astype(object)
    return np.asarray(product >> BY_NUMPY[x.dtype].bits, widen(x).dtype)


def _erf(x: Array) -> Any:
    from scipy.special import erf  # SciPy is slow to import, and NumPy has no erf.

    return erf(x)


def _complex(real: Array, imaginary: Array) -> Array:
    pairs = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return np.ascontiguousarray(pairs).view(np.result_type(real, np.complex64))[..., 0]


def _atan2(y: Array, x: Array) -> Any:
    if x.dtype.kind == "c":
        return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
    return np.arctan2(y, x)


class Function(NamedTuple):
    arity: int
    kinds: tuple[str, ...]  # The kinds of element that it accepts.
    meaning: Callable[..., Any]
    cost: int = 1  # Roughly, instructions an element in f32.
    result: Callable[[Any], Any] = lambda dtype: dtype


INTEGER = ("signed", "unsigned")
BITS = ("pred", *INTEGER)
FLOAT = ("float",)
INEXACT = ("float", "complex")
NUMBER = (*INTEGER, *INEXACT)
ANY = ("pred", *NUMBER)

FUNCTIONS = {
    "add": Function(2, ANY, _widened(np.add)),
    "subtract": Function(2, NUMBER, _widened(np.subtract)),
    "multiply": Function(2, ANY, _widened(np.multiply)),
    "divide": Function(2, NUMBER, _widened(_divide), 10),
    "remainder": Function(2, (*INTEGER, "float"), _widened(_remainder), 30),
    "power": Function(2, NUMBER, _widened(_power), 60),
    "mulhi": Function(2, INTEGER, _multiply_high, 2),
    "maximum": Function(2, ANY, _extremum(operator.gt)),
    "minimum": Function(2, ANY, _extremum(operator.lt)),
    "negate": Function(1, NUMBER, _widened(np.negative)),
    "abs": Function(1, NUMBER, _widened(np.abs), result=lambda dtype: dtype.real_type),
    "sign": Function(1, NUMBER, _widened(_sign), 3),
    "copy": Function(1, ANY, lambda x: x, 0),
    "and": Function(2, BITS, _widened(np.bitwise_and)),
    "or": Function(2, BITS, _widened(np.bitwise_or)),
    "xor": Function(2, BITS, _widened(np.bitwise_xor)),
    "not": Function(1, BITS, _widened(np.invert)),
    "shift-left": Function(2, INTEGER, _shift(np.left_shift), 2),
    "shift-right-logical": Function(2, INTEGER, _shift(np.right_shift), 2),
    "shift-right-arithmetic": Function(2, INTEGER, _shift_right_arithmetic, 2),
    "popcnt": Function(1, INTEGER, lambda x: np.bitwise_count(_bits(x)[0]), 4),
    "count-leading-zeros": Function(1, INTEGER, _count_leading_zeros, 4),
    "floor": Function(1, FLOAT, _widened(np.floor), 4),
    "ceil": Function(1, FLOAT, _widened(np.ceil), 4),
    "round-nearest-even": Function(1, FLOAT, _widened(np.rint), 4),
    "round-nearest-afz": Function(1, FLOAT, _widened(_round_away), 8),
    "is-finite": Function(1, FLOAT, _widened(np.isfinite), result=lambda dtype: PRED),
    "sqrt": Function(1, INEXACT, _precisely(np.sqrt), 10),
    "rsqrt": Function(1, INEXACT, _precisely(lambda x: 1 / np.sqrt(x)), 6),
    "cbrt": Function(
        1, INEXACT, _precisely(lambda x: np.cbrt(x) if np.isrealobj(x) else x ** (1 / 3)), 25
    ),
    "exponential": Function(1, INEXACT, _precisely(np.exp), 9),
    "exponential-minus-one": Function(1, INEXACT, _precisely(np.expm1), 22),
    "log": Function(1, INEXACT, _precisely(np.log), 22),
    "log-plus-one": Function(1, INEXACT, _precisely(np.log1p), 25),
    "logistic": Function(1, INEXACT, _precisely(lambda x: 1 / (1 + np.exp(-x))), 20),
    "tanh": Function(1, INEXACT, _precisely(np.tanh), 18),
    "erf": Function(1, FLOAT, _precisely(_erf), 22),
    "sine": Function(1, INEXACT, _precisely(np.sin), 30),
    "cosine": Function(1, INEXACT, _precisely(np.cos), 30),
    "tan": Function(1, INEXACT, _precisely(np.tan), 35),
    "atan2": Function(2, INEXACT, _precisely(_atan2), 45),
    "real": Function(1, INEXACT, np.real, 0, lambda dtype: dtype.real_type),
    "imag": Function(1, INEXACT, np.imag, 0, lambda dtype: dtype.real_type),
    "complex": Function(2, FLOAT, _complex, 0, lambda dtype: BY_NAME.get(f"c{2 * dtype.bits}")),
}


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `FUNCTIONS`, on operands of one shape."""

    name: str

    hints = ("result_accuracy",)

    @property
    def opcode(self) -> str:
        return self.name

    def infer(self, x: Shape, *rest: Shape) -> Shape:
        function = FUNCTIONS[self.name]
        count = 1 + len(rest)
        require(count == function.arity, f"it takes {function.arity} operands, not {count}")
        for y in rest:
            require(x == y, f"its operands {x} and {y} differ")
        dtype = function.result(x.dtype)
        require(x.dtype.kind in function.kinds and dtype, f"it does not accept {x.dtype}")
        return x.with_dtype(dtype)

    def evaluate(self, *operands: Array) -> Array:
        function = FUNCTIONS[self.name]
        dtype = function.result(BY_NUMPY[operands[0].dtype])
        return np.asarray(function.meaning(*operands)).astype(dtype.numpy, copy=False)


OPS.update(dict.fromkeys(FUNCTIONS, Elementwise))

DIRECTIONS = {
    name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")
}


@dataclass(frozen=True)
class Compare(Pointwise, opcode="compare"):
    """`TOTALORDER` sorts floats by their bits: -NaN, -inf, -0, +0, inf, NaN."""

    direction: str = attribute("direction", choice(*DIRECTIONS))
    order: str | None = attribute("type", choice("FLOAT", "SIGNED", "UNSIGNED", "TOTALORDER"), None)

    def infer(self, x: Shape, y: Shape) -> Shape:
        require(x == y, f"its operands {x} and {y} differ")
        return x.with_dtype(PRED)

    def evaluate(self, x: Array, y: Array) -> Array:
        key = total_order_key if self.order == "TOTALORDER" else widen
        return np.asarray(DIRECTIONS[self.direction](key(x), key(y)))


def total_order_key(x: Array) -> Array:
    """Integers that are ordered as `x` is under `TOTALORDER`."""
    dtype = BY_NUMPY[x.dtype]
    if not dtype.is_float:
        return widen(x)
    bits = x.view(f"u{x.itemsize}").astype(np.uint64)
    magnitude = (bits & np.uint64(2 ** (dtype.bits - 1) - 1)).astype(np.int64)
    return np.where(bits >> np.uint64(dtype.bits - 1), ~magnitude, magnitude)


@dataclass(frozen=True)
class Select(Pointwise, opcode="select"):
    def infer(self, condition: Shape, x: Shape, y: Shape) -> Shape:
        require(x == y, f"its choices {x} and {y} differ")
        fits = condition.dtype is PRED and condition.dims in ((), x.dims)
        require(fits, f"its condition must be {x.with_dtype(PRED)}, not {condition}")
        return x.with_dims(x.dims)

    def evaluate(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)


@dataclass(frozen=True)
class Clamp(Pointwise, opcode="clamp"):
    def infer(self, lower: Shape, x: Shape, upper: Shape) -> Shape:
        for bound in lower, upper:
            require(bound in (x, x.with_dims(())), f"its bound {bound} does not fit {x}")
        return x.with_dims(x.dims)

    def evaluate(self, lower: Array, x: Array, upper: Array) -> Array:
        return Elementwise("minimum").evaluate(Elementwise("maximum").evaluate(x, lower), upper)
