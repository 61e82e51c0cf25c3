"""What the transformations of graphs share: a walk that sees only arrays, and a few builders.

`replay` visits a computation with any kind of value in place of each array. It resolves tuples and
calls itself, and asks a rule about every other instruction. With instructions as the values it
copies a graph; with booleans it finds what depends on what; with richer values it differentiates
or batches.

JAX counterpart: core.eval_jaxpr.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import make
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import Shape, TupleShape, leaf_range, leaves
from xlapy.passes.compilation_units import unit_name
from xlapy.passes.unroll_loops import trip_count

T = TypeVar("T")
Arrays = list[Instruction]
Labels = Sequence[Hashable]

_DETACHED = {"frontend_attributes": '{stop_gradient="true"}'}


def replay(
    computation: Computation,
    arguments: Iterable[T],
    rule: Callable[[Instruction, list[T]], list[T]],
    *,
    keeps_units: bool = False,
) -> list[T]:
    """A value for each array of the result, from one for each array of the parameters."""
    remaining = iter(arguments)
    values = {x: [next(remaining) for _ in leaves(x.shape)] for x in computation.parameters}
    for x in computation.post_order():
        match x.op:
            case ops.Parameter():
                continue
            case ops.GetTupleElement(index):
                span = leaf_range(x.operands[0].shape, (index,))
                values[x] = values[x.operands[0]][span.start : span.stop]
                continue
        operands = [value for operand in x.operands for value in values[operand]]
        if isinstance(x.op, ops.Call) and not (keeps_units and unit_name(x)):
            values[x] = replay(x.op.callee, operands, rule, keeps_units=keeps_units)
        else:
            values[x] = operands if isinstance(x.op, ops.Tuple) else rule(x, operands)
    return values[computation.root]


def emit(target: Computation, x: Instruction, arrays: Arrays, op: ops.Op | None = None) -> Arrays:
    """Adds an instruction like `x` on other arrays, and returns the arrays of its result."""
    remaining = iter(arrays)
    operands = [builder.unflatten(target, operand.shape, remaining) for operand in x.operands]
    return builder.flatten(target.add_copy(x, *operands, op=op))


def inline(target: Computation, computation: Computation, arrays: Iterable[Instruction]) -> Arrays:
    return replay(computation, arrays, partial(emit, target), keeps_units=True)


def by_branch(x: Instruction, values: list[T]) -> list[tuple[Computation, list[T]]]:
    """Each branch of a conditional, with its share of the values of the operands."""
    assert isinstance(x.op, ops.Conditional)
    operands = TupleShape(tuple(operand.shape for operand in x.operands))
    spans = (leaf_range(operands, (number,)) for number in range(1, len(x.operands)))
    return [(c, values[s.start : s.stop]) for c, s in zip(x.op.branches, spans, strict=True)]


def dependence(
    x: Instruction, flags: list[bool], carries: Callable[[Instruction, Shape], bool]
) -> list[bool]:
    """Which arrays of `x` depend on flagged operands, through results for which `carries` holds."""
    rule = partial(dependence, carries=carries)
    if isinstance(x.op, ops.While):
        while True:  # What depends on a flagged array after one step does so before the next.
            grown = either(flags, replay(x.op.body, flags, rule))
            if replay(x.op.condition, flags, rule)[0]:
                grown = either(grown, [not fixed for fixed in invariants(x.op)])
            if grown == flags:
                return flags
            flags = grown
    if isinstance(x.op, ops.Conditional) and not flags[0]:
        return either(*(replay(branch, own, rule) for branch, own in by_branch(x, flags)))
    if isinstance(x.op, ops.OptimizationBarrier):
        return flags
    return [any(flags) and carries(x, shape) for shape in leaves(x.shape)]


def invariants(op: ops.While) -> list[bool]:
    """Which arrays of a loop's state its body hands on as they are."""
    positions = range(len(leaves(op.body.root.shape)))
    sources = replay(op.body, positions, lambda x, _: [-1] * len(leaves(x.shape)))
    return [source == position for position, source in enumerate(sources)]


def either(*flags: Sequence[bool]) -> list[bool]:
    return [any(column) for column in zip(*flags, strict=True)]


def _on_tuple(name: str, state: Instruction, function: Callable[..., object]) -> Computation:
    return builder.build(name, [state.shape], lambda whole: function(*builder.elements(whole)))


