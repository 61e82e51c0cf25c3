"""A call of a Python function from compiled code.

XLA counterpart: the custom call `xla_ffi_python_cpu_callback`, and its twin for the GPU.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.hlo.element_type import TOKEN
from xlapy.hlo.ops.base import Array, require
from xlapy.hlo.ops.control import CustomCall
from xlapy.hlo.shape import AnyShape, Shape, leaves, unflatten

TARGET = "xlapy.callback"
JAX_TARGETS = re.compile(r"xla_ffi(_partitioned)?_python_[cg]pu_callback")


@dataclass(frozen=True)
class Callback(CustomCall):
    """Its function takes an array for each operand, and gives one for each of the result's.

    Without a side effect it may be dropped, repeated or merged with its twin, like any other op.
    """

    function: Callable[..., Sequence[Any]] = field(kw_only=True)

    @property
    def has_effect(self) -> bool:
        return self.has_side_effect

    def infer(self, *operands: AnyShape) -> AnyShape:
        require(all(isinstance(x, Shape) for x in operands), "it takes arrays, not tuples")
        return self.shape

    def evaluate(self, *operands: Array) -> Any:
        """The function gets copies, so it may keep them or write to them."""
        results, shapes = self.function(*map(np.array, operands)), leaves(self.shape)
        if not isinstance(results, tuple | list) or len(results) != len(shapes):
            raise ArgumentError(f"a callback must return a sequence of arrays like {shapes}")
        return unflatten(self.shape, map(_conformed, results, shapes))


def _conformed(result: Any, shape: Shape) -> Array:
    dtype = shape.dtype.numpy
    if shape.dtype is TOKEN:
        return np.zeros((), dtype)
    is_number = type(result) in (int, float, complex) and np.result_type(result, dtype) == dtype
    array = np.array(result, dtype if is_number else None)
    if array.shape != shape.dims or array.dtype != dtype:
        given = f"{array.dtype} of shape {array.shape}"
        raise ArgumentError(f"a callback returned {given} where it promised {shape}")
    return array
