"""Random indexing maps, and their meaning by enumeration.

The ranges are small, so that every point can be tried, and expressions take the forms that the
simplifier has rules for, as well as forms that just miss them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random

import numpy as np

from xlapy.indexing import Constraint, Expression, IndexingMap, Interval, Variable
from xlapy.indexing.expression import Division, add_terms

DIVISORS = 2, 3, 4, 6, 8, 12, 1, 48
FACTORS = 1, 1, 2, 3, 4, 8, 12, -1, -2, -4
FORMS: Sequence[Callable[[Expression, Expression, int, int], Expression]] = (
    lambda x, y, m, n: x // m,
    lambda x, y, m, n: x % m,
    lambda x, y, m, n: x // m * m + x % m,
    lambda x, y, m, n: x // m * n + x % m,
    lambda x, y, m, n: x // m % n * m + x % m,
    lambda x, y, m, n: (x // m + y) // n,
    lambda x, y, m, n: (x % (m * n) + y) % m,
    lambda x, y, m, n: x % (m * n) // m,
    lambda x, y, m, n: x - x // m * m,
)


def random_interval(random: Random) -> Interval:
    lower = random.randint(-12, 12)
    return Interval(lower, lower + random.randint(0, 24))


def random_expression(random: Random, variables: Sequence[Variable], depth: int = 3) -> Expression:
    if not depth:
        return random.choice(variables)

    def part() -> Expression:
        return random_expression(random, variables, random.randrange(depth))

    if random.randint(0, 2) == 2:
        terms = [(part(), random.choice(FACTORS)) for _ in range(random.randint(1, 3))]
        return add_terms(terms, random.randint(-9, 9))
    return random.choice(FORMS)(part(), part(), random.choice(DIVISORS), random.choice(DIVISORS))


def _constraint(random: Random, variables: Sequence[Variable]) -> Constraint:
    if random.randint(0, 3) == 3:
        stride = random.choice(DIVISORS)
        residue = random.randrange(stride)
        return Constraint(random.choice(variables) % stride, Interval(residue, residue))
    # Bounds that cut the range of the expression leave some points on either side.
    x = random_expression(random, variables, random.randint(1, 2))
    ends = sorted(random.randint(x.range.lower - 1, x.range.upper + 1) for _ in range(2))
    return Constraint(x, Interval(*ends))


def random_map(random: Random, dimensions: int = 2, results: int = 2) -> IndexingMap:
    ds = tuple(Variable(f"d{n}", random_interval(random)) for n in range(dimensions))
    ss = tuple(Variable(f"s{n}", random_interval(random)) for n in range(random.randint(0, 1)))
    constraints = tuple(_constraint(random, ds + ss) for _ in range(random.randint(0, 2)))
    parts = tuple(random_expression(random, ds + ss) for _ in range(results))
    return IndexingMap(ds, parts, ss, (), constraints)


def points_of(indexing_map: IndexingMap, keep: int | None = None) -> set[tuple[int, ...]]:
    """Every feasible point, or its first `keep` coordinates, followed by the results there."""
    if indexing_map.is_known_empty:
        return set()
    variables = indexing_map.variables
    ranges = (np.arange(v.range.lower, v.range.upper + 1) for v in variables)
    axes = np.meshgrid(*ranges, indexing="ij")
    point = dict(zip(variables, axes, strict=True))
    feasible = np.ones([v.range.size for v in variables], bool)
    for expression, (lower, upper) in indexing_map.constraints:
        values = expression.evaluate(point)
        feasible &= (lower <= values) & (values <= upper)
    columns = [*axes[:keep], *(result.evaluate(point) for result in indexing_map.results)]
    lists = (np.broadcast_to(column, feasible.shape)[feasible].tolist() for column in columns)
    return set(zip(*lists, strict=True))


def smaller_maps(m: IndexingMap) -> Iterator[IndexingMap]:
    """With one result or constraint fewer, or with a part of a result in its place."""
    for n in range(len(m.constraints)):
        yield replace(m, constraints=m.constraints[:n] + m.constraints[n + 1 :])
    for n, x in enumerate(m.results):
        parts = [x.dividend] if isinstance(x, Division) else [a for a, _ in x.terms if a is not x]
        for new in (), *((part,) for part in parts):
            yield replace(m, results=m.results[:n] + new + m.results[n + 1 :])
