"""Functions on batches of matrices, for the expansions of linear algebra and of the FFT.

Axes count from the end, so that none of them needs to know of the batch.

XLA counterpart: xla/hlo/builder/lib/matrix.h and slicing.h.
"""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, iota, make, select
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others


def transposed(a: Instruction) -> Instruction:
    return builder.move_axis(a, -1, -2)


def conjugate(a: Instruction) -> Instruction:
    is_complex = a.array.dtype.kind == "complex"
    return apply("complex", apply("real", a), -apply("imag", a)) if is_complex else a


def adjoint(a: Instruction) -> Instruction:
    return conjugate(transposed(a))


def reverse(x: Instruction, *axes: int) -> Instruction:
    return make(ops.Reverse(tuple(axis % x.array.rank for axis in axes)), x)


def spread(x: Instruction, like: Instruction, *new_axes: int) -> Instruction:
    """`x` repeated along some last axes of `like`."""
    rank = like.array.rank
    return builder.broadcast(x, like.array.dims, others((axis % rank for axis in new_axes), rank))


def position(direction: str, like: Instruction, axis: int, i: Instruction | int) -> Instruction:
    """How each element's place along an axis compares with `i`."""
    return compare(direction, iota(like, like.array.dims, axis), i)


def padded(x: Instruction, *sizes: int) -> Instruction:
    """`x` with zeros after it, up to the given sizes of its last axes."""
    for axis, size in enumerate(sizes, -len(sizes)):
        x = builder.pad_axis(x, axis, 0, size - x.array.dims[axis])
    return x


def cropped(x: Instruction, *sizes: int) -> Instruction:
    for axis, size in enumerate(sizes, -len(sizes)):
        x = builder.slice_axis(x, axis, 0, size)
    return x


def line(x: Instruction, axis: int, number: int) -> Instruction:
    """`x` at one fixed position of an axis, without that axis."""
    dims = list(x.array.dims)
    del dims[axis]
    return builder.reshape(builder.slice_axis(x, axis, number, number + 1), dims)


def stack(lines: Sequence[Instruction], axis: int) -> Instruction:
    """The inverse of `line`."""
    dims = list(lines[0].array.dims)
    dims.insert(axis % (len(dims) + 1), 1)
    return builder.concatenate([builder.reshape(x, dims) for x in lines], axis)


def outer(column: Instruction, row: Instruction, like: Instruction) -> Instruction:
    return spread(column, like, -1) * spread(row, like, -2)


def _in_panels(x: Instruction, axis: int, width: int) -> Instruction:
    dims, axis = x.array.dims, axis % x.array.rank
    return builder.reshape(x, (*dims[:axis], dims[axis] // width, width, *dims[axis + 1 :]))


def panel(x: Instruction, axis: int, number: Instruction, width: int) -> Instruction:
    """One of the equal parts of an axis. Taken by number, it is known to be aligned."""
    return builder.take(_in_panels(x, axis, width), axis - 1, number)


def around_panel(
    before: Instruction, own: Instruction, after: Instruction, axis: int, number: Instruction
) -> Instruction:
    """`own` as one panel of an axis, between those of two whole arrays."""
    width = own.array.dims[axis]
    tiled = builder.reshape(spread(own, _in_panels(after, axis, width), axis - 1), after.array.dims)
    settled = select(position("LT", after, axis, number * width), before, tiled)
    return select(position("LT", after, axis, (number + 1) * width), settled, after)


def product(a: Instruction, b: Instruction, a_axis: int = -1, b_axis: int = -2) -> Instruction:
    """`a @ b`, or the sum over other axes. It never uses TF32."""
    rank = a.array.rank
    batch = tuple(range(rank - 2))
    op = ops.Dot(a.array.dtype, batch, (a_axis % rank,), batch, (b_axis % rank,), is_precise=True)
    return make(op, a, b)
