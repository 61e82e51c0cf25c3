"""Ops that move elements and compute nothing. In a kernel, each is only its indexing map.

>>> from xlapy.hlo.element_type import F32
>>> print(*Reshape((32,)).operand_maps(Shape(F32, (32,)), Shape(F32, (4, 8))))
(d0) -> (d0 floordiv 8, d0 mod 8), domain: d0 in [0, 31]
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from xlapy.hlo.attributes import AXIS, INTEGERS, PADDING, RANGES
from xlapy.hlo.ops.base import (
    Array,
    Maps,
    Op,
    attribute,
    declared,
    identity_map,
    inverse,
    require,
    require_axes,
    require_scalar,
    scalar_map,
)
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import Dims, Shape
from xlapy.indexing import (
    Constraint,
    Index,
    IndexingMap,
    Interval,
    delinearize,
    linearize,
    simplify,
)


class Rearrangement(Op):
    """An op whose every element is one element of its only operand."""

    def operand_index(self, index: Index, x: Shape) -> Index:
        raise NotImplementedError

    def operand_maps(self, result: Shape, x: Shape) -> Maps:
        identity = identity_map(result)
        return (replace(identity, results=self.operand_index(identity.results, x)),)


@dataclass(frozen=True)
class Broadcast(Rearrangement, opcode="broadcast"):
    """Operand dimension `i` is result dimension `axes[i]`; the others repeat it."""

    dims: Dims = declared("dims")
    axes: Dims = attribute("dimensions", INTEGERS)

    def infer(self, x: Shape) -> Shape:
        require_axes(self.axes, len(self.dims))
        kept = tuple(self.dims[axis] for axis in self.axes)
        require(kept == x.dims, f"{x} does not match dimensions {list(self.axes)} of the result")
        return x.with_dims(self.dims)

    def evaluate(self, x: Array) -> Array:
        dims = [size if axis in self.axes else 1 for axis, size in enumerate(self.dims)]
        return np.broadcast_to(x.transpose(inverse(self.axes)).reshape(dims), self.dims)

    def operand_index(self, index: Index, x: Shape) -> Index:
        return tuple(index[axis] for axis in self.axes)


@dataclass(frozen=True)
class Reshape(Rearrangement, opcode="reshape"):
    dims: Dims = declared("dims")

    hints = ("inferred_dimension",)

    def infer(self, x: Shape) -> Shape:
        size = math.prod(self.dims)
        require(size == x.size, f"it cannot turn the {x.size} elements of {x} into {size}")
        return x.with_dims(self.dims)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.dims)

    def operand_index(self, index: Index, x: Shape) -> Index:
        return reshape_index(index, self.dims, x.dims)


def reshape_index(index: Index, dims: Dims, new_dims: Dims) -> Index:
    """The index in `new_dims` of the element that has `index` in `dims`, both row-major."""
    if dims == new_dims:
        return index
    return tuple(map(simplify, delinearize(linearize(index, dims), new_dims)))


@dataclass(frozen=True)
class Transpose(Rearrangement, opcode="transpose"):
    """Result dimension `i` is operand dimension `permutation[i]`."""

    permutation: Dims = attribute("dimensions", INTEGERS)

    def infer(self, x: Shape) -> Shape:
        is_permutation = sorted(self.permutation) == list(range(x.rank))
        require(is_permutation, f"{list(self.permutation)} does not permute the dimensions of {x}")
        return x.with_dims(x.dims[axis] for axis in self.permutation)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.permutation)

    def operand_index(self, index: Index, x: Shape) -> Index:
        return tuple(index[axis] for axis in inverse(self.permutation))


@dataclass(frozen=True)
class Bitcast(Rearrangement, opcode="bitcast"):
    """The operand's memory under another shape: the one op whose value depends on layouts."""

    shape: Shape = declared()
    # Both orders run from major to minor. They are fields because passes drop layouts.
    operand_order: Dims = declared("major_to_minor", of_operand=True)
    order: Dims = declared("major_to_minor")

    @property
    def steps(self) -> tuple[Transpose, Reshape, Transpose]:
        stored = tuple(self.shape.dims[axis] for axis in self.order)
        return Transpose(self.operand_order), Reshape(stored), Transpose(inverse(self.order))

    def infer(self, x: Shape) -> Shape:
        fits = x.size * x.dtype.bits == self.shape.size * self.shape.dtype.bits
        require(fits, f"{x} and {self.shape} differ in their number of bits")
        return self.shape

    def evaluate(self, x: Array) -> Array:
        first, middle, last = self.steps
        return last.evaluate(unpack(pack(first.evaluate(x)), self.shape.with_dims(middle.dims)))

    def operand_index(self, index: Index, x: Shape) -> Index:
        first, middle, last = self.steps
        stored = middle.operand_index(last.operand_index(index, x), first.infer(x))
        return first.operand_index(stored, x)


