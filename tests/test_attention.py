"""Fused attention. Masks must mean what the program says, whatever tiles are skipped."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support import HAS_GPU, assert_same, lowered, normal, on_compiled_backends, run

import xlapy
from xlapy.device import A100
from xlapy.hlo.shape import flatten
from xlapy.passes.fusion.planner import Planner
from xlapy.runtime.backends import Cuda

BF16 = ml_dtypes.bfloat16
TOLERANCES = {BF16: 2e-2, np.float16: 3e-3, np.float32: 2e-5}
LOWEST = float(np.finfo(np.float32).min)


@pytest.fixture(autouse=True, scope="module")
def nests_are_cheap():
    """So that they are taken for problems that are too small to deserve them."""
    price = Planner.price

    def biased(planner, region, plan):
        estimate = price(planner, region, plan)
        return replace(estimate, seconds=estimate.seconds / (1 + 9 * (plan.schedule == "nested")))

    with mock.patch.object(Planner, "price", biased):
        yield


def check(function, *arrays, backend="sim", tolerance=None, **options):
    """Compares with the interpreter, and returns the kernels."""
    text = lowered(function, *arrays, platform="cuda")
    executable = xlapy.compile(text, backend, xlapy.Options(autotune_seconds=0, **options))
    got = [np.asarray(x) for x in flatten(executable(*arrays))]
    expected = run(text, *arrays, backend="interpreter")
    assert_same(got, expected, tolerance or TOLERANCES[arrays[0].dtype.type])
    return executable.kernels


def nests(kernels):
    return sum(kernel.name.startswith("nested") for kernel in kernels)


def inputs(queries, keys, depth, dtype=BF16, heads=2):
    sizes = queries, keys, keys
    return [normal(heads, n, depth, dtype=dtype, seed=seed) for seed, n in enumerate(sizes)]


def attention(q, k, v, before=lambda s: s, after=lambda p: p):
    scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type="f4") / q.shape[-1] ** 0.5
    return jnp.einsum("hqk,hkd->hqd", after(jax.nn.softmax(before(scores))).astype(v.dtype), v)


def offsets(scores):
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])


MASKS = {
    "causal": lambda s, numbers: offsets(s) >= 0,
    "strictly causal": lambda s, numbers: offsets(s) > 70,
    "tril": lambda s, numbers: jnp.tril(jnp.ones(s.shape[-2:], bool)),
    "window": lambda s, numbers: abs(offsets(s)) < 20,
    "reversed": lambda s, numbers: ~(offsets(s) > -65),
    "left padding": lambda s, numbers: (offsets(s) >= 0) & (numbers[:, None, : s.shape[-1]] > 1),
    "length": lambda s, numbers: jnp.arange(s.shape[-1]) < 70 * numbers[:, -1:, None] - 140,
    "segments": lambda s, n: n[:, : s.shape[-2], None] == n[:, None, : s.shape[-1]],
    "stripes": lambda s, numbers: (offsets(s) % 3 == 0) | (offsets(s) + (2**31 - 100) < 0),
}


@pytest.mark.slow
@on_compiled_backends
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_any_mask_fill_and_shape(backend, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    queries, keys, depth = draw(130, 64, 1, 200), draw(260, 128, 70, 17), draw(64, 16, 72)
    mask, fill, dtype = (
        draw(*MASKS),
        draw(-1e30, -np.inf, LOWEST, -1e4, -3.0, 0.0),
        draw(*TOLERANCES),
    )
    is_negated, keeps_zeros = draw(False, True), draw(False, False, True)
    numbers = np.sort(np.random.default_rng(keys).integers(0, [[5], [2]], (2, 260)), 1).astype("i4")
    note(f"{queries} x {keys} x {depth}, {mask}, {fill}, {dtype}")

    def masked(q, k, v, numbers):
        keep = MASKS[mask](np.empty((2, queries, keys)), numbers)
        return attention(
            q,
            k,
            v,
            lambda s: jnp.where(~keep, fill, s) if is_negated else jnp.where(keep, s, fill),
            lambda p: jnp.where(keep, p, 0) if keeps_zeros else p,
        )

    assert nests(check(masked, *inputs(queries, keys, depth, dtype), numbers, backend=backend)) == 1


@on_compiled_backends
@pytest.mark.parametrize("fill", [-np.inf, -1e30])
def test_scores_that_are_not_finite_or_lie_below_the_fill(backend, fill):
    q, k, v = inputs(192, 256, 64)
    bias = np.zeros((2, 192, 256), BF16)
    bias[0, 3], bias[0, 70, :64], bias[1, 150], bias[1, 4, 2], bias[1, 90, 7] = (
        -np.inf,
        -np.inf,
        -1e35,
        np.inf,
        np.nan,
    )
    k[:, 200:] = np.nan  # A select hides this. A product would not.

    def biased(q, k, v, bias):
        return attention(q, k, v, lambda s: jnp.where(offsets(s) >= 0, s + bias, fill))

    (kernel,) = check(biased, q, k, v, bias, backend=backend)
    assert "kinds" in kernel.source


def test_a_masked_tile_is_not_read():
    q, k, v = inputs(128, 512, 64)
    v[:, 128:] = np.nan

    def causal(q, k, v):
        return attention(q, k, v, lambda s: jnp.where(offsets(s) >= 0, s, -1e30))

    assert np.isfinite(run(lowered(causal, q, k, v), q, k, v)[0]).all()


BETWEEN = {
    "soft cap": (lambda s: 5 * jnp.tanh(s / 5), lambda p: p, 1),
    "alibi": (lambda s: s - abs(offsets(s)) * jnp.array([0.5, 0.1])[:, None, None], lambda p: p, 1),
    "product with a mask": (lambda s: s * (offsets(s) >= 0), lambda p: p, 1),
    "added mask": (lambda s: s + jnp.where(offsets(s) >= 5, 0, -1e9), lambda p: p, 1),
    "dropout": (lambda s: s, lambda p: jnp.where(offsets(p) % 5 > 0, p / 0.8, 0), 1),
    "clipped": (lambda s: s, lambda p: jnp.clip(1.1 * p - 0.01, 0, 1), 2),
    "squared": (lambda s: s, lambda p: p * p, 2),
}


@on_compiled_backends
@pytest.mark.parametrize("name", BETWEEN)
def test_the_code_between_the_products_is_the_programs(backend, name):
    before, after, sweeps = BETWEEN[name]
    function = partial(attention, before=before, after=after)
    assert nests(check(lambda *x: function(*x), *inputs(100, 200, 32), backend=backend)) == sweeps


@pytest.mark.slow
@on_compiled_backends
@pytest.mark.parametrize("depth, dtype", [(128, BF16), (256, np.float16), (96, np.float32)])
@pytest.mark.parametrize("groups", [1, 4])
def test_the_library_function_with_grouped_queries(backend, depth, dtype, groups):
    q, k, v = (
        normal(1, 80, n, depth, dtype=dtype, seed=s) for s, n in enumerate([2 * groups, 2, 2])
    )
    function = partial(jax.nn.dot_product_attention, is_causal=True)
    kernels = check(lambda *x: function(*x), q, k, v, backend=backend, tolerance=2e-2, tf32=True)
    assert nests(kernels) == 1


@on_compiled_backends
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data())
def test_any_layout_and_normalising_afterwards(backend, data):
    sizes = {"h": 2, "q": 72, "k": 136, "d": 64, "e": 40}
    q, k, v, s, out = (
        "".join(data.draw(st.permutations(x))) for x in ("hqd", "hkd", "hke", "hqk", "hqe")
    )
    note(f"{q},{k}->{s}; {v}->{out}")

    def late(a, b, c):
        scores = jnp.einsum(f"{k},{q}->{s}", b, a).astype("f4") / 8
        weights = jnp.exp(scores - scores.max(s.index("k"), keepdims=True))
        total = jnp.einsum(f"{s}->hq", weights)[..., None]
        result = jnp.einsum(f"{s},{v}->hqe", weights.astype(c.dtype), c) / total
        return jnp.einsum(f"hqe->{out}", result)

    arrays = (normal(*map(sizes.get, axes), dtype=BF16, seed=n) for n, axes in enumerate((q, k, v)))
    assert nests(check(late, *arrays, backend=backend)) == 1


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda s: jnp.exp(s - s.max(-2, keepdims=True)),
        lambda s: jnp.exp(s - (2 * s).max(-1, keepdims=True)),
        lambda s: jnp.exp(s - s.max(-1)[:, None]),
        lambda s: jnp.exp(s - s.max(-1, keepdims=True, initial=1)),
        lambda s: jax.nn.softmax(s) + jax.nn.softmax(s).swapaxes(1, 2),
        lambda s: jax.nn.softmax(s, 0),
        lambda s: s - s.max(-1, keepdims=True),
    ],
)
def test_what_only_looks_like_attention_keeps_its_meaning(lookalike):
    check(
        lambda q, k, v: lookalike(q @ k.swapaxes(1, 2) / 8) @ v, *inputs(136, 136, 32, np.float32)
    )


@pytest.mark.parametrize(
    "backend, mask, fill",
    [
        ("sim", "strictly causal", -1e30),
        ("cpu", "window", -np.inf),
        *[("cuda", "strictly causal", -1e30), ("cuda", "window", -np.inf)] * HAS_GPU,
    ],
)
def test_the_backward_pass_recomputes_the_probabilities(backend, mask, fill):
    def both_ways(q, k, v, bias):
        def function(*x):
            return attention(*x, lambda s: jnp.where(MASKS[mask](s, None), s + bias, fill))

        out, pullback = jax.vjp(function, q, k, v)
        return out, *pullback(jnp.cos(out))

    kernels = check(both_ways, *inputs(200, 200, 64), normal(200, 200, dtype=BF16), backend=backend)
    assert nests(kernels) == 5
    assert all("kinds" in kernel.source for kernel in kernels if kernel.name.startswith("nested"))


def test_training_on_a_long_sequence_needs_linear_memory():
    def loss(q, k, v):
        out = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        return (out.astype("f4") ** 2).sum()

    arrays = [jax.ShapeDtypeStruct((1, 65_536, 16, 64), BF16)] * 3
    program = xlapy.compile(lowered(jax.grad(loss, (0, 1, 2)), *arrays), "sim").program
    assert program.temporary_bytes < 2**30


@pytest.mark.skipif(not HAS_GPU, reason="it would take days to simulate")
def test_a_long_sequence_on_cuda_agrees_with_float64_at_its_last_queries():
    def both_ways(q, k, v, cotangent):
        out, back = jax.vjp(partial(jax.nn.dot_product_attention, is_causal=True), q, k, v)
        return out, *back(cotangent)

    arrays = [normal(1, 65_536, 16, 64, dtype=BF16, seed=seed) for seed in range(4)]
    text = lowered(both_ways, *arrays, platform="cuda")
    executable = xlapy.compile(text, "cuda", xlapy.Options(autotune_seconds=0))
    assert executable.program.temporary_bytes + 8 * arrays[0].nbytes < 4 * 2**30
    got = [np.asarray(x)[0, -8:, 5] for x in executable(*arrays)]
    # Only the last queries see the last keys, so they give all four results there.
    q, k, v, cotangent = (x[0, :, 5].astype(float) for x in arrays)
    q, cotangent = q[-8:], cotangent[-8:]
    weights = np.exp(q @ k.T / 8) * np.tri(8, 65_536, 65_536 - 8)
    weights /= weights.sum(1, keepdims=True)
    pulled = cotangent @ v.T
    scores = weights * (pulled - (weights * pulled).sum(1, keepdims=True)) / 8
    expected = weights @ v, scores @ k, (scores.T @ q)[-8:], (weights.T @ cotangent)[-8:]
    assert_same(got, [x.astype(BF16) for x in expected], 3e-2)


@pytest.mark.parametrize("backend", ["sim", *["cuda"] * HAS_GPU])
@pytest.mark.parametrize("length", [0, 100, 2000])
def test_one_query_is_split_over_a_long_cache(backend, length):
    def decode(q, k, v, length):
        return attention(q, k, v, lambda s: jnp.where(jnp.arange(2100) < length, s, -1e30))

    (kernel,) = check(decode, *inputs(1, 2100, 64), np.int32(length), backend=backend)
    assert kernel.blocks >= 2 * 4


@pytest.mark.parametrize("backend", ["sim", *["cuda"] * HAS_GPU])
def test_a_gpu_without_wgmma(backend, monkeypatch):
    if backend == "cuda":  # Without its "a", a Hopper runs the code of other GPUs.
        monkeypatch.setattr(Cuda, "target", lambda self: self.device().architecture.rstrip("a"))
    function = partial(attention, before=lambda s: jnp.where(offsets(s) >= 0, s, -1e30))
    kernels = check(lambda *x: function(*x), *inputs(200, 200, 64), backend=backend, device=A100)
    assert nests(kernels) == 1
