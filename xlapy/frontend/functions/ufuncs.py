"""Calls a ufunc as NumPy does: finds its loop, converts and broadcasts, then writes to `out`.

    f32[4,1] + s8[3]    ->    add(broadcast(x), broadcast(convert(y))), an f32[4,3]

What each ufunc computes is in elementwise.py. Python's operators also come through here.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xlapy.frontend.dispatch import Function, registers, unsupported
from xlapy.frontend.functions.base import (
    Value,
    common_dims,
    element_type,
    is_weak,
    lift,
    require_default,
    spread,
    stand_in,
    store,
    widened,
)
from xlapy.frontend.tracer import Tracer
from xlapy.runtime.operators import BINARY, COMPARISONS, UNARY, python_operator

# Each takes tracers of the loop's types and of one shape. One with core axes, such as matmul, takes
# the result's type and then its operands as they are.
UFUNCS: dict[Any, Callable[..., Any]] = {}


def formula(*ufuncs: Any) -> Callable[[Function], Function]:
    """For a ufunc that takes several steps, between which a narrow float must not be rounded."""

    def register(function: Function) -> Function:
        for ufunc in map(inspect.unwrap, ufuncs):  # SCIPY_ARRAY_API wraps SciPy's.
            UFUNCS[ufunc] = lambda *inputs: function(*map(widened, inputs))
        return function

    return register


def implementation(ufunc: np.ufunc) -> Callable[..., Any]:
    if ufunc not in UFUNCS and "scipy.special" in sys.modules:  # SciPy is slow to import.
        importlib.import_module("xlapy.frontend.functions.special")
    if ufunc not in UFUNCS:
        raise unsupported(f"the ufunc {ufunc.__name__}")
    return UFUNCS[ufunc]


def _loop_types(ufunc: np.ufunc, inputs: list[Value], dtype: Any, casting: Any) -> tuple[Any, ...]:
    examples = [stand_in(x) for x in inputs]
    types: list[Any] = [np.result_type(x) for x in examples]
    # A comparison of integers is exact, even with a number that the array's type cannot hold.
    is_exact = ufunc in COMPARISONS.values() and all(own.kind in "biu" for own in types)
    for number, (x, example) in enumerate(zip(inputs, examples, strict=True)):
        is_flexible = type(example) in (int, float, complex) and not all(map(is_weak, inputs))
        if is_flexible and (not is_exact or _fits(x, types[1 - number])):
            types[number] = type(example)
    fixed: Any = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    return ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), casting=casting, **fixed)


def _fits(x: Value, dtype: Any) -> bool:
    low, high = element_type(dtype).limits
    return type(x) is int and bool(low <= x <= high)


def compute(
    ufunc: np.ufunc, inputs: list[Value], dtype: Any = None, casting: Any = "same_kind", **core: Any
) -> list[Tracer]:
    function = implementation(ufunc)
    types = _loop_types(ufunc, inputs, None if dtype is None else np.dtype(dtype), casting)
    if ufunc.signature:
        return [Tracer(function(types[-1], *map(lift, inputs), **core).instruction)]
    if core:
        raise TypeError(f"xlapy cannot trace its argument {next(iter(core))}")
    converted = [lift(x, own) for x, own in zip(inputs, types, strict=False)]
    dims = common_dims(*converted)
    results = function(*(Tracer(spread(x, dims)) for x in converted))
    pairs = zip(results if ufunc.nout > 1 else [results], types[ufunc.nin :], strict=True)
    return [Tracer(spread(lift(y, own), dims)) for y, own in pairs]


@registers(np.ufunc.__call__)
def call(
    ufunc: np.ufunc,
    *inputs: Value,
    out: Any = None,
    where: Value = True,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
    **options: Any,
) -> Any:
    require_default(order=(order, "K"))
    results = compute(ufunc, list(inputs), casting=casting, **options)
    for number, target in enumerate(out or ()):
        if target is not None:
            results[number] = store(_masked(results[number], target, where), target, casting)
    return results[0] if len(results) == 1 else tuple(results)


def _masked(result: Tracer, target: Any, where: Value) -> Any:
    return result if where is True else np.where(where, result, lift(target, result.dtype))


def _operator(ufunc: np.ufunc, *inputs: Value) -> Any:
    if any(getattr(type(x), "takes_over_ufuncs", False) for x in inputs):
        return ufunc(*inputs)
    if ufunc in (np.equal, np.not_equal) and inputs[1] is None:
        return np.full_like(inputs[0], ufunc is np.not_equal, bool)
    if not all(map(is_weak, inputs)):
        is_square = ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2
        return call(np.square, inputs[0]) if is_square else call(ufunc, *inputs)  # As NumPy does.
    # Python's own arithmetic: a bool counts as an integer, and the result is a Python number.
    is_logic = ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    numbers = [x if is_logic or lift(x).dtype != bool else lift(x, int) for x in inputs]
    return Tracer(call(ufunc, *numbers).instruction, is_weak=True)


def _in_place(ufunc: np.ufunc, x: Tracer, y: Value) -> Any:
    return _operator(ufunc, x, y) if x.is_scalar else ufunc(x, y, out=(x,))


for _name, _ufunc in (UNARY | COMPARISONS | BINARY).items():
    registers(python_operator(_name))(partial(_operator, _ufunc))
for _name, _ufunc in BINARY.items():
    registers(python_operator(f"i{_name}"))(partial(_in_place, _ufunc))
registers(divmod)(partial(call, np.divmod))
