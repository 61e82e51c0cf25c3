"""xlapy: XLA's GPU compiler in pure Python.

>>> import numpy as np
>>> double = compile("ENTRY main { x = f32[3] parameter(0) y = f32[3] add(x, x) }", "sim")
>>> double(np.float32([1, 2, 3]))
Array([2., 4., 6.], dtype=float32)
>>> jit(lambda x: x + x, backend="sim")(np.float32([1, 2, 3]))
Array([2., 4., 6.], dtype=float32)
"""

import importlib
from typing import TYPE_CHECKING, Any

from xlapy import indexing
from xlapy.compiler import compile, device_put, parse
from xlapy.errors import XlapyError
from xlapy.frontend.jit import from_jax, jit
from xlapy.options import Options
from xlapy.runtime.array import Array
from xlapy.runtime.executable import Executable
from xlapy.runtime.foreign import share as asarray
from xlapy.runtime.ranks.job import process_count, process_index

if TYPE_CHECKING:
    from xlapy import collectives, random
    from xlapy.frontend.callbacks import debug_print, io_callback, pure_callback, with_callbacks
    from xlapy.frontend.control import cond, scan, while_loop
    from xlapy.frontend.transforms import grad, stop_gradient, value_and_grad, vmap
    from xlapy.frontend.units import compilation_unit

__all__ = [
    "Array",
    "Executable",
    "Options",
    "XlapyError",
    "asarray",
    "collectives",
    "compilation_unit",
    "compile",
    "cond",
    "debug_print",
    "device_put",
    "from_jax",
    "grad",
    "indexing",
    "io_callback",
    "jit",
    "parse",
    "process_count",
    "process_index",
    "pure_callback",
    "random",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vmap",
    "while_loop",
    "with_callbacks",
]


def __getattr__(name: str) -> Any:
    """These names need networkx, which `import xlapy` and a warm start do without."""
    if name in ("collectives", "random"):
        return importlib.import_module(f"xlapy.{name}")
    if name in ("debug_print", "io_callback", "pure_callback", "with_callbacks"):
        return getattr(importlib.import_module("xlapy.frontend.callbacks"), name)
    if name in ("cond", "scan", "while_loop"):
        return getattr(importlib.import_module("xlapy.frontend.control"), name)
    if name in ("grad", "stop_gradient", "value_and_grad", "vmap"):
        return getattr(importlib.import_module("xlapy.frontend.transforms"), name)
    if name == "compilation_unit":
        return importlib.import_module("xlapy.frontend.units").compilation_unit
    raise AttributeError(f"module 'xlapy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
