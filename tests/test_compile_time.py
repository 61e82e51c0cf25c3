"""Compiling is linear in a program's size, and says what it is doing to those who can see it."""

import functools
import io
import itertools
import sys
import time

import jax
import jax.numpy as jnp
import networkx as nx
import pytest
from hypothesis import given
from support import check, hlo, lowered, normal

import xlapy
from xlapy.codegen.identity import identity
from xlapy.device import H100
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.priority_fusion import PriorityFusion
from xlapy.passes.pipeline import Pipeline
from xlapy.runtime import progress
from xlapy.testing.programs import programs

X = normal(64)


def polynomial(n):
    return lambda x, c: functools.reduce(lambda y, a: y * x + a, c), X / 4, normal(n)


def fan_out(n):
    return lambda x: [y * (i + 2.0) for i, y in enumerate([jnp.exp(x)] * n)], X


def independent(n):
    return lambda *xs: [jnp.sin(x) + 1 for x in xs], *[X] * n


def layers(n):
    def model(x, *weights):
        for w in weights:
            x = x + jax.nn.softmax(x @ w)
        return x

    return model, X, *[normal(64, 64)] * n


def plannings(monkeypatch, method, function, *arguments):
    """Counts are the same on any machine, where times are not."""
    calls, original = itertools.count(), getattr(Planner, method)
    with monkeypatch.context() as patch:
        patch.setattr(Planner, method, lambda *a, **k: (next(calls), original(*a, **k))[1])
        module = xlapy.parse(lowered(function, *arguments))
        Pipeline(Planner(H100, xlapy.Options())).run(module)
    return next(calls)


@pytest.mark.slow
@pytest.mark.parametrize("family", [polynomial, fan_out, independent])
def test_fusion_prices_a_few_regions_for_each_instruction(monkeypatch, family):
    few, many = (plannings(monkeypatch, "plan", *family(n)) for n in (40, 80))
    assert many < 2 * 1.2 * few  # Quadratic would be four times.


def test_like_layers_are_planned_once(monkeypatch):
    few, many = (plannings(monkeypatch, "ranked", *layers(n)) for n in (6, 18))
    assert many < 1.2 * few


@pytest.mark.parametrize("family", [polynomial, fan_out])
def test_a_crowd_still_becomes_one_kernel(family):
    function, *arguments = family(30)
    assert len(check(lowered(function, *arguments), *arguments, tolerance=1e-6).kernels) == 1


@given(programs())
def test_ranks_find_just_the_detours_that_a_full_search_does(program):
    module, planner = program[0].copy(), Planner(H100, xlapy.Options())
    expand_meaningless_ops(module)
    next(name for name in Pipeline(planner).steps(module) if name == "contract_multiply_add")
    module.entry.renumber()
    fusion = PriorityFusion(module.entry, planner, fuel=3)
    fusion.run()
    graph = nx.DiGraph(fusion.kernels.edges)
    for a, b in itertools.combinations(graph, 2):
        others = nx.restricted_view(graph, [], [(a, b), (b, a)])
        expected = nx.has_path(others, a, b) or nx.has_path(others, b, a)
        assert fusion.kernels.has_detour(a, b) == expected


@pytest.mark.parametrize(
    "a, b",
    [
        ("def f(x): sine(x)", "def f(x): cosine(x)"),
        ("def f(x: Input[f32]): x", "def f(x: Input[s32]): x"),
        ("def f(x): x + 1", "def f(x): x + 1.0"),
        ("def g(a, b): a - b\ndef f(x): g(a=x, b=1)", "def g(b, a): b - a\ndef f(x): g(a=x, b=1)"),
        ("def g(exp): exp\ndef f(x): exp(x)", "def g(log): log\ndef f(x): log(x)"),
    ],
)
def test_kernels_that_mean_different_things_are_not_shared(a, b):
    assert identity(a) != identity(b)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    "kind, delay, is_shown",
    [(Terminal, 0, True), (Notebook, 0, True), (io.StringIO, 0, False), (Terminal, 60, False)],
)
def test_a_long_compilation_shows_progress_only_to_a_person(monkeypatch, kind, delay, is_shown):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0.001)

    def slow_pass(module):
        deadline = time.monotonic() + (10 if is_shown else 0.05)
        while "optimising" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.005)

    options = xlapy.Options(passes={"simplify": slow_pass})
    xlapy.compile(hlo("x = f32[2] parameter(0); y = f32[2] negate(x)"), "sim", options)
    printed = stream.getvalue()
    assert ("compiling: optimising [00:0" in printed) == bool(printed) == is_shown
    assert not printed.rstrip("\r").rpartition("\r")[2].strip()  # The line is wiped.
