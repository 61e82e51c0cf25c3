"""Python that compiled code calls: how often, in which order, and what becomes of its errors."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import io_callback
from support import assert_same, lowered, on_all_backends, whole

import xlapy
from xlapy import XlapyError


def noting(log):
    return lambda *values: xlapy.io_callback(
        lambda *xs: log.append(list(map(float, xs))), None, *values
    )


def sim(function, **settings):
    return xlapy.jit(function, backend="sim", **settings)


@on_all_backends
def test_ordered_callbacks_run_as_in_plain_python_also_in_loops_and_branches(backend):
    log = []
    note = noting(log)

    def function(x):
        def step(total, y):
            note(y)
            note(y)
            xlapy.cond(y > 0, lambda: note(total), lambda: None)
            return total + xlapy.io_callback(lambda: np.float32(len(log)), y), None

        note()
        total, _ = xlapy.scan(step, x[0], x)
        xlapy.scan(lambda c, _: (c, note(7)), None, length=18)
        xlapy.while_loop(lambda n: n < total, lambda n: (note(n), n + 9)[1], x[1])
        return x

    function(x := whole(5))
    expected, compiled = log[:], xlapy.jit(function, backend=backend)
    for _ in range(2):
        log.clear()
        compiled(x)
        assert log == expected


@on_all_backends
def test_a_pure_callback_takes_and_gives_containers_of_any_type(backend):
    def host(pair, *, scale):
        return {"z": pair[0][::-1] * scale, "narrow": pair[1].T, "none": pair[1][:0], "number": 3}

    def function(z, narrow):
        like = {"z": z, "narrow": narrow.T, "none": narrow[:0], "number": np.int8(0)}
        xlapy.pure_callback(pytest.fail, z, "nothing reads this")
        return xlapy.pure_callback(host, like, (z, narrow), scale=1j)

    z, narrow = np.complex64([1 + 2j, 3]), whole(2, 3, dtype=ml_dtypes.int4)
    got = xlapy.jit(function, backend=backend)(z, narrow).values()
    assert_same(map(np.asarray, got), [z[::-1] * 1j, narrow.T, narrow[:0], np.int8(3)])


@on_all_backends
def test_an_exception_reaches_the_caller_and_the_program_still_works(backend):
    def host(x):
        return x + np.int32(6 // int(x))

    def function(x):
        return xlapy.scan(lambda y, _: (xlapy.pure_callback(host, y, y), None), x, length=2)[0]

    compiled = xlapy.jit(function, backend=backend, donate_argnums=0)
    with pytest.raises(ZeroDivisionError):
        compiled(donated := xlapy.device_put(np.int32(0), backend))
    with pytest.raises(XlapyError, match="donated"):
        compiled.executable(np.int32(0))(donated)
    assert compiled(np.int32(1)) == 7


@on_all_backends
def test_the_three_kinds_of_jax(backend, capsys):
    log = []

    def function(x):
        def step(y, i):
            io_callback(lambda i: log.append(int(i)), None, i, ordered=True)
            jax.debug.print("{} {}", i, y, ordered=True)
            return jax.pure_callback(np.square, y, y), None

        jax.debug.print("unread")
        return jax.lax.scan(step, x, np.arange(2))[0]

    assert xlapy.from_jax(function, backend=backend, donate_argnums=0)(np.float32(3)) == 81
    printed = capsys.readouterr().out
    assert (log, printed.replace("unread\n", "", 1)) == ([0, 1], "0 3.0\n1 9.0\n")
    assert "unread" in printed


def test_the_effects_of_an_inlined_jax_function_keep_their_place(capsys):
    inner = xlapy.from_jax(lambda x: jax.debug.print("second {}", x))

    def function(x):
        xlapy.debug_print("first {}", np.cumsum(x)[-1])
        inner(x)
        xlapy.debug_print("third")

    assert sim(function)(np.int32([1, 2])) is None
    assert capsys.readouterr().out == "first 3\nsecond [1 2]\nthird\n"


def test_empty_arrays_take_no_effect_with_them(capsys):
    def function(x):
        jax.debug.print("{}", x)
        return io_callback(lambda y: (print("called"), y)[1], x, x)

    assert xlapy.from_jax(function, backend="sim")(whole(0)).shape == (0,)
    assert sorted(capsys.readouterr().out.split()) == ["[]", "called"]


def test_a_text_needs_its_functions_and_no_cache_keeps_them():
    x = whole(3)
    text = lowered(lambda x: jax.pure_callback(np.sin, x, x), x)
    with pytest.raises(XlapyError, match="with_callbacks"):
        xlapy.compile(text, "sim")
    with pytest.raises(XlapyError, match="none of the 0 functions"):
        xlapy.with_callbacks(text, [])
    for function in np.negative, np.square:
        module = xlapy.with_callbacks(text, [lambda y, f=function: [f(y)]])
        np.testing.assert_array_equal(xlapy.compile(module, "sim")(x), function(x))


def test_a_gradient_does_not_print_again(capsys):
    def shown(y):
        xlapy.debug_print("{:.0f}", y)
        return y * y

    def function(x):
        def step(y, _):
            return xlapy.cond(y < 10, shown, np.negative, y) * y, None

        return xlapy.scan(step, shown(x), length=2)[0]

    assert sim(xlapy.grad(function))(2.0) == -12 * 2.0**11
    assert capsys.readouterr().out == "2\n4\n"


def test_vmap_calls_once_for_each_member():
    log = []

    def function(x):
        noting(log)(x[0])
        return xlapy.pure_callback(np.sort, x, x)

    np.testing.assert_array_equal(sim(xlapy.vmap(function))(x := whole(3, 4)), np.sort(x))
    assert log == x[:, :1].tolist()


def test_a_callback_does_not_see_the_values_after_a_failed_check():
    log = []
    with pytest.raises(XlapyError, match="out of"):
        sim(lambda x, i: noting(log)(x[i]))(whole(3), np.int32(5))
    assert not log


def _read(y):
    return xlapy.io_callback(abs, y, xlapy.stop_gradient(y))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: xlapy.pure_callback(np.float64, x, x), r"returned float64.*promised f32\[2\]"),
        (lambda x: xlapy.pure_callback(np.sum, x, x), r"shape \(\) where it promised f32\[2\]"),
        (lambda x: xlapy.pure_callback(np.abs, (x, x), x), "not nested as promised"),
        (lambda x: xlapy.pure_callback(np.abs, "f32", x), "described by arrays"),
        (xlapy.grad(lambda x: xlapy.pure_callback(np.abs, x, x).sum()), "stop_gradient"),
        (xlapy.vmap(lambda y: xlapy.cond(y > 0, _read, abs, y)), "too often"),
        (lambda x: xlapy.while_loop(lambda y: _read(y) < 3, np.exp, x[0]), "too often"),
        (
            xlapy.grad(lambda x: xlapy.scan(lambda y, z: (y * _read(z), None), x[0], x)[0]),
            "too often",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(function, message):
    with pytest.raises(XlapyError, match=message):
        sim(function)(whole(2))


def test_a_callback_may_call_another_program_but_not_its_own():
    inner = sim(np.negative)
    outer = sim(lambda x: xlapy.pure_callback(lambda y: inner(y) if y > 0 else outer(y), x, x))
    assert outer(np.float32(2)) == -2
    with pytest.raises(XlapyError, match="cannot call the program"):
        outer(np.float32(-2))
