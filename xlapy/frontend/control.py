"""Loops and branches that stay in the compiled program, where Python's own would be unrolled.

>>> import xlapy
>>> total, running = xlapy.jit(lambda xs: scan(lambda c, x: (c + x, c + x), 0, xs))(np.arange(4))
>>> total, running
(Array(6, dtype=int64), Array([0, 1, 3, 6], dtype=int64))

A `scan` is a counted `while` that reads a slice of each input and writes a slice of each output.
Outside a trace all three run in Python, so a function that uses them is still plain NumPy.

JAX counterpart: lax.scan, lax.while_loop and lax.cond.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xlapy.frontend import graphs, tracing, trees
from xlapy.frontend.context import is_tracing, refusal
from xlapy.frontend.effects import refuse_effects
from xlapy.frontend.functions.base import lift
from xlapy.frontend.graphs import Arrays
from xlapy.frontend.signature import Abstract, Static
from xlapy.frontend.staging import (
    Staged,
    as_tracer,
    describe,
    refuse_writes,
    slice_type,
    stage,
    stage_call,
)
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction


def _copied(tree: Any) -> Any:
    return trees.map_leaves(copy.copy, tree)


def _groups(items: Sequence[Any], *likes: Sequence[Any]) -> list[list[Any]]:
    """Cuts `items` into lists as long as each of `likes`, and the rest."""
    remaining = iter(items)
    return [*(list(itertools.islice(remaining, len(like))) for like in likes), list(remaining)]


def _leaves_like(tree: trees.Tree, value: Any, what: str) -> list[Tracer]:
    try:
        leaves: list[Any] = tree.flatten_up_to(value)
    except ValueError:
        leaves = [()]
    if not all(trees.flatten(x)[1].is_leaf() for x in leaves):
        found = trees.flatten(value)[1]
        raise refusal(
            f"{what} must be nested alike, but they are {_nest(tree)} and {_nest(found)}."
        )
    return [as_tracer(x, what) for x in leaves]


def _nest(tree: trees.Tree) -> str:
    return repr(tree.unflatten([...] * tree.num_leaves)).replace("Ellipsis", "array")


def _example(x: Abstract) -> Any:
    zero = np.zeros((), x.shape.dtype.numpy)
    return zero.item() if x.is_weak else zero


def _common_type(a: Any, b: Any, what: str) -> Any:
    """A Python number gives way to an array's type, and two arrays must agree."""
    dtype = np.result_type(*map(_example, (a, b)))
    strong = [x for x in (a, b) if not x.is_weak]
    if a.shape.dims != b.shape.dims or any(x.shape.dtype.numpy != dtype for x in strong):
        raise refusal(
            f"{what} must have one type, but they have {a.shape} and {b.shape}.",
            "Make them agree with .astype, np.zeros_like or np.broadcast_to.",
        )
    return strong[0] if strong else a if a.shape.dtype.numpy == dtype else b


def _converted(x: Instruction, to: Abstract) -> Instruction:
    fill = builder.constant_value(x)  # A constant stays one, so that a loop can be seen to count.
    if fill is None or x.shape == to.shape:
        return builder.convert(x, to.shape.dtype)
    return lift(fill.item(), to.shape.dtype.numpy).instruction  # type: ignore[no-any-return]


def _stage_body(
    step: Callable[..., Any], init: Any, slices: list[Abstract], name: str
) -> tuple[Staged, Arrays, list[Abstract]]:
    """Stages `step(state, *slices) -> (state, other)` until the types of the state are settled."""
    leaves, tree = trees.flatten(init)
    starts, what = [as_tracer(x, f"the state of {name}") for x in leaves], f"the states of {name}"

    def flat(*tracers: Tracer) -> Any:
        state, rest = _groups(tracers, starts)
        new, other = step(tree.unflatten(state), *rest)
        results = _leaves_like(tree, new, what)
        pairs = zip(map(describe, state), map(describe, results), strict=True)
        settled[:] = [_common_type(a, b, what) for a, b in pairs]
        dtypes = (x.shape.dtype.numpy for x in settled)
        return tree.unflatten(map(lift, results, dtypes)), other

    types, settled = None, [describe(x) for x in starts]
    while types != settled:
        types = list(settled)
        staged = stage(flat, [*types, *slices], name)
    refuse_writes(staged, name, unless_used=True)
    staged.results[: len(settled)] = settled
    first = [_converted(x.instruction, to) for x, to in zip(starts, settled, strict=True)]
    return staged, first, settled


def _no_fault(staged: Staged) -> Arrays:
    return [lift(-1, np.int32).instruction] if staged.can_fail else []


def _first_faults(earlier: Arrays, later: Arrays) -> Arrays:
    return [tracing.first_fault(a, b) for a, b in zip(earlier, later, strict=True)]