@dataclass(frozen=True)
class Reverse(Rearrangement, opcode="reverse"):
    axes: Dims = attribute("dimensions", INTEGERS)

    def infer(self, x: Shape) -> Shape:
        require_axes(self.axes, x.rank)
        return x.with_dims(x.dims)

    def evaluate(self, x: Array) -> Array:
        return np.flip(x, self.axes)

    def operand_index(self, index: Index, x: Shape) -> Index:
        return tuple(x.dims[a] - 1 - i if a in self.axes else i for a, i in enumerate(index))


@dataclass(frozen=True)
class Slice(Rearrangement, opcode="slice"):
    ranges: tuple[tuple[int, int, int], ...] = attribute("slice", RANGES)  # Start, limit, stride.

    def infer(self, x: Shape) -> Shape:
        require(len(self.ranges) == x.rank, f"{x} needs {x.rank} ranges, not {len(self.ranges)}")
        for (start, limit, stride), size in zip(self.ranges, x.dims, strict=True):
            require(limit <= size, f"its limit {limit} is past a dimension of {size}")
            require(0 <= start <= limit and stride > 0, f"[{start}:{limit}:{stride}] is no range")
        return x.with_dims(len(range(*bounds)) for bounds in self.ranges)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x[tuple(slice(*bounds) for bounds in self.ranges)])

    def operand_index(self, index: Index, x: Shape) -> Index:
        return tuple(i * k + start for i, (start, _, k) in zip(index, self.ranges, strict=True))


@dataclass(frozen=True)
class Concatenate(Op, opcode="concatenate"):
    axis: int = attribute("dimensions", AXIS)

    def infer(self, x: Shape, *rest: Shape) -> Shape:
        require_axes([self.axis], x.rank)

        def resized(y: Shape, size: int) -> Shape:
            return y.with_dims(size if axis == self.axis else n for axis, n in enumerate(y.dims))

        for y in rest:
            require(resized(x, 0) == resized(y, 0), f"{x} and {y} differ outside that dimension")
        return resized(x, sum(y.dims[self.axis] for y in (x, *rest)))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def operand_maps(self, result: Shape, *operands: Shape) -> Maps:
        ends = itertools.accumulate((x.dims[self.axis] for x in operands), initial=0)
        maps = []
        for x, start in zip(operands, ends, strict=False):
            padding = [(start * (axis == self.axis), 0, 0) for axis in range(x.rank)]
            maps.append(_padded_map(result, x, padding))
        return tuple(maps)


@dataclass(frozen=True)
class Pad(Op, opcode="pad"):
    """Puts a value before, after and between elements. A negative amount cuts instead."""

    padding: tuple[tuple[int, int, int], ...] = attribute("padding", PADDING, ())

    def infer(self, x: Shape, value: Shape) -> Shape:
        require_scalar(value, x, "the padding value")
        require(len(self.padding) == x.rank, f"{x} needs padding for {x.rank} dimensions")
        dims = [padded_size(size, *axis) for size, axis in zip(x.dims, self.padding, strict=True)]
        valid = all(size >= 0 for size in dims) and all(axis[2] >= 0 for axis in self.padding)
        require(valid, f"its padding gives {x} a negative size or spacing")
        return x.with_dims(dims)

    def evaluate(self, x: Array, value: Array) -> Array:
        dims = [padded_size(size, *axis) for size, axis in zip(x.shape, self.padding, strict=True)]
        result, sources, targets = np.full(dims, value), [], []
        for size, new_size, (low, _, interior) in zip(x.shape, dims, self.padding, strict=True):
            target = low + np.arange(size) * (interior + 1)
            sources.append(np.flatnonzero((target >= 0) & (target < new_size)))
            targets.append(target[sources[-1]])
        result[np.ix_(*targets)] = x[np.ix_(*sources)]
        return result

    def operand_maps(self, result: Shape, x: Shape, value: Shape) -> Maps:
        return _padded_map(result, x, list(self.padding)), scalar_map(result)


def padded_size(size: int, low: int, high: int, interior: int) -> int:
    return low + size + max(size - 1, 0) * interior + high


def _padded_map(result: Shape, x: Shape, padding: list[tuple[int, int, int]]) -> IndexingMap:
    """The inverse of a strided slice, defined only where `x` is."""
    identity, results, constraints = identity_map(result), [], []
    for i, size, (low, _, interior) in zip(identity.results, x.dims, padding, strict=True):
        stride = interior + 1
        results.append((i - low) // stride if interior else i - low)
        constraints.append(Constraint(i, Interval(low, low + (size - 1) * stride)))
        constraints.append(Constraint((i - low) % stride, Interval(0, 0)))
    needed = tuple(constraint for constraint in constraints if not constraint.always_holds)
    return IndexingMap(identity.dimensions, tuple(results), constraints=needed)
