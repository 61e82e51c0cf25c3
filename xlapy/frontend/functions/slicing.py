"""Basic indexing: what integers, slices and `None` pick, and how to read and write it.

    x[2, ::-2]    ->    reshape(reverse(slice(x)))
    x[i:i + 3]    ->    dynamic-slice(x, i), where `i` is traced

A slice may have traced bounds if they are a fixed distance apart, which is found by writing each as
a sum of terms.
"""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xlapy.frontend import tracing
from xlapy.frontend.dispatch import data_dependent
from xlapy.frontend.functions.base import Value, check, holds_tracer, lift
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import make
from xlapy.hlo.element_type import PRED, S32, S64
from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Dims

UNCHECKED = "With jit(check_indices=False) such a read is clamped instead."


class Span(NamedTuple):
    """The positions taken along one axis, in rising order."""

    start: int | Instruction
    length: int
    step: int = 1
    is_reversed: bool = False

    @property
    def extent(self) -> int:
        return max(0, (self.length - 1) * self.step + 1)


def position(index: Value, size: int) -> Any:
    """Traced or constant positions along an axis, checked and counted from its start."""
    if not holds_tracer(index):
        np.broadcast_to(0, size)[index]  # NumPy checks the bounds.
        return np.mod(np.asarray(index, np.int64), max(size, 1))
    if index.dtype.kind not in "iu":
        raise IndexError(f"an index must hold integers or booleans, not {index.dtype}")
    if index.size and not size:
        raise IndexError("cannot index an axis of size 0")
    problem = f"an index is out of bounds for an axis of size {size}."
    if np.iinfo(index.dtype).max >= size:  # A byte is always within a table of 256.
        check((index >= -size) & (index < size), problem, UNCHECKED)
    narrow = lift(Tracer(index.instruction), index_type(size))
    return np.where(narrow < 0, narrow + size, narrow) if index.dtype.kind == "i" else narrow


def index_type(size: int) -> Any:
    return (S32 if size < 2**31 else S64).numpy


def span_of(item: Any, size: int) -> Span:
    if not isinstance(item, slice):
        at = position(item, size)
        return Span(at.instruction if isinstance(at, Tracer) else int(at), 1)
    if isinstance(item.start, Tracer) or isinstance(item.stop, Tracer):
        return _moving_span(item, size)
    taken = range(size)[item]
    first = min(taken[0], taken[-1]) if taken else 0
    return Span(first, len(taken), abs(taken.step) if len(taken) > 1 else 1, taken.step < 0)


def _moving_span(item: slice, size: int) -> Span:
    step = 1 if item.step is None else operator.index(item.step)
    if item.start is None or item.stop is None or step < 1:
        raise data_dependent("a slice with a traced bound")
    start, stop = lift(item.start), lift(item.stop)
    distance = _terms(stop.instruction)
    distance.subtract(_terms(start.instruction))
    if any(factor for term, factor in distance.items() if term is not None):
        raise data_dependent("a slice whose traced bounds are not a fixed distance apart")
    span = Span(0, len(range(0, distance[None], step)), step)
    if span.extent > size:
        raise IndexError(f"a slice of {span.extent} does not fit in an axis of size {size}")
    fits = np.where(start < 0, (start >= -size) & (stop < 0), start <= size - span.extent)
    check(fits, f"a slice with traced bounds runs past an axis of size {size}.", UNCHECKED)
    first = lift(Tracer(start.instruction), index_type(size))
    return span._replace(start=np.where(first < 0, first + size, first).instruction)


def _terms(x: Instruction) -> Counter[Any]:
    """An integer as a sum: the factor of each unknown, and under `None` the constant."""
    if not x.array.dtype.is_integer:
        raise TypeError("the bounds of a slice must be integers")
    if (value := builder.constant_value(x)) is not None:
        return Counter({None: int(value)})
    if x.op.opcode not in ("add", "subtract", "multiply"):
        return Counter({x: 1})
    left, right = map(_terms, x.operands)
    if x.op.opcode != "multiply":
        (left.update if x.op.opcode == "add" else left.subtract)(right)
        return left
    product = Counter[Any]()
    for a in left:
        for b in right:
            term = a if b is None else b if a is None else (*sorted((a, b), key=hash),)
            product[term] += left[a] * right[b]
    return product


@dataclass(frozen=True)
class Window:
    """A span for each axis of an array, and the shape that the index gives to those elements."""

    spans: tuple[Span, ...]
    dims: Dims

    def read(self, x: Instruction) -> Instruction:
        return builder.reshape(self._turned(self._cut(x, strided=True)), self.dims)

    def write(self, x: Instruction, new: Instruction) -> Instruction:
        if not new.array.size:
            return x
        new = self._turned(builder.reshape(new, (span.length for span in self.spans)))
        if any(span.step > 1 for span in self.spans):
            spread = ops.Pad(tuple((0, 0, span.step - 1) for span in self.spans))
            everywhere = builder.full(x, new.array.with_dtype(PRED), True)
            is_new = make(spread, everywhere, builder.constant(everywhere, False))
            padded = make(spread, new, builder.constant(new, 0))
            new = builder.select(is_new, padded, self._cut(x, strided=False))
        if new.shape == x.shape:
            return new
        return make(ops.DynamicUpdateSlice(), x, new, *self._starts(x))

    def _starts(self, x: Instruction) -> list[Instruction]:
        """XLA wants one type for all."""
        dtype = S32 if max(x.array.dims) < 2**31 else S64
        return [
            builder.constant(x, span.start, dtype)
            if isinstance(span.start, int)
            else builder.convert(tracing.adopt(span.start), dtype)
            for span in self.spans
        ]

    def _cut(self, x: Instruction, *, strided: bool) -> Instruction:
        starts = [span.start for span in self.spans if isinstance(span.start, int)]
        if len(starts) < len(self.spans):
            extents = tuple(span.extent for span in self.spans)
            x, starts = make(ops.DynamicSlice(extents), x, *self._starts(x)), [0] * len(extents)
        op = ops.Slice(
            tuple(
                (start, start + span.extent, span.step if strided else 1)
                for start, span in zip(starts, self.spans, strict=True)
            )
        )
        return x if op.infer(x.array) == x.shape else make(op, x)

    def _turned(self, x: Instruction) -> Instruction:
        axes = tuple(axis for axis, span in enumerate(self.spans) if span.is_reversed)
        return make(ops.Reverse(axes), x) if axes else x


def window_of(items: list[Any], dims: Dims) -> Window:
    """`items` has an integer or a slice for each axis, and any number of `None`."""
    sizes, spans, result = iter(dims), [], []
    for item in items:
        if item is not None:
            spans.append(span_of(item, next(sizes)))
        if item is None or isinstance(item, slice):
            result.append(1 if item is None else spans[-1].length)
    return Window(tuple(spans), tuple(result))
