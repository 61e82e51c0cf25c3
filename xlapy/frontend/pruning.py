"""Removes the part of a loop's state that nothing needs.

Tracing is generous: a scan stacks all its outputs, and its gradient finds a cotangent for all that
it carries. Dead-code elimination cannot see through a loop, so it would keep them.

    total, ys = scan(...); return total    ->    the loop no longer carries or fills ys

XLA counterpart: WhileLoopSimplifier.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from xlapy.frontend import graphs
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import Shape, leaves
from xlapy.passes.dce import eliminate_dead_code


def prune(computation: Computation) -> None:
    """Users come first, so that what one loop no longer needs can go from an earlier one."""
    eliminate_dead_code(computation)
    for x in reversed(computation.post_order()):
        if x in computation.graph and isinstance(x.op, ops.While) and _is_flat(x):
            with computation.originating(x.origin):
                _prune_loop(x, x.op)
    for callee in computation.callees:
        prune(callee)


def _is_flat(x: Instruction) -> bool:
    (start,) = x.operands
    is_taken_apart = all(isinstance(user.op, ops.GetTupleElement) for user in x.users)
    are_arrays = all(isinstance(y.shape, Shape) for y in start.operands)
    return isinstance(start.op, ops.Tuple) and are_arrays and is_taken_apart and bool(x.users)


def _sources(computation: Computation, count: int) -> list[int]:
    """For each array of the result, a bit for each array of the state that it depends on."""

    def union(x: Instruction, operands: list[int]) -> list[int]:
        return [reduce(operator.or_, operands, 0)] * len(leaves(x.shape))

    return graphs.replay(computation, (1 << n for n in range(count)), union)


def _prune_loop(x: Instruction, op: ops.While) -> None:
    start = x.operands[0].operands
    users = {user: user.op.index for user in x.users if isinstance(user.op, ops.GetTupleElement)}
    (needed,), sources = _sources(op.condition, len(start)), _sources(op.body, len(start))
    needed, kept = reduce(operator.or_, (1 << n for n in users.values()), needed), list[int]()
    while kept != (kept := [n for n in range(len(start)) if needed >> n & 1]):
        needed = reduce(operator.or_, (sources[n] for n in kept), needed)
    if len(kept) == len(start):
        return

    def run(computation: Computation, values: Sequence[Instruction]) -> graphs.Arrays:
        given = dict(zip(kept, values, strict=True))
        state = (given.get(n) or graphs.zeros(values[0], y.array) for n, y in enumerate(start))
        return graphs.inline(values[0].parent, computation, state)

    def body(*values: Instruction) -> graphs.Arrays:
        results = run(op.body, values)
        return [results[n] for n in kept]

    results = graphs.loop(lambda *xs: run(op.condition, xs)[0], body, [start[n] for n in kept])
    for user, index in users.items():
        x.parent.replace(user, results[kept.index(index)])
    eliminate_dead_code(x.parent)
