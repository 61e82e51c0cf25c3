"""Joins the callbacks of a module that JAX exports to their functions, which no text can hold.

XLA counterpart: the table of host callbacks that a PjRt executable keeps.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.callback import JAX_TARGETS, Callback
from xlapy.hlo.shape import Shape, TupleShape, flatten, leaves


def bind_callbacks(module: Module, functions: Sequence[Callable[..., Any]]) -> None:
    """A call with `backend_config={index = 2 : ui64}` gets the third function."""
    for x in module.instructions():
        if type(x.op) is ops.CustomCall and JAX_TARGETS.fullmatch(x.op.target):
            index = re.search(r"\bindex = (\d+)", x.op.config)
            if index is None or int(index[1]) >= len(functions):
                raise ArgumentError(f"{x.where} calls none of the {len(functions)} functions")
            x.op = Callback(**vars(x.op), function=functions[int(index[1])])


def is_complex(shape: Shape) -> bool:
    return shape.dtype.kind == "complex"


def real_callback(x: Instruction) -> Instruction | None:
    """Later passes keep the two parts of a complex array apart, so that is how they are passed."""
    if not isinstance(op := x.op, Callback):
        return None
    taken, given = [y.array for y in x.operands], leaves(x.shape)
    if not any(map(is_complex, taken + given)):
        return None

    def split(arrays: Sequence[Any], shapes: list[Shape], part: Any) -> Iterator[Any]:
        for y, shape in zip(arrays, shapes, strict=True):
            yield from (part("real", y), part("imag", y)) if is_complex(shape) else [y]

    def joined(parts: Sequence[Any], shapes: list[Shape], join: Any) -> list[Any]:
        rest = iter(parts)
        return [join(next(rest), next(rest)) if is_complex(s) else next(rest) for s in shapes]

    def function(*parts: Any) -> list[Any]:
        results = flatten(op.evaluate(*joined(parts, taken, _complex_array)))
        return list(split(results, given, lambda name, y: getattr(y, name)))

    shapes = split(given, given, lambda _, shape: shape.with_dtype(shape.dtype.real_type))
    real = replace(op, shape=TupleShape(tuple(shapes)), function=function)
    parts = builder.elements(x.parent.add_copy(x, *split(x.operands, taken, apply), op=real))
    results = joined(parts, given, partial(apply, "complex"))
    return builder.unflatten(x.parent, x.shape, results)


def _complex_array(real: Any, imag: Any) -> Any:
    return np.stack([real, imag], -1).view(np.result_type(real, 1j))[..., 0]
