"""Seeded searches for a program on which something differs from the interpreter."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from xlapy.hlo.graph import Module
from xlapy.indexing import IndexingMap
from xlapy.options import Options
from xlapy.passes.pipeline import run_in_place
from xlapy.testing import strategies
from xlapy.testing.arithmetic import EXACT
from xlapy.testing.shrinker import Case
from xlapy.testing.verdicts import Failure, compiled, failure_of, interpret_changed, shrunk

Search = st.SearchStrategy[tuple[Module, list[Any]]]


def _first(
    strategy: st.SearchStrategy[Any], is_wanted: Callable[[Any], object], examples: int
) -> Any:
    if examples < 1:
        return None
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
    examples: int = 1500,
) -> None:
    """Raises `AssertionError`, with a shrunk program, if a pass changes any result or fails.

    The pass may return a module or change the one that it is given. Results may differ by a few
    roundings, but not in NaN, in infinities or, unless a sum makes it, in the sign of a zero.
    """

    def after_pass(case: Case) -> Any:
        module = case.module.copy()
        run_in_place(run_pass, module, getattr(run_pass, "__name__", "given"))
        return interpret_changed(case, module)

    def failure(case: Case) -> Failure | None:
        return failure_of(after_pass, case, is_strict=not case.has_sums)

    if programs is None:
        _search("the pass", strategies.arithmetic_programs(), failure, examples // 4)
        programs, examples = strategies.focused_programs(), examples - examples // 4
    _search("the pass", programs, failure, examples)


def check_backend(
    backend: str = "sim",
    options: Options | None = None,
    programs: Search | None = None,
    examples: int = 400,
) -> None:
    """The same for the whole compiler. Each program also runs unfused, which tries its buffers."""
    options, subject = options or Options(), f"the {backend} backend"

    def failure(case: Case) -> Failure | None:
        runs = (compiled(backend, own) for own in (options, replace(options, fusion_fuel=0)))
        return next(filter(None, (failure_of(run, case) for run in runs)), None)

    if programs is None:
        # A fused multiply-add may avoid an overflow, which these programs are full of.
        exact = compiled(
            backend, replace(options, disable=(*options.disable, "contract_multiply_add"))
        )
        arithmetic = strategies.arithmetic_programs(functions=EXACT)
        _search(subject, arithmetic, partial(failure_of, exact, is_strict=True), examples // 10)
        programs, examples = strategies.focused_programs(), examples - examples // 10
    _search(subject, programs, failure, examples)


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
