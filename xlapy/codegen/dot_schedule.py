"""The schedules of a product: a sweep on tensor cores, and then an epilogue.

    dot       stage the first steps
              for each step:  wait for its slabs; start its product; stage a later step meanwhile
    skinny    for each step:  compute both operands in registers, and multiply them

Both end by passing their totals through shared memory. That turns the tensor cores' scattered
totals into whole vectors, and it is where the warps of a skinny product add theirs up.

XLA counterpart: the Triton GEMM emitter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.staging import Ring, operand_value, swizzled, warp_number
from xlapy.codegen.writer import Scope
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.graph import Instruction
from xlapy.indexing import Expression, Index, constant, simplify
from xlapy.passes.fusion.accesses import Accesses, metadata_read
from xlapy.passes.fusion.dot_plan import SIDES, DotPlan, ProductPlan, SkinnyPlan
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.reads import Lane, Read, Step, is_fixed, lanes_of, substituted
from xlapy.passes.fusion.slabs import PANEL, VECTORS, WARPGROUP, Slab


class Finished(NamedTuple):
    """A block's totals, and the shared memory through which they leave."""

    totals: str
    shared: str
    dtype: ElementType
    parts: int = 1  # One for each warp, if they are still to be added up.


def zeros(emitter: Emitter, scope: Scope, hint: str, dtype: ElementType, over: Expression) -> str:
    return emitter.code.let(scope, hint, f"broadcast({dtype}(0), {emitter.addressing.spell(over)})")


