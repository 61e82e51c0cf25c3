"""`x[mask]` for a traced mask, whose length is unknown but often does not matter.

    y[mask] = 2 * x[mask]       ->    y = where(mask, 2 * x, y)
    x[mask].mean(axis=0)        ->    x.mean(axis=0, where=mask)

A selection keeps the whole array beside its mask. It can go through ufuncs, be reduced, and be
assigned under the same mask. Anything else would need its length, and is an error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from xlapy.frontend import graphs
from xlapy.frontend.dispatch import data_dependent
from xlapy.frontend.functions.base import Value, check, element_type, lift
from xlapy.frontend.tracer import Tracer
from xlapy.runtime.operators import BINARY, COMPARISONS, UNARY, ArrayMethods, python_operator

_OPERATORS = {
    python_operator(name): ufunc for name, ufunc in (UNARY | COMPARISONS | BINARY).items()
}
_IN_PLACE = {python_operator(f"i{name}"): ufunc for name, ufunc in BINARY.items()}
_REDUCTIONS = np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, np.max, np.min


class Selection(ArrayMethods):
    takes_over_ufuncs = True

    def __init__(self, whole: Any, mask: Any, axis: int) -> None:
        """The mask covers axes of `whole` from `axis` on. The selection has one for them."""
        self.whole, self.mask, self.axis, self.dtype = whole, mask, axis, whole.dtype
        self.trailing = whole.ndim - axis - mask.ndim
        self.rank = axis + 1 + self.trailing

    @property
    def where(self) -> Any:
        return self.mask[..., *[None] * self.trailing]

    def copy(self) -> Selection:
        return Selection(Tracer(self.whole.instruction), Tracer(self.mask.instruction), self.axis)

    def aligned(self, x: Value) -> Any:
        """Another operand, in a shape that broadcasts with the whole array."""
        if isinstance(x, Selection):
            is_same = graphs.is_same_value(x.mask.instruction, self.mask.instruction)
            return x.whole if is_same and x.trailing == self.trailing else self._refuse()
        dims = np.shape(x)
        if len(dims) <= self.trailing:
            return x
        cut = len(dims) - self.trailing
        if dims[cut - 1] != 1 or len(dims) > self.rank:
            self._refuse()
        return np.reshape(x, (*dims[: cut - 1], *[1] * self.mask.ndim, *dims[cut:]))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or ufunc.signature or ufunc.nout > 1:
            self._refuse()
        return self._pointwise(ufunc, *inputs)

    def _pointwise(self, function: Callable[..., Any], *inputs: Value) -> Selection:
        # What is left out becomes 1, so that it cannot put a NaN into a gradient.
        operands = [
            np.where(self.where, x, np.ones((), x.dtype)) if _is_strong(x) else x
            for x in map(self.aligned, inputs)
        ]
        whole = function(*operands)
        return Selection(whole, self.mask, whole.ndim - self.trailing - self.mask.ndim)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return self._apply(function, *arguments, **keywords)

    def _apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if function in _OPERATORS:
            return _OPERATORS[function](*arguments)
        if function in _IN_PLACE:
            _write(self, _IN_PLACE[function](*arguments), "same_kind")
            return self
        if function in (np.where, np.clip) and len(arguments) == 3 and not keywords:
            return self._pointwise(function, *arguments)
        if function is np.ndarray.astype:
            return Selection(self.whole.astype(*arguments[1:], **keywords), self.mask, self.axis)
        if function not in _REDUCTIONS or arguments[0] is not self:
            self._refuse()
        return self._reduce(function, *arguments[1:], **keywords)

    def _reduce(
        self, function: Callable[..., Any], axis: int | None = None, **keywords: Any
    ) -> Any:
        if (axis is not None and axis % self.rank != self.axis) or "keepdims" in keywords:
            self._refuse()
        axes = None if axis is None else tuple(range(self.axis, self.axis + self.mask.ndim))
        if function in (np.max, np.min) and "initial" not in keywords:
            problem = f"{function.__name__} of an empty selection has no value."
            check(self.mask.any(), problem, "Give it one with initial=.")
            keywords["initial"] = element_type(self.dtype).limits[function is np.min]
        return function(self.whole, axes, where=self.where, **keywords)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise data_dependent(f"a selection from {self.whole} by a traced mask")

    shape = property(_refuse)
    __array__ = __bool__ = __iter__ = _refuse


def _is_strong(x: Value) -> bool:
    return isinstance(x, Tracer) and not x.is_weak


def _write(target: Selection, value: Value, casting: Any) -> None:
    value = target.aligned(value)
    value = value.astype(target.dtype, casting=casting) if _is_strong(value) else value
    target.whole[...] = np.where(target.where, lift(value, target.dtype), target.whole)


def assign_masked(target: Selection, value: Value) -> None:
    _write(target, value, "unsafe")
