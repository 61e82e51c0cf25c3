"""What every op provides: a shape rule, a meaning in NumPy, indexing maps and a spelling.

An op is a frozen value that holds its attributes but not its operands, so two instructions
compute the same thing if their ops and operands are equal. Each field says how it is written in
HLO text, and the parser and the printer need nothing else:

    permutation: Dims = attribute("dimensions", INTEGERS)

XLA counterpart: HloOpcode, the subclasses of HloInstruction, ShapeInference and HloEvaluator.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy.typing as npt

from xlapy.errors import ShapeError
from xlapy.hlo.attributes import COMPUTATION, COMPUTATIONS, Codec
from xlapy.hlo.shape import AnyShape, Shape
from xlapy.indexing import IndexingMap

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation

Array = npt.NDArray[Any]
Maps = tuple[IndexingMap, ...]

OPS: dict[str, type[Op]] = {}


@dataclass(frozen=True)
class Op:
    takes_tuples: ClassVar[bool] = False
    hints: ClassVar[tuple[str, ...]] = ()  # Attributes that cannot change the result.

    def __init_subclass__(cls, opcode: str | None = None) -> None:
        if opcode is not None:
            OPS[opcode] = cls
            cls._opcode = opcode

    _opcode: ClassVar[str]

    @property
    def opcode(self) -> str:
        return self._opcode

    @property
    def has_effect(self) -> bool:
        """Whether it must run, once and in its turn, even if nothing reads its result."""
        return False

    def infer(self, *operands: Any, **_: Any) -> AnyShape:
        """The result's shape, from one shape an operand. Raises `ShapeError` if they do not fit."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **_: Any) -> Any:
        """The result, from one array or tuple an operand."""
        raise NotImplementedError

    def operand_maps(self, *shapes: Any, **_: Any) -> Maps:
        """For each operand, the elements that one result element reads.

        Takes the shape of the result (the first, of several), then those of the operands. An op
        that a kernel can compute at any index has these maps; any other must be expanded.
        """
        raise NotImplementedError

    def runtime_sources(self, *shapes: Any, **_: Any) -> tuple[tuple[int, IndexingMap], ...]:
        """For each runtime variable of the maps, the operand element that is clamped to give it."""
        return ()

    @property
    def computations(self) -> list[Computation]:
        called: list[Computation] = []
        for name, codec in _calling_fields(cast(type, type(self))):
            called += [getattr(self, name)] if codec is COMPUTATION else getattr(self, name)
        return called

    def map_computations(self, function: Callable[[Computation], Computation]) -> Self:
        """This op, calling `function(c)` in place of each computation `c`."""
        changes: dict[str, Any] = {}
        for name, codec in _calling_fields(cast(type, type(self))):
            old = getattr(self, name)
            changes[name] = function(old) if codec is COMPUTATION else tuple(map(function, old))
        return dataclasses.replace(self, **changes) if changes else self


@cache
def _calling_fields(kind: Any) -> list[tuple[str, Codec]]:
    codecs = ((field.name, field.metadata.get("codec")) for field in dataclasses.fields(kind))
    return [(name, codec) for name, codec in codecs if codec in (COMPUTATION, COMPUTATIONS)]


def attribute(key: str, codec: Codec, default: Any = MISSING) -> Any:
    """A field that is written `key=value`, and left out when it has its default."""
    return dataclasses.field(default=default, metadata={"key": key, "codec": codec})


def declared(part: str | None = None, *, of_operand: bool = False) -> Any:
    """A field that the text gives only as the result's shape, or a part such as `dims`."""
    return dataclasses.field(metadata={"declared": part, "of_operand": of_operand})


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def require_axes(axes: Sequence[int], rank: int, what: str = "dimensions") -> None:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
    require(valid, f"{what} {list(axes)} must be distinct and below the rank, {rank}")


def require_scalar(x: Shape, like: Shape, what: str) -> None:
    require(x == like.with_dims(()), f"{what} must be {like.dtype}[], not {x}")


def require_signature(
    computation: Computation, parameters: Iterable[AnyShape], result: AnyShape | None = None
) -> None:
    taken, given = [p.shape for p in computation.parameters], list(parameters)
    if taken != given:  # Not `require`, since printing a large tuple takes long.
        raise ShapeError(f"{computation.name} takes {taken} but is given {given}")
    if result not in (None, returned := computation.root.shape):
        raise ShapeError(f"{computation.name} must return {result}, not {returned}")


def others(axes: Iterable[int], rank: int) -> list[int]:
    """The axes that are not among `axes`, in order."""
    return sorted(set(range(rank)) - set(axes))


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def identity_map(result: Shape) -> IndexingMap:
    return IndexingMap.from_function(result.dims, lambda *index: index)


def scalar_map(result: Shape) -> IndexingMap:
    return IndexingMap.from_function(result.dims, lambda *index: ())
