"""The schedule of a nest, such as attention.

    stage the rows; find the first and the last tile of keys that the masks leave anything of
    for each such tile:
        wait for its slabs, and stage a later tile
        multiply the inner products
        raise the maximum, and rescale the totals that are linear in its weights
        add to the sums and to the outer product
    if that was not exact for some row, sweep all tiles again with the maximum known
    apply the factors that were deferred, and compute the outputs

The code between the products comes from the elemental emitter. The schedule only steps in at the
inner products, the weights, the deferred factors and the masks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xlapy.codegen.dot_schedule import multiply_slabs, zeros
from xlapy.codegen.elemental import Emission, Emitter
from xlapy.codegen.staging import Ring, operand_value, swizzled
from xlapy.codegen.tile_bounds import PARTIAL, SKIPPED, TileBounds
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Scope
from xlapy.hlo import ops
from xlapy.hlo.element_type import F32, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.indexing import Index, constant, simplify, within
from xlapy.passes.fusion.accesses import Accesses
from xlapy.passes.fusion.masks import Masks, threshold
from xlapy.passes.fusion.nest import combiner_of, is_op
from xlapy.passes.fusion.nested_plan import PlannedNest, is_indirect
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.reads import Lane, Read, guard, lanes_of, reads
from xlapy.passes.fusion.region import Region
from xlapy.passes.fusion.slabs import Slab, Staged, depth_of

LOWEST = "f32(-3.4028235e38)"


class NestedSchedule:
    def __init__(self, emitter: Emitter, accesses: Accesses, planned: PlannedNest) -> None:
        self.emitter, self.accesses, self.planned = emitter, accesses, planned
        self.nest, self.plan = planned.nest, planned.plan
        self.code, self.top, self.spell = emitter.code, emitter.code.top, emitter.addressing.spell
        self.row_lanes, self.key_lanes = (lanes_of([line]) for line in self.plan.scores)
        self.let = partial(self.code.let, self.top)
        size = planned.shared_bytes * 8 // self.plan.dtype.bits
        self.shared = self.let("ring", f"shared_array({self.plan.dtype}, {size})")
        self.rows = Ring(emitter, self.shared, planned.resident, 1)
        self.ring = Ring(emitter, self.shared, planned.streamed, self.plan.slots)
        self.reductions: dict[Instruction, Totals] = {}
        self.running: dict[Instruction, str] = {}  # The name of each total.
        self.kinds = self.floor = self.shift = ""

    def emit(self) -> None:
        """Leaves the finished totals known to the emitter."""
        plan, top, masks = self.plan, self.top, self.planned.masks
        self.rows.stage(top, "0")
        self.rows.commit(top)
        self.tile, self.stop = (
            self._live_tiles(masks) if masks else ("s32(0)", f"s32({plan.steps})")
        )
        self.tile, self.stop = self.let("tile", self.tile), self.let("stop", self.stop)
        self.turn = self.let("turn", "s32(0)", "Counts the tiles that have gone through the ring.")
        self._start_totals()
        if self.nest.maximum:
            self._sweep_until_exact(self.running[self.nest.maximum])
        else:
            self._sweep(top)
        self._finish()

    def _live_tiles(self, masks: Masks) -> tuple[str, str]:
        plan, code, top, warps = self.plan, self.code, self.top, self.plan.threads // 32
        top.comment(f"A warp classifies a tile: {SKIPPED} if skipped, {PARTIAL} if partly masked.")
        self.kinds, step = self.let("kinds", f"shared_array(s32, {plan.steps})"), plan.step.name
        with code.block(
            f"for level in range({ceil_div(plan.steps, warps)}):", plan.step, top
        ) as body:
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
        return f"minimum({first}, {plan.steps})", f"maximum({last} + 1, 0)"

    def _start_totals(self) -> None:
        for x, total in self.nest.totals.items():
            if x is self.nest.outer:
                over = self.row_lanes + lanes_of(self.plan.fragment[1:])
                self.running[x] = zeros(self.emitter, self.top, x.name, F32, over)
            else:
                index = self.planned.at(Read(x, total.index)).index
                self.reductions[x] = Totals(self.emitter, x, index, self.top)
                self.emitter.run(self.reductions[x].start((self.row_lanes,)))
                (self.running[x],) = self.reductions[x].names

    def _sweep_until_exact(self, maximum: str) -> None:
        plan, masks, code = self.plan, self.planned.masks, self.code
        fill = masks.fill if masks and masks.fill is not None else -float("inf")
        skips = self.let("skips", f"{self.stop} - {self.tile} < {plan.steps}")
        comment = "Until it is final, so that a leading tile of -inf adds zeros."
        self.floor = self.let("floor", LOWEST, comment)
        again = self.let("again", "pred(True)")
        body = Scope(f"while {again}:")
        self._sweep(body)
        body.comment("Sweep again, as the program is written, if a row's maximum does not allow")
        body.lines.append("# for the tiles that were skipped, or is not finite.")
        least = f"select({skips}, f32({threshold(fill)!r}), f32(-inf))"
        inexact = f"~(({maximum} > {least}) & ({maximum} < inf))"
        if inside := guard([within(self.planned.row, self.planned.lines)]):
            inexact = f"{inexact} & {self.emitter.addressing.condition(inside)}"
        body.add(f"{again} = any_in_block({inexact}) & ({self.floor} > -inf)")
        with code.block(f"if {again}:", plan.step, body) as redo:
            redo.add(f"{maximum} = select({skips}, maximum({maximum}, f32({fill!r})), {maximum})")
            redo.add(
                f"{self.tile}, {self.stop}, {self.floor} = s32(0), s32({plan.steps}), f32(-inf)"
            )
            for name in self.running.values():
                redo.lines += [f"{name} = select(True, 0, {name})"] * (name != maximum)
        self.top.lines.append(body)

    def _stage(self, scope: Scope, lead: str) -> None:
        step = self.plan.step
        scope.add(f"{step.name} = {self.tile} + {lead}")
        with self.code.block(f"if {step.name} < {self.stop}:", step, scope) as body:
            self.ring.stage(body, self.code.let(body, "later", f"{self.turn} + {lead}"))
        self.ring.commit(scope)

    def _sweep(self, scope: Scope) -> None:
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

    def _step_in(self, scores: dict[Instruction, str]) -> None:
        """Takes some instructions out of the elemental emitter's hands, for the sweep."""
        nest, masks, overrides = self.nest, self.planned.masks, self.emitter.overrides
        for x, name in scores.items():
            overrides[x] = partial(self._score, name)
        for (x, _), slabs in self.planned.planes.items():
            overrides[x] = partial(self._plane, slabs)
        overrides |= {x: self._exponential for x, _ in nest.edges if is_op(x, "exponential")}
        overrides |= dict.fromkeys(nest.deferred, self._without_factor)
        overrides |= dict.fromkeys(masks.selects if masks else (), self._mask)

    def _load_early(self) -> None:
        """What the terms read from memory is fetched while the tensor cores work."""
        nest, masks = self.nest, self.planned.masks
        only_partial = [c.operand for c, _ in masks.selects.values()] if masks else []
        late = Region.of(nest.region.members, only_partial)
        for own in nest.edges.values():
            for read in own:
                is_input = read.operand not in nest.region.members and nest.has_keys(read)
                is_needed = read.operand not in (*late.inputs, *only_partial)
                if is_input and is_needed and not is_indirect(read.index):
                    self._value(self.planned.at(read))

    def _value(self, read: Read) -> str:
        return self.emitter.run(self.emitter.values([read]))[0]

    def _score(self, name: str, x: Instruction, index: Index, scope: Scope) -> Emission:
        yield from ()
        return [
            name
            if x.array.dtype is F32
            else self.code.let(scope, x.name, f"{x.array.dtype}({name})")
        ]

    def _plane(self, slabs: list[Staged], x: Instruction, index: Index, scope: Scope) -> Emission:
        yield from ()
        (row, key), first, depth = self.plan.scores, slabs[0].slab, depth_of(self.plan.dtype)
        place = first.place(row, key % depth) + key // depth * (first.end - first.start)
        start, lanes = swizzled(self.emitter, self.shared, first, simplify(place))
        text = f"load({self.shared}, {self.slot} + {start}, {lanes}, aligned=2)"
        if first.is_transposed:
            text = text.replace(", aligned=2", "")
        return [self.code.let(scope, f"{x.name}_tile", text)]

    def _exponential(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        if x in self.nest.weights:
            argument = f"f32({(yield self.planned.at(self.nest.weights[x]))[0]}) - {self.shift}"
        else:
            argument = f"f32({(yield reads(x, index).operands[0])[0]})"
        text = f"{x.array.dtype}(fast_exponential({argument}))"
        return [self.code.let(scope, x.name, text, f"{x.shape} {x.op.opcode}")]

    def _without_factor(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        return (yield reads(x, index).operands[1 - self.nest.deferred[x]])

    def _patched(self, hint: str, value: str, test: str, patch: Callable[[str], str]) -> str:
        """A tile of scores, which is changed only in the tiles of keys where `test` holds."""
        over = self.spell(self.row_lanes + self.key_lanes)
        name = self.code.let(self.body, hint, f"broadcast({value}, {over})")
        with self.code.block(f"if {test}:", self.plan.step, self.body) as rare:
            rare.add(f"{name} = {patch(name)}")
        return name

    def _mask(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        assert self.planned.masks is not None
        (condition, *choices), keeps = reads(x, index).operands, self.planned.masks.selects[x][1]
        kept, fill = yield from self.emitter.values(choices[:: 1 if keeps else -1])

        def patch(name: str) -> str:
            return f"select({'~' * (not keeps)}{self._value(condition)}, {name}, {fill})"

        test = f"load({self.kinds}, {self.tile}) <= {PARTIAL}"
        return [self._patched(x.name, kept, test, patch)]

    def _term(self, x: Instruction, dtype: ElementType, neutral: str) -> str:
        """The terms of a total, of which those past the last key change nothing."""
        planned, plan = self.planned, self.plan
        value = operand_value(self.emitter, planned.at(self.nest.totals[x].term), dtype)
        if planned.length % plan.keys == 0:
            return f"broadcast({value}, {self.spell(self.row_lanes + self.key_lanes)})"

        def patch(name: str) -> str:
            inside = guard([within(planned.key, planned.length)])
            return f"select({self.emitter.addressing.condition(inside)}, {name}, {neutral})"

        return self._patched("term", value, f"{self.tile} == {plan.steps - 1}", patch)

    def _accumulate(self) -> None:
        nest, body = self.nest, self.body
        for x, total in sorted(
            self.reductions.items(), key=lambda pair: pair[0] is not nest.maximum
        ):
            term = self._term(x, F32, total.neutrals[0])
            own = f"reduce_lanes({total.combine}, {term}, {self.spell(self.key_lanes)})"
            if x is nest.maximum:
                self._raise_maximum(self.running[x], own)
            else:
                total.merge(body, [own])
        if nest.outer:
            self._add_to_outer_product(
                self.running[nest.outer], self._term(nest.outer, self.plan.dtype, "0")
            )

    def _raise_maximum(self, maximum: str, own: str) -> None:
        let = partial(self.code.let, self.body)
        raised = let("raised", f"maximum({maximum}, reduce_quad(maximum, {own}))")
        self.shift = let("shift", f"maximum({raised}, {self.floor})")
        scale = let(
            "scale", f"select({self.floor} > -inf, fast_exponential({maximum} - {self.shift}), 1)"
        )
        self.body.add(f"{maximum} = {raised}")
        for x, total in self.nest.totals.items():
            if total.path and total.path[-1][0] in self.nest.weights:
                self.body.add(f"{self.running[x]} = {self.running[x]} * {scale}")

    def _add_to_outer_product(self, totals: str, terms: str) -> None:
        planned, plan, body = self.planned, self.plan, self.body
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

    def _finish(self) -> None:
        nest, top = self.nest, self.top
        top.comment("Finish the totals, each after those that its deferred factors need.")
        for x in sorted(nest.totals, key=lambda x: x.id):
            name, total = self.running[x], nest.totals[x]
            if x is not nest.outer and x is not nest.maximum:
                name = self.let(x.name, f"reduce_quad({combiner_of(x)}, {name})")
            # A select may have put zeros where a factor that is not finite would leave none.
            keeps_zeros = any(isinstance(y.op, ops.Select) for y, _ in total.path)
            for y, index in (element for element in total.path if element[0] in nest.deferred):
                factor = self.planned.at(nest.edges[y, index][nest.deferred[y]], key=constant(0))
                text = f"{name} {'/' if is_op(y, 'divide') else '*'} f32({self._value(factor)})"
                name = self.let(
                    x.name, f"select({name} == 0, {name}, {text})" if keeps_zeros else text
                )
            if x is nest.outer:
                name = self.let(x.name, f"{x.array.dtype}({name})", f"{x.shape} dot")
            else:
                self.reductions[x].names = [name]
                (name,) = self.reductions[x].finish()
            self.emitter.overrides[x] = partial(self._finished, name)

    def _finished(self, name: str, x: Instruction, index: Index, scope: Scope) -> Emission:
        yield from ()
        return [name]
