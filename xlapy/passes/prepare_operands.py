"""Offers the operands of a large product in the form that the dot schedule can copy as they are.

That form has the type that is multiplied, whole 16-byte vectors in each row, and the sweep along
memory (16-bit operands may lie either way):

    dot(f32[M,K], f32[K,N])    ->    dot(f32[M,K], transpose(f32[K,N]))

Nothing is decided here. Where a pass over the operand costs more than it saves, fusion takes the
new instructions into the product's prologue, and the kernel is the one that it would have been.

XLA counterpart: layout assignment's constraints on GEMM operands, and CublasPadForGemms.
"""

import math
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.sparse import Densify
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.dot_planner import (
    free_axes,
    operand_type,
    product_lines,
    suits_dot_schedule,
)
from xlapy.passes.fusion.reads import operand_maps
from xlapy.passes.fusion.slabs import PANEL

FEWEST_USES = 32  # Of each element, for a pass over an operand to have a chance of paying.
FEWEST_TERMS = 1 << 24  # For the product to outlast a launch.


def prepare_operands(x: Instruction, device: DeviceDescription) -> Instruction | None:
    if not suits_dot_schedule(x, device) or math.prod(geometry(x)) < FEWEST_TERMS:
        return None
    if isinstance(x.operands[0].op, Densify):  # It lies as sparse tensor cores want it.
        return None
    op, dtype, lines, swept = x.op, operand_type(x), product_lines(x), _innermost_swept_axes(x)
    if dtype is None or not swept:
        return None
    vector, size = 128 // dtype.bits, x.operands[0].array.dims[swept[0]]
    across = [
        dtype.bits == 16 and lines[side] >= PANEL and _has_lines_side_by_side(x, side)
        for side in range(2)
    ]
    operands = []
    for side, (y, axis) in enumerate(zip(x.operands, swept, strict=True)):
        if size % vector and not all(across) and min(lines) >= FEWEST_USES:
            y = builder.pad_axis(y, axis, 0, -size % vector)  # Zeros add nothing to a sum.
        if lines[1 - side] >= FEWEST_USES:
            y, last = builder.convert(y, dtype), y.array.rank - 1
            if not across[side] and axis != last:
                y, op = _with_axis_last(y, axis, op, side)
            elif across[side] and (spare := -y.array.dims[last] % vector):
                y = builder.pad_axis(y, last, 0, spare)
        operands.append(y)
    if tuple(operands) == x.operands:
        return None
    product = builder.make(op, *operands)
    for axis, size in enumerate(x.array.dims):
        if product.array.dims[axis] > size:
            product = builder.slice_axis(product, axis, 0, size)
    return product


def _innermost_swept_axes(x: Instruction) -> tuple[int, ...]:
    """The axis of each operand along which the sweep moves fastest, if padding it is harmless."""
    if isinstance(x.op, ops.Dot):
        return x.op.lhs_contracting[-1:] + x.op.rhs_contracting[-1:]
    assert isinstance(x.op, ops.Convolution)
    return (x.op.labels.input[-1], x.op.labels.kernel[0]) if x.op.feature_groups == 1 else ()


def _has_lines_side_by_side(x: Instruction, side: int) -> bool:
    reading, fastest = operand_maps(x)[side], free_axes(x)[side][-1]
    return reading.results[-1] == reading.dimensions[fastest]


def _with_axis_last(y: Instruction, axis: int, op: ops.Op, side: int) -> tuple[Instruction, ops.Op]:
    order = (*others([axis], y.array.rank), axis)

    def moved(owner: object, *names: str) -> dict[str, tuple[int, ...]]:
        return {name: tuple(map(order.index, getattr(owner, name))) for name in names}

    if isinstance(op, ops.Convolution):
        op = replace(op, labels=op.labels._replace(**moved(op.labels, ("input", "kernel")[side])))
    else:
        name = ("lhs", "rhs")[side]
        op = replace(op, **moved(op, f"{name}_batch", f"{name}_contracting"))
    return builder.transpose(y, order), op
