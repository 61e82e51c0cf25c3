"""Brings every collective to a form that both MPI and NCCL have.

They cut a buffer into contiguous parts, so an operand becomes a matrix with a row for each part.
They are trusted to add and multiply numbers of 32 bits or more, and to compare such integers.
Narrower numbers are widened, and any other reduction is done by each rank on gathered operands:

    y = all-reduce(x), to_apply=maximum    ->    g = all-gather(x);  y = maximum(g[0], g[1], ...)

XLA counterpart: AllReducePromotion, and the layout constraints of collectives.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from xlapy.errors import UnsupportedError
from xlapy.hlo import builder
from xlapy.hlo.builder import convert, make, reshape
from xlapy.hlo.element_type import F32, ElementType, integer_type
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.collective import AllGather, AllToAll, Collective, ReduceScatter, Reducing
from xlapy.hlo.ops.reduction import simple_combiner
from xlapy.hlo.shape import Dims, leaves


def collectives_of(module: Module) -> list[tuple[Instruction, Collective]]:
    found = module.instructions() if module.ranks else []
    return [(x, x.op) for x in found if isinstance(x.op, Collective)]


def legalize_collectives(module: Module) -> None:
    for x, op in collectives_of(module):
        with x.parent.originating(x.origin):
            x.parent.replace(x, _legal(op, x.operands[0]))


def _legal(op: Collective, x: Instruction) -> Instruction:
    (result,), dtype = leaves(op.shape), x.array.dtype
    wide = dtype.compute_type if dtype.bits < 8 else dtype
    if isinstance(op, Reducing):
        name = simple_combiner(op.combiner)
        is_compared = name in ("maximum", "minimum") and dtype.is_integer  # They may drop a NaN.
        if dtype.kind == "pred" or not (name in ("add", "multiply") or is_compared):
            return by_gathering(op, x, _legal)
        wide = _widened(dtype)
        op = replace(op, combiner=builder.combiner(str(name), wide))
    axis = getattr(op, "axis", 0)
    outer = math.prod(result.dims[:axis])
    rows, result_rows = (len(op.groups[0]) if is_cut else 1 for is_cut in op.parts)
    matrix = _swapped(convert(x, wide), outer, rows, (rows, x.array.size // rows))
    op = replace(op, shape=matrix.array.with_dims((result_rows, matrix.array.dims[1])))
    moved = make(replace(op, axis=0) if axis else op, matrix)  # type: ignore[call-arg]
    return convert(_swapped(moved, result_rows, outer, result.dims), dtype)


def _widened(dtype: ElementType) -> ElementType:
    return dtype if dtype.bits >= 32 else F32 if dtype.is_float else integer_type(dtype.kind, 32)


def _swapped(x: Instruction, first: int, second: int, dims: Dims) -> Instruction:
    """Reads `x` as blocks in a grid of `first` by `second`, and transposes the grid."""
    if first > 1 and second > 1:
        blocks = reshape(x, (first, second, x.array.size // (first * second)))
        x = builder.transpose(blocks, (1, 0, 2))
    return reshape(x, dims)


def by_gathering(
    op: Reducing, x: Instruction, emit: Callable[[Collective, Instruction], Instruction]
) -> Instruction:
    """Each rank fetches the terms of its result, and combines them in the order of its group."""
    if len(sizes := set(map(len, op.groups))) > 1:
        raise UnsupportedError(f"groups of several sizes cannot reduce by {op.combiner.name}")
    (count,) = sizes
    if isinstance(op, ReduceScatter):
        axis, terms = op.axis, emit(AllToAll(x.shape, op.groups, axis=op.axis), x)
    else:
        whole = x.array.with_dims((count, *x.array.dims))
        axis, terms = 0, emit(AllGather(whole, op.groups, axis=0), reshape(x, (1, *x.array.dims)))
    size = terms.array.dims[axis] // count
    parts = (builder.slice_axis(terms, axis, n * size, (n + 1) * size) for n in range(count))
    total = reduce(lambda a, b: builder.apply_computation(op.combiner, a, b)[0], parts)
    return reshape(total, leaves(op.shape)[0].dims)
