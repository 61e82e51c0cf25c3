"""`from_jax`: JAX traces the function and prints its HLO, and xlapy compiles and runs that.

It is `jit` with JAX's containers, which Flax and Equinox register with, and with JAX's types: 64
bits narrow to 32 unless `jax_enable_x64` is set. The text is the key of the disk cache, so a warm
start parses nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from xlapy.frontend.calling import Convention
from xlapy.frontend.jit import Call, Jitted
from xlapy.frontend.signature import NUMBERS, Static, is_always_static, prepared
from xlapy.runtime.operators import is_traced


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


class _JaxJitted(Jitted):
    _flatten = staticmethod(jax.tree_util.tree_flatten)

    @staticmethod
    def _prepare(x: Any) -> Any:
        if not is_traced(x):
            x = prepared(jax.random.key_data(x) if _is_key(x) else x)
        if type(x) in (Static, *NUMBERS):
            return x
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return x if x.dtype == dtype else x.astype(dtype)

    def _marks(self, leaves: list[Any]) -> list[Any]:
        unusual = (n for n, x in enumerate(leaves) if getattr(x, "weak_type", False) or _is_key(x))
        return [(n, leaves[n].dtype) for n in unusual]

    def _type_of(self, leaf: Any, ready: Any) -> Any:
        if _is_key(leaf):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
        leaf, ready = (jax.typeof(x) if type(x) in NUMBERS else x for x in (leaf, ready))
        is_weak = leaf.is_weak if is_traced(leaf) else getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(ready.shape, ready.dtype, weak_type=is_weak)

    def _paths(self, tree: Any) -> list[tuple[Any, ...]]:
        found, _ = jax.tree_util.tree_flatten_with_path(tree.unflatten(range(tree.num_leaves)))
        names = "idx", "key", "name"
        return [
            tuple(next(getattr(step, n) for n in names if hasattr(step, n)) for step in path)
            for path, _ in found
        ]

    def _lower(self, call: Call) -> tuple[Any, Convention]:
        returned = []

        def flat(*arrays: Any) -> list[Any]:
            arguments, keywords = call.filled(arrays)
            leaves, tree = self._flatten(self._function(*arguments, **keywords))
            returned.append((tree, [_result_leaf(x) for x in leaves]))
            return [x for x in leaves if not is_always_static(x)]

        # Every argument must stay a parameter, but `keep_unused` would also keep dead loop state.
        whole = jax.make_jaxpr(flat)(*call.types)
        jaxpr, _ = partial_eval.dce_jaxpr(whole.jaxpr, [True] * len(whole.out_avals), True)

        def pruned(*arrays: Any) -> Any:
            return jax.core.eval_jaxpr(jaxpr, whole.consts, *arrays)

        pruned.__name__ = self._name
        jitted = jax.jit(pruned, keep_unused=True, donate_argnums=self._donated_arrays(call))
        lowered = jitted.lower(*call.types)
        source: Any = lowered.as_text(dialect="hlo")
        if "xla.sdy.manual_axes" in source or "pu_callback" in source:
            from xlapy.frontend.callbacks import like_jit

            source = like_jit(source, lowered._lowering.compile_args["host_callbacks"])
        return source, Convention(call.leaves, *returned[-1])

    def _inline(self, arguments: Any, keywords: Any) -> Any:
        from xlapy.frontend.modules import as_function

        text, convention = self._lower(self._signature(arguments, keywords))
        leaves = self._prepared(self._leaves(arguments, keywords)[0], arguments, keywords)
        outputs = as_function(text)(*(x for x in leaves if not isinstance(x, Static)))
        remaining = iter(outputs if isinstance(outputs, tuple) else [outputs])
        return convention.tree.unflatten(
            [x.value if isinstance(x, Static) else next(remaining) for x in convention.results]
        )


def _result_leaf(x: Any) -> Any:
    if _is_key(x):
        implementation = jax.random.key_impl(x)
        return lambda data: jax.random.wrap_key_data(np.asarray(data), impl=implementation)
    return Static(x) if is_always_static(x) else None


class FromJax(Jitted):
    """Hands each call to one of two functions, since `jax_enable_x64` changes what it means."""

    def __init__(self, function: Callable[..., Any], **settings: Any) -> None:
        super().__init__(function, **settings)
        self._by_width = [_JaxJitted(function, **settings) for _ in range(2)]

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._by_width[jax.enable_x64.value](*arguments, **keywords)

    def lower(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._by_width[jax.enable_x64.value].lower(*arguments, **keywords)

    def executable(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._by_width[jax.enable_x64.value].executable(*arguments, **keywords)
