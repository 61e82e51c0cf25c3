"""The schedule of a product: a pipeline, and then an epilogue.

    stage the first steps
    for each step:  wait for its operands; start its product; stage a later step meanwhile
    pass the totals through shared memory, and compute the outputs from them

An operand that is only a view of an input is copied asynchronously. Any other comes from the
elemental emitter, so a prologue such as dequantisation is computed on the way to shared memory.
The detour at the end turns the tensor cores' scattered totals into whole vectors.

XLA counterpart: the Triton GEMM emitter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.writer import Scope
from xlapy.indexing import simplify
from xlapy.indexing.expression import add_terms
from xlapy.passes.fusion.accesses import Accesses, Staged
from xlapy.passes.fusion.dot_plan import PANEL, SIDES, VECTORS, WARPGROUP, DotPlan
from xlapy.passes.fusion.reads import Lane, Step, lanes_of, locate, split_lanes


class DotSchedule:
    def __init__(self, emitter: Emitter, accesses: Accesses, plan: DotPlan) -> None:
        self.emitter, self.plan, self.staged = emitter, plan, accesses.staged
        self.code, self.top, self.addressing = emitter.code, emitter.code.top, emitter.addressing
        ((self.product,),) = accesses.stages
        size = plan.shared_bytes * 8 // plan.dtype.bits
        self.ring = self.code.let(self.top, "ring", f"shared_array({plan.dtype}, {size})")

    def _slot(self, scope: Scope, step: str) -> str:
        plan = self.plan
        return self.code.let(scope, "slot", f"s32({step}) % {plan.slots} * {plan.slot_elements}")

    def _first(self, side: int) -> int:
        """Where an operand begins in a slot."""
        return side * self.plan.tile[0] * self.plan.depth

    def _place(self, side: int, slot: str) -> tuple[str, str]:
        """The start and lanes of what a thread stages. Only the start needs the swizzle."""
        plan, place = self.plan, self.plan.stagings[side].place
        lanes = add_terms(
            (atom, factor)
            for atom, factor in split_lanes(place).lanes.terms
            if factor == 1 or factor % (8 * plan.depth) == 0
        )
        start = place - lanes + self._first(side)
        swizzled = self.addressing.once(
            ("swizzled", side),
            self.top,
            f"{SIDES[side]}_place",
            lambda: f"swizzle({self.ring}, {self.addressing.spell(start)})",
        )
        return f"{slot} + {swizzled}", self.addressing.spell(lanes)

    def _copy(self, staged: Staged, place: str, places: str) -> str:
        assert staged.source is not None
        x, index, where = staged.source
        start, lanes, aligned = split_lanes(locate(index, x.array.dims)[0])
        source = self.emitter.buffers[x], self.addressing.named(start, "start")
        arguments = [self.ring, place, places, *source, self.addressing.spell(lanes), str(aligned)]
        arguments += [f"where={self.addressing.condition(where)}"] if where else []
        return f"copy_async({', '.join(arguments)})"

    def _stage(self, scope: Scope) -> None:
        plan, slot, stores = self.plan, self._slot(scope, self.plan.step.name), []
        # Copies go first and stores last, so that all the loads are in flight together.
        for side, staged in sorted(enumerate(self.staged), key=lambda pair: not pair[1].source):
            place, lanes = self._place(side, slot)
            if staged.source:
                scope.add(self._copy(staged, place, lanes), f"{staged.read.operand.shape}")
                continue
            (value,) = self.emitter.run(self.emitter.values([staged.read]))
            if staged.read.operand.array.dtype is not plan.dtype:
                value = f"{plan.dtype}({value})"
            if staged.read.where:
                value = f"select({self.addressing.condition(staged.read.where)}, {value}, 0)"
            vector = plan.depth // VECTORS
            stores.append(f"store({self.ring}, {place}, {value}, {lanes}, aligned={vector})")
        scope.lines += stores

    def _start_product(self, body: Scope, totals: str) -> None:
        plan, slot = self.plan, self._slot(body, f"{self.plan.step.name} - {self.plan.ahead}")
        if not plan.on_tensor_cores:
            return self._multiply_add(body, totals, slot)
        tall, wide = plan.tall, 1 - plan.tall
        panel = simplify(plan.thread // WARPGROUP * PANEL * plan.depth + self._first(tall))
        starts = self.addressing.named(panel, "panel"), str(self._first(wide))
        arguments = [totals, self.ring, *(f"{slot} + s32({start})" for start in starts)]
        for name, side in ("tall", tall), ("wide", wide):
            arguments += [f"{name}_transposed=True"] * plan.stagings[side].is_transposed
        return body.add(f"{totals} = start_product({', '.join(arguments)})")

    def _multiply_add(self, body: Scope, totals: str, slot: str) -> None:
        """A thread loads a vector of the sweep from each of its lines, and uses it many times."""
        plan, spell, tiles = self.plan, self.addressing.spell, []
        term, vector = Lane("term", plan.depth // VECTORS, 0), Step("step2", VECTORS, plan.step)
        with self.code.loop(vector, body) as inner:
            for side, line in zip((plan.tall, 1 - plan.tall), plan.fragment, strict=True):
                place = line * plan.depth + vector * term.range.size + term + self._first(side)
                start, lanes, _ = split_lanes(simplify(place))
                where = f"{slot} + swizzle({self.ring}, {spell(start)}), {spell(lanes)}"
                text = f"load({self.ring}, {where}, aligned={term.range.size})"
                tiles.append(self.code.let(inner, SIDES[side], text))
            inner.add(f"{totals} = fma_lanes({', '.join(tiles)}, {totals})")

    def multiply(self) -> str:
        """Runs the pipeline, and returns the name of the totals."""
        plan, code, top, step = self.plan, self.code, self.top, self.plan.step
        with code.block(f"for {step.name} in range({plan.ahead}):", step, top) as body:
            self._stage(body)
            body.add("commit_copies()")
        top.comment(f"Multiply one step while staging the one that is {plan.ahead} further on.")
        lanes = lanes_of(plan.fragment)
        zeros = f"broadcast({plan.total_type}(0), {self.addressing.spell(lanes)})"
        totals = code.let(top, "totals", zeros)
        body = Scope(f"for {step.name} in range({plan.ahead}, {plan.ahead + plan.steps}):")
        body.add(f"wait_for_copies({plan.ahead - 1})")
        body.add("cuda.syncthreads()")
        self._start_product(body, totals)
        if plan.ahead < plan.steps:
            with code.block(f"if {step.name} < {plan.steps}:", step, body) as later:
                self._stage(later)
        body.add("commit_copies()")
        if plan.on_tensor_cores:
            body.add(f"{totals} = wait_for_products({totals}, {plan.unfinished})")
        top.lines.append(body)
        if plan.unfinished:
            top.add(f"{totals} = wait_for_products({totals}, 0)")
        return totals

    @contextmanager
    def epilogue(self, totals: str) -> Iterator[Scope]:
        """A loop in which the product's value is known at the plan's position."""
        plan, code, top, access = self.plan, self.code, self.top, self.addressing.access
        x, held = self.product, plan.held_type
        own = plan.fragment[plan.tall], plan.fragment[1 - plan.tall]
        top.comment(f"Regroup the {math.prod(plan.tile)} totals, so that a thread has neighbours.")
        tile = code.let(top, "finished", f"recycle({self.ring}, {held})")
        top.add(access("store", tile, plan.result_place(own), (), f"{held}({totals})"))
        top.add("cuda.syncthreads()")
        with code.loop(plan.write_step, top) as body:
            value = access("load", tile, plan.result_place(plan.in_tile), ())
            value = value if held is x.array.dtype else f"{x.array.dtype}({value})"
            name = code.let(body, x.name, value, f"{x.shape} {x.op.opcode}")
            (position,) = plan.positions
            code.scope_of(position).values[x, position] = [name]
            yield body
