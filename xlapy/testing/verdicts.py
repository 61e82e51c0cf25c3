"""Judges one case: whether some way of running it agrees with the interpreter, and if not, how."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xlapy.compiler import compile
from xlapy.errors import XlapyError
from xlapy.hlo import interpreter, ops
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.graph import Module
from xlapy.hlo.ops.elementwise import widen
from xlapy.hlo.shape import flatten
from xlapy.options import Options
from xlapy.runtime.comparator import mismatch, tolerance
from xlapy.testing.case import Case
from xlapy.testing.shrinker import shrink

MOST_TURNS = 1000


class Failure(NamedTuple):
    kind: str  # A shrunk case must fail with the same kind.
    message: str

    @staticmethod
    def of(error: Exception) -> Failure:
        kind, place = type(error).__name__, traceback.extract_tb(error.__traceback__)[-1].name
        place = "it" if isinstance(error, XlapyError) else place  # Those say where themselves.
        return Failure(kind, f"{place} raises {kind}: {error}")


def failure_of(
    run: Callable[[Case], Any], case: Case, at_least: float = 0, *, is_strict: bool = False
) -> Failure | None:
    """How `run` disagrees with the interpreter, if it does. `at_least` is as for `mismatch`."""
    try:
        got = run(case)
    except Exception as error:
        return Failure.of(error)
    expected = case.expected()
    with np.errstate(all="ignore"):
        # Most results agree closely, so the length of the sums is found only when it matters.
        problem = mismatch(got, expected) and mismatch(got, expected, case.longest_sum, at_least)
        problem = problem or (_strict_mismatch(got, expected) if is_strict else None)
    return Failure("value", problem) if problem else None


def _strict_mismatch(got: Any, expected: Any) -> str | None:
    """`mismatch` scales its tolerance to an array's large values. Here each has its own."""
    for number, (x, y) in enumerate(zip(flatten(got), flatten(expected), strict=True)):
        if BY_NUMPY[y.dtype].is_float:
            a, b = widen(np.asarray(x)), widen(np.asarray(y))
            wrong = ~np.isclose(a, b, tolerance(y.dtype, 1), 0, equal_nan=True)
            wrong |= (b == 0) & (np.signbit(a) != np.signbit(b))
            if wrong.any():
                return f"array {number} has {a[wrong][0]} where {b[wrong][0]} is expected"
    return None


def shrunk(
    case: Case, failure: Callable[[Case], Failure | None], seconds: float
) -> tuple[Case, Failure]:
    if (first := failure(case)) is None:
        return case, Failure("unsteady", "it failed once, and not when it was run again")
    small = shrink(case, lambda own: (found := failure(own)) and found.kind == first.kind, seconds)
    return small, failure(small) or first


def compiled(backend: str, options: Options) -> Callable[[Case], Any]:
    # With a function among the options nothing is cached, so a change to the compiler shows.
    uncached = replace(options, rules=(*options.rules, lambda x: None))
    return lambda case: compile(case.module, backend, uncached)(*case.arguments)


class TripCountError(Exception):
    """A wrong pass can make a loop that never ends."""


class _BoundedWhile(ops.While):
    def evaluate(self, state: Any) -> Any:
        for _ in range(MOST_TURNS):
            if not interpreter.evaluate(self.condition, state):
                return state
            state = interpreter.evaluate(self.body, state)
        raise TripCountError(f"a loop now takes over {MOST_TURNS} turns")


def _bounded(case: Case) -> Any:
    if case.find(ops.While):
        case = Case(case.module.copy(), case.arguments)
    for x in case.instructions:
        if isinstance(x.op, ops.While):
            x.op = _BoundedWhile(x.op.condition, x.op.body)
    return case.expected()


def interpret_changed(case: Case, module: Module) -> Any:
    """The result of what passes made of a case. Its loops may be long only if the case's are."""
    changed = Case(module, case.arguments)
    try:
        return _bounded(changed)
    except TripCountError:
        try:
            _bounded(case)
        except TripCountError:
            return changed.expected()
        raise
