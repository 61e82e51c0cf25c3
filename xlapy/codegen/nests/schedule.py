"""The schedule of a nest, such as attention.

    fetch the rows; find the first and the last tile of keys that the masks leave anything of
    for each such tile:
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
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from xlapy.codegen.elemental import Emission, Emitter
from xlapy.codegen.nests.tile_bounds import PARTIAL, SKIPPED
from xlapy.codegen.staging import operand_value
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Scope
from xlapy.codegen.writes import Outputs, emit_writes
from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.element_type import F16, F32, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.indexing import Index, constant, within
from xlapy.passes.fusion.accesses import Write
from xlapy.passes.fusion.nests.analysis import is_op
from xlapy.passes.fusion.nests.masks import Masks, threshold
from xlapy.passes.fusion.nests.plan import PlannedNest
from xlapy.passes.fusion.reads import Read, guard, lanes_of, reads

SLACK = 6  # A weight then stays below e^6, which f16 holds.
LARGEST_SHIFT = 256
LOWEST = "f32(-3.4028235e38)"


class NestedSchedule(ABC):
    body: Scope  # Of the loop over tiles.

    def __init__(self, emitter: Emitter, planned: PlannedNest) -> None:
        self.emitter, self.planned, self.nest, self.plan = (
            emitter,
            planned,
            planned.nest,
            planned.plan,
        )
        self.code, self.top, self.spell = emitter.code, emitter.code.top, emitter.addressing.spell
        self.row_lanes, self.key_lanes = (lanes_of([line]) for line in self.plan.scores)
        self.let = partial(self.code.let, self.top)
        self.reductions: dict[Instruction, Totals] = {}
        self.outer = self.kinds = self.floor = self.shift = self.weights = ""

    @abstractmethod
    def _start(self) -> None:
        """Fetches the rows, and starts the outer product."""

    @abstractmethod
    def _live_tiles(self, masks: Masks) -> tuple[str, str]:
        """Fills in the kind of each tile. Returns the range of those that are not skipped."""

    @abstractmethod
    def _sweep(self, scope: Scope) -> None:
        """For each tile from `tile` to `stop`: the inner products, `_step_in` and `_accumulate`."""

    @abstractmethod
    def _add_to_outer_product(self, terms: str) -> None: ...

    @abstractmethod
    def _update_outer(self, scope: Scope, change: Callable[[str], str]) -> None: ...

    @abstractmethod
    def _combined(self, combine: str, name: str) -> str:
        """A row's total, from those of all the threads that share the row."""

    @abstractmethod
    def _epilogue(self) -> AbstractContextManager[tuple[Scope, str]]:
        """A scope for the outer product's outputs, and its totals there."""

    def emit(self, writes: list[Write], outputs: Outputs) -> None:
        nest, masks, tiles = self.nest, self.planned.masks, ("s32(0)", f"s32({self.plan.steps})")
        self._start()
        if masks:
            self.top.comment(
                f"Classify each tile: {SKIPPED} if skipped, {PARTIAL} if partly masked."
            )
            self.kinds = self.let("kinds", f"shared_array(s32, {self.plan.steps})")
            tiles = self._live_tiles(masks)
        self.tile, self.stop = map(self.let, ("tile", "stop"), tiles)
        for x in sorted(set(nest.totals) - {nest.outer}, key=lambda x: x.id):
            index = self.planned.at(Read(x, nest.totals[x].index)).index
            self.reductions[x] = Totals(self.emitter, x, index, self.top)
            self.emitter.run(self.reductions[x].start((self.row_lanes,)))
        if nest.maximum:
            self._sweep_until_exact(self.reductions[nest.maximum].names[0])
        else:
            self._sweep(self.top)
        self._finish(writes, outputs)

    def _update(self, x: Instruction, scope: Scope, change: Callable[[str], str]) -> None:
        if x is self.nest.outer:
            self._update_outer(scope, change)
        else:
            (name,) = self.reductions[x].names
            scope.add(f"{name} = {change(name)}")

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
        body.add(f"{maximum} = {self._combined('maximum', maximum)}")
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
            for x in (x for x in self.nest.totals if x is not self.nest.maximum):
                neutral = self.reductions[x].neutrals[0] if x in self.reductions else "0"
                self._update(x, redo, partial("select(True, {}, {})".format, neutral))
        self.top.lines.append(body)
        self._rescale(self.top, maximum)

    def _step_in(self, scores: dict[Instruction, str]) -> None:
        """Takes some instructions out of the elemental emitter's hands, for the sweep."""
        nest, masks, overrides = self.nest, self.planned.masks, self.emitter.overrides
        if masks:
            test = f"uniform(load({self.kinds}, {self.tile})) <= {PARTIAL}"
            self.is_partial = self.code.let(self.body, "is_partial", test)
        for x, name in scores.items():
            overrides[x] = partial(self._score, name)
        overrides |= {x: self._exponential for x, _ in nest.edges if is_op(x, "exponential")}
        overrides |= dict.fromkeys(nest.deferred, self._without_factor)
        overrides |= dict.fromkeys(masks.selects if masks else (), self._mask)

    def _value(self, read: Read) -> str:
        return self.emitter.run(self.emitter.values([read]))[0]

    def _score(self, name: str, x: Instruction, index: Index, scope: Scope) -> Emission:
        yield from ()
        return [
            name
            if x.array.dtype is F32
            else self.code.let(scope, x.name, f"{x.array.dtype}({name})")
        ]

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
        with self._if(self.is_partial) as body:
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
            self._weigh(self.reductions[nest.maximum].names[0])
        for x, total in self.reductions.items():
            if x is not nest.maximum:
                terms, over = self._terms(x, F32, total.neutrals[0]), self.spell(self.key_lanes)
                total.merge(self.body, [f"reduce_lanes({total.combine}, {terms}, {over})"])
        if nest.outer:
            terms = self._terms(nest.outer, self.plan.dtype, "0")
            self._add_to_outer_product(terms)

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
        paths = (y for total in self.nest.totals.values() for y, _ in total.path)
        is_scaled = any(
            is_op(y, "multiply", "divide") and y not in self.nest.deferred for y in paths
        )
        has_f16 = any(y.array.dtype is F16 for y, _ in self.nest.edges)
        slack = 0 if is_scaled and has_f16 else SLACK
        is_stale = f"({own} > {base} + {slack}) | (absolute({base}) > {LARGEST_SHIFT})"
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
            if any(y in self.nest.weights for y, _ in total.path):
                self._update(x, scope, lambda old: f"{old} * {scale}")

    def _with_factors(self, x: Instruction, name: str) -> str:
        """A total with the factors that were deferred."""
        nest, path = self.nest, self.nest.totals[x].path
        # A select may have put zeros where a factor that is not finite would leave none.
        keeps_zeros = any(isinstance(y.op, ops.Select) for y, _ in path)
        for y, index in (element for element in path if element[0] in nest.deferred):
            factor = self.planned.at(nest.edges[y, index][nest.deferred[y]], key=constant(0))
            text = f"({name} {'/' if is_op(y, 'divide') else '*'} f32({self._value(factor)}))"
            name = f"select({name} == 0, {name}, {text})" if keeps_zeros else text
        return name

    def _finish(self, writes: list[Write], outputs: Outputs) -> None:
        emitter, nest = self.emitter, self.nest
        self.top.comment("Finish the totals, each after those that its deferred factors need.")
        for x, total in self.reductions.items():
            if x is not nest.maximum:
                name = self.let(x.name, self._combined(total.combine, *total.names))
                total.names = [self.let(x.name, self._with_factors(x, name))]
            emitter.overrides[x] = partial(self._finished, total.finish()[0])
        of_rows = [w for w in writes if not self.planned.is_in_columns(*w.outputs)]
        if outer := nest.outer:
            with self._epilogue() as (scope, totals):
                text = self._with_factors(outer, self.code.let(scope, outer.name, totals))
                name = self.code.let(scope, outer.name, f"{outer.array.dtype}({text})")
                emitter.overrides[outer] = partial(self._finished, name)
                emit_writes(emitter, [w for w in writes if w not in of_rows], outputs, scope)
        emit_writes(emitter, of_rows, outputs, self.top)

    def _finished(self, name: str, x: Instruction, index: Index, scope: Scope) -> Emission:
        yield from ()
        return [name]
