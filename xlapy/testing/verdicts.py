"""Judges one case: whether some way of running it agrees with the interpreter, and if not, how."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xlapy.compiler import compile
from xlapy.hlo import interpreter, ops
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.graph import Module
from xlapy.hlo.ops.elementwise import widen
from xlapy.hlo.shape import flatten
from xlapy.options import Options
from xlapy.runtime.comparator import mismatch, tolerance
from xlapy.testing.shrinker import Case, shrink

MOST_TURNS = 1000


class Failure(NamedTuple):
    kind: str  # A shrunk case must fail with the same kind.
    message: str

    @staticmethod
    def of(error: Exception) -> Failure:
        return Failure(type(error).__name__, f"it raises {type(error).__name__}: {error}")


def failure_of(
    run: Callable[[Case], Any], case: Case, *, is_strict: bool = False
) -> Failure | None:
    """How `run` disagrees with the interpreter, if it does."""
    try:
        got = run(case)
    except Exception as error:
        return Failure.of(error)
    problem = disagreement(got, case, is_strict=is_strict)
    return Failure("value", problem) if problem else None


def disagreement(got: Any, case: Case, *, is_strict: bool = False) -> str | None:
    """`mismatch` scales its tolerance to an array's large values. Strictly, each has its own."""
    expected = case.expected()
    with np.errstate(all="ignore"):
        if (problem := mismatch(got, expected, case.longest_sum)) or not is_strict:
            return problem
        for number, (x, y) in enumerate(zip(flatten(got), flatten(expected), strict=True)):
            if BY_NUMPY[y.dtype].is_float:
                a, b = widen(np.asarray(x)), widen(np.asarray(y))
                wrong = ~np.isclose(a, b, tolerance(y.dtype, 1), 0, equal_nan=True)
                wrong |= (b == 0) & (np.signbit(a) != np.signbit(b))
                if wrong.any():
                    return f"array {number} has {a[wrong][0]} where {b[wrong][0]} is expected"
    return None


def shrunk(case: Case, failure: Callable[[Case], Failure | None]) -> tuple[Case, Failure]:
    if (first := failure(case)) is None:
        return case, Failure("unsteady", "it failed once, and not when it was run again")
    small = shrink(case, lambda own: (found := failure(own)) and found.kind == first.kind)
    return small, failure(small) or first


def compiled(backend: str, options: Options) -> Callable[[Case], Any]:
    # With a function among the options nothing is cached, so a change to the compiler shows.
    uncached = replace(options, rules=(*options.rules, lambda x: None))
    return lambda case: compile(case.module, backend, uncached)(*case.arguments)


class EndlessLoopError(Exception):
    """A wrong pass can easily make a loop that never ends."""


class _BoundedWhile(ops.While):
    def evaluate(self, state: Any) -> Any:
        for _ in range(MOST_TURNS):
            if not interpreter.evaluate(self.condition, state):
                return state
            state = interpreter.evaluate(self.body, state)
        raise EndlessLoopError(f"a loop now takes over {MOST_TURNS} turns")


def _bounded(module: Module, arguments: list[Any]) -> Any:
    module = module.copy()
    for x in module.instructions():
        if isinstance(x.op, ops.While):
            x.op = _BoundedWhile(x.op.condition, x.op.body)
    return Case(module, arguments).expected()


def interpret_changed(case: Case, module: Module) -> Any:
    """The result of what passes made of a case. Its loops may be long only if the case's are."""
    try:
        return _bounded(module, case.arguments)
    except EndlessLoopError as error:
        try:
            _bounded(case.module, case.arguments)
        except EndlessLoopError:
            return Case(module, case.arguments).expected()
        raise error
