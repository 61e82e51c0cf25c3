"""Proposes nests to the fusion queue, which could not reach them a pair at a time.

Fusing the scores into one reader saves nothing while another still needs them in memory. So all
the readers are proposed together, each with its own copy of the inner products. The queue then
merges those that can share a sweep: the maximum, the sum and the outer product become one kernel.
In the backward pass they stay apart, and the probabilities are recomputed instead of stored.

XLA counterpart: none.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import networkx as nx

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.element_type import F32
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.fusion.dot_planner import viewed
from xlapy.passes.fusion.nest import combiner_of, is_op, passes_on
from xlapy.passes.fusion.nested_plan import FEWEST_KEYS, WIDEST, NestedPlan
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.reads import SWEEPING, is_free, is_fusible, swept_dims
from xlapy.passes.fusion.region import NoPlanError, Region


def propose_nests(computation: Computation, planner: Planner) -> dict[Instruction, Region]:
    """For each sum or product that should recompute its terms, the region that does."""
    if not planner.uses_tensor_cores or "nests" in planner.options.disable:
        return {}
    computation.renumber()
    graph: nx.Graph[Instruction] = nx.Graph()  # Joins what must be recomputed together.
    for x in computation.post_order():
        if is_op(x, "dot") and math.prod(swept_dims(x)) <= WIDEST:
            graph.add_edges_from((x, y) for y in _spread(x))
    proposals: dict[Instruction, Region] = {}
    for group in nx.connected_components(graph):
        proposals |= _regions(group, planner)
    return proposals


def _is_elementwise(x: Instruction) -> bool:
    return is_fusible(x) and not isinstance(x.op, (*SWEEPING, ops.Scatter, ops.GetTupleElement))


def _spread(product: Instruction) -> set[Instruction]:
    """A product with the arrays of its size that follow from it."""
    found, pending = {product}, [product]
    while pending:
        for y in pending.pop().users:
            if y not in found and _is_elementwise(y) and y.array.size == product.array.size:
                found.add(y)
                pending.append(y)
    return found


def _behind(start: list[Instruction], belongs: Callable[[Instruction], bool]) -> set[Instruction]:
    found, pending = set(start), list(start)
    while pending:
        for y in pending.pop().operands:
            if y not in found and belongs(y):
                found.add(y)
                pending.append(y)
    return found


def _regions(group: set[Instruction], planner: Planner) -> dict[Instruction, Region]:
    heroes = sorted({y for x in group for y in x.users} - group, key=lambda x: x.id)
    some = next(iter(group))
    are_sweeps = all(
        is_op(x, "dot", "reduce")
        and len(x.operands) == 2
        and math.prod(swept_dims(x)) >= FEWEST_KEYS
        for x in heroes
    )
    if some.parent.root in group or not are_sweeps or not any(is_op(x, "dot") for x in heroes):
        return {}
    wide = _behind(
        [x for x in group if not is_op(x, "dot")],
        # A mask or a bias is computed in place too, but not the totals of a row.
        lambda x: (
            _is_elementwise(x) and (x.array.size == some.array.size or not x.array.dtype.is_float)
        ),
    )
    members = _behind([*group, *wide, *heroes], is_free) - set(heroes)
    try:
        regions = {x: Region.of(members | {x}, [x]) for x in heroes}
        estimates = [planner.plan(region) for region in regions.values()]
        stored = [x for x in (*group, *heroes) if isinstance(x.op, SWEEPING)]
        apart = sum(planner.plan(Region.of([x], [x])).seconds for x in stored)
    except NoPlanError:
        return {}
    # The reductions will share the sweep of a product, and everything elementwise counts as free.
    together = sum(e.seconds for x, e in zip(heroes, estimates, strict=True) if is_op(x, "dot"))
    are_nests = all(isinstance(estimate.plan, NestedPlan) for estimate in estimates)
    return regions if are_nests and together < apart else {}


def prepare_softmax(computation: Computation, planner: Planner) -> None:
    """Saves a rounding or a division on every score of a nest. That changes their last bits."""
    regions = propose_nests(computation, planner).values()
    for x in sorted({x for region in regions for x in region.members}, key=lambda x: -x.id):
        if x not in computation.graph:
            continue
        y = x.operands[0] if x.operands else x
        if x.op == ops.Convert(F32) and isinstance(y.op, ops.Dot) and y.users == [x]:
            op = ops.Dot(
                F32, y.op.lhs_batch, y.op.lhs_contracting, y.op.rhs_batch, y.op.rhs_contracting
            )
            computation.replace(x, builder.make(op, *y.operands))  # No reader sees it rounded.
        elif is_op(x, "divide") and x.array.dtype is F32:
            spread, divisor = x.operands[1], constant_value(x.operands[1])
            if divisor is not None and 2**-64 < abs(divisor) < 2**64:
                computation.replace(x, y * float(1 / divisor))
            elif _is_denominator(spread):
                computation.replace(x, y * builder.make(spread.op, 1 / spread.operands[0]))


def _is_denominator(x: Instruction) -> bool:
    """Whether `x` spreads a sum of `exp(scores - max(scores))`. That is at least 1, or NaN."""

    def source(y: Instruction) -> Instruction:
        return source(y.operands[0]) if passes_on(y) else y

    total = viewed(x)
    if not isinstance(x.op, ops.Broadcast) or not _is_reduction(total, "add", 0):
        return False
    weight = source(total.operands[0])
    if not is_op(weight, "exponential") or not is_op(weight.operands[0], "subtract"):
        return False
    scores, shift = weight.operands[0].operands
    top = viewed(shift)
    is_own = _is_reduction(top, "maximum", -math.inf) and top.operands[0] is scores
    return is_own and swept_dims(top) == swept_dims(total) and top.op.axes == total.op.axes  # type: ignore[attr-defined]


def _is_reduction(x: Instruction, opcode: str, initial: float) -> bool:
    is_simple = is_op(x, "reduce") and combiner_of(x) == opcode
    return is_simple and bool(constant_value(x.operands[1]) == initial)
