"""For each op: the sizes of its result, and what must be done so that padding cannot reach it.

Padding holds anything. An op that mixes elements first overwrites it with a value that the op
ignores, such as zero before a sum.

XLA counterpart: DynamicDimensionInference, and the rewrites of DynamicPadder.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from xlapy.errors import UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, convert, iota, make, select
from xlapy.hlo.element_type import PRED, S32, S64
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.reduction import halves, identity_element, simple_combiner
from xlapy.hlo.ops.window import WindowAxis
from xlapy.hlo.shape import Shape

Sizes = dict[int, Instruction]  # An s32 scalar for each dynamic axis.


class Padded(NamedTuple):
    array: Instruction
    sizes: Sizes

    def size(self, axis: int) -> Any:
        return self.sizes.get(axis, self.array.array.dims[axis])

    def is_padding(self, axes: Iterable[int]) -> Instruction:
        shape = self.array.array
        outside = builder.full(self.array, shape.with_dtype(PRED), False)
        for axis in self.sizes.keys() & set(axes):
            outside |= compare("GE", iota(self.array, shape.dims, axis), self.sizes[axis])
        return outside

    def filled(self, value: builder.Operand, axes: Iterable[int] | None = None) -> Instruction:
        return select(self.is_padding(self.sizes if axes is None else axes), value, self.array)

    def moved(self, places: Iterable[tuple[int, int]]) -> Sizes:
        """Its sizes under new axis numbers, given as (old, new)."""
        return {new: self.sizes[old] for old, new in places if old in self.sizes}


def _take(x: Instruction, axis: int, positions: Instruction) -> Instruction:
    dims = x.array.dims
    sizes = tuple(1 if a == axis else n for a, n in enumerate(dims))
    return make(
        ops.Gather(tuple(others([axis], len(dims))), (axis,), (axis,), 1, sizes), x, positions
    )


def _at_least_zero(x: Instruction) -> Instruction:
    return apply("maximum", x, 0)


def _padded_size(size: Instruction, low: int, high: int, interior: int) -> Instruction:
    return _at_least_zero(size + _at_least_zero(size - 1) * interior + (low + high))


def _window_count(size: Instruction, window: WindowAxis) -> Instruction:
    extent = (window.size - 1) * window.window_dilation + 1
    return (
        _at_least_zero(_padded_size(size, *window.padding) - extent + window.stride) / window.stride
    )


def pad_op(x: Instruction, operands: list[Padded]) -> tuple[Instruction, Sizes]:
    """`x` on padded operands, and the sizes of each of its results."""
    op, first, arrays = x.op, operands[0], [y.array for y in operands]
    rank = first.array.array.rank

    def rebuilt(*replaced: Instruction) -> Instruction:
        return first.array.parent.add_copy(x, *replaced, *arrays[len(replaced) :])

    match op:
        case ops.Pointwise() | ops.Map():
            return rebuilt(), {axis: size for y in operands for axis, size in y.sizes.items()}
        case ops.Broadcast(_, axes):
            return rebuilt(), first.moved(enumerate(axes))
        case ops.Transpose(permutation):
            return rebuilt(), first.moved((old, new) for new, old in enumerate(permutation))
        case ops.Reshape():
            return _reshape(x, first)
        case ops.Reverse(axes):
            y = make(ops.Reverse(tuple(a for a in axes if a not in first.sizes)), first.array)
            for axis in first.sizes.keys() & set(axes):
                y = _take(y, axis, first.sizes[axis] - 1 - iota(y, [y.array.dims[axis]], 0))
            return y, first.sizes
        case ops.Slice(ranges):
            ends = {a: apply("minimum", size, ranges[a][1]) for a, size in first.sizes.items()}
            counts = {
                a: _at_least_zero(end - ranges[a][0] + ranges[a][2] - 1) / ranges[a][2]
                for a, end in ends.items()
            }
            return rebuilt(), counts
        case ops.Pad(padding):
            return rebuilt(first.filled(arrays[1])), {
                a: _padded_size(n, *padding[a]) for a, n in first.sizes.items()
            }
        case ops.Concatenate(axis):
            return _concatenate(x, axis, operands)
        case ops.DynamicSlice(window):
            starts = [
                _start_within(start, first, axis, window[axis])
                for axis, start in enumerate(arrays[1:])
            ]
            return rebuilt(first.array, *starts), {
                a: apply("minimum", n, window[a]) for a, n in first.sizes.items()
            }
        case ops.DynamicUpdateSlice():
            return _update(first, operands[1], arrays[2:]), first.sizes
        case ops.Reduce(axes, combiner):
            identity = identity_element(simple_combiner(combiner), first.array.array.dtype)
            fills = (
                halves(arrays)[1] if identity is None else [builder.constant(first.array, identity)]
            )
            inputs = (y.filled(fill, axes) for y, fill in zip(operands, fills, strict=False))
            return rebuilt(*inputs), first.moved(
                (old, new) for new, old in enumerate(others(axes, rank))
            )
        case ops.ReduceWindow(_, window):
            inputs = (y.filled(initial.array) for y, initial in zip(*halves(operands), strict=True))
            return rebuilt(*inputs), {
                axis: _window_count(n, window[axis]) for axis, n in first.sizes.items()
            }
        case ops.Dot():
            left, right = op.axes(0, rank), op.axes(1, arrays[1].array.rank)
            # Either side may know a contracting size, and 0 times padding may be NaN.
            lhs = Padded(
                arrays[0], operands[1].moved(zip(right[2], left[2], strict=True)) | first.sizes
            )
            rhs = Padded(
                arrays[1], first.moved(zip(left[2], right[2], strict=True)) | operands[1].sizes
            )
            places = [*enumerate(right[0]), *enumerate(right[1], len(left[0] + left[1]))]
            sizes = rhs.moved((old, new) for new, old in places) | lhs.moved(
                (old, new) for new, old in enumerate(left[0] + left[1])
            )
            return rebuilt(lhs.filled(0, left[2]), rhs.filled(0, right[2])), sizes
        case ops.Convolution(_, labels, window) if not operands[1].sizes:
            sizes = first.moved([(labels.input[0], labels.output[0])])
            for tap, old, new in zip(window, labels.input[1:], labels.output[1:], strict=False):
                sizes |= {new: _window_count(first.sizes[old], tap)} if old in first.sizes else {}
            return rebuilt(first.filled(0)), sizes
        case ops.Sort():
            return _sort(op, operands)
        case ops.TopK(k, largest):
            worst = first.array.array.dtype.limits[not largest]
            sizes = {
                a: apply("minimum", n, k) if a == rank - 1 else n for a, n in first.sizes.items()
            }
            return rebuilt(first.filled(worst, [rank - 1])), sizes
        case ops.Gather():
            indices, sizes = _gather(op, x.array, *operands)
            return rebuilt(first.array, indices), sizes
        case ops.Scatter():
            targets, indices, _ = op.split(operands)
            # An index of -1 makes a scatter drop the update.
            dropped = Padded(convert(indices.array, S64), indices.sizes).filled(-1)
            return rebuilt(*(y.array for y in targets), dropped), first.sizes
    raise UnsupportedError(f"{x.where}: {op.opcode} does not support these dynamic dimensions")


def _start_within(start: Instruction, x: Padded, axis: int, window: Any) -> Instruction:
    if axis not in x.sizes:
        return start
    last = convert(_at_least_zero(x.sizes[axis] - window), S64)
    return apply("minimum", convert(start, S64), last)


def _update(x: Padded, update: Padded, starts: list[Instruction]) -> Instruction:
    """Writes the update's true elements only. Room is added, so that its padding clamps nothing."""
    dims, window = x.array.array.dims, update.array.array.dims
    starts = [
        _start_within(
            start,
            Padded(x.array, {a: builder.constant(x.array, 0, S32) + x.size(a)}),
            a,
            update.size(a),
        )
        for a, start in enumerate(starts)
    ]
    roomy = make(
        ops.Pad(tuple((0, window[a] * (a in update.sizes), 0) for a in range(len(dims)))),
        x.array,
        builder.constant(x.array, 0),
    )
    merged = update.filled(make(ops.DynamicSlice(window), roomy, *starts))
    return make(
        ops.Slice(tuple((0, size, 1) for size in dims)),
        make(ops.DynamicUpdateSlice(), roomy, merged, *starts),
    )


