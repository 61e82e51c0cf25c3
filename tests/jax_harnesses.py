"""Runs the primitive harnesses that ship in JAX on xlapy and on XLA:CPU, and compares them.

    python tests/jax_harnesses.py --backend cpu --every 10 [WORD ...]

A harness that xlapy refuses with an `UnsupportedError` is counted apart, and so is one that XLA:CPU
cannot run.
"""

import argparse
import os
import sys
import warnings
from collections import Counter

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import ml_dtypes
import numpy as np
from support import assert_same

import xlapy
from xlapy.errors import UnsupportedError

ULPS = 64  # Of the largest element: XLA sums in another order, and has its own maths functions.


def plain(x):
    is_key = jax.dtypes.issubdtype(getattr(x, "dtype", bool), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def tolerance(dtype):
    is_inexact = jax.dtypes.issubdtype(dtype, np.inexact)
    return min(ULPS * float(ml_dtypes.finfo(dtype).eps), 1 / 32) if is_inexact else 0


def verdict(harness, backend):
    try:
        arguments = harness.dyn_args_maker(np.random.RandomState(0))
        expected = [*map(plain, jax.tree.leaves(jax.jit(harness.dyn_fun)(*arguments)))]
    except Exception:
        return "XLA cannot run", ""
    try:
        got = jax.tree.leaves(xlapy.from_jax(harness.dyn_fun, backend=backend)(*arguments))
        pairs = list(zip(got, expected, strict=True))
        # An unstable sort may leave equal keys in any order, so only its first key is defined.
        is_unstable = "isstable_False" in harness.fullname or harness.group_name == "approx_top_k"
        for ours, theirs in pairs[:1] if is_unstable else pairs:
            assert_same([plain(ours)], [theirs], tolerance(theirs.dtype))
    except UnsupportedError as error:
        return "refused", error
    except Exception as error:
        return "differ", repr(error)
    return "agree", ""


def main():
    from jax._src.internal_test_util.test_harnesses import all_harnesses  # It needs absl-py.

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD", help="of the names to run")
    parser.add_argument("--backend", default="interpreter")
    parser.add_argument("--every", type=int, default=1, help="run one harness in so many")
    options, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    chosen = [h for h in all_harnesses if any(w in h.fullname for w in options.words or [""])]
    for harness in chosen[:: options.every]:
        outcome, reason = verdict(harness, options.backend)
        counts[outcome] += 1
        if reason:
            print(outcome, harness.fullname, " ".join(str(reason).split())[:600], flush=True)
        if counts.total() % 200 == 0:
            jax.clear_caches()
    print(*(f"{outcome}: {count}" for outcome, count in counts.items()), sep=", ")
    return int(counts["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
