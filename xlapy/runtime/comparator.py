"""Says whether two results of one program agree, allowing for another order of summing.

>>> x = np.array([1, np.nan, np.inf], np.float32)
>>> mismatch((x, x), (x, x)), mismatch((x, x), (x, -x))
(None, 'array 1 differs in 2 of 3 elements, first at (0,): 1.0 where -1.0 is expected')

XLA counterpart: BufferComparator, whose tolerance is 0.1 for everything.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import flatten


def tolerance(dtype: np.dtype[Any], length: int) -> float:
    """A few roundings of the result, and a random walk of those of a sum of `length` terms."""
    kind = BY_NUMPY[dtype].real_type
    rounding, summing = (float(ml_dtypes.finfo(t.numpy).eps) for t in (kind, kind.compute_type))
    return 4 * rounding + 4 * summing * math.sqrt(length)


def mismatch(got: Any, expected: Any, length: int = 1, at_least: float = 0) -> str | None:
    """Describes the first array that disagrees. `at_least` is a floor for the tolerance."""
    ours, theirs = ([np.asarray(x) for x in flatten(result)] for result in (got, expected))
    kinds = [[(x.dtype, x.shape) for x in arrays] for arrays in (ours, theirs)]
    if kinds[0] != kinds[1]:
        return f"the arrays are {kinds[0]} where {kinds[1]} are expected"
    for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if a.tobytes() != b.tobytes() and (wrong := _disagree(a, b, length, at_least)).any():
            first = tuple(map(int, np.unravel_index(wrong.argmax(), a.shape)))
            where = f"{wrong.sum()} of {a.size} elements, first at {first}"
            return f"array {number} differs in {where}: {a[first]} where {b[first]} is expected"
    return None


def _disagree(a: npt.NDArray[Any], b: npt.NDArray[Any], length: int, at_least: float) -> Any:
    kind = BY_NUMPY[a.dtype]
    if not kind.real_type.is_float:
        return a != b
    allowed = max(at_least, tolerance(a.dtype, length))
    a, b = (x.astype(kind.compute_type.numpy, copy=False) for x in (a, b))
    # A sum that cancels is as inexact as its neighbours that do not, which may be large.
    finite = np.abs(b[np.isfinite(b)])
    typical = max(finite.mean(dtype=float), finite.max() / 8) if finite.size else 0.0
    return ~np.isclose(a, b, rtol=allowed, atol=allowed * typical, equal_nan=True)
