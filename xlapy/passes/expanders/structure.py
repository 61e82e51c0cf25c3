"""Expands ops that only arrange other work: bitcasts, maps, scans and pooling gradients."""

from __future__ import annotations

from dataclasses import replace

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import compare, make, reshape, select
from xlapy.hlo.element_type import S32, S64, TOKEN
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.reduction import identity_element
from xlapy.hlo.shape import AnyShape, Shape, leaves, with_leaves

MAX_CONCATENATED = 32


def drop_layouts(module: Module) -> None:
    """From here on every array is row-major, and the text should say so."""

    def plain(shape: AnyShape) -> AnyShape:
        return with_leaves(shape, (leaf.with_dims(leaf.dims) for leaf in leaves(shape)))

    for x in module.instructions():
        x.shape = plain(x.shape)
        if isinstance(x.op, ops.Parameter | ops.Iota | ops.Bitcast):
            x.op = replace(x.op, shape=x.shape)  # type: ignore[arg-type]


def expand_structure(x: Instruction) -> Instruction | None:
    match x.op:
        case ops.AddDependency():
            return x.operands[0]  # Side effects are in order already.
        case ops.AfterAll():
            return make(ops.Convert(TOKEN), x.parent.add(ops.Constant.of(False)))
        case ops.Bitcast() if x.op != _alias(x.operands[0].array, x.array) or _keeps_width(x):
            first, middle, last = x.op.steps
            stored = builder.transpose(x.operands[0], first.permutation)
            return builder.transpose(
                reinterpret(stored, x.array.with_dims(middle.dims)), last.permutation
            )
        case ops.BitcastConvert() if x.shape == x.operands[0].shape or not _keeps_width(x):
            return reinterpret(x.operands[0], x.array)
        case ops.Concatenate(axis) if len(x.operands) > MAX_CONCATENATED:
            groups = (
                x.operands[n : n + MAX_CONCATENATED]
                for n in range(0, len(x.operands), MAX_CONCATENATED)
            )
            return builder.concatenate([builder.concatenate(group, axis) for group in groups], axis)
        case ops.Elementwise("imag") if x.operands[0].array.dtype.is_float:
            return builder.full(x, x.array, 0)
        case ops.Map(callee):
            return builder.apply_computation(callee, *x.operands)[0]
        case ops.Scan():
            return _scan_as_window(x, x.op) or _expand_scan(x, x.op)
        case ops.SelectAndScatter():
            return _expand_select_and_scatter(x, x.op)
    return None


def _keeps_width(x: Instruction) -> bool:
    return _is_elementwise(x.operands[0].array, x.array)


def _is_elementwise(old: Shape, new: Shape) -> bool:
    return old.dtype is new.dtype or (
        old.dtype.bits == new.dtype.bits and "complex" not in (old.dtype.kind, new.dtype.kind)
    )


def _alias(old: Shape, new: Shape) -> ops.Bitcast:
    return ops.Bitcast(new.with_dims(new.dims), tuple(range(old.rank)), tuple(range(new.rank)))


def reinterpret(x: Instruction, shape: Shape) -> Instruction:
    """The row-major bytes of `x` under another shape. It fuses if elements keep their width."""
    if _is_elementwise(x.array, shape):
        return reshape(builder.bitcast(x, shape.dtype), shape.dims)
    return make(_alias(x.array, shape), x)


def _scan_as_window(x: Instruction, op: ops.Scan) -> Instruction | None:
    """A running sum or the like, as JAX spells it for a GPU, is parallel work and needs no loop."""
    returned, dims = op.body.root.operands, x.operands[0].array.dims
    if (
        len(x.operands) != 2
        or op.carries != 1
        or len(returned) != 2
        or not x.operands[0].array.size
    ):
        return None
    total = returned[0]
    is_plain = returned[1] is total and set(total.operands) == set(op.body.parameters)
    if not is_plain or not isinstance(total.op, ops.Elementwise):
        return None
    if identity_element(total.op.name, total.array.dtype) is None:
        return None
    initial = builder.broadcast(x.operands[1], dims, others([op.axis], len(dims)))
    running = builder.cumulative(total.op.name, x.operands[0], op.axis, backwards=op.is_reverse)
    running = builder.apply(total.op.name, initial, running)
    last = 0 if op.is_reverse else dims[op.axis] - 1
    final = reshape(builder.slice_axis(running, op.axis, last, last + 1), total.array.dims)
    return make(ops.Tuple(), running, final)


def _expand_scan(x: Instruction, op: ops.Scan) -> Instruction:
    inputs, carries = op.split(x.operands)
    stacks = [builder.full(x, shape, 0) for shape in op.split(leaves(x.shape))[0]]
    length = inputs[0].array.dims[op.axis]

    def step(i: Instruction, *state: Instruction) -> list[Instruction]:
        sources, targets = state[: len(inputs)], state[len(inputs) : len(inputs) + len(stacks)]
        at = length - 1 - i if op.is_reverse else i
        slices = [builder.take(y, op.axis, at) for y in sources]
        outputs, new = op.split(
            builder.flatten(i.parent.inline(op.body, slices + op.split(state)[1]))
        )
        stored = (
            builder.put(y, op.axis, at, output) for y, output in zip(targets, outputs, strict=True)
        )
        return [*sources, *stored, *new]

    state = [*inputs, *stacks, *carries]
    return builder.one_or_tuple(
        (builder.repeat("scan", length, step, *state) if length else state)[len(inputs) :]
    )


def _expand_select_and_scatter(x: Instruction, op: ops.SelectAndScatter) -> Instruction:
    """Pools (value, position) pairs, and scatters to the winning positions."""
    operand, source, initial = x.operands
    shape, index = operand.array, S32 if operand.array.size < 2**31 else S64

    def choose(a: Instruction, i: Instruction, b: Instruction, j: Instruction) -> list[Instruction]:
        # `select` sees the earlier element first, in any order of reduction. Padding is -1.
        ordered = compare("LT", i, j)
        keeps_earlier = a.parent.inline(op.select, [select(ordered, a, b), select(ordered, b, a)])
        wins = compare("LT", j, 0) | (compare("GE", i, 0) & compare("EQ", keeps_earlier, ordered))
        return [select(wins, a, b), select(wins, i, j)]

    chooser: Computation = builder.build(
        "choose", [shape.with_dims(()), Shape(index, ())] * 2, choose
    )
    positions = reshape(builder.iota(x, [shape.size], 0, index), shape.dims)
    nobody = builder.constant(operand, 0), builder.constant(x, -1, index)
    winners = builder.elements(
        make(ops.ReduceWindow(chooser, op.window), operand, positions, *nobody)
    )[1]
    overlaps = any(axis.stride <= (axis.size - 1) * axis.window_dilation for axis in op.window)
    scatter = ops.Scatter(
        (), (0,), (0,), winners.array.rank, op.combiner, unique_indices=not overlaps
    )
    return reshape(
        make(scatter, builder.broadcast(initial, [shape.size]), winners, source), shape.dims
    )
