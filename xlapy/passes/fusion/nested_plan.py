"""The plan of a nest: a block owns some rows, and sweeps the keys a tile at a time.

The rows' side of each inner product is staged once. Each tile of keys brings the other sides, the
outer product's values, and any input that varies with both the row and the key, such as a bias.

XLA counterpart: none. The idea is FlashAttention's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

from xlapy.device import DeviceDescription
from xlapy.hlo.element_type import F32, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Dims
from xlapy.indexing import Expression, Index, Variable, constant, simplify, within
from xlapy.passes.fusion.dot_plan import ProductPlan, warpgroup_fragment
from xlapy.passes.fusion.dot_planner import lies_along, operand_type
from xlapy.passes.fusion.masks import find_masks, is_planar
from xlapy.passes.fusion.nest import Nest, is_op
from xlapy.passes.fusion.plans import power_of_two
from xlapy.passes.fusion.reads import Guard, Read, Step, guard, substituted, unflatten
from xlapy.passes.fusion.region import NoPlanError
from xlapy.passes.fusion.slabs import (
    LINE_BYTES,
    PANEL,
    WARPGROUP,
    Operand,
    Slab,
    Staged,
    depth_of,
    stage_slab,
)

FEWEST_KEYS = 16
WIDEST = 256  # The sweep of an inner product, and the columns of the outer one.
BATCHES_IN_A_BAND = 16
MOST_TILES = 4096
TILES = (128, 128), (128, 64), (64, 128), (64, 64)  # Rows by keys.


@dataclass(frozen=True)
class NestedPlan(ProductPlan):
    """The product is the outer one, and its tall side is the nest. The epilogue is in registers."""

    keys: int  # In a tile.
    slots: int
    on_tensor_cores: bool
    in_boxes: bool
    batch_axes: Dims  # The fastest last.
    last_rows_first: bool

    schedule = "nested"

    @cached_property
    def groups(self) -> tuple[Dims, ...]:
        return self.batch_axes, *self.free

    @cached_property
    def corner(self) -> tuple[Expression, ...]:
        """The batches of a band share L2. Within it, the rows that keep most keys go first."""
        batches, count = self.grid[0], self.grid[1 + self.tall]
        band = max(n for n in range(1, BATCHES_IN_A_BAND + 1) if batches % n == 0)
        outer, number, inner = unflatten(self.block, (batches // band, count, band))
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

    @cached_property
    def scores(self) -> Index:
        """The rows and the keys of a tile whose scores a thread holds."""
        return warpgroup_fragment(self.thread, self.keys, "key_group")

    @cached_property
    def fragment(self) -> Index:
        columns = self.tile[1 - self.tall]
        return (
            warpgroup_fragment(self.thread, columns)
            if columns > 1
            else (self.scores[0], constant(0))
        )

    @cached_property
    def in_tile(self) -> Index:
        return self.fragment[:: -1 if self.tall else 1]

    @property
    def ahead(self) -> int:
        return self.slots - 1


class PlannedNest:
    """A nest under a plan: its indices in the kernel's variables, and its slabs."""

    def __init__(self, nest: Nest, plan: NestedPlan) -> None:
        self.nest, self.plan, self.masks = nest, plan, find_masks(nest)
        self.length, self.lines = math.prod(plan.swept), plan.lines[plan.tall]
        self.row = simplify(plan.first_row + plan.scores[0])
        self.key = simplify(plan.step * plan.keys + plan.scores[1])
        self._end = 0  # Of the slabs so far.
        first_key, depth = plan.step * plan.keys, depth_of(plan.dtype)
        self.key_sides = {
            x: self._inner(x, inner.key_side, self.length, plan.keys, first_key)
            for x, inner in nest.inner.items()
        }
        self.values: list[Staged] = []
        if nest.outer:
            operand = plan.operand(nest.outer, 1 - plan.tall)
            along = lies_along(nest.values, nest.keys, self._variables(nest.columns), nest.region)
            form = "values", plan.tile[1 - plan.tall], along, constant(0), first_key, plan.keys
            self.values = self._staged(operand, *form)
        self.planes = {
            read[:2]: slabs for read in self._planar_inputs() if (slabs := self._plane(read))
        }
        self.slot_elements, self._end = self._end, self._end * plan.slots
        self.row_sides = {
            x: self._inner(x, inner.row_side, self.lines, plan.rows, plan.first_row)
            for x, inner in nest.inner.items()
        }
        # Only 16-bit terms are laid out in registers as tensor cores want their operand.
        self.terms: list[Slab] = []
        if nest.outer and plan.dtype.bits > 16:
            self.terms = list(
                self._slabs("terms", plan.rows, True, constant(0), constant(0), plan.keys)
            )
        self.shared_bytes = self._end // depth * LINE_BYTES

    @property
    def streamed(self) -> list[Staged]:
        """The slabs of one tile of keys."""
        groups = *self.key_sides.values(), self.values, *self.planes.values()
        return [staged for group in groups for staged in group]

    @property
    def resident(self) -> list[Staged]:
        return [staged for group in self.row_sides.values() for staged in group]

    def _variables(self, axes: Dims) -> list[Variable]:
        return [self.nest.axes[axis] for axis in axes]

    def point(
        self, row: Expression, key: Expression, column: Expression | None = None
    ) -> dict[Variable, Expression]:
        lines = (row, constant(0) if column is None else column)[:: -1 if self.plan.tall else 1]
        values = *self.plan.index(*lines), *unflatten(simplify(key), self.plan.swept)
        return dict(zip((*self.nest.axes, *self.nest.keys), values, strict=True))

    def at(self, read: Read, row: Expression | None = None, key: Expression | None = None) -> Read:
        """A read of the nest, by default at a thread's own rows and keys."""
        point = self.point(self.row if row is None else row, self.key if key is None else key)
        return Read(read.operand, substituted(read.index, point))

    def inside(self, row: Expression, key: Expression) -> Guard:
        return guard([within(row, self.lines), within(key, self.length)])

    def _slabs(
        self, name: str, lines: int, along: bool, line: Expression, swept: Expression, length: int
    ) -> Iterator[Slab]:
        plan = self.plan
        for offset in range(0, length, depth_of(plan.dtype)):
            slab = Slab(
                name, plan.dtype, lines, along, plan.thread, line, swept + offset, self._end
            )
            self._end = slab.end
            yield slab

    def _staged(
        self,
        operand: Operand,
        name: str,
        lines: int,
        along: bool,
        line: Expression,
        swept: Expression,
        length: int,
    ) -> list[Staged]:
        slabs = self._slabs(name, lines, along, line, swept, length)
        return [
            stage_slab(s, operand, self.nest.region, in_boxes=self.plan.in_boxes) for s in slabs
        ]

    def _inner(
        self, x: Instruction, read: Read, lines: int, tile: int, first: Expression
    ) -> list[Staged]:
        nest, swept = self.nest, self.nest.inner[x].swept
        sizes, is_keys = tuple(v.range.size for v in swept), read is nest.inner[x].key_side

        def element(line: Expression, term: Expression) -> Read:
            point = self.point(*((constant(0), line) if is_keys else (line, constant(0))))
            point |= dict(zip(swept, unflatten(term, sizes), strict=True))
            return Read(read.operand, substituted(read.index, point))

        across = nest.keys if is_keys else self._variables(nest.rows)
        along, length = lies_along(read, swept, across, nest.region), math.prod(sizes)
        name = f"{'keys' if is_keys else 'rows'}{list(nest.inner).index(x)}"
        return self._staged(
            Operand(lines, length, element), name, tile, along, first, constant(0), length
        )

    def _planar_inputs(self) -> list[Read]:
        nest = self.nest
        inputs = (
            r for own in nest.edges.values() for r in own if r.operand not in nest.region.members
        )
        found = {r[:2]: r for r in inputs if r.operand.array.dtype is self.plan.dtype}
        once = (r for r in found.values() if sum(x is r.operand for x, _ in found) == 1)
        return [r for r in once if is_planar(nest, r) and not is_indirect(r.index)]

    def _plane(self, read: Read) -> list[Staged]:
        """A bias is staged if it can be copied. Its loads would otherwise be scattered and late."""
        nest, plan, start = self.nest, self.plan, self._end
        along = lies_along(read, nest.keys, self._variables(nest.rows), nest.region)
        operand = Operand(self.lines, self.length, partial(self.at, read))
        name = f"plane{start}"
        staged = self._staged(
            operand, name, plan.rows, along, plan.first_row, plan.step * plan.keys, plan.keys
        )
        if all(s.source or s.boxes for s in staged):
            return staged
        self._end = start
        return []


