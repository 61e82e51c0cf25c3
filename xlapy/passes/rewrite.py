"""Named rewrite rules, and the loop that applies them.

A rule looks at one instruction and returns an equal one, or `None`. Its name serves
`Options(disable=...)`, and its example is a test that it fires and keeps the value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

from xlapy.hlo.graph import Computation, Instruction

Match = Callable[[Instruction], Instruction | None]


@dataclass(frozen=True)
class Rule:
    name: str
    match: Match
    example: str  # Instructions in HLO text, separated by semicolons. The last is the root.


def rule(table: list[Rule], example: str) -> Callable[[Match], Match]:
    def register(match: Match) -> Match:
        table.append(Rule(match.__name__, match, example))
        return match

    return register


@dataclass
class Fuel:
    """Lets only so many rules fire, and notes which did. That is how a bad one is bisected."""

    limit: float
    firings: list[str] = field(default_factory=list)


fuel: ContextVar[Fuel | None] = ContextVar("fuel", default=None)


def _fire(x: Instruction, matches: list[Match]) -> Instruction | None:
    tank = fuel.get()
    for match in () if tank and len(tank.firings) >= tank.limit else matches:
        if (new := match(x)) is not None and new is not x:
            if tank:
                tank.firings.append(f"{getattr(match, '__name__', 'a rule')} on {x.where}")
            return new
    return None


def rewrite(computation: Computation, matches: Iterable[Match]) -> bool:
    """One sweep, operands first. What a rule makes is looked at again before its users are."""
    matches, changed = list(matches), False
    pending = computation.post_order()[::-1]
    seen = set(pending)
    while pending:
        x = pending.pop()
        if x not in computation.graph:
            continue
        new = _fire(x, matches)
        if new is not None:
            computation.replace(x, new)
            made = computation.post_order([new], skip=seen)
            seen.update(made)
            pending += reversed(made)
            changed = True
    return changed
