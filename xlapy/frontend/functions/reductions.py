"""Reductions, running reductions and statistics. All rest on `ufunc.reduce` and `accumulate`.

np.add.reduce(x, axis=1)        ->    reduce(x, 0), dimensions={1}, to_apply=add
np.add.accumulate(x, axis=1)    ->    reduce-window, with a window as long as the axis
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xlapy.frontend.dispatch import unsupported
from xlapy.frontend.functions.base import (
    Axes,
    Value,
    along,
    axes_of,
    check,
    element_type,
    implements,
    inexact,
    iota,
    lift,
    make,
    widened,
)
from xlapy.frontend.functions.elementwise import OPCODES, detached
from xlapy.frontend.functions.slicing import index_type
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import compare, select
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.reduction import identity_element

_ON_BOOLS: dict[Any, Any] = {
    np.add: np.bitwise_or, np.maximum: np.bitwise_or, np.logical_or: np.bitwise_or,
    np.multiply: np.bitwise_and, np.minimum: np.bitwise_and, np.logical_and: np.bitwise_and,
    np.logical_xor: np.bitwise_xor,
}  # fmt: skip


def _operand(ufunc: np.ufunc, x: Value, dtype: Any) -> tuple[Any, str]:
    """`x` in the type that NumPy reduces in, and the opcode for that type."""
    x = lift(x, ufunc.reduce(np.zeros(1, lift(x).dtype), dtype=dtype).dtype)
    if ufunc not in (*_ON_BOOLS, *_ON_BOOLS.values()):  # Only these may be taken in any order.
        raise unsupported(f"a reduction by {ufunc.__name__}")
    return x, OPCODES[_ON_BOOLS.get(ufunc, ufunc) if x.dtype == bool else ufunc]


def _neutral(opcode: str, x: Tracer) -> Any:
    neutral = identity_element(opcode, element_type(x.dtype).real_type)
    return lift(neutral, x.dtype)


def _kept(result: Value, axes: tuple[int, ...], keepdims: bool) -> Any:
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Value,
    axis: Axes = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Value = None,
    where: Value = True,
) -> Any:
    if ufunc in _COMPOUND and initial is None and where is True:
        return _COMPOUND[ufunc](lift(array, dtype), axis, keepdims=keepdims)
    x, opcode = _operand(ufunc, array, dtype)
    axes = () if not x.ndim and axis in (0, -1) else axes_of(x, axis)
    may_be_empty = where is not True or not all(x.shape[axis] for axis in axes)
    if ufunc.identity is None and initial is None and may_be_empty:
        raise ValueError("it may have nothing to reduce, so it needs initial=")
    x = x if where is True else np.where(np.broadcast_to(where, x.shape), x, _neutral(opcode, x))
    combiner = builder.combiner(opcode, element_type(x.dtype))
    result = make(ops.Reduce(tuple(sorted(axes)), combiner), x, _neutral(opcode, x)) if axes else x
    return _kept(
        result if initial is None else ufunc(result, lift(initial, x.dtype)), axes, keepdims
    )


@implements(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, array: Value, axis: int = 0, dtype: Any = None) -> Any:
    x, opcode = _operand(ufunc, array, dtype)
    (axis,), combiner = axes_of(x, axis), builder.combiner(opcode, element_type(x.dtype))
    window = [ops.window.WindowAxis(1)] * x.ndim
    window[axis] = ops.reduction.scan_windows(x.shape[axis])[0]
    return make(ops.ReduceWindow(combiner, tuple(window)), x, _neutral(opcode, x)) if x.size else x


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Value, b: Value, **keywords: Any) -> Any:
    return ufunc(lift(a)[..., *[None] * np.ndim(b)], lift(b), **keywords)


def _whole(ufunc: np.ufunc, a: Value, axis: Axes = None, *arguments: Any, **keywords: Any) -> Any:
    return reduce(ufunc, a, axis, *arguments, **keywords)


def _running(ufunc: np.ufunc, a: Value, axis: int | None = None, dtype: Any = None) -> Any:
    return accumulate(ufunc, *along(a, axis), dtype)


def _running_from_identity(
    ufunc: np.ufunc, x: Value, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    if axis is None and x.ndim > 1:
        raise ValueError("an array of several dimensions needs an axis")
    totals = _running(ufunc, x, axis, dtype)
    widths = [
        (int(include_initial and a == (axis or 0) % totals.ndim), 0) for a in range(totals.ndim)
    ]
    return np.pad(totals, widths, constant_values=ufunc.identity)


def _count(x: Tracer, axis: Axes, keepdims: bool, where: Value) -> Any:
    if where is True:
        return math.prod(x.shape[own] for own in axes_of(x, axis))
    return np.sum(np.broadcast_to(lift(where), x.shape), axis, keepdims=keepdims)


@implements(np.mean)
def mean(
    a: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Value = True
) -> Any:
    x = inexact(a) if dtype is None else lift(a, dtype)
    total = inexact(np.sum(widened(x), axis, keepdims=keepdims, where=where))
    return lift(total / lift(_count(x, axis, keepdims, where), total.dtype), x.dtype)


@implements(np.var)
def var(
    a: Value,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Value = True,
    correction: Any = 0,
) -> Any:
    x = inexact(lift(a, dtype))
    centred = widened(x) - mean(widened(x), axis, keepdims=True, where=where)
    squares = centred.real**2 + centred.imag**2 if x.dtype.kind == "c" else centred**2
    freedom = np.maximum(_count(x, axis, keepdims, where) - (ddof or correction), 0)
    total = np.sum(squares, axis, keepdims=keepdims, where=where)
    return lift(total / lift(freedom, total.dtype), x.real.dtype)


@implements(np.average)
def average(a: Value, axis: Any = None, weights: Value = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = lift(a), lift(weights)
    weights = lift(weights, np.result_type(inexact(a).dtype, weights.dtype))
    if weights.shape != a.shape:
        if weights.shape != (a.shape[axis],):
            raise ValueError("the weights must have the shape of the array, or of its axis")
        weights = np.expand_dims(weights, ops.base.others(axes_of(a, axis), a.ndim))
    total = np.sum(weights, axis, keepdims=keepdims)
    check(total != 0, "the weights of an average sum to zero.")
    return np.sum(a * weights, axis, keepdims=keepdims) / total


def _best(direction: str, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Reduces (value, position) pairs. A NaN beats any number, and the earlier wins a tie."""
    x, own = along(a, axis)
    if not x.shape[own] or x.dtype.kind == "c":
        raise ValueError("it needs at least one real number")
    x = lift(x, np.uint8) if x.dtype == bool else x

    def better(a: Instruction, i: Instruction, b: Instruction, j: Instruction) -> list[Instruction]:
        is_nan = compare("NE", a, a)
        ties = compare("EQ", a, b) | (is_nan & compare("NE", b, b))
        wins = select(ties, compare("LT", i, j), compare(direction, a, b) | is_nan)
        return [select(wins, a, b), select(wins, i, j)]

    positions = iota(x.shape, own, index_type(x.shape[own]))
    worst = lift(element_type(x.dtype).limits[direction == "LT"], x.dtype)
    starts = worst, lift(x.shape[own], positions.dtype)
    combiner = builder.build("better", [y.instruction.shape for y in starts] * 2, better)
    found = make(ops.Reduce((own,), combiner), x, positions, *starts)[1]
    return _kept(lift(found, np.intp), axes_of(a, axis), keepdims)


