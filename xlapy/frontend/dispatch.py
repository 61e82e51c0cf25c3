"""The table from NumPy's functions to their traced forms, and the one door to it.

    @implements(np.ptp)
    def ptp(a, axis=None, *, keepdims=False):
        return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)

Most entries are plain NumPy like this one, and a few build instructions. The door gives the new
instructions their source line, and turns NumPy's complaints into errors that name it.

JAX counterpart: jax.numpy, which the user must import in place of NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from xlapy.errors import TraceError, XlapyError
from xlapy.frontend import tracing
from xlapy.frontend.context import is_tracing, refusal
from xlapy.runtime.operators import is_traced

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}

_DATA_DEPENDENT = {
    np.argwhere, np.compress, np.extract, np.flatnonzero, np.intersect1d, np.nonzero, np.setdiff1d,
    np.setxor1d, np.trim_zeros, np.union1d, np.unique, np.unique_all, np.unique_counts,
    np.unique_inverse, np.unique_values,
}  # fmt: skip


def registers(*functions: Any) -> Callable[[Function], Function]:
    """For a function that settles for itself what its result shares with its arguments."""

    def register(implementation: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def data_dependent(what: str) -> TraceError:
    return refusal(
        f"the shape of {what} depends on data, but shapes are fixed when tracing.",
        "Keep the whole array and mask it, with np.where or the where= of a reduction.",
    )


def name_of(function: Any, arguments: tuple[Any, ...]) -> str:
    if getattr(function, "__objclass__", None) is np.ufunc:
        return f"{arguments[0].__name__}.{function.__name__}".removesuffix(".__call__")
    return str(function.__name__).strip("_")


def dispatch(function: Any, arguments: Iterable[Any], keywords: Mapping[str, Any]) -> Any:
    arguments = tuple(arguments)
    if not is_tracing():
        for x in arguments:
            getattr(x, "instruction", None)  # This raises an error that says where `x` was made.
    trace = tracing.current()
    if function not in FUNCTIONS:
        name = f"{getattr(function, '__module__', '')}.{name_of(function, arguments)}".lstrip(".")
        raise data_dependent(name) if function in _DATA_DEPENDENT else unsupported(name)
    if trace.is_dispatching:
        return FUNCTIONS[function](*arguments, **keywords)
    name, trace.is_dispatching = name_of(function, arguments), True
    try:
        with trace.computation.originating(tracing.origin(name)):
            return FUNCTIONS[function](*arguments, **keywords)
    except TraceError:
        raise
    except (XlapyError, ValueError, TypeError, IndexError, OverflowError, RuntimeError) as error:
        shapes = " and ".join(repr(x) for x in arguments if is_traced(x))
        raise refusal(f"{name}{f' of {shapes}' * bool(shapes)}: {error}") from error
    finally:
        trace.is_dispatching = False


def unsupported(name: str) -> TraceError:
    return refusal(
        f"xlapy cannot trace {name}.",
        "Write it with the functions in xlapy's docs/frontend.md, or call it outside of jit.",
    )
