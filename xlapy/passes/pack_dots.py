"""Lays out the operands of a large product so that a CPU's inner loop reads them in order.

The transpose schedule keeps a patch of the result in registers, and at each step of the
contraction it loads a few vectors of `rhs` and a few scalars of `lhs`. So `rhs` is copied into
panels as wide as a patch, each small enough to stay in the cache while all of `lhs` passes by:

    dot(lhs[M,K], rhs[K,N])    ->    dot(lhs[M,K], barrier(panels[N/16,K,16]))

This is what BLAS does. As HLO, the copy fuses with whatever makes `rhs`, such as a conversion, and
the dot with whatever follows it.

XLA counterpart: none; XLA:CPU calls Eigen, oneDNN or XNNPACK.
"""

import math
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import make, reshape
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import inverse, others
from xlapy.passes.fusion.dot_planner import product_lines
from xlapy.passes.fusion.planner import patch_width
from xlapy.passes.fusion.plans import ceil_div, power_of_two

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
    width = min(width, power_of_two(n))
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


def pack_convolution(x: Instruction, device: DeviceDescription) -> Instruction | None:
    """Pads and widens the operands beforehand, so that the inner loop only loads and multiplies."""
    op = x.op
    if not isinstance(op, ops.Convolution) or isinstance(x.operands[0].op, ops.OptimizationBarrier):
        return None
    dtype = op.dtype.compute_type
    if min(product_lines(x)) < FEWEST_ROWS or any(
        y.array.dtype.bits > dtype.bits for y in x.operands
    ):
        return None
    (image, kernel), window = (builder.convert(y, dtype) for y in x.operands), list(op.window)
    for number, (axis, taps) in enumerate(zip(op.labels.input[1:-1], op.window, strict=True)):
        if taps.base_dilation == 1:
            image = builder.pad_axis(image, axis, taps.low, taps.high)
            window[number] = taps._replace(low=0, high=0)
    if op.labels.output[-1] == x.array.rank - 1:
        # The innermost loop is over input features, and then it reads both operands in order. As
        # a gradient's operands are given, its steps would be whole images apart.
        inputs, *spatial, outputs = op.labels.kernel
        image = builder.transpose(image, op.labels.input)
        kernel = builder.transpose(kernel, (*spatial, inputs, outputs))
        *spatial, inputs, outputs = axes = tuple(range(x.array.rank))
        op = replace(op, labels=op.labels._replace(input=axes, kernel=(inputs, *spatial, outputs)))
    image = make(ops.OptimizationBarrier(), image)
    kernel = _in_panels(kernel, op.labels.kernel[-1], patch_width(dtype, device))
    return make(replace(op, window=tuple(window)), image, kernel)


def _in_panels(x: Instruction, axis: int, width: int) -> Instruction:
    """The value of `x`, as a view of a copy that holds `width` places along `axis` at a time."""
    dims = x.array.dims
    if dims[axis] % width:
        return make(ops.OptimizationBarrier(), x)
    split = reshape(x, (*dims[:axis], dims[axis] // width, width, *dims[axis + 1 :]))
    order = (axis, *others([axis, axis + 1], len(dims) + 1), axis + 1)
    panels = make(ops.OptimizationBarrier(), builder.transpose(split, order))
    return reshape(builder.transpose(panels, inverse(order)), dims)
