"""The functions that give another view of the same elements: reshapes, transposes, broadcasts.

NumPy works out each new shape or order of axes itself, on a stand-in, and so also checks the
arguments.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xlapy.frontend.dispatch import registers
from xlapy.frontend.functions.base import (
    Value,
    axes_of,
    common_dims,
    element_type,
    lift,
    part,
    require_default,
    stand_in,
    stretch,
)
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import inverse
from xlapy.hlo.shape import Dims


def _boundaries(dims: Dims) -> set[int]:
    return set(itertools.accumulate(dims, operator.mul, initial=1))


def reshaped(x: Tracer, dims: Dims) -> Any:
    """Splitting axes gives a view whatever the strides, but merging them may not."""
    read = partial(builder.reshape, dims=dims)
    if not x.is_row_major and not _boundaries(x.shape) <= _boundaries(dims):
        return x.twin(read(x.instruction))
    result = x.view_by(read, lambda base, new: builder.reshape(new, x.shape))
    result.is_row_major = x.is_row_major
    return result


def _like_reshape(function: Callable[..., Any], x: Value, *arguments: Any, **keywords: Any) -> Any:
    return reshaped(lift(x), function(np.asarray(stand_in(x)), *arguments, **keywords).shape)


def _at_least(function: Callable[..., Any], *arrays: Value) -> Any:
    results = tuple(_like_reshape(function, x) for x in arrays)
    return results[0] if len(results) == 1 else results


@registers(np.reshape)
def reshape(a: Value, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    dims = np.reshape(stand_in(a), shape).shape
    if order == "F":
        return np.reshape(a.T, dims[::-1], copy=copy).T
    require_default(order=(order, "C"))
    return reshaped(a.copy() if copy else a, dims)


@registers(np.ndarray.reshape)
def _reshape_method(a: Value, *shape: Any, **keywords: Any) -> Any:
    return reshape(a, shape[0] if len(shape) == 1 else shape, **keywords)


@registers(np.ravel)
def ravel(a: Value, order: str = "C") -> Any:
    flat = reshape(a, -1, order)
    return flat if a.is_row_major and order == "C" else a.twin(flat.instruction)


def _like_transpose(
    function: Callable[..., Any], a: Value, *arguments: Any, **keywords: Any
) -> Any:
    order = function(np.empty(range(a.ndim)), *arguments, **keywords).shape  # Axis n has size n.
    return a.view_by(
        partial(builder.transpose, permutation=order),
        lambda base, new: builder.transpose(new, inverse(order)),
    )


@registers(np.broadcast_to)
def broadcast_to(array: Value, shape: Any, subok: bool = False) -> Any:
    return lift(array).view_by(partial(stretch, dims=np.broadcast_shapes(shape)))


@registers(np.broadcast_arrays)
def broadcast_arrays(*arrays: Value, subok: bool = False) -> tuple[Any, ...]:
    dims = common_dims(*(lifted := [lift(x) for x in arrays]))
    return tuple(x if x.shape == dims else broadcast_to(x, dims) for x in lifted)


def _complex_part(name: str, val: Value) -> Any:
    def write(base: Instruction, new: Instruction) -> Instruction:
        parts = (new if own == name else builder.apply(own, base) for own in ("real", "imag"))
        return builder.apply("complex", *parts)

    if element_type(val.dtype).kind == "complex":
        return val.view_by(partial(builder.apply, name), write)
    return val if name == "real" else lift(np.zeros(val.shape, val.dtype))


@registers(np.ndarray.view)
def view(a: Value, dtype: Any = None) -> Any:
    new, old = (element_type(t) for t in (a.dtype if dtype is None else dtype, a.dtype))
    if old.kind == "pred" and new.is_integer and new.bits == 8:
        return a.view_by(partial(builder.convert, dtype=new))
    if new is not old and (new.bits != old.bits or {new.kind, old.kind} & {"complex", "pred"}):
        raise TypeError("xlapy traces a view only between integers and floats of one width")
    return a.view_by(partial(builder.bitcast, dtype=new), lambda _, y: builder.bitcast(y, old))


def _skewed(x: Instruction, step: int, count: int) -> Instruction:
    """Cuts the last axis into `count` rows that start `step` apart, padding it at its end."""
    *batch, length = x.array.dims
    cut = builder.slice_axis(x, -1, 0, min(length, count * step))
    padded = builder.pad_axis(cut, -1, 0, max(0, count * step - length))
    return builder.reshape(padded, (*batch, count, step))


def _flattened_pair(x: Instruction) -> Instruction:
    return builder.reshape(x, (*x.array.dims[:-2], math.prod(x.array.dims[-2:])))


@registers(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    count = np.diagonal(stand_in(a), offset, axis1, axis2).shape[-1]
    matrices = np.moveaxis(a, (axis1, axis2), (-2, -1))
    square = matrices[..., max(-offset, 0) :, max(offset, 0) :][..., :count, :count]
    return square.view_by(
        lambda x: builder.slice_axis(_flattened_pair(x), -1, 0, count * count, count + 1)
    )


@registers(sliding_window_view)
def _sliding_window_view(x: Value, window_shape: Any, axis: Any = None) -> Any:
    sliding_window_view(stand_in(x), window_shape, axis)
    axes = range(x.ndim) if axis is None else [axes_of(x, a)[0] for a in np.atleast_1d(axis)]
    for own, size in zip(axes, np.atleast_1d(window_shape).tolist(), strict=True):
        x = x.view_by(partial(_windows, axis=own, size=size))
    return x


def _windows(x: Instruction, axis: int, size: int) -> Instruction:
    """Repeats a row, and reads that with rows one longer: each then starts one element later.

    These are all moves of data, so a kernel simplifies them to reading `x[position + tap]`.
    """
    rows = builder.move_axis(x, axis, -1)
    *batch, length = rows.array.dims
    repeated = stretch(builder.reshape(rows, (*batch, 1, length)), (*batch, size + 1, length))
    taps = _skewed(_flattened_pair(repeated), length + 1, size)
    return builder.move_axis(builder.slice_axis(taps, -1, 0, length - size + 1), -1, axis)


def _like_split(function: Any, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    (axis,) = axes_of(ary, axis)
    pieces = function(np.arange(np.shape(ary)[axis]), np.asarray(indices_or_sections))
    return [part(ary, axis, slice(p[0], p[-1] + 1) if p.size else slice(0)) for p in pieces]


def _about(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A function that looks only at shapes and types."""
    return function(*(stand_in(x) if isinstance(x, Tracer) else x for x in arguments), **keywords)


