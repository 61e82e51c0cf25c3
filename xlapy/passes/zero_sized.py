"""Removes all work on empty arrays, so that no kernel has nothing to do or reads from nothing.

    sum = reduce(f32[0,4] x, zero), dimensions={0}    ->    sum = broadcast(zero)

XLA counterpart: ZeroSizedHloElimination.
"""

import numpy as np

from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.reduction import halves
from xlapy.hlo.shape import Shape, leaves
from xlapy.passes.fusion.reads import swept_dims


def remove_empty_work(x: Instruction) -> Instruction | None:
    is_link = x.op.has_effect or any(isinstance(y.op, ops.OptimizationBarrier) for y in x.operands)
    if isinstance(x.op, ops.Constant | ops.Parameter | ops.Conditional) or (
        is_link and x.op.takes_tuples  # It may keep side effects alive.
    ):
        return None
    results = leaves(x.shape)
    if (isinstance(x.shape, Shape) or not x.op.takes_tuples) and not any(y.size for y in results):
        empties = (builder.constant(x, np.empty(y.dims), y.dtype) for y in results)
        return builder.unflatten(x.parent, x.shape, empties)
    if x.op.takes_tuples:
        return None
    is_empty = any(y.array.size == 0 for y in x.operands)
    match x.op:
        case ops.Reduction() if is_empty or 0 in swept_dims(x):
            initials = halves(x.operands)[1]
            return builder.one_or_tuple([builder.broadcast(y, results[0].dims) for y in initials])
        case ops.Contraction() if is_empty:
            return builder.full(x, x.array, 0)
        case ops.Concatenate() if is_empty:
            return builder.make(x.op, *(y for y in x.operands if y.array.size))
        case ops.Pad() if is_empty:
            return builder.broadcast(x.operands[1], x.array.dims)
        case ops.DynamicUpdateSlice() if is_empty:
            return x.operands[0]
        case ops.Scatter() if not x.operands[-1].array.size:
            return builder.one_or_tuple(x.op.split(x.operands)[0])
    return None
