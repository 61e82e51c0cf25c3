"""The shape of a value: an element type with dimensions, or a tuple of shapes.

>>> from xlapy.hlo.element_type import F32, S32
>>> TupleShape((Shape(F32, (2, 3)), Shape(S32, ())))
(f32[2,3], s32[])

A layout lists dimensions from minor to major, so `{1,0}` is row-major. It says how an array is
stored, not what it holds, and takes no part in equality.

XLA counterpart: Shape and ShapeUtil.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

from xlapy.hlo.element_type import ElementType

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    dtype: ElementType
    dims: Dims
    layout: Dims | None = field(default=None, compare=False)
    dynamic: Dims = field(default=(), compare=False)  # The axes whose size is only a bound.

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.dtype.bits // 8)

    @property
    def major_to_minor(self) -> Dims:
        return tuple(range(self.rank)) if self.layout is None else self.layout[::-1]

    def with_dims(self, dims: Iterable[int]) -> Shape:
        return Shape(self.dtype, tuple(dims))

    def with_dtype(self, dtype: ElementType) -> Shape:
        return Shape(dtype, self.dims)

    def __repr__(self) -> str:
        dims = ("<=" * (axis in self.dynamic) + str(size) for axis, size in enumerate(self.dims))
        layout = "{" + ",".join(map(str, self.layout)) + "}" if self.layout else ""
        return f"{self.dtype}[{','.join(dims)}]{layout}"


@dataclass(frozen=True)
class TupleShape:
    elements: tuple[AnyShape, ...]

    @cached_property
    def starts(self) -> list[int]:
        """How many leaves come before each element."""
        return list(accumulate((len(leaves(element)) for element in self.elements), initial=0))

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.elements))})"


AnyShape = Shape | TupleShape


def leaves(shape: AnyShape) -> list[Shape]:
    """The array shapes in a shape, depth first."""
    if isinstance(shape, Shape):
        return [shape]
    return [leaf for element in shape.elements for leaf in leaves(element)]


def flatten(value: Any) -> list[Any]:
    """The arrays in nested tuples, depth first."""
    return [x for item in value for x in flatten(item)] if isinstance(value, tuple) else [value]


def unflatten(shape: AnyShape, values: Iterator[Any]) -> Any:
    """Nests `values` in tuples, as `shape` nests its leaves."""
    if isinstance(shape, Shape):
        return next(values)
    return tuple([unflatten(element, values) for element in shape.elements])


def with_leaves(shape: AnyShape, new: Iterator[AnyShape]) -> AnyShape:
    if isinstance(shape, Shape):
        return next(new)
    return TupleShape(tuple([with_leaves(element, new) for element in shape.elements]))


def leaf_range(shape: AnyShape, path: Dims) -> range:
    """Where the part of a tuple at `path` lies among its leaves."""
    start = 0
    for index in path:
        assert isinstance(shape, TupleShape)
        start += shape.starts[index]
        shape = shape.elements[index]
    return range(start, start + len(leaves(shape)))


def one_or_tuple(shapes: Iterable[AnyShape]) -> AnyShape:
    """What a variadic op returns: a tuple only if it has several results."""
    elements = tuple(shapes)
    return elements[0] if len(elements) == 1 else TupleShape(elements)
