"""An all-reduce of which each rank keeps only its own part is a reduce-scatter, at half the cost.

    sum = f32[8] all-reduce(x)
    y = f32[2] dynamic-slice(sum, replica-id * 2)    ->    y = f32[2] reduce-scatter(x)

The proof evaluates the offset for every rank, so its spelling does not matter: tables, converts
and clamps all pass. Layers share their offsets, so each instruction is evaluated only once.

XLA counterpart: ReduceScatterCreator, and the memoised BacktrackToBase of MatchReduceScatter.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.collective import AllReduce, ReduceScatter, ReplicaId
from xlapy.hlo.shape import Shape
from xlapy.passes.collectives.legalize import collectives_of

MAX_ELEMENTS = 1 << 16  # Of an array from which an offset is taken.


class OffsetAnalysis:
    def __init__(self, ranks: int) -> None:
        self.ranks, self.known = ranks, dict[Instruction, list[Any] | None]()

    def values(self, offset: Instruction) -> list[Any] | None:
        """Its value on each rank, if nothing but the rank decides it."""
        with np.errstate(all="ignore"):
            for x in offset.parent.post_order([offset], skip=self.known):
                self.known[x] = self._evaluate(x)
        return self.known[offset]

    def _evaluate(self, x: Instruction) -> list[Any] | None:
        if isinstance(x.op, ReplicaId):
            return [np.array(rank, np.uint32) for rank in range(self.ranks)]
        operands = [values for y in x.operands if (values := self.known[y])]
        is_small = isinstance(x.shape, Shape) and x.shape.size <= MAX_ELEMENTS
        is_opaque = x.op.takes_tuples or isinstance(x.op, ops.Parameter)
        if is_opaque or not is_small or len(operands) < len(x.operands):
            return None
        if all(values[0] is values[-1] for values in operands):
            return [np.asarray(x.op.evaluate(*(values[0] for values in operands)))] * self.ranks
        return [np.asarray(x.op.evaluate(*own)) for own in zip(*operands, strict=True)]


def create_reduce_scatters(module: Module) -> None:
    analysis = OffsetAnalysis(module.ranks)
    for x, op in collectives_of(module):
        if isinstance(op, AllReduce) and (user := _only_reader(x)):
            axis = _scattered_axis(user, op, analysis)
            if axis is not None:
                scatter = ReduceScatter(user.shape, op.groups, combiner=op.combiner, axis=axis)
                whole = builder.reshape(x.operands[0], user.operands[0].array.dims)
                x.parent.replace(user, x.parent.add_copy(x, whole, op=scatter))


def _only_reader(x: Instruction) -> Instruction | None:
    """The dynamic-slice that is all that reads `x`, behind any reshapes."""
    while len(x.users) == 1 and x is not x.parent.root:
        (user,) = x.users
        if not isinstance(user.op, ops.Reshape):
            return user if isinstance(user.op, ops.DynamicSlice) and user.operands[0] is x else None
        x = user
    return None


def _scattered_axis(window: Instruction, op: AllReduce, analysis: OffsetAnalysis) -> int | None:
    whole, part = window.operands[0].array.dims, window.array.dims
    axes = [axis for axis in range(len(whole)) if whole[axis] != part[axis]]
    if len(axes) != 1 or not (offsets := analysis.values(window.operands[1 + axes[0]])):
        return None  # The start of an axis that is kept whole is clamped to zero.
    length, size = whole[axes[0]], part[axes[0]]
    starts = [min(max(int(offset), 0), length - size) for offset in offsets]
    wanted = list(range(0, length, size))
    fits = not length % size and all([starts[r] for r in group] == wanted for group in op.groups)
    return axes[0] if fits else None
