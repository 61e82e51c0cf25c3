"""What the passes ask an autotuner: for some piece of a program, which of a few forms is fastest?

Each form is a small module of its own, so whoever answers needs to know nothing of plans or of
split-K. It runs them, checks them against the same piece unfused, and names the winner.

    a dot with its prologue    cut into 1, 8 or 16 parts
    a product or a reduction   under each of the plans that the cost model likes best

XLA counterpart: the backends of the Autotuner, and ExtractInstructionIntoNewModule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.passes.fusion.accesses import last_product
from xlapy.passes.fusion.outline import body_of
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.plans import Plan, UpdatePlan
from xlapy.passes.fusion.reads import SWEEPING
from xlapy.passes.fusion.region import Region
from xlapy.passes.split_dots import split_dot

SHORTLIST = 6
NEAR_FLOOR = 1.15
SLOWEST_RIVAL = 2.0  # Times the predicted best. The model is seldom further out than this.


@dataclass(frozen=True)
class Question:
    """The first candidate stands if nothing is measured."""

    topic: str
    piece: Module  # As plain instructions.
    seconds: float  # As the cost model predicts.
    candidates: Callable[[], dict[str, Module]]  # Ready to be emitted, each under a description.


# Answers each question with a candidate's description, or with `None`.
Tuner = Callable[[Sequence[Question]], list[str | None]]


def no_tuner(questions: Sequence[Question]) -> list[str | None]:
    return [None] * len(questions)


def split_question(
    x: Instruction, counts: list[int], planner: Planner, optimise: Callable[[Module], Module]
) -> Question:
    members, pending = {x}, [x]
    while pending:
        for y in pending.pop().operands:
            is_own = isinstance(y.op, ops.Pointwise | Rearrangement | ops.Pad) and len(y.users) == 1
            pending += [y] * is_own
            members.update([y] * is_own)
    piece = Module(x.name, body_of(Region.of(members, [x])))

    def candidate(parts: int) -> Module:
        module = piece.copy()
        split_dot(module.entry.root, parts)
        return optimise(module)

    seconds = planner.plan(Region.of([x], [x])).seconds
    return Question(
        "parts", piece, seconds, lambda: {str(parts): candidate(parts) for parts in counts}
    )


def plan_question(x: Instruction, planner: Planner) -> Question | None:
    if not isinstance(x.op, ops.Fusion) or isinstance(x.op.plan, UpdatePlan):
        return None
    region = Region.of_computation(x.op.callee)
    if not any(isinstance(y.op, SWEEPING) for y in region.members):
        return None
    best = planner.plan(region)
    is_streaming = (
        best.seconds < NEAR_FLOOR * best.work.memory_bytes / planner.device.memory_bandwidth
    )
    if is_streaming and best.work.barriers <= 4 and not last_product(region):
        return None  # A plain reduction at the speed of memory has nothing to gain.

    def candidates() -> dict[str, Module]:
        return {name: _alone(x, plan) for name, plan in shortlist(region, planner).items()}

    return Question("plan", Module(x.name, x.op.callee), best.seconds, candidates)


def shortlist(region: Region, planner: Planner) -> dict[str, Plan]:
    best = planner.plan(region)
    ranked = planner.ranked(region, every=True)
    rivals = (e.plan for e in ranked if e.seconds < SLOWEST_RIVAL * best.seconds)
    return {repr(plan): plan for plan in list(dict.fromkeys([best.plan, *rivals]))[:SHORTLIST]}


def _alone(x: Instruction, plan: Plan) -> Module:
    assert isinstance(x.op, ops.Fusion)
    entry = Computation("main")
    parameters = [entry.parameter(y.shape) for y in x.operands]
    entry.root = entry.add_copy(x, *parameters, op=replace(x.op, plan=plan))
    return Module(x.name, entry)
