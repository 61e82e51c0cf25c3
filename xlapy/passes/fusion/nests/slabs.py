"""Where a GPU's block keeps a nest's operands in shared memory.

The rows' side of each inner product is staged once. Each tile of keys brings the other sides, the
outer product's values, and any input that varies with both the row and the key, such as a bias.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Dims
from xlapy.indexing import Expression, Variable, constant
from xlapy.passes.fusion.dot_planner import lies_along
from xlapy.passes.fusion.nests.analysis import Nest
from xlapy.passes.fusion.nests.masks import is_planar
from xlapy.passes.fusion.nests.plan import NestedPlan, PlannedNest
from xlapy.passes.fusion.reads import Read, is_indirect
from xlapy.passes.fusion.slabs import (
    LINE_BYTES,
    Operand,
    Slab,
    Staged,
    depth_of,
    stage_slab,
)


class StagedNest(PlannedNest):
    def __init__(self, nest: Nest, plan: NestedPlan) -> None:
        super().__init__(nest, plan)
        self._end, first_key, zero = 0, plan.step * plan.keys, constant(0)
        self.key_sides = {x: self._inner(x, plan.keys, first_key, of_keys=True) for x in nest.inner}
        self.values: list[Staged] = []
        if nest.outer:
            along = lies_along(nest.values, nest.keys, self._variables(nest.columns), nest.region)
            slabs = self._slabs("values", plan.columns, along, zero, first_key, plan.keys)
            self.values = self._staged(plan.operand(nest.outer, 1 - plan.tall), slabs)
        self.planes = {r.operand: own for r in self._planar_inputs() if (own := self._plane(r))}
        self._end *= plan.slots
        self.row_sides = {
            x: self._inner(x, plan.rows, plan.first_row, of_keys=False) for x in nest.inner
        }
        # Only 16-bit terms are laid out in registers as tensor cores want their operand.
        self.terms: list[Slab] = []
        if nest.outer and plan.dtype.bits > 16:
            self.terms = list(self._slabs("terms", plan.rows, True, zero, zero, plan.keys))
        self.shared_bytes = self._end // depth_of(plan.dtype) * LINE_BYTES

    @property
    def streamed(self) -> list[Staged]:
        """The slabs of one tile of keys."""
        groups = *self.key_sides.values(), self.values, *self.planes.values()
        return [staged for group in groups for staged in group]

    @property
    def resident(self) -> list[Staged]:
        return [staged for group in self.row_sides.values() for staged in group]

    def operand_reads(self, x: Instruction) -> list[Read]:
        slabs = self.values if x is self.nest.outer else self.row_sides[x] + self.key_sides[x]
        return [staged.read for staged in slabs]

    def _variables(self, axes: Dims) -> list[Variable]:
        return [self.nest.axes[axis] for axis in axes]

    def _slabs(
        self, name: str, lines: int, along: bool, line: Expression, swept: Expression, length: int
    ) -> Iterator[Slab]:
        dtype, thread = self.plan.dtype, self.plan.thread
        for offset in range(0, length, depth_of(dtype)):
            slab = Slab(name, dtype, lines, along, thread, line, swept + offset, self._end)
            self._end = slab.end
            yield slab

    def _staged(self, operand: Operand, slabs: Iterator[Slab]) -> list[Staged]:
        region, in_boxes = self.nest.region, self.plan.in_boxes
        return [stage_slab(slab, operand, region, in_boxes=in_boxes) for slab in slabs]

    def _inner(
        self, x: Instruction, lines: int, first: Expression, *, of_keys: bool
    ) -> list[Staged]:
        nest, operand = self.nest, self.inner_operand(x, of_keys=of_keys)
        swept, row_side, key_side = nest.inner[x]
        read, across = (key_side, nest.keys) if of_keys else (row_side, self._variables(nest.rows))
        name = f"{'keys' if of_keys else 'rows'}{list(nest.inner).index(x)}"
        along = lies_along(read, swept, across, nest.region)
        return self._staged(
            operand, self._slabs(name, lines, along, first, constant(0), operand.length)
        )

    def _planar_inputs(self) -> list[Read]:
        found = [r for r in self.nest.inputs if r.operand.array.dtype is self.plan.dtype]
        once = (r for r in found if sum(other.operand is r.operand for other in found) == 1)
        return [r for r in once if is_planar(self.nest, r) and not is_indirect(r.index)]

    def _plane(self, read: Read) -> list[Staged]:
        """A bias is staged if it can be copied. Its loads would otherwise be scattered and late."""
        nest, plan, start = self.nest, self.plan, self._end
        along = lies_along(read, nest.keys, self._variables(nest.rows), nest.region)
        corner = plan.first_row, plan.step * plan.keys
        slabs = self._slabs(f"plane{start}", plan.rows, along, *corner, plan.keys)
        staged = self._staged(Operand(self.lines, self.length, partial(self.at, read)), slabs)
        if all(s.source or s.boxes for s in staged):
            return staged
        self._end = start
        return []


@lru_cache(maxsize=64)
def planned_nest(nest: Nest, plan: NestedPlan) -> PlannedNest:
    return (PlannedNest if plan.threads == 1 else StagedNest)(nest, plan)
