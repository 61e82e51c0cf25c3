"""The gradients of the elementwise functions: `(g, y, *operands) -> their cotangents`.

`y` is the result and `g` its cotangent. Where a function has a corner, these agree with JAX: a tie
in `maximum` shares the cotangent, and `abs` rises at 0. For complex numbers they follow JAX too, in
that a holomorphic function's cotangent is multiplied by its derivative, not by the conjugate.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from xlapy.hlo.builder import apply, compare, convert, select
from xlapy.hlo.graph import Instruction

X = Instruction


def _extremum(direction: str, g: X, y: X, a: X, b: X) -> tuple[X, X]:
    tied = select(compare("EQ", a, b), g * 0.5, 0)
    return select(compare(direction, a, b), g, tied), select(compare(direction, b, a), g, tied)


def _power(g: X, y: X, a: X, b: X) -> tuple[X, X]:
    """Neither `0 ** 0` nor `0 ** b` may give `0 * inf`."""
    lower = apply("power", a, select(compare("EQ", b, 0), 1, b - 1))
    return g * b * lower, g * y * apply("log", select(compare("EQ", a, 0), 1, a))


def _abs(g: X, y: X, x: X) -> tuple[X]:
    if x.array.dtype.is_float:
        return (select(compare("GE", x, 0), g, -g),)
    scale = g / select(compare("EQ", y, 0), 1, y)
    return (apply("complex", scale * apply("real", x), -scale * apply("imag", x)),)


def _imag(g: X, y: X, x: X) -> tuple[X | None]:
    return (None if x.array.dtype.is_float else -convert(g, x.array.dtype) * 1j,)


def _atan2(g: X, y: X, a: X, b: X) -> tuple[X, X]:
    scale = g / (a * a + b * b)
    return scale * b, -scale * a


DERIVATIVES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "remainder": lambda g, y, a, b: (g, -g * apply("round-nearest-even", (a - y) / b)),
    "power": _power,
    "maximum": partial(_extremum, "GT"),
    "minimum": partial(_extremum, "LT"),
    "negate": lambda g, y, x: (-g,),
    "abs": _abs,
    "copy": lambda g, y, x: (g,),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "rsqrt": lambda g, y, x: (g * -0.5 * (y / x),),
    "cbrt": lambda g, y, x: (g / (3 * y * y),),
    "exponential": lambda g, y, x: (g * y,),
    "exponential-minus-one": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log-plus-one": lambda g, y, x: (g / (x + 1),),
    "logistic": lambda g, y, x: (g * (y * (1 - y)),),
    "tanh": lambda g, y, x: (g * ((1 - y) * (1 + y)),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * apply("exponential", -(x * x)),),
    "sine": lambda g, y, x: (g * apply("cosine", x),),
    "cosine": lambda g, y, x: (-g * apply("sine", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "atan2": _atan2,
    "real": lambda g, y, x: (convert(g, x.array.dtype),),
    "imag": _imag,
    "complex": lambda g, y, a, b: (apply("real", g), -apply("imag", g)),
}
