"""Variants of attention, spelt as plain ops, that the workloads lack."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from workloads import BF16, F32, Case, Input, Tree, Workload, integers, normal, uniform


def scores_of(q: Array, k: Array) -> Array:
    wide = jnp.promote_types(q.dtype, F32)  # The reference runs in float64.
    return jnp.einsum("bhqd,bhkd->bhqk", q, k).astype(wide) * q.shape[-1] ** -0.5


def attend(q: Array, k: Array, v: Array, change: Callable[[Array], Array] = lambda s: s) -> Array:
    return jax.nn.softmax(change(scores_of(q, k))).astype(v.dtype) @ v


def behind(scores: Array) -> Array:
    """How far each key lies behind each query."""
    queries, keys = scores.shape[-2:]
    return jnp.arange(keys - queries, keys)[:, None] - jnp.arange(keys)


def causal(scores: Array) -> Array:
    return jnp.where(behind(scores) >= 0, scores, -jnp.inf)


def window(scores: Array) -> Array:
    return jnp.where((behind(scores) >= 0) & (behind(scores) < 256), scores, -1e30)


def alibi(scores: Array) -> Array:
    slopes = 2.0 ** (-8 * jnp.arange(1, scores.shape[1] + 1) / scores.shape[1])
    return causal(scores - slopes[:, None, None] * behind(scores))


def documents(q: Array, k: Array, v: Array, starts: Array) -> Array:
    number = jnp.cumsum(starts == 0, 1)[:, None]
    return attend(q, k, v, lambda s: jnp.where(number[..., None] == number[:, :, None], s, -1e9))


def decode(q: Array, k: Array, v: Array, lengths: Array) -> Array:
    keep = jnp.arange(k.shape[2]) < lengths[:, None, None, None]
    return attend(q, k, v, lambda s: jnp.where(keep, s, -jnp.inf))


def dropout(q: Array, k: Array, v: Array, noise: Array) -> Array:
    return jnp.where(noise > 0.125, jax.nn.softmax(scores_of(q, k)) / 0.875, 0).astype(v.dtype) @ v


def gradients(q: Array, k: Array, v: Array, cotangent: Array) -> tuple[Array, ...]:
    return jax.vjp(partial(attend, change=causal), q, k, v)[1](cotangent)


def variant(
    name: str,
    function: Callable[..., Tree],
    sizes: tuple[int, int, int, int, int],
    dtype: Any = BF16,
    *extra: Input,
) -> Workload:
    batch, heads, queries, keys, depth = sizes
    arrays = (normal((batch, heads, n, depth), dtype) for n in (queries, keys, keys))
    case = Case((*arrays, *extra), 4 * batch * heads * queries * keys * depth)
    return Workload(
        name, "matrix", lambda *x: function(*x), case, case, "tf32" if dtype is F32 else "bf16"
    )


def grouped() -> Workload:
    case = Case(tuple(normal((2, 2048, heads, 128), BF16) for heads in (32, 8, 8)), 0)
    function = partial(jax.nn.dot_product_attention, is_causal=True)
    return Workload("grouped_queries", "matrix", lambda *x: function(*x), case, case, "bf16")


_SUITE = (
    variant("ragged_vision", attend, (64, 12, 197, 197, 64)),
    variant("cross_f16", attend, (8, 8, 4096, 77, 40), jnp.float16),
    variant("narrow_heads", attend, (8, 16, 1024, 1024, 16)),
    variant("wide_heads", partial(attend, change=causal), (2, 8, 2048, 2048, 256)),
    variant("causal_f32", partial(attend, change=causal), (4, 8, 1500, 1500, 64), F32),
    variant("window", partial(attend, change=window), (1, 16, 4096, 4096, 64)),
    variant(
        "soft_cap",
        partial(attend, change=lambda s: causal(30 * jnp.tanh(s / 30))),
        (2, 16, 2048, 2048, 128),
    ),
    variant("alibi", partial(attend, change=alibi), (4, 16, 1000, 3000, 96)),
    variant(
        "documents", documents, (4, 8, 2048, 2048, 64), BF16, integers((4, 2048), jnp.int32, 0, 300)
    ),
    variant("dropout", dropout, (16, 12, 512, 512, 64), BF16, uniform((12, 512, 512), BF16, 0, 1)),
    variant("decode", decode, (4, 8, 1, 32768, 128), BF16, integers((4,), jnp.int32, 8000, 32768)),
    variant("backward", gradients, (4, 16, 2048, 2048, 64), BF16, normal((4, 16, 2048, 64), BF16)),
    grouped(),
)

ATTENTION = {workload.name: workload for workload in _SUITE}
