"""The gradients of products and of linear algebra, which are products and solves again.

y = dot(a, b)    ->    ā = dot(ȳ, bᵀ),  b̄ = dot(aᵀ, ȳ)
"""

from __future__ import annotations

from dataclasses import replace

from xlapy.frontend import graphs
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import compare, make, reshape, select, transpose
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.base import inverse
from xlapy.hlo.ops.contraction import DimensionLabels
from xlapy.hlo.ops.movement import padded_size
from xlapy.hlo.ops.window import WindowAxis
from xlapy.hlo.shape import Dims


def is_sum(combiner: Computation) -> bool:
    root = combiner.root
    return root.op.opcode == "add" and set(root.operands) == set(combiner.parameters)


def pull_back(y: Instruction, g: Instruction) -> list[Instruction | None] | None:
    match y:
        case Instruction(ops.Dot() as dot, [a, b]):
            left, right, result = graphs.dot_labels(dot, a.array.rank, b.array.rank)
            return [
                _product(g, result, b, right, a, left),
                _product(g, result, a, left, b, right),
            ]
        case Instruction(ops.Convolution() as op, [x, kernel]):
            return [_input_gradient(op, x, kernel, g), _kernel_gradient(op, x, kernel, g)]
        case Instruction(ops.TriangularSolve() as solve, _) if y.array.dtype.is_float:
            return _triangular_solve(solve, y, g)
        case Instruction(ops.Cholesky(lower), _) if y.array.dtype.is_float:
            return [_cholesky(y, g) if lower else _turned(_cholesky(_turned(y), _turned(g)))]
    return None


def _product(
    g: Instruction,
    result: graphs.Labels,
    other: Instruction,
    theirs: graphs.Labels,
    x: Instruction,
    own: graphs.Labels,
) -> Instruction | None:
    if not x.array.dtype.real_type.is_float:
        return None
    other = builder.convert(other, g.array.dtype)
    dtype = x.array.dtype if x.array.dtype.kind == g.array.dtype.kind else g.array.dtype
    return builder.convert(graphs.contract(g, result, other, theirs, own, dtype), x.array.dtype)


def _extent(size: int, dilation: int) -> int:
    return padded_size(size, 0, 0, dilation - 1)


def transposed_axis(axis: WindowAxis, size: int, result_size: int) -> WindowAxis:
    """The window that takes each result back to the `size` inputs that it read."""
    reach = _extent(axis.size, axis.window_dilation) - 1
    low = reach - axis.low
    high = _extent(size, axis.base_dilation) + reach - _extent(result_size, axis.stride) - low
    return WindowAxis(
        axis.size,
        axis.base_dilation,
        low,
        high,
        axis.stride,
        axis.window_dilation,
        1 - axis.reversed,
    )


def _swapped(axes: Dims) -> Dims:
    return axes[-1], *axes[1:-1], axes[0]


def _input_gradient(
    op: ops.Convolution, x: Instruction, kernel: Instruction, g: Instruction
) -> Instruction:
    labels, groups = op.labels, op.feature_groups * op.batch_groups
    spatial = zip(op.window, labels.input[1:-1], labels.output[1:-1], strict=True)
    window = tuple(
        transposed_axis(axis, x.array.dims[a], g.array.dims[b]) for axis, a, b in spatial
    )
    kernel, plain = builder.convert(kernel, g.array.dtype), tuple(range(x.array.rank))
    if groups == 1:
        turned = DimensionLabels(labels.output, _swapped(labels.kernel), labels.input)
        return make(ops.Convolution(x.array.dtype, turned, window), g, kernel)
    # Within each group, inputs and outputs change places.
    ordered = transpose(kernel, labels.kernel)
    inputs, *taps, outputs = ordered.array.dims
    split = reshape(ordered, (inputs, *taps, groups, outputs // groups))
    weights = reshape(
        transpose(split, _swapped((*plain, len(plain)))),
        (outputs // groups, *taps, groups * inputs),
    )
    result = make(
        ops.Convolution(
            x.array.dtype, DimensionLabels(labels.output, plain, plain), window, groups
        ),
        g,
        weights,
    )
    if op.batch_groups > 1:
        by_group = builder.move_axis(
            reshape(result, (*result.array.dims[:-1], groups, inputs)), -2, 0
        )
        result = reshape(by_group, (x.array.dims[axis] for axis in labels.input))
    return transpose(result, inverse(labels.input))


def _kernel_gradient(
    op: ops.Convolution, x: Instruction, kernel: Instruction, g: Instruction
) -> Instruction:
    """The cotangent slides over the input, summing over the batch as if that were the features."""
    labels, window = op.labels, []
    for axis, a, b in zip(op.window, labels.input[1:-1], labels.output[1:-1], strict=True):
        reach = (axis.size - 1) * axis.window_dilation + _extent(g.array.dims[b], axis.stride)
        high = reach - _extent(x.array.dims[a], axis.base_dilation) - axis.low
        window.append(
            WindowAxis(
                g.array.dims[b],
                axis.window_dilation,
                axis.low,
                high,
                axis.base_dilation,
                axis.stride,
            )
        )
    turned = DimensionLabels(_swapped(labels.input), labels.output, labels.kernel)
    sliding = ops.Convolution(
        kernel.array.dtype, turned, tuple(window), op.batch_groups, op.feature_groups
    )
    flipped = tuple(
        a for a, axis in zip(labels.kernel[1:-1], op.window, strict=True) if axis.reversed
    )
    return make(ops.Reverse(flipped), make(sliding, builder.convert(x, g.array.dtype), g))


def _turned(x: Instruction) -> Instruction:
    return builder.move_axis(x, -1, -2)


def _times(a: Instruction, b: Instruction) -> Instruction:
    batch = list(range(a.array.rank - 2))
    return graphs.contract(
        a, [*batch, "i", "k"], b, [*batch, "k", "j"], [*batch, "i", "j"], a.array.dtype
    )


def _where(direction: str, x: Instruction) -> Instruction:
    """Keeps the elements whose row compares so with their column."""
    rows, columns = (builder.iota(x, x.array.dims, axis) for axis in (-2, -1))
    return select(compare(direction, rows, columns), x, 0)


def _triangular_solve(
    op: ops.TriangularSolve, y: Instruction, g: Instruction
) -> list[Instruction | None]:
    is_plain = op.transpose == "NO_TRANSPOSE"
    back = make(
        replace(op, transpose="TRANSPOSE" if is_plain else "NO_TRANSPOSE"), y.operands[0], g
    )
    matrix = -(_times(back, _turned(y)) if op.left_side else _times(_turned(y), back))
    triangle = ("G" if op.lower else "L") + ("T" if op.unit_diagonal else "E")
    return [_where(triangle, matrix if is_plain else _turned(matrix)), back]


def _cholesky(factor: Instruction, g: Instruction) -> Instruction:
    """For the lower factor L, and an input of which only the lower triangle is read.

    With Φ for that triangle with its diagonal halved, and S = L⁻ᵀ Φ(Lᵀ ḡ) L⁻¹, it is Φ(S + Sᵀ).
    """

    def halved(x: Instruction) -> Instruction:
        return _where("GT", x) + _where("EQ", x) * 0.5

    inner = halved(_times(_turned(factor), _where("GE", g)))
    inner = make(ops.TriangularSolve("TRANSPOSE", True, True), factor, inner)
    whole = make(ops.TriangularSolve("NO_TRANSPOSE", False, True), factor, inner)
    return halved(whole + _turned(whole))
