"""Finds the loops whose trip count is known, and puts a few steps in each turn of the small ones.

A step that reads its neighbours cannot overwrite its own input, so a loop of one step a turn must
copy its result back. With two or more, the steps write to each other's buffers. They also share one
update of the counter, and may fuse.

    while i < 1001: x = step(x)    ->    x = step(x); while i < 1001: x = step(step(step(step(x))))

On a GPU, the test of a loop that stops by itself costs as much as several short kernels. So such a
loop is unrolled too, and a step that comes after the last one leaves the state as it is.

XLA counterpart: WhileLoopTripCountAnnotator and DoubleBufferLoopUnrolling.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import leaves
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.reads import SWEEPING, is_fusible, result_shape
from xlapy.passes.loop_state import invariants, is_plain, launched_loops, position

STEPS_A_TURN = 4
MAX_BODY = 250  # Instructions, after unrolling. A larger body gains little and compiles slowly.
FEWEST_TURNS = 4
MOST_SPARE_TERMS = 1 << 23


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


def unroll_loops(computation: Computation, device: DeviceDescription) -> Iterator[Computation]:
    for x, op in launched_loops(computation):
        trips, steps = trip_count(x, op), min(STEPS_A_TURN, MAX_BODY // len(op.body.graph))
        if trips is None and steps > 1 and device.is_gpu and _is_cheap(op, device):
            body = builder.build(op.body.name, [x.shape], partial(_while_wanted, op, steps))
            computation.replace(x, builder.make(replace(op, body=body), *x.operands))
            yield body
        steps = min(steps, (trips or 0) // FEWEST_TURNS)
        is_flat = not any(isinstance(y.op, ops.While | ops.Conditional) for y in op.body.graph)
        if trips and steps > 1 and is_flat:
            body = builder.build(op.body.name, [x.shape], partial(_repeated, op.body, steps))
            start = _repeated(op.body, trips % steps, x.operands[0])
            computation.replace(x, builder.make(replace(op, body=body), start))
            yield body


def _repeated(body: Computation, steps: int, state: Instruction) -> Instruction:
    for _ in range(steps):
        state = state.parent.inline(body, [state])
    return state


def _is_cheap(op: ops.While, device: DeviceDescription) -> bool:
    """Whether a step that is thrown away does no harm, and takes no longer than a few launches."""
    results = op.body.root.operands if isinstance(op.body.root.op, ops.Tuple) else ()
    if not is_plain(op) or len(results) != len(leaves(op.body.root.shape)):
        return False
    fixed, every = invariants(op.body), list(op.body.graph)
    changing = (x for x in every if is_fusible(x) and x not in fixed)
    terms = sum(math.prod(geometry(x)) for x in every if isinstance(x.op, SWEEPING))
    largest = max((result_shape(x).nbytes for x in changing), default=0)
    return terms <= MOST_SPARE_TERMS and largest <= device.l2_size // 16


def _while_wanted(op: ops.While, steps: int, state: Instruction) -> Instruction:
    computation = state.parent
    old = builder.flatten(computation.inline(op.body, [state]))
    for _ in range(steps - 1):
        state = builder.unflatten(computation, state.shape, old)
        goes_on, new = (computation.inline(callee, [state]) for callee in (op.condition, op.body))
        pairs = zip(builder.flatten(new), old, op.body.root.operands, strict=True)
        old = [
            y if position(result) == n else builder.select(goes_on, x, y)
            for n, (x, y, result) in enumerate(pairs)
        ]
    return builder.unflatten(computation, state.shape, old)


def annotate_trip_counts(computation: Computation) -> None:
    for x, op in launched_loops(computation):
        computation.replace(x, builder.make(replace(op, trip_count=trip_count(x, op)), *x.operands))
