"""`compilation_unit`: a function that `jit` compiles by itself, and once for all its calls.

JAX counterpart: a jitted function under set_xla_metadata(compilation_unit=...).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from xlapy.errors import ArgumentError
from xlapy.frontend import tracing
from xlapy.frontend.context import is_tracing
from xlapy.frontend.staging import refuse_writes, stage_call
from xlapy.hlo import builder, ops
from xlapy.passes.compilation_units import tag


def compilation_unit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Outside a trace, and under `grad` or `vmap`, it is only the function."""
    if not callable(function):
        raise ArgumentError(f"compilation_unit takes a function, not {type(function).__name__}")
    name = getattr(function, "__name__", "unit")

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_tracing():
            return function(*arguments, **keywords)
        trace = tracing.current()
        # It numbers its checks from zero, so that all its calls have the same body.
        messages, trace.messages = trace.messages, []
        try:
            staged, arrays = stage_call(lambda a, k: function(*a, **k), (arguments, keywords), name)
        finally:
            trace.messages = messages
        refuse_writes(staged, "compilation_unit")
        with trace.computation.originating(tracing.origin(name)):
            x = trace.computation.add(ops.Call(staged.computation), *arrays)
            x.annotations, results = tag(name), builder.elements(x)
            if staged.can_fail:
                has_failed = builder.compare("GE", results[-1], 0)
                results[-1] = builder.select(has_failed, results[-1] + len(messages), -1)
                messages += staged.messages
            return staged.result_from(results)

    return call
