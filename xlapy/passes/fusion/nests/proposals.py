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

from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.fusion.nests.analysis import is_op
from xlapy.passes.fusion.nests.plan import NestedPlan
from xlapy.passes.fusion.nests.planner import FEWEST_KEYS, WIDEST
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.reads import SWEEPING, is_free, is_fusible, swept_dims
from xlapy.passes.fusion.region import NoPlanError, Region

BRIEF_ON_GPU, BRIEF_ON_CPU = 12e-6, 100e-6  # Seconds.
CACHED_ON_CPU = 4 << 20  # Bytes of scores.
DEPTH_OF_A_PASS = 64  # So many multiply-adds take a CPU as long as a few trips through its cache.
SOFTMAX_MARGIN = 4  # For its elementwise passes, which are not priced here, and for its memory.


def propose_nests(computation: Computation, planner: Planner) -> dict[Instruction, Region]:
    """For each sum or product that should recompute its terms, the region that does."""
    if not planner.fuses_nests:
        return {}
    computation.renumber()
    graph: nx.Graph[Instruction] = nx.Graph()  # Joins what must be recomputed together.
    for x in computation.post_order():
        if is_op(x, "dot") and math.prod(swept_dims(x)) <= WIDEST:
            _spread(x, graph)
    proposals: dict[Instruction, Region] = {}
    for group in nx.connected_components(graph):
        proposals |= _regions(group, planner)
    return proposals


def members_of_nests(computation: Computation, planner: Planner) -> set[Instruction]:
    """Passes that prepare for other schedules must leave these as they are."""
    return {x for region in propose_nests(computation, planner).values() for x in region.members}


def _is_elementwise(x: Instruction) -> bool:
    return is_fusible(x) and not isinstance(x.op, (*SWEEPING, ops.Scatter, ops.GetTupleElement))


def _spread(product: Instruction, graph: nx.Graph[Instruction]) -> None:
    """Joins a product with the arrays of its size that follow from it."""
    graph.add_node(product)
    pending = [product]
    while pending:
        for y in (x := pending.pop()).users:
            if _is_elementwise(y) and y.array.size == product.array.size:
                pending += [y] * (y not in graph)
                graph.add_edge(x, y)


def _behind(start: list[Instruction], belongs: Callable[[Instruction], bool]) -> set[Instruction]:
    found, pending = set(start), list(start)
    while pending:
        for y in pending.pop().operands:
            if y not in found and belongs(y):
                found.add(y)
                pending.append(y)
    return found


def _is_thin(group: set[Instruction], heroes: list[Instruction]) -> bool:
    """Whether the scores are far fewer than the values that they weigh, as with a single query."""
    largest = max(y.array.size for x in heroes for y in x.operands)
    return 16 * next(iter(group)).array.size <= largest


def _is_better_stored(group: set[Instruction], heroes: list[Instruction]) -> bool:
    """Whether several products would each recompute scores that a CPU can find in its cache.

    With a second inner product, as in attention's backward pass, more than that would be stored.
    """
    scores, *others = (x for x in group if is_op(x, "dot"))
    is_deep = math.prod(swept_dims(scores)) > DEPTH_OF_A_PASS
    is_shared = sum(is_op(x, "dot") for x in heroes) > 1
    return is_deep and is_shared and not others and scores.array.size * 4 <= CACHED_ON_CPU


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
    if not planner.device.is_gpu and _is_better_stored(group, heroes):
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
    # The reductions will share the sweep of a product.
    together = sum(e.seconds for x, e in zip(heroes, estimates, strict=True) if is_op(x, "dot"))
    are_nests = all(isinstance(estimate.plan, NestedPlan) for estimate in estimates)
    # Two short products, the second with the softmax in front, beat a nest's many waits.
    is_brief = apart <= (BRIEF_ON_GPU if planner.device.is_gpu else BRIEF_ON_CPU)
    if is_brief and _is_thin(group, heroes):
        return {}
    margin = SOFTMAX_MARGIN if any(is_op(x, "exponential") for x in group) else 1
    is_huge = some.array.size * 4 > 16 * max(planner.device.l2_size, 16 << 20)
    return regions if are_nests and (together < margin * apart or is_huge) else {}
