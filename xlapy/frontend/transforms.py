"""`grad` and `vmap`: each stages a function, and builds a transformed copy of its graph.

>>> grad(lambda x: (x**3).sum())(np.float32([1, 2]))
Array([ 3., 12.], dtype=float32)
>>> vmap(np.dot, in_axes=(0, None))(np.eye(2, dtype=np.int32), np.int32([5, 7]))
Array([5, 7], dtype=int32)

The copy is made of ordinary instructions, so the transformations compose, and they apply to a
parsed module as well. Called outside a trace, the new function compiles itself like any `jit`.

JAX counterpart: jax.grad, jax.value_and_grad, jax.vmap and lax.stop_gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
from numpy.lib.array_utils import normalize_axis_index

from xlapy.frontend import graphs, tracing, trees
from xlapy.frontend.autodiff.tape import dense, linearize
from xlapy.frontend.batching import Batched, batch
from xlapy.frontend.context import refusal
from xlapy.frontend.jit import Jitted, as_callable
from xlapy.frontend.signature import is_always_static
from xlapy.frontend.staging import (
    as_tracer,
    describe,
    refuse_writes,
    slice_type,
    stage,
    stage_call,
    tracer_of,
)
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder


def stop_gradient(x: Any) -> Any:
    """The same values, which `grad` takes for constants."""

    def detach(y: Any) -> Any:
        return tracer_of(graphs.detach(y.instruction), describe(y)) if isinstance(y, Tracer) else y

    return trees.map_leaves(detach, x)


def _compiling(original: Callable[..., Any], transformed: Callable[..., Any]) -> Jitted:
    settings: dict[str, Any] = original.settings if isinstance(original, Jitted) else {}
    return Jitted(functools.wraps(original, updated=())(transformed), **settings)


def value_and_grad(
    function: Any, argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Jitted:
    """A function that gives the scalar that `function` does, and its gradient for some arguments.

    With `has_aux`, `function` returns a pair, whose second part is only handed on.
    """
    function, numbers = (
        as_callable(function),
        [argnums] if isinstance(argnums, int) else list(argnums),
    )

    def transformed(*arguments: Any, **keywords: Any) -> Any:
        if not all(-len(arguments) <= n < len(arguments) for n in numbers):
            raise refusal(f"argnums is {argnums}, but {len(arguments)} were passed by position.")

        def of_chosen(*chosen: Any) -> Any:
            new = dict(zip(distinct, chosen, strict=True))
            result = function(*(new.get(n, x) for n, x in enumerate(arguments)), **keywords)
            _require_scalar(result, has_aux)
            return result

        distinct = list(dict.fromkeys(n % len(arguments) for n in numbers))
        value, found = _differentiate(of_chosen, [arguments[n] for n in distinct])
        gradients = tuple(found[distinct.index(n % len(arguments))] for n in numbers)
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return _compiling(function, transformed)


def grad(function: Any, argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Jitted:
    """Like `value_and_grad`, but gives only the gradient, or with `has_aux` that and the aux."""
    both = value_and_grad(function := as_callable(function), argnums, has_aux=has_aux)

    def transformed(*arguments: Any, **keywords: Any) -> Any:
        value, gradient = both(*arguments, **keywords)
        return (gradient, value[1]) if has_aux else gradient

    return _compiling(function, transformed)


def _require_scalar(result: Any, has_aux: bool) -> None:
    if has_aux and (not isinstance(result, tuple | list) or len(result) != 2):
        raise refusal(f"with has_aux the function must return a pair, not {result!r}.")
    value = result[0] if has_aux else result
    shape = trees.flatten(value)[1].is_leaf() and as_tracer(value, "the result").instruction.array
    if not shape or shape.rank or not shape.dtype.is_float:
        raise refusal(
            f"grad needs a function that returns one real float, not {value!r}.",
            "Sum it, or return (scalar, anything) and pass has_aux=True.",
        )


def _differentiate(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, Any]:
    staged, arrays = stage_call(function, arguments, "grad")
    refuse_writes(staged, "grad")
    count = len(arrays) - len(staged.captured)
    for x in arrays[:count]:
        if not x.array.dtype.real_type.is_float:
            advice = "Convert it to a float, or leave it out of argnums."
            raise refusal(f"grad cannot differentiate with respect to {x.shape}.", advice)
    target, active = tracing.current().computation, [n < count for n in range(len(arrays))]
    with target.originating(tracing.origin("grad")):
        results, pullback = linearize(target, staged.computation, arrays, active)
        seeds = [builder.constant(results[0], 1), *[None] * (len(results) - 1)]
        gradients = map(Tracer, dense(pullback(seeds)[:count], arrays[:count]))
    leaves, tree = trees.flatten(arguments)
    filled = (None if is_always_static(x) else next(gradients) for x in leaves)
    return staged.result_from(results), tree.unflatten(filled)


def vmap(function: Any, in_axes: Any = 0, out_axes: Any = 0) -> Jitted:
    """A function that applies `function` to every slice along an axis of its arguments, at once.

    Each of `in_axes` and `out_axes` is an axis, `None` for no axis, or containers of those that are
    nested like the arguments or the result. Keywords are mapped along their first axis.
    """
    function, in_axes = (
        as_callable(function),
        tuple(in_axes) if isinstance(in_axes, list) else in_axes,
    )

    def transformed(*arguments: Any, **keywords: Any) -> Any:
        leaves, tree = trees.flatten((arguments, keywords))
        axes = _axes_for((in_axes, 0), (arguments, keywords), "in_axes")
        mapped = {
            n: _mapped_first(as_tracer(x, "an argument of vmap"), axis)
            for n, (x, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and not is_always_static(x)
        }

        def of_slices(*slices: Tracer) -> Any:
            new = dict(zip(mapped, slices, strict=True))
            positional, named = tree.unflatten(new.get(n, x) for n, x in enumerate(leaves))
            return function(*positional, **named)

        with tracing.current().computation.originating(tracing.origin("vmap")):
            return _map(of_slices, list(mapped.values()), out_axes)

    return _compiling(function, transformed)


def _axes_for(prefix: Any, value: Any, what: str) -> list[Any]:
    """An axis for each leaf of `value`."""
    axes, tree = optree.tree_flatten(prefix, lambda x: x is None, namespace=trees.NAMESPACE)
    try:
        parts = tree.flatten_up_to(value)
    except ValueError as error:
        raise refusal(f"{what} is not nested like what it describes: {error}") from None
    spread = (trees.map_leaves(lambda _, a=a: a, part) for a, part in zip(axes, parts, strict=True))
    return trees.flatten(value)[1].flatten_up_to(tree.unflatten(spread))


def _axis_of(x: Any, axis: Any) -> int:
    try:
        return normalize_axis_index(axis, x.ndim)
    except (TypeError, np.exceptions.AxisError):
        advice = "For an argument that every call shares, give None in in_axes."
        raise refusal(f"vmap cannot map along axis {axis!r} of {x}.", advice) from None


def _mapped_first(x: Any, axis: Any) -> Any:
    return np.moveaxis(x, _axis_of(x, axis), 0)


def _map(function: Callable[..., Any], arrays: list[Any], out_axes: Any) -> Any:
    if len(sizes := {len(x) for x in arrays}) != 1:
        raise refusal(f"vmap needs mapped axes of one size, but their sizes are {sorted(sizes)}.")
    staged = stage(function, [slice_type(x) for x in arrays], "vmap")
    refuse_writes(staged, "vmap")
    operands = [Batched(x.instruction, True) for x in arrays] + [
        Batched(x, False) for x in staged.captured
    ]
    size = sizes.pop()
    results = batch(tracing.current().computation, staged.computation, operands, size)
    values = [x.value for x in results]
    if staged.can_fail:
        values[-1] = builder.reduce("maximum", results[-1].whole(size), [0])
    result = staged.result_from(values)
    leaves, tree = trees.flatten(result)
    remaining = iter(results)

    def placed(x: Any, axis: Any) -> Any:
        if not isinstance(x, Tracer):
            return x
        found = next(remaining)
        if axis is None and found.is_batched:
            raise refusal(f"out_axes is None for {x}, which differs along the mapped axis.")
        if axis is None:
            return x
        whole = Tracer(found.whole(size))
        return Tracer(builder.move_axis(whole.instruction, 0, _axis_of(whole, axis)))

    return tree.unflatten(map(placed, leaves, _axes_for(out_axes, result, "out_axes")))
