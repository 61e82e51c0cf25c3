"""Schedules: the part of a kernel that owns its threads and memory.

A schedule knows nothing of what is fused into it. It emits a task, the code for one `block`, by
asking the elemental emitter for values at the indices of its plan.

| Plan | Schedule |
|---|---|
| loop, transpose | compute every output at the thread's tile, then store them |
| update | compute the updates and their places, then store or combine them |
| scan | step along a line with a running total, storing as it goes |
| row, column | for each stage: sweep, combine across the team; then a sweep that stores |
| dot, skinny | multiply on tensor cores, then store; see `dot_schedule.py` |
| nested | sweep the keys of attention, then store; see `nested_schedule.py` |

XLA counterpart: LoopFusion, TransposeFusion, ScatterFusion and ReductionFusion. XLA has no scan
schedule, and expands a cumulative sum into a tree of windows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xlapy.codegen.dot_schedule import DotSchedule, epilogue, multiply_skinny
from xlapy.codegen.elemental import Emitter
from xlapy.codegen.nested_schedule import NestedSchedule
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Scope
from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.indexing import (
    Constraint,
    Expression,
    Interval,
    Variable,
    constant,
    linearize,
    simplify,
    within,
)
from xlapy.indexing.expression import add_terms
from xlapy.passes.fusion.accesses import Accesses, Write, team_index, team_sweep, updater
from xlapy.passes.fusion.dot_plan import DotPlan, SkinnyPlan
from xlapy.passes.fusion.plans import ScanPlan, TeamPlan, UpdatePlan
from xlapy.passes.fusion.reads import Lane, Read, Step, guard, substituted

WARP = 32
FEWEST_STEPS_TO_PEEL = 4

Outputs = Mapping[Instruction, str]  # The buffer of each output.


def emit_task(emitter: Emitter, accesses: Accesses, outputs: Outputs) -> None:
    plan = accesses.plan
    if isinstance(plan, TeamPlan):
        _emit_team(emitter, accesses, plan, outputs)
    elif isinstance(plan, UpdatePlan):
        _emit_update(emitter, accesses, plan, outputs)
    elif isinstance(plan, ScanPlan):
        _emit_scan(emitter, accesses, plan, outputs)
    elif accesses.nest:
        NestedSchedule(emitter, accesses, accesses.nest).emit()
        _emit_writes(emitter, accesses.writes, outputs, emitter.code.top)
    elif isinstance(plan, DotPlan | SkinnyPlan):
        ((x,),) = accesses.stages
        finished = (
            DotSchedule(emitter, accesses, plan).multiply()
            if isinstance(plan, DotPlan)
            else multiply_skinny(emitter, x, plan)
        )
        with epilogue(emitter, x, plan, finished) as body:
            _emit_writes(emitter, accesses.writes, outputs, body)
    else:
        _emit_writes(emitter, accesses.writes, outputs, emitter.code.top)


def _emit_writes(emitter: Emitter, writes: Sequence[Write], outputs: Outputs, scope: Scope) -> None:
    # Every load comes before the first store, since an output may overwrite an input.
    values = emitter.run(emitter.values(write.values[0] for write in writes))
    for write, value in zip(writes, values, strict=True):
        (x,), offset = write.outputs, write.offset
        scope.add(emitter.addressing.access("store", outputs[x], offset, write.where, value))


def _emit_update(emitter: Emitter, accesses: Accesses, plan: UpdatePlan, outputs: Outputs) -> None:
    (write,), x, code = accesses.writes, updater(accesses.region), emitter.code
    assert x is not None
    with code.loop(plan.step, code.top) as body:
        fits = emitter.run(emitter.load_starts(write.loaded))
        values = emitter.run(emitter.values(write.values))
        mask, combine = (
            emitter.addressing.condition(write.where) if write.where else "",
            "overwrite",
        )
        if isinstance(x.op, ops.Scatter):
            combine = emitter.function(x.op.combiner)
            if fits:
                mask = code.let(
                    body, "fits", " & ".join(filter(None, [mask, *fits])), "Or it is dropped."
                )

        def access(function: str, output: Instruction, *operands: str) -> str:
            return emitter.addressing.access(
                function, outputs[output], write.offset, mask, *operands
            )

        if plan.atomic:
            (value,) = values
            if plan.width > 1:  # Each lane is an update, even if all are alike.
                value = f"broadcast({value}, {emitter.addressing.spell(plan.lane)})"
            body.add(access("atomic_update", write.outputs[0], value, combine))
            return
        if combine != "overwrite":
            olds = [code.let(body, "old", access("load", output)) for output in write.outputs]
            combined = f"{combine}({', '.join(olds + values)})"
            values = [code.names("new") for _ in olds]
            body.add(f"{', '.join(values)} = {combined}")
        for output, value in zip(write.outputs, values, strict=True):
            body.add(access("store", output, value))


def _emit_scan(emitter: Emitter, accesses: Accesses, plan: ScanPlan, outputs: Outputs) -> None:
    code, (position,) = emitter.code, plan.positions
    carries = [Totals(emitter, x, position, code.top) for x in accesses.stages[0]]
    for carry in carries:
        emitter.run(carry.start((plan.line,)))
    with code.loop(plan.step, code.top) as body:
        # What overshoots the end comes last, so it reaches no total that is stored.
        for carry in carries:
            (name,), combine, operand = carry.names, carry.combine, carry.x.operands[0]
            total = carry.converted(
                emitter.run(emitter.values([Read(operand, position)]))[0], operand
            )
            value = code.let(body, "before", name)
            if plan.is_along_lanes and plan.width > 1:
                own = code.let(
                    body,
                    "own",
                    f"scan_lanes({combine}, {total}, {emitter.addressing.spell(plan.lane)})",
                )
                total = code.let(body, "total", f"last_lane({own})")
            else:
                own, total = total, code.let(body, "total", total)
            if plan.team > 1:
                body.comment(
                    "Warp shuffles: partners swap totals, and the later one takes the earlier's in."
                )
                levels = Scope(f"for level in range({plan.team.bit_length() - 1}):")
                other = code.let(levels, "other", f"shfl_xor({total}, 1 << level)")
                taken = f"{combine}({value}, {other})"
                levels.add(f"{value} = select(thread >> level & 1 == 1, {taken}, {value})")
                levels.add(f"{total} = {combine}({total}, {other})")
                body.lines.append(levels)
            carry.merge(body, [total])
            result = code.let(
                body, carry.x.name, f"{carry.x.array.dtype}({combine}({value}, {own}))"
            )
            body.values[carry.x, position] = [result]
        _emit_writes(emitter, accesses.writes, outputs, body)


def _emit_team(emitter: Emitter, accesses: Accesses, plan: TeamPlan, outputs: Outputs) -> None:
    code, top = emitter.code, emitter.code.top
    single = [write for write in accesses.writes if write.outputs[0].array.size == plan.results]
    whole = [write for write in accesses.writes if write not in single]
    for sweep, stage in enumerate([*accesses.stages, []]):
        writes = whole if sweep == accesses.write_sweep else []
        if not stage and not writes:
            continue
        tasks = ["reduce"] * bool(stage) + ["write"] * bool(writes)
        top.comment(f"Sweep {plan.length} elements to {' and '.join(tasks)} them.")
        position = plan.swept(sweep)
        totals = [Totals(emitter, x, team_index(x, plan), top) for x in stage]
        for total in totals:
            emitter.run(total.start((plan.kept, position) if plan.steps > 1 else None))
        for counter in _counters(plan, sweep):
            renamed: dict[Variable, Expression] = {plan.step(sweep): counter}
            with code.loop(counter, top) as body:
                inside = guard([within(position.substitute(renamed), plan.length)])
                for total in totals:
                    swept = substituted(team_sweep(total.x, plan, sweep), renamed)
                    emitter.run(total.accumulate(swept, inside, body))
                _emit_writes(emitter, [w.substitute(renamed) for w in writes], outputs, body)
        if totals:
            _combine_across_team(emitter, plan, totals)
        for total in totals:
            top.values[total.x, total.index] = total.finish()
    _emit_writes(emitter, single, outputs, top)


def _counters(plan: TeamPlan, sweep: int) -> list[Expression]:
    """The ragged last step of a long sweep is taken by itself, so that the loop needs no masks."""
    step = plan.step(sweep)
    if plan.steps < FEWEST_STEPS_TO_PEEL or within(plan.swept(sweep), plan.length).always_holds:
        return [step]
    return [Step(step.name, plan.steps - 1), constant(plan.steps - 1)]


def _combine_across_team(emitter: Emitter, plan: TeamPlan, totals: list[Totals]) -> None:
    """Leaves the whole team's totals in each of its threads."""
    top, spell = emitter.code.top, emitter.addressing.spell
    lanes = simplify(add_terms((lane, 1) for lane in plan.swept_lanes))
    for total in totals if lanes.terms else ():
        total.reduce_lanes(total.names, spell(lanes))
    in_warp = min(plan.team, max(1, WARP // plan.member_stride))
    if in_warp > 1:
        top.comment("Warp shuffles: at each level, threads swap totals with a partner and combine.")
        levels = Scope(f"for level in range({in_warp.bit_length() - 1}):")
        for total in totals:
            distance = f"{plan.member_stride} << level"
            total.merge(levels, [f"shfl_xor({name}, {distance})" for name in total.names])
        top.lines.append(levels)
    if plan.team > in_warp:
        _combine_across_warps(emitter, plan, totals, in_warp)


def _combine_across_warps(
    emitter: Emitter, plan: TeamPlan, totals: list[Totals], in_warp: int
) -> None:
    code, top, access = emitter.code, emitter.code.top, emitter.addressing.access
    top.comment("Each warp leaves its totals in shared memory, and every thread combines them.")
    warp = Lane("warp", plan.team // in_warp, 1)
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
            [code.let(top, "partials", f"shared_array({dtype}, {size})") for dtype in total.types]
        )
        for array, name in zip(arrays[-1], total.names, strict=True):
            top.add(access("store", array, own, is_first, name))
    top.add("cuda.syncthreads()")
    for total, shared in zip(totals, arrays, strict=True):
        total.reduce_lanes([access("load", array, every, ()) for array in shared], "warp")
