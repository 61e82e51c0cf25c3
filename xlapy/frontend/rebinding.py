"""Tells when `total += traced` may treat a NumPy array as if it were a tracer.

    total = np.zeros(3)
    total += x             # Means total = total.__iadd__(x).

A NumPy array cannot hold a traced value. But Python binds the name to whatever we return, so if
nothing else refers to the array, nobody can see that it was not written. NumPy itself reuses
temporaries by the same count of references.
"""

import dis
import sys
from functools import cache
from typing import Any

import numpy as np


def only_rebinds(inputs: tuple[Any, ...], out: tuple[Any, ...] | None) -> bool:
    """To be called directly by `__array_ufunc__`."""
    if not out or out[0] is not inputs[0] or type(out[0]) is not np.ndarray:
        return False
    user = sys._getframe(2)
    is_operator = dis.opname[user.f_code.co_code[user.f_lasti]] == "BINARY_OP"
    is_own = inputs[0].flags.owndata and inputs[0].flags.writeable
    return bool(is_operator and is_own and sys.getrefcount(inputs[0]) <= _references_of_one_name())


@cache
def _references_of_one_name() -> int:
    """The count depends on the versions of Python and NumPy, so it is found by trying."""

    class Probe:
        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> int:
            return sys.getrefcount(inputs[0])

    total: Any = np.zeros(1)
    total += Probe()
    return int(total)
