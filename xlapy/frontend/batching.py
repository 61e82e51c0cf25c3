"""Batches a computation: gives every array that depends on a mapped argument a new first axis.

    f32[3] dot(f32[3,4] w, f32[4] x)    ->    f32[8,3] dot(f32[8,4] xs, f32[3,4] w)

Most ops only renumber their axes. A loop runs until every member of the batch is done, and a branch
on a mapped predicate runs both sides and selects. An op with no rule is run once for each member.

JAX counterpart: interpreters.batching, and the batching rules of lax.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from xlapy.frontend import graphs
from xlapy.frontend.effects import refuse_effects
from xlapy.frontend.graphs import Arrays
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, broadcast, compare, make, reshape, select
from xlapy.hlo.element_type import PRED, S64
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.window import WindowAxis
from xlapy.hlo.shape import Dims, Shape, leaves

MEMBER = "member"  # The label of the new axis in a dot.


class Batched(NamedTuple):
    value: Instruction
    is_batched: bool

    def whole(self, size: int) -> Instruction:
        """With the new axis, whether or not the value differs along it."""
        dims = self.value.array.dims
        return (
            self.value
            if self.is_batched
            else broadcast(self.value, (size, *dims), _shifted(range(len(dims))))
        )


def _shifted(axes: Sequence[int]) -> Dims:
    return tuple(axis + 1 for axis in axes)


def _each(x: Instruction, dims: Dims) -> Instruction:
    """Each member's scalar, repeated over that member's array."""
    return x if x.array.dims == dims else broadcast(x, dims, [0])


def batch(
    target: Computation, computation: Computation, arguments: Sequence[Batched], size: int
) -> list[Batched]:
    return graphs.replay(computation, arguments, partial(_batch_instruction, target, size))


def _batch_instruction(
    target: Computation, size: int, x: Instruction, operands: list[Batched]
) -> list[Batched]:
    values, given = [y.value for y in operands], [y.is_batched for y in operands]
    flags = graphs.dependence(x, given, lambda *_: True)
    with target.originating(x.origin):
        if not any(given) or isinstance(x.op, ops.OptimizationBarrier):
            results = graphs.emit(target, x, values)
        elif isinstance(x.op, ops.While):
            results = _loop(x.op, operands, flags, size)
        elif isinstance(x.op, ops.Conditional):
            results = _conditional(x, operands, flags, size)
        else:
            results = _by_rule(x, operands, size) or _one_at_a_time(x, operands, size)
    return list(map(Batched, results, flags))


def _conformed(values: Sequence[Batched], flags: Sequence[bool], size: int) -> Arrays:
    return [x.whole(size) if flag else x.value for x, flag in zip(values, flags, strict=True)]


def _loop(op: ops.While, state: list[Batched], flags: list[bool], size: int) -> Arrays:
    def run(computation: Computation, values: Sequence[Instruction]) -> list[Batched]:
        return batch(values[0].parent, computation, list(map(Batched, values, flags)), size)

    def condition(*values: Instruction) -> Instruction:
        (goes_on,) = run(op.condition, values)
        return builder.reduce("or", goes_on.value, [0]) if goes_on.is_batched else goes_on.value

    def body(*values: Instruction) -> Arrays:
        new, (goes_on,) = _conformed(run(op.body, values), flags, size), run(op.condition, values)
        if not goes_on.is_batched:
            return new
        refuse_effects(op.body, "a loop that vmap runs for all members")
        return [_where(goes_on.value, a, b) for a, b in zip(new, values, strict=True)]

    return graphs.loop(condition, body, _conformed(state, flags, size))


def _conditional(x: Instruction, operands: list[Batched], flags: list[bool], size: int) -> Arrays:
    def run(
        branch: Computation, own: list[Batched], target: Computation, *values: Instruction
    ) -> Arrays:
        arguments = [Batched(value, y.is_batched) for value, y in zip(values, own, strict=True)]
        return _conformed(batch(target, branch, arguments, size), flags, size)

    shares = graphs.by_branch(x, operands)
    if operands[0].is_batched:
        return _every_branch(operands[0].value, shares, size)
    branches = [(partial(run, c, own), [y.value for y in own]) for c, own in shares]
    return graphs.switch(operands[0].value, branches)


def _every_branch(
    selector: Instruction, shares: list[tuple[Computation, list[Batched]]], size: int
) -> Arrays:
    is_pred, last = selector.array.dtype is PRED, len(shares) - 1
    takers = [selector if is_pred else compare("EQ", selector, number) for number in range(last)]
    takers.append(
        ~reduce(operator.or_, takers, builder.full(selector, Shape(PRED, (size,)), False))
    )
    results: Arrays = []
    for taken, (branch, own) in zip(takers, shares, strict=True):
        refuse_effects(branch, "a branch that vmap runs for all members")
        found = batch(selector.parent, branch, [_guarded(y, taken) for y in own], size)
        choices = [y.whole(size) for y in found]
        results = [_where(taken, a, b) for a, b in zip(choices, results or choices, strict=True)]
    return results


def _where(taken: Instruction, a: Instruction, b: Instruction) -> Instruction:
    return a if a is b else select(_each(taken, a.array.dims), a, b)


def _guarded(x: Batched, taken: Instruction) -> Batched:
    """The same values, but a branch that a member does not take cannot send it a NaN gradient."""
    if not x.value.array.dtype.real_type.is_float:
        return x
    whole = x.whole(taken.array.size)
    return Batched(_where(taken, whole, graphs.detach(whole)), True)


def _one_at_a_time(x: Instruction, operands: list[Batched], size: int) -> Arrays:
    anchor = operands[0].value
    stacks = [
        graphs.zeros(anchor, shape.with_dims((size, *shape.dims))) for shape in leaves(x.shape)
    ]

    def step(i: Instruction, *state: Instruction) -> Arrays:
        inputs, filled = state[: len(operands)], state[len(operands) :]
        slices = [
            builder.take(y, 0, i) if own.is_batched else y
            for y, own in zip(inputs, operands, strict=True)
        ]
        results = graphs.emit(i.parent, x, slices)
        return [
            *inputs,
            *(builder.put(stack, 0, i, y) for stack, y in zip(filled, results, strict=True)),
        ]

    state = [*(y.value for y in operands), *stacks]
    return (builder.repeat("vmap", size, step, *state) if size else state)[len(operands) :]


def _renumbered(op: ops.Op, size: int) -> tuple[ops.Op, int | None] | None:
    """The op for a new first axis, and how many operands take that axis if not all do."""
    match op:
        case ops.Broadcast(dims, axes):
            return ops.Broadcast((size, *dims), (0, *_shifted(axes))), None
        case ops.Reshape(dims):
            return ops.Reshape((size, *dims)), None
        case ops.Transpose(permutation):
            return ops.Transpose((0, *_shifted(permutation))), None
        case ops.Reverse(axes):
            return ops.Reverse(_shifted(axes)), None
        case ops.Slice(ranges):
            return ops.Slice(((0, size, 1), *ranges)), None
        case ops.Concatenate() | ops.Sort():
            return replace(op, axis=op.axis + 1), None
        case ops.TopK() | ops.Cholesky() | ops.TriangularSolve() | ops.Fft() | ops.Map():
            return op, None
        case ops.Collective(Shape() as shape):
            moved = {"axis": op.axis + 1} if hasattr(op, "axis") else {}
            return replace(op, shape=shape.with_dims((size, *shape.dims)), **moved), None
        case ops.Pad(padding):
            return ops.Pad(((0, 0, 0), *padding)), 1
        case ops.Reduce(axes, combiner):
            return ops.Reduce(_shifted(axes), combiner), len(combiner.parameters) // 2
        case ops.ReduceWindow(combiner, window):
            return replace(op, window=(WindowAxis(1), *window)), len(combiner.parameters) // 2
        case ops.SelectAndScatter():
            return replace(op, window=(WindowAxis(1), *op.window)), 2
    return None


def _by_rule(x: Instruction, operands: list[Batched], size: int) -> Arrays | None:
    target, first = operands[0].value.parent, operands[0]
    if renumbered := _renumbered(x.op, size):
        op, count = renumbered
        arrays, scalars = operands[:count], operands[len(operands[:count]) :]
        if any(y.is_batched for y in scalars):
            return None
        return graphs.emit(
            target, x, [y.whole(size) for y in arrays] + [y.value for y in scalars], op
        )
    match x.op:
        case ops.Pointwise():
            dims = size, *max((y.array.dims for y in x.operands), key=len)
            return graphs.emit(target, x, [_each(y.whole(size), dims) for y in operands])
        case ops.Dot():
            left, right, result = graphs.dot_labels(x.op, *(y.array.rank for y in x.operands))
            a, b = (
                [MEMBER] * y.is_batched + [*own]
                for y, own in zip(operands, (left, right), strict=True)
            )
            return [
                graphs.contract(first.value, a, operands[1].value, b, [MEMBER, *result], x.op.dtype)
            ]
        case ops.Convolution(batch_groups=1) if not operands[1].is_batched:
            return [_convolution(x, x.op, first.value, operands[1].value)]
        case ops.Gather():
            return [_gather(x.op, first, operands[1].whole(size))]
        case ops.Scatter():
            return graphs.emit(target, x, [y.whole(size) for y in operands], _scatter(x.op))
        case ops.DynamicSlice() | ops.DynamicUpdateSlice():
            return [_window(x, operands, size)]
    return None


def _convolution(
    x: Instruction, op: ops.Convolution, inputs: Instruction, kernel: Instruction
) -> Instruction:
    """The members join the convolution's own batch."""
    size, axis, result_axis = inputs.array.dims[0], op.labels.input[0], op.labels.output[0]
    merged, split = list(x.operands[0].array.dims), list(x.array.dims)
    merged[axis] *= size
    split.insert(result_axis, size)
    result = make(op, reshape(builder.move_axis(inputs, 0, axis), merged), kernel)
    return builder.move_axis(reshape(result, split), result_axis, 0)


