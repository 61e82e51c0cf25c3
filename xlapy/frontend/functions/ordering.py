"""Sorting, and what rests on it or on sorted data: quantiles, searching, binning.

NumPy's order puts every NaN last and does not tell -0 from 0. The comparator maps each float to a
key with those properties, and compares keys in HLO's total order, which a radix sort can follow.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xlapy.frontend.dispatch import data_dependent, registers
from xlapy.frontend.functions.base import (
    Axes,
    Value,
    along,
    axes_of,
    check,
    holds_tracer,
    implements,
    inexact,
    iota,
    lift,
    make,
    promote,
    require_default,
)
from xlapy.frontend.functions.indexing import gather
from xlapy.frontend.functions.slicing import index_type
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import compare, select
from xlapy.hlo.graph import Instruction

MOST_COMPARED = 16  # To search so few elements, comparing with all of them beats halving.


def _precedes(a: Instruction, b: Instruction, *_: Instruction) -> Instruction:
    if not a.array.dtype.is_float:
        return compare("LT", a, b)
    a, b = (
        select(compare("NE", x, x), math.nan, select(compare("EQ", x, 0), 0, x)) for x in (a, b)
    )
    return compare("LT", a, b, "TOTALORDER")


def _sorted_by_first(axis: int, *arrays: Value) -> Any:
    if arrays[0].dtype.kind == "c":
        raise TypeError("xlapy sorts only real numbers")
    scalars = [x.instruction.array.with_dims(()) for x in arrays for _ in range(2)]
    return make(ops.Sort(axis, builder.build("precedes", scalars, _precedes), True), *arrays)


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x, axis = along(a, axis)
    return _sorted_by_first(axis, x)


@implements(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x, axis = along(a, axis)
    positions = iota(x.shape, axis, index_type(x.shape[axis]))
    return lift(_sorted_by_first(axis, x, positions)[1], np.intp)


registers(np.ndarray.sort)(lambda a, *rest, **named: a.assign(sort(a, *rest, **named).instruction))
# A sorted array is partitioned at every position.
implements(np.partition)(lambda a, kth, axis=-1: sort(a, axis))
implements(np.argpartition)(lambda a, kth, axis=-1: argsort(a, axis))


@implements(np.quantile)
def quantile(
    a: Value, q: Value, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Any:
    require_default(method=(method, "linear"))
    a = lift(a)
    example = np.ones(np.shape(q), q.dtype) if holds_tracer(q) else q
    dtype = np.quantile(np.ones(2, a.dtype), example).dtype  # This also checks a constant `q`.
    if holds_tracer(q):
        check((q >= 0) & (q <= 1), "a quantile is outside the range from 0 to 1.")
    rows, axes = _sorted_rows(a, axis)
    at = np.multiply(q, len(rows) - 1, dtype=float)
    below = np.floor(at).astype(int)
    low, high = (inexact(_rows(rows, np.minimum(below + n, len(rows) - 1))) for n in (0, 1))
    fraction = lift(at - below, dtype)[..., *[None] * (rows.ndim - 1)]
    gap = high - low
    result = np.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    return _finished(result, rows, [own + np.ndim(q) for own in axes] * keepdims)


def _sorted_rows(a: Value, axis: Axes) -> tuple[Any, tuple[int, ...]]:
    """The chosen axes as one, sorted and first."""
    axes = axes_of(a, axis)
    moved = np.moveaxis(a, axes, range(-len(axes), 0))
    length = math.prod(a.shape[own] for own in axes)
    if not length:
        raise ValueError("it needs at least one element")
    return np.moveaxis(sort(moved.reshape(*moved.shape[: a.ndim - len(axes)], length)), -1, 0), axes


def _rows(rows: Value, positions: Value) -> Any:
    return (
        gather(rows, positions)
        if np.ndim(positions) or holds_tracer(positions)
        else rows[positions]
    )


def _finished(result: Value, rows: Value, kept: list[int]) -> Any:
    return np.expand_dims(np.where(rows[-1] != rows[-1], np.nan, result), kept)


@implements(np.median)
def median(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Any:
    rows, axes = _sorted_rows(a, axis)
    middle = rows[(len(rows) - 1) // 2 : len(rows) // 2 + 1].mean(0)
    return _finished(middle, rows, list(axes) * keepdims)


@implements(np.percentile)
def percentile(a: Value, q: Value, *arguments: Any, **keywords: Any) -> Any:
    fraction = q / 100 if type(q) in (int, float) else np.true_divide(q, 100)
    return quantile(a, fraction, *arguments, **keywords)


@implements(np.searchsorted)
def searchsorted(a: Value, v: Value, side: str = "left") -> Any:
    a, v = promote(np.asarray(a, like=lift(a)), np.asarray(v, like=lift(v)))
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError("it takes a sorted array of one dimension, and the side left or right")

    def is_before(x: Value) -> Any:
        return (x < v) | ((v != v) & (x == x)) if side == "left" else (x <= v) | (v != v)

    count = np.zeros_like(v, index_type(2 * len(a)))
    if len(a) <= MOST_COMPARED:
        return lift(sum(map(is_before, a), count), np.intp)
    for bit in reversed(range(len(a).bit_length())):
        more = count + 2**bit
        count = np.where((more <= len(a)) & is_before(gather(a, more - 1)), more, count)
    return lift(count, np.intp)


@implements(np.digitize)
def digitize(x: Value, bins: Value, right: bool = False) -> Any:
    bins, side = lift(bins), "left" if right else "right"
    rises = bins[0] <= bins[-1]
    found = searchsorted(np.where(rises, bins, bins[::-1]), x, side)
    return np.where(rises, found, len(bins) - found)


@implements(np.interp)
def interp(x: Value, xp: Value, fp: Value, left: Value = None, right: Value = None) -> Any:
    x, xp, fp = lift(x, float), lift(xp, float), lift(fp, np.result_type(lift(fp).dtype, float))
    if xp.shape != fp.shape or not xp.size:
        raise ValueError("xp and fp must have one length, and not be empty")
    below = np.maximum(searchsorted(xp, x, "right") - 1, 0)
    x0, y0, x1, y1 = (gather(table, below + n) for n in (0, 1) for table in (xp, fp))
    inside = y0 + (y1 - y0) / np.where(x1 == x0, 1, x1 - x0) * (x - x0)
    before, after = fp[0] if left is None else left, fp[-1] if right is None else right
    return np.where(x < xp[0], before, np.where(x > xp[-1], after, inside))


def _totals(positions: Value, weights: Value, length: int) -> Any:
    """Positions out of range count nowhere."""
    weights = lift(1, np.intp) if weights is None else lift(weights)
    op = ops.Scatter((), (0,), (0,), 1, builder.combiner("add", weights.instruction.array.dtype))
    zeros = np.zeros_like(weights, shape=length)
    return make(op, zeros, positions, np.broadcast_to(weights, positions.shape))


@implements(np.bincount)
def bincount(x: Value, /, weights: Value = None, minlength: int = 0) -> Any:
    length = minlength if holds_tracer(x) else len(np.bincount(x, minlength=minlength))
    if not length:
        raise data_dependent("a bincount without minlength")
    if (x := lift(x)).ndim != 1 or x.dtype.kind not in "biu":
        raise ValueError("it takes integers in one dimension")
    check(
        (x >= 0) & (x < length), f"a value to count is not in range({length}).", "Raise minlength."
    )
    return _totals(lift(x, np.intp), None if weights is None else lift(weights, float), length)


@implements(np.histogram)
def histogram(
    a: Value, bins: Value = 10, range: Any = None, density: Any = None, weights: Value = None
) -> tuple[Any, Any]:
    x = lift(a).reshape(-1)
    if np.ndim(bins) or range is not None:
        edges = (
            bins
            if holds_tracer(bins)
            else np.histogram_bin_edges(np.empty(0, x.dtype), bins, range)
        )
    elif isinstance(bins, str):
        raise data_dependent(f"a histogram with bins={bins!r}")
    else:
        low, high = inexact(x.min()), inexact(x.max())
        margin = lift(low == high, low.dtype) / 2
        edges = np.linspace(low - margin, high + margin, bins + 1)
    edges = lift(edges)
    found = searchsorted(edges, x, "right") - 1 - (x == edges[-1])  # The last bin is closed.
    counts = _totals(found, weights if weights is None else np.ravel(weights), len(edges) - 1)
    return counts / lift(np.diff(edges), float) / counts.sum() if density else counts, edges


@implements(np.isin)
def isin(element: Value, test_elements: Value, *, invert: bool = False) -> Any:
    found = (lift(element)[..., None] == lift(test_elements).reshape(-1)).any(-1)
    return ~found if invert else found
