"""Compilation units give the program's own results, and are compiled apart and once."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import loky
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.xla_metadata import set_xla_metadata
from support import assert_same, check, hlo, lowered, normal, on_compiled_backends, run, whole
from test_autotuner import BF16, Clocked

import xlapy
from xlapy import trace
from xlapy.device import H100
from xlapy.errors import CheckError
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Module
from xlapy.lowering import Lowering
from xlapy.passes.compilation_units import tag
from xlapy.runtime import units
from xlapy.runtime.workers import Workers
from xlapy.testing.case import Case
from xlapy.testing.programs import programs
from xlapy.testing.verdicts import compiled, failure_of


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path))


def unit(function, name="unit"):
    jitted = jax.jit(function)

    def call(*arguments):
        with set_xla_metadata(compilation_unit=name):
            return jitted(*arguments)

    return call


def counts(text, backend="cpu"):
    """How many units a compilation optimises, of how many; and likewise for building kernels."""
    with trace.record("compile") as recorded:
        xlapy.compile(text, backend)
    return [
        tuple(map(int, re.findall(r"\d+", e.name))) for e in recorded.events if " of " in e.name
    ]


def layer(x, w):
    return jax.nn.softmax(jnp.where(x > 0, x, x * np.float32([1, 2, 3, 5] * 2)) @ w).cumsum(0)


def in_a_row(x, w):
    return unit(layer)(unit(layer)(x, w) + 1, w), unit(layer)(w, w)


def in_loops_and_branches(x, w):
    def step(i, x):
        return jax.lax.cond(i % 3 > 0, unit(layer), lambda x, w: x - 1, unit(layer)(x, w), w)

    return jax.lax.fori_loop(0, 5, step, x)


def nested(x, w):
    def outer(x):
        return jax.lax.fori_loop(0, 3, lambda i, y: unit(layer, "inner")(y, w) * x, x)

    return unit(layer, "inner")(unit(outer, "outer")(x), w)


def updating(x, w):
    put = unit(lambda a, b, i: (a.at[i].set(b[::-1].sum(0)), b, a[0], a[0]))
    first = put(x * 2, w, 1)
    return (
        first,
        put(first[0], first[0], 2),
        put(w, x, 3),
        jax.lax.fori_loop(0, 4, lambda i, a: put(a, a, i)[0], x),
    )


@on_compiled_backends
@pytest.mark.parametrize(
    "function, distinct", [(in_a_row, 1), (in_loops_and_branches, 1), (nested, 2), (updating, 1)]
)
def test_units_compute_what_jax_does(backend, function, distinct):
    x, w = normal(8, 8), normal(8, 8, seed=1)
    text = lowered(function, x, w)
    assert counts(text, backend)[0] == (distinct + 1, distinct + 1)
    executable, expected = (
        xlapy.compile(text, backend),
        jax.tree.leaves(function(*map(jnp.array, (x, w)))),
    )
    assert_same(run(text, x, w, backend=backend), expected, 1e-5)
    assert "compilation_unit" in str(executable.module)
    assert_same(run(str(executable.module), x, w, backend="interpreter"), expected, 1e-5)


@pytest.mark.slow
@settings(max_examples=30)
@given(programs(), st.booleans())
def test_a_random_program_is_the_same_as_a_unit(program, is_twice):
    module, arguments = program

    main = Computation("main")
    x = main.add(
        ops.Call(module.entry), *(main.parameter(y.shape) for y in module.entry.parameters)
    )
    x.annotations, main.root = tag("whole"), main.add(ops.Tuple(), x, x) if is_twice else x
    case = Case(Module("main", main), list(arguments))
    assert failure_of(compiled("sim", xlapy.Options()), case) is None


def model(scale, calls=3):
    def function(x):
        for _ in range(calls):
            x = unit(lambda x: jnp.sin(x).sum(0) + x, "a")(x)
        return unit(lambda x: scale(x), "b")(x).T

    return lowered(function, normal(8, 8))


def test_editing_a_unit_recompiles_only_that_unit():
    (optimised, built) = counts(model(jnp.exp))
    assert optimised == (3, 3)
    # JAX numbers the instructions of the other units anew.
    assert counts(model(lambda x: jnp.exp(jnp.sin(x)) + x)) == [(1, 3), (1, built[1])]
    assert counts(model(jnp.exp, calls=30)) == [(1, 3), (0, built[1])]


def test_a_unit_updates_an_array_in_place():
    put = unit(lambda cache, row, i: jax.lax.dynamic_update_slice(cache, row * 2, (i, 0)))
    arguments = normal(64, 8), normal(1, 8), np.int32(5)
    executable = check(lowered(put, *arguments, donate_argnums=0), *arguments)
    assert executable.program.temporary_bytes < arguments[0].nbytes
    assert not any(kernel.name.startswith("copy") for kernel in executable.kernels)


def test_a_unit_never_reads_its_arguments_before_their_writer_has_ended():
    text = lowered(lambda x: unit(lambda y: y + 1)(x * 2), normal(64))
    _, inside = xlapy.compile(text, "sim").kernels
    assert inside.starts_early
    assert "Pending[" in inside.source
    assert "Input[" not in inside.source


def test_a_tag_that_cannot_be_a_boundary_is_ignored():
    z = normal(4).astype(np.complex64)
    assert len(check(lowered(lambda z: unit(lambda z: z + 1j)(z * 2), z), z).kernels) == 1
    call = 'call(a, b), to_apply=add_f32, frontend_attributes={compilation_unit="u"}'
    before = f"sum {{ a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] {call} }}"
    body = """x = f32[8] parameter(0); z = f32[] constant(0)
        s = f32[] reduce(x, z), dimensions={0}, to_apply=sum; t = f32[] call(s, s), to_apply=sum"""
    check(hlo(body, before=before), whole(8))


def test_a_unit_may_call_back_to_the_host():
    seen = []

    @xlapy.compilation_unit
    def noted(x):
        xlapy.io_callback(lambda y: seen.append(int(y)), None, x)
        return x + 1

    assert xlapy.jit(lambda x: noted(noted(x)), backend="sim")(np.int32(3)) == 5
    assert seen == [3, 4]


def test_kernels_that_differ_only_in_names_are_built_once():
    def text(a, b, size=8):
        return hlo(f"{a} = f32[{size}] parameter(0); {b} = f32[{size}] sine({a})")

    assert counts(text("x", "y")) == [(1, 1)]
    assert counts(text("y", "other")) == [(0, 1)]
    assert counts(text("x", "y", 9)) == [(1, 1)]
    check(text("y", "other"), normal(8), backend="cpu", tolerance=1e-6)
    both = lowered(lambda x: jnp.cos(unit(jnp.cos)(x)), normal(8))
    assert counts(both) == [(2, 2), (1, 1)]
    check(both, normal(8), backend="cpu", tolerance=1e-6)


@pytest.mark.parametrize(
    "processes, threads", [(1, 128), (1, 256), pytest.param(2, 256, marks=pytest.mark.slow)]
)
def test_the_clock_decides_the_plans_of_units(monkeypatch, processes, threads):
    monkeypatch.setattr(units, "INSTRUCTIONS_PER_WORKER", 0)
    monkeypatch.setattr(loky, "cpu_count", lambda: processes)
    x = whole(128, 128, dtype=BF16)
    text = lowered(lambda x: unit(jnp.dot)(x, x) @ x.T, x)
    device = replace(H100, processors=4, is_attached=True, launch_cost=1e-5)
    backend = Clocked(lambda kernels: len(kernels) * 1000 + abs(kernels[0].threads - threads))
    with Workers(backend) as workers:
        options = xlapy.Options(autotune_seconds=1000)
        program = Lowering(xlapy.parse(text), device, options).program(workers)
    assert [kernel.threads for kernel in program.thunk.prepare()] == [threads] * 2


@pytest.mark.slow
def test_units_are_optimised_in_other_processes(monkeypatch):
    monkeypatch.setattr(units, "INSTRUCTIONS_PER_WORKER", 0)
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)

    def chain(x):
        for _ in range(600):  # Longer than pickle could follow by recursion.
            x = (x + 1)[::-1]
        return x

    x = whole(8, 8)
    with trace.record("pass") as recorded:
        check(lowered(lambda x: unit(chain)(unit(jnp.dot)(x, x)), x), x, backend="cpu")
    assert {event.category for event in recorded.events} == {"compile"}


@on_compiled_backends
def test_numpy_functions_can_be_units(backend):
    @xlapy.compilation_unit
    def look_up(table, i, *, scale):
        return {"row": np.tanh(table[i] * scale)}

    def function(table, i, j):
        first = look_up(table, i, scale=2.0)["row"] + table[j]
        step = lambda c, _: (look_up(table * c, j, scale=3.0)["row"], None)  # noqa: E731
        return xlapy.scan(step, first, length=3)[0]

    table, jitted = normal(4, 8), xlapy.jit(function, backend=backend)
    arguments = table, np.int32(1), np.int32(2)
    assert counts(jitted.lower(*arguments), backend)[0] == (2, 2)
    assert_same([np.asarray(jitted(*arguments))], [function(*arguments)], 1e-5)
    with pytest.raises(CheckError, match=r"table\[i\] \* scale"):
        jitted(table, np.int32(9), np.int32(2))
    with pytest.raises(CheckError, match=r"table\[j\]"):
        jitted(table, np.int32(1), np.int32(9))
    gradient = xlapy.jit(
        xlapy.grad(lambda t: look_up(t, 1, scale=1.0)["row"].sum()), backend=backend
    )
    expected = (1 - np.tanh(table) ** 2) * (np.arange(4) == 1)[:, None]
    assert_same([np.asarray(gradient(table))], [expected], 1e-5)
