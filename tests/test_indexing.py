"""Indexing maps against enumeration, and against the results that XLA's own tests expect."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED, hlo, needs_shared

import xlapy
from xlapy.errors import ParseError
from xlapy.hlo.ops.movement import reshape_index
from xlapy.indexing import (
    Constraint,
    IndexingMap,
    Interval,
    simplify,
    simplify_constraint,
)
from xlapy.indexing.expression import Division, add_terms
from xlapy.indexing.simplifier import RULES
from xlapy.testing.maps import points_of as table
from xlapy.testing.strategies import indexing_maps as maps
from xlapy.testing.strategies import intervals

any_expression = maps(results=1).map(lambda m: m.results[0])


def grid(variables):
    axes = np.meshgrid(
        *(np.arange(v.range.lower, v.range.upper + 1) for v in variables), indexing="ij"
    )
    return dict(zip(variables, axes, strict=True))


def holds(constraint, point):
    value = constraint.expression.evaluate(point)
    return (constraint.bounds.lower <= value) & (value <= constraint.bounds.upper)


def assert_equal_everywhere(a, b):
    point = grid(list(a.variables | b.variables))
    assert np.all(a.evaluate(point) == b.evaluate(point)), f"{a} is not {b}"


def parts_of(x):
    inner = [x.dividend] if isinstance(x, Division) else [a for a, _ in x.terms if a is not x]
    return [x, *(part for y in inner for part in parts_of(y))]


def with_simplified_parts(x):
    if isinstance(x, Division):
        return type(x)(simplify(x.dividend), x.divisor)
    return add_terms(((simplify(atom), k) for atom, k in x.terms), x.constant)


def test_each_rule_fires_and_keeps_every_value():
    fired = set()

    @settings(max_examples=300)
    @given(any_expression)
    def law(x):
        candidates = {y for part in parts_of(x) for y in (part, with_simplified_parts(part))}
        for rule, candidate in itertools.product(RULES, candidates):
            if (result := rule(candidate)) not in (None, candidate):
                fired.add(rule)
                assert_equal_everywhere(candidate, result)

    law()
    assert fired == set(RULES)


@settings(max_examples=200)
@given(any_expression)
def test_simplifying_keeps_values_adds_no_division_and_settles(x):
    simple = simplify(x)
    assert_equal_everywhere(x, simple)
    assert simple.divisions <= x.divisions
    assert simplify(simple) is simple
    values = x.evaluate(grid(list(x.variables)))
    assert x.range.contains(Interval(np.min(values), np.max(values)))


@settings(max_examples=200)
@given(any_expression, intervals)
def test_a_simplified_constraint_holds_at_the_same_points(x, bounds):
    point = grid(list(x.variables))
    assert np.all(
        holds(Constraint(x, bounds), point)
        == holds(simplify_constraint(Constraint(x, bounds)), point)
    )


@settings(max_examples=150)
@given(maps())
def test_map_transformations_keep_what_is_read(m):
    assert table(m.simplify()) == table(m)
    assert table(IndexingMap.parse(str(m))) == table(m)
    assert table(m.rescale_symbols(), 2) == table(m, 2)
    if table(m):
        assert table(m.remove_unused_symbols(), 2) == table(m, 2)


@given(maps(dimensions=1), maps())
def test_composition_is_a_join(consumer, producer):
    reached = {}
    for *index, a, b in table(producer, 2):
        reached.setdefault(tuple(index), set()).add((a, b))
    expected = {
        (d, *end) for d, *index in table(consumer, 1) for end in reached.get(tuple(index), ())
    }
    assert table(consumer.compose(producer), 1) == expected


def test_a_map_without_symbols_is_returned_at_once():
    m = IndexingMap.parse("(d0) -> (d0), domain: d0 in [0, 9], d0 mod 2 in [0, 0]")
    assert m.remove_unused_symbols() is m


@st.composite
def regroupings(draw):
    """Two shapes of one size, which need not share any boundary between dimensions."""
    primes = draw(st.lists(st.sampled_from([2, 2, 3, 5, 7, 1]), min_size=1, max_size=6))

    def shape():
        sizes = [1] * draw(st.integers(1, 4))
        for prime in primes:
            sizes[draw(st.integers(0, len(sizes) - 1))] *= prime
        return tuple(sizes)

    return shape(), shape()


@settings(max_examples=300)
@given(regroupings())
def test_a_reshape_and_its_inverse_cancel(shapes):
    old, new = shapes
    there = IndexingMap.from_function(old, lambda *i: reshape_index(i, old, new))
    back = IndexingMap.from_function(new, lambda *i: reshape_index(i, new, old))
    assert there.compose(back).simplify().results == tuple(map(simplify, there.dimensions))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "(d0) -> (d0)",
        "(d0) -> (d1), domain: d0 in [0, 1]",
        "(d0) -> (d0 * d0), domain: d0 in [0, 1]",
        "(d0) -> (d0 mod 0), domain: d0 in [0, 1]",
        "() -> (" + "(" * 5000,
    ],
)
def test_bad_text_is_a_parse_error(text):
    with pytest.raises(ParseError):
        IndexingMap.parse(text)


FACTS = (
    json.loads((SHARED / "conformance/indexing_maps.json").read_text())["facts"]
    if SHARED.exists()
    else []
)


def assert_as_simple(ours, text):
    theirs = IndexingMap.parse(text)
    assert ours.is_known_empty == theirs.is_known_empty
    if theirs.is_known_empty:
        return
    assert len(ours.constraints) <= len(theirs.constraints)
    assert sum(r.divisions for r in ours.results) <= sum(r.divisions for r in theirs.results)
    assert all(
        b.range.contains(a.range) for a, b in zip(ours.variables, theirs.variables, strict=True)
    )
    generator = np.random.default_rng(0)
    samples = [generator.integers(v.range.lower, v.range.upper + 1, 4000) for v in theirs.variables]
    outcomes = []
    for m in ours, theirs:
        point = dict(zip(m.variables, samples, strict=True))
        every = [*m.constraints, *(Constraint(v, v.range) for v in m.variables)]
        feasible = np.all([holds(c, point) for c in every], axis=0)
        outcomes.append([feasible, *(np.where(feasible, r.evaluate(point), 0) for r in m.results)])
    np.testing.assert_array_equal(*outcomes)


@needs_shared
@pytest.mark.parametrize("fact", FACTS, ids=lambda fact: fact["id"])
def test_reaches_what_xla_reaches(fact):
    if fact["kind"] == "op":
        body = ";".join(fact["hlo"]).replace("=add", "=add_f32").replace("=max", "=max_f32")
        x = xlapy.parse(hlo(body)).entry.root
        ours = x.op.operand_maps(x.shape, *(y.shape for y in x.operands))
        for m, expected in zip(ours, fact["operand_maps"], strict=True):
            # XLA leaves out that an update is read only inside its window.
            is_update = x.op.opcode == "dynamic-update-slice"
            assert_as_simple(
                replace(m, constraints=()).simplify() if is_update else m.simplify(), expected
            )
    elif fact["kind"] == "compose":
        composed = IndexingMap.parse(fact["consumer"]).compose(IndexingMap.parse(fact["producer"]))
        assert_as_simple(composed, fact["composed"])
        assert_as_simple(composed.simplify(), fact.get("simplified", fact["composed"]))
    else:
        assert_as_simple(getattr(IndexingMap.parse(fact["before"]), fact["kind"])(), fact["after"])
