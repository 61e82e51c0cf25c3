"""Cuts a long sweep with few results in two, so that its first half can fill the device.

    reduce(f32[32768,4096]) over {0}  ->  reduce(reduce(f32[64,512,4096]) over {1}) over {0}

The partial results of a float sum are f32 or wider, and are combined in a fixed order.

XLA counterpart: TreeReductionRewriter.
"""

import math

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.reduction import halves, identity_element, scan_windows, simple_combiner
from xlapy.hlo.ops.window import WindowAxis
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.planner import WIDEST_TURN, fits_cluster
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.reads import as_scan

MOST_PARTS = 4096
NEARBY = 4  # Elementwise ops.


def split_reduction(x: Instruction, device: DeviceDescription) -> Instruction | None:
    if isinstance(x.op, ops.Reduce) and x.op.axes:
        dims = x.operands[0].array.dims
        axis = max(sorted(x.op.axes), key=dims.__getitem__)
        kept_minor = math.prod(dims[max(x.op.axes) + 1 :])
        are_parts = (
            isinstance(x.operands[0].op, ops.Reduce | ops.Dot | ops.OptimizationBarrier)
            and dims[axis] <= MOST_PARTS
        )
        if are_parts or (kept_minor == 1 and fits_cluster(*geometry(x), device)):
            return None
        parts = team_parts(x, dims[axis], kept_minor, device)
        if is_kept := parts > 1 and device.is_gpu and _is_beside_rows(x, kept_minor):
            # Blocks that sweep whole rows can sum the columns too, if each has a part to itself.
            wanted = device.processors * max(2, WIDEST_TURN // kept_minor)
            parts = equal_parts(dims[axis], max(parts, min(wanted, dims[axis] // 32)))
        return _split_reduce(x, x.op, axis, parts, is_kept) if parts > 1 else None
    if scan := as_scan(x):
        return _split_scan(x, *scan, device)
    return None


def _is_beside_rows(x: Instruction, columns: int) -> bool:
    """Whether `x` sums the columns of a matrix whose rows are reduced nearby."""
    size, nearby = x.operands[0].array.size, {x}
    for _ in range(NEARBY):
        nearby |= {z for y in nearby for z in (*y.operands, *y.users) if _is_of_size(z, size)}
    rows = (geometry(z) for y in nearby for z in y.users if isinstance(z.op, ops.Reduce))
    return geometry(x)[0] == columns <= WIDEST_TURN and (size // columns, columns) in rows


def _is_of_size(x: Instruction, size: int) -> bool:
    return isinstance(x.op, ops.Pointwise) and x.array.size == size


def team_parts(x: Instruction, size: int, kept_minor: int, device: DeviceDescription) -> int:
    """Into how many parts to cut an axis of `size` elements; 1 if the device is busy without."""
    results, length = geometry(x)
    # A block takes one row, or as many neighbouring columns as make a good memory transaction.
    blocks = ceil_div(results, min(kept_minor, 256 if device.is_gpu else 1024))
    wanted = device.processors * (8 if device.is_gpu else 4)
    per_block = results * length // blocks
    if blocks * 4 > wanted or per_block < 1 << 16:
        return 1
    return equal_parts(size, min(size // 8, ceil_div(wanted, blocks), per_block >> 13))


def equal_parts(size: int, most: int, vector: int = 8) -> int:
    """Nearly `most` parts. Equal ones whose length is a multiple of a vector need no padding."""
    exact = (n for n in range(most, most // 2, -1) if size % (n * vector) == 0)
    return next(exact, ceil_div(size, ceil_div(size, max(most, 1) * 8) * 8))


def cut(x: Instruction, axis: int, parts: int, fill: builder.Operand) -> Instruction:
    dims = x.array.dims
    length = ceil_div(dims[axis], parts * 8) * 8
    padded = builder.pad_axis(x, axis, 0, parts * length - dims[axis], fill)
    return builder.reshape(padded, (*dims[:axis], parts, length, *dims[axis + 1 :]))


def _split_reduce(
    x: Instruction, op: ops.Reduce, axis: int, parts: int, is_kept: bool
) -> Instruction:
    inputs, initials = halves(x.operands)
    dtype, name = inputs[0].array.dtype, simple_combiner(op.combiner)
    combiner, neutrals = op.combiner, initials
    if name is not None:
        wide = dtype.compute_type if dtype.is_float else dtype
        inputs, initials = ([builder.convert(y, wide)] for (y,) in (inputs, initials))
        combiner, neutrals = (
            builder.combiner(name, wide),
            [builder.constant(x, identity_element(name, wide), wide)],
        )
    pieces = [cut(y, axis, parts, neutral) for y, neutral in zip(inputs, neutrals, strict=True)]
    inner = tuple(a + (a >= axis) for a in op.axes)
    partial = builder.make(ops.Reduce(inner, combiner), *pieces, *neutrals)
    if is_kept:  # Or fusion might join the two halves again, before it has tried the rows.
        partial = builder.make(ops.OptimizationBarrier(), partial)
    outer = axis - sum(a < axis for a in op.axes)
    total = builder.make(ops.Reduce((outer,), combiner), *builder.elements(partial), *initials)
    return total if name is None else builder.convert(total, dtype)


def _split_scan(
    x: Instruction, axis: int, backwards: bool, device: DeviceDescription
) -> Instruction | None:
    """Scans each part by itself, and then adds the total of the parts before it."""
    (y, neutral), op, dims = x.operands, x.op, x.array.dims
    assert isinstance(op, ops.ReduceWindow)
    # A line takes a warp if it lies along memory, and otherwise a lane.
    warps = ceil_div(x.array.size // dims[axis], min(math.prod(dims[axis + 1 :]), 128))
    wanted = device.processors * (64 if device.is_gpu else 1)
    steps = dims[axis] // (256 if math.prod(dims[axis + 1 :]) == 1 else 1)
    if warps * 4 > wanted or steps <= (16 if device.is_gpu else 512):
        return None
    parts = equal_parts(dims[axis], min(steps // 2, ceil_div(wanted, warps)))

    def scan(z: Instruction, along: int) -> Instruction:
        window = [WindowAxis(1)] * z.array.rank
        window[along] = scan_windows(z.array.dims[along])[backwards]
        return builder.make(ops.ReduceWindow(combiner, tuple(window)), z, neutral)

    combiner, dtype = op.combiner, x.array.dtype
    if (name := simple_combiner(combiner)) and dtype.is_float:
        combiner = builder.combiner(name, dtype.compute_type)
        y, neutral = (
            builder.convert(y, dtype.compute_type),
            builder.constant(x, builder.constant_value(neutral), dtype.compute_type),
        )
    pieces = cut(y, axis, parts, neutral)
    totals = builder.make(ops.Reduce((axis + 1,), combiner), pieces, neutral)
    shift = -1 if backwards else 1
    before = scan(builder.pad_axis(totals, axis, shift, -shift, neutral), axis)
    spread = builder.broadcast(before, pieces.array.dims, others([axis + 1], len(dims) + 1))
    whole = builder.convert(
        builder.apply_computation(combiner, spread, scan(pieces, axis + 1))[0], dtype
    )
    joined = builder.reshape(
        whole, (*dims[:axis], parts * pieces.array.dims[axis + 1], *dims[axis + 1 :])
    )
    return joined if joined.shape == x.shape else builder.slice_axis(joined, axis, 0, dims[axis])
