"""Index expressions: sums of variables, quotients and remainders, each with a known range.

>>> row, column = variable("row", 4), variable("column", 8)
>>> offset = column + (row + row) * 4
>>> print(offset, "in", offset.range)
row * 8 + column in [0, 31]

A sum is always flat, with like terms merged and sorted, and equal expressions are one object.
So comparing or hashing an index costs the same however deep it is. A variable carries its own
bounds, which makes a range a property of the expression alone.

XLA counterpart: SymbolicExpr, Interval and RangeEvaluator.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary


class Interval(NamedTuple):
    """The integers from `lower` to `upper`, both included."""

    lower: int
    upper: int

    @property
    def size(self) -> int:
        return max(0, self.upper - self.lower + 1)

    def contains(self, other: Interval) -> bool:
        return self.lower <= other.lower and other.upper <= self.upper

    def intersect(self, other: Interval) -> Interval:
        return Interval(max(self.lower, other.lower), min(self.upper, other.upper))

    def __str__(self) -> str:
        return f"[{self.lower}, {self.upper}]"


class _Interned(type):
    """Makes a class return its one instance for given arguments."""

    instances: ClassVar[WeakValueDictionary[Hashable, Any]] = WeakValueDictionary()

    def __call__(cls, *arguments: Hashable) -> Any:
        key = (cls, *arguments)
        instance = cls.instances.get(key)
        if instance is None:
            instance = cls.instances.setdefault(key, super().__call__(*arguments))
        return instance


class Expression(metaclass=_Interned):
    """`constant` plus the sum of `atom * coefficient` over `terms`. An atom is not a `Sum`."""

    range: Interval
    variables: frozenset[Variable]
    divisions: int  # How many floordiv and mod operations the printed form has.
    constant: int = 0

    @property
    def terms(self) -> tuple[Term, ...]:
        return ((self, 1),)

    def substitute(self, values: Mapping[Variable, Expression]) -> Expression:
        raise NotImplementedError

    def evaluate(self, point: Mapping[Variable, Any]) -> Any:
        """The value at a point, whose coordinates are integers or NumPy arrays."""
        raise NotImplementedError

    @cached_property
    def sort_key(self) -> tuple[int, str, Interval]:
        return self.divisions, str(self), self.range

    def __add__(self, other: Expression | int) -> Expression:
        if isinstance(other, int):
            return _add_terms(((self, 1),), other)
        return _add_terms(((self, 1), (other, 1)), 0)

    def __mul__(self, factor: int) -> Expression:
        return _add_terms(((self, factor),), 0)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Expression | int) -> Expression:
        return self + -other if isinstance(other, int) else _add_terms(((self, 1), (other, -1)), 0)

    def __rsub__(self, other: int) -> Expression:
        return -self + other

    def __floordiv__(self, divisor: int) -> Expression:
        return FloorDiv(self, divisor)

    def __mod__(self, divisor: int) -> Expression:
        return Mod(self, divisor)

    def __repr__(self) -> str:
        return str(self)


Term = tuple[Expression, int]
Index = tuple[Expression, ...]


class Variable(Expression):
    """An integer that is known only by its bounds."""

    def __init__(self, name: str, bounds: Interval) -> None:
        self.name, self.range = name, bounds
        self.variables, self.divisions = frozenset([self]), 0

    def substitute(self, values: Mapping[Variable, Expression]) -> Expression:
        return values.get(self, self)

    def evaluate(self, point: Mapping[Variable, Any]) -> Any:
        return point[self]

    def __str__(self) -> str:
        return self.name


class Division(Expression):
    """A quotient or a remainder. Both round down, like Python's `//` and `%`."""

    __match_args__ = ("dividend", "divisor")
    keyword: str

    def __init__(self, dividend: Expression, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        self.variables, self.divisions = dividend.variables, dividend.divisions + 1
        self.range = self._range()

    def _range(self) -> Interval:
        raise NotImplementedError

    def substitute(self, values: Mapping[Variable, Expression]) -> Expression:
        return type(self)(self.dividend.substitute(values), self.divisor)

    def __str__(self) -> str:
        dividend = self.dividend if isinstance(self.dividend, Variable) else f"({self.dividend})"
        return f"{dividend} {self.keyword} {self.divisor}"


class FloorDiv(Division):
    keyword = "floordiv"

    def _range(self) -> Interval:
        return Interval(*sorted(end // self.divisor for end in self.dividend.range))

    def evaluate(self, point: Mapping[Variable, Any]) -> Any:
        return self.dividend.evaluate(point) // self.divisor


class Mod(Division):
    keyword = "mod"

    def _range(self) -> Interval:
        (lower, upper), divisor = self.dividend.range, self.divisor
        if lower // divisor == upper // divisor:
            return Interval(lower % divisor, upper % divisor)
        return Interval(0, divisor - 1) if divisor > 0 else Interval(divisor + 1, 0)

    def evaluate(self, point: Mapping[Variable, Any]) -> Any:
        return self.dividend.evaluate(point) % self.divisor


class Sum(Expression):
    """Made only by `add_terms`. With no terms it is a constant."""

    def __init__(self, terms: tuple[Term, ...], constant: int) -> None:
        self._terms, self.constant = terms, constant
        self.variables = variables_of(atom for atom, _ in terms)
        self.divisions, lower, upper = 0, constant, constant
        for atom, factor in terms:
            ends = atom.range.lower * factor, atom.range.upper * factor
            lower, upper = lower + min(ends), upper + max(ends)
            self.divisions += atom.divisions
        self.range = Interval(lower, upper)

    @property
    def terms(self) -> tuple[Term, ...]:
        return self._terms

    def substitute(self, values: Mapping[Variable, Expression]) -> Expression:
        terms = ((atom.substitute(values), factor) for atom, factor in self.terms)
        return add_terms(terms, self.constant)

    def evaluate(self, point: Mapping[Variable, Any]) -> Any:
        return sum((atom.evaluate(point) * factor for atom, factor in self.terms), self.constant)

    def __str__(self) -> str:
        terms = [(str(atom), isinstance(atom, Variable), factor) for atom, factor in self.terms]
        return format_sum(terms, self.constant)


def format_sum(terms: Iterable[tuple[str, bool, int]], constant: int) -> str:
    """Joins terms given as (text, whether it needs no brackets, coefficient)."""
    parts = []
    for text, is_simple, factor in terms:
        atom = text if is_simple or factor == 1 else f"({text})"
        parts.append((factor < 0, atom if abs(factor) == 1 else f"{atom} * {abs(factor)}"))
    if constant or not parts:
        parts.append((constant < 0, str(abs(constant))))
    (negative, first), *rest = parts
    return "-" * negative + first + "".join(f" {'+-'[minus]} {text}" for minus, text in rest)


def add_terms(terms: Iterable[Term], constant: int = 0) -> Expression:
    """The canonical sum of any expressions with coefficients."""
    return _add_terms(tuple(terms), constant)


@lru_cache(maxsize=1 << 15)
def _add_terms(terms: tuple[Term, ...], constant: int) -> Expression:
    merged: dict[Expression, int] = {}
    for expression, factor in terms:
        constant += expression.constant * factor
        for atom, inner in expression.terms:
            merged[atom] = merged.get(atom, 0) + inner * factor
    kept = [term for term in merged.items() if term[1]]
    if len(kept) == 1 and kept[0][1] == 1 and constant == 0:
        return kept[0][0]
    kept.sort(key=lambda term: (-abs(term[1]), term[0].sort_key))
    return Sum(tuple(kept), constant)


def constant(value: int) -> Expression:
    return Sum((), value)


def variable(name: str, size: int) -> Variable:
    """A variable that counts from 0 to `size - 1`."""
    return Variable(name, Interval(0, size - 1))


def variables_of(expressions: Iterable[Expression]) -> frozenset[Variable]:
    return frozenset().union(*[expression.variables for expression in expressions])


def strides(dims: Sequence[int]) -> list[int]:
    return [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]


def linearize(index: Sequence[Expression], dims: Sequence[int]) -> Expression:
    """The position of an element in a row-major array."""
    return add_terms(zip(index, strides(dims), strict=True))


def delinearize(offset: Expression, dims: Sequence[int]) -> Index:
    """The inverse of `linearize`. An offset past the end gives an index past the end."""
    first = next((axis for axis, size in enumerate(dims) if size > 1), 0)
    return tuple(
        offset // stride if axis == first else offset // stride % size
        for axis, (size, stride) in enumerate(zip(dims, strides(dims), strict=True))
    )
