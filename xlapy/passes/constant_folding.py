"""Evaluates at compile time what depends on no parameter.

    two = constant(2)
    half = divide(one, two)    ->    half = constant(0.5)

Only small results are folded: a large constant has to be read from memory, where a broadcast or
an iota costs nothing.

XLA counterpart: HloConstantFolding.
"""

import math

import numpy as np

from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import TOKEN
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import Shape

MAX_ELEMENTS = 1 << 12


def fold_constants(computation: Computation) -> bool:
    changed = False
    for x in computation.post_order():
        if x.operands and isinstance(x.shape, Shape) and x.shape.dtype is not TOKEN:
            with np.errstate(all="ignore"):
                folded = _fold(x)
            if folded is not None:
                computation.replace(x, folded)
                changed = True
    return changed


def _fold(x: Instruction) -> Instruction | None:
    if x.op.takes_tuples or isinstance(x.op, ops.Broadcast):
        return None
    fills = [builder.constant_value(y) for y in x.operands]
    if isinstance(x.op, ops.Pointwise) and all(fill is not None for fill in fills):
        return builder.full(x, x.array, x.op.evaluate(*fills))
    constants = [y.op.value for y in x.operands if isinstance(y.op, ops.Constant)]
    if len(constants) == len(x.operands) and _largest_size(x) <= MAX_ELEMENTS:
        return builder.constant(x, x.op.evaluate(*constants))
    return None


def _largest_size(x: Instruction) -> int:
    """A window, with the padding that it slides over, can be far larger than any of the arrays."""
    window = math.prod(
        axis.base_dilation * max(axis.size, 1 + abs(axis.low) + abs(axis.high))
        for axis in getattr(x.op, "window", ())
    )
    return max(window, *(y.array.size for y in (x, *x.operands)))
