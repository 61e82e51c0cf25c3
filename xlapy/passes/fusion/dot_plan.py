"""The plan of a product whose operands pass through shared memory, mostly to tensor cores.

To the hardware every dot and convolution is a batch of matrix products. The indexing maps say
which: a result axis that only the left operand depends on numbers the rows, one that only the right
depends on numbers the columns, and the rest number the batch. So a convolution is an implicit GEMM
with no code of its own.

A block owns one tile of the result. At each step it stages 128 bytes of the sweep for every row and
column of that tile in shared memory, some steps ahead of the tensor cores that read them.

XLA counterpart: TritonGemmConfig, and the dimension analysis of GemmFusion.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xlapy.hlo.element_type import S32, ElementType
from xlapy.hlo.ops.base import others
from xlapy.hlo.shape import Dims
from xlapy.indexing import Expression, Index, constant, simplify, within
from xlapy.passes.fusion.plans import ParallelPlan, ceil_div
from xlapy.passes.fusion.reads import (
    Guard,
    Lane,
    Step,
    guard,
    unflatten,
)

# What the tensor cores dictate: four warps multiply 64 lines of 128 bytes by up to 256 others.
WARPGROUP, PANEL, LINE_BYTES, VECTORS = 128, 64, 128, 8
BLOCKS_IN_A_BAND = 8
PADDING = 8  # Elements after each row of the result, which spread a column over the banks.

SIDES = "lhs", "rhs"


class Staging(NamedTuple):
    """The elements of one operand that a thread stages at a step."""

    line: Expression  # Which row or column of the whole product.
    swept: Expression
    place: Expression  # In the operand's part of a slot, before the swizzle.
    is_transposed: bool  # Whether shared memory has the lines side by side.


@dataclass(frozen=True)
class DotPlan(ParallelPlan):
    """Pairs are (left operand, right operand). `repeats` and `width` are the epilogue's."""

    free: tuple[Dims, Dims]  # The result axes that only one operand depends on.
    swept: Dims
    tile: Dims
    tall: int  # The operand that is cut into panels, one a warpgroup.
    along_sweep: tuple[bool, ...]  # Whether lanes lie along the sweep, or across the lines.
    dtype: ElementType  # That is multiplied.
    result_type: ElementType
    on_tensor_cores: bool  # Or by FMA, which is all that keeps the accuracy of f32 and f64.
    slots: int  # How many steps shared memory holds.

    schedule = "dot"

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

    def index(self, row: Expression, column: Expression) -> Index:
        found: dict[int, Expression] = {}
        for axes, number in zip(self.groups, (self.corner[0], row, column), strict=True):
            found.update(zip(axes, unflatten(simplify(number), self._sizes(axes)), strict=True))
        return tuple(found[axis] for axis in range(len(self.dims)))

    @property
    def depth(self) -> int:
        """How much of the sweep one step covers."""
        return LINE_BYTES * 8 // self.dtype.bits

    @property
    def steps(self) -> int:
        return ceil_div(math.prod(self.swept), self.depth)

    @property
    def step(self) -> Step:
        return Step("step0", self.steps)

    @property
    def unfinished(self) -> int:
        """How many steps' products may still be running when the next one starts."""
        return int(self.slots > 3 and self.on_tensor_cores)

    @property
    def ahead(self) -> int:
        """By how many steps staging leads."""
        return self.steps if self.slots == self.steps else self.slots - 1 - self.unfinished

    @cached_property
    def stagings(self) -> list[Staging]:
        return [self._staging(side) for side in range(2)]

    def _staging(self, side: int) -> Staging:
        vector, count = self.depth // VECTORS, self.tile[side] * VECTORS // self.threads
        along, name = self.along_sweep[side], SIDES[side]
        is_transposed = not along and self.dtype.bits == 16 and self.tile[side] >= PANEL
        if along or is_transposed:
            number = Lane(f"{name}_row", count, 1) * self.threads + self.thread
            outer, inner = number // VECTORS, number % VECTORS * vector
            inner += Lane(f"{name}_lane", vector, 0)
            place = outer * self.depth + inner
            line, k = (outer, inner) if along else (outer // PANEL * PANEL + inner, outer % PANEL)
        else:  # Tensor cores cannot transpose this, so a thread turns a patch in its registers.
            # Four threads side by side are the best trade of cache lines against bank conflicts.
            patch = self.thread // 32 * 4 + self.thread % 4
            line = patch * count + Lane(f"{name}_lane", count, 0)
            k = self.thread // 4 % VECTORS * vector + Lane(f"{name}_row", vector, 1)
            place = line * self.depth + k
        line, k = self.corner[1 + side] + line, self.step * self.depth + k
        return Staging(simplify(line), simplify(k), simplify(place), is_transposed)

    def staged_index(self, side: int) -> tuple[Index, Index]:
        """A result index and a point of the sweep at which the product reads what is staged."""
        line, swept, zero = *self.stagings[side][:2], constant(0)
        return self.index(*((zero, line) if side else (line, zero))), unflatten(swept, self.swept)

    @property
    def minor(self) -> int:
        """The operand whose lines are neighbours in the result."""
        last = max((axis for axis, size in enumerate(self.dims) if size > 1), default=0)
        return int(last not in self.free[0])

    @property
    def write_step(self) -> Step:
        return Step("step1", math.prod(self.tile) // (self.threads * self.repeats * self.width))

    @cached_property
    def in_tile(self) -> Index:
        """The rows and columns of the block's tile that a thread takes through the epilogue."""
        vector = (self.write_step * self.repeats + self.row) * self.threads + self.thread
        major, minor = unflatten(simplify(vector * self.width + self.lane), self._stored_dims)
        return (major, minor) if self.minor else (minor, major)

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
    def slot_elements(self) -> int:
        return sum(self.tile) * self.depth

    @property
    def total_type(self) -> ElementType:
        return self.dtype.compute_type if self.dtype.is_float else S32

    @property
    def held_type(self) -> ElementType:
        """The type in which a finished tile waits for the epilogue."""
        return self.result_type if self.result_type.bits == 16 else self.total_type

    @cached_property
    def fragment(self) -> Index:
        """The lines of the tall and of the wide operand whose totals a thread holds."""
        thread, wide = self.thread, self.tile[1 - self.tall]
        if self.on_tensor_cores:
            row = thread // 32 * 16 + Lane("half", 2, 1) * 8 + thread % 32 // 4
            return row, Lane("group", wide // 8, 2) * 8 + thread % 4 * 2 + Lane("pair", 2, 0)
        # Neighbouring threads take neighbouring lines, which the swizzle puts in different banks.
        row = Lane("down", 8, 2) * (self.threads // 16) + thread // 16
        return row, simplify(Lane("along", wide // 16, 1) * 16 + thread % 16)

    @property
    def shared_bytes(self) -> int:
        """The finished tile takes the place of the operands."""
        finished = self.result_elements * self.held_type.bits // 8
        return max(self.slots * sum(self.tile) * LINE_BYTES, ceil_div(finished, 1024) * 1024)

    @cached_property
    def _written_lines(self) -> list[Expression]:
        return [first + i for first, i in zip(self.corner[1:], self.in_tile, strict=True)]

    @cached_property
    def positions(self) -> list[Index]:
        return [self.index(*self._written_lines)]

    def inside(self, position: Index) -> Guard:
        return guard(map(within, self._written_lines, self.lines))
