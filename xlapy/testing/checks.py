"""Seeded searches for a program on which something differs from the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from xlapy.compiler import compile
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.graph import Module
from xlapy.hlo.shape import flatten
from xlapy.indexing import IndexingMap
from xlapy.options import Options
from xlapy.passes.pipeline import run_in_place
from xlapy.runtime.comparator import mismatch
from xlapy.testing import strategies
from xlapy.testing.shrinker import Case, shrink

Search = st.SearchStrategy[tuple[Module, list[Any]]]


class Failure(NamedTuple):
    kind: str  # A shrunk case must fail with the same kind.
    message: str


def failure_of(
    run: Callable[[Case], Any], case: Case, *, signed_zeros: bool = False
) -> Failure | None:
    """How `run` disagrees with the interpreter, if it does. It may return `None` for no verdict."""
    try:
        if (got := run(case)) is None:
            return None
    except Exception as error:
        return Failure(type(error).__name__, f"it raises {type(error).__name__}: {error}")
    expected = case.expected()
    problem = mismatch(got, expected) or (_flipped_zero(got, expected) if signed_zeros else None)
    return Failure("value", problem) if problem else None


def _flipped_zero(got: Any, expected: Any) -> str | None:
    for a, b in zip(*(map(np.asarray, flatten(x)) for x in (got, expected)), strict=True):
        if (
            BY_NUMPY[b.dtype].is_float
            and ((a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))).any()
        ):
            return "a zero has the wrong sign"
    return None


def shrunk(case: Case, failure: Callable[[Case], Failure | None]) -> tuple[Case, Failure]:
    first = failure(case)
    assert first is not None, "the failure does not repeat"
    small = shrink(case, lambda own: (found := failure(own)) and found.kind == first.kind)
    return small, failure(small) or first


def _first(
    strategy: st.SearchStrategy[Any], is_wanted: Callable[[Any], object], examples: int
) -> Any:
    # Hypothesis only draws. Shrinking the graph itself is quicker, and keeps the values.
    quick = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    with suppress(NoSuchExample):
        return find(strategy, lambda example: bool(is_wanted(example)), settings=quick)
    return None


def _search(
    subject: str, programs: Search, failure: Callable[[Case], Failure | None], examples: int
) -> None:
    if (found := _first(programs, lambda program: failure(Case(*program)), examples)) is not None:
        case, (_, message) = shrunk(Case(*found), failure)
        raise AssertionError(f"{subject} is wrong: {message}\n\n{case}")


def check_pass(
    run_pass: Callable[[Module], Module | None],
    programs: Search | None = None,
    examples: int = 1200,
) -> None:
    """Raises `AssertionError`, with a shrunk program, if a pass changes any result or fails.

    The pass may return a module or change the one that it is given. Results may differ by a few
    roundings, but not in NaN, in infinities or, unless a sum makes it, in the sign of a zero.
    """

    def after_pass(case: Case) -> Any:
        module = case.module.copy()
        run_in_place(run_pass, module, getattr(run_pass, "__name__", "given"))
        return Case(module, case.arguments).expected()

    def failure(case: Case) -> Failure | None:
        has_sums = any(
            x.op.computations or x.op.opcode in ("dot", "convolution")
            for x in case.module.instructions()
        )
        return failure_of(after_pass, case, signed_zeros=not has_sums)

    defaults = [strategies.arithmetic_programs(), strategies.programs()]
    for own in defaults if programs is None else [programs]:
        _search("the pass", own, failure, examples // (2 if programs is None else 1))


def check_backend(
    backend: str = "sim",
    options: Options | None = None,
    programs: Search | None = None,
    examples: int = 300,
) -> None:
    """The same for the whole compiler. Each program also runs unfused, which tries its buffers."""
    options = options or Options()

    def failure(case: Case) -> Failure | None:
        runs = (compiled(backend, own) for own in (options, replace(options, fusion_fuel=0)))
        return next(filter(None, (failure_of(run, case) for run in runs)), None)

    _search(
        f"the {backend} backend",
        strategies.programs() if programs is None else programs,
        failure,
        examples,
    )


def compiled(backend: str, options: Options) -> Callable[[Case], Any]:
    # With a function among the options nothing is cached, so a change to the compiler shows.
    uncached = replace(options, rules=(*options.rules, lambda x: None))
    return lambda case: compile(case.module, backend, uncached)(*case.arguments)


def points_of(indexing_map: IndexingMap, keep: int | None = None) -> set[tuple[int, ...]]:
    """Every feasible point, or its first `keep` coordinates, followed by the results there."""
    if indexing_map.is_known_empty:
        return set()
    variables = indexing_map.variables
    axes = np.meshgrid(
        *(np.arange(v.range.lower, v.range.upper + 1) for v in variables), indexing="ij"
    )
    point, feasible = (
        dict(zip(variables, axes, strict=True)),
        np.ones([v.range.size for v in variables], bool),
    )
    for expression, (lower, upper) in indexing_map.constraints:
        feasible &= (lower <= expression.evaluate(point)) & (expression.evaluate(point) <= upper)
    columns = [*axes[:keep], *(result.evaluate(point) for result in indexing_map.results)]
    return set(
        zip(*(np.broadcast_to(c, feasible.shape)[feasible].tolist() for c in columns), strict=True)
    )


def check_simplifier(
    simplify: Callable[[IndexingMap], IndexingMap] = IndexingMap.simplify, examples: int = 400
) -> None:
    """Raises `AssertionError` if simplifying changes any point of an indexing map."""

    def is_changed(original: IndexingMap) -> bool:
        return points_of(simplify(original)) != points_of(original)

    if (found := _first(strategies.indexing_maps(), is_changed, examples)) is not None:
        raise AssertionError(f"the simplifier is wrong:\n{found}\nbecomes\n{simplify(found)}")
