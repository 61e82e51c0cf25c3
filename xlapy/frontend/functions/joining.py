"""Functions that lay copies of elements out anew: joining, padding, rolling and repeating.

NumPy is asked what it would do to the positions along an axis, and `rearranged` does that to the
tracer. Runs of positions become slices, which fuse better than a gather:

    np.pad(np.arange(4), 1, "wrap") = [3, 0, 1, 2, 3, 0]    ->    x[3:], x[:], x[:1]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from xlapy.frontend import trees
from xlapy.frontend.dispatch import data_dependent
from xlapy.frontend.functions.base import (
    Value,
    along,
    axes_of,
    holds_tracer,
    implements,
    lift,
    make,
    part,
    promote,
)
from xlapy.frontend.functions.indexing import gather
from xlapy.hlo import ops

MOST_RUNS = 4


def rearranged(x: Value, axis: int, positions: npt.NDArray[Any]) -> Any:
    """`np.take` for constant positions."""
    runs, rest = list[Any](), positions
    while rest.size and len(runs) < MOST_RUNS:
        step = int(rest[1] - rest[0]) if rest.size > 1 and abs(rest[1] - rest[0]) < 2 else 1
        length = int(np.argmin(np.append(np.diff(rest) == step, False))) + 1
        first, rest = int(rest[0]), rest[length:]
        run = part(part(x, axis, slice(first, None, step or 1)), axis, slice(length if step else 1))
        runs.append(np.broadcast_to(run, (*x.shape[:axis], length, *x.shape[axis + 1 :])))
    return gather(x, positions, axis) if rest.size or not runs else np.concatenate(runs, axis)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Value], axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = [lift(x, dtype) for x in arrays]
    parts = promote(*(x.astype(x.dtype) if axis is not None else x.reshape(-1) for x in parts))
    return make(ops.Concatenate(axes_of(parts[0], axis or 0)[0]), *parts)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if type(x) is list else 0

    def joined(x: Any, level: int) -> Any:
        if (type(x) is list) != (level > 0):
            raise ValueError("its lists must nest equally deeply")
        if not level:
            return lift(x)[(None,) * (rank - np.ndim(x))]
        return concatenate([joined(item, level - 1) for item in x], -level)

    rank = max(depth(arrays), *map(np.ndim, trees.flatten(arrays)[0]))
    return joined(arrays, depth(arrays))


@implements(np.stack)
def stack(arrays: Sequence[Value], axis: int = 0, *, dtype: Any = None) -> Any:
    return concatenate([np.expand_dims(lift(x), axis) for x in arrays], axis, dtype=dtype)


def _stack_along(axis: int, raise_rank: Callable[..., Any], tup: Any, *, dtype: Any = None) -> Any:
    parts = [raise_rank(lift(x)) for x in tup]
    return concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype)


implements(np.vstack)(partial(_stack_along, 0, np.atleast_2d))
implements(np.hstack)(partial(_stack_along, 1, np.atleast_1d))
implements(np.dstack)(partial(_stack_along, 2, np.atleast_3d))
implements(np.column_stack)(
    partial(_stack_along, 1, lambda x: x.reshape(-1, 1) if x.ndim < 2 else x)
)
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


def _pairs(values: Value, rank: int) -> Any:
    return np.broadcast_to(lift(values) if holds_tracer(values) else values, (rank, 2))


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: Any = "constant", *, constant_values: Value = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"xlapy cannot trace the mode {mode!r}")
    widths, fills = _pairs(np.asarray(pad_width), array.ndim), _pairs(constant_values, array.ndim)
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError("the widths must be integers, and not negative")
    if mode == "constant" and not lift(constant_values).ndim:
        padding = tuple((low, high, 0) for low, high in widths.tolist())
        return make(ops.Pad(padding), array, lift(constant_values, array.dtype))
    for axis, (low, high) in enumerate(widths.tolist()):
        if mode != "constant":
            array = rearranged(array, axis, np.pad(np.arange(array.shape[axis]), (low, high), mode))
            continue
        for fill, own in (fills[axis, 0], (low, 0)), (fills[axis, 1], (0, high)):
            one_side = [own if a == axis else (0, 0) for a in range(array.ndim)]
            array = pad(array, one_side, constant_values=fill)
    return array


@implements(np.roll)
def roll(a: Value, shift: Value, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.shape)
    shifts, axes = list(np.atleast_1d(shift)), np.atleast_1d(axis).tolist()
    for number in range(np.broadcast_shapes(len(shifts), len(axes))[0]):
        (own,), by = axes_of(a, axes[number % len(axes)]), shifts[number % len(shifts)]
        size = a.shape[own]
        if holds_tracer(by):
            a = gather(a, (np.arange(size, like=a) - lift(by, int)) % size, own)
        elif cut := -int(by) % max(size, 1):
            a = concatenate([part(a, own, slice(cut, None)), part(a, own, slice(cut))], own)
    return a


def _repeated(x: Value, counts: Sequence[int], *, each: bool) -> Any:
    """Repeats along every axis: each element in turn, or else the whole axis."""
    pairs = [(n, count) if each else (count, n) for n, count in zip(x.shape, counts, strict=True)]
    spaced = np.expand_dims(x, tuple(range(each, 2 * x.ndim, 2)))
    return np.broadcast_to(spaced, sum(pairs, ())).reshape([math.prod(pair) for pair in pairs])


@implements(np.tile)
def tile(A: Value, reps: Any) -> Any:
    counts = np.atleast_1d(np.asarray(reps)).tolist()
    x = A.reshape((1,) * (len(counts) - A.ndim) + A.shape)
    return _repeated(x, [1] * (x.ndim - len(counts)) + counts, each=False)


@implements(np.repeat)
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Any:
    if holds_tracer(repeats):
        raise data_dependent("a repeat by traced counts")
    a, axis = along(a, axis)
    if np.ndim(repeats):
        return rearranged(a, axis, np.repeat(np.arange(a.shape[axis]), repeats))
    return _repeated(a, [int(repeats) if own == axis else 1 for own in range(a.ndim)], each=True)


@implements(np.delete)
def delete(arr: Value, obj: Any, axis: int | None = None) -> Any:
    x, axis = along(arr, axis)
    key = obj if isinstance(obj, slice | int | list) else np.asarray(obj)
    return rearranged(x, axis, np.delete(np.arange(x.shape[axis]), key))


def _shift(direction: int, x: Value, axes: Any = None) -> Any:
    chosen = axes_of(x, axes)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


implements(np.fft.fftshift)(partial(_shift, 1))
implements(np.fft.ifftshift)(partial(_shift, -1))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Value, *arguments: Any, **keywords: Any) -> Any:
    from xlapy.frontend.transforms import vmap  # It stands on these functions.

    (axis,), rows = axes_of(arr, axis), np.moveaxis(arr, axis, -1)
    flat = vmap(lambda row: func1d(row, *arguments, **keywords))(rows.reshape(-1, rows.shape[-1]))
    result, own = flat.reshape(rows.shape[:-1] + flat.shape[1:]), flat.ndim - 1
    return np.moveaxis(result, range(result.ndim - own, result.ndim), range(axis, axis + own))
