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
from xlapy.indexing import Expression, IndexingMap, Variable
from xlapy.testing.arithmetic import arithmetic_programs, awkward_values
from xlapy.testing.maps import random_expression, random_interval, random_map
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


_choices = st.randoms(use_true_random=False)  # Hypothesis makes each, and so can shrink them.
intervals = _choices.map(random_interval)


def expressions(variables: Sequence[Variable]) -> st.SearchStrategy[Expression]:
    """Index expressions, with many of the forms that the simplifier has rules for."""
    return _choices.map(lambda random: random_expression(random, variables))


def indexing_maps(dimensions: int = 2, results: int = 2) -> st.SearchStrategy[IndexingMap]:
    """Maps that may have a symbol and constraints, with few enough points to try them all."""
    return _choices.map(lambda random: random_map(random, dimensions, results))
