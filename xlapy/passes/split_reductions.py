"""Cuts a long sweep with few results in two, so that its first half can fill the device.

    reduce(f32[32768,4096]) over {0}  ->  reduce(reduce(f32[64,512,4096]) over {1}) over {0}

The partial results of a float sum are f32 or wider, and are combined in a fixed order. A dot is
cut along its contracting dimension in the same way.

XLA counterpart: TreeReductionRewriter and SplitKRewriter.
"""

import math
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.reduction import halves, identity_element, scan_windows, simple_combiner
from xlapy.hlo.ops.window import WindowAxis
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.dot_plan import PANEL
from xlapy.passes.fusion.dot_planner import product_lines, suits_dot_schedule, viewed
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.reads import as_scan

CACHED_LENGTH = 512


def split_reduction(x: Instruction, device: DeviceDescription) -> Instruction | None:
    if isinstance(x.op, ops.Reduce) and x.op.axes:
        dims = x.operands[0].array.dims
        axis = max(sorted(x.op.axes), key=dims.__getitem__)
        kept_minor = math.prod(dims[max(x.op.axes) + 1 :])
        parts = _parts(x, dims[axis], kept_minor, device)
        return _split_reduce(x, x.op, axis, parts) if parts > 1 else None
    if isinstance(x.op, ops.Dot) and len(x.op.lhs_contracting) == 1:
        parts = _dot_parts(x, x.op, device)
        return _split_dot(x, x.op, parts) if parts > 1 else None
    if scan := as_scan(x):
        return _split_scan(x, *scan, device)
    return None


def _parts(x: Instruction, size: int, kept_minor: int, device: DeviceDescription) -> int:
    """Into how many parts to cut an axis of `size` elements; 1 if the device is busy without."""
    results, length = geometry(x)
    # A block takes one row, or as many neighbouring columns as make a good memory transaction.
    blocks = ceil_div(results, min(kept_minor, 256 if device.is_gpu else 1024))
    wanted = device.processors * (8 if device.is_gpu else 4)
    per_block = results * length // blocks
    if blocks * 4 > wanted or per_block < 1 << 16:
        return 1
    return _equal_parts(size, min(size // 8, ceil_div(wanted, blocks), per_block >> 13))


def _dot_parts(x: Instruction, op: ops.Dot, device: DeviceDescription) -> int:
    lhs, rhs = (y.array for y in x.operands)
    length = lhs.dims[op.lhs_contracting[0]]
    if suits_dot_schedule(x, device):
        return _tiled_parts(x, length, device)
    if device.is_gpu:
        return _parts(x, length, math.prod(rhs.dims[op.rhs_contracting[0] + 1 :]), device)
    # A CPU wants a part of both operands to stay in its cache, if the partial sums are few.
    if length > 8 * CACHED_LENGTH and x.array.size * length // CACHED_LENGTH < lhs.size + rhs.size:
        return _equal_parts(length, length // CACHED_LENGTH)
    return 1


def _tiled_parts(x: Instruction, length: int, device: DeviceDescription) -> int:
    lines = product_lines(x)
    tiles = x.array.size // math.prod(lines) * math.prod(ceil_div(n, PANEL) for n in lines)
    # Copies run ahead by themselves, but it takes other blocks to hide the loads of a prologue.
    largest = viewed(max(x.operands, key=lambda y: y.array.size))
    is_skinny_prologue = isinstance(largest.op, ops.Pointwise) and min(lines) < PANEL
    wanted = device.processors * (8 if is_skinny_prologue else 1)
    # Each part must be long enough to pay for its partial sums, and for the kernel that adds them.
    most = min(wanted // tiles, length // max(256, 4 * min(lines)))
    return _equal_parts(length, most, PANEL) if most > 1 and length >= 2048 else 1


def _equal_parts(size: int, most: int, vector: int = 8) -> int:
    """Nearly `most` parts. Equal ones whose length is a multiple of a vector need no padding."""
    exact = (n for n in range(most, most // 2, -1) if size % (n * vector) == 0)
    return next(exact, most)


def _cut(x: Instruction, axis: int, parts: int, fill: builder.Operand) -> Instruction:
    dims = x.array.dims
    length = ceil_div(dims[axis], parts * 8) * 8
    padded = builder.pad_axis(x, axis, 0, parts * length - dims[axis], fill)
    return builder.reshape(padded, (*dims[:axis], parts, length, *dims[axis + 1 :]))


def _split_reduce(x: Instruction, op: ops.Reduce, axis: int, parts: int) -> Instruction:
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
    pieces = [_cut(y, axis, parts, neutral) for y, neutral in zip(inputs, neutrals, strict=True)]
    inner = tuple(a + (a >= axis) for a in op.axes)
    partial = builder.make(ops.Reduce(inner, combiner), *pieces, *neutrals)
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
    parts = _equal_parts(dims[axis], min(steps // 2, ceil_div(wanted, warps)))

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
    pieces = _cut(y, axis, parts, neutral)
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


def _split_dot(x: Instruction, op: ops.Dot, parts: int) -> Instruction:
    (left,), (right,) = op.lhs_contracting, op.rhs_contracting
    batched = replace(
        op,
        dtype=op.dtype.compute_type,
        lhs_batch=(left, *(a + (a > left) for a in op.lhs_batch)),
        lhs_contracting=(left + 1,),
        rhs_batch=(right, *(a + (a > right) for a in op.rhs_batch)),
        rhs_contracting=(right + 1,),
    )
    partial = builder.make(
        batched, _cut(x.operands[0], left, parts, 0), _cut(x.operands[1], right, parts, 0)
    )
    return builder.convert(builder.reduce("add", partial, [0]), op.dtype)
