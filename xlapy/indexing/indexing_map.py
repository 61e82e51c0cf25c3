"""A map from the index of a result element to the indices that it reads.

Dimension variables (`d0`) index the result. Range variables (`s0`) sweep all that one element
needs, such as a reduced axis. Runtime variables (`rt0`) stand for offsets loaded on the device.

>>> flatten = IndexingMap.from_function((4, 8), lambda i, j: [i * 8 + j])
>>> unflatten = IndexingMap.from_function((32,), lambda k: [k // 8, k % 8])
>>> print(flatten.compose(unflatten).simplify())
(d0, d1) -> (d0, d1), domain: d0 in [0, 3], d1 in [0, 7]

XLA counterpart: IndexingMap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from xlapy.indexing.constraints import Constraint, simplify_constraint
from xlapy.indexing.expression import (
    Expression,
    Index,
    Interval,
    Mod,
    Variable,
    constant,
    variable,
    variables_of,
)
from xlapy.indexing.parser import parse_map
from xlapy.indexing.simplifier import simplify

_NEVER = Constraint(constant(0), Interval(1, 0))


def numbered(prefix: str, sizes: Iterable[int]) -> tuple[Variable, ...]:
    """A variable for each size, named `d0`, `d1`, ... for the prefix `d`."""
    return tuple(variable(f"{prefix}{number}", size) for number, size in enumerate(sizes))


@dataclass(frozen=True)
class IndexingMap:
    dimensions: tuple[Variable, ...]
    results: Index
    range_variables: tuple[Variable, ...] = ()
    runtime_variables: tuple[Variable, ...] = ()
    constraints: tuple[Constraint, ...] = ()

    def __hash__(self) -> int:
        return hash(self.results)  # Enough to tell maps apart, and the memos ask very often.

    @staticmethod
    def parse(text: str) -> IndexingMap:
        """Reads XLA's syntax, which `str` prints."""
        if str(text).strip() == "KNOWN EMPTY":
            return IndexingMap((), (), constraints=(_NEVER,))
        return IndexingMap(*parse_map(text))

    @staticmethod
    def from_function(
        dims: Sequence[int], function: Callable[..., Iterable[Expression]]
    ) -> IndexingMap:
        """The map that `function` computes from an index into an array of size `dims`."""
        index = numbered("d", dims)
        return IndexingMap(index, tuple(function(*index)))

    @property
    def symbols(self) -> tuple[Variable, ...]:
        return self.range_variables + self.runtime_variables

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.dimensions + self.symbols

    @property
    def is_known_empty(self) -> bool:
        return any(v.range.size == 0 for v in self.variables) or any(
            constraint.never_holds for constraint in self.constraints
        )

    def apply(self, index: Index, symbols: Index = ()) -> tuple[Index, tuple[Constraint, ...]]:
        """The results at an index, and the constraints under which the map holds there."""
        values = dict(zip(self.variables, index + symbols, strict=True))
        bounds = [Constraint(values[v], v.range) for v in self.dimensions]
        constraints = [constraint.substitute(values) for constraint in self.constraints]
        return tuple(r.substitute(values) for r in self.results), (*bounds, *constraints)

    def compose(self, producer: IndexingMap) -> IndexingMap:
        """Feeds this map's results into the producer's dimensions."""
        if len(self.results) != len(producer.dimensions):
            raise ValueError(f"cannot feed the results of {self} into {producer}")
        # The producer's symbols are renamed, because both maps count theirs from zero.
        theirs = {s: Variable(f"{s.name}'", s.range) for s in producer.symbols}
        results, constraints = producer.apply(self.results, tuple(theirs.values()))
        composed = IndexingMap(
            self.dimensions,
            results,
            (*(theirs[s] for s in producer.range_variables), *self.range_variables),
            (*(theirs[s] for s in producer.runtime_variables), *self.runtime_variables),
            self.constraints + constraints,
        )
        return composed._absorb_constraints()._renumber()

    def _repr_markdown_(self) -> str:
        return f"```text\n{self}\n```"

    def simplify(self) -> IndexingMap:
        """A map with the same points and results, tighter bounds and fewer divisions."""
        current, previous = self, None
        # Constraints go first and to a fixed point, because tighter bounds unlock more rules.
        while current != previous:
            if current.is_known_empty:
                return replace(current, constraints=(_NEVER,))
            previous = current
            constraints = tuple(map(simplify_constraint, current.constraints))
            current = replace(current, constraints=constraints)._absorb_constraints()
            current = current._merge_strides()
        return replace(current, results=tuple(map(simplify, current.results)))

    def remove_unused_symbols(self) -> IndexingMap:
        """Drops the symbols that no result needs, and the constraints on those alone."""
        if not self.symbols or self.is_known_empty:
            return self  # Most maps have no symbols, and the scan below is the costly part.
        live = {*self.dimensions, *variables_of(self.results)}
        groups = [constraint.expression.variables for constraint in self.constraints]
        while tied := [group for group in groups if group & live and group - live]:
            live.update(*tied)
        return IndexingMap(
            self.dimensions,
            self.results,
            tuple(s for s in self.range_variables if s in live),
            tuple(s for s in self.runtime_variables if s in live),
            tuple(c for c in self.constraints if c.expression.variables <= live),
        )._renumber()

    def rescale_symbols(self) -> IndexingMap:
        """Replaces a range variable under `s mod k in [r, r]` by `s * k + r`."""
        for constraint in self.constraints:
            match _stride_of(constraint):
                case (s, k, r) if s in self.range_variables:
                    dense = Interval(-((r - s.range.lower) // k), (s.range.upper - r) // k)
                    rest = tuple(c for c in self.constraints if c != constraint)
                    new = Variable(s.name, dense)
                    rescaled = replace(self, constraints=rest)._rename({s: new}, {s: new * k + r})
                    return rescaled.rescale_symbols()
        return self

    def _rename(
        self,
        names: Mapping[Variable, Variable],
        values: Mapping[Variable, Expression] | None = None,
    ) -> IndexingMap:
        """Declares `names` in place of the old variables, whose uses become `values`."""
        values = values or names
        return IndexingMap(
            tuple(names.get(v, v) for v in self.dimensions),
            tuple(result.substitute(values) for result in self.results),
            tuple(names.get(v, v) for v in self.range_variables),
            tuple(names.get(v, v) for v in self.runtime_variables),
            tuple(constraint.substitute(values) for constraint in self.constraints),
        )

    def _renumber(self) -> IndexingMap:
        groups = {"d": self.dimensions, "s": self.range_variables, "rt": self.runtime_variables}
        return self._rename(
            {
                v: Variable(f"{prefix}{number}", v.range)
                for prefix, group in groups.items()
                for number, v in enumerate(group)
            }
        )

    def _absorb_constraints(self) -> IndexingMap:
        """Keeps one constraint an expression. One on a bare variable becomes its bounds."""
        bounds: dict[Expression, Interval] = {}
        for x, interval in self.constraints:
            if not interval.contains(x.range):
                bounds[x] = bounds.get(x, interval).intersect(interval)
        narrowed = {
            v: Variable(v.name, bounds.pop(v).intersect(v.range))
            for v in self.variables
            if v in bounds
        }
        constraints = tuple(Constraint(*item) for item in bounds.items())
        return replace(self, constraints=constraints)._rename(narrowed)

    def _merge_strides(self) -> IndexingMap:
        """Merges `x mod a` with `x mod b`, and moves the bounds of `x` onto their residue."""
        periods: dict[tuple[Variable, int], int] = {}
        constraints = []
        for constraint in self.constraints:
            if (stride := _stride_of(constraint)) is None:
                constraints.append(constraint)
            else:
                x, k, r = stride
                periods[x, r] = math.lcm(k, periods.get((x, r), 1))
        for (x, r), k in periods.items():
            lower, upper = x.range
            snapped = Interval(lower + (r - lower) % k, upper - (upper - r) % k)
            constraints += [Constraint(x % k, Interval(r, r)), Constraint(x, snapped)]
        return replace(self, constraints=tuple(constraints))._absorb_constraints()

    def __str__(self) -> str:
        if self.is_known_empty:
            return "KNOWN EMPTY"

        def listed(items: Iterable[object]) -> str:
            return ", ".join(map(str, items))

        text = f"({listed(self.dimensions)})"
        text += f"[{listed(self.range_variables)}]" if self.range_variables else ""
        text += f"{{{listed(self.runtime_variables)}}}" if self.runtime_variables else ""
        text += f" -> ({listed(self.results)})"
        domain = [*(Constraint(v, v.range) for v in self.variables), *self.constraints]
        return f"{text}, domain: {listed(domain)}" if domain else text


def _stride_of(constraint: Constraint) -> tuple[Variable, int, int] | None:
    """`(x, k, r)` for the constraint `x mod k in [r, r]`."""
    match constraint:
        case (Mod(Variable() as x, k), (r, upper)) if 0 <= r == upper < k:
            return x, k, r
    return None
