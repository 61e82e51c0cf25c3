"""Which instruction makes each array. Tuples, reshapes and unchanged loop state only pass them on.

    t = tuple(a, b);  r = reshape(get-tuple-element(t), index=1)    ->    r holds the value of b

XLA counterpart: HloDataflowAnalysis.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.collective import Send, Start
from xlapy.hlo.ops.transfer import Transfer
from xlapy.hlo.ops.unit import UnitCall
from xlapy.hlo.shape import Shape, leaf_range, leaves

STEPS = ops.Fusion, Transfer, UnitCall, ops.Sort, ops.While, ops.Conditional, ops.AfterAll


def runs_on_host(op: ops.Op) -> bool:
    return isinstance(op, ops.Communication | ops.Callback)


class Value(NamedTuple):
    """One array of the result of the instruction that makes it."""

    instruction: Instruction
    leaf: int
    shape: Shape

    @property
    def is_pinned(self) -> bool:
        """Whether it is made in host memory. What updates it in place stays there."""
        return isinstance(self.instruction.op, Transfer) and self.instruction.op.is_to_host


class Dataflow:
    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.values: dict[Instruction, list[Value]] = {}
        self.steps: list[Instruction] = []  # The instructions that do work, in post order.
        for x in computation.post_order([*computation.parameters, computation.root]):
            self.values[x] = self._values(x)
            if isinstance(x.op, STEPS) or runs_on_host(x.op):
                self.steps.append(x)

    def _values(self, x: Instruction) -> list[Value]:
        match x.op:
            case ops.Tuple() | ops.Reshape() | ops.Bitcast() | ops.OptimizationBarrier():
                return self.operands(x)
            case ops.GetTupleElement(index):
                part = leaf_range(x.operands[0].shape, (index,))
                return self.values[x.operands[0]][part.start : part.stop]
        own = [Value(x, leaf, shape) for leaf, shape in enumerate(leaves(x.shape))]
        if isinstance(x.op, Start):  # What is under way is in a buffer of the runtime's.
            return [value._replace(shape=value.shape.with_dims([0])) for value in own]
        if isinstance(x.op, Send):
            return [self.operands(x)[0], *own[1:]]
        if isinstance(x.op, ops.While):
            body = Dataflow(x.op.body)
            states = zip(own, self.operands(x), body.inputs, body.outputs, strict=True)
            return [old if before == after else new for new, old, before, after in states]
        return own

    def operands(self, x: Instruction) -> list[Value]:
        return [value for operand in x.operands for value in self.values[operand]]

    @property
    def inputs(self) -> list[Value]:
        return [value for x in self.computation.parameters for value in self.values[x]]

    @property
    def outputs(self) -> list[Value]:
        return self.values[self.computation.root]

    @cached_property
    def readers(self) -> dict[Value, list[Instruction]]:
        readers = defaultdict(list)
        for x in self.steps:
            for value in dict.fromkeys(self.operands(x)):
                readers[value].append(x)
        return readers