def is_indirect(index: Index) -> bool:
    return any(v.name.startswith("rt") for i in index for v in i.variables)


planned_nest = lru_cache(maxsize=64)(PlannedNest)


def nested_plans(nest: Nest, device: DeviceDescription, *, tf32: bool) -> list[NestedPlan]:
    types = {operand_type(x) for x in (*nest.inner, nest.outer) if x}
    dtype: ElementType | None = types.pop() if len(types) == 1 else F32
    if dtype is None or not dtype.is_float or any(t and t.bits > 32 for t in (dtype, *types)):
        raise NoPlanError("a nest multiplies floats of at most 32 bits")
    dims = nest.anchor.array.dims
    rows, columns = (math.prod(dims[axis] for axis in axes) for axes in (nest.rows, nest.columns))
    swept = tuple(v.range.size for v in nest.keys)
    depths = [math.prod(v.range.size for v in inner.swept) for inner in nest.inner.values()]
    if max(columns, *depths) > WIDEST or math.prod(swept) > MOST_TILES * PANEL:
        raise NoPlanError(f"a nest's products are at most {WIDEST} wide")
    wide = max(32, power_of_two(columns)) if nest.outer else 1
    plans = []
    for high, keys in TILES:
        if (high > PANEL and rows <= PANEL) or (keys > PANEL and math.prod(swept) <= PANEL):
            continue
        plan = NestedPlan(
            dims=dims,
            free=(nest.columns, nest.rows) if nest.side else (nest.rows, nest.columns),
            swept=swept,
            tile=(wide, high) if nest.side else (high, wide),
            tall=nest.side,
            along_sweep=(),
            dtype=dtype,
            result_type=nest.anchor.array.dtype,
            keys=keys,
            slots=2,
            on_tensor_cores=dtype.bits < 32 or tf32,
            in_boxes=device.is_hopper,
            batch_axes=_batch_axes(nest),
            last_rows_first=_rows_are_queries(nest),
            threads=high // PANEL * WARPGROUP,
            repeats=1,
            width=1,
        )
        plans += [plan, replace(plan, slots=3)]
    return plans


def _batch_axes(nest: Nest) -> Dims:
    """Batches that share a bias, or keys, are neighbours, so that they find it in L2."""
    inputs = [r for own in nest.edges.values() for r in own if r.operand not in nest.region.members]
    shared = [r for r in inputs if is_planar(nest, r)] or [next(iter(nest.inner.values())).key_side]
    used = nest.varies(*max(shared, key=lambda read: read.operand.array.nbytes)[:2])
    batch = [axis for axis in range(len(nest.axes)) if axis not in (*nest.rows, *nest.columns)]
    return tuple(sorted(batch, key=lambda axis: nest.axes[axis] not in used))


def _rows_are_queries(nest: Nest) -> bool:
    """Whether a softmax runs along the keys. If so, the usual masks leave later rows more keys."""
    differences = (own for (x, _), own in nest.edges.items() if is_op(x, "subtract"))
    return any(not nest.has_keys(shift) and nest.sources(scores) for scores, shift in differences)