def _concatenate(x: Instruction, axis: int, parts: list[Padded]) -> tuple[Instruction, Sizes]:
    like, sizes = parts[0].array, {a: size for part in parts for a, size in part.sizes.items()}
    if axis not in sizes:
        return like.parent.add_copy(x, *(part.array for part in parts)), sizes
    result, zero = builder.full(like, x.array, 0), builder.constant(like, 0, S32)
    end = zero
    for part in parts:  # Each part overwrites the padding of the one before.
        starts = (end if a == axis else zero for a in range(x.array.rank))
        result, end = (
            make(ops.DynamicUpdateSlice(), result, part.array, *starts),
            end + part.size(axis),
        )
    return result, sizes | {axis: end}


def _reshape(x: Instruction, source: Padded) -> tuple[Instruction, Sizes]:
    """Works on groups of old and new axes that hold the same elements."""
    old, new, y, sizes = (
        source.array.array.dims,
        x.array.dims,
        builder.reshape(source.array, x.array.dims),
        {},
    )
    for axis in source.sizes:
        bounds = {math.prod(old[:n]) for n in range(len(old) + 1)} & {
            math.prod(new[:n]) for n in range(len(new) + 1)
        }
        start = max(b for b in bounds if b <= math.prod(old[:axis]))
        stop = min(b for b in bounds if b >= math.prod(old[: axis + 1]))
        olds, news = (
            [a for a, n in enumerate(dims) if start < math.prod(dims[: a + 1]) <= stop and n > 1]
            for dims in (old, new)
        )
        dynamic = [a for a in olds if a in source.sizes]
        if (
            not news
            or (dynamic != olds[:1] and len(news) > 1)
            or set(x.array.dynamic) & set(news[1:])
        ):
            raise UnsupportedError(
                f"{x.where}: cannot tell where this reshape puts a dynamic dimension"
            )
        if news[0] not in sizes:
            count: Any = math.prod(map(source.size, olds))
            sizes[news[0]] = count / math.prod(new[a] for a in news[1:])
            if dynamic != olds[:1]:  # The padding is now between the elements, so they move up.
                rest = iota(y, [new[news[0]]], 0)
                place = rest * 0
                for a in reversed(olds):
                    place = (
                        apply("remainder", rest, source.size(a))
                        * math.prod(old[a + 1 : olds[-1] + 1])
                        + place
                    )
                    rest = rest / source.size(a)
                y = _take(y, news[0], place)
    return y, sizes


