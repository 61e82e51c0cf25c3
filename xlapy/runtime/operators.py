"""The operators and methods of a NumPy array, for the classes that stand in for one.

Each only names a function and hands it to `_apply`: a tracer traces that function, and an `Array`
runs it.

    x + 1          ->    x._apply(operator.add, x, 1)
    x.sum(axis=0)  ->    x._apply(np.sum, x, axis=0)
"""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from xlapy.hlo.shape import Dims

# Python's names for the operators, and the ufuncs that they mean.
UNARY: dict[str, np.ufunc] = {
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip
BINARY: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "matmul": np.matmul,
    "truediv": np.divide, "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power,
    "lshift": np.left_shift, "rshift": np.right_shift, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}  # fmt: skip

# Methods that take the same arguments as the function of their name, and those that do not.
_LIKE_FUNCTIONS = (
    "all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean min "
    "nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)
_OWN = "astype conj conjugate copy fill flatten reshape sort transpose view"


def python_operator(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")  # type: ignore[no-any-return]


def is_traced(x: Any) -> bool:
    """For the modules that must not import the tracer."""
    return hasattr(type(x), "instruction")


class ArrayMethods:
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    shape: Dims

    def _apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array without dimensions")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._apply(operator.setitem, self, key, value)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        namespace = importlib.import_module("xlapy.frontend.array_api")  # It stands on this layer.
        return namespace.of_version(api_version)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: self._apply(function, self, *arguments, **keywords)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self._apply(function, other, self)


def _define() -> dict[str, Any]:
    names = [*UNARY, *COMPARISONS, *BINARY, *(f"i{name}" for name in BINARY)]
    members: dict[str, Any] = {f"__{name}__": _method(python_operator(name)) for name in names}
    members |= {f"__r{name}__": _reflected(python_operator(name)) for name in BINARY}
    members |= {"__divmod__": _method(divmod), "__rdivmod__": _reflected(divmod)}
    members |= {name: _method(getattr(np, name)) for name in _LIKE_FUNCTIONS.split()}
    members |= {name: _method(getattr(np.ndarray, name)) for name in _OWN.split()}
    views: dict[str, Any] = {
        "T": np.transpose,
        "mT": np.matrix_transpose,
        "real": np.real,
        "imag": np.imag,
    }
    members |= {name: property(_method(function)) for name, function in views.items()}
    members["__copy__"] = members["copy"]
    members["__deepcopy__"] = lambda self, memo: self.copy()
    members["itemsize"] = property(lambda self: self.dtype.itemsize)
    members["nbytes"] = property(lambda self: self.size * self.dtype.itemsize)
    return members


for _name, _member in _define().items():
    setattr(ArrayMethods, _name, _member)
