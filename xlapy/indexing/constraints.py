"""Constraints say where a map holds: padding, strides and the ragged edge of a tile.

>>> from xlapy.indexing import variable
>>> thread, lane = variable("thread", 256), variable("lane", 4)
>>> simplify_constraint(within(thread * 4 + lane, 1000))
thread in [0, 249]

Dropping `lane` there is what lets a kernel guard a whole vector with one comparison.

XLA counterpart: the constraint rules of IndexingMap::Simplify.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from xlapy.indexing.expression import Expression, FloorDiv, Interval, Variable, add_terms
from xlapy.indexing.simplifier import simplify, split_multiples


class Constraint(NamedTuple):
    """`expression` lies in `bounds`."""

    expression: Expression
    bounds: Interval

    @property
    def always_holds(self) -> bool:
        return self.bounds.contains(self.expression.range)

    @property
    def never_holds(self) -> bool:
        return self.bounds.intersect(self.expression.range).size == 0

    def substitute(self, values: Mapping[Variable, Expression]) -> Constraint:
        return Constraint(self.expression.substitute(values), self.bounds)

    def __repr__(self) -> str:
        return f"{self.expression} in {self.bounds}"


def within(index: Expression, size: int) -> Constraint:
    """That `index` is a valid position in a dimension of `size` elements."""
    return Constraint(index, Interval(0, size - 1))


@lru_cache(maxsize=1 << 14)
def simplify_constraint(constraint: Constraint) -> Constraint:
    """A constraint that holds at the same points, with its arithmetic moved into its bounds."""
    x = simplify(constraint.expression)
    constraint = Constraint(x, constraint.bounds.intersect(x.range))
    if constraint.always_holds or constraint.never_holds:
        return constraint
    lower, upper = constraint.bounds
    factor = math.gcd(*(k for _, k in x.terms))
    if x.constant:
        x, lower, upper = x - x.constant, lower - x.constant, upper - x.constant
    elif x.terms[0][1] < 0:
        x, lower, upper = -x, -upper, -lower
    elif factor > 1:
        x = add_terms((atom, k // factor) for atom, k in x.terms)
        lower, upper = -(-lower // factor), upper // factor
    elif isinstance(x, FloorDiv) and x.divisor > 0:
        lower, upper, x = lower * x.divisor, (upper + 1) * x.divisor - 1, x.dividend
    elif (shorter := _drop_low_digit(constraint)) is not None:
        return simplify_constraint(shorter)
    else:
        return constraint
    return simplify_constraint(Constraint(x, Interval(lower, upper)))


def _drop_low_digit(constraint: Constraint) -> Constraint | None:
    """In `a * g + b`, drops a `b` that is too small to change the verdict."""
    x, (lower, upper) = constraint
    for g in dict.fromkeys(itertools.accumulate((k for _, k in x.terms), math.gcd)):
        a, b = split_multiples(x, g)
        # Where the constraint holds for some b, and where it holds for every b.
        some = Interval(-((b.range.upper - lower) // g), (upper - b.range.lower) // g)
        every = Interval(-((b.range.lower - lower) // g), (upper - b.range.upper) // g)
        if b.terms and some.intersect(a.range) == every.intersect(a.range):
            return Constraint(a, every)
    return None
