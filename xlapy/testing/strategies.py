"""Hypothesis strategies for shapes, arrays, indexing maps and whole programs.

A strategy for programs gives a module and its arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import BF16, F16, F32, F64, PRED, S8, S32, U8, U32, ElementType
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.elementwise import FUNCTIONS
from xlapy.hlo.shape import Shape
from xlapy.indexing import Constraint, Expression, IndexingMap, Interval, Variable
from xlapy.indexing.expression import add_terms
from xlapy.testing.programs import FAMILIES, TYPES, dims, programs

__all__ = [
    "FAMILIES",
    "arithmetic_programs",
    "awkward_arrays",
    "expressions",
    "indexing_maps",
    "programs",
    "shapes",
]

COMMON = "add", "subtract", "multiply", "divide", "negate", "maximum", "minimum"
ARITHMETIC_TYPES = F32, F32, F32, F32, S32, S32, BF16, F16, F64, S8, U8, U32, PRED


def shapes(types: st.SearchStrategy[ElementType] = TYPES) -> st.SearchStrategy[Shape]:
    """Up to three axes, which may be empty, ragged or whole vectors."""
    return st.builds(Shape, types, dims)


def awkward_values(dtype: ElementType) -> Any:
    """Where arithmetic goes wrong: both zeros, NaN, infinities, and the ends of the range."""
    if not dtype.is_float:
        least, most = (0, 1) if dtype is PRED else dtype.limits
        usual = (n for n in (0, 1, 2, 3, 7, 31, 32, 100, -1, -2, -7) if least <= n <= most)
        return np.array([*usual, least, most], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = np.array(
        [0, 1, 2, 0.5, 0.1, 2.5, 3, 1000, info.smallest_normal, info.max, np.inf], float
    )
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype.numpy)


@st.composite
def awkward_arrays(draw: st.DrawFn, shape: Shape) -> Any:
    """Arrays of `awkward_values`, which are so few that there are ties too."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    return np.asarray(random.choice(awkward_values(shape.dtype), shape.dims))


@st.composite
def arithmetic_programs(draw: st.DrawFn, steps: int = 6) -> tuple[Module, list[Any]]:
    """Elementwise ops of every kind on awkward values. Each instruction is a result."""
    # One seed, and not a draw a choice, since Hypothesis would favour the first ops of each list.
    random = np.random.default_rng(draw(st.integers(0, 2**32)))

    def pick(items: Sequence[Any]) -> Any:
        return items[random.integers(len(items))]

    entry, shape = Computation("main"), Shape(pick(ARITHMETIC_TYPES), (8, 16))
    values = [entry.parameter(shape) for _ in range(2)]

    def operand() -> Instruction:
        if random.random() < 0.25:
            return builder.full(
                values[0], shape, pick(awkward_values(shape.dtype)[: pick([2, 2, 3, 99])])
            )
        return values[-1] if random.random() < 0.4 else pick(values)  # type: ignore[no-any-return]

    fitting = [name for name, function in FUNCTIONS.items() if shape.dtype.kind in function.kinds]
    names = [name for name in fitting if name != "complex"]
    favourites = [
        pick(names),
        pick(names),
        *(name for name in COMMON if name in names),
        *["other"] * 2,
    ]
    for _ in range(steps):
        name, x = (
            pick(favourites[: pick([2, 99])]),
            values[-1] if random.random() < 0.5 else pick(values),
        )
        if name != "other":
            operands = [x, operand()][: FUNCTIONS[name].arity][:: pick([1, 1, -1])]
            y = builder.apply(name, *operands)
        else:
            test = builder.compare(pick(["LT", "LE", "GT", "GE", "EQ", "NE"]), x, operand())
            clamped = builder.make(ops.Clamp(), operand(), x, operand())
            y = pick(
                [
                    builder.select(test, operand(), operand()),
                    test,
                    clamped,
                    builder.convert(x, pick(ARITHMETIC_TYPES)),
                ]
            )
        values.append(builder.convert(y, shape.dtype))
    entry.root = entry.add(ops.Tuple(), *values[2:])
    for x in list(entry.graph):
        entry.remove_if_unused(x)
    return Module("arithmetic", entry), [
        random.choice(awkward_values(shape.dtype), shape.dims) for _ in range(2)
    ]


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
