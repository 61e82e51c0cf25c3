"""Spells a convolution with few results and a long sweep as a dot, whose sweep can then be split.

The gradient of a filter is such a one: it sums over all pixels of all images. Its windows become
a *view* of the input, made of ops that only move data, so fusion turns them back into an index.
Copies of a line, laid end to end and cut one step longer, each begin one step later:

    a b c d a b c d a b c d    ->    a b c d a    ->    a b c
                                     b c d a b          b c d

XLA counterpart: none; cuDNN splits these itself.
"""

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import inverse
from xlapy.hlo.ops.window import WindowAxis
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.slabs import PANEL

SHORTEST_SWEEP = 4096


def _windows(x: Instruction, axis: int, window: WindowAxis, positions: int) -> Instruction:
    """`x` with two axes in place of one: the position of the window, and the place within it."""
    before, (length, *after) = x.array.dims[:axis], x.array.dims[axis:]
    longer = length + window.stride
    copies = -(-positions * longer // length)
    kept = [*range(axis), *range(axis + 1, x.array.rank + 1)]
    x = builder.broadcast(x, (*before, copies, length, *after), kept)
    x = builder.reshape(x, (*before, copies * length, *after))
    x = builder.slice_axis(x, axis, 0, positions * longer)
    x = builder.reshape(x, (*before, positions, longer, *after))
    extent = (window.size - 1) * window.window_dilation + 1
    return builder.slice_axis(x, axis + 1, 0, extent, window.window_dilation)


def unfold_convolution(x: Instruction, device: DeviceDescription) -> Instruction | None:
    op = x.op
    if not isinstance(op, ops.Convolution) or op.feature_groups * op.batch_groups > 1:
        return None
    results, length = geometry(x)
    is_busy = 2 * results >= device.processors * PANEL * PANEL
    if not device.is_gpu or is_busy or length < SHORTEST_SWEEP:
        return None
    image, kernel = (
        builder.transpose(y, axes) for y, axes in zip(x.operands, op.labels, strict=False)
    )
    batch, *positions, features = (x.array.dims[axis] for axis in op.labels.output)
    padding = (0, 0, 0), *(axis.padding for axis in op.window), (0, 0, 0)
    image = builder.make(ops.Pad(padding), image, builder.constant(image, 0))
    for axis in reversed(range(spatial := len(positions))):
        image = _windows(image, axis + 1, op.window[axis], positions[axis])
    flipped = tuple(n + 1 for n, axis in enumerate(op.window) if axis.reversed)
    kernel = builder.make(ops.Reverse(flipped), kernel)
    # Both sweeps go through the window, and fastest through the features.
    last = 2 * spatial + 1
    rows = builder.transpose(image, (0, *range(1, last, 2), *range(2, last, 2), last))
    columns = builder.transpose(kernel, (spatial + 1, *range(1, spatial + 1), 0))
    rows, columns = (builder.reshape(y, (y.array.size // length, length)) for y in (rows, columns))
    product = builder.make(ops.Dot(op.dtype, (), (1,), (), (1,)), rows, columns)
    whole = builder.reshape(product, (batch, *positions, features))
    return builder.transpose(whole, inverse(op.labels.output))
