"""Arrays that a program places in pinned host memory."""

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_same, lowered, on_all_backends, whole

import xlapy


def offloading(x):
    kept = jax.device_put(x * 2, jax.memory.Space.Host)
    back = jax.device_put(kept, jax.memory.Space.Device)
    return jnp.sum(back, 0), jax.device_put(x + 1, jax.memory.Space.Host)


@on_all_backends
def test_offloaded_arrays_keep_their_values(backend):
    x = whole(37, 130)
    executable = xlapy.compile(lowered(offloading, x, platform="cuda"), backend)
    total, offloaded = executable(x)
    assert_same([np.asarray(total), np.asarray(offloaded)], [2 * x.sum(0), x + 1])
    assert_same([np.asarray(executable(offloaded)[1])], [x + 2])
    if backend in ("sim", "cuda"):
        assert executable.program.pinned_bytes >= x.nbytes
        assert len(executable.program.pinned_results) == 1
