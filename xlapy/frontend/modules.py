"""Between functions and whole modules: one that `jit` compiles, and one that a trace calls.

Besides the function's own results, a compiled module returns the final value of each argument
that was written, and last the number of a check that failed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xlapy.compiler import parse, snapshot
from xlapy.errors import ArgumentError
from xlapy.frontend import trees
from xlapy.frontend.context import refusal
from xlapy.frontend.effects import inline_module
from xlapy.frontend.functions.base import lift
from xlapy.frontend.pruning import prune
from xlapy.frontend.staging import Staged, as_tracer
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import ops
from xlapy.hlo.graph import Alias, Module
from xlapy.hlo.shape import Shape, TupleShape, leaves, unflatten
from xlapy.passes.dynamic.padder import is_dynamic
from xlapy.passes.expanders import expand_meaningless_ops


def as_module(staged: Staged, donated: Sequence[int]) -> tuple[Module, dict[int, int]]:
    """Also returns, for each parameter that was written, the result that has its final value."""
    entry, outputs = staged.computation, staged.outputs[: -1 if staged.can_fail else None]
    outputs += [value for value, _ in staged.written.values() if value not in outputs]
    finals = {number: outputs.index(value) for number, (value, _) in staged.written.items()}
    # A donated array goes to its own final value if it has one, or else to the first like it.
    owners = {result: number for number, result in finals.items() if number in donated}
    for number in sorted(set(donated) - set(owners.values())):
        alike = (n for n, x in enumerate(outputs) if x.shape == entry.parameters[number].shape)
        if (result := next((n for n in alike if n not in owners), None)) is not None:
            owners[result] = number
    outputs += staged.outputs[-1:] * staged.can_fail
    is_single = len(outputs) == 1
    entry.root = outputs[0] if is_single else entry.add(ops.Tuple(), *outputs)
    aliases = (Alias(() if is_single else (n,), owners[n], ()) for n in sorted(owners))
    module = Module(entry.name, entry, tuple(aliases))
    prune(entry)
    return module, finals


def as_function(module: Any) -> Callable[..., Any]:
    """A traceable function that computes what a module, or HLO text, does."""
    module = parse(module) if isinstance(module, str) else snapshot(module)
    if is_dynamic(module):
        raise ArgumentError("a module with dynamic shapes cannot be traced; use xlapy.compile")
    expand_meaningless_ops(module)
    entry = module.entry
    shapes = leaves(TupleShape(tuple(x.shape for x in entry.parameters)))

    def call(*arguments: Any) -> Any:
        given = [as_tracer(x, "an argument") for x in trees.flatten(arguments)[0]]
        arrays = [
            lift(x, shape.dtype.numpy if x.is_weak and _holds(shape, x) else None).instruction
            for x, shape in zip(given, shapes, strict=False)
        ]
        if len(given) != len(shapes) or [x.shape for x in arrays] != shapes:
            raise refusal(f"{module.name} takes {shapes}, but was given {given}.")
        results = inline_module(entry, arrays)
        return unflatten(entry.root.shape, map(Tracer, results))

    call.__name__ = module.name
    return call


def _holds(shape: Shape, number: Tracer) -> bool:
    return bool(np.result_type(shape.dtype.numpy, number) == shape.dtype.numpy)
