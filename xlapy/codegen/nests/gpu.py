"""A nest on a GPU: slabs go round a ring, and both products are on tensor cores.

The scores never leave the registers. As 16-bit weights they are already laid out as the outer
product wants its first operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from xlapy.codegen.dot_schedule import multiply_slabs, zeros
from xlapy.codegen.elemental import Emission
from xlapy.codegen.nests.schedule import NestedSchedule
from xlapy.codegen.nests.tile_bounds import SKIPPED, TileBounds
from xlapy.codegen.staging import Ring, swizzled
from xlapy.codegen.writer import Scope
from xlapy.hlo.element_type import F32
from xlapy.hlo.graph import Instruction
from xlapy.indexing import Index, simplify, within
from xlapy.passes.fusion.nests.masks import Masks
from xlapy.passes.fusion.nests.slabs import StagedNest
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.reads import Lane, guard, is_indirect, lanes_of
from xlapy.passes.fusion.region import Region
from xlapy.passes.fusion.slabs import Slab, Staged, depth_of


class GpuNest(NestedSchedule):
    planned: StagedNest

    def _start(self) -> None:
        plan, planned = self.plan, self.planned
        size = planned.shared_bytes * 8 // plan.dtype.bits
        self.shared = self.let("ring", f"shared_array({plan.dtype}, {size})")
        self.rows = Ring(self.emitter, self.shared, planned.resident, 1)
        self.ring = Ring(self.emitter, self.shared, planned.streamed, plan.slots)
        self.rows.stage(self.top, "0")
        self.rows.commit(self.top)
        self.turn = self.let("turn", "s32(0)", "Counts the tiles that have gone through the ring.")
        if x := self.nest.outer:
            over = self.row_lanes + lanes_of(plan.fragment[1:])
            self.outer = zeros(self.emitter, self.top, x.name, F32, over)

    def _live_tiles(self, masks: Masks) -> tuple[str, str]:
        plan, code, top, warps = self.plan, self.code, self.top, self.plan.threads // 32
        header, step = f"for level in range({ceil_div(plan.steps, warps)}):", plan.step.name
        with code.block(header, plan.step, top) as body:
            number = code.let(body, "number", f"s32(level) * {warps} + s32(thread) // 32")
            body.add(f"{step} = minimum({number}, {plan.steps - 1})")
            kind = TileBounds(self.emitter, self.planned, body).classify(masks)
            is_own = f"(thread % 32 == 0) & ({number} < {plan.steps})"
            body.add(f"store({self.kinds}, {step}, {kind}, where={is_own})")
        top.add("cuda.syncthreads()")
        lanes = self.spell(Lane("tile_lane", ceil_div(plan.steps, 32), 0) * 32)
        tiles = self.let("tiles", f"s32(thread) % 32 + {lanes}")
        exists = self.let("exists", f"{tiles} < {plan.steps}")
        is_live = f"{exists} & (load({self.kinds}, {tiles}, where={exists}) != {SKIPPED})"
        first, last = code.names("first_live"), code.names("last_live")
        top.add(f"{first}, {last} = warp_extremes({tiles}, {is_live})")
        return f"uniform(minimum({first}, {plan.steps}))", f"uniform(maximum({last} + 1, 0))"

    def _stage(self, scope: Scope, lead: str) -> None:
        step = self.plan.step
        scope.add(f"{step.name} = {self.tile} + {lead}")
        with self.code.block(f"if {step.name} < {self.stop}:", step, scope) as body:
            self.ring.stage(body, self.code.let(body, "later", f"{self.turn} + {lead}"))
        self.ring.commit(scope)

    def _sweep(self, scope: Scope) -> None:
        if (blocks := self.plan.cluster) > 1:
            count = f"maximum({self.stop} - {self.tile} + {blocks - 1}, 0) // {blocks}"
            share = self.code.let(
                scope, "share", count, "Of the tiles, for each block of the cluster."
            )
            scope.add(f"{self.tile} = {self.tile} + s32(block) % {blocks} * {share}")
            scope.add(f"{self.stop} = minimum({self.stop}, {self.tile} + {share})")
        plan, leads = self.plan, Scope(f"for level in range({self.plan.ahead}):")
        self._stage(leads, "s32(level)")
        scope.lines.append(leads)
        self.rows.wait(scope, "0", plan.ahead * bool(self.ring.by_threads))
        with self.code.block(f"while {self.tile} < {self.stop}:", plan.step, scope) as body:
            self.ring.wait(body, self.turn, plan.ahead - 1)
            body.add("cuda.syncthreads()")
            self.body, self.slot = body, self.ring.slot(body, self.turn)
            scores = {x: self._start_inner_product(x) for x in self.nest.inner}
            self._stage(body, str(plan.ahead))
            body.add(f"{plan.step.name} = {self.tile}")
            self._step_in(scores)
            for x, slabs in self.planned.planes.items():
                self.emitter.overrides[x] = partial(self._plane, slabs)
            self._load_early()
            for name in scores.values() if plan.on_tensor_cores else ():
                body.add(f"{name} = wait_for_products({name}, 0)")
            self._accumulate()
            self.emitter.overrides.clear()
            body.add(f"{self.tile}, {self.turn} = {self.tile} + 1, {self.turn} + 1")

    def _multiply(self, totals: str, lines: Index, tall: Slab, wide: Slab, *extra: str) -> None:
        """The tall slab stays where it is, and the wide one is in the tile's slot."""
        places = "s32(0)", self.slot
        multiply_slabs(
            self.emitter,
            self.body,
            totals,
            self.shared,
            (tall, wide),
            places,
            None if self.plan.on_tensor_cores else lines,
            *extra,
        )

    def _start_inner_product(self, x: Instruction) -> str:
        name = zeros(self.emitter, self.body, x.name, F32, self.row_lanes + self.key_lanes)
        pairs = zip(self.planned.row_sides[x], self.planned.key_sides[x], strict=True)
        for number, (rows, keys) in enumerate(pairs):
            self._multiply(
                name, self.plan.scores, rows.slab, keys.slab, *["fresh=True"] * (number == 0)
            )
        return name

    def _load_early(self) -> None:
        """What the terms read from memory is fetched while the tensor cores work."""
        nest, masks = self.nest, self.planned.masks
        only_partial = [c.operand for c, _ in masks.selects.values()] if masks else []
        late = Region.of(nest.region.members, only_partial)
        for read in nest.inputs:
            is_needed = nest.has_keys(read) and read.operand not in (*late.inputs, *only_partial)
            if is_needed and not is_indirect(read.index):
                self._value(self.planned.at(read))

    def _plane(self, slabs: list[Staged], x: Instruction, index: Index, scope: Scope) -> Emission:
        yield from ()
        (row, key), first, depth = self.plan.scores, slabs[0].slab, depth_of(self.plan.dtype)
        place = first.place(row, key % depth) + key // depth * (first.end - first.start)
        start, lanes = swizzled(self.emitter, self.shared, first, simplify(place))
        text = f"load({self.shared}, {self.slot} + {start}, {lanes}, aligned=2)"
        if first.is_transposed:
            text = text.replace(", aligned=2", "")
        return [self.code.let(scope, f"{x.name}_tile", text)]

    def _add_to_outer_product(self, terms: str) -> None:
        planned, plan, body, totals = self.planned, self.plan, self.body, self.outer
        values = [staged.slab for staged in planned.values]
        if not planned.terms:
            flag = ", transposed=True" * values[0].is_transposed
            start = f"{self.slot} + {values[0].start}"
            body.add(
                f"{totals} = start_product_of({totals}, {terms}, {self.shared}, {start}{flag})"
            )
        else:
            (row, key), first = plan.scores, planned.terms[0]
            place = first.place(row, key % first.depth) + key // first.depth * (
                first.end - first.start
            )
            start, lanes = swizzled(self.emitter, self.shared, first, simplify(place))
            body.add(f"store({self.shared}, {start}, {terms}, {lanes}, aligned=2)")
            body.add(f"wait_for_copies({plan.ahead})", "It also shows stores to tensor cores.")
            body.add("cuda.syncthreads()")
            for tall, wide in zip(planned.terms, values, strict=True):
                self._multiply(totals, plan.fragment, tall, wide)
        if plan.on_tensor_cores:
            body.add(f"{totals} = wait_for_products({totals}, 0)")

    def _update_outer(self, scope: Scope, change: Callable[[str], str]) -> None:
        scope.add(f"{self.outer} = {change(self.outer)}")

    def _combined(self, combine: str, name: str, *, across_quad: bool = True) -> str:
        value = f"reduce_quad({combine}, {name})" if across_quad else name
        if (blocks := self.plan.cluster) == 1:
            return value
        # Only the first block stores, and most of its rows may be padding.
        first_row = simplify(self.plan.first_row + self.plan.thread // 32 * 16)
        wanted = [within(first_row, self.planned.lines), within(self.plan.block % blocks, 1)]
        where = "" if across_quad else f", {self.emitter.addressing.condition(guard(wanted))}"
        return f"reduce_cluster({combine}, {value}, {blocks}, {self.plan.threads}{where})"

    @contextmanager
    def _epilogue(self) -> Iterator[tuple[Scope, str]]:
        yield self.top, self._combined("add", self.outer, across_quad=False)
