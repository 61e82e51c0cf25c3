"""Ops that combine many elements into one with a user's computation, in any order.

The range variables of their indexing maps sweep the elements that are combined:

    f32[4] reduce(f32[4,8] x, zero), dimensions={1}    reads x at    (d0)[s0] -> (d0, s0)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from xlapy.hlo import interpreter
from xlapy.hlo.attributes import COMPUTATION, INTEGERS
from xlapy.hlo.element_type import BY_NUMPY, PRED, ElementType
from xlapy.hlo.ops.base import (
    Array,
    Maps,
    Op,
    attribute,
    others,
    require,
    require_axes,
    require_scalar,
    require_signature,
    scalar_map,
)
from xlapy.hlo.ops.elementwise import Elementwise, widen
from xlapy.hlo.ops.window import WINDOW, Window, WindowAxis, taps
from xlapy.hlo.shape import AnyShape, Dims, Shape, one_or_tuple
from xlapy.indexing import Expression, IndexingMap, constant
from xlapy.indexing.indexing_map import numbered

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation


_ACCUMULATORS = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


def identity_element(opcode: str | None, dtype: ElementType) -> Array | None:
    """The value that a binary function ignores, if it is associative and commutative."""
    if dtype.kind == "complex":
        return None
    lowest, highest = dtype.limits
    all_ones = -1 if dtype.kind == "signed" else highest
    values: dict[str | None, Any] = {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}
    values |= {"and": all_ones, "or": 0, "xor": 0}
    return np.array(values[opcode], dtype.numpy) if opcode in values else None


def simple_combiner(computation: Computation) -> str | None:
    """The opcode of a combiner that only applies one such function to its two parameters."""
    root = computation.root
    if not isinstance(root.op, Elementwise) or set(root.operands) != set(computation.parameters):
        return None
    return None if identity_element(root.op.name, root.array.dtype) is None else root.op.name


class Reduction(Op):
    """Takes some inputs of one size, then an initial value for each."""

    combiner: Computation

    def result_dims(self, x: Shape) -> Dims:
        raise NotImplementedError

    def input_map(self, result: Shape, x: Shape) -> IndexingMap:
        raise NotImplementedError

    def gathered(self, x: Array, initial: Array) -> Array:
        """`x` with all that one result combines along a last axis."""
        raise NotImplementedError

    def infer(self, x: Shape, *rest: Shape) -> AnyShape:
        require(len(rest) % 2, "it needs one initial value for each input")
        inputs, initials = halves([x, *rest])
        for y, initial in zip(inputs, initials, strict=True):
            require(x.dims == y.dims, f"its inputs {x} and {y} differ in size")
            require_scalar(initial, y, "the initial value")
        require_signature(self.combiner, [*initials, *initials], one_or_tuple(initials))
        return one_or_tuple(y.with_dims(self.result_dims(x)) for y in inputs)

    def evaluate(self, *operands: Array) -> Any:
        inputs, initials = halves(operands)
        rows = [self.gathered(x, initial) for x, initial in zip(inputs, initials, strict=True)]
        results = fold(self.combiner, rows, initials)
        return results[0] if len(results) == 1 else tuple(results)

    def operand_maps(self, result: Shape, *operands: Shape) -> Maps:
        count = len(operands) // 2
        return (self.input_map(result, operands[0]),) * count + (scalar_map(result),) * count


def halves(items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return list(items[: len(items) // 2]), list(items[len(items) // 2 :])


def fold(combiner: Computation, rows: list[Array], initials: list[Array]) -> list[Array]:
    """Combines along the last axis, neighbours first."""
    x, opcode = rows[0], simple_combiner(combiner)
    if opcode in ("add", "multiply") and BY_NUMPY[x.dtype].is_float:
        # A running total in the element type would stall, so it is rounded once, at the end.
        total = getattr(np, opcode).reduce(widen(x), -1, float, initial=float(initials[0]))
        return [np.asarray(total).astype(x.dtype)]
    while (length := rows[0].shape[-1]) > 1:
        even = length - length % 2
        left, right = ([row[..., start:even:2] for row in rows] for start in (0, 1))
        pairs = zip(interpreter.evaluate_each(combiner, *left, *right), rows, strict=True)
        rows = [np.concatenate([merged, row[..., even:]], -1) for merged, row in pairs]
    initials = [np.broadcast_to(initial, x.shape[:-1]) for initial in initials]
    if length == 0:
        return initials
    return interpreter.evaluate_each(combiner, *initials, *(row[..., 0] for row in rows))


@dataclass(frozen=True)
class Reduce(Reduction, opcode="reduce"):
    axes: Dims = attribute("dimensions", INTEGERS)
    combiner: Computation = attribute("to_apply", COMPUTATION)

    def result_dims(self, x: Shape) -> Dims:
        require_axes(self.axes, x.rank)
        return tuple(x.dims[axis] for axis in others(self.axes, x.rank))

    def gathered(self, x: Array, initial: Array) -> Array:
        kept = others(self.axes, x.ndim)
        length = math.prod(x.shape[axis] for axis in self.axes)
        rows = x.transpose(*kept, *sorted(self.axes)) if x.ndim else x
        return rows.reshape(*(x.shape[axis] for axis in kept), length)

    def input_map(self, result: Shape, x: Shape) -> IndexingMap:
        kept, swept = (
            numbered("d", result.dims),
            numbered("s", (x.dims[a] for a in sorted(self.axes))),
        )
        sources = iter(kept), iter(swept)
        return IndexingMap(kept, tuple(next(sources[a in self.axes]) for a in range(x.rank)), swept)


@dataclass(frozen=True)
class ReduceWindow(Reduction, opcode="reduce-window"):
    """Padding holds the initial value."""

    combiner: Computation = attribute("to_apply", COMPUTATION)
    window: Window = attribute("window", WINDOW, ())

    def result_dims(self, x: Shape) -> Dims:
        return _pooled_dims(self.window, x)

    def as_scan(self, dims: Dims) -> tuple[int, bool] | None:
        """The axis, and whether it runs backwards, if each window reaches to one end of an axis."""
        match [
            (axis, window) for axis, window in enumerate(self.window) if window != WindowAxis(1)
        ]:
            case [(axis, window)] if window in scan_windows(dims[axis]):
                return axis, window.high > 0
        return None

    def evaluate(self, *operands: Array) -> Any:
        (x, initial, *more), opcode = operands, simple_combiner(self.combiner)
        scan, dtype = self.as_scan(x.shape), BY_NUMPY[x.dtype]
        if (
            more
            or scan is None
            or opcode not in _ACCUMULATORS
            or initial != identity_element(opcode, dtype)
        ):
            return super().evaluate(*operands)
        # Laying out every window of a long cumulative sum would take quadratic memory.
        flipped, wide = scan[:1] * scan[1], float if dtype.is_float else widen(x).dtype
        terms = np.flip(widen(x), flipped).astype(wide) + (
            opcode == "add" and dtype.is_float and initial
        )
        return np.flip(_ACCUMULATORS[opcode].accumulate(terms, scan[0], wide), flipped).astype(
            x.dtype
        )

    def gathered(self, x: Array, initial: Array) -> Array:
        dims = self.result_dims(Shape(BY_NUMPY[x.dtype], x.shape))
        elements = [element for _, element in taps(x, self.window, initial)]
        return np.stack(elements, -1) if elements else np.empty((*dims, 0), x.dtype)

    def input_map(self, result: Shape, x: Shape) -> IndexingMap:
        index = numbered("d", result.dims)
        swept = numbered("s", (axis.size for axis in self.window if axis.size != 1))
        remaining, results, constraints = iter(swept), [], []
        for i, axis, size in zip(index, self.window, x.dims, strict=True):
            tap: Expression = next(remaining) if axis.size != 1 else constant(0)
            position, conditions = axis.source(i, tap, size)
            results.append(position)
            constraints += conditions
        return IndexingMap(index, tuple(results), swept, constraints=tuple(constraints))


def scan_windows(length: int) -> tuple[WindowAxis, WindowAxis]:
    """How JAX spells a cumulative reduction, forwards and backwards."""
    return WindowAxis(length, low=length - 1), WindowAxis(length, high=length - 1)


def _pooled_dims(window: Window, x: Shape) -> Dims:
    require(len(window) == x.rank, f"{x} needs a window of {x.rank} dimensions")
    return tuple(axis.result_size(size) for axis, size in zip(window, x.dims, strict=True))


@dataclass(frozen=True)
class SelectAndScatter(Op, opcode="select-and-scatter"):
    """The gradient of pooling: each window sends its `source` value to the element it selects."""

    select: Computation = attribute("select", COMPUTATION)
    combiner: Computation = attribute("scatter", COMPUTATION)
    window: Window = attribute("window", WINDOW, ())

    def infer(self, x: Shape, source: Shape, initial: Shape) -> Shape:
        pooled = _pooled_dims(self.window, x)
        require(source.dims == pooled, f"its source must have dimensions {list(pooled)}")
        require_scalar(initial, source, "the initial value")
        require_signature(self.select, [x.with_dims(())] * 2, Shape(PRED, ()))
        require_signature(self.combiner, [initial] * 2, initial)
        return source.with_dims(x.dims)

    def evaluate(self, x: Array, source: Array, initial: Array) -> Array:
        result, flat = np.full(x.size, initial), x.reshape(-1)
        chosen = np.full(source.shape, -1)
        for _, position in taps(np.arange(x.size).reshape(x.shape), self.window, np.array(-1)):
            (keep,) = interpreter.evaluate_each(self.select, flat[chosen], flat[position])
            chosen = np.where((position < 0) | (keep & (chosen >= 0)), chosen, position)
        combine_at(self.combiner, [result], chosen[chosen >= 0], [source[chosen >= 0]])
        return result.reshape(x.shape)


def turns(positions: Array) -> list[Array]:
    """Splits updates into batches that each touch a position once, keeping their order."""
    order = np.argsort(positions, kind="stable")
    turn = np.arange(order.size) - np.searchsorted(positions[order], positions[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def combine_at(
    combiner: Computation, targets: list[Array], positions: Array, updates: list[Array]
) -> None:
    """Combines updates into flat arrays."""
    for batch in turns(positions):
        at = positions[batch]
        arguments = [target[at] for target in targets] + [update[batch] for update in updates]
        for target, new in zip(
            targets, interpreter.evaluate_each(combiner, *arguments), strict=True
        ):
            target[at] = new
