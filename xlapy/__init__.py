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

from xlapy.compiler import compile, device_put, parse
from xlapy.errors import XlapyError
from xlapy.options import Options
from xlapy.runtime.array import Array
from xlapy.runtime.executable import Executable
from xlapy.runtime.foreign import share as asarray
from xlapy.runtime.ranks.job import process_count, process_index

if TYPE_CHECKING:
    from xlapy import collectives, indexing, random
    from xlapy.frontend.callbacks import debug_print, io_callback, pure_callback, with_callbacks
    from xlapy.frontend.control import cond, scan, while_loop
    from xlapy.frontend.jit import from_jax, jit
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


# A warm start needs none of these, and most of them would import networkx.
_LAZY = {
    "frontend.callbacks": ("debug_print", "io_callback", "pure_callback", "with_callbacks"),
    "frontend.control": ("cond", "scan", "while_loop"),
    "frontend.jit": ("from_jax", "jit"),
    "frontend.transforms": ("grad", "stop_gradient", "value_and_grad", "vmap"),
    "frontend.units": ("compilation_unit",),
}


def __getattr__(name: str) -> Any:
    if name in ("collectives", "indexing", "random"):
        return importlib.import_module(f"xlapy.{name}")
    for module in (module for module, names in _LAZY.items() if name in names):
        return globals().setdefault(name, getattr(importlib.import_module(f"xlapy.{module}"), name))
    raise AttributeError(f"module 'xlapy' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
