"""A region: the instructions that one kernel would compute.

Fusion never edits the graph while it decides. A region only names instructions, so merging two is
a union of sets, and a producer that is copied into two consumers is simply a member of both.

XLA counterpart: HloFusionAdaptor.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction


class NoPlanError(Exception):
    """A plan cannot run a region. The message is the reason."""


@dataclass(frozen=True, eq=False)
class Region:
    members: frozenset[Instruction]
    outputs: tuple[Instruction, ...]

    @staticmethod
    def of(members: Iterable[Instruction], outputs: Iterable[Instruction]) -> Region:
        """The region that computes `outputs` from those of `members` that they need."""
        available, needed = frozenset(members), set[Instruction]()
        outputs = tuple(outputs)
        pending = list(outputs)
        while pending:
            if (x := pending.pop()) in available and x not in needed:
                needed.add(x)
                pending += x.operands
        return Region(frozenset(needed), outputs)

    @staticmethod
    def of_computation(fused: Computation) -> Region:
        outputs = fused.root.operands if isinstance(fused.root.op, ops.Tuple) else (fused.root,)
        return Region.of(set(fused.graph) - set(fused.parameters), outputs)

    @cached_property
    def ordered(self) -> list[Instruction]:
        """The members, oldest first."""
        return sorted(self.members, key=lambda x: x.id)

    @cached_property
    def inputs(self) -> list[Instruction]:
        return list(
            dict.fromkeys(y for x in self.ordered for y in x.operands if y not in self.members)
        )

    @property
    def name(self) -> str:
        return self.outputs[0].name
