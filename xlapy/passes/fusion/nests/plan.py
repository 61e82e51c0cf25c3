"""The plan of a nest: a block owns some rows, and sweeps the keys a tile at a time.

On a GPU, scores lie in registers as tensor cores leave them. On a CPU, rows are the lanes of a
vector, so nothing is ever reduced across lanes.

XLA counterpart: none. The idea is FlashAttention's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Dims
from xlapy.indexing import Expression, Index, Variable, constant, simplify, within
from xlapy.passes.fusion.dot_plan import ProductPlan, warpgroup_fragment
from xlapy.passes.fusion.nests.analysis import Nest
from xlapy.passes.fusion.nests.masks import find_masks
from xlapy.passes.fusion.reads import Guard, Lane, Read, Step, guard, substituted, unflatten
from xlapy.passes.fusion.slabs import (
    Operand,
)

BATCHES_IN_A_BAND = 16
ZERO = constant(0)


@dataclass(frozen=True)
class NestedPlan(ProductPlan):
    """The product is the outer one, and its tall side is the nest. The epilogue is in registers."""

    keys: int  # In a tile.
    slots: int
    on_tensor_cores: bool
    in_boxes: bool
    batch_axes: Dims  # The fastest last.
    last_rows_first: bool
    cluster: int = 1  # How many blocks share out the keys.

    schedule = "nested"

    @cached_property
    def groups(self) -> tuple[Dims, ...]:
        return self.batch_axes, *self.free

    @cached_property
    def corner(self) -> tuple[Expression, ...]:
        """The batches of a band share L2. Within it, the rows that keep most keys go first."""
        batches, count = self.grid[0], self.grid[1 + self.tall]
        band = max(n for n in range(1, BATCHES_IN_A_BAND + 1) if batches % n == 0)
        outer, number, inner = unflatten(
            simplify(self.block // self.cluster), (batches // band, count, band)
        )
        first = simplify((count - 1 - number if self.last_rows_first else number) * self.rows)
        return outer * band + inner, *((constant(0), first) if self.tall else (first, constant(0)))

    @property
    def rows(self) -> int:
        return self.tile[self.tall]

    @property
    def first_row(self) -> Expression:
        return self.corner[1 + self.tall]

    @property
    def depth(self) -> int:
        return self.keys

    @property
    def step(self) -> Step:
        return Step("step0", max(2, self.steps))  # It must not simplify to a constant.

    @property
    def columns(self) -> int:
        return self.tile[1 - self.tall]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid) * self.cluster

    @cached_property
    def scores(self) -> Index:
        """The rows and the keys of a tile whose scores a thread holds."""
        if self.threads == 1:
            return Lane("own_row", self.rows, 0), Lane("key_lane", self.keys, 1)
        return warpgroup_fragment(self.thread, self.keys, "key_group")

    @cached_property
    def fragment(self) -> Index:
        if self.threads == 1 or self.columns == 1:
            return self.scores[0], simplify(Step("step1", self.columns))
        return warpgroup_fragment(self.thread, self.columns)

    @property
    def ahead(self) -> int:
        return self.slots - 1


class PlannedNest:
    """A nest under a plan: its indices in the kernel's variables."""

    def __init__(self, nest: Nest, plan: NestedPlan) -> None:
        self.nest, self.plan, self.masks = nest, plan, find_masks(nest)
        self.length, self.lines = math.prod(plan.swept), plan.lines[plan.tall]
        self.row = simplify(plan.first_row + plan.scores[0])
        self.key = simplify(plan.step * plan.keys + plan.scores[1])

    def point(
        self, row: Expression, key: Expression, column: Expression = ZERO
    ) -> dict[Variable, Expression]:
        lines = (column, row) if self.plan.tall else (row, column)
        values = *self.plan.index(*lines), *unflatten(simplify(key), self.plan.swept)
        return dict(zip((*self.nest.axes, *self.nest.keys), values, strict=True))

    def at(self, read: Read, row: Expression | None = None, key: Expression | None = None) -> Read:
        """A read of the nest, by default at a thread's own rows and keys."""
        point = self.point(self.row if row is None else row, self.key if key is None else key)
        return Read(read.operand, substituted(read.index, point))

    def inside(self, row: Expression, key: Expression) -> Guard:
        return guard([within(row, self.lines), within(key, self.length)])

    def is_in_columns(self, output: Instruction) -> bool:
        """Whether an output comes from the outer product. The others have one value a row."""
        return self.nest.outer in self.nest.sources(Read(output, self.nest.writes[output][0]))

    def inner_operand(self, x: Instruction, *, of_keys: bool) -> Operand:
        swept, row_side, key_side = self.nest.inner[x]
        sizes, read = tuple(v.range.size for v in swept), key_side if of_keys else row_side

        def element(line: Expression, term: Expression) -> Read:
            point = self.point(ZERO, line) if of_keys else self.point(line, ZERO)
            point |= dict(zip(swept, unflatten(term, sizes), strict=True))
            return Read(read.operand, substituted(read.index, point))

        return Operand(self.length if of_keys else self.lines, math.prod(sizes), element)

    def term_steps(self, x: Instruction) -> tuple[Step, Step]:
        """A CPU's loops over a product's terms or columns: for its rows, and in a tile of keys."""
        is_outer = x is self.nest.outer
        length = self.plan.columns if is_outer else self.inner_operand(x, of_keys=True).length
        return Step("step1", length), Step("step2", length, self.plan.step)

    def operand_reads(self, x: Instruction) -> list[Read]:
        """What a thread reads for a product, besides the terms of the outer one."""
        once, each = map(simplify, self.term_steps(x))
        if x is self.nest.outer:
            return [self.plan.operand(x, 1 - self.plan.tall).at(each, self.key)]
        rows, keys = (self.inner_operand(x, of_keys=side) for side in (False, True))
        return [rows.at(self.row, once), keys.at(self.key, each)]
