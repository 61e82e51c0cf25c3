"""New arrays, copies and conversions.

`np.zeros(3)` has no tracer among its arguments, so NumPy runs it and its result is a constant.
With `like=x` it comes here, and its result can take traced values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xlapy.frontend.dispatch import registers
from xlapy.frontend.functions.base import (
    Value,
    element_type,
    implements,
    inexact,
    iota,
    lift,
    promote,
    require_default,
    require_traced,
    spread,
)
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import F32, ElementType
from xlapy.hlo.graph import Instruction


def _new(value: Instruction, *, is_row_major: bool = True) -> Any:
    result = Tracer(value)
    result.is_scalar, result.is_row_major = False, is_row_major or result.ndim < 2
    return result


def _is_row_major(original: Tracer, order: Any) -> bool:
    """Whether NumPy's copy certainly is."""
    return order == "C" or (original.is_row_major and order != "F")


@registers(np.full)
def full(
    shape: Any, fill_value: Value, dtype: Any = None, order: str = "C", device: Any = None
) -> Any:
    return _new(
        spread(lift(fill_value, dtype), np.broadcast_shapes(shape)), is_row_major=order == "C"
    )


@registers(np.full_like)
def full_like(
    a: Value,
    fill_value: Value,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Any:
    order = "C" if _is_row_major(a, order) else order
    return full(a.shape if shape is None else shape, fill_value, dtype or a.dtype, order)


def _filled(fill: int, shape: Any, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
    return full(shape, fill, dtype or float, *arguments, **keywords)


def _filled_like(fill: int, a: Value, *arguments: Any, **keywords: Any) -> Any:
    return full_like(a, fill, *arguments, **keywords)


registers(np.zeros, np.empty)(partial(_filled, 0))
registers(np.ones)(partial(_filled, 1))
registers(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
registers(np.ones_like)(partial(_filled_like, 1))


@registers(np.array)
def array(
    object: Value, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", ndmin: int = 0
) -> Any:
    x = lift(object, dtype)
    dims = (1,) * (ndmin - x.ndim) + x.shape
    result = _new(spread(x, dims), is_row_major=_is_row_major(x, order))
    is_shared = x is object or (isinstance(object, np.ndarray) and object.dtype == x.dtype)
    if copy or not is_shared or x.is_scalar:
        return result
    is_same = order in (None, "K", "A") or (order == "C" and x.is_row_major)
    return np.reshape(x, dims) if is_same else x.twin(result.instruction)


@registers(np.asarray, np.asanyarray)
def asarray(
    a: Value, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Any:
    return array(a, dtype, copy=copy, order=order)


registers(np.ascontiguousarray)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1)
)
registers(np.copy)(lambda a, order="K", subok=False: array(a, order=order))
registers(np.ndarray.copy)(lambda a, order="C": a if a.is_scalar else array(a, order=order))


@registers(np.astype, np.ndarray.astype)
def astype(
    x: Value, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot convert {x.dtype} to {np.dtype(dtype)} with casting={casting!r}")
    if not copy and x.dtype == dtype:
        return asarray(x, order=order)
    value, wanted = x.instruction, element_type(dtype)
    converted = _narrow_product(value, wanted) or builder.convert(value, wanted)
    result = _new(converted, is_row_major=_is_row_major(x, order))
    result.is_scalar = x.is_scalar
    return result


def _narrow_product(x: Instruction, dtype: ElementType) -> Instruction | None:
    """NumPy's product of two bf16 is an f32. Rounded back at once, it is the usual bf16 dot.

    The value is the same, but its gradient too is then made of bf16 products.
    """
    match x:
        case Instruction(ops.Transpose() | ops.Reshape(), [y]):
            return (inner := _narrow_product(y, dtype)) and builder.make(x.op, inner)
        case Instruction(ops.Dot() as op, [a, b]) if op.dtype is F32 is not dtype:
            if a.array.dtype is b.array.dtype is dtype and dtype.is_float:
                return builder.make(replace(op, dtype=dtype), a, b)
    return None


@registers(np.arange)
def arange(*arguments: Any, **keywords: Any) -> Any:
    """Whole numbers come from an iota, which a kernel computes instead of reading."""
    is_whole = 0 < len(arguments) < 4 and all(isinstance(x, int | np.integer) for x in arguments)
    if is_whole and keywords.keys() <= {"dtype"} and all(arguments[2:]):
        numbers = range(*arguments)
        dtype = np.dtype(
            keywords.get("dtype") or np.result_type(np.intp, *map(np.asarray, arguments))
        )
        reach = max(abs(numbers.start), abs(numbers.stop), abs(numbers.step))
        if len(numbers) > 1 and dtype.kind == "i" and reach < min(2**62, np.iinfo(dtype).max):
            counter = iota([len(numbers)], 0, np.int32 if reach < 2**30 else np.int64)
            return array(counter * numbers.step + numbers.start, dtype)
    return array(np.arange(*arguments, **keywords))


def _band(compare: Callable[..., Any], rows: int, columns: int | None, k: int) -> Any:
    return compare(iota([rows], 0)[:, None] + k, iota([rows if columns is None else columns], 0))


@registers(np.eye)
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float, **options: Any) -> Any:
    return array(_band(np.equal, N, M, k), dtype or float, order=options.get("order", "C"))


@registers(np.tri)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Any:
    return array(_band(np.greater_equal, N, M, k), dtype or float, order="C")


def _triangle(compare: Callable[..., Any], m: Value, k: int = 0) -> Any:
    rows, columns = (m.shape * 2)[-2:]
    return np.where(_band(compare, rows, columns, k), m, np.zeros((), m.dtype))


registers(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))
implements(np.tril)(partial(_triangle, np.greater_equal))
implements(np.triu)(partial(_triangle, np.less_equal))


@registers(np.diag)
def diag(v: Value, k: int = 0) -> Any:
    if v.ndim != 1:
        np.diag(np.empty((0,) * v.ndim))
        return np.diagonal(v, k)
    padded = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(eye(len(padded), k=k, dtype=bool), padded, np.zeros((), v.dtype))


@implements(np.linspace)
def linspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = map(inexact, np.broadcast_arrays(*promote(start, stop)))
    steps = iota((num, *start.shape), 0, start.dtype)
    values = start + steps * ((stop - start) / max(num - endpoint, 1))
    values = np.where(steps == num - 1, stop, values) if endpoint and num > 1 else values
    values = np.floor(values) if dtype and element_type(dtype).is_integer else values
    return lift(np.moveaxis(values, 0, axis), dtype)


@implements(np.logspace)
def logspace(
    start: Value, stop: Value, num: int = 50, endpoint: bool = True, base: float = 10.0
) -> Any:
    return np.power(base, linspace(start, stop, num, endpoint))


@implements(np.ix_)
def ix_(*lines: Value) -> Any:
    if any(lift(x).dtype == bool or np.ndim(x) != 1 for x in lines):
        raise ValueError("xlapy traces it for vectors of integers")
    return meshgrid(*lines, sparse=True, indexing="ij")


@implements(np.meshgrid)
def meshgrid(*xi: Value, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    require_default(copy=(copy, True))
    grids = np.meshgrid(*(np.empty(np.size(x)) for x in xi), sparse=True, indexing=indexing)
    lines = tuple(lift(x).reshape(grid.shape) for x, grid in zip(xi, grids, strict=True))
    return lines if sparse else np.broadcast_arrays(*lines)


@registers(np.copyto)
def copyto(dst: Value, src: Value, casting: Any = "same_kind", where: Value = True) -> None:
    require_traced(dst)
    if not np.can_cast(np.result_type(src, dst.dtype), dst.dtype, casting):
        raise TypeError(f"cannot write {np.result_type(src)} to {dst.dtype}")
    dst[...] = src if where is True else np.where(where, lift(src, dst.dtype), dst)


registers(np.ndarray.fill)(lambda a, value: a.assign(spread(lift(value, a.dtype), a.shape)))
registers(np.putmask)(lambda a, mask, values: copyto(a, _cycled(values, a), "unsafe", mask))


def _cycled(values: Value, like: Value) -> Any:
    flat = np.ravel(lift(values))
    return np.tile(flat, -(-like.size // flat.size))[: like.size].reshape(like.shape)


@registers(np.fill_diagonal)
def fill_diagonal(a: Value, val: Value) -> None:
    if a.ndim != 2:
        raise ValueError("xlapy traces it only for a matrix")
    line = _cycled(val, a[:, 0]) if np.ndim(val) else lift(val)
    copyto(a, line[..., None], "unsafe", eye(a.shape[0], a.shape[1], dtype=bool))
