"""The schedule of a nest, such as attention.

    stage the rows; find the first and the last tile of keys that the masks leave anything of
    for each such tile:
        wait for its slabs, and stage a later tile
        multiply the inner products
        if the maximum has risen much, rescale the totals that are linear in its weights
        add to the sums and to the outer product
    if that was not exact for some row, sweep all tiles again with the maximum known
    apply the factors that were deferred, and compute the outputs

The code between the products comes from the elemental emitter. The schedule only steps in at the
inner products, the weights, the deferred factors and the masks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from xlapy.codegen.dot_schedule import multiply_slabs, zeros
from xlapy.codegen.elemental import Emission, Emitter
from xlapy.codegen.staging import Ring, operand_value, swizzled
from xlapy.codegen.tile_bounds import PARTIAL, SKIPPED, TileBounds
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Scope
from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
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

SLACK = 6  # A weight then stays below e^6, which f16 holds.
LARGEST_SHIFT = 256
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
        self.kinds = self.floor = self.shift = self.weights = ""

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
        return f"uniform(minimum({first}, {plan.steps}))", f"uniform(maximum({last} + 1, 0))"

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
        self.shift = self.let("shift", f"broadcast({self.floor}, {self.spell(self.row_lanes)})")
        again = self.let("again", "pred(True)")
        body = Scope(f"while {again}:")
        self._sweep(body)
        body.add(f"{maximum} = reduce_quad(maximum, {maximum})")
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
            redo.add(f"{self.shift} = {maximum}")
            for name in self.running.values():
                redo.lines += [f"{name} = select(True, 0, {name})"] * (name != maximum)
        self.top.lines.append(body)
        self._rescale(self.top, maximum)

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
        value = self.weights
        if x not in self.nest.weights:
            value = f"fast_exponential(f32({(yield reads(x, index).operands[0])[0]}))"
        text = value if x.array.dtype is F32 else f"{x.array.dtype}({value})"
        return [self.code.let(scope, x.name, text, f"{x.shape} {x.op.opcode}")]

    def _without_factor(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        return (yield reads(x, index).operands[1 - self.nest.deferred[x]])

    def _as_tile(self, hint: str, value: str) -> str:
        """A new name for a value, with an element for each of a thread's scores."""
        over = self.spell(self.row_lanes + self.key_lanes)
        return self.code.let(self.body, hint, f"broadcast({value}, {over})")

    @contextmanager
    def _if(self, test: str) -> Iterator[Scope]:
        with self.code.block(f"if {test}:", self.plan.step, self.body) as body:
            body.add("rarely()")
            yield body

    def _apply_mask(self, x: Instruction, index: Index, name: str, gain: str = "") -> None:
        """Only a tile that is partly masked needs its select. That takes in any pending `gain`."""
        assert self.planned.masks is not None
        (condition, *choices), keeps = reads(x, index).operands, self.planned.masks.selects[x][1]
        with self._if(f"uniform(load({self.kinds}, {self.tile})) <= {PARTIAL}") as body:
            keep, fill = "~" * (not keeps) + self._value(condition), self._value(choices[keeps])
            body.add(f"{name} = select({keep}, {name}{f' * {gain}' * bool(gain)}, {fill})")
            body.lines += [f"{gain} = f32(1)"] * bool(gain)

    def _mask(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        assert self.planned.masks is not None
        kept = reads(x, index).operands[2 - self.planned.masks.selects[x][1]]
        name = self._as_tile(x.name, (yield kept)[0])
        self._apply_mask(x, index, name)
        return [name]

    def _cut_off(self, name: str, neutral: str) -> str:
        """Makes the elements past the last key change nothing."""
        planned = self.planned
        if planned.length % self.plan.keys:
            with self._if(f"{self.tile} == {self.plan.steps - 1}") as body:
                inside = self.emitter.addressing.condition(
                    guard([within(planned.key, planned.length)])
                )
                body.add(f"{name} = select({inside}, {name}, {neutral})")
        return name

    def _terms(self, x: Instruction, dtype: ElementType, neutral: str) -> str:
        value = operand_value(self.emitter, self.planned.at(self.nest.totals[x].term), dtype)
        return self._cut_off(self._as_tile("terms", value), neutral)

    def _accumulate(self) -> None:
        nest = self.nest
        if nest.maximum:
            self._weigh(self.running[nest.maximum])
        for x, total in self.reductions.items():
            if x is not nest.maximum:
                terms, over = self._terms(x, F32, total.neutrals[0]), self.spell(self.key_lanes)
                total.merge(self.body, [f"reduce_lanes({total.combine}, {terms}, {over})"])
        if nest.outer:
            terms = self._terms(nest.outer, self.plan.dtype, "0")
            self._add_to_outer_product(self.running[nest.outer], terms)

    def _scores(self) -> tuple[str, str]:
        """The scores as a tile times a positive gain, which then costs no instruction."""
        nest, masks = self.nest, self.planned.masks
        scores = read = next(iter(nest.weights.values()))
        is_masked = masks and read.operand in masks.selects and read.operand.array.dtype is F32
        if masks and is_masked:
            read = nest.operands(read)[2 - masks.selects[read.operand][1]]
        factor = 1.0
        if is_op(read.operand, "multiply") and read.operand.array.dtype is F32:
            for own, other in itertools.permutations(nest.operands(read)):
                if 0 < (value := constant_value(other.operand) or 0) < math.inf:
                    read, factor = own, float(value)
        name = self._as_tile("scores", f"f32({self._value(self.planned.at(read))})")
        gain = self.code.let(self.body, "gain", f"f32({factor!r})")
        if is_masked:
            self._apply_mask(*self.planned.at(scores)[:2], name, gain)
        return self._cut_off(name, "-inf"), gain

    def _weigh(self, maximum: str) -> None:
        """Weights are relative to a shift, which follows the maximum when that is far ahead."""
        body, let, (scores, gain) = self.body, partial(self.code.let, self.body), self._scores()
        own = let("own", f"reduce_lanes(maximum, {scores}, {self.spell(self.key_lanes)}) * {gain}")
        body.add(f"{maximum} = maximum({maximum}, {own})")
        base = let("base", self.shift)
        # A large shift must be subtracted by itself, or one FMA would lose the difference.
        is_stale = f"({own} > {base} + {SLACK}) | (absolute({base}) > {LARGEST_SHIFT})"
        with self._if(f"any_in_warp({is_stale})") as rare:
            self._rescale(rare, f"maximum(reduce_quad(maximum, {maximum}), {self.floor})")
            rare.add(f"{scores} = {scores} * {gain} - {self.shift}")
            rare.add(f"{gain}, {base} = f32(1), select(True, 0, {base})")
        self.weights = let("weights", f"shifted_exponential({scores}, {gain}, {base})")

    def _rescale(self, scope: Scope, shift: str) -> None:
        raised = self.code.let(scope, "raised", shift)
        text = f"select({self.floor} > -inf, fast_exponential({self.shift} - {raised}), 1)"
        scale = self.code.let(scope, "scale", text)
        scope.add(f"{self.shift} = {raised}")
        for x, total in self.nest.totals.items():
            if total.path and total.path[-1][0] in self.nest.weights:
                scope.add(f"{self.running[x]} = {self.running[x]} * {scale}")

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
