"""Tests a pass, a backend or the compiler itself against the interpreter.

>>> import xlapy
>>> check_pass(lambda module: module, examples=20)
>>> def swap(module):
...     return xlapy.parse(str(module).replace(" maximum(", " minimum("))
>>> check_pass(swap)  # doctest: +ELLIPSIS
Traceback (most recent call last):
AssertionError: the pass is wrong: ... maximum(...

`strategies` has the Hypothesis strategies that these draw from.
"""

from xlapy.runtime.comparator import mismatch
from xlapy.testing import strategies
from xlapy.testing.bisector import bisect
from xlapy.testing.case import Case
from xlapy.testing.checks import check_backend, check_pass, check_simplifier
from xlapy.testing.finding import Finding
from xlapy.testing.shrinker import shrink

__all__ = [
    "Case",
    "Finding",
    "bisect",
    "check_backend",
    "check_pass",
    "check_simplifier",
    "mismatch",
    "shrink",
    "strategies",
]
