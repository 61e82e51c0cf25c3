"""Calls of ordinary Python from a compiled function. Outside of a trace they are plain calls.

>>> import xlapy
>>> @xlapy.jit
... def halve(x):
...     debug_print("x is {}", x)
...     return pure_callback(np.sort, x, x) / 2
>>> halve(np.float32([4, 2]))
x is [4. 2.]
Array([1., 2.], dtype=float32)

JAX counterpart: jax.pure_callback, io_callback with ordered=True, and jax.debug.print.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xlapy.compiler import parse, snapshot
from xlapy.errors import ArgumentError, CheckError
from xlapy.frontend import effects, tracing, trees
from xlapy.frontend.context import is_tracing, refusal
from xlapy.frontend.functions.base import element_type
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import TOKEN
from xlapy.hlo.graph import Alias, Computation, Module
from xlapy.hlo.ops.callback import TARGET
from xlapy.hlo.shape import Shape, TupleShape
from xlapy.passes.collectives.callbacks import bind_callbacks
from xlapy.passes.collectives.shard_map import expand_shard_maps


def pure_callback(function: Callable[..., Any], like: Any, /, *args: Any, **keywords: Any) -> Any:
    """`function(*args)`, which gives arrays like `like`. The call may be dropped or repeated."""
    return _call(function, like, (args, keywords), is_ordered=False)


def io_callback(function: Callable[..., Any], like: Any, /, *args: Any, **keywords: Any) -> Any:
    """Like `pure_callback`, but it runs once and in its turn. `like` may be `None`."""
    return _call(function, like, (args, keywords), is_ordered=True)


def debug_print(template: str, /, *args: Any, **keywords: Any) -> None:
    """Prints `template.format(*args)` with the arrays' values, when the program runs."""

    def show(*args: Any, **keywords: Any) -> None:
        print(template.format(*args, **keywords) + "\n", end="", flush=True)  # Ranks share lines.

    io_callback(show, None, *args, **keywords)


def _call(function: Callable[..., Any], like: Any, arguments: Any, *, is_ordered: bool) -> Any:
    if not is_tracing():
        return function(*arguments[0], **arguments[1])
    trace, (leaves, tree), (likes, result_tree) = (
        tracing.current(),
        *map(trees.flatten, (arguments, like)),
    )
    traced = [n for n, x in enumerate(leaves) if isinstance(x, Tracer)]
    operands = [leaves[n].instruction for n in traced]
    # Other arrays are passed as they are now.
    leaves = [
        None if isinstance(x, Tracer) else x.copy() if isinstance(x, np.ndarray) else x
        for x in leaves
    ]
    messages = trace.messages

    def flat(fault: Any, *arrays: Any) -> list[Any]:
        if fault >= 0:  # NumPy would have raised before this call.
            raise CheckError(messages[fault])
        given = dict(zip(traced, arrays, strict=True))
        args, keywords = tree.unflatten(given.get(n, x) for n, x in enumerate(leaves))
        result = function(*args, **keywords)
        try:
            return [-1, *(result_tree.flatten_up_to(result) if likes else ())]
        except ValueError as error:
            raise ArgumentError(f"a callback's result is not nested as promised: {error}") from None

    fault = effects.latest_fault(trace if is_ordered else None)
    shape = TupleShape((fault.shape, *map(_shape_of, likes)))
    op = ops.Callback(shape, TARGET, has_side_effect=is_ordered, function=flat)
    with trace.computation.originating(tracing.origin("callback")):
        fault, *results = builder.elements(builder.make(op, fault, *operands))
        if is_ordered:
            effects.note_effect(fault)
    return result_tree.unflatten(map(Tracer, results))


def _shape_of(like: Any) -> Shape:
    if not hasattr(like, "shape") or not hasattr(like, "dtype"):
        raise refusal(f"a callback's result must be described by arrays, not by {like!r}.")
    return Shape(element_type(like.dtype), tuple(like.shape))


def with_callbacks(program: str | Module, functions: Sequence[Callable[..., Any]]) -> Module:
    """The module that JAX exported, with a function for each callback, by the `index` in its text.

    A function takes an array for each operand, and returns a sequence with one for each result.
    """
    module = parse(program) if isinstance(program, str) else snapshot(program)
    bind_callbacks(module, functions)
    return module


def like_jit(text: str, functions: Sequence[Callable[..., Any]]) -> Module:
    """JAX's module as its `jit` is called: on whole arrays, and without the tokens of effects."""
    module = with_callbacks(text, functions)
    expand_shard_maps(module, takes_shards=False)
    old = module.entry
    if tokens := sum(x.shape == Shape(TOKEN, ()) for x in old.parameters):  # They come first.
        new = module.entry = Computation(old.name)
        taken = [new.parameter(x.shape, x.name) for x in old.parameters[tokens:]]
        called = new.add(ops.Call(old), *[new.add(ops.AfterAll())] * tokens, *taken)
        new.root, module.entry_layout = (
            new.add(ops.Tuple(), *builder.elements(called)[tokens:]),
            None,
        )
        module.aliases = tuple(
            Alias((a.result_path[0] - tokens,), a.parameter - tokens, ()) for a in module.aliases
        )
    return module
