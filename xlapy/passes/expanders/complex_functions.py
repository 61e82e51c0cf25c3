"""The elementwise functions of complex numbers, in real arithmetic.

The formulas avoid squaring a part, which would overflow long before the result does.

XLA counterpart: the complex cases of ElementalIrEmitter.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xlapy.hlo.builder import apply, compare, full, select
from xlapy.hlo.graph import Instruction


class Complex(NamedTuple):
    real: Instruction
    imag: Instruction


def choose(condition: Instruction, z: Any, w: Any) -> Complex:
    return Complex(select(condition, z[0], w[0]), select(condition, z[1], w[1]))


def _number(like: Instruction, real: float) -> Complex:
    return Complex(full(like, like.array, real), full(like, like.array, 0))


def _is(x: Instruction, value: float) -> Instruction:
    return compare("EQ", x, value)


def _with_sign_of(size: Instruction, x: Instruction) -> Instruction:
    return select(compare("LT", x, 0.0, "TOTALORDER"), -size, size)


def _scaled_modulus(z: Complex) -> tuple[Instruction, Instruction]:
    """`large` and `r`, at most 1, with `|z| = large * sqrt(1 + r)`."""
    a, b = (apply("abs", part) for part in z)
    large = select(_is(a, math.inf) | _is(b, math.inf), math.inf, apply("maximum", a, b))
    ratio = apply("minimum", a, b) / large
    return large, select(compare("EQ", ratio, ratio), ratio * ratio, 0)


def modulus(z: Complex) -> Instruction:
    large, r = _scaled_modulus(z)
    return large * apply("sqrt", r + 1)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method: scale by the larger part of the divisor."""
    swap = compare("LT", apply("abs", w.real), apply("abs", w.imag))
    (a, b), (c, d) = (choose(swap, (v.imag, -v.real), v) for v in (z, w))
    ratio = d / c
    scale = c + d * ratio
    return choose(
        _is(c, 0) & _is(d, 0),
        (a / apply("abs", c), b / apply("abs", c)),
        ((a + b * ratio) / scale, (b - a * ratio) / scale),
    )


def exponential(z: Complex) -> Complex:
    size = apply("exponential", z.real)
    return Complex(
        size * apply("cosine", z.imag), select(_is(z.imag, 0), z.imag, size * apply("sine", z.imag))
    )


def exponential_minus_one(z: Complex) -> Complex:
    half = apply("sine", z.imag * 0.5)
    real = apply("exponential-minus-one", z.real) * apply("cosine", z.imag) - 2 * half * half
    return Complex(real, exponential(z).imag)


def log(z: Complex) -> Complex:
    large, r = _scaled_modulus(z)
    return Complex(
        apply("log", large) + 0.5 * apply("log-plus-one", r), apply("atan2", z.imag, z.real)
    )


def log_plus_one(z: Complex) -> Complex:
    (a, b), far = z, log(Complex(z.real + 1, z.imag))
    near = 0.5 * apply("log-plus-one", a * (a + 2) + b * b)
    return Complex(select(compare("LT", modulus(z), 0.5), near, far.real), far.imag)


def sqrt(z: Complex) -> Complex:
    a, b = z
    large = apply("sqrt", 0.5 * apply("abs", a) + 0.5 * modulus(z))
    small = select(
        _is(large, 0),
        0,
        select(_is(apply("abs", b), math.inf), math.inf, apply("abs", b) / (2 * large)),
    )
    real, size = choose(compare("LT", a, 0), (small, large), (large, small))
    return Complex(real, _with_sign_of(size, b))


def power(z: Complex, w: Complex) -> Complex:
    is_zero = _is(z.real, 0) & _is(z.imag, 0) & compare("GT", w.real, 0)
    general = choose(is_zero, (0, 0), exponential(multiply(w, log(z))))
    return choose(_is(w.real, 0) & _is(w.imag, 0), (1, 0), general)


def _hyperbolic(x: Instruction) -> tuple[Instruction, Instruction]:
    up, down = (0.5 * apply("exponential-minus-one", y) for y in (x, -x))
    return up - down, up + down + 1


def sine(z: Complex) -> Complex:
    sinh, cosh = _hyperbolic(z.imag)
    return Complex(apply("sine", z.real) * cosh, apply("cosine", z.real) * sinh)


def cosine(z: Complex) -> Complex:
    sinh, cosh = _hyperbolic(z.imag)
    return Complex(apply("cosine", z.real) * cosh, -apply("sine", z.real) * sinh)


def tanh(z: Complex) -> Complex:
    sinh, cosh = _hyperbolic(apply("minimum", apply("maximum", z.real, -20), 20))
    sin, cos = apply("sine", z.imag), apply("cosine", z.imag)
    scale = sinh * sinh + cos * cos
    return Complex(sinh * cosh / scale, sin * cos / scale)


def tan(z: Complex) -> Complex:
    a, b = tanh(Complex(-z.imag, z.real))
    return Complex(b, -a)


def atan2(y: Complex, x: Complex) -> Complex:
    (a, b), (c, d) = multiply(x, x), multiply(y, y)
    angle = log(divide(Complex(x.real - y.imag, x.imag + y.real), sqrt(Complex(a + c, b + d))))
    return Complex(angle.imag, -angle.real)


def sign(z: Complex) -> Complex:
    size = modulus(z)
    return choose(_is(size, 0), z, (z.real / size, z.imag / size))


def logistic(z: Complex) -> Complex:
    a, b = exponential(Complex(-z.real, -z.imag))
    return divide(_number(a, 1), Complex(a + 1, b))


def precedes(z: Complex, w: Complex) -> Instruction:
    """Complex numbers are ordered by their real parts first."""
    return compare("LT", z.real, w.real) | (
        compare("EQ", z.real, w.real) & compare("LT", z.imag, w.imag)
    )


FUNCTIONS: dict[str, Callable[..., Complex | Instruction]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "complex": Complex,
    "abs": modulus,
    "maximum": lambda z, w: choose(precedes(w, z), z, w),
    "minimum": lambda z, w: choose(precedes(z, w), z, w),
    "rsqrt": lambda z: divide(_number(z.real, 1), sqrt(z)),
    "cbrt": lambda z: power(z, _number(z.real, 1 / 3)),
    "exponential-minus-one": exponential_minus_one,
    "log-plus-one": log_plus_one,
}
FUNCTIONS |= {
    f.__name__: f
    for f in (
        multiply,
        divide,
        exponential,
        log,
        sqrt,
        power,
        sine,
        cosine,
        tanh,
        tan,
        atan2,
        sign,
        logistic,
    )
}