def _nan_extreme(ufunc: np.ufunc, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Any:
    worst = element_type(a.dtype).limits[ufunc is np.minimum]
    best = reduce(ufunc, _without_nan(a, worst), axis, keepdims=keepdims)
    if not element_type(a.dtype).is_float:
        return best
    return np.where(np.all(a != a, axis, keepdims=keepdims), np.nan, best)


def _log_sum_exp(a: Value, axis: Axes, *, keepdims: bool) -> Any:
    x = lift(a, np.logaddexp.resolve_dtypes((a.dtype, a.dtype, None))[-1])
    top = detached(np.max(widened(x), axis, keepdims=True, initial=-np.inf))
    shift = np.where(np.isfinite(top), top, 0)
    total = np.log(np.sum(np.exp(x - shift), axis, keepdims=True)) + shift
    return lift(total if keepdims else np.squeeze(total, axes_of(x, axis)), x.dtype)


_COMPOUND: dict[Any, Callable[..., Any]] = {
    np.fmax: partial(_nan_extreme, np.maximum),
    np.fmin: partial(_nan_extreme, np.minimum),
    np.logaddexp: _log_sum_exp,
}


def _without_nan(a: Value, fill: Any) -> Any:
    return np.where(a != a, lift(fill, a.dtype), a)


def _filling_nan(
    function: Callable[..., Any], fill: int, a: Value, *rest: Any, **named: Any
) -> Any:
    return function(_without_nan(a, fill), *rest, **named)


def _skipping_nan(function: Callable[..., Any], a: Value, *rest: Any, **named: Any) -> Any:
    return function(a, *rest, **named | {"where": (a == a) & named.get("where", True)})


def _nan_best(direction: str, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Any:
    check(np.any(a == a, axis), "a slice holds only NaN, so it has no best position.")
    worst = element_type(a.dtype).limits[direction == "LT"]
    return _best(direction, _without_nan(a, worst), axis, keepdims=keepdims)


@implements(np.cov)
def cov(
    m: Value, y: Value = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Any:
    parts = [np.atleast_2d(lift(x)) for x in (m, y) if x is not None]
    rows = np.concatenate([x if rowvar or np.ndim(m) < 2 else x.T for x in parts])
    rows = lift(rows, np.result_type(rows, np.float64))
    centred, lost = rows - rows.mean(1, keepdims=True), int(not bias) if ddof is None else ddof
    return np.squeeze(centred @ centred.T.conj() / max(rows.shape[1] - lost, 0))


@implements(np.corrcoef)
def corrcoef(x: Value, y: Value = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance).real)
    scaled = covariance / deviations[:, None] / deviations
    return scaled if scaled.dtype.kind == "c" else np.clip(scaled, -1, 1)


_WHOLE: dict[Any, Any] = {
    np.sum: np.add, np.prod: np.multiply, np.max: np.maximum, np.amax: np.maximum,
    np.min: np.minimum, np.amin: np.minimum, np.all: np.logical_and, np.any: np.logical_or,
}  # fmt: skip
for _function, _ufunc in _WHOLE.items():
    implements(_function)(partial(_whole, _ufunc))
implements(np.cumsum)(partial(_running, np.add))
implements(np.cumprod)(partial(_running, np.multiply))
implements(np.cumulative_sum)(partial(_running_from_identity, np.add))
implements(np.cumulative_prod)(partial(_running_from_identity, np.multiply))
implements(np.argmax)(partial(_best, "GT"))
implements(np.argmin)(partial(_best, "LT"))
implements(np.std)(lambda *arguments, **keywords: np.sqrt(var(*arguments, **keywords)))
implements(np.ptp)(lambda a, *rest, **named: np.max(a, *rest, **named) - np.min(a, *rest, **named))
implements(np.count_nonzero)(lambda a, *rest, **named: np.sum(lift(a, bool), *rest, **named))
implements(np.array_equal)(lambda a1, a2: np.shape(a1) == np.shape(a2) and np.all(np.equal(a1, a2)))
implements(np.nanmax)(_COMPOUND[np.fmax])
implements(np.nanmin)(_COMPOUND[np.fmin])
implements(np.nanargmax)(partial(_nan_best, "GT"))
implements(np.nanargmin)(partial(_nan_best, "LT"))
implements(np.nansum)(partial(_filling_nan, np.sum, 0))
implements(np.nanprod)(partial(_filling_nan, np.prod, 1))
implements(np.nancumsum)(partial(_filling_nan, np.cumsum, 0))
implements(np.nancumprod)(partial(_filling_nan, np.cumprod, 1))
implements(np.nanmean)(partial(_skipping_nan, np.mean))
implements(np.nanvar)(partial(_skipping_nan, np.var))
implements(np.nanstd)(partial(_skipping_nan, np.std))
