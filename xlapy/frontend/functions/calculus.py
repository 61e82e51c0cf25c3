"""Differences, integrals and polynomials, which are arithmetic on shifted slices."""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.frontend.dispatch import registers
from xlapy.frontend.functions.base import (
    Axes,
    Value,
    axes_of,
    implements,
    inexact,
    lift,
    part,
    require_default,
)

AFTER, BEFORE = slice(1, None), slice(None, -1)


@registers(np.diff)
def diff(a: Value, n: int = 1, axis: int = -1, prepend: Value = None, append: Value = None) -> Any:
    (axis,) = axes_of(a := lift(a), axis)
    if n < 0:
        raise ValueError("the order must not be negative")
    parts = [lift(x) for x in (prepend, a, append) if x is not None]
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    x = np.concatenate([y if y.ndim else np.broadcast_to(y, edge) for y in parts], axis) if n else a
    difference = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n):
        x = difference(part(x, axis, AFTER), part(x, axis, BEFORE))
    return x


@implements(np.gradient)
def gradient(f: Value, *spacings: Value, axis: Axes = None, edge_order: int = 1) -> Any:
    require_default(edge_order=(edge_order, 1))
    f, axes = inexact(f), axes_of(lift(f), axis)
    steps = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    slopes = tuple(_slope(f, own, step) for own, step in zip(axes, steps, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Value, axis: int, step: Value) -> Any:
    if f.shape[axis] < 2 or np.ndim(step):
        raise ValueError("xlapy traces it for even spacing, and it needs two points along an axis")
    inside = (part(f, axis, slice(2, None)) - part(f, axis, slice(-2))) / (2.0 * step)
    first, last = (
        np.diff(part(f, axis, end), axis=axis) / step for end in (slice(2), slice(-2, None))
    )
    return lift(np.concatenate([first, inside, last], axis), f.dtype)


@implements(np.trapezoid)
def trapezoid(y: Value, x: Value = None, dx: Value = 1.0, axis: int = -1) -> Any:
    (axis,) = axes_of(y := lift(y), axis)
    if x is not None:
        x = lift(x)
        dx = diff(x, axis=axis) if x.ndim > 1 else diff(x)[:, *[None] * (y.ndim - axis - 1)]
    return (dx * (part(y, axis, AFTER) + part(y, axis, BEFORE)) / 2.0).sum(axis)


@implements(np.polyval)
def polyval(p: Value, x: Value) -> Any:
    total = np.zeros_like(x := lift(x))
    for coefficient in lift(p):
        total = total * x + coefficient
    return total
