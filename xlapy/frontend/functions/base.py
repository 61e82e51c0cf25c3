"""What the traced functions share: making tracers of values, with NumPy's types and broadcasting.

No rule of promotion is written here. NumPy is asked, about stand-ins that hold no data.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from xlapy.frontend import tracing
from xlapy.frontend.context import refusal
from xlapy.frontend.dispatch import FUNCTIONS, Function
from xlapy.frontend.signature import NUMBERS
from xlapy.frontend.tracer import WRITABLE, Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import BY_NUMPY, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Dims
from xlapy.runtime.array import as_numpy

Value = Any  # A tracer, or anything that NumPy takes for an array.
Axes = Any  # An axis, a tuple of them, or `None` for all.


def implements(*functions: Any) -> Callable[[Function], Function]:
    """For a function whose results are new arrays. It gains `out=`."""

    def register(implementation: Function) -> Function:
        def call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            start, names = _from_out_on(function)
            keywords |= zip(names, arguments[start:], strict=False)
            out = keywords.pop("out", None)
            result = _fresh(implementation(*arguments[: start if names else None], **keywords))
            return result if out is None else store(result, out[0] if type(out) is tuple else out)

        FUNCTIONS.update({function: functools.partial(call, function) for function in functions})
        return implementation

    return register


@functools.cache
def _from_out_on(function: Any) -> tuple[int, list[str]]:
    """Where `out` stands among a function's positional parameters, and the names from there on."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    start = names.index("out") if "out" in names else len(names)
    return start, names[start:]


def _fresh(result: Any) -> Any:
    """An entry may return its argument or a view of it, as `roll` by 0 does, but NumPy copies."""
    if type(result) in (tuple, list):
        return type(result)(map(_fresh, result))
    return Tracer(result.instruction) if isinstance(result, Tracer) else result


def require_traced(target: Any) -> None:
    if not isinstance(target, Tracer):
        raise refusal(f"cannot write traced values to this {type(target).__name__}.", WRITABLE)


def store(result: Tracer, out: Any, casting: Any = "same_kind") -> Tracer:
    require_traced(out)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot write {result.dtype} to {out.dtype} with casting={casting!r}")
    out.assign(spread(lift(result, out.dtype), out.shape))
    return out  # type: ignore[no-any-return]


def element_type(dtype: Any) -> ElementType:
    if np.dtype(dtype) not in BY_NUMPY:
        raise TypeError(f"HLO has no type like {np.dtype(dtype)}")
    return BY_NUMPY[np.dtype(dtype)]


def holds_tracer(x: Any) -> bool:
    return any(map(holds_tracer, x)) if isinstance(x, list | tuple) else isinstance(x, Tracer)


def lift(x: Value, dtype: Any = None) -> Any:
    """A tracer for any value, converted if a type is given. It may be `x` itself."""
    if isinstance(x, Tracer):
        return x if dtype is None or dtype == x.dtype else _converted(x, element_type(dtype))
    if holds_tracer(x):
        return lift(np.stack([lift(item) for item in x]), dtype)
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise TypeError(f"the arithmetic of a {type(x).__name__} is not that of an array")
    with np.errstate(all="ignore"):
        values = as_numpy(np.asarray(x, dtype), "a constant")
    result = Tracer(tracing.current().constant(values), is_weak=dtype is None and is_weak(x))
    result.is_writable = False  # A write would not reach `x`.
    return result


def _converted(x: Tracer, dtype: ElementType) -> Tracer:
    value = x.instruction
    if not x.is_weak and (fill := builder.constant_value(value)) is not None:
        with np.errstate(all="ignore"):  # It stays a constant, which `power` for one looks for.
            return Tracer(
                builder.full(
                    value, value.array.with_dtype(dtype), ops.Convert(dtype).evaluate(fill)
                )
            )
    if x.is_weak and x.dtype.kind == "i" and dtype.is_integer:
        low, high = dtype.limits[0], min(dtype.limits[1], 2**63 - 1)
        fits = builder.compare("GE", value, low) & builder.compare("LE", value, high)
        tracing.current().check(fits, f"a Python integer is out of bounds for {dtype.numpy}.")
    return Tracer(builder.convert(value, dtype))


def is_weak(x: Value) -> bool:
    return x.is_weak if isinstance(x, Tracer) else type(x) in NUMBERS


def stand_in(x: Value) -> Any:
    """Something with the shape and the type of `x` that NumPy can inspect."""
    if not holds_tracer(x):
        return x if is_weak(x) or isinstance(x, np.dtype | type | str) else np.asarray(x)
    one = np.ones((), (x := lift(x)).dtype)
    return one.item() if x.is_weak else np.broadcast_to(one, x.shape)


def promote(*values: Value) -> list[Any]:
    dtype = np.result_type(*map(stand_in, values))
    return [lift(x, dtype) for x in values]


def inexact(x: Value) -> Any:
    """Integers become f64, as they do in NumPy's statistics."""
    dtype = element_type((x := lift(x)).dtype)
    return x if dtype.real_type.is_float else lift(x, float)


def widened(x: Value) -> Any:
    """A float narrower than f32 as an f32, for a formula of several steps that rounds once."""
    dtype = element_type((x := lift(x)).dtype)
    return lift(x, dtype.compute_type.numpy) if dtype.is_float else x


def stretch(x: Instruction, dims: Dims) -> Instruction:
    """NumPy's broadcasting: axes line up from the last, and one of size 1 repeats."""
    own, first = x.array.dims, len(dims) - x.array.rank
    if first < 0 or any(size not in (1, dims[first + a]) for a, size in enumerate(own)):
        raise ValueError(f"cannot broadcast the shape {own} to {dims}")
    kept = [first + axis for axis, size in enumerate(own) if size == dims[first + axis]]
    return builder.broadcast(builder.reshape(x, (dims[axis] for axis in kept)), dims, kept)


def spread(x: Value, dims: Dims) -> Instruction:
    return stretch(lift(x).instruction, dims)


def common_dims(*values: Tracer) -> Dims:
    shapes = [x.shape for x in values]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        advice = "Axes line up from the last, so after a reduction pass keepdims=True."
        raise ValueError(f"{' and '.join(map(str, shapes))} do not broadcast. {advice}") from None


def make(op: ops.Op, *operands: Value) -> Any:
    """One instruction on tracers. It gives a list if the op has several results."""
    result = builder.make(op, *(lift(x).instruction for x in operands))
    results = [Tracer(y) for y in builder.elements(result)]
    return results[0] if len(results) == 1 else results


def iota(dims: Iterable[int], axis: int, dtype: Any = np.int32) -> Any:
    return Tracer(builder.iota(lift(0).instruction, dims, axis, element_type(dtype)))


def axes_of(x: Tracer, axis: Any) -> Dims:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def along(x: Value, axis: int | None) -> tuple[Any, int]:
    """An array and one axis of it, where no axis means the flattened array."""
    x = lift(x)
    return (x.reshape(-1), 0) if axis is None else (x, axes_of(x, axis)[0])


def part(x: Value, axis: int, key: Any) -> Any:
    """`x[key]` along one axis."""
    return x[(slice(None),) * (axis % x.ndim) + (key,)]


def check(holds: Value, problem: str, advice: str = "") -> None:
    tracing.current().check(lift(holds).instruction, problem, advice)


def require_default(**options: tuple[Any, Any]) -> None:
    """Refuses each option, given as (value, default), that has another value."""
    for name, (value, default) in options.items():
        if value != default:
            raise ValueError(f"xlapy traces only {name}={default!r}, not {value!r}")
