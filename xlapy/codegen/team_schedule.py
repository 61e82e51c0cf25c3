"""The schedule of row and column plans: a team of threads sweeps, and then combines its totals.

    for each stage:  sweep; combine lanes, then a warp, then the warps, then the cluster's blocks
    sweep once more, to store

A row that one step covers stays in registers from the first stage to the last. A longer one is
read again, from shared memory if the plan holds it there.

XLA counterpart: ReductionFusion, which has one stage.
"""

from __future__ import annotations

import math
from functools import partial

from xlapy.codegen.elemental import Emission, Emitter
from xlapy.codegen.staging import copy_vectors
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Scope
from xlapy.codegen.writes import Outputs, emit_writes
from xlapy.hlo.graph import Instruction
from xlapy.indexing import (
    Constraint,
    Expression,
    Index,
    Interval,
    Variable,
    constant,
    linearize,
    simplify,
    within,
)
from xlapy.indexing.expression import add_terms, variables_of
from xlapy.passes.fusion.accesses import Accesses, Write, team_index, team_sweep
from xlapy.passes.fusion.plans import RowPlan, TeamPlan
from xlapy.passes.fusion.reads import (
    WARP,
    Lane,
    Read,
    Step,
    block_sweep,
    guard,
    lanes_of,
    locate,
    result_shape,
    split_lanes,
    substituted,
    swept_dims,
    unflatten,
)

FEWEST_STEPS_TO_PEEL = 4


class TeamSchedule:
    def __init__(
        self, emitter: Emitter, accesses: Accesses, plan: TeamPlan, outputs: Outputs
    ) -> None:
        self.emitter, self.accesses, self.plan, self.outputs = emitter, accesses, plan, outputs
        self.code, self.top = emitter.code, emitter.code.top
        self.counter: Expression = constant(0)  # Of the step that is being emitted.

    def emit(self) -> None:
        plan, writes = self.plan, self.accesses.writes
        self._hold()
        if isinstance(plan, RowPlan) and plan.turns > 1:
            return self._take_turns(plan)
        self._row(self.top, writes)
        self.top.lines += ["sync_cluster()"] * (plan.members > plan.team)
        return None

    def _row(self, scope: Scope, writes: list[Write]) -> None:
        emitter, plan, accesses = self.emitter, self.plan, self.accesses
        single = [write for write in writes if write.outputs[0].array.size == plan.results]
        for sweep, stage in enumerate([*accesses.stages, []]):
            whole = [w for w in writes if w not in single and sweep == accesses.write_sweep]
            totals = [Totals(emitter, x, team_index(x, plan), scope) for x in stage]
            if totals or whole:
                self._sweep(scope, sweep, totals, whole)
            if totals:
                _combine_across_team(emitter, plan, totals, scope)
            for total in totals:
                scope.values[total.x, total.index] = total.finish()
        emit_writes(emitter, single, self.outputs, scope, plan.team)

    def _sweep(self, scope: Scope, sweep: int, totals: list[Totals], writes: list[Write]) -> None:
        emitter, plan, position = self.emitter, self.plan, self.plan.swept(sweep)
        tasks = ["reduce"] * bool(totals) + ["write"] * bool(writes)
        scope.comment(f"Sweep {plan.length} elements to {' and '.join(tasks)} them.")
        for total in totals:
            emitter.run(total.start((plan.kept, position) if plan.steps > 1 else None))
        for counter in self._counters(sweep):
            self.counter = counter
            renamed: dict[Variable, Expression] = {plan.step(sweep): self.counter}
            with self.code.loop(self._step_of(self.counter), scope) as body:
                inside = guard([within(position.substitute(renamed), plan.length)])
                for total in totals:
                    swept = substituted(team_sweep(total.x, plan, sweep), renamed)
                    emitter.run(total.accumulate(swept, inside, body))
                emit_writes(emitter, [w.substitute(renamed) for w in writes], self.outputs, body)

    def _counters(self, sweep: int) -> list[Expression]:
        """The ragged steps of a long sweep are taken by themselves, so the loop needs no masks."""
        plan, step = self.plan, self.plan.step(sweep)
        if plan.steps < FEWEST_STEPS_TO_PEEL:
            return [step]
        position = plan.swept(sweep)
        is_whole = [
            within(position.substitute({step: constant(n)}), plan.length).always_holds
            for n in (0, plan.steps - 2, plan.steps - 1)
        ]
        first, stop = int(not is_whole[0]), plan.steps - is_whole[1:].count(False)
        middle = simplify(Step(step.name, stop - first) + first)
        return [*map(constant, range(first)), middle, *map(constant, range(stop, plan.steps))]

    @staticmethod
    def _step_of(counter: Expression) -> Expression:
        return next(iter(counter.variables), counter)

    def _own_place(self) -> Expression:
        """Where a thread keeps its elements of a held row. No other touches them."""
        plan = self.plan
        vector = (self.counter * plan.repeats + plan.row) * plan.threads + plan.thread
        return simplify(vector * plan.width + plan.lane)

    def _hold(self) -> None:
        plan, code, spell = self.plan, self.code, self.emitter.addressing.spell
        size = plan.steps * plan.repeats * plan.threads * plan.width
        for x, index in self.accesses.held.items():
            shared = code.let(self.top, "held", f"shared_array({x.array.dtype}, {size})")
            for counter in self._counters(0):
                self.counter = counter
                with code.loop(self._step_of(self.counter), self.top) as body:
                    own = substituted(index, {plan.step(0): self.counter})
                    start, lanes, _ = split_lanes(self._own_place())
                    read = Read(x, own, locate(own, x.array.dims)[1])
                    body.add(copy_vectors(self.emitter, shared, spell(start), spell(lanes), read))
            self.emitter.overrides[x] = partial(self._held, shared)
        self.top.lines += ["commit_copies()", "wait_for_copies(0)"] * bool(self.accesses.held)

    def _held(self, shared: str, x: Instruction, index: Index, scope: Scope) -> Emission:
        if index != substituted(self.accesses.held[x], {self.plan.step(0): self.counter}):
            return (yield from self.emitter.emit(x, index, scope))
        text = self.emitter.addressing.access("load", shared, self._own_place(), ())
        return [self.code.let(scope, f"{x.name}_tile", text)]

    def _take_turns(self, plan: RowPlan) -> None:
        """A block goes through its rows, and keeps the sums of their columns in registers."""
        emitter, writes = self.emitter, self.accesses.writes
        of_rows = [write for write in writes if plan.turn in variables_of(write.index)]
        columns = [
            Totals(emitter, x, unflatten(plan.column, result_shape(x).dims), self.top)
            for x in self.accesses.columns
        ]
        for total in columns:
            emitter.run(total.start((plan.column,)))
        with self.code.loop(plan.turn, self.top) as body:
            self._prefetch_rows(plan, body)
            self._row(body, [])
            for total in columns:
                emitter.run(total.accumulate(unflatten(plan.turn, swept_dims(total.x)), (), body))
            emit_writes(emitter, of_rows, self.outputs, body, plan.team)
            if sum(map(bool, self.accesses.stages)) == 1:
                body.add("cuda.syncthreads()", "Before the partial totals are overwritten.")
        for total in columns:
            self.top.values[total.x, total.index] = total.finish()
        emit_writes(emitter, [w for w in writes if w not in of_rows], self.outputs, self.top)

    def _prefetch_rows(self, plan: RowPlan, body: Scope) -> None:
        """A block waits at every barrier, so the memory must be busy with its next row."""
        for x in self.accesses.loads:
            if x.array.size == plan.results * plan.length and x.array.dtype.bits >= 8:
                later = self.emitter.addressing.spell(plan.kept + 1)
                buffer = self.emitter.buffers[x]
                body.add(f"prefetch({buffer}, {x.array.nbytes}, {later}, {plan.results})")


