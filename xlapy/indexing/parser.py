"""Reads an indexing map in XLA's syntax.

    (d0)[s0]{rt0} -> (d0 * 2 + s0 + rt0), domain: d0 in [0, 6], s0 in [0, 2], rt0 in [0, 3]

`floordiv` (or `/`) and `mod` bind like Python's `//` and `%`.

XLA counterpart: ParseIndexingMap.
"""

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from xlapy.errors import ParseError
from xlapy.indexing.constraints import Constraint
from xlapy.indexing.expression import Expression, Index, Interval, Variable, add_terms, constant
from xlapy.limits import MAX_NESTING

MAX_DIGITS = 40

T = TypeVar("T")
Variables = tuple[Variable, ...]


def parse_map(text: str) -> tuple[Variables, Index, Variables, Variables, tuple[Constraint, ...]]:
    """The fields of an `IndexingMap`, in order."""
    if not isinstance(text, str):
        raise ParseError(f"expected the text of an indexing map, not {type(text).__name__}")
    reader = _Reader(text)
    groups = [reader.listed("(", ")", reader.name)]
    for opening, closing in "[]", "{}":
        groups.append(reader.listed(opening, closing, reader.name) if reader.at(opening) else ())
    reader.expect("->")
    # A variable holds its bounds, and those follow the results: read the domain first.
    results_at = reader.position
    while not reader.at("domain", ""):
        reader.position += 1
    if reader.accept("domain"):
        reader.expect(":")
    dimensions, ranges, runtimes = (tuple(map(reader.declare, group)) for group in groups)
    constraints = []
    while not reader.at(""):
        constraints.append(Constraint(reader.sum(), reader.bounds()))
    reader.position = results_at
    results = reader.listed("(", ")", reader.sum)
    reader.accept(",")
    if not reader.at("domain", ""):
        reader.fail("'domain'")
    return dimensions, results, ranges, runtimes, tuple(constraints)


class _Reader:
    def __init__(self, text: str) -> None:
        self.tokens = [*re.findall(r"->|\w+|\S", text), ""]
        self.position = 0
        self.variables: dict[str, Variable] = {}
        self.divisions: dict[Expression, int] = {}  # How deeply each quotient or remainder nests.

    def fail(self, wanted: str) -> NoReturn:
        found = repr(self.tokens[self.position]) if not self.at("") else "the end"
        raise ParseError(f"indexing map: expected {wanted}, found {found}")

    def at(self, *tokens: str) -> bool:
        return self.tokens[self.position] in tokens

    def accept(self, *tokens: str) -> str | None:
        return self.take() if self.at(*tokens) else None

    def take(self) -> str:
        self.position += 1
        return self.tokens[self.position - 1]

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(repr(token))

    def matching(self, pattern: str, wanted: str) -> str:
        return (
            self.take() if re.fullmatch(pattern, self.tokens[self.position]) else self.fail(wanted)
        )

    def name(self) -> str:
        return self.matching(r"[A-Za-z_]\w*", "a variable's name")

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        return sign * int(
            self.matching(rf"[0-9]{{1,{MAX_DIGITS}}}", "a number or a declared variable")
        )

    def listed(self, opening: str, closing: str, item: Callable[[], T]) -> tuple[T, ...]:
        self.expect(opening)
        items: list[T] = []
        while not self.accept(closing):
            if items:
                self.expect(",")
            items.append(item())
        return tuple(items)

    def bounds(self) -> Interval:
        self.expect("in")
        ends = self.listed("[", "]", self.integer)
        if len(ends) != 2:
            raise ParseError(f"indexing map: an interval has two ends, not {list(ends)}")
        self.accept(",")
        return Interval(*ends)

    def declare(self, name: str) -> Variable:
        if name in self.variables:
            raise ParseError(f"indexing map: {name} is declared twice")
        if not self.accept(name):
            self.fail(f"the bounds of {name}")
        self.variables[name] = Variable(name, self.bounds())
        return self.variables[name]

    def sum(self, depth: int = 0) -> Expression:
        terms = [(self.product(depth), 1)]
        while sign := self.accept("+", "-"):
            terms.append((self.product(depth), 1 if sign == "+" else -1))
        return add_terms(terms)

    def product(self, depth: int) -> Expression:
        left = self.factor(depth)
        while operator := self.accept("*", "/", "floordiv", "mod"):
            depth += 1
            right = self.factor(depth)
            if operator == "*" and not left.terms:
                left, right = right, left
            if right.terms or (operator != "*" and right.constant == 0):
                raise ParseError(f"indexing map: cannot take ({left}) {operator} ({right})")
            left = self.applied(operator, left, right.constant)
        return left

    def applied(self, operator: str, x: Expression, n: int) -> Expression:
        if operator == "*":
            factors = x.constant, *(factor for _, factor in x.terms)
            if abs(n) * max(map(abs, factors)) >= 10**MAX_DIGITS:
                raise ParseError(f"indexing map: a product has more than {MAX_DIGITS} digits")
            return x * n
        depth = 1 + max((self.divisions.get(atom, 0) for atom, _ in x.terms), default=0)
        self.limit(depth)
        result = x % n if operator == "mod" else x // n
        self.divisions[result] = depth
        return result

    def limit(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise ParseError(f"indexing map: nested more than {MAX_NESTING} levels deep")

    def factor(self, depth: int) -> Expression:
        self.limit(depth)
        if self.accept("-"):
            return -self.factor(depth + 1)
        if self.accept("("):
            inner = self.sum(depth + 1)
            self.expect(")")
            return inner
        if self.tokens[self.position] in self.variables:
            return self.variables[self.take()]
        return constant(self.integer())
