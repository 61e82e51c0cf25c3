"""Decides which loops run as one kernel, by fusing the body for each plausible grid and pricing it.

    while: 1000 x (dot, dot, cell, update)   ->   one kernel, with the weights in its registers

The decision comes early, so that passes for whole kernels leave such a body alone. It stays on
the `while` as its `grid`, and the body is fused when all others are.

XLA counterpart: none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from xlapy.errors import UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import PRED
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.shape import leaves
from xlapy.passes.canonicalize_control_flow import canonicalize_control_flow
from xlapy.passes.fusion.outline import outline
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.priority_fusion import Decision, PriorityFusion
from xlapy.passes.fusion.reads import is_fusible
from xlapy.passes.fusion.region import NoPlanError
from xlapy.passes.fusion.work import unreshaped
from xlapy.passes.loop_state import (
    STRUCTURE,
    carry,
    invariants,
    is_plain,
    launched_loops,
    position,
    substitute,
)
from xlapy.passes.loops.grid import Grid, plausible_grids
from xlapy.passes.loops.planner import (
    WORKING_REGISTERS,
    PhasePlanner,
    sending_clocks,
    spare_registers,
)
from xlapy.passes.loops.residence import Residence
from xlapy.passes.loops.straighten import conditional_to_select, single_scatter_to_update
from xlapy.passes.rewrite import rewrite
from xlapy.passes.unroll_loops import trip_count
from xlapy.program import MAX_ARGUMENTS

MAX_BODY = 600  # Instructions.
MAX_PHASES = 32
LARGEST_SLICE = 1 << 20  # In bytes, for it to be loaded a turn ahead.
OVERLAPPED = 0.6  # The share of a short kernel's time that is left when launches overlap.
LAUNCHES_A_TEST = 3  # A step's share of a conditional node, and of the kernels that steer it.


def choose_grids(
    computation: Computation, planner: Planner, simplify: Callable[[Computation], None]
) -> None:
    for x, op in launched_loops(computation):
        if not _may_fuse(op):
            continue
        if rewrite(body := op.body.copy(), [conditional_to_select, single_scatter_to_update]):
            simplify(body)
        loop = carry(x.operands[0], replace(op, body=body), _carried_in(body), with_test=True)
        rotated = loop.op
        assert isinstance(rotated, ops.While)
        simplify(rotated.body)
        trials = _trials(rotated.body, planner) if is_plain(rotated) else ()
        grid = min(trials, key=lambda grid: grid.seconds, default=None)
        if grid and _beats_launches(grid.seconds, x, op, planner):
            loop.op, loop.name = replace(rotated, grid=grid, trip_count=trip_count(x, op)), x.name
            substitute(x, loop)
        else:
            computation.remove_if_unused(loop)


def _may_fuse(op: ops.While) -> bool:
    instructions = [x for callee in op.computations for x in Module("", callee).instructions()]
    kinds = *STRUCTURE, ops.Conditional
    is_pure = all(is_fusible(x) or isinstance(x.op, kinds) for x in instructions)
    types = {shape.dtype for x in instructions for shape in leaves(x.shape)}
    are_bytes = all(dtype.bits >= 8 or dtype is PRED for dtype in types)
    return len(instructions) <= MAX_BODY and is_pure and are_bytes


def _carried_in(body: Computation) -> list[Instruction]:
    """Constant arrays, which must be parameters, and slices that can be loaded a turn ahead."""
    fixed, order = invariants(body), body.post_order()
    counted = set(fixed)  # What follows from counters alone.
    for x in order:
        is_counter = position(x) is not None and leaves(x.shape) == [x.shape] and not x.array.rank
        if is_counter or (is_fusible(x) and counted.issuperset(x.operands)):
            counted.add(x)
    constants = [x for x in order if isinstance(x.op, ops.Constant) and x.array.size > 1]
    return constants + [
        x
        for x in order
        if isinstance(x.op, ops.DynamicSlice | ops.Gather) and x in counted and x not in fixed
        if x.operands[0] in fixed and x.array.nbytes <= LARGEST_SLICE
    ]


def _trials(body: Computation, planner: Planner) -> Iterator[Grid]:
    rows = 0
    for grid in plausible_grids(body, planner.device):
        if grid.rows < rows:  # If rows can be kept apart, that is always better.
            return
        with suppress(NoPlanError):
            trial = body.copy()
            canonicalize_control_flow(trial)
            yield replace(grid, seconds=fuse_phases(trial, grid, planner)[0])
            rows = grid.rows


def _beats_launches(seconds: float, x: Instruction, op: ops.While, planner: Planner) -> bool:
    launch = planner.device.launch_cost
    branches = sum(isinstance(y.op, ops.Conditional) for y in op.body.graph)
    test = LAUNCHES_A_TEST * launch * (2 * branches + (trip_count(x, op) is None))
    if seconds <= test + OVERLAPPED * launch:
        return True
    body = op.body.copy()
    canonicalize_control_flow(body)
    body.renumber()
    # The counter's kernel is left out, since it runs beside the others and unrolling shares it.
    times = [e.seconds for _, e in PriorityFusion(body, planner, None).run() if e.work.threads > 1]
    return seconds <= test + sum(t - (1 - OVERLAPPED) * min(t, 3 * launch) for t in times)


def fuse_phases(body: Computation, grid: Grid, planner: Planner) -> tuple[float, list[Decision]]:
    """Outlines the phases of a body, and prices a turn. A `NoPlanError` leaves it of no use."""
    planned = (fusion := phase_queue(body, grid, planner)).run()
    held = sum(estimate.work.registers - WORKING_REGISTERS for _, estimate in planned)
    if len(planned) > MAX_PHASES or held > spare_registers(grid, planner):
        raise NoPlanError("it would not fit one kernel")
    outline(body, [(region, estimate.plan) for region, estimate in planned])
    residence = Residence(body, grid)
    changed = sum(position(x) != n for n, x in enumerate(body.root.operands))
    if len(body.root.operands) + changed > MAX_ARGUMENTS:
        raise NoPlanError(f"the kernel would take more than {MAX_ARGUMENTS} buffers")
    if residence.shared_bytes > planner.device.shared_bytes - (16 << 10):
        raise NoPlanError(f"it would need {residence.shared_bytes} bytes of shared memory")
    sending = sum(sending_clocks(home) for home in residence.shared) / planner.device.clock
    return sum(estimate.seconds for _, estimate in planned) + sending, fusion.decisions


def phase_queue(body: Computation, grid: Grid, planner: Planner) -> PriorityFusion:
    if not isinstance(body.root.op, ops.Tuple):
        raise NoPlanError("its body changes nothing")
    _give_each_result_a_phase(body)
    body.renumber()
    try:
        return PriorityFusion(body, PhasePlanner(body, grid, planner), None)
    except UnsupportedError as error:
        raise NoPlanError(str(error)) from None


def _give_each_result_a_phase(body: Computation) -> None:
    """A constant, another element of the state, or a second use of one value is copied."""
    results, seen = [], set[Instruction]()
    for number, x in enumerate(body.root.operands):
        made = unreshaped(x)
        is_own = position(x) == number or (is_fusible(made) and made not in seen)
        results.append(x if is_own else builder.apply("copy", x))
        seen.add(made)
    body.set_operands(body.root, results)
