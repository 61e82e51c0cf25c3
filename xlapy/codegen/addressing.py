"""Index expressions, guards, loads and stores as kernel source.

    x at (block, row * 2048 + thread * 8 + lane)  becomes

    start = block * 4096 + thread * 8
    load(x, start, row * 2048 + lane, aligned=8)

The vector width and its alignment are read off the simplified offset. So is the guard, which is
left out when the ranges show that the index cannot leave the array.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from xlapy.codegen.writer import Scope, Writer
from xlapy.hlo.element_type import ElementType
from xlapy.indexing import Constraint, Expression, Interval, Variable, simplify
from xlapy.indexing.expression import Division, FloorDiv, format_sum
from xlapy.passes.fusion.reads import Guard, Lane, Loaded, Skew, lanes_of, split_lanes


class IndexOverflowError(Exception):
    """An index does not fit the kernel's index type."""


def _raised(x: Division) -> tuple[Expression, int]:
    """A kernel divides without regard to sign, so a dividend that may be negative is raised."""
    borrowed = min(0, x.dividend.range.lower // x.divisor)
    return x.dividend - borrowed * x.divisor, borrowed


class Addressing:
    def __init__(self, code: Writer, index_type: ElementType) -> None:
        self.code, self.index_type = code, index_type
        self.lane_type = index_type  # For an index that differs between lanes, if it fits.
        self.lanes: dict[str, Lane] = {}  # Those that the source mentions.
        self.streamed: set[str] = set()  # Buffers that should not stay in the cache.

    def once(self, key: Hashable, scope: Scope, hint: str, text: Callable[[], str]) -> str:
        if key not in scope.values:
            scope.values[key] = [self.code.let(scope, hint, text())]
        return scope.values[key][0]

    def _require_fit(self, x: Expression) -> None:
        if not Interval(*self.index_type.limits).contains(x.range):
            raise IndexOverflowError

    def spell(self, x: Expression) -> str:
        self._require_fit(x)
        # Lanes go last, so that as much of a sum as possible is done on scalars.
        terms = sorted(
            x.terms, key=lambda term: all(isinstance(v, Lane) for v in term[0].variables)
        )
        dtype = self.type_of(x)
        return format_sum([(self._as(dtype, atom), True, n) for atom, n in terms], x.constant)

    def type_of(self, x: Expression) -> ElementType:
        if self.lane_type is self.index_type or not lanes_of([x]).terms:
            return self.index_type
        sizes = (abs(n) * max(-atom.range.lower, atom.range.upper, 1) for atom, n in x.terms)
        fits = sum(sizes) + abs(x.constant) <= self.lane_type.limits[1]
        return self.lane_type if fits else self.index_type

    def _as(self, dtype: ElementType, atom: Expression) -> str:
        own = self.type_of(_raised(atom)[0] if isinstance(atom, Division) else atom)
        is_static = all(isinstance(v, Lane) for v in atom.variables)
        return self._atom(atom) if own is dtype or is_static else f"{dtype}({self._atom(atom)})"

    def named(self, x: Expression, hint: str) -> str:
        """`x` as a name or a number."""
        if isinstance(x, Variable | Division) or not x.terms:
            return self.spell(x)
        return self.once(x, self.code.scope_of([x]), hint, lambda: self.spell(x))

    def _atom(self, x: Expression) -> str:
        scope = self.code.scope_of([x])
        if isinstance(x, Loaded):
            return scope.values[x][0]
        if isinstance(x, Skew):
            return self.once(x, scope, "skew", lambda: self.spell(simplify(x.offset % x.width)))
        if isinstance(x, Lane):
            self.lanes[x.name] = x
        if isinstance(x, Variable):
            return x.name
        assert isinstance(x, Division)
        return self.once(x, scope, "i", lambda: self._division(x))

    def _division(self, x: Division) -> str:
        raised, borrowed = _raised(x)
        dividend = self.spell(raised)
        dividend = f"({dividend})" if " " in dividend else dividend
        if isinstance(x, FloorDiv):
            return f"{dividend} // {x.divisor}" + f" - {-borrowed}" * bool(borrowed)
        return f"{dividend} % {x.divisor}"

    def condition(self, where: Guard) -> str:
        """The name of a mask that is true where all the constraints hold."""
        if any(constraint.never_holds for constraint in where):
            return "False"

        def text() -> str:
            tests = [test for constraint in where for test in self._tests(constraint)]
            return tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)

        return self.once(where, self.code.scope_of(c.expression for c in where), "inside", text)

    def _tests(self, constraint: Constraint) -> list[str]:
        x, (lower, upper) = constraint
        if lower == upper:
            return [f"{self.spell(x)} == {lower}"]
        tests = [f">= {lower}"] * (lower > x.range.lower) + [f"< {upper + 1}"] * (
            upper < x.range.upper
        )
        value = self.named(x, "position") if len(tests) == 2 else self.spell(x)
        return [f"{value} {test}" for test in tests]

    def access(
        self, function: str, buffer: str, offset: Expression, where: Guard | str, *operands: str
    ) -> str:
        """A call of `load`, `store` or `atomic_update`."""
        self._require_fit(offset)
        start, lanes, aligned = split_lanes(offset)
        arguments = [buffer, self.named(start, "start"), *operands]
        if lanes.terms and self.type_of(start) is self.lane_type is not self.type_of(offset):
            arguments[1] = f"{self.index_type}({arguments[1]})"  # Or adding `lanes` would overflow.
        if lanes.terms:
            arguments += [self.spell(lanes), *[f"aligned={aligned}"] * (aligned > 1)]
            arguments += ["streaming=True"] * (buffer in self.streamed and aligned > 1)
        if where:
            arguments.append(f"where={where if isinstance(where, str) else self.condition(where)}")
        return f"{function}({', '.join(arguments)})"

    def lane_definitions(self) -> list[str]:
        return [
            f"{name} = lanes({lane.range.size}{', 1' * lane.axis})"
            for name, lane in self.lanes.items()
        ]
