"""Norms, linear systems and Fourier transforms.

A general system is solved by the LU factors that the compiler already makes for LAPACK's `getrf`.
"""

from __future__ import annotations

from collections import namedtuple
from functools import partial
from typing import Any

import numpy as np

from xlapy.frontend.dispatch import registers
from xlapy.frontend.functions.base import (
    Axes,
    Value,
    axes_of,
    check,
    implements,
    inexact,
    iota,
    lift,
    make,
    part,
    promote,
)
from xlapy.frontend.functions.elementwise import detached
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import ops
from xlapy.passes.expanders import lu

SlogdetResult = namedtuple("SlogdetResult", ["sign", "logabsdet"])


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Any:
    size, over = abs(inexact(x)), {"axis": axes_of(x, axis), "keepdims": keepdims}
    if ord in (np.inf, -np.inf):
        return size.max(**over, initial=0) if ord > 0 else size.min(**over)
    if ord == 0:
        return lift(size != 0, size.dtype).sum(**over)
    squares = ord == 2 and x.dtype.kind != "c"
    return ((inexact(x) if squares else size) ** ord).sum(**over) ** (1 / ord)


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    axes = axes_of(x, axis)
    if ord is None or len(axes) == 1 or (ord == "fro" and len(axes) == 2):
        order = 2 if ord is None or len(axes) == 2 else ord
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=order)
    if len(axes) != 2 or ord not in (1, -1, np.inf, -np.inf):
        raise ValueError(f"xlapy cannot trace the norm {ord!r} over {len(axes)} axes")
    sums = abs(inexact(x)).sum(axes[abs(ord) != 1], keepdims=True)
    return (
        sums.max(axes, keepdims=keepdims, initial=0)
        if ord > 0
        else sums.min(axes, keepdims=keepdims)
    )


implements(np.linalg.matrix_norm)(
    lambda x, /, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims)
)


def _square(a: Value) -> Any:
    if np.ndim(a) < 2 or np.shape(a)[-1] != np.shape(a)[-2]:
        raise ValueError("the last two axes must hold square matrices")
    return inexact(a)


@implements(np.linalg.cholesky)
def cholesky(a: Value, /, *, upper: bool = False) -> Any:
    factor = make(ops.Cholesky(lower=not upper), _square(a))
    check((factor == factor) | np.isnan(a).any(), "a matrix is not positive definite.")
    return factor


def _factored(a: Value) -> tuple[Any, Any, Any]:
    factors, pivots, first_zero = map(Tracer, lu.lu(a.instruction))
    return factors, pivots, first_zero


@implements(np.linalg.solve)
def solve(a: Value, b: Value) -> Any:
    if np.ndim(b) == 1:
        return solve(a, lift(b)[:, None])[..., 0]
    a, b = promote(_square(a), inexact(b))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    factors, pivots, first_zero = _factored(a)
    check(first_zero == 0, "a matrix is singular.")
    order = Tracer(lu.pivots_to_permutation(pivots.instruction, a.shape[-1]))
    x = np.take_along_axis(b, order[..., None], -2)
    for lower in True, False:
        x = make(ops.TriangularSolve("NO_TRANSPOSE", True, lower, unit_diagonal=lower), factors, x)
    return x


@implements(np.linalg.inv)
def inv(a: Value) -> Any:
    return solve(a, np.eye(a.shape[-1], dtype=_square(a).dtype, like=a))


def _determinant_factors(a: Value) -> Any:
    """The diagonal of U, negated where a step swapped two rows."""
    factors, pivots, _ = _factored(_square(a))
    diagonal = np.diagonal(factors, 0, -2, -1)
    return np.where(pivots == iota(pivots.shape, -1), diagonal, -diagonal)


implements(np.linalg.det)(lambda a: _determinant_factors(a).prod(-1))


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> Any:
    factors = _determinant_factors(a)
    return SlogdetResult(np.sign(detached(factors)).prod(-1), np.log(abs(factors)).sum(-1))


@registers(np.linalg.matrix_power)
def matrix_power(a: Value, n: int) -> Any:
    _square(a)
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return (
            a if n else np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape).copy()
        )
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def _transform(kind: str, a: Value, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
    result_type = getattr(np.fft, kind.lower())(np.ones(2, a.dtype)).dtype
    complex_type = np.result_type(result_type, np.complex64)
    x = np.moveaxis(
        lift(a, np.finfo(complex_type).dtype if kind == "RFFT" else complex_type), axis, -1
    )
    n = n if n is not None else 2 * (x.shape[-1] - 1) if kind == "IRFFT" else x.shape[-1]
    if n < 1:
        raise ValueError(f"it cannot transform {n} points")
    taken = n // 2 + 1 if kind == "IRFFT" else n
    x = np.pad(
        part(x, -1, slice(taken)), [(0, 0)] * (x.ndim - 1) + [(0, max(taken - x.shape[-1], 0))]
    )
    power = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}[norm]
    result = np.moveaxis(make(ops.Fft(kind, (n,)), x), -1, axis)
    return lift(
        result * float(n) ** (power if kind[0] == "I" else -power) if power else result, result_type
    )


def _transform_each(
    kind: str, usual: Axes, a: Value, s: Any = None, axes: Axes = None, norm: Any = None
) -> Any:
    """The real step is along the last axis. It is first going forwards, and last coming back."""
    chosen = axes_of(a, usual if axes is None else axes)
    *others, last = zip([None] * len(chosen) if s is None else s, chosen, strict=True)
    steps = [(kind, *last), *((kind.replace("R", ""), *step) for step in others)]
    for own, n, axis in steps[:: -1 if kind == "IRFFT" else 1]:
        a = _transform(own, a, n, axis, norm)
    return a


for _kind in "FFT", "IFFT", "RFFT", "IRFFT":
    _name = _kind.lower()
    implements(getattr(np.fft, _name))(partial(_transform, _kind))
    implements(getattr(np.fft, _name + "2"))(partial(_transform_each, _kind, (-2, -1)))
    implements(getattr(np.fft, _name + "n"))(partial(_transform_each, _kind, None))