def _gather(op: ops.Gather, x: Batched, indices: Instruction) -> Instruction:
    op = replace(
        op,
        offset_axes=_shifted(op.offset_axes),
        vector_axis=op.vector_axis + 1,
        indices_batching=(0,) * x.is_batched + _shifted(op.indices_batching),
    )
    if x.is_batched:
        op = replace(
            op,
            collapsed=_shifted(op.collapsed),
            start_axes=_shifted(op.start_axes),
            sizes=(min(1, indices.array.dims[0]), *op.sizes),
            batching=(0, *_shifted(op.batching)),
        )
    return make(op, x.value, indices)


def _scatter(op: ops.Scatter) -> ops.Scatter:
    return replace(
        op,
        window_axes=_shifted(op.window_axes),
        inserted=_shifted(op.inserted),
        start_axes=_shifted(op.start_axes),
        vector_axis=op.vector_axis + 1,
        batching=(0, *_shifted(op.batching)),
        indices_batching=(0, *_shifted(op.indices_batching)),
    )


def _window(x: Instruction, operands: list[Batched], size: int) -> Instruction:
    """A dynamic slice or its update. With mapped starts they are a gather and a scatter."""
    count, whole = 1 + isinstance(x.op, ops.DynamicUpdateSlice), x.operands[0].array
    sizes, starts = (x if count == 1 else x.operands[1]).array.dims, operands[count:]
    arrays = [y.whole(size) for y in operands[:count]]
    if not any(y.is_batched for y in starts):
        op = ops.DynamicSlice((size, *sizes)) if count == 1 else x.op
        zero = builder.constant(
            starts[0].value if starts else arrays[0], 0, None if starts else S64
        )
        return make(op, *arrays, zero, *(y.value for y in starts))
    clamped = [
        apply("maximum", apply("minimum", builder.convert(y.whole(size), S64), m - n), 0)
        for y, m, n in zip(starts, whole.dims, sizes, strict=True)
    ]
    indices, axes = (
        builder.concatenate([reshape(y, (size, 1)) for y in clamped], 1),
        tuple(range(whole.rank)),
    )
    gather = ops.Gather(axes, (), axes, 0, sizes)
    if count == 1:
        return _gather(gather, operands[0], indices)
    scatter = graphs.scatter_of(gather, graphs.overwrite(whole.dtype), unique=True)
    return make(_scatter(scatter), arrays[0], indices, arrays[1])
