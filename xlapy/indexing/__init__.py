"""Indexing maps: which elements of an operand an element of a result reads.

>>> text = "(d0, d1) -> ((d0 * 8 + d1) floordiv 8), domain: d0 in [0, 3], d1 in [0, 7]"
>>> print(IndexingMap.parse(text).simplify())
(d0, d1) -> (d0), domain: d0 in [0, 3], d1 in [0, 7]

XLA counterpart: xla/hlo/analysis/indexing_map.h.
"""

from xlapy.indexing.constraints import Constraint, simplify_constraint, within
from xlapy.indexing.expression import (
    Expression,
    Index,
    Interval,
    Variable,
    constant,
    delinearize,
    linearize,
    variable,
)
from xlapy.indexing.indexing_map import IndexingMap
from xlapy.indexing.simplifier import simplify

__all__ = [
    "Constraint",
    "Expression",
    "Index",
    "IndexingMap",
    "Interval",
    "Variable",
    "constant",
    "delinearize",
    "linearize",
    "simplify",
    "simplify_constraint",
    "variable",
    "within",
]
