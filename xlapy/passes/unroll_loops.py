"""Finds the loops whose trip count is known, and puts a few steps in each turn of the small ones.

A step that reads its neighbours cannot overwrite its own input, so a loop of one step a turn must
copy its result back. With two or more, the steps write to each other's buffers. They also share one
update of the counter, and may fuse.

    while i < 1001: x = step(x)    ->    x = step(x); while i < 1001: x = step(step(step(step(x))))

XLA counterpart: WhileLoopTripCountAnnotator and DoubleBufferLoopUnrolling.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.loop_state import launched_loops, position

STEPS_A_TURN = 4
MAX_BODY = 250  # Instructions, after unrolling. A larger body gains little and compiles slowly.
FEWEST_TURNS = 4


def trip_count(x: Instruction, op: ops.While) -> int | None:
    """Of a loop that counts up from a constant to a constant, by a constant."""
    test, start, result = op.condition.root, x.operands[0], op.body.root
    if not isinstance(test.op, ops.Compare) or test.op.direction not in ("LT", "LE"):
        return None
    counter, dtype = position(test.operands[0]), test.operands[0].array.dtype
    are_tuples = isinstance(start.op, ops.Tuple) and isinstance(result.op, ops.Tuple)
    if counter is None or not are_tuples or not dtype.is_integer:
        return None
    update = result.operands[counter]
    if update.op.opcode != "add" or position(update.operands[0]) != counter:
        return None
    sources = start.operands[counter], test.operands[1], update.operands[1]
    values = [builder.constant_value(y) for y in sources]
    if any(value is None for value in values):
        return None
    first, limit, stride = map(int, values)
    if stride <= 0 or limit + stride > dtype.limits[1]:  # It might wrap round and go on.
        return None
    return len(range(first, limit + (test.op.direction == "LE"), stride))


def unroll_loops(computation: Computation) -> Iterator[Computation]:
    for x, op in launched_loops(computation):
        trips = trip_count(x, op) or 0
        steps = min(STEPS_A_TURN, MAX_BODY // len(op.body.graph), trips // FEWEST_TURNS)
        if steps > 1 and not any(
            isinstance(y.op, ops.While | ops.Conditional) for y in op.body.graph
        ):
            body = builder.build(op.body.name, [x.shape], partial(_repeated, op.body, steps))
            start = _repeated(op.body, trips % steps, x.operands[0])
            computation.replace(x, builder.make(replace(op, body=body), start))
            yield body


def _repeated(body: Computation, steps: int, state: Instruction) -> Instruction:
    for _ in range(steps):
        state = state.parent.inline(body, [state])
    return state


def annotate_trip_counts(computation: Computation) -> None:
    for x, op in launched_loops(computation):
        computation.replace(x, builder.make(replace(op, trip_count=trip_count(x, op)), *x.operands))
