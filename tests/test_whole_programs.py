"""What spares a program of many small steps its launches: sharing them, and loading ahead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, check, lowered, normal, on_gpus, whole

import xlapy
from xlapy.errors import KernelFaultError

BF16 = jnp.bfloat16


def before_the_wait(kernel):
    return kernel.source.partition("):\n")[2].partition("wait_for_earlier_kernels")[0]


@on_gpus
def test_an_optimiser_step_over_many_arrays_takes_few_launches(backend):
    def step(weights, gradients):
        norm = jnp.sqrt(sum((g * g).sum() for g in gradients))
        return [w - g / norm for w, g in zip(weights, gradients, strict=True)]

    arrays = [normal(*dims, seed=n) for n in range(4) for dims in [(3,), (5, 70), (2000,), ()]]
    text = lowered(step, arrays, arrays, donate_argnums=0)
    together = check(text, *arrays * 2, backend=backend, tolerance=1e-6)
    apart = xlapy.compile(text, backend, xlapy.Options(disable=["horizontal_fusion"]))
    assert 3 * len(together.kernels) <= len(apart.kernels)


@on_gpus
def test_tasks_of_all_kinds_share_a_launch(backend):
    def several(a, b, c, d, at):
        best = (b.argmax(1), c.argmin(1))  # Each has a helper function.
        return *best, a.T + 1, lax.dynamic_update_slice(d, a[0], (at,)), a.astype(np.int8)[:2]

    arguments = whole(40, 24), whole(7, 600), whole(9, 500), whole(300), np.int32(290)
    executable = check(lowered(several, *arguments, donate_argnums=3), *arguments, backend=backend)
    assert any(kernel.name == "side_by_side" for kernel in executable.kernels)


def test_an_edited_kernel_keeps_its_own_launch():
    text = lowered(lambda x, y: (x + 1, y * 2), x := whole(8), y := whole(300))
    apart = xlapy.compile(text, "sim", xlapy.Options(disable=["horizontal_fusion"]))
    kernel = next(kernel for kernel in apart.kernels if "f32(1.0)" in kernel.source)
    edits = {kernel.name: kernel.source.replace("f32(1.0)", "f32(5.0)")}
    assert_same(
        list(map(np.asarray, xlapy.compile(text, "sim", xlapy.Options(edits=edits))(x, y))),
        [x + 5, y * 2],
    )


def decode(cache, x, w_in, w_out, at):
    """One layer's step, with the cache donated."""
    wide = x.astype(np.float32)
    q, new = jnp.split((wide / jnp.linalg.norm(wide)).astype(BF16) @ w_in, 2, -1)
    cache = lax.dynamic_update_slice(cache, new.reshape(1, 4, 64), (at, 0, 0))
    scores = jnp.einsum("hd,khd->hk", q.reshape(4, 64), cache).astype(np.float32)
    weights = jax.nn.softmax(jnp.where(jnp.arange(len(cache)) <= at, scores / 8, -1e30))
    return cache, jnp.einsum("hk,khd->hd", weights.astype(BF16), cache).reshape(1, -1) @ w_out


DECODE = [normal(*dims, dtype=BF16) for dims in [(512, 4, 64), (1, 384), (384, 512), (256, 768)]]


@on_gpus
@pytest.mark.parametrize("at", [0, 300, 900])
def test_a_decode_step_loads_ahead_and_updates_its_cache_last(backend, at):
    text = lowered(decode, *DECODE, np.int32(0), donate_argnums=0)
    *products, last = check(text, *DECODE, np.int32(at), backend=backend, tolerance=2e-2).kernels
    assert last.name.startswith("update") or products[-1].name.startswith("update")
    assert len(products) == 4  # The norm and the softmax have no kernels of their own.
    assert any("load(w_out" in before_the_wait(kernel) for kernel in (*products, last))


def test_what_an_earlier_kernel_writes_is_not_loaded_ahead():
    def program(w, x):
        w = jnp.sort(w, 0)
        return w, x @ w

    w, x = whole(256, 64, dtype=BF16), whole(1, 256, dtype=BF16)
    product = check(lowered(program, w, x, donate_argnums=0), w, x).kernels[-1]
    loaded = [line for line in before_the_wait(product).splitlines() if "load(" in line]
    assert all("load(x" in line for line in loaded)


def test_the_simulator_finds_a_load_that_does_not_wait():
    text = lowered(decode, *DECODE, np.int32(0), donate_argnums=0)
    kernel = xlapy.compile(text, "sim").kernels[1]
    edits = {kernel.name: kernel.source.replace("wait_for_earlier_kernels()", "pass")}
    with pytest.raises(KernelFaultError, match="an earlier kernel may still use"):
        check(text, *DECODE, np.int32(3), edits=edits)


@on_gpus
@pytest.mark.parametrize("limit", [0, 1, 2, 3, 4, 5, 9])
def test_steps_after_the_last_leave_the_state_as_it_is(backend, limit):
    def program(x, limit):
        def step(state):
            return state[0] + 1, state[1][::-1] * 3 + state[0]

        return lax.while_loop(lambda state: state[0] < limit, step, (0, x))

    arguments = whole(70, dtype=np.int32), np.int32(limit)
    check(lowered(program, *arguments), *arguments, backend=backend, disable=["fuse_loops"])


@on_gpus
def test_rsqrt_keeps_subnormals_unless_a_sum_rules_them_out(backend):
    x = np.float32([1e-40, -1e-30, 0, 4, np.inf, np.nan, -1e-5, -9.99999e-6])
    text = lowered(lambda x: (lax.rsqrt(x + 1e-5), lax.rsqrt(x + 1e-37), lax.rsqrt(x)), x)
    executable = xlapy.compile(text, backend)
    assert executable.kernels[0].source.count("rsqrt_of_normal(") == 1
    for got, added in zip(executable(x), np.float32([1e-5, 1e-37, 0]), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, 1 / np.sqrt(np.float64(x + added)), rtol=3e-7)
