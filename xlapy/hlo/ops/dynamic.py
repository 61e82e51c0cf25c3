"""Ops that take positions or sizes from data.

A read clamps its start so that the whole window fits, and the clamped start is a runtime variable
of the indexing map. A scatter drops a window that does not fit.

    f32[2] dynamic-slice(f32[8] x, start)    reads x at (d0){rt0} -> (d0 + rt0), rt0 in [0, 6]
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from xlapy.hlo.attributes import AXIS, BOOLEAN, COMPUTATION, INTEGER, INTEGERS
from xlapy.hlo.element_type import BY_NUMPY, S32
from xlapy.hlo.ops.base import (
    Array,
    Maps,
    Op,
    attribute,
    identity_map,
    others,
    require,
    require_axes,
    require_signature,
    scalar_map,
)
from xlapy.hlo.ops.elementwise import widen
from xlapy.hlo.ops.reduction import combine_at, halves
from xlapy.hlo.shape import AnyShape, Dims, Shape, one_or_tuple
from xlapy.indexing import IndexingMap, constant, variable, within
from xlapy.indexing.indexing_map import numbered

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation

Sources = tuple[tuple[int, IndexingMap], ...]


def _require_window(x: Shape, sizes: Dims) -> None:
    fits = len(sizes) == x.rank and all(0 <= n <= m for n, m in zip(sizes, x.dims, strict=True))
    require(fits, f"a window of {list(sizes)} does not fit in {x}")


def _require_starts(x: Shape, starts: tuple[Shape, ...]) -> None:
    valid = len(starts) == x.rank and all(s.dtype.is_integer and not s.rank for s in starts)
    require(valid, f"{x} needs {x.rank} integer scalars as its start, not {list(starts)}")


def _clamped_window(dims: Dims, sizes: Dims, starts: tuple[Array, ...]) -> tuple[Any, ...]:
    first = [min(max(int(s), 0), m - n) for s, m, n in zip(starts, dims, sizes, strict=True)]
    return *(slice(start, start + size) for start, size in zip(first, sizes, strict=True)), ...


def _start_variables(x: Shape, sizes: Dims) -> Any:
    return numbered("rt", (m - n + 1 for m, n in zip(x.dims, sizes, strict=True)))


@dataclass(frozen=True)
class DynamicSlice(Op, opcode="dynamic-slice"):
    sizes: Dims = attribute("dynamic_slice_sizes", INTEGERS)

    def infer(self, x: Shape, *starts: Shape) -> Shape:
        _require_window(x, self.sizes)
        _require_starts(x, starts)
        return x.with_dims(self.sizes)

    def evaluate(self, x: Array, *starts: Array) -> Array:
        return np.asarray(x[_clamped_window(x.shape, self.sizes, starts)])

    def operand_maps(self, result: Shape, x: Shape, *starts: Shape) -> Maps:
        index, offsets = numbered("d", self.sizes), _start_variables(x, self.sizes)
        moved = tuple(i + offset for i, offset in zip(index, offsets, strict=True))
        return IndexingMap(index, moved, (), offsets), *[scalar_map(result)] * x.rank

    def runtime_sources(self, result: Shape, x: Shape, *starts: Shape) -> Sources:
        return tuple((1 + axis, scalar_map(result)) for axis in range(x.rank))


@dataclass(frozen=True)
class DynamicUpdateSlice(Op, opcode="dynamic-update-slice"):
    def infer(self, x: Shape, update: Shape, *starts: Shape) -> Shape:
        require(x.dtype is update.dtype, f"{x} and its update {update} differ in type")
        _require_window(x, update.dims)
        _require_starts(x, starts)
        return x.with_dims(x.dims)

    def evaluate(self, x: Array, update: Array, *starts: Array) -> Array:
        result = x.copy()
        result[_clamped_window(x.shape, update.shape, starts)] = update
        return result

    def operand_maps(self, result: Shape, x: Shape, update: Shape, *starts: Shape) -> Maps:
        index, offsets = numbered("d", x.dims), _start_variables(x, update.dims)
        moved = tuple(i - offset for i, offset in zip(index, offsets, strict=True))
        inside = tuple(map(within, moved, update.dims))
        update_map = IndexingMap(index, moved, (), offsets, inside)
        return identity_map(result), update_map, *[scalar_map(result)] * x.rank

    def runtime_sources(self, result: Shape, x: Shape, update: Shape, *starts: Shape) -> Sources:
        return tuple((2 + axis, scalar_map(result)) for axis in range(x.rank))


@dataclass(frozen=True)
class Gather(Op, opcode="gather"):
    """Takes a window of the operand at each vector of `indices`.

    The result's `offset_axes` run over the window, less its `collapsed` and `batching` axes. The
    result's other axes choose the vector, whose components start the axes in `start_axes`.
    """

    offset_axes: Dims = attribute("offset_dims", INTEGERS)
    collapsed: Dims = attribute("collapsed_slice_dims", INTEGERS)
    start_axes: Dims = attribute("start_index_map", INTEGERS)
    vector_axis: int = attribute("index_vector_dim", INTEGER)
    sizes: Dims = attribute("slice_sizes", INTEGERS)
    batching: Dims = attribute("operand_batching_dims", INTEGERS, ())
    indices_batching: Dims = attribute("start_indices_batching_dims", INTEGERS, ())

    hints = ("indices_are_sorted",)

    def infer(self, x: Shape, indices: Shape) -> Shape:
        _require_window(x, self.sizes)
        require(indices.dtype.is_integer, f"its indices must be integers, not {indices}")
        require(0 <= self.vector_axis <= indices.rank, f"index_vector_dim is outside {indices}")
        components = (*indices.dims, 1)[self.vector_axis]
        require(components == len(self.start_axes), f"{indices} holds vectors of the wrong length")
        require_axes(
            self.collapsed + self.batching, x.rank, "its collapsed and batching dimensions"
        )
        require_axes(self.start_axes + self.batching, x.rank, "its indexed and batching dimensions")
        require_axes((*self.indices_batching, self.vector_axis), indices.rank + 1)
        shared = [(*indices.dims, -1)[axis] for axis in self.indices_batching]
        require(
            shared == [x.dims[axis] for axis in self.batching], "its batching dimensions differ"
        )
        batch = [indices.dims[axis] for axis in others([self.vector_axis], indices.rank)]
        window = [self.sizes[axis] for axis in others(self.collapsed + self.batching, x.rank)]
        rank = len(batch) + len(window)
        require_axes(self.offset_axes, rank, "its window dimensions")
        require(self.offset_axes == tuple(sorted(self.offset_axes)), "they must be in order")
        require(len(self.offset_axes) == len(window), f"its window has {len(window)} dimensions")
        sources = iter(batch), iter(window)
        result = x.with_dims(next(sources[axis in self.offset_axes]) for axis in range(rank))
        dropped = {self.sizes[axis] for axis in self.collapsed + self.batching}
        require(dropped <= {1} or not result.size, "a collapsed dimension must have size 1")
        return result

    def locate(self, index: Any, starts: Any, zero: Any) -> list[Any]:
        """The operand's index, from the result's and the starts: expressions or NumPy arrays."""
        position = [zero] * len(self.sizes)
        window_axes = others(self.collapsed + self.batching, len(self.sizes))
        for axis, result_axis in zip(window_axes, self.offset_axes, strict=True):
            position[axis] = index[result_axis]
        for axis, indices_axis in zip(self.batching, self.indices_batching, strict=True):
            position[axis] = self.vector_index(index, zero)[indices_axis]
        for axis, start in zip(self.start_axes, starts, strict=True):
            position[axis] = position[axis] + start
        return position

    def vector_index(self, index: Any, component: Any) -> tuple[Any, ...]:
        """Where one component of a start is in `indices`, given an explicit vector axis."""
        batch = [index[axis] for axis in others(self.offset_axes, len(index))]
        return *batch[: self.vector_axis], component, *batch[self.vector_axis :]

    def positions(self, dims: Dims, indices: Array) -> tuple[Array, Array]:
        """For each result element: its flat position in an operand, and if it needed no clamp."""
        result = self.infer(Shape(S32, dims), Shape(BY_NUMPY[indices.dtype], indices.shape))
        index = np.indices(result.dims, sparse=True)
        vectors = widen(indices if self.vector_axis < indices.ndim else indices[..., None])
        starts, fits = [], np.ones(result.dims, bool)
        for component, axis in enumerate(self.start_axes):
            start = vectors[self.vector_index(index, component)]
            starts.append(np.clip(start, 0, dims[axis] - self.sizes[axis]).astype(np.int64))
            fits &= starts[-1] == start
        flat = np.zeros(result.dims, np.int64)
        for size, position in zip(dims, self.locate(index, starts, 0), strict=True):
            flat = flat * size + position
        return np.asarray(flat), fits

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.asarray(x.reshape(-1)[self.positions(x.shape, indices)[0]])

    def operand_maps(self, result: Shape, x: Shape, indices: Shape) -> Maps:
        index, component = numbered("d", result.dims), variable("s0", len(self.start_axes))
        starts = numbered("rt", (x.dims[a] - self.sizes[a] + 1 for a in self.start_axes))
        return (
            IndexingMap(index, tuple(self.locate(index, starts, constant(0))), (), starts),
            IndexingMap(index, self.vector_index(index, component)[: indices.rank], (component,)),
        )

    def runtime_sources(self, result: Shape, x: Shape, indices: Shape) -> Sources:
        identity = identity_map(result)
        components = map(constant, range(len(self.start_axes)))
        sources = (self.vector_index(identity.results, c)[: indices.rank] for c in components)
        return tuple((1, replace(identity, results=source)) for source in sources)


@dataclass(frozen=True)
class Scatter(Op, opcode="scatter"):
    """Combines updates into what a gather would read. Takes arrays, indices and updates."""

    window_axes: Dims = attribute("update_window_dims", INTEGERS)
    inserted: Dims = attribute("inserted_window_dims", INTEGERS)
    start_axes: Dims = attribute("scatter_dims_to_operand_dims", INTEGERS)
    vector_axis: int = attribute("index_vector_dim", INTEGER)
    combiner: Computation = attribute("to_apply", COMPUTATION)
    batching: Dims = attribute("input_batching_dims", INTEGERS, ())
    indices_batching: Dims = attribute("scatter_indices_batching_dims", INTEGERS, ())
    unique_indices: bool = attribute("unique_indices", BOOLEAN, False)

    hints = ("indices_are_sorted",)

    def as_gather(self, dims: Dims, update_dims: Dims) -> Gather:
        """The gather that reads, for each update, the element that it goes to."""
        require_axes(self.window_axes, len(update_dims), "update_window_dims")
        spanned = others(self.inserted + self.batching, len(dims))
        require(len(spanned) == len(self.window_axes), f"its window has {len(spanned)} dimensions")
        window = {a: update_dims[w] for a, w in zip(spanned, self.window_axes, strict=True)}
        sizes = tuple(window.get(axis, min(1, size)) for axis, size in enumerate(dims))
        return Gather(
            self.window_axes,
            self.inserted,
            self.start_axes,
            self.vector_axis,
            sizes,
            self.batching,
            self.indices_batching,
        )

    @staticmethod
    def split(operands: Any) -> tuple[list[Any], Any, list[Any]]:
        arrays, (indices, *updates) = halves(operands)
        return arrays, indices, updates

    def infer(self, x: Shape, *rest: Shape) -> AnyShape:
        require(
            rest and len(rest) % 2 == 0, "it needs arrays, indices and an update for each array"
        )
        arrays, indices, updates = self.split([x, *rest])
        # Updates of an empty array are all dropped, but their shape is checked as usual.
        dims = tuple(max(size, a in self.inserted) for a, size in enumerate(x.dims))
        gathered = self.as_gather(dims, updates[0].dims).infer(x.with_dims(dims), indices)
        for y, update in zip(arrays, updates, strict=True):
            require(x.dims == y.dims, f"its arrays {x} and {y} differ in size")
            wanted = y.with_dims(gathered.dims)
            require(update == wanted, f"its update must be {wanted}, not {update}")
        scalars = [y.with_dims(()) for y in arrays]
        require_signature(self.combiner, scalars * 2, one_or_tuple(scalars))
        return one_or_tuple(y.with_dims(y.dims) for y in arrays)

    def evaluate(self, *operands: Array) -> Any:
        arrays, indices, updates = self.split(operands)
        results, dims = [array.flatten() for array in arrays], arrays[0].shape
        if arrays[0].size:
            positions, fits = self.as_gather(dims, updates[0].shape).positions(dims, indices)
            combine_at(self.combiner, results, positions[fits], [u[fits] for u in updates])
        shaped = tuple(result.reshape(dims) for result in results)
        return shaped[0] if len(shaped) == 1 else shaped


@dataclass(frozen=True)
class SetDimensionSize(Op, opcode="set-dimension-size"):
    """Declares that only the first `size` elements along `axis` count."""

    axis: int = attribute("dimensions", AXIS)

    def infer(self, x: Shape, size: Shape) -> Shape:
        require_axes([self.axis], x.rank)
        require(size == Shape(S32, ()), f"its size must be s32[], not {size}")
        return replace(x, dynamic=tuple(sorted({*x.dynamic, self.axis})))


@dataclass(frozen=True)
class GetDimensionSize(Op, opcode="get-dimension-size"):
    axis: int = attribute("dimensions", AXIS)

    def infer(self, x: Shape) -> Shape:
        require_axes([self.axis], x.rank)
        return Shape(S32, ())
