"""Random numbers as a pure function of a key, the same under `jit`, `vmap` and plain NumPy.

>>> first, second = split(key(0))
>>> uniform(first, (3,)).round(2)
array([0.84, 0.18, 0.23], dtype=float32)

Each element is its own position, scrambled under the key by Threefry. Nothing is carried from one
to the next, so a dropout mask fuses into the kernel that uses it and is never stored. A key gives
the same numbers each time: `split` or `fold_in` makes new ones.

JAX counterpart: jax.random, whose bits these are.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import ml_dtypes
import numpy as np
from scipy import special

from xlapy.frontend.context import refusal
from xlapy.frontend.tracer import Tracer
from xlapy.passes.expanders.random_bits import threefry

__all__ = ["bernoulli", "bits", "fold_in", "integers", "key", "normal", "split", "uniform"]


def _array(x: Any) -> Any:
    return x if isinstance(x, Tracer) else np.asarray(x)


def key(seed: Any) -> Any:
    """The key for an integer: two u32."""
    if (seed := _array(seed)).dtype.kind not in "iu" or seed.ndim:
        raise refusal(f"a seed must be one integer, not {seed!r}.")
    wide = seed.astype(np.uint64)
    return np.stack([wide >> 32, wide]).astype(np.uint32)


def _scrambled(key: Any, counters: Any) -> tuple[Any, Any]:
    if (key := _array(key)).dtype != np.uint32 or key.shape != (2,):
        raise refusal(f"a key is two u32, not {key!r}.", "Make one with xlapy.random.key(seed).")
    low = counters.astype(np.uint32)
    high = low * 0 if counters.size <= 2**32 else (counters >> 32).astype(np.uint32)
    return threefry((key[0], key[1]), (high, low))


def _positions(key: Any, shape: Any) -> Any:
    return np.arange(math.prod(np.broadcast_shapes(shape)), like=_array(key))


def split(key: Any, count: int = 2) -> Any:
    """`count` new keys, one to a row."""
    return np.stack(_scrambled(key, _positions(key, count)), -1)


def fold_in(key: Any, number: Any) -> Any:
    """A new key for each 32-bit integer, such as the number of a step."""
    return np.concatenate(_scrambled(key, _array(number).reshape(1)))


def bits(key: Any, shape: Any = (), dtype: Any = np.uint32) -> Any:
    high, low = _scrambled(key, _positions(key, shape))
    is_wide = np.dtype(dtype).itemsize == 8
    words = high.astype(np.uint64) << 32 | low if is_wide else high ^ low
    return words.astype(dtype).reshape(shape)


def uniform(
    key: Any, shape: Any = (), dtype: Any = np.float32, low: Any = 0.0, high: Any = 1.0
) -> Any:
    """In [low, high). Random bits become the fraction of a float between 1 and 2."""
    one = np.ones((), dtype)
    word, fraction = np.dtype(f"u{one.itemsize}"), ml_dtypes.finfo(dtype).nmant
    digits = bits(key, shape, word) >> (8 * one.itemsize - fraction)
    return (((digits | one.view(word)).view(dtype) - one) * (high - low) + low).astype(dtype)


def normal(key: Any, shape: Any = (), dtype: Any = np.float32) -> Any:
    wide = np.result_type(dtype, np.float32)
    low = float(np.nextafter(wide.type(-1), wide.type(0)))
    erfinv = inspect.unwrap(special.erfinv)  # The ufunc, which SCIPY_ARRAY_API would wrap.
    return (math.sqrt(2) * erfinv(uniform(key, shape, wide, low, 1.0))).astype(dtype)


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """True with probability `p`."""
    return uniform(key, np.shape(p) if shape is None else shape) < p


def integers(key: Any, low: Any, high: Any, shape: Any = (), dtype: Any = np.int64) -> Any:
    """In [low, high). With 64 bits for each, the remainder's bias is at most (high - low) / 2⁶⁴."""
    span = _array(high - low).astype(np.uint64)
    return ((bits(key, shape, np.uint64) % span).astype(np.int64) + low).astype(dtype)
