"""The plans of a product on tensor cores.

To the hardware every dot and convolution is a batch of matrix products. The indexing maps say
which: a result axis that only the left operand depends on numbers the rows, one that only the right
depends on numbers the columns, and the rest number the batch. So a convolution is an implicit GEMM
with no code of its own.

A block owns one tile of the result, which it passes through shared memory to the epilogue. Under a
`DotPlan` the operands come through shared memory too. Under a `SkinnyPlan` each is used so few
times that it goes straight to registers.

XLA counterpart: TritonGemmConfig, and the dimension analysis of GemmFusion.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from xlapy.hlo.element_type import S32, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others
from xlapy.hlo.shape import Dims
from xlapy.indexing import Expression, Index, constant, simplify, within
from xlapy.passes.fusion.plans import ParallelPlan, ceil_div
from xlapy.passes.fusion.reads import Guard, Lane, Read, Step, guard, reads, unflatten
from xlapy.passes.fusion.slabs import LINE_BYTES, Operand, Slab, depth_of

BLOCKS_IN_A_BAND = 8
PADDING = 8  # Elements after each row of the result, which spread a column over the banks.

SIDES = "lhs", "rhs"


@dataclass(frozen=True)
class ProductPlan(ParallelPlan):
    """Pairs are (left operand, right operand). `repeats` and `width` are the epilogue's."""

    free: tuple[Dims, Dims]  # The result axes that only one operand depends on.
    swept: Dims
    tile: Dims
    tall: int  # The operand that tensor cores take as their first.
    along_sweep: tuple[bool, ...]  # Whether neighbours in memory lie along the sweep.
    dtype: ElementType  # That is multiplied.
    result_type: ElementType

    def _sizes(self, axes: Dims) -> Dims:
        return tuple(self.dims[axis] for axis in axes)

    @cached_property
    def groups(self) -> tuple[Dims, ...]:
        return tuple(others(sum(self.free, ()), len(self.dims))), *self.free

    @cached_property
    def lines(self) -> Dims:
        return tuple(math.prod(self._sizes(axes)) for axes in self.free)

    @cached_property
    def grid(self) -> Dims:
        return math.prod(self._sizes(self.groups[0])), *map(ceil_div, self.lines, self.tile)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def corner(self) -> tuple[Expression, ...]:
        """A block's batch, first row and first column.

        Blocks go down a band before they go along it, so those that run together share operands.
        """
        batches, down, along = self.grid
        band = math.gcd(down, BLOCKS_IN_A_BAND)
        batch, outer, column, inner = unflatten(self.block, (batches, down // band, along, band))
        return batch, (outer * band + inner) * self.tile[0], column * self.tile[1]

    @lru_cache(maxsize=1 << 12)  # noqa: B019  (A plan is a small value.)
    def index(self, row: Expression, column: Expression) -> Index:
        found: dict[int, Expression] = {}
        for axes, number in zip(self.groups, (self.corner[0], row, column), strict=True):
            found.update(zip(axes, unflatten(simplify(number), self._sizes(axes)), strict=True))
        return tuple(found[axis] for axis in range(len(self.dims)))

    def operand(self, x: Instruction, side: int) -> Operand:
        """One operand of the product `x`, in a block's batch."""

        def element(line: Expression, swept: Expression) -> Read:
            index = self.index(*((constant(0), line) if side else (line, constant(0))))
            return reads(x, index, unflatten(swept, self.swept)).operands[side]

        return Operand(self.lines[side], math.prod(self.swept), element)

    @property
    def depth(self) -> int:
        """How much of the sweep one step covers."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        return ceil_div(math.prod(self.swept), self.depth)

    @property
    def step(self) -> Step:
        return Step("step0", self.steps)

    @property
    def fragment(self) -> Index:
        """The lines of the tall and of the wide operand whose totals a thread holds."""
        raise NotImplementedError

    @property
    def total_type(self) -> ElementType:
        return self.dtype.compute_type if self.dtype.is_float else S32

    @property
    def minor(self) -> int:
        """The operand whose lines are neighbours in the result."""
        last = max((axis for axis, size in enumerate(self.dims) if size > 1), default=0)
        return int(last not in self.free[0])

    @property
    def write_step(self) -> Step:
        at_once = self.threads * self.repeats * self.width
        return Step("step1", ceil_div(math.prod(self.tile), at_once))

    @cached_property
    def in_tile(self) -> Index:
        """The rows and columns of the block's tile that a thread takes through the epilogue."""
        vector = (self.write_step * self.repeats + self.row) * self.threads + self.thread
        major, minor = unflatten(simplify(vector * self.width + self.lane), self._stored_dims)
        return (major, minor) if self.minor else (minor, major)

    def within_tile(self, in_tile: Index) -> Guard:
        return guard(map(within, in_tile, self.tile))

    @property
    def _stored_dims(self) -> Dims:
        return self.tile if self.minor else self.tile[::-1]

    def result_place(self, in_tile: Index) -> Expression:
        """Where shared memory holds an element of the finished tile."""
        pitch = self._stored_dims[1] + PADDING
        return simplify(in_tile[1 - self.minor] * pitch + in_tile[self.minor])

    @property
    def result_elements(self) -> int:
        return self._stored_dims[0] * (self._stored_dims[1] + PADDING)

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @cached_property
    def _written_lines(self) -> list[Expression]:
        return [first + i for first, i in zip(self.corner[1:], self.in_tile, strict=True)]

    @cached_property
    def positions(self) -> list[Index]:
        return [self.index(*self._written_lines)]

    def inside(self, position: Index) -> Guard:
        in_result = map(within, self._written_lines, self.lines)
        return guard([*in_result, *self.within_tile(self.in_tile)])


@dataclass(frozen=True)
class DotPlan(ProductPlan):
    """At each step a block stages a slab of each operand, some steps ahead of the tensor cores.

    The tall operand is cut into panels, one a warpgroup.
    """

    on_tensor_cores: bool  # Or by FMA, which is all that keeps the accuracy of f32 and f64.
    slots: int  # How many steps shared memory holds.
    in_boxes: bool  # Whether the copy engine fetches the slabs that it can.
    is_sparse: bool = False  # Whether the tall operand is staged as its 2:4 values.

    schedule = "dot"

    @property
    def depth(self) -> int:
        return depth_of(self.dtype) * (1 + self.is_sparse)

    @property
    def unfinished(self) -> int:
        """How many steps' products may still be running when the next one starts."""
        return int(self.slots > 3 and self.on_tensor_cores and not self.is_sparse)

    @property
    def ahead(self) -> int:
        """By how many steps staging leads."""
        return self.steps if self.slots == self.steps else self.slots - 1 - self.unfinished

    @cached_property
    def slabs(self) -> list[tuple[int, Slab]]:
        """Those of a step, with their sides. Values of a sparse operand go twice as far."""
        slabs, start, depth = list[tuple[int, Slab]](), 0, depth_of(self.dtype)
        for side, name in enumerate(SIDES):
            count = 1 if side == self.tall else self.depth // depth
            for n in range(count):
                form = name, self.dtype, self.tile[side], self.along_sweep[side], self.thread
                slab = Slab(*form, self.corner[1 + side], (self.step * count + n) * depth, start)
                slabs.append((side, slab))
                start = slab.end
        return slabs

    def slab(self, side: int) -> Slab:
        return next(slab for own, slab in self.slabs if own == side)

    @property
    def slot_elements(self) -> int:
        return self.slabs[-1][1].end

    @property
    def held_type(self) -> ElementType:
        """The type in which a finished tile waits for the epilogue."""
        return self.result_type if self.result_type.bits == 16 else self.total_type

    @cached_property
    def fragment(self) -> Index:
        thread, wide = self.thread, self.tile[1 - self.tall]
        if self.on_tensor_cores:
            return warpgroup_fragment(thread, wide)
        # Neighbouring threads take neighbouring lines, which the swizzle puts in different banks.
        row = Lane("down", 8, 2) * (self.threads // 16) + thread // 16
        return row, simplify(Lane("along", wide // 16, 1) * 16 + thread % 16)

    @property
    def slot_bytes(self) -> int:
        return sum(slab.lines for _, slab in self.slabs) * LINE_BYTES

    @property
    def shared_bytes(self) -> int:
        """The finished tile takes the place of the operands."""
        finished = self.result_elements * self.held_type.bits // 8
        return max(self.slots * self.slot_bytes, ceil_div(finished, 1024) * 1024)


def warpgroup_fragment(thread: Expression, wide: int, name: str = "group") -> Index:
    """Where tensor cores leave a thread's totals; see `language/matrices.py`."""
    row = thread // 32 * 16 + Lane("half", 2, 1) * 8 + thread % 32 // 4
    return row, Lane(name, wide // 8, 2) * 8 + thread % 4 * 2 + Lane("pair", 2, 0)


@dataclass(frozen=True)
class SkinnyPlan(ProductPlan):
    """Each warp multiplies the whole tile over its own part of the sweep, from registers.

    Tensor cores want each thread to hold certain lines and terms. But lines may be numbered in any
    order, and so may terms if both operands agree. So a thread takes whichever are neighbours in
    memory, and no element ever moves between threads.
    """

    terms: int  # Of the sweep, that a thread holds at a step.
    run: int  # How many of those are neighbours.

    schedule = "skinny"

    @property
    def warps(self) -> int:
        return self.threads // 32

    @property
    def depth(self) -> int:
        return self.warps * 4 * self.terms

    def _held(self, side: int) -> int:
        """Of how many lines a thread holds terms."""
        return ceil_div(self.tile[side], 8)

    def share(self, side: int) -> Index:
        """The lines and the terms of an operand that a thread holds at a step."""
        member, quad = self.thread % 4, self.thread % 32 // 4
        held, term = Lane(f"{SIDES[side]}_row", self._held(side), 1), Lane("term", self.terms, 0)
        line = quad * self._held(side) + held if side == self.tall else held * 8 + quad
        first = (self.step * self.warps + self.thread // 32) * 4 * self.terms
        swept = first + (term // self.run * 4 + member) * self.run + term % self.run
        return simplify(self.corner[1 + side] + line % self.tile[side]), simplify(swept)

    @cached_property
    def fragment(self) -> Index:
        tall, wide = self._held(self.tall), self._held(1 - self.tall)
        column = Lane("group", wide, 1) * 8 + self.thread % 4 * 2 + Lane("pair", 2, 0)
        return self.thread % 32 // 4 * tall + Lane("down", tall, 2), column

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.result_elements * self.total_type.bits // 8