def sweep_by_block(
    emitter: Emitter, thread: Variable, x: Instruction, index: Index, scope: Scope
) -> Emission:
    """A reduction for which the block of any schedule acts as a team."""
    if (position := block_sweep(x, index, thread)) is None:
        return (yield from emitter.emit(x, index, scope))
    totals, dims = Totals(emitter, x, index, scope), swept_dims(x)
    yield from totals.start(None)
    inside = guard([within(position, math.prod(dims))])
    yield from totals.accumulate(unflatten(position, dims), inside, scope)
    if (lanes := lanes_of([position])).terms:
        totals.reduce_lanes(totals.names, emitter.addressing.spell(lanes))
    size = thread.range.size
    team = RowPlan(1, math.prod(dims), size, threads=size, repeats=1, width=1)
    _combine_across_team(emitter, team, [totals], scope)
    return totals.finish()


def _combine_across_team(
    emitter: Emitter, plan: TeamPlan, totals: list[Totals], top: Scope
) -> None:
    """Leaves the whole team's totals in each of its threads."""
    spell = emitter.addressing.spell
    lanes = simplify(add_terms((lane, 1) for lane in plan.swept_lanes))
    for total in totals if lanes.terms else ():
        total.reduce_lanes(total.names, spell(lanes))
    in_warp = min(plan.team, max(1, WARP // plan.member_stride))
    if in_warp > 1:
        top.comment("Warp shuffles: at each level, threads swap totals with a partner and combine.")
        _butterfly(totals, in_warp, plan.member_stride, top)
    if plan.team > in_warp:
        _combine_across_warps(emitter, plan, totals, in_warp, top)
    if plan.members > plan.team:
        top.comment("Each thread fetches the totals of one block of the cluster.")
        for total in totals:
            for name in total.names:
                top.add(f"{name} = across_cluster({name}, {plan.members // plan.team})")
        _butterfly(totals, plan.members // plan.team, 1, top)


def _butterfly(totals: list[Totals], threads: int, stride: int, scope: Scope) -> None:
    levels = Scope(f"for level in range({threads.bit_length() - 1}):")
    for total in totals:
        total.merge(levels, [f"shfl_xor({name}, {stride} << level)" for name in total.names])
    scope.lines.append(levels)


def _combine_across_warps(
    emitter: Emitter, plan: TeamPlan, totals: list[Totals], in_warp: int, top: Scope
) -> None:
    code, access = emitter.code, emitter.addressing.access
    top.comment("Each warp leaves its totals in shared memory, and every thread combines them.")
    warp = Lane(f"warp{plan.team // in_warp}_row", plan.team // in_warp, 1)
    lane = Lane("lane", 1, 0) if plan.lane in plan.swept_lanes else plan.lane
    dims = warp.range.size, plan.teams, lane.range.size
    own, every = (
        simplify(linearize((i, plan.group, lane), dims)) for i in (plan.member // in_warp, warp)
    )
    is_first = guard([Constraint(plan.member % in_warp, Interval(0, 0))])
    arrays = []
    for total in totals:
        size = dims[0] * dims[1] * dims[2]
        arrays.append(
            [
                code.let(code.top, "partials", f"shared_array({dtype}, {size})")
                for dtype in total.types
            ]
        )
        for array, name in zip(arrays[-1], total.names, strict=True):
            top.add(access("store", array, own, is_first, name))
    top.add("cuda.syncthreads()")
    for total, shared in zip(totals, arrays, strict=True):
        total.reduce_lanes([access("load", array, every, ()) for array in shared], warp.name)
