"""Gradients, batching and control flow, against finite differences, Python's loops and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax import lax
from numpy_cases import (
    CASES,
    arrays_for,
    assert_agree,
    function_of,
    in_numpy,
    share_of_examples,
    traced,
)
from support import lowered, normal, on_compiled_backends
from test_frontend_functions import ELEMENTWISE, by_name, seeds

import xlapy
from xlapy import cond, grad, scan, value_and_grad, vmap, while_loop
from xlapy.frontend import trees
from xlapy.hlo import ops


def doubles(*dims, seed=0):
    return normal(*dims, dtype=float, seed=seed)


def on_host(function):
    return lambda **arrays: trees.map_leaves(np.asarray, function(**arrays))


def weighted_sum(result):
    """A real number that depends on every finite float of a result."""
    total = 0.0
    for y in trees.flatten(result)[0]:
        if hasattr(y, "dtype") and y.dtype.kind in "fc":
            y = np.where(abs(y) < np.inf, y, 0)
            total = total + (y.real * doubles(*y.shape) + y.imag * doubles(*y.shape, seed=1)).sum()
    return total


def check_gradient(function, arrays, step=1e-6, tolerance=1e-6, reference=None):
    """Compares the slope in a random direction with a central difference."""
    floats = {name: x for name, x in arrays.items() if x.dtype.kind in "fc"}

    def loss(floats, others, function=function):
        return weighted_sum(function(**others | floats))

    gradient = traced(grad(loss))(floats, arrays)
    rng, moves = np.random.default_rng(0), {}
    for name, x in floats.items():
        moves[name] = rng.normal(size=x.shape) + (
            1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else 0
        )
    high, low = (
        in_numpy(
            loss, {n: x + h * moves[n] for n, x in floats.items()}, arrays, reference or function
        )
        for h in (step, -step)
    )
    slope = sum((np.asarray(gradient[name]) * move).real.sum() for name, move in moves.items())
    assert slope == pytest.approx((high - low) / (2 * step), rel=tolerance, abs=tolerance)


def check_batching(function, members, mapped, reference=None):
    """`members` are the keywords of several calls. Those that are not `mapped` are the first's."""
    shared = {name: x for name, x in members[0].items() if name not in mapped}
    stacked = {name: np.stack([member[name] for member in members]) for name in mapped}
    got = traced(vmap(lambda own, shared: function(**own, **shared), (0, None)))(stacked, shared)
    results = [in_numpy(reference or function, **member | shared) for member in members]
    assert_agree(got, trees.map_leaves(lambda *ys: np.stack(ys), *results), ulps=256)


@pytest.mark.parametrize(
    "ufunc", [u for u in ELEMENTWISE if "d" in str([t[-1] for t in u.types])], ids=by_name
)
@share_of_examples(40)
@given(seeds)
def test_the_gradient_of_a_ufunc_is_its_slope(ufunc, seed):
    rng = np.random.default_rng(seed)
    inputs = [np.append(rng.uniform(0.1, 0.9, 6), rng.normal(0, 2, 12)) for _ in range(ufunc.nin)]
    if ufunc is np.ldexp:
        inputs[1] = inputs[1].astype(int)
    is_defined = np.isfinite(np.atleast_2d(in_numpy(ufunc, *inputs))).all(0)
    arrays = {name: x[is_defined] for name, x in zip("xy", inputs, strict=False)}
    if ufunc is np.nextafter:  # It is made of bits, and has no gradient.
        assert not np.asarray(traced(grad(lambda x, y: ufunc(x, y).sum()))(*inputs)).any()
    else:
        check_gradient(lambda **named: ufunc(*named.values()), arrays, 1e-7, 1e-5)


@pytest.mark.parametrize("case", CASES)
@share_of_examples(40)
@given(seeds)
def test_a_function_has_its_slope_for_a_gradient_and_maps_like_a_loop(case, seed):
    rng = np.random.default_rng([seed, *case.encode()])
    dims, dtype = tuple(rng.integers(2, 5, 3).tolist()), "float64"
    (function, first), (_, second) = (
        function_of(case, arrays_for(dtype, dims, [seed, n])) for n in range(2)
    )
    if "complex64" not in case and "a, 4)" not in case:  # Too coarse, and a step at each edge.
        check_gradient(function, first)
    check_batching(
        function, [first, second], rng.permutation(list(first))[: rng.integers(len(first)) + 1]
    )


