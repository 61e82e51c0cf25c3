"""xlapy: XLA's GPU compiler in pure Python.

>>> import numpy as np
>>> double = compile("ENTRY main { x = f32[3] parameter(0) y = f32[3] add(x, x) }", "sim")
>>> double(np.float32([1, 2, 3]))
Array([2., 4., 6.], dtype=float32)
"""

from xlapy import indexing
from xlapy.compiler import compile, device_put, parse
from xlapy.errors import XlapyError
from xlapy.options import Options
from xlapy.runtime.array import Array
from xlapy.runtime.executable import Executable

__all__ = [
    "Array",
    "Executable",
    "Options",
    "XlapyError",
    "compile",
    "device_put",
    "indexing",
    "parse",
]
