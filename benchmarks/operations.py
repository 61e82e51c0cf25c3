"""Single operations that the workloads lack, each at a small and a large size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from workloads import F32, Case, Input, Tree, Workload, integers, normal


def segment_sum(rows: jax.Array, segments: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(rows, segments, len(rows) // 16)


def max_pool(images: jax.Array) -> jax.Array:
    return lax.reduce_window(images, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def matrix(*shape: int) -> tuple[Input]:
    return (normal(shape, F32),)


def table_and_rows(rows: int) -> tuple[Input, Input]:
    return normal((2 * rows, 128), F32), integers((rows,), jnp.int32, 0, 2 * rows)


def rows_and_segments(rows: int) -> tuple[Input, Input]:
    return normal((rows, 64), F32), integers((rows,), jnp.int32, 0, rows // 16)


def sized(
    name: str, fn: Callable[..., Tree], small: Tree, cpu: Tree, gpu: Tree
) -> Iterator[Workload]:
    yield Workload(f"{name}_small", "operation", fn, Case(small, 0), Case(small, 0))
    yield Workload(f"{name}_large", "operation", fn, Case(gpu, 0), Case(cpu, 0))


_SUITE = (
    *sized("sort", jnp.sort, matrix(1000), matrix(1 << 18), matrix(1 << 22)),
    *sized("argsort_rows", jnp.argsort, matrix(16, 100), matrix(256, 1000), matrix(4096, 1000)),
    *sized(
        "top_k", partial(lax.top_k, k=8), matrix(4, 1000), matrix(32, 50257), matrix(256, 50257)
    ),
    *sized("cumsum", jnp.cumsum, matrix(1000), matrix(1 << 22), matrix(1 << 25)),
    *sized(
        "cumsum_rows",
        partial(jnp.cumsum, axis=1),
        matrix(16, 100),
        matrix(1024, 3000),
        matrix(8192, 3000),
    ),
    *sized("gather", lambda table, rows: table[rows], *map(table_and_rows, (64, 1 << 15, 1 << 19))),
    *sized("segment_sum", segment_sum, *map(rows_and_segments, (256, 1 << 16, 1 << 20))),
    *sized(
        "max_pool",
        max_pool,
        matrix(1, 28, 28, 16),
        matrix(8, 112, 112, 64),
        matrix(64, 112, 112, 64),
    ),
)

OPERATIONS = {workload.name: workload for workload in _SUITE}
