"""Sums of products: dot and convolution. Both accumulate in at least f32 and round once.

f32[M,N] dot(a, b)    reads a at (d0, d1)[s0] -> (d0, s0) and b at (d0, d1)[s0] -> (s0, d1)
"""

from __future__ import annotations

import math
import re
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from xlapy.hlo.attributes import INTEGER, INTEGERS, Codec, items
from xlapy.hlo.element_type import PRED, ElementType
from xlapy.hlo.ops.base import (
    Array,
    Maps,
    Op,
    attribute,
    declared,
    inverse,
    others,
    require,
    require_axes,
)
from xlapy.hlo.ops.conversion import Convert
from xlapy.hlo.ops.elementwise import widen
from xlapy.hlo.ops.window import WINDOW, Window, WindowAxis, taps
from xlapy.hlo.shape import Dims, Shape
from xlapy.indexing import Expression, IndexingMap, constant
from xlapy.indexing.indexing_map import numbered

HIGHEST = Codec(lambda text: "highest" in items(text.lower()), lambda _: "{highest,highest}")


class Contraction(Op):
    dtype: ElementType
    is_precise: bool  # Whether it keeps f32 accuracy even where TF32 is allowed.

    hints = ("algorithm",)

    def widened(self, x: Array) -> Array:
        """An operand in the type that the oracle sums in."""
        if self.dtype is PRED or self.dtype.is_integer:
            return widen(Convert(self.dtype).evaluate(x))
        return widen(x).astype(complex if self.dtype.kind == "complex" else float)


@dataclass(frozen=True)
class Dot(Contraction, opcode="dot"):
    """The result has the batch dimensions, then the free ones of `lhs`, then those of `rhs`."""

    dtype: ElementType = declared("dtype")
    lhs_batch: Dims = attribute("lhs_batch_dims", INTEGERS, ())
    lhs_contracting: Dims = attribute("lhs_contracting_dims", INTEGERS, ())
    rhs_batch: Dims = attribute("rhs_batch_dims", INTEGERS, ())
    rhs_contracting: Dims = attribute("rhs_contracting_dims", INTEGERS, ())
    _: KW_ONLY
    is_precise: bool = attribute("operand_precision", HIGHEST, False)

    def axes(self, side: int, rank: int) -> tuple[Dims, Dims, Dims]:
        """The batch, free and contracting axes of operand 0 or 1."""
        batch = (self.lhs_batch, self.rhs_batch)[side]
        contracting = (self.lhs_contracting, self.rhs_contracting)[side]
        require_axes(batch + contracting, rank, "its batch and contracting dimensions")
        return batch, tuple(others(batch + contracting, rank)), contracting

    def sizes(self, side: int, dims: Dims) -> list[Dims]:
        return [tuple(dims[axis] for axis in group) for group in self.axes(side, len(dims))]

    def infer(self, lhs: Shape, rhs: Shape) -> Shape:
        (batch, m, k), (rhs_batch, n, rhs_k) = self.sizes(0, lhs.dims), self.sizes(1, rhs.dims)
        require(batch == rhs_batch, f"{lhs} and {rhs} differ in their batch dimensions")
        require(k == rhs_k, f"{lhs} and {rhs} differ in their contracting dimensions")
        return Shape(self.dtype, batch + m + n)

    def evaluate(self, lhs: Array, rhs: Array) -> Array:
        def matrices(side: int, x: Array) -> Array:
            ordered = self.widened(x).transpose(sum(self.axes(side, x.ndim), ()))
            return ordered.reshape([math.prod(group) for group in self.sizes(side, x.shape)])

        (batch, m, _), (_, n, _) = self.sizes(0, lhs.shape), self.sizes(1, rhs.shape)
        product = matrices(0, lhs) @ matrices(1, rhs).swapaxes(1, 2)
        return product.reshape(batch + m + n).astype(self.dtype.numpy)

    def operand_maps(self, result: Shape, lhs: Shape, rhs: Shape) -> Maps:
        batch, m, k = self.sizes(0, lhs.dims)
        index, swept = numbered("d", result.dims), numbered("s", k)
        split = len(batch) + len(m)
        maps = []
        for side, x, free in (0, lhs, index[len(batch) : split]), (1, rhs, index[split:]):
            ordered = index[: len(batch)] + free + swept
            order = inverse(sum(self.axes(side, x.rank), ()))
            maps.append(IndexingMap(index, tuple(ordered[i] for i in order), swept))
        return tuple(maps)


class DimensionLabels(NamedTuple):
    """Axes in the order batch, spatial, feature; for the kernel, input, spatial, output."""

    input: Dims
    kernel: Dims
    output: Dims


def _roles(rank: int, ends: str) -> str:
    return ends[0] + "0123456789"[: rank - 2] + ends[1]


