"""The namespace of the Python array API standard, for tracers and for `xlapy.Array`.

>>> import xlapy
>>> def ramp(x):
...     xp = x.__array_namespace__()
...     return xp.where(x > 0, x, xp.zeros(x.shape, dtype=x.dtype))
>>> xlapy.jit(ramp)(np.float32([-1, 2]))
Array([0., 2.], dtype=float32)

NumPy's own namespace follows the standard, so each name here is NumPy's function of that name.
While tracing it is always traced, also where it takes no array, and otherwise it gives an `Array`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.frontend.context import is_tracing
from xlapy.frontend.dispatch import FUNCTIONS, dispatch
from xlapy.frontend.staging import as_tracer
from xlapy.runtime.array import Array, memory_of, run_in_numpy
from xlapy.runtime.foreign import share
from xlapy.runtime.operators import is_traced

__array_api_version__ = "2024.12"
VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12"

_UNCHANGED = (
    "bool complex64 complex128 e float32 float64 inf int8 int16 int32 int64 isdtype nan newaxis pi "
    "uint8 uint16 uint32 uint64"
)
_FUNCTIONS = (
    "abs acos acosh add all any arange argmax argmin asarray asin asinh astype atan atan2 atanh "
    "bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor "
    "broadcast_arrays broadcast_to ceil clip concat conj copysign cos cosh count_nonzero "
    "cumulative_prod cumulative_sum diff divide empty empty_like equal exp expm1 eye flip floor "
    "floor_divide full full_like greater greater_equal hypot imag isfinite isinf isnan less "
    "less_equal linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or "
    "logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply "
    "negative nextafter nonzero not_equal ones ones_like permute_dims positive pow prod real "
    "reciprocal remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh "
    "sqrt square squeeze stack std subtract sum take take_along_axis tan tanh tensordot tile tril "
    "triu trunc unique_all unique_counts unique_inverse unique_values unstack var vecdot where "
    "zeros zeros_like"
)


def of_version(version: str | None) -> Any:
    if version not in (None, *VERSIONS):
        raise ArgumentError(f"xlapy has no array API {version!r}, only {', '.join(VERSIONS)}")
    return sys.modules[__name__]


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    device = keywords.pop("device", None)
    if not is_tracing():
        device = device or next((x.device for x in arguments if isinstance(x, Array)), "cpu")
        return run_in_numpy(function, arguments, keywords, memory_of(device))
    traced = [
        as_tracer(x, "an argument") if isinstance(x, Array | np.ndarray) else x for x in arguments
    ]
    if isinstance(function, np.ufunc):
        return dispatch(np.ufunc.__call__, (function, *traced), keywords)
    if function not in FUNCTIONS and not any(is_traced(x) for x in traced):
        return as_tracer(function(*traced, **keywords), "the result")
    return dispatch(function, traced, keywords)


def _functions(module: Any, names: Any) -> dict[str, Any]:
    return {name: partial(_call, getattr(module, name)) for name in names}


_NAMES = {name: getattr(np, name) for name in _UNCHANGED.split()} | _functions(
    np, _FUNCTIONS.split()
)
fft = SimpleNamespace(**_functions(np.fft, np.fft.__all__))
linalg = SimpleNamespace(**_functions(np.linalg, np.linalg.__all__))


def __getattr__(name: str) -> Any:
    """As globals, names such as `any` and `bool` would hide Python's own."""
    if name not in _NAMES:
        raise AttributeError(f"the array API has no {name!r}")
    return _NAMES[name]


def __dir__() -> list[str]:
    return [*globals(), *_NAMES]


# Here NumPy's signatures are not the standard's.


def sort(x: Any, /, *, axis: int = -1, descending: Any = False, stable: Any = True) -> Any:
    ordered = _call(np.sort, x, axis, stable=True)
    return _call(np.flip, ordered, axis) if descending else ordered


def argsort(x: Any, /, *, axis: int = -1, descending: Any = False, stable: Any = True) -> Any:
    if not descending:
        return _call(np.argsort, x, axis, stable=True)
    backwards = _call(np.argsort, _call(np.flip, x, axis), axis, stable=True)
    return x.shape[axis] - 1 - _call(np.flip, backwards, axis)


def expand_dims(x: Any, /, axis: int = 0) -> Any:
    return _call(np.expand_dims, x, axis)


def from_dlpack(x: Any, /, *, device: Any = None, copy: Any = None) -> Any:
    return _call(np.asarray, x, copy=copy) if is_tracing() or copy else share(x)


def _of_type(function: Callable[..., Any], x: Any, /, *rest: Any) -> Any:
    return function(x if isinstance(x, type) else getattr(x, "dtype", x), *rest)


can_cast, finfo, iinfo = (partial(_of_type, f) for f in (np.can_cast, np.finfo, np.iinfo))


def __array_namespace_info__() -> Any:
    info = np.__array_namespace_info__()
    names = "default_device", "default_dtypes", "devices", "dtypes"  # These describe the host.
    capabilities = {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 32}
    return SimpleNamespace(capabilities=capabilities.copy, **{n: getattr(info, n) for n in names})
