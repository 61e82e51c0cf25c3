"""Runs a Python function on tracers, and returns what it computes as a computation.

`jit`, `grad`, `vmap` and the control flow all start here.

JAX counterpart: partial_eval.trace_to_jaxpr.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import xlapy.frontend.functions  # noqa: F401
from xlapy.errors import ArgumentError, TraceError
from xlapy.frontend import graphs, tracing, trees
from xlapy.frontend.context import Line, first_user_line, refusal
from xlapy.frontend.functions.base import lift
from xlapy.frontend.signature import Abstract, Static, is_always_static
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction


@dataclass
class Staged:
    """Takes the arrays of the arguments, then what it captured. Gives a tuple of `outputs`."""

    computation: Computation
    captured: list[Instruction]  # In the enclosing trace.
    outputs: list[Instruction]  # The arrays of the result, then the fault if there can be one.
    results: list[Abstract | Static]
    tree: trees.Tree
    can_fail: bool
    messages: list[str]
    written: dict[int, tuple[Instruction, Line]]  # The last write to some of the parameters.

    def inline(self, target: Computation, arrays: Iterable[Instruction]) -> graphs.Arrays:
        return graphs.inline(target, self.computation, arrays)

    def result_from(self, arrays: Sequence[Instruction]) -> Any:
        """The function's result, as tracers of arrays like its `outputs`."""
        if self.can_fail:
            tracing.current().note_fault(arrays[-1])
        remaining = iter(arrays)
        return self.tree.unflatten(
            x.value if isinstance(x, Static) else tracer_of(next(remaining), x)
            for x in self.results
        )


def tracer_of(value: Instruction, like: Abstract) -> Tracer:
    is_single = not value.array.rank
    result = Tracer(value, is_weak=like.is_weak and is_single)
    result.is_scalar = like.is_scalar and is_single
    return result


def describe(x: Tracer) -> Abstract:
    return Abstract(x.instruction.array, x.is_weak, x.is_scalar)


def slice_type(x: Tracer) -> Abstract:
    """Of `x[i]`."""
    return Abstract(x.instruction.array.with_dims(x.shape[1:]), is_scalar=x.ndim == 1)


def as_tracer(x: Any, what: str) -> Tracer:
    try:
        return lift(x)  # type: ignore[no-any-return]
    except (ArgumentError, TypeError, ValueError):
        raise refusal(
            f"{what} holds an instance of {type(x).__name__}, which is not an array of numbers.",
            'Use tuples, lists and dicts, or register it with optree in the namespace "xlapy".',
        ) from None


def stage(
    function: Callable[..., Any],
    parameters: Sequence[Abstract],
    name: str,
    *,
    names: Sequence[str] = (),
    checks: bool = True,
) -> Staged:
    """`function` takes one tracer for each parameter."""
    with tracing.Trace(name, checks=checks) as trace:
        computation = trace.computation
        tracers = [
            tracer_of(
                computation.parameter(x.shape, names[number] if names else f"{name}.{number}"), x
            )
            for number, x in enumerate(parameters)
        ]
        leaves, tree = trees.flatten(_run(trace, function, tracers))
        with computation.originating(tracing.origin("return")):
            results = [
                Static(x) if is_always_static(x) else as_tracer(x, "the result") for x in leaves
            ]
            described = [x if isinstance(x, Static) else describe(x) for x in results]
            outputs = [x.instruction for x in results if isinstance(x, Tracer)]
            finals = [x.instruction for x in tracers]  # This raises if a write may have been lost.
        outputs += [trace.fault] if trace.fault else []
    computation.root = computation.add(ops.Tuple(), *outputs)
    written = {n: (finals[n], x.written_at) for n, x in enumerate(tracers) if x.written_at}
    can_fail, captured = trace.fault is not None, list(trace.captures)
    return Staged(
        computation, captured, outputs, described, tree, can_fail, trace.messages, written
    )


def _run(trace: tracing.Trace, function: Callable[..., Any], tracers: list[Tracer]) -> Any:
    try:
        return function(*tracers)
    except (TypeError, ValueError, IndexError) as error:
        # NumPy may answer a tracer's refusal to be converted with a vaguer error of its own.
        line = first_user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        if trace.refused and trace.refused[0] == line:
            raise TraceError(*trace.refused[1].args).with_traceback(error.__traceback__) from None
        raise


def stage_call(
    function: Callable[..., Any], arguments: Any, name: str
) -> tuple[Staged, graphs.Arrays]:
    """Stages `function(*arguments)` inside a trace. Also returns all the arrays that it takes."""
    leaves, tree = trees.flatten(arguments)
    arrays = [as_tracer(x, f"an argument of {name}") for x in leaves if not is_always_static(x)]

    def flat(*tracers: Tracer) -> Any:
        remaining = iter(tracers)
        return function(
            *tree.unflatten(x if is_always_static(x) else next(remaining) for x in leaves)
        )

    staged = stage(flat, [describe(x) for x in arrays], name)
    return staged, [x.instruction for x in arrays] + staged.captured


def refuse_writes(staged: Staged, name: str, *, unless_used: bool = False) -> None:
    """A function that is staged inside a trace has copies of its arguments."""
    used = set(staged.computation.post_order()) if unless_used and staged.written else set()
    for value, line in staged.written.values():
        if value not in used:
            raise TraceError(
                f"a function under {name} writes to an argument, which its caller would not see.\n"
                f"{line}\nWrite to a copy, and return that."
            )