def _parse_labels(text: str) -> DimensionLabels:
    parts = re.split("_|->", text)
    roles = [_roles(len(parts[0]), ends) for ends in ("bf", "io", "bf")]
    if [sorted(part) for part in parts] != [sorted(letters) for letters in roles]:
        raise ValueError(text)
    return DimensionLabels(*(tuple(map(p.index, r)) for p, r in zip(parts, roles, strict=True)))


def _format_labels(labels: DimensionLabels) -> str:
    parts = zip(labels, ("bf", "io", "bf"), strict=True)
    spelt = ("".join(_roles(len(axes), ends)[i] for i in inverse(axes)) for axes, ends in parts)
    return "{}_{}->{}".format(*spelt)


@dataclass(frozen=True)
class Convolution(Contraction, opcode="convolution"):
    """Each group of output features reads its own part of the input's features, or of its batch."""

    dtype: ElementType = declared("dtype")
    labels: DimensionLabels = attribute("dim_labels", Codec(_parse_labels, _format_labels))
    window: Window = attribute("window", WINDOW, ())
    feature_groups: int = attribute("feature_group_count", INTEGER, 1)
    batch_groups: int = attribute("batch_group_count", INTEGER, 1)
    _: KW_ONLY
    is_precise: bool = attribute("operand_precision", HIGHEST, False)

    def infer(self, x: Shape, kernel: Shape) -> Shape:
        ranks = {x.rank, kernel.rank, len(self.labels.input), len(self.window) + 2}
        require(len(ranks) == 1, f"{x}, {kernel}, its window and its labels differ in rank")
        batch, *spatial, features = (x.dims[axis] for axis in self.labels.input)
        inputs, *extents, outputs = (kernel.dims[axis] for axis in self.labels.kernel)
        groups = self.feature_groups * self.batch_groups
        require(
            min(self.feature_groups, self.batch_groups) == 1, "only one group count may exceed 1"
        )
        require(extents == [axis.size for axis in self.window], f"its window does not fit {kernel}")
        require(features == inputs * self.feature_groups, f"{x} and {kernel} differ in features")
        require(outputs % groups == 0 == batch % self.batch_groups, "its groups are not equal")
        sizes = [axis.result_size(size) for axis, size in zip(self.window, spatial, strict=True)]
        dims = [batch // self.batch_groups, *sizes, outputs]
        return Shape(self.dtype, tuple(dims[i] for i in inverse(self.labels.output)))

    def evaluate(self, x: Array, kernel: Array) -> Array:
        result = self.infer(Shape(self.dtype, x.shape), Shape(self.dtype, kernel.shape))
        x = self.widened(x).transpose(self.labels.input)
        kernel = self.widened(kernel).transpose(self.labels.kernel)
        kernel = np.flip(kernel, tuple(1 + i for i, a in enumerate(self.window) if a.reversed))
        groups = self.feature_groups * self.batch_groups
        total = np.zeros([result.dims[axis] for axis in self.labels.output], x.dtype)
        window = WindowAxis(1), *self.window, WindowAxis(1)
        for tap, elements in taps(x, window, np.zeros((), x.dtype)):
            parts = np.split(elements, groups, 0 if self.batch_groups > 1 else -1)
            weights = np.split(np.moveaxis(kernel, 0, -2)[tap[1:-1]], groups, -1)
            total += np.concatenate([a @ b for a, b in zip(parts, weights, strict=True)], -1)
        return total.transpose(inverse(self.labels.output)).astype(self.dtype.numpy)

    def operand_maps(self, result: Shape, x: Shape, kernel: Shape) -> Maps:
        index = numbered("d", result.dims)
        batch, *positions, output = (index[axis] for axis in self.labels.output)
        inputs = kernel.dims[self.labels.kernel[0]]
        *offsets, feature = swept = numbered("s", [*(axis.size for axis in self.window), inputs])
        groups = self.feature_groups * self.batch_groups
        group = output // (output.range.size // groups) if groups > 1 else constant(0)
        source = [batch + group * batch.range.size if self.batch_groups > 1 else batch]
        weight: list[Expression] = [feature]
        constraints = []
        spatial = zip(self.window, positions, offsets, self.labels.input[1:-1], strict=True)
        for axis, position, tap, input_axis in spatial:
            at, conditions = axis.source(position, tap, x.dims[input_axis])
            source.append(at)
            weight.append(axis.size - 1 - tap if axis.reversed else tap)
            constraints += conditions
        source.append(feature + group * inputs if self.feature_groups > 1 else feature)
        weight.append(output)
        source_index = tuple(source[i] for i in inverse(self.labels.input))
        return (
            IndexingMap(index, source_index, swept, constraints=tuple(constraints)),
            IndexingMap(index, tuple(weight[i] for i in inverse(self.labels.kernel)), swept),
        )
