"""Runs a computation op by op in NumPy. It is the oracle for every pass and every kernel.

>>> import xlapy
>>> module = xlapy.parse("ENTRY main { x = f32[2] parameter(0) y = f32[2] negate(x) }")
>>> evaluate(module.entry, np.float32([1, 2]))
array([-1., -2.], dtype=float32)

XLA counterpart: HloEvaluator.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from xlapy.hlo.shape import flatten, leaves

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation, Instruction


def evaluate(computation: Computation, *arguments: Any) -> Any:
    """The root's value, from an array or a tuple for each parameter."""
    values: dict[Instruction, Any] = dict(zip(computation.parameters, arguments, strict=True))
    order = computation.post_order()
    readers = Counter(operand for instruction in order for operand in instruction.operands)
    with np.errstate(all="ignore"):  # Infinities and NaN are ordinary results.
        for instruction in order:
            if instruction not in values:
                result = instruction.op.evaluate(*(values[x] for x in instruction.operands))
                values[instruction] = result if isinstance(result, tuple) else np.asarray(result)
            for operand in instruction.operands:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]  # Only live arrays take memory.
    return values[computation.root]


def evaluate_each(computation: Computation, *arrays: npt.NDArray[Any]) -> list[npt.NDArray[Any]]:
    """Applies a computation on scalars at every index of arrays of one size."""
    dims = arrays[0].shape
    if computation.is_pointwise:
        return [np.broadcast_to(x, dims) for x in flatten(evaluate(computation, *arrays))]
    results = [np.empty(dims, leaf.dtype.numpy) for leaf in leaves(computation.root.shape)]
    for index in np.ndindex(dims):
        scalars = flatten(evaluate(computation, *(array[*index, ...] for array in arrays)))
        for result, scalar in zip(results, scalars, strict=True):
            result[index] = scalar
    return results