def _register_each(adapter: Callable[..., Any], *functions: Any) -> None:
    for function in functions:
        registers(function)(partial(adapter, function))


def _as_written(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """NumPy's own code for a function that only slices its argument, and never converts it."""
    return function.__wrapped__(*arguments, **keywords)


_register_each(_like_reshape, np.squeeze, np.expand_dims)
_register_each(_at_least, np.atleast_1d, np.atleast_2d, np.atleast_3d)
_register_each(_like_transpose, np.transpose, np.ndarray.transpose, np.swapaxes, np.moveaxis)
_register_each(_like_transpose, np.rollaxis, np.matrix_transpose, np.linalg.matrix_transpose)
_register_each(_about, np.shape, np.ndim, np.size, np.result_type, np.can_cast)
_register_each(_about, np.iscomplexobj, np.isrealobj)
_register_each(_as_written, np.hsplit, np.vsplit, np.dsplit, np.unstack, np.flip)
_register_each(_like_split, np.split, np.array_split)
registers(np.fliplr)(lambda m: np.flip(m, 1))
registers(np.flipud)(lambda m: np.flip(m, 0))
registers(np.ndarray.conj, np.ndarray.conjugate)(lambda a: np.conj(a) if a.dtype.kind == "c" else a)
registers(np.real)(partial(_complex_part, "real"))
registers(np.imag)(partial(_complex_part, "imag"))
registers(np.ndarray.flatten)(lambda a, order="C": reshape(a, -1, order).copy())
registers(np.linalg.diagonal)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))


@registers(np.rot90)
def rot90(m: Value, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m[...]