def scan(
    function: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    reverse: bool = False,
) -> Any:
    """Runs `carry, y = function(carry, x)` for each `x` of `xs`. Returns the carry and all `y`."""
    leaves, tree = trees.flatten(xs)
    lengths = {np.shape(x)[:1] for x in leaves}
    if length is not None:
        lengths.add((operator.index(length),))
    if len(lengths) != 1 or not (dims := min(lengths)) or dims[0] < 0:
        raise refusal(f"scan needs one length, from xs or from length=, but has {sorted(lengths)}.")

    def step(carry: Any, *slices: Any) -> Any:
        result = function(carry, tree.unflatten(slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise refusal("the function of a scan must return a pair: the carry and an output.")
        return result

    if is_tracing():
        with tracing.current().computation.originating(tracing.origin("scan")):
            return _traced_scan(step, init, [as_tracer(x, "xs") for x in leaves], dims[0], reverse)
    carry, outputs = init, []
    for i in range(dims[0])[:: -1 if reverse else 1]:
        carry, output = step(_copied(carry), *(copy.copy(x[i]) for x in leaves))
        outputs.append(output)
    if not outputs:
        raise refusal("outside of jit, a scan of no steps cannot know the shapes of its outputs.")
    return carry, trees.map_leaves(lambda *ys: np.stack(ys), *outputs[:: -1 if reverse else 1])


def _traced_scan(
    step: Callable[..., Any], init: Any, xs: list[Tracer], length: int, reverse: bool
) -> Any:
    inputs = [x.instruction for x in xs]
    slices = [slice_type(x) for x in xs]
    staged, carry, _ = _stage_body(step, init, slices, "scan")
    anchor, fault = lift(0).instruction, _no_fault(staged)
    outputs = staged.outputs[len(carry) : len(staged.outputs) - len(fault)]
    stacks = [graphs.zeros(anchor, y.array.with_dims((length, *y.array.dims))) for y in outputs]

    def turn(count: Instruction, *state: Instruction) -> Arrays:
        old, filled, earlier, sources, captured = _groups(state, carry, stacks, fault, inputs)
        at = length - 1 - count if reverse else count
        taken = [builder.take(x, 0, at) for x in sources]
        new, ys, later = _groups(staged.inline(at.parent, old + taken + captured), carry, stacks)
        filled = [builder.put(stack, 0, at, y) for stack, y in zip(filled, ys, strict=True)]
        return new + filled + _first_faults(earlier, later) + sources + captured

    results = carry + stacks + fault
    if length and results:
        final = builder.repeat("scan", length, turn, *results, *inputs, *staged.captured)
        results = final[: len(results)]
    return staged.result_from(results)


def _predicate(value: Any, what: str) -> Tracer:
    if isinstance(value, tuple | list | dict) or np.size(value) != 1:
        raise refusal(
            f"{what} must be one value, not {value!r}.", "Reduce it with .any() or .all()."
        )
    return lift(as_tracer(value, what), bool).reshape(())  # type: ignore[no-any-return]


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Runs `state = body(state)` for as long as `condition(state)` holds, and returns the state."""
    if not is_tracing():
        while condition(init):
            init = body(_copied(init))
        return init
    tree, trace = trees.flatten(init)[1], tracing.current()
    step, start, types = _stage_body(lambda state: (body(state), None), init, [], "while_loop")
    test = stage(
        lambda *xs: _predicate(condition(tree.unflatten(xs)), "a condition"), types, "while_loop"
    )
    refuse_writes(test, "while_loop")
    refuse_effects(test.computation, "the condition of a while_loop")
    fault = _no_fault(step) or _no_fault(test)
    likes = start, fault, step.captured

    def goes_on(stops: bool, *values: Instruction) -> Instruction:
        state, faults, _, captured = _groups(values, *likes)
        holds = test.inline(values[0].parent, state + captured)[0]
        return holds & builder.compare("LT", faults[0], 0) if stops else holds

    def turn(*values: Instruction) -> Arrays:
        state, faults, own, captured = _groups(values, *likes)
        new, later = _groups(step.inline(values[0].parent, state + own), start)
        for found in test.inline(values[0].parent, state + captured)[1:] + later:
            faults = _first_faults(faults, [found])
        return new + faults + own + captured

    if not start:
        raise refusal("the state of a while_loop must hold an array.")
    with trace.computation.originating(tracing.origin("while_loop")):
        first = start + fault + step.captured + test.captured
        values = graphs.loop(partial(goes_on, False), turn, first)
        if fault and graphs.steps_of(values) is None:  # With wrong values it might never end.
            values = graphs.loop(partial(goes_on, True), turn, first)
        state, faults, _, _ = _groups(values, *likes)
        for found in faults + test.inline(trace.computation, state + test.captured)[1:]:
            trace.note_fault(found)
    step.can_fail = False  # It has been noted, with those of the condition.
    return step.result_from(state)[0]


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. Only one of them runs."""
    if not isinstance(predicate, Tracer):
        return (if_true if predicate else if_false)(*_copied(operands))
    first, arrays = stage_call(if_true, operands, "cond")
    what = "the results of the two branches"

    def like_first(*arguments: Any) -> Any:
        return first.tree.unflatten(_leaves_like(first.tree, if_false(*arguments), what))

    second, others = stage_call(like_first, operands, "cond")
    if any(isinstance(x, Static) for x in first.results):
        raise refusal(f"{what} must hold only arrays.")
    types = [_common_type(a, b, what) for a, b in zip(first.results, second.results, strict=True)]
    can_fail = first.can_fail or second.can_fail

    def branch(staged: Staged) -> Callable[..., Arrays]:
        refuse_writes(staged, "cond", unless_used=True)

        def build(target: Computation, *taken: Instruction) -> Arrays:
            results, fault = _groups(staged.inline(target, taken), types)
            if can_fail and not fault:
                fault = [target.add(ops.Constant.of(np.int32(-1)))]
            return [*map(builder.convert, results, (x.shape.dtype for x in types)), *fault]

        return build

    with tracing.current().computation.originating(tracing.origin("cond")):
        selector = _predicate(predicate, "the predicate of cond").instruction
        results = graphs.switch(selector, [(branch(first), arrays), (branch(second), others)])
    return replace(first, results=list(types), can_fail=can_fail).result_from(results)