def test_complex_gradients_are_slopes():
    def function(a, x, v):
        return (
            np.exp(a) * x / v,
            abs(a),
            np.sign(v),
            np.fft.ifft(a @ x.T),
            a.conj().cumsum(1),
            x.prod(0),
        )

    arrays = arrays_for("complex128", (2, 3, 4), 0)
    check_gradient(function, {name: arrays[name] for name in "axv"})


def test_corners_have_jaxs_gradients():
    def function(xp, x):
        at_corners = (
            xp.maximum(x, 0) + abs(x) + xp.clip(x, -1, 2) + x**0 + x**2 + xp.logaddexp(x, 0)
        )
        return (
            at_corners.sum() + x.max() + x.prod() + xp.cumprod(x).sum() + (x[0] ** x[1:]).sum() * 0
        )

    x = np.float32([0, 2, 2, 1, 0.5])
    assert_agree(
        traced(grad(lambda x: function(np, x)))(x), jax.jit(jax.grad(lambda x: function(jnp, x)))(x)
    )


def test_what_a_mask_leaves_out_puts_no_nan_into_a_gradient():
    gradient = traced(grad(lambda x, w: (w * np.sqrt(x[x > 0] - 0.5 * x[x > 0])).sum(), (0, 1)))
    assert_agree(gradient(np.array([-1.0, 0, 2]), np.float64(4)), (np.array([0.0, 0, 1]), 1.0))


def test_a_branch_that_a_member_does_not_take_puts_no_nan_into_its_gradient():
    def loss(x, w):
        return vmap(lambda y: cond(y > 0, lambda: w * np.sqrt(y), lambda: y))(x).sum()

    got = traced(grad(loss, (0, 1)))(np.array([-1.0, 4]), np.float64(8))
    assert_agree(got, (np.array([1.0, 2]), 2.0))


def test_argnums_aux_containers_and_stop_gradient():
    def loss(params, x, scale, *, shift):
        y = params["w"] * x * xlapy.stop_gradient(params["b"][0]) + shift
        return scale * y.sum(), {"y": y, "note": "text"}

    params, x = {"w": doubles(3), "b": (2.0, None)}, doubles(3, seed=1)
    (value, aux), (to_params, to_scale) = traced(value_and_grad(loss, (0, 2), has_aux=True))(
        params, x, 3.0, shift=1
    )
    y = params["w"] * x * 2 + 1
    assert (aux.pop("note"), to_params["b"][1]) == ("text", None)
    assert_agree([value, aux, to_params, to_scale], [3 * y.sum(), y, 0.0, 6 * x, y.sum()])


def test_an_argument_is_differentiated_apart_from_the_same_array_in_a_closure():
    function = traced(lambda x: grad(lambda y: grad(lambda z: x * y * z * z)(y))(x))
    assert_agree(function(3.0), 36.0)


def recurrent(w, xs, h):
    def step(carry, x):
        h, count = carry["h"], carry["count"]
        h = cond(x.sum() > 0, lambda h: np.tanh(h @ w + x), lambda h: np.sin(h) * x, h)
        inner, _ = scan(lambda c, y: (c * y + 1, None), 0, h, reverse=True)
        return {"count": count + 1, "h": h}, (h * count, inner)

    return scan(step, {"h": h, "count": 1}, xs)


def counted(w, xs, h):
    def body(state):
        i, h = state
        h[i % 3] += xs[i] @ w @ h
        return i + 1, np.cos(h)

    return while_loop(lambda state: state[0] < len(xs), body, (0, h))[1]


def loop_arrays(seed):
    return {
        "w": doubles(3, 3, seed=seed),
        "xs": doubles(5, 3, seed=seed),
        "h": doubles(3, seed=seed),
    }


@pytest.mark.parametrize("function", [recurrent, counted])
def test_control_flow_agrees_with_python_and_composes(function):
    arrays = loop_arrays(0)

    def gradient(**arrays):
        return grad(lambda arrays: weighted_sum(function(**arrays)))(arrays)

    assert_agree(traced(function)(**arrays), function(**arrays))
    check_gradient(function, arrays)
    first = on_host(traced(gradient))
    check_gradient(gradient, arrays, reference=first)
    for mapped in ["xs"], ["w", "h"]:
        check_batching(function, [arrays, loop_arrays(1)], mapped)
    check_batching(gradient, [arrays, loop_arrays(1)], ["xs"], reference=first)
    check_gradient(
        lambda w, xs, h: vmap(function, (None, 0, None))(w, np.stack([xs, -xs]), h),
        arrays,
        reference=lambda w, xs, h: trees.map_leaves(
            lambda *ys: np.stack(ys), function(w, xs, h), function(w, -xs, h)
        ),
    )


