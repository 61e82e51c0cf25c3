"""Moves work out of a loop's body and into its state.

    while c(x): x = x * exp(w)     ->    e = exp(w); while c(x): x = x * e         (hoisted)
    while c(i): x = f(x, xs[i])    ->    y = xs[i]; while c(i): x, y = f(x, y), xs[i + 1]

Both are one rewrite. Some values of the body are computed before the loop and carried in. What is
invariant is passed on, and the rest is computed again at the end of each turn, for the next.

XLA counterpart: WhileLoopInvariantCodeMotion, and the forward mode of CollectivePipeliner.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import Shape, leaves
from xlapy.passes.fusion.reads import is_fusible

# Indexing maps make these for nothing, wherever they are read.
FREE = ops.Broadcast, ops.Reshape, ops.Slice, ops.Iota, ops.Constant, ops.GetTupleElement
STRUCTURE = ops.Parameter, ops.Tuple, ops.GetTupleElement, ops.Constant
MOST_GROWTH = 1.25  # Leaves room for padding, but not for widening narrow weights.


def launched_loops(computation: Computation) -> list[tuple[Instruction, ops.While]]:
    """Those that launch kernels in each turn, as against being one."""
    order = computation.post_order()
    return [(x, x.op) for x in order if isinstance(x.op, ops.While) and not x.op.grid]


def is_plain(op: ops.While) -> bool:
    """Whether a loop only computes: it has no sort, scatter, control flow or effect in it."""
    return all(
        isinstance(x.op, STRUCTURE) or (is_fusible(x) and not isinstance(x.op, ops.Scatter))
        for computation in op.computations
        for x in computation.graph
    ) and all(shape.size for shape in leaves(op.body.root.shape))


def position(x: Instruction) -> int | None:
    """Which element of its loop's state `x` is."""
    is_state = isinstance(x.op, ops.GetTupleElement) and x.operands[0] in x.parent.parameters
    return x.op.index if isinstance(x.op, ops.GetTupleElement) and is_state else None


def invariants(body: Computation) -> set[Instruction]:
    """The instructions that have the same value in every turn."""
    results = body.root.operands if isinstance(body.root.op, ops.Tuple) else ()
    unchanged = {n for n, x in enumerate(results) if position(x) == n}
    found = set[Instruction]()
    for x in body.post_order():
        is_pure = is_fusible(x) or isinstance(x.op, ops.Constant | ops.OptimizationBarrier)
        if position(x) in unchanged or (is_pure and found.issuperset(x.operands)):
            found.add(x)
    return found


def _copied(
    wanted: Sequence[Instruction], known: Mapping[Instruction, Instruction]
) -> list[Instruction]:
    """Some instructions again, in the computation that holds the values of `known`."""
    copies, target = dict(known), next(iter(known.values())).parent
    for x in wanted[0].parent.post_order(wanted, skip=known) if wanted else ():
        copies[x] = target.add_copy(x, *(copies[y] for y in x.operands))
    return [copies[x] for x in wanted]


def carry(
    start: Instruction, op: ops.While, values: Iterable[Instruction], *, with_test: bool = False
) -> Instruction:
    """A loop like `op`, whose state is flat and goes on with some `values` of the body.

    `with_test` ends the state with the condition, which the loop then only has to look at.
    """
    values, (parameter,), fixed = list(values), op.body.parameters, invariants(op.body)

    def extended(state: Instruction, known: Mapping[Instruction, Instruction]) -> list[Instruction]:
        tests = [state.parent.inline(op.condition, [state])] if with_test else []
        return [*builder.flatten(state), *_copied(values, {parameter: state, **known}), *tests]

    first = start.parent.add(ops.Tuple(), *extended(start, {}))

    def split(flat: Instruction) -> tuple[Instruction, dict[Instruction, Instruction]]:
        arrays = iter(builder.elements(flat))
        state = builder.unflatten(flat.parent, start.shape, arrays)
        return state, dict(zip(values, arrays, strict=False))

    def turn(flat: Instruction) -> list[Instruction]:
        state, carried = split(flat)
        (result,) = _copied([op.body.root], {parameter: state, **carried})
        return extended(result, {x: carried[x] for x in values if x in fixed})

    def test(flat: Instruction) -> Instruction:
        if with_test:
            return builder.elements(flat)[-1]
        return flat.parent.inline(op.condition, [split(flat)[0]])

    condition = builder.build(op.condition.name, [first.shape], test)
    return builder.make(
        ops.While(condition, builder.build(op.body.name, [first.shape], turn)), first
    )


def substitute(x: Instruction, loop: Instruction) -> None:
    """Replaces a loop by one that `carry` made of it."""
    x.parent.replace(x, builder.unflatten(x.parent, x.shape, builder.elements(loop)))


def hoist_invariants(computation: Computation) -> Iterator[Computation]:
    for x, op in launched_loops(computation):
        fixed, order = invariants(op.body), op.body.post_order()
        source_bytes: dict[Instruction, int] = {}  # Of the stored arrays that each comes from.
        for y in (y for y in order if y in fixed):
            own = sum(leaf.nbytes for leaf in leaves(y.shape))
            is_source = position(y) is not None or isinstance(y.op, ops.Constant)
            source_bytes[y] = own if is_source else sum(source_bytes[z] for z in set(y.operands))
        hoisted, needed = [], {op.body.root}
        for y in reversed(order):
            if y in needed and y in fixed and _pays(y, source_bytes[y]):
                hoisted.append(y)
            elif y in needed:
                needed.update(y.operands)
        if hoisted:
            substitute(x, loop := carry(x.operands[0], op, hoisted))
            yield from loop.op.computations


def _pays(x: Instruction, source_bytes: int) -> bool:
    is_work = isinstance(x.shape, Shape) and not isinstance(x.op, FREE)
    return is_work and x.array.nbytes <= MOST_GROWTH * source_bytes
