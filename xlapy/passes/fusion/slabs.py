"""Slabs: the pieces in which an operand passes through shared memory to the tensor cores.

A slab is some rows or columns of an operand (its *lines*) by 128 bytes of the sweep. The indexing
maps decide how it gets there:

    offset = line * 4096 + swept           a box, which the copy engine (TMA) fetches by itself
    offset = f(line, swept // 8) * 8 + swept % 8    whole vectors, which threads copy with cp.async
    anything else, or a prologue           elements, which threads compute and store

XLA counterpart: the tiling analysis of the Triton emitter, and its TMA eligibility check.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xlapy.hlo.element_type import ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.indexing import Expression, Index, Variable, simplify, variable, within
from xlapy.indexing.expression import variables_of
from xlapy.passes.fusion.reads import Lane, Read, guard, locate, reads
from xlapy.passes.fusion.region import Region
from xlapy.program import TensorMap

# What the tensor cores dictate: four warps multiply 64 lines of 128 bytes by up to 256 others.
WARPGROUP, PANEL, LINE_BYTES, VECTORS = 128, 64, 128, 8
MAX_BOX_RANK = 5


def depth_of(dtype: ElementType) -> int:
    """How much of the sweep a slab covers."""
    return LINE_BYTES * 8 // dtype.bits


class Share(NamedTuple):
    """The elements of a slab that one thread stages."""

    line: Expression
    swept: Expression
    place: Expression  # In the slab, before the swizzle.


@dataclass(frozen=True)
class Slab:
    name: str
    dtype: ElementType
    lines: int
    along_sweep: bool  # Whether neighbours in memory lie along the sweep, or across the lines.
    thread: Variable
    first_line: Expression
    first_swept: Expression
    start: int  # Its place in shared memory, counted from its slot.

    @property
    def depth(self) -> int:
        return depth_of(self.dtype)

    @property
    def end(self) -> int:
        return self.start + self.lines * self.depth

    @property
    def is_transposed(self) -> bool:
        """Whether shared memory has the lines side by side."""
        return not self.along_sweep and self.dtype.bits == 16 and self.lines % PANEL == 0

    @property
    def is_turned(self) -> bool:
        """Whether tensor cores cannot take it as it lies, so that threads must transpose it."""
        return not self.along_sweep and not self.is_transposed

    def place(self, line: Expression, swept: Expression) -> Expression:
        """Where an element is in the slab, before the swizzle."""
        if self.is_transposed:
            return (line // PANEL * PANEL + swept) * PANEL + line % PANEL
        return line * self.depth + swept

    @cached_property
    def share(self) -> Share:
        thread, name = self.thread, self.name
        vector, count = self.depth // VECTORS, self.lines * VECTORS // thread.range.size
        if self.is_turned:
            # Four threads side by side are the best trade of cache lines against bank conflicts.
            line = (thread // 32 * 4 + thread % 4) * count + Lane(f"{name}_lane", count, 0)
            k = thread // 4 % VECTORS * vector + Lane(f"{name}_row", vector, 1)
            place = line * self.depth + k
        else:
            number = Lane(f"{name}_row", count, 1) * thread.range.size + thread
            line, k = number // VECTORS, number % VECTORS * vector + Lane(f"{name}_lane", vector, 0)
            place = line * self.depth + k
            if self.is_transposed:
                line, k = line // PANEL * PANEL + k, line % PANEL
        return Share(*map(simplify, (self.first_line + line, self.first_swept + k, place)))


class Operand(NamedTuple):
    """One side of a product, seen as a matrix. It is zero where the guard of a read fails."""

    lines: int
    length: int  # Of the sweep.
    element: Callable[[Expression, Expression], Read]  # At a line and a point of the sweep.

    def at(self, line: Expression, swept: Expression) -> Read:
        y, index, padded = self.element(line, swept)
        return Read(y, index, guard([*padded, within(swept, self.length)]))


class Boxes(NamedTuple):
    """A slab as the copy engine sees it."""

    source: Instruction
    tensor_map: TensorMap
    corners: list[Index]  # One for each box, fastest axis first.


@dataclass(frozen=True)
class Staged:
    slab: Slab
    read: Read  # A thread's share.
    source: Read | None  # The input that it is a view of, if whole vectors can be copied from it.
    boxes: Boxes | None


def stage_slab(slab: Slab, operand: Operand, region: Region, *, in_boxes: bool) -> Staged:
    read = operand.at(*slab.share[:2])
    y, index, _ = _through_views(read, region)
    if y in region.members or y.array.dtype is not slab.dtype:
        return Staged(slab, read, None, None)
    offset, inside = locate(index, y.array.dims)
    where = guard([*read.where, *inside])
    (lane,) = (atom for atom, factor in slab.share.place.terms if factor == 1)
    rest, vector = offset - lane, lane.range.size
    is_whole = all(n % vector == 0 for n in (rest.constant, *(k for _, k in rest.terms)))
    is_whole &= lane not in variables_of([rest, *(c.expression for c in where)])
    boxes = _as_boxes(slab, operand, region) if in_boxes and not slab.is_turned else None
    return Staged(slab, read, Read(y, index, where) if is_whole else None, boxes)


def _through_views(read: Read, region: Region) -> Read:
    while read.operand in region.members and isinstance(read.operand.op, Rearrangement):
        read = reads(*read[:2]).operands[0]._replace(where=read.where)
    return read


def _as_boxes(slab: Slab, operand: Operand, region: Region) -> Boxes | None:
    """Each term of the offset becomes an axis. Past the end of one, the engine writes zeros."""
    line, swept = variable("line", operand.lines), variable("swept", operand.length)
    y, index, where = _through_views(operand.at(line, swept), region)
    offset, inside = locate(index, y.array.dims)
    strides, vector = dict(offset.terms), slab.depth // VECTORS
    own = (swept, line) if slab.along_sweep else (line, swept)
    batch = [atom for atom in strides if atom not in own]
    axes = (*own, *batch)
    if where or inside or len(axes) > MAX_BOX_RANK or variables_of(batch) & {line, swept}:
        return None
    steps = [strides.get(axis, 0) for axis in axes]
    is_aligned = all(n % vector == 0 for n in (offset.constant, *steps[1:]))
    if steps[0] != 1 or min(steps) <= 0 or not is_aligned or any(a.range.lower for a in batch):
        return None
    tensor_map = TensorMap(
        slab.dtype.bits // 8,
        offset.constant,
        tuple(axis.range.size for axis in axes),
        tuple(steps),
        (slab.depth, slab.lines if slab.along_sweep else PANEL, *[1] * len(batch)),
    )
    if slab.along_sweep:
        return Boxes(y, tensor_map, [(slab.first_swept, slab.first_line, *batch)])
    panels = range(0, slab.lines, PANEL)
    return Boxes(y, tensor_map, [(slab.first_line + n, slab.first_swept, *batch) for n in panels])