@on_compiled_backends
def test_the_gradient_of_a_scan_compiles(backend):
    def loss(w, xs):
        return scan(lambda h, x: (np.tanh(h * w + x), h), xs[0], xs)[1].sum()

    w, xs = doubles(4), doubles(6, 4)
    assert_agree(traced(grad(loss), backend)(w, xs), traced(grad(loss))(w, xs))


def test_the_gradient_of_a_scan_keeps_one_state_a_step_and_does_no_work_on_whole_inputs():
    def loss(w, xs):
        return scan(lambda h, x: (np.tanh(h @ w + x), h), xs[0], xs)[1].sum()

    module = xlapy.jit(grad(loss, (0, 1))).lower(normal(8, 8), normal(1000, 8))
    loops = [x for x in module.entry.graph if isinstance(x.op, ops.While)]
    large = [
        x for loop in loops for x in loop.op.body.graph if 1000 in getattr(x.shape, "dims", ())
    ]
    assert {x.array.dims for x in large} == {(1000, 8)}
    assert {x.op.opcode for x in large} == {"get-tuple-element", "dynamic-update-slice"}


def test_a_loop_does_not_carry_what_nothing_needs():
    def last(library, xs):
        (total, _), _ = library.scan(lambda c, x: ((c[0] + x, c[1] * x), x * 2), (xs[0], xs[1]), xs)
        return total

    xs = normal(9, 2)
    for function in (
        traced(lambda xs: last(xlapy, xs)),
        xlapy.from_jax(lambda xs: last(lax, xs), backend="interpreter"),
    ):
        assert "multiply" not in str(function.lower(xs))
        assert_agree(function(xs), xs[0] + xs.sum(0))


