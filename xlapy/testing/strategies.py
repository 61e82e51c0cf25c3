"""Hypothesis strategies for shapes, arrays, indexing maps and whole programs.

A strategy for programs gives a module and its arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from xlapy.hlo.element_type import ElementType
from xlapy.hlo.shape import Shape
from xlapy.indexing import Constraint, Expression, IndexingMap, Interval, Variable
from xlapy.indexing.expression import add_terms
from xlapy.testing.arithmetic import arithmetic_programs, awkward_values
from xlapy.testing.programs import FAMILIES, dims, element_types, focused_programs, programs

__all__ = [
    "FAMILIES",
    "arithmetic_programs",
    "awkward_arrays",
    "expressions",
    "focused_programs",
    "indexing_maps",
    "programs",
    "shapes",
]


def shapes(types: st.SearchStrategy[ElementType] = element_types) -> st.SearchStrategy[Shape]:
    """Up to three axes, which may be empty, ragged or whole vectors."""
    return st.builds(Shape, types, dims)


@st.composite
def awkward_arrays(draw: st.DrawFn, shape: Shape) -> Any:
    """Arrays of `awkward_values`, which are so few that there are ties too."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    return np.asarray(random.choice(awkward_values(shape.dtype), shape.dims))


intervals = st.builds(
    lambda lower, size: Interval(lower, lower + size), st.integers(-12, 12), st.integers(0, 24)
)
divisors = st.sampled_from([2, 3, 4, 6, 8, 12, 1, 48])


def expressions(variables: Sequence[Variable]) -> st.SearchStrategy[Expression]:
    """Index expressions, with many of the forms that the simplifier has rules for."""

    def compound(parts: st.SearchStrategy[Expression]) -> st.SearchStrategy[Expression]:
        term = st.tuples(parts, st.sampled_from([1, 1, 2, 3, 4, 8, 12, -1, -2, -4]))
        return st.one_of(
            st.builds(add_terms, st.lists(term, min_size=1, max_size=3), st.integers(-9, 9)),
            st.builds(lambda x, m: x // m, parts, divisors),
            st.builds(lambda x, m: x % m, parts, divisors),
            st.builds(
                lambda x, m, k: x // m * m * k + x % m, parts, divisors, st.sampled_from([1, 2])
            ),
            st.builds(lambda x, m, n: x // m % n * m + x % m, parts, divisors, divisors),
            st.builds(lambda x, m, y, n: (x // m + y) // n, parts, divisors, parts, divisors),
            st.builds(lambda x, m, n, y: (x % (m * n) + y) % m, parts, divisors, divisors, parts),
            st.builds(lambda x, m, n: x % (m * n) // m, parts, divisors, divisors),
            st.builds(lambda x, m: x - x // m * m, parts, divisors),
        )

    return st.recursive(st.sampled_from(variables), compound, max_leaves=5)


@st.composite
def indexing_maps(draw: st.DrawFn, dimensions: int = 2, results: int = 2) -> IndexingMap:
    ds = tuple(Variable(f"d{n}", draw(intervals)) for n in range(dimensions))
    ss = tuple(Variable(f"s{n}", draw(intervals)) for n in range(draw(st.integers(0, 1))))
    parts = expressions(ds + ss)
    stride = st.builds(
        lambda v, k, r: Constraint(v % k, Interval(r % k, r % k)),
        st.sampled_from(ds + ss),
        divisors,
        divisors,
    )
    constraints = draw(st.lists(st.builds(Constraint, parts, intervals) | stride, max_size=2))
    return IndexingMap(ds, tuple(draw(parts) for _ in range(results)), ss, (), tuple(constraints))
