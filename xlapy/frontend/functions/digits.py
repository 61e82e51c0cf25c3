"""The ufuncs that work on a float's exponent, or on an integer's divisors.

np.ldexp(x, n)    ->    x times two powers of 2, each made by shifting its exponent into place
np.gcd(x, y)      ->    Euclid's algorithm, as a loop that ends when every element is done
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.frontend.functions.base import Value, lift
from xlapy.frontend.functions.ufuncs import formula


def _scaled(x: Value, exponent: Value) -> Any:
    """In two steps, since the whole power of 2 may be no float."""
    limits, word = np.finfo(x.dtype), f"i{x.dtype.itemsize}"
    for part in exponent >> 1, exponent - (exponent >> 1):
        x = x * (lift(part + limits.maxexp - 1, word) << limits.nmant).view(x.dtype)
    return x


@formula(np.frexp)
def _frexp(x: Value) -> tuple[Any, Any]:
    limits = np.finfo(x.dtype)
    is_subnormal = abs(x) < limits.smallest_normal
    normal = abs(np.where(is_subnormal, x * 2.0**limits.nmant, x))
    field = lift(normal.view(f"i{x.dtype.itemsize}") >> limits.nmant, np.int32)
    exponent = np.where(is_subnormal, field - limits.nmant, field) + limits.minexp
    exponent = np.where(np.isfinite(x) & (x != 0), exponent, 0)
    return _scaled(x, -exponent), exponent


@formula(np.ldexp)
def _ldexp(x: Value, exponent: Value) -> Any:
    """From a fraction near 1, only the last multiplication rounds."""
    (fraction, own), most = _frexp(x), np.finfo(x.dtype).maxexp * 3 // 2
    return _scaled(fraction, np.clip(own + np.clip(exponent, -2 * most, 2 * most), -most, most))


def _magnitude(x: Value) -> Any:
    return lift(abs(x), f"u{x.dtype.itemsize}")


@formula(np.gcd)
def _gcd(x: Value, y: Value) -> Any:
    from xlapy.frontend.control import while_loop  # It imports this package.

    def step(pair: tuple[Any, Any]) -> tuple[Any, Any]:
        return np.where(pair[1] == 0, *pair), np.fmod(*pair)

    return while_loop(lambda pair: pair[1].any(), step, (_magnitude(x), _magnitude(y)))[0]


@formula(np.lcm)
def _lcm(x: Value, y: Value) -> Any:
    return _magnitude(x) // _gcd(x, y) * _magnitude(y)