def test_each_member_of_a_batch_takes_its_own_number_of_steps():
    def collatz(n):
        step = lambda s: (cond(s[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, s[0]), s[1] + 1)  # noqa: E731
        return while_loop(lambda s: s[0] > 1, step, (n, 0))[1]

    assert_agree(
        traced(vmap(collatz))(np.arange(1, 9)), np.array([collatz(n) for n in range(1, 9)])
    )


def test_a_python_number_in_a_state_or_a_branch_takes_the_arrays_type():
    def function(xs):
        total, ys = scan(lambda c, x: (c + x, cond(x > 0, lambda: x, lambda: 0)), 0, xs)
        return (
            total,
            ys,
            scan(lambda c, _: (c * 2, c), 1.0, length=3)[1],
            scan(lambda c, x: (c, x), (), xs[:0])[1],
        )

    xs = normal(4)
    assert_agree(traced(function)(xs), [xs.sum(), np.maximum(xs, 0), np.array([1.0, 2, 4]), xs[:0]])


def test_axes_may_be_anywhere_and_nested():
    def function(p, y, *, z):
        return {"sum": p["a"] + p["b"] + y + z, "same": p["b"]}

    a, b, y, z = doubles(3, 5), doubles(3), doubles(5, 3), doubles(5)
    mapped = vmap(function, [{"b": None, "a": -1}, 0], {"same": None, "sum": 1})
    assert_agree(
        traced(mapped)({"a": a, "b": b}, y, z=z), {"sum": a + b[:, None] + y.T + z, "same": b}
    )
    assert_agree(traced(vmap(vmap(np.multiply, (None, 0)), (0, None)))(b, z), np.outer(b, z))


def convolution(x, w, **options):
    return lax.conv_general_dilated(x, w, (2, 1), [(2, 0), (-1, 3)], (1, 2), (2, 1), **options)


def pooled(x, initial, combine, **options):
    return lax.reduce_window(
        x, initial, combine, (1, 2, 3, 2), (1, 1, 2, 1), [(0, 0), (1, 0), (1, 2), (0, 0)], **options
    )


INDICES = np.array([3, 0, 3, 9, -2])
JAX_FUNCTIONS = {
    "convolution": lambda x, w: convolution(x, w),
    "feature groups": lambda x, w: convolution(x, w[:, :2], feature_group_count=2),
    "batch groups": lambda x, w: convolution(x, w, batch_group_count=2),
    "labels": lambda x, w: convolution(x[..., :3], w.T[..., :3, :], dimension_numbers=("NHWC", "HWIO", "CNWH")),
    "pooling": lambda x, w: pooled(x, -np.inf, lax.max) + pooled(x, 0.0, lax.add),
    "dilated pooling": lambda x, w: pooled(x, 0.0, lax.add, base_dilation=(1, 2, 1, 1), window_dilation=(1, 1, 2, 1)),
    "running": lambda x, w: lax.cummax(x, 2, reverse=True) + lax.cumlogsumexp(x, 3) + lax.cumsum(x, 1, True),
    "scatter": lambda x, w: x.at[0, INDICES].add(x[1, 0]).at[1, INDICES[1:]].set(x[0]).at[:, 2, INDICES].max(x[0, 0]),
    "gather": lambda x, w: (x.at[:, INDICES, INDICES[::-1]].get(mode="clip"), lax.top_k(w, 2)[0]),
    "windows": lambda x, w: lax.dynamic_update_slice(x, lax.dynamic_slice(w, (x[0, 0, 0].argmax(),) * 4, (1, 2, 2, 2)), (w.argmax() % 2,) * 4),
    "padding": lambda x, w: lax.clamp(w[0, 0, 0, 0], lax.pad(x, w[1, 1, 1, 1], [(0, 0, 0), (-1, 2, 1), (1, -2, 0), (0, 0, 2)]), 1.0),
    "sort": lambda x, w: lax.sort((x, x[::-1] * 2), 2),
    "triangular": lambda x, w: jax.scipy.linalg.solve_triangular(x[0, :, :4, 0] + 5 * np.eye(4), w[0, ..., 0], trans=1),
    "switch": lambda x, w: lax.switch(w.argmax() % 3, [jnp.sin, lambda x: x * w[0, 0, 0, 0], jnp.exp], x),
    "scan": lambda x, w: lax.scan(lambda c, y: (jnp.sin(c * y + w[0, 0, 0, 0]), c), x[0, 0], x[1], reverse=True),
}  # fmt: skip


@pytest.mark.parametrize("name", JAX_FUNCTIONS)
def test_parsed_hlo_is_differentiated_twice_and_batched(name):
    def arrays(seed):
        return {"x": doubles(2, 4, 5, 6, seed=seed), "w": doubles(6, 4, 2, 3, seed=seed)}

    with jax.enable_x64():
        module = xlapy.parse(lowered(JAX_FUNCTIONS[name], *arrays(0).values()))
    inlined, executable = xlapy.jit(module), xlapy.compile(module, "interpreter")
    reference = on_host(lambda x, w: executable(x, w))

    def gradient(x, w):
        return grad(lambda x, w: weighted_sum(trees.map_leaves(np.sin, inlined(x, w))), (0, 1))(
            x, w
        )

    check_gradient(lambda x, w: inlined(x, w), arrays(0), reference=reference)
    check_gradient(gradient, arrays(0), tolerance=1e-5, reference=on_host(traced(gradient)))
    for mapped in "x", "w":
        check_batching(lambda x, w: inlined(x, w), [arrays(0), arrays(1)], [mapped], reference)


def test_a_module_goes_straight_to_grad():
    text = "ENTRY e { x = f32[] parameter(0) y = f32[] parameter(1) s = f32[] sine(x) z = f32[] multiply(s, y) }"
    assert_agree(traced(grad(xlapy.parse(text)))(np.float32(1), 2.0), np.float32(2 * np.cos(1)))


def test_random_numbers_are_jaxs_in_numpy_under_jit_and_under_vmap():
    def draws(random, key):
        first, second, third = random.split(random.fold_in(key, 7), 3)
        return (
            random.bits(first, (2, 3)),
            random.uniform(second, (5,)),
            random.normal(third, (99,)),
            random.bernoulli(key, 0.3, (20,)),
        )

    def ours(seed):
        return draws(xlapy.random, xlapy.random.key(seed))

    theirs = jax.jit(lambda seed: draws(jax.random, jax.random.PRNGKey(seed)))
    expected = [theirs(seed) for seed in (3, 4)]
    for got in ours(3), traced(ours)(3):
        assert_agree(got, expected[0])
    assert_agree(
        traced(vmap(ours))(np.array([3, 4])), jax.tree.map(lambda *ys: np.stack(ys), *expected)
    )


def test_random_integers_are_even_and_a_dropout_mask_is_never_stored():
    counts = np.bincount(xlapy.random.integers(xlapy.random.key(0), -2, 3, 5000) + 2)
    assert len(counts) == 5
    assert abs(counts - 1000).max() < 4 * 1000**0.5
    dropout = traced(lambda key, x: x * xlapy.random.bernoulli(key, 0.9, x.shape), "sim")
    assert (
        dropout.executable(xlapy.random.key(0), normal(64, 512)).program.temporary_bytes < 64 * 512
    )