def multiply_slabs(
    emitter: Emitter,
    scope: Scope,
    totals: str,
    shared: str,
    slabs: tuple[Slab, Slab],
    slots: tuple[str, str],
    fma_lines: Index | None,
    *keywords: str,
) -> None:
    """Adds the product of a tall and a wide slab: on tensor cores, or by FMA at some lines."""
    (tall, wide), addressing = slabs, emitter.addressing
    if fma_lines is None:
        text = f"{warp_number(emitter)} // {WARPGROUP // 32} * {PANEL * tall.depth} + {tall.start}"
        panel = addressing.once(text, emitter.code.top, "panel", lambda: text)
        starts = f"{slots[0]} + {panel}", f"{slots[1]} + {wide.start}"
        flags = (
            f"{n}_transposed=True" for n, s in (("tall", tall), ("wide", wide)) if s.is_transposed
        )
        arguments = ", ".join([totals, shared, *starts, *flags, *keywords])
        return scope.add(f"{totals} = start_product({arguments})")
    # A thread loads a vector of the sweep from each of its lines, and uses it many times.
    term, vector, tiles = Lane("term", tall.depth // VECTORS, 3), Step("step2", VECTORS), []
    with emitter.code.loop(vector, scope) as body:
        for slab, slot, line in zip(slabs, slots, fma_lines, strict=True):
            place = simplify(slab.place(line, vector * term.range.size + term))
            start, lanes = swizzled(emitter, shared, slab, place)
            text = f"load({shared}, {slot} + {start}, {lanes}, aligned={term.range.size})"
            tiles.append(emitter.code.let(body, slab.name, text))
        return body.add(f"{totals} = fma_lanes({', '.join(tiles)}, {totals})")


class DotSchedule:
    def __init__(self, emitter: Emitter, accesses: Accesses, plan: DotPlan) -> None:
        self.emitter, self.plan, self.accesses = emitter, plan, accesses
        self.code, self.top, self.addressing = emitter.code, emitter.code.top, emitter.addressing
        size = plan.shared_bytes * 8 // plan.dtype.bits
        self.shared = self.code.let(self.top, "ring", f"shared_array({plan.dtype}, {size})")
        self.ring = Ring(emitter, self.shared, accesses.staged, plan.slots)

    def multiply(self) -> Finished:
        plan, code, top, step = self.plan, self.code, self.top, self.plan.step
        with code.block(f"for {step.name} in range({plan.ahead}):", step, top) as body:
            self.ring.stage(body, step.name)
            self.ring.commit(body)
        top.comment(f"Multiply one step while staging the one that is {plan.ahead} further on.")
        totals = zeros(self.emitter, top, "totals", plan.total_type, lanes_of(plan.fragment))
        metadata = plan.is_sparse and code.let(top, "metadata", self._metadata(constant(0)))
        header = f"for {step.name} in range({plan.ahead}, {plan.ahead + plan.steps}):"
        turn = Step(step.name, plan.ahead + plan.steps)
        with code.block(header, turn, top) as body:
            current = code.let(body, "current", f"s32({step.name}) - {plan.ahead}")
            self.ring.wait(body, current, plan.ahead - 1)
            body.add("cuda.syncthreads()")
            slot, slabs = (
                self.ring.slot(body, current),
                (plan.slab(plan.tall), plan.slab(1 - plan.tall)),
            )
            lines = None if plan.on_tensor_cores else plan.fragment
            keywords = [f"metadata={metadata}"] * plan.is_sparse
            multiply_slabs(
                self.emitter, body, totals, self.shared, slabs, (slot, slot), lines, *keywords
            )
            if plan.ahead < plan.steps:
                with code.block(f"if {step.name} < {plan.steps}:", step, body) as later:
                    self.ring.stage(later, step.name)
            self.ring.commit(body)
            upcoming = metadata and self._metadata(turn - plan.ahead + 1)
            if plan.on_tensor_cores:
                body.add(f"{totals} = wait_for_products({totals}, {plan.unfinished})")
            body.lines += [f"{metadata} = {upcoming}"] * plan.is_sparse
        if plan.unfinished:
            top.add(f"{totals} = wait_for_products({totals}, 0)")
        top.comment(f"Regroup the {math.prod(plan.tile)} totals, so that a thread has neighbours.")
        tile = code.let(top, "finished", f"recycle({self.shared}, {plan.held_type})")
        return Finished(f"{plan.held_type}({totals})", tile, plan.held_type)

    def _metadata(self, step: Expression) -> str:
        x, index, _ = metadata_read(self.accesses.stages[0][0], self.plan)
        read = Read(x, substituted(index, {self.plan.step: step}))
        return self.emitter.run(self.emitter.values([read]))[0]


def multiply_skinny(emitter: Emitter, accesses: Accesses, plan: SkinnyPlan) -> Finished:
    code, top, operands, ((x,),) = emitter.code, emitter.code.top, [], accesses.stages
    # No load moves across a barrier, so all that can goes first and shares one wait.
    loads = (Read(y, i) for y in accesses.loads for i in accesses.loads[y] if is_fixed(i))
    emitter.run(emitter.values(read for read in loads if read.operand.array.dtype.bits > 8))
    emitter.run(emitter.values(accesses.by_block))
    rows, columns = (lanes_of([line]) for line in plan.fragment)
    totals = zeros(emitter, top, "totals", plan.total_type, rows + columns)
    with code.loop(plan.step, top) as body:
        for side in plan.tall, 1 - plan.tall:
            value = operand_value(emitter, plan.operand(x, side).at(*plan.share(side)), plan.dtype)
            over = emitter.addressing.spell(lanes_of(plan.share(side)))
            operands.append(code.let(body, SIDES[side], f"broadcast({value}, {over})"))
        body.add(f"{totals} = warp_product({totals}, {', '.join(operands)})")
    top.comment("Each warp has swept a part. Their totals meet in shared memory.")
    size = plan.warps * plan.result_elements
    tile = code.let(top, "finished", f"shared_array({plan.total_type}, {size})")
    return Finished(totals, tile, plan.total_type, plan.warps)


@contextmanager
def epilogue(
    emitter: Emitter, x: Instruction, plan: ProductPlan, finished: Finished
) -> Iterator[Scope]:
    """A loop in which the value of the product `x` is known at the plan's position."""
    code, top, access = emitter.code, emitter.code.top, emitter.addressing.access
    totals, tile, dtype, parts = finished
    own = plan.fragment[plan.tall], plan.fragment[1 - plan.tall]
    place = plan.result_place(own) + plan.thread // 32 * plan.result_elements * (parts > 1)
    top.add(access("store", tile, simplify(place), plan.within_tile(own), totals))
    top.add("cuda.syncthreads()")
    if parts > 1 and (busy := ceil_div(math.prod(plan.tile), plan.width)) < plan.threads:
        top.lines.append(Scope(f"if thread >= {busy}:", ["return"]))
    with code.loop(plan.write_step, top) as body:
        place = plan.result_place(plan.in_tile) + Lane("warp", parts, 2) * plan.result_elements
        value = access("load", tile, simplify(place), plan.within_tile(plan.in_tile))
        value = f"reduce_lanes(add, {value}, warp)" if parts > 1 else value
        value = value if dtype is x.array.dtype else f"{x.array.dtype}({value})"
        name = code.let(body, x.name, value, f"{x.shape} {x.op.opcode}")
        (position,) = plan.positions
        code.scope_of(position).values[x, position] = [name]
        yield body
