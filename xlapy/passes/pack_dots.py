"""Lays out the operands of a large dot so that a CPU's inner loop reads them in order.

The transpose schedule keeps a patch of the result in registers, and at each step of the
contraction it loads a few vectors of `rhs` and a few scalars of `lhs`. So `rhs` is copied into
panels as wide as a patch, each small enough to stay in the cache while all of `lhs` passes by:

    dot(lhs[M,K], rhs[K,N])    ->    dot(lhs[M,K], barrier(panels[N/16,K,16]))

This is what BLAS does. As HLO, the copy fuses with whatever makes `rhs`, such as a conversion, and
the dot with whatever follows it.

XLA counterpart: none; XLA:CPU calls Eigen, oneDNN or XNNPACK.
"""

import math

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import make, reshape
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.planner import patch_width
from xlapy.passes.fusion.plans import ceil_div

FEWEST_ROWS = 8  # Of `lhs`, for a transposing copy of `rhs` to pay.
FEWEST_ROWS_IN_ORDER = 32  # For a copy to pay although `rhs` is already the right way round.


def pack_dot(x: Instruction, device: DeviceDescription) -> Instruction | None:
    if not isinstance(op := x.op, ops.Dot) or isinstance(x.operands[1].op, ops.OptimizationBarrier):
        return None
    (lhs, rhs), dtype = x.operands, op.dtype.compute_type if op.dtype.is_float else op.dtype
    batch, m, k = map(math.prod, op.sizes(0, lhs.array.dims))
    left, (rhs_batch, free, contracting) = op.axes(0, lhs.array.rank), op.axes(1, rhs.array.rank)
    n, width = x.array.size // (batch * m), patch_width(dtype, device)
    is_in_order = free[-1:] == (rhs.array.rank - 1,) and not isinstance(rhs.op, ops.Transpose)
    if m < (FEWEST_ROWS_IN_ORDER if is_in_order else FEWEST_ROWS) or min(n, k) < 8:
        return None
    if any(y.array.dtype.bits > dtype.bits for y in x.operands):
        return None  # Converting it first would round it.
    width = min(width, 1 << (n - 1).bit_length())
    rows, batch_dims = builder.convert(lhs, dtype), op.sizes(0, lhs.array.dims)[0]
    if left[2] != (lhs.array.rank - 1,):
        rows = reshape(builder.transpose(rows, sum(left, ())), (*batch_dims, m, k))
        left = tuple(range(len(batch_dims))), (), (len(batch_dims) + 1,)
    matrix = reshape(
        builder.transpose(builder.convert(rhs, dtype), rhs_batch + contracting + free),
        (batch, k, n),
    )
    count = ceil_div(n, width)
    padded = reshape(builder.pad_axis(matrix, 2, 0, -n % width), (batch, k, count, width))
    panels = reshape(builder.transpose(padded, (0, 2, 1, 3)), (*batch_dims, count, k, width))
    packed = ops.Dot(
        op.dtype, left[0], left[2], tuple(range(len(batch_dims))), (len(batch_dims) + 1,)
    )
    product = make(packed, *(make(ops.OptimizationBarrier(), y) for y in (rows, panels)))
    product = reshape(product, (batch, m, count * width))
    return reshape(builder.slice_axis(product, 2, 0, n) if n % width else product, x.array.dims)