def _tuple(beside: Instruction, arrays: Iterable[Instruction]) -> Instruction:
    return beside.parent.add(ops.Tuple(), *arrays)


def loop(
    condition: Callable[..., Instruction], body: Callable[..., Arrays], state: Arrays
) -> Arrays:
    """`while condition(*state): state = body(*state)`."""
    start = _tuple(state[0], state)
    op = ops.While(_on_tuple("condition", start, condition), _on_tuple("body", start, body))
    return builder.elements(make(op, start))


def steps_of(results: Arrays) -> int | None:
    """How many steps the `loop` with these results takes, if it only counts."""
    (x,) = results[0].operands
    assert isinstance(x.op, ops.While)
    return trip_count(x, x.op)


def switch(
    selector: Instruction, branches: Sequence[tuple[Callable[..., Arrays], Arrays]]
) -> Arrays:
    """Runs one function, as `function(target, *arrays)`, where `target` is where it builds."""
    computations, operands = [], [_tuple(selector, arrays) for _, arrays in branches]
    for (function, _), operand in zip(branches, operands, strict=True):
        computations.append(target := Computation("branch"))
        results = function(target, *builder.elements(target.parameter(operand.shape)))
        target.root = target.add(ops.Tuple(), *results)
    return builder.elements(make(ops.Conditional(tuple(computations)), selector, *operands))


def zeros(beside: Instruction, shape: Shape) -> Instruction:
    return builder.full(beside, shape, 0)


def detach(x: Instruction) -> Instruction:
    """A copy that no gradient passes through. The simplifier removes it like any other."""
    copy = builder.apply("copy", x)
    copy.annotations = dict(_DETACHED)
    return copy


def is_detached(x: Instruction) -> bool:
    return _DETACHED.items() <= x.annotations.items()


def contract(
    a: Instruction, left: Labels, b: Instruction, right: Labels, result: Labels, dtype: ElementType
) -> Instruction:
    """A dot in the manner of einsum. Every label is in two of the three lists, or in all."""
    batch = [label for label in result if label in left and label in right]
    summed = [label for label in left if label not in result]
    rows, columns = ([n for n in own if n in result and n not in batch] for own in (left, right))
    if rows and columns and result.index(columns[0]) < result.index(rows[0]):
        return contract(b, right, a, left, result, dtype)  # This way round may need no transpose.
    axes = (tuple(map(own.index, group)) for own in (left, right) for group in (batch, summed))
    product = make(ops.Dot(dtype, *axes), a, b)
    return builder.transpose(product, map((batch + rows + columns).index, result))


def dot_labels(op: ops.Dot, left_rank: int, right_rank: int) -> tuple[Labels, Labels, Labels]:
    """The labels with which `contract` makes this dot."""
    left, right = list(range(left_rank)), list(range(left_rank, left_rank + right_rank))
    shared = op.lhs_batch + op.lhs_contracting, op.rhs_batch + op.rhs_contracting
    for a, b in zip(*shared, strict=True):
        right[b] = a
    free = [label for label in left + right if (label in left) != (label in right)]
    return left, right, [*op.lhs_batch, *free]


def overwrite(dtype: ElementType) -> Computation:
    """The combiner of a scatter that assigns."""
    return builder.build("overwrite", [Shape(dtype, ())] * 2, lambda old, new: new)


def scatter_of(gather: ops.Gather, combiner: Computation, *, unique: bool = False) -> ops.Scatter:
    """The scatter that writes where a gather reads."""
    places = gather.offset_axes, gather.collapsed, gather.start_axes, gather.vector_axis
    return ops.Scatter(*places, combiner, gather.batching, gather.indices_batching, unique)


def is_same_value(x: Instruction, y: Instruction) -> bool:
    """Whether the two are made alike from the same instructions."""
    pending, seen = [(x, y)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is not b and pair not in seen:
            seen.add(pair)
            if _described(a) != _described(b):
                return False
            pending += zip(a.operands, b.operands, strict=True)
    return True


def _described(x: Instruction) -> object:
    """Each reduction has a combiner of its own, so the plain ones compare by what they do."""
    if isinstance(x.op, ops.Reduce) and (name := ops.reduction.simple_combiner(x.op.combiner)):
        return name, x.op.axes
    return x.op, len(x.operands), is_detached(x)
