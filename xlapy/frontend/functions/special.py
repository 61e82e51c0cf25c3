"""The common ufuncs of scipy.special.

HLO has only `erf` and `logistic`. Each of the others is an elementary part, which has its growth,
and a smooth rest. The rest is fitted to SciPy's own values when it is first needed, by a Chebyshev
series that is as long as the type's precision asks. So there are no tables of coefficients.

    erfc(x) = exp(-x²) / (x + 1) * rest((x - 3) / (x + 3))
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy import fft, special

from xlapy.frontend.functions.base import Value
from xlapy.frontend.functions.elementwise import primitive, real_only
from xlapy.frontend.functions.ufuncs import formula

POINTS = 512
MIDDLE = 3  # The x that is mapped to the middle of a series' interval.


@cache
def _series(function: Callable[[Any], Any], dtype: np.dtype[Any]) -> Any:
    """Of a function on [-1, 1]."""
    terms = fft.dct(function(np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS))) / POINTS
    terms[0] /= 2
    is_needed = abs(terms) > np.finfo(dtype).eps / 4 * abs(terms).max()
    return terms[: np.argmin(is_needed[:-1] | is_needed[1:])].astype(dtype)


def _fitted(function: Callable[[Any], Any], t: Value) -> Any:
    return chebyshev.chebval(real_only(t), _series(function, t.dtype))


def _squeezed(x: Value) -> Any:
    """Maps [0, inf] to [-1, 1]."""
    return 1 - 2 * MIDDLE / (x + MIDDLE)


def _stretched(t: Any) -> Any:
    return MIDDLE * (1 + t) / (1 - t)


def _size(x: Value) -> Any:
    return np.where(x < 0, -x, x)


def _erfcx_rest(t: Any) -> Any:
    return special.erfcx(_stretched(t)) * (_stretched(t) + 1)


def _scaled_tail(x: Value) -> Any:
    """erfcx(|x|)."""
    return _fitted(_erfcx_rest, _squeezed(_size(x))) / (_size(x) + 1)


@formula(special.erfc)
def _erfc(x: Value) -> Any:
    tail = np.exp(-x * x) * _scaled_tail(x)
    return np.where(x < 0, 2 - tail, tail)


@formula(special.erfcx)
def _erfcx(x: Value) -> Any:
    return np.where(x < 0, 2 * np.exp(np.minimum(x, 0) ** 2) - _scaled_tail(x), _scaled_tail(x))


@formula(special.ndtr)
def _ndtr(x: Value) -> Any:
    tail = np.exp(-x * x / 2) * _scaled_tail(x * math.sqrt(0.5)) / 2
    return np.where(x < 0, tail, 1 - tail)


@formula(special.log_ndtr)
def _log_ndtr(x: Value) -> Any:
    scaled = _scaled_tail(x * math.sqrt(0.5)) / 2
    return np.where(x < 0, np.log(scaled) - x * x / 2, np.log1p(-np.exp(-x * x / 2) * scaled))


DEEPEST = math.log(1 + 745)  # Beyond this, 1 - x² is too small for an f64.


def _erfinv_rest(t: Any) -> Any:
    depth = np.expm1((t + 1) / 2 * DEEPEST)
    x = np.sqrt(-np.expm1(-depth))
    far = -special.ndtri_exp(-depth - np.log(2 + 2 * x)) * math.sqrt(0.5)
    return np.where(x < 0.7, special.erfinv(x), far) / x / np.sqrt(1 + depth)


def _inverse(x: Value, remainder: Value) -> Any:
    """erfinv(x), where `remainder` is 1 - x² without cancellation."""
    depth = 1 - np.log(remainder)
    result = x * np.sqrt(depth) * _fitted(_erfinv_rest, np.log(depth) * (2 / DEEPEST) - 1)
    return np.where(remainder == 0, np.where(x < 0, -np.inf, np.inf).astype(x.dtype), result)


def _log_gamma_rest(t: Any) -> Any:
    """What Stirling's formula leaves. Its series takes over where subtracting would cancel."""
    z = _stretched(t) + 1
    series = sum(
        special.bernoulli(2 * n)[-1] / (2 * n * (2 * n - 1)) * z ** (1 - 2 * n)
        for n in range(1, 12)
    )
    direct = special.gammaln(z) - (z - 0.5) * np.log(z) + z
    return np.where(z < 7, direct, series + math.log(2 * math.pi) / 2)


def _angle(x: Value) -> Any:
    """pi * x less a multiple of pi, where x is negative."""
    return math.pi * np.where(x < 0, x - np.rint(x), 0.5)


@formula(special.gammaln)
def _gammaln(x: Value) -> Any:
    y = np.where(x < 0, 1 - x, x)
    log = np.log1p(y)
    result = y * (log - 1) + (log / 2 - np.log(y) - 1 + _fitted(_log_gamma_rest, _squeezed(y)))
    reflected = np.log(math.pi / abs(np.sin(_angle(x)))) - result
    return np.where(np.isinf(x), x, np.where(x < 0, reflected, result))


@formula(special.gamma)
def _gamma(x: Value) -> Any:
    is_negative = np.signbit(x) & ((x == 0) | (np.floor(x) % 2 == 1))
    size = np.where((x < 0) & (x == np.floor(x)), np.nan, np.exp(_gammaln(x)))
    return np.where(is_negative, -size, size)


def _digamma_rest(t: Any) -> Any:
    z = _stretched(t) + 1
    return special.psi(z) - np.log(z) + 1


@formula(special.psi)
def _digamma(x: Value) -> Any:
    y = np.where(x < 0, 1 - x, x)
    result = np.log1p(y) - 1 / y - 1 + _fitted(_digamma_rest, _squeezed(y))
    reflected = np.where(x == np.floor(x), np.nan, result - math.pi / np.tan(_angle(x)))
    return np.where(x < 0, reflected, result)


def _times(log: Callable[[Any], Any], x: Value, y: Value) -> Any:
    return x * log(np.where((x == 0) & (y == y), 1, y))


_FORMULAS: dict[Any, Any] = {
    special.erf: partial(primitive, "erf"),
    special.expit: partial(primitive, "logistic"),
    special.logit: lambda p: np.where(p < 0.25, np.log(p / (1 - p)), 2 * np.arctanh(2 * p - 1)),
    special.log_expit: lambda x: -np.logaddexp(0, -x),
    special.erfinv: lambda x: _inverse(x, (1 - x) * (1 + x)),
    special.erfcinv: lambda y: _inverse(1 - y, y * (2 - y)),
    special.ndtri: lambda p: _inverse(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2),
    special.xlogy: partial(_times, np.log),
    special.xlog1py: partial(_times, np.log1p),
    special.entr: lambda x: np.where(x < 0, -np.inf, -_times(np.log, x, x)),
    special.expm1: np.expm1,
    special.log1p: np.log1p,
    special.cbrt: np.cbrt,
}
for _ufunc, _function in _FORMULAS.items():
    formula(_ufunc)(_function)