def _sort(op: ops.Sort, operands: list[Padded]) -> tuple[Instruction, Sizes]:
    """Padding goes last, by a new first key."""
    sizes = {axis: size for y in operands for axis, size in y.sizes.items()}
    key = Padded(operands[0].array, sizes).is_padding([op.axis])

    def precedes(left: Instruction, right: Instruction, *rest: Instruction) -> Instruction:
        return ~left & (right | left.parent.inline(op.comparator, rest))

    scalars = [Shape(PRED, ())] * 2 + [y.shape for y in op.comparator.parameters]
    padded = replace(op, comparator=builder.build("precedes", scalars, precedes))
    return builder.one_or_tuple(
        builder.elements(make(padded, key, *(y.array for y in operands)))[1:]
    ), sizes


def _gather(op: ops.Gather, result: Shape, x: Padded, indices: Padded) -> tuple[Instruction, Sizes]:
    """The indices, clamped to the operand's true size, and the result's sizes."""
    starts, shape = indices.array, indices.array.array
    for component, axis in enumerate(op.start_axes):
        clamped = _start_within(starts, x, axis, op.sizes[axis])
        if op.vector_axis < shape.rank and clamped is not starts:
            is_own = compare("EQ", iota(starts, shape.dims, op.vector_axis), component)
            clamped = select(is_own, clamped, convert(starts, S64))
        starts = clamped
    windows = zip(others(op.collapsed + op.batching, len(op.sizes)), op.offset_axes, strict=True)
    batches = zip(
        others([op.vector_axis], shape.rank), others(op.offset_axes, result.rank), strict=True
    )
    sizes = {
        axis: apply("minimum", size, result.dims[axis]) for axis, size in x.moved(windows).items()
    }
    return starts, sizes | indices.moved(batches)
