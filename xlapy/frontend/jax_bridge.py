"""`from_jax`: JAX traces the function and prints its HLO, and xlapy compiles and runs that.

It is `jit` with JAX's containers, which Flax and Equinox register with, and with JAX's types: 64
bits narrow to 32 unless `jax_enable_x64` is set. The text is the key of the disk cache, so a warm
start parses nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from xlapy.frontend.calling import Convention
from xlapy.frontend.jit import Call, Jitted
from xlapy.frontend.signature import NUMBERS, Static, is_always_static, prepared


def _is_key(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key))


class _JaxJitted(Jitted):
    _flatten = staticmethod(jax.tree_util.tree_flatten)

    def _examine_leaf(self, x: Any) -> tuple[Any, Any]:
        if _is_key(x):
            return jax.ShapeDtypeStruct(x.shape, x.dtype), prepared(jax.random.key_data(x))
        if isinstance(value := prepared(x), Static):
            return value, value
        is_number = type(value) in NUMBERS
        dtype = jax.dtypes.canonicalize_dtype(type(value) if is_number else value.dtype)
        if not is_number and value.dtype != dtype:
            value = value.astype(dtype)
        is_weak = type(x) in (int, float, complex) or getattr(x, "weak_type", False)
        return jax.ShapeDtypeStruct(np.shape(value), dtype, weak_type=is_weak), value

    def _paths(self, tree: Any) -> list[tuple[Any, ...]]:
        found, _ = jax.tree_util.tree_flatten_with_path(tree.unflatten(range(tree.num_leaves)))
        names = "idx", "key", "name"
        return [
            tuple(next(getattr(step, n) for n in names if hasattr(step, n)) for step in path)
            for path, _ in found
        ]

    def _lower(self, call: Call) -> tuple[str, Convention]:
        returned = []

        def flat(*arrays: Any) -> list[Any]:
            leaves, tree = self._flatten(call.apply(self._function, arrays))
            returned.append((tree, [_result_leaf(x) for x in leaves]))
            return [x for x in leaves if not is_always_static(x)]

        flat.__name__ = self._name
        jitted = jax.jit(flat, keep_unused=True, donate_argnums=self._donated_arrays(call))
        text = jitted.lower(*call.types).as_text(dialect="hlo")
        return text, Convention(call.leaves, *returned[-1])

    def _inline(self, arguments: Any, keywords: Any) -> Any:
        from xlapy.frontend.modules import as_function
        from xlapy.frontend.staging import as_tracer

        leaves, tree = self._leaves(arguments, keywords)
        types, arrays = [], []
        for x in leaves:
            if hasattr(type(x), "instruction"):
                dtype = jax.dtypes.canonicalize_dtype(x.dtype)
                kind, x = jax.ShapeDtypeStruct(x.shape, dtype, weak_type=x.is_weak), x.astype(dtype)
            else:
                kind, x = self._examine_leaf(x)
            types.append(kind)
            arrays += [] if isinstance(x, Static) else [as_tracer(x, "an argument")]
        text, convention = self._lower(Call(tree, tuple(types)))
        outputs = as_function(text)(*arrays)
        remaining = iter(outputs if isinstance(outputs, tuple) else [outputs])
        return convention.tree.unflatten(
            [x.value if isinstance(x, Static) else next(remaining) for x in convention.results]
        )


def _result_leaf(x: Any) -> Any:
    if _is_key(x):
        implementation = jax.random.key_impl(x)
        return lambda data: jax.random.wrap_key_data(np.asarray(data), impl=implementation)
    return Static(x) if is_always_static(x) else None


class FromJax:
    """One `jit` for each setting of `jax_enable_x64`, which changes what a function means."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._by_width = [_JaxJitted(function, **settings) for _ in range(2)]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._by_width[jax.enable_x64.value](*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name not in ("lower", "executable"):
            raise AttributeError(name)
        return getattr(self._by_width[jax.enable_x64.value], name)

    __get__ = Jitted.__get__
