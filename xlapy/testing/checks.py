"""Seeded searches for a program on which something differs from the interpreter.

The default programs come straight from the seed, so a search repeats on any machine. Hypothesis
only draws from a caller's own strategy. Shrinking the graph is quicker than shrinking the draws.

XLA counterpart: HloTestBase::RunAndCompare, which is given its programs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from xlapy.hlo.graph import Module
from xlapy.indexing import IndexingMap
from xlapy.options import Options
from xlapy.passes.pipeline import run_in_place
from xlapy.runtime.backends import get_backend
from xlapy.testing.arithmetic import EXACT, arithmetic_program
from xlapy.testing.case import Case
from xlapy.testing.maps import points_of, random_map, smaller_maps
from xlapy.testing.programs import Program, focused_program
from xlapy.testing.verdicts import Failure, compiled, failure_of, interpret_changed, shrunk

Judge = Callable[[Case], Failure | None]

SHRINKING_SECONDS = 5


def _generators(examples: int, seed: int) -> Iterator[Random]:
    return (Random(f"{seed} {number}") for number in range(examples))


def _require(subject: str, judge: Judge, program: Program) -> None:
    if judge(Case(*program)):
        case, (_, message) = shrunk(Case(*program), judge, SHRINKING_SECONDS)
        raise AssertionError(f"{subject} is wrong: {message}\n\n{case}")


def _require_of_all(
    subject: str, judge: Judge, programs: st.SearchStrategy[Program], examples: int, seed: int
) -> None:
    only_drawing = settings(
        max_examples=examples,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    with suppress(NoSuchExample):
        found = find(
            programs, lambda p: bool(judge(Case(*p))), settings=only_drawing, random=Random(seed)
        )
        _require(subject, judge, found)


def check_pass(
    run_pass: Callable[[Module], Module | None],
    programs: st.SearchStrategy[Program] | None = None,
    examples: int = 2000,
    seed: int = 0,
) -> None:
    """Raises `AssertionError`, with a shrunk program, if a pass changes any result or fails.

    The pass may return a module or change the one that it is given. Results may differ by a few
    roundings, but not in NaN, in infinities or, in a program without sums, in the sign of a zero.
    """

    def after_pass(case: Case) -> Any:
        module = case.module.copy()
        run_in_place(run_pass, module, getattr(run_pass, "__name__", "given"))
        return interpret_changed(case, module)

    def judge(case: Case) -> Failure | None:
        return failure_of(after_pass, case, is_strict=not case.has_sums)

    if programs is not None:
        _require_of_all("the pass", judge, programs, examples, seed)
        return
    for number, random in enumerate(_generators(examples, seed)):
        make = focused_program if number % 3 else arithmetic_program
        _require("the pass", judge, make(random))


def check_backend(
    backend: str = "sim",
    options: Options | None = None,
    programs: st.SearchStrategy[Program] | None = None,
    examples: int = 300,
    seed: int = 0,
) -> None:
    """The same for the whole compiler. Each program also runs unfused, which tries its buffers."""
    options, subject = options or Options(), f"the {get_backend(backend).name} backend"
    # A fused multiply-add may avoid an overflow, which the arithmetic programs are full of.
    uncontracted = replace(options, disable=(*options.disable, "contract_multiply_add"))

    def judge(case: Case) -> Failure | None:
        runs = (compiled(backend, own) for own in (options, replace(options, fusion_fuel=0)))
        return next(filter(None, (failure_of(run, case) for run in runs)), None)

    def judge_strictly(case: Case) -> Failure | None:
        return failure_of(compiled(backend, uncontracted), case, is_strict=True)

    if programs is not None:
        _require_of_all(subject, judge, programs, examples, seed)
        return
    for number, random in enumerate(_generators(examples, seed)):
        if number % 8:
            _require(subject, judge, focused_program(random))
        else:
            _require(subject, judge_strictly, arithmetic_program(random, functions=EXACT))


def check_simplifier(
    simplify: Callable[[IndexingMap], IndexingMap] = IndexingMap.simplify,
    examples: int = 2000,
    seed: int = 0,
) -> None:
    """Raises `AssertionError`, with a shrunk map, if simplifying changes any of its points."""

    def is_changed(original: IndexingMap) -> bool:
        return points_of(simplify(original)) != points_of(original)

    if found := next(filter(is_changed, map(random_map, _generators(examples, seed))), None):
        while smaller := next(filter(is_changed, smaller_maps(found)), None):
            found = smaller
        raise AssertionError(f"the simplifier is wrong:\n{found}\nbecomes\n{simplify(found)}")
