"""Ops that put elements in order. Both are stable, whether or not the program asks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from xlapy.hlo import interpreter
from xlapy.hlo.attributes import AXIS, BOOLEAN, COMPUTATION, INTEGER
from xlapy.hlo.element_type import PRED, S32
from xlapy.hlo.ops.base import Array, Op, attribute, require, require_axes, require_signature
from xlapy.hlo.ops.elementwise import total_order_key
from xlapy.hlo.shape import AnyShape, Shape, TupleShape, one_or_tuple

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation


@dataclass(frozen=True)
class Sort(Op, opcode="sort"):
    """Sorts its operands together. The comparator takes a left and a right element of each."""

    axis: int = attribute("dimensions", AXIS)
    comparator: Computation = attribute("to_apply", COMPUTATION)
    is_stable: bool = attribute("is_stable", BOOLEAN, False)

    def infer(self, x: Shape, *rest: Shape) -> AnyShape:
        require_axes([self.axis], x.rank)
        require(all(y.dims == x.dims for y in rest), "its operands differ in size")
        scalars = [y.with_dims(()) for y in (x, *rest) for _ in range(2)]
        require_signature(self.comparator, scalars, Shape(PRED, ()))
        return one_or_tuple(y.with_dims(y.dims) for y in (x, *rest))

    def evaluate(self, *operands: Array) -> Any:
        rows = [np.moveaxis(x, self.axis, -1) for x in operands]
        length = rows[0].shape[-1]
        order, position = np.broadcast_to(np.arange(length), rows[0].shape), np.arange(length)

        def precedes(left: Array, right: Array) -> Array:
            at = [np.take_along_axis(order, side.clip(0, length - 1), -1) for side in (left, right)]
            pairs = (np.take_along_axis(row, side, -1) for row in rows for side in at)
            return interpreter.evaluate_each(self.comparator, *pairs)[0]

        # A merge sort, all merges at once: each output searches for how many left items precede it.
        for run in (2**level for level in range(max(length - 1, 0).bit_length())):
            start = position // (2 * run) * (2 * run)
            middle, end = np.minimum(start + run, length), np.minimum(start + 2 * run, length)
            low = np.broadcast_to(np.maximum(start, position - (end - middle)), order.shape)
            high = np.broadcast_to(np.minimum(position, middle), order.shape)
            while (searching := low < high).any():
                left = (low + high) // 2
                right_first = precedes(middle + position - 1 - left, left)
                low = np.where(searching & ~right_first, left + 1, low)
                high = np.where(searching & right_first, left, high)
            right = middle + position - low
            take_right = (low == middle) | ((right < end) & precedes(right, low))
            order = np.take_along_axis(order, np.where(take_right, right, low), -1)
        results = [np.moveaxis(np.take_along_axis(row, order, -1), -1, self.axis) for row in rows]
        return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class TopK(Op, opcode="topk"):
    """The first `k` values along the last axis in total order, and their positions."""

    k: int = attribute("k", INTEGER)
    largest: bool = attribute("largest", BOOLEAN, True)

    hints = ("is_stable",)

    def infer(self, x: Shape) -> TupleShape:
        require(x.rank and 0 <= self.k <= x.dims[-1], f"{x} has no {self.k} elements in a row")
        require(x.dtype.kind != "complex", "complex numbers have no order")
        values = x.with_dims((*x.dims[:-1], self.k))
        return TupleShape((values, values.with_dtype(S32)))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        key = total_order_key(x)
        order = np.argsort(~key if self.largest else key, kind="stable")[..., : self.k]
        return np.take_along_axis(x, order, -1), order.astype(np.int32)
