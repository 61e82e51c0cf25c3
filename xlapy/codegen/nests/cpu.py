"""A nest on a CPU: the rows of a block are the lanes of a few vectors.

A tile has so few keys that its scores stay in registers. Both products then multiply a vector of
rows by one element of a key at a time. The rows' operands, transposed once, and the outer
product's totals wait on the stack, in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from xlapy.codegen.dot_schedule import zeros
from xlapy.codegen.nests.schedule import NestedSchedule
from xlapy.codegen.nests.tile_bounds import SKIPPED, TileBounds
from xlapy.codegen.staging import operand_value
from xlapy.codegen.writer import Scope
from xlapy.hlo.element_type import F32
from xlapy.hlo.graph import Instruction
from xlapy.indexing import Expression, simplify
from xlapy.passes.fusion.nests.masks import Masks
from xlapy.passes.fusion.reads import Step


class CpuNest(NestedSchedule):
    def _access(self, function: str, array: str, line: Expression, *value: str) -> str:
        place = simplify(line * self.plan.rows + self.row_lanes)
        return self.emitter.addressing.access(function, array, place, (), *value)

    def _start(self) -> None:
        self.rows: dict[Instruction, str] = {}
        for x in self.nest.inner:
            term = self.planned.term_steps(x)[0]
            self.rows[x] = self.let(
                "rows", f"shared_array(f32, {term.range.size * self.plan.rows})"
            )
            with self.code.loop(term, self.top) as body:
                value = operand_value(self.emitter, self.planned.operand_reads(x)[0], F32)
                body.add(self._access("store", self.rows[x], term, value))
        if outer := self.nest.outer:
            self.outer = self.let(
                outer.name, f"shared_array(f32, {self.plan.columns * self.plan.rows})"
            )
            self._update_outer(self.top, lambda _: "f32(0)")

    def _live_tiles(self, masks: Masks) -> tuple[str, str]:
        steps, step = self.plan.steps, self.plan.step
        first, stop = self.let("first_live", f"s32({steps})"), self.let("stop_live", "s32(0)")
        with self.code.block(f"for {step.name} in range({steps}):", step, self.top) as body:
            kind = TileBounds(self.emitter, self.planned, body).classify(masks)
            kind = self.code.let(body, "kind", kind)
            body.add(f"store({self.kinds}, {step.name}, {kind})")
            with self.code.block(f"if {kind} != {SKIPPED}:", step, body) as live:
                live.add(f"{first}, {stop} = minimum({first}, {step.name}), s32({step.name}) + 1")
        return first, stop

    def _sweep(self, scope: Scope) -> None:
        step = self.plan.step
        with self.code.block(f"while {self.tile} < {self.stop}:", step, scope) as self.body:
            self.body.add(f"{step.name} = s64({self.tile})")
            self._step_in({x: self._inner_product(x) for x in self.nest.inner})
            self._accumulate()
            self.emitter.overrides.clear()
            self.body.add(f"{self.tile} = {self.tile} + 1")

    def _inner_product(self, x: Instruction) -> str:
        scores = zeros(self.emitter, self.body, x.name, F32, self.row_lanes + self.key_lanes)
        term = self.planned.term_steps(x)[1]
        with self.code.loop(term, self.body) as body:
            keys = operand_value(self.emitter, self.planned.operand_reads(x)[1], F32)
            body.add(
                f"{scores} = fma({keys}, {self._access('load', self.rows[x], term)}, {scores})"
            )
        return scores

    def _add_to_outer_product(self, terms: str) -> None:
        assert self.nest.outer is not None
        column = self.planned.term_steps(self.nest.outer)[1]
        with self.code.loop(column, self.body) as body:
            values = operand_value(
                self.emitter, self.planned.operand_reads(self.nest.outer)[0], F32
            )
            values = f"broadcast({values}, {self.spell(self.key_lanes)})"
            total = f"fma_lanes({terms}, {values}, {self._access('load', self.outer, column)})"
            body.add(self._access("store", self.outer, column, total))

    def _update_outer(self, scope: Scope, change: Callable[[str], str]) -> None:
        column = Step("step3", self.plan.columns)
        with self.code.loop(column, scope) as body:
            old = self._access("load", self.outer, column)
            body.add(self._access("store", self.outer, column, change(old)))

    def _combined(self, combine: str, name: str) -> str:
        return name

    @contextmanager
    def _epilogue(self) -> Iterator[tuple[Scope, str]]:
        column = self.plan.fragment[1]
        with self.code.loop(column, self.top) as body:
            yield body, self._access("load", self.outer, column)
