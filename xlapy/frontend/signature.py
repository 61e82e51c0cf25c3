"""What `jit` must know of its arguments to choose an executable.

A leaf of the arguments is either `Static`, and counts by its value, or an array, and counts by its
`Abstract` type. `quick_key` is a finer key that takes less time to make: equal quick keys imply
equal signatures.

JAX counterpart: ShapedArray, and the cache key of PjitFunction.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.frontend import trees
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import Shape
from xlapy.runtime.array import Array
from xlapy.runtime.foreign import borrow

NUMBERS = bool, int, float, complex
MANY_LEAVES = 32
_CONTAINERS, _INEXACT = (tuple, list, dict), (float, complex, np.inexact, slice)


class Abstract(NamedTuple):
    shape: Shape
    is_weak: bool = False  # A Python number.
    is_scalar: bool = False  # One that `+=` replaces, and does not change.


class Static:
    """A value that the traced function sees as it is."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.key = value, _exactly(value)

    def __hash__(self) -> int:
        try:
            return hash(self.key)
        except TypeError as error:
            raise ArgumentError(f"a static argument must be hashable, but: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


def _exactly(value: Any) -> Any:
    """To Python 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they trace differently."""
    if isinstance(value, _CONTAINERS):
        leaves, tree = trees.flatten(value)
        return (tree, *map(_exactly, leaves)) if not tree.is_leaf() else (type(value), value)
    return type(value), repr(value) if isinstance(value, _INEXACT) else value


def is_always_static(x: Any) -> bool:
    """Whether a leaf can only be meant as a setting."""
    return isinstance(x, str | bytes | enum.Enum | np.dtype | slice | range) or callable(x)


def prepared(x: Any) -> Any:
    """A leaf as a `Static`, a number, a NumPy array or an `Array`, sharing its memory."""
    if type(x) in (Static, *NUMBERS) or (isinstance(x, np.generic) and x.dtype in BY_NUMPY):
        return x
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise ArgumentError(f"it is a {type(x).__name__}, whose arithmetic is not that of an array")
    return Static(x) if is_always_static(x) else borrow(x)


def abstract(x: Any) -> Abstract:
    """Of a prepared leaf that is not static."""
    if type(x) in NUMBERS:
        return Abstract(Shape(BY_NUMPY[np.dtype(type(x))], ()), is_weak=True, is_scalar=True)
    is_scalar = not x.shape and not isinstance(x, np.ndarray)
    return Abstract(Shape(BY_NUMPY[x.dtype], x.shape), is_scalar=is_scalar)


def quick_key(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """It identifies only prepared leaves, so no other's may be stored."""
    if len(leaves) > MANY_LEAVES:
        with suppress(AttributeError):  # Mostly they are all `Array`s.
            return tuple([x._live for x in leaves])
    key: list[Any] = []
    for x in leaves:
        if (kind := type(x)) is Array:
            key.append(x._live)
        elif kind is np.ndarray:
            key.append((x.shape, x.dtype))
        else:
            key.append(x if kind is Static else kind)
    return tuple(key)
