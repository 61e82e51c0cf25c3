"""Schedules: the part of a kernel that owns its threads and memory.

A schedule knows nothing of what is fused into it. It emits a task, the code for one `block`, by
asking the elemental emitter for values at the indices of its plan.

| Plan | Schedule |
|---|---|
| loop, transpose | compute every output at the thread's tile, then store them |
| update | compute the updates and their places, then store or combine them |
| scan | step along a line with a running total, storing as it goes |
| row, column | sweep and combine, stage by stage; see `team_schedule.py` |
| dot, skinny | multiply on tensor cores, then store; see `dot_schedule.py` |
| nested | sweep the keys of attention, then store; see `nests/` |

XLA counterpart: LoopFusion, TransposeFusion, ScatterFusion and ReductionFusion. XLA has no scan
schedule, and expands a cumulative sum into a tree of windows.
"""

from __future__ import annotations

from functools import partial

from xlapy.codegen.dot_schedule import DotSchedule, epilogue, multiply_skinny
from xlapy.codegen.elemental import Emitter
from xlapy.codegen.nests.cpu import CpuNest
from xlapy.codegen.nests.gpu import GpuNest
from xlapy.codegen.team_schedule import TeamSchedule, sweep_by_block
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Scope
from xlapy.codegen.writes import Outputs, emit_writes
from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.accesses import Accesses, updater
from xlapy.passes.fusion.dot_plan import DotPlan, SkinnyPlan
from xlapy.passes.fusion.nests.slabs import StagedNest
from xlapy.passes.fusion.plans import ScanPlan, TeamPlan, UpdatePlan
from xlapy.passes.fusion.reads import Read


def emit_task(emitter: Emitter, accesses: Accesses, outputs: Outputs) -> None:
    plan = accesses.plan
    emitter.overrides |= dict.fromkeys(
        (read.operand for read in accesses.by_block), partial(sweep_by_block, emitter, plan.thread)
    )
    if isinstance(plan, TeamPlan):
        TeamSchedule(emitter, accesses, plan, outputs).emit()
    elif isinstance(plan, UpdatePlan):
        _emit_update(emitter, accesses, plan, outputs)
    elif isinstance(plan, ScanPlan):
        _emit_scan(emitter, accesses, plan, outputs)
    elif accesses.nest:
        schedule = GpuNest if isinstance(accesses.nest, StagedNest) else CpuNest
        schedule(emitter, accesses.nest).emit(accesses.writes, outputs)
    elif isinstance(plan, DotPlan | SkinnyPlan):
        ((x,),) = accesses.stages
        finished = (
            DotSchedule(emitter, accesses, plan).multiply()
            if isinstance(plan, DotPlan)
            else multiply_skinny(emitter, accesses, plan)
        )
        with epilogue(emitter, x, plan, finished) as body:
            emit_writes(emitter, accesses.writes, outputs, body)
    else:
        emit_writes(emitter, accesses.writes, outputs, emitter.code.top)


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
        emit_writes(emitter, accesses.writes, outputs, body)
