"""Brings a sort into the form that its schedule takes, and expands top-k.

Top-k sorts very little. The k best elements lie in the k chunks with the best maxima, so one
reduction over the row leaves only those chunks to look at.

XLA counterpart: SortSimplifier, TopkDecomposer and TopKSplitter.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import bitcast, compare, convert, make, reshape, select
from xlapy.hlo.element_type import PRED, S32, S64, integer_type
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.fusion.plans import ceil_div

LAST = 2**31 - 1  # Of positions.
SHORT_CHUNK = 4
FEW = 8  # Up to this k, taking the maximum k times beats a sort.


def canonicalize_sort(x: Instruction) -> Instruction | None:
    """A sort runs along the last axis, on whole bytes."""
    if not isinstance(op := x.op, ops.Sort):
        return None
    shape, types = x.operands[0].array, [y.array.dtype for y in x.operands]
    if shape.dims[op.axis] < 2:
        return builder.one_or_tuple(x.operands)
    if op.axis != shape.rank - 1:
        moved = make(
            replace(op, axis=shape.rank - 1),
            *(builder.move_axis(y, op.axis, -1) for y in x.operands),
        )
        return builder.one_or_tuple(
            [builder.move_axis(y, -1, op.axis) for y in builder.elements(moved)]
        )
    if all(dtype.bits >= 8 for dtype in types):
        return None
    wide = [
        convert(y, dtype.compute_type if dtype.bits < 8 else dtype)
        for y, dtype in zip(x.operands, types, strict=True)
    ]

    def compare_narrowed(*sides: Instruction) -> Instruction:
        return sides[0].parent.inline(
            op.comparator, [convert(y, types[n // 2]) for n, y in enumerate(sides)]
        )

    results = builder.elements(
        make(replace(op, comparator=_comparator(wide, compare_narrowed)), *wide)
    )
    return builder.one_or_tuple(
        [convert(y, dtype) for y, dtype in zip(results, types, strict=True)]
    )


def _comparator(arrays: list[Instruction], function: Callable[..., Instruction]) -> Computation:
    scalars = [y.array.with_dims(()) for y in arrays for _ in range(2)]
    return builder.build("precedes", scalars, function)


def total_order(x: Instruction) -> Instruction:
    """Signed integers, of 32 or 64 bits, that are ordered as `x` is."""
    dtype = x.array.dtype
    wide = S64 if dtype.bits == 64 else S32
    if dtype is PRED or (dtype.is_integer and dtype.bits < 32) or dtype is wide:
        return convert(x, wide)
    bits = convert(bitcast(x, integer_type("signed", dtype.bits)), wide)
    if dtype.is_integer:
        return bits ^ int(wide.limits[0])
    return select(compare("LT", bits, 0), bits ^ (2 ** (dtype.bits - 1) - 1), bits)


def _take_along_rows(x: Instruction, positions: Instruction) -> Instruction:
    """`x[row, positions[row, j], ...]`."""
    window = tuple(range(2, x.array.rank))
    return make(
        ops.Gather(window, (1,), (1,), 2, (1, 1, *x.array.dims[2:]), (0,), (0,)), x, positions
    )


def expand_top_k(x: Instruction, device: DeviceDescription) -> Instruction | None:
    if not isinstance(x.op, ops.TopK) or not x.op.k or not x.operands[0].array.size:
        return None
    *batch, length = x.operands[0].array.dims
    rows = reshape(x.operands[0], (math.prod(batch), length))
    keys = total_order(rows) if x.op.largest else ~total_order(rows)
    # Narrowing in levels sorts the least, but in more kernels, which suits a CPU.
    positions = _best(keys, x.op.k, in_levels=not device.is_gpu)
    return make(
        ops.Tuple(),
        *(reshape(y, (*batch, x.op.k)) for y in (_take_along_rows(rows, positions), positions)),
    )


def _best(keys: Instruction, k: int, in_levels: bool) -> Instruction:
    """The positions of the `k` largest keys of each row. Of equal keys the earlier is better."""
    rows, length = keys.array.dims
    size = 2 ** round(math.log2(length / k) / 2)
    if in_levels and k > FEW and length > 2 * SHORT_CHUNK * k:
        size = SHORT_CHUNK
    elif size < 8:
        return _best_of_all(keys, builder.iota(keys, keys.array.dims, 1), k)
    # Padding has the worst key and comes last, so it loses every tie.
    padded = builder.pad_axis(keys, 1, 0, -length % size, keys.array.dtype.limits[0])
    chunks = reshape(padded, (rows, ceil_div(length, size), size))
    chosen = _best(builder.reduce("maximum", chunks, [2]), k, in_levels)
    positions = builder.broadcast(chosen * size, (rows, k, size), (0, 1)) + builder.iota(
        keys, (rows, k, size), 2
    )
    flat = rows, k * size
    return _best_of_all(
        reshape(_take_along_rows(chunks, chosen), flat), reshape(positions, flat), k
    )


def _best_of_all(keys: Instruction, positions: Instruction, k: int) -> Instruction:
    if keys.array.dtype is S64:

        def is_better(
            a: Instruction, b: Instruction, i: Instruction, j: Instruction
        ) -> Instruction:
            return compare("GT", a, b) | (compare("EQ", a, b) & compare("LT", i, j))

        ordered = make(ops.Sort(1, _comparator([keys, positions], is_better)), keys, positions)
        return builder.slice_axis(builder.elements(ordered)[1], 1, 0, k)
    # A key and its position make one integer, and no two of those are equal.
    packed, (rows, length) = (
        convert(keys, S64) << 32 | convert(LAST - positions, S64),
        keys.array.dims,
    )
    if k > FEW:
        ordered = make(ops.Sort(1, _comparator([packed], lambda a, b: compare("GT", a, b))), packed)
        best = builder.slice_axis(ordered, 1, 0, k)
    else:
        # Each round leaves its maximum in its own column, so that all is one row kernel.
        best, remaining = packed, packed
        for column in range(k):
            top = builder.broadcast(builder.reduce("maximum", remaining, [1]), (rows, length), (0,))
            best = select(compare("EQ", builder.iota(keys, (rows, length), 1), column), top, best)
            remaining = select(compare("LT", packed, top), packed, S64.limits[0])
        best = builder.slice_axis(best, 1, 0, k)
    return LAST - convert(best, S32)
