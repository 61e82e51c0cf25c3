"""Tensor cores and asynchronous copies, a whole tile at a time.

What is asynchronous touches memory twice here: when it begins and when it is waited for. So a
kernel that reads a copy too early, or overwrites what a product may still be reading, is caught.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xlapy.codegen.language.arithmetic import select
from xlapy.codegen.language.matrices import swizzle
from xlapy.codegen.language.tile import Address, Barrier, Box, Buffer, Matrix, Tile, broadcast_to
from xlapy.hlo.element_type import F32, S32, ElementType
from xlapy.hlo.ops.sparse import Densify
from xlapy.hlo.shape import Shape
from xlapy.passes.fusion.slabs import PANEL, WARPGROUP
from xlapy.program import Kernel
from xlapy.runtime.simulator.machine import WARP, Lockstep
from xlapy.runtime.simulator.memory import Integers

TF32_BITS = 0xFFFFE000
NOWHERE = -1
# From a matrix's axes (warp, half, quad, group, thread of the quad, pair) to those of a tile.
_TO_REGISTERS = 3, 1, 5, 0, 2, 4


@dataclass
class _Barriers:
    boxes: int  # That open one.
    arrived: Integers  # For each block and barrier.
    # Boxes on their way, with the barrier of each block that has yet to wait for it.
    pending: list[tuple[Integers, Address, Tile]] = field(default_factory=list)


def _as_multiplied(values: Any) -> Any:
    """In f32, which within one step also holds any sum of products of bytes exactly."""
    if values.dtype == np.float32:
        return (values.view(np.uint32) & TF32_BITS).view(np.float32)
    return values.astype(np.float32)


class TensorCoreLockstep(Lockstep):
    def __init__(self, kernel: Kernel, blocks: range, barriers: Integers) -> None:
        super().__init__(kernel, blocks, barriers)
        self.copies: list[list[tuple[Any, Address, Tile]]] = [[]]  # The last group is still open.
        self.products: list[list[Address]] = []
        self.barriers_of_boxes: list[_Barriers] = []

    def copy_async(self, to: Address, source: Address) -> None:
        value = Tile(to.buffer.dtype, source.shape, self.load(source))
        value = broadcast_to(
            value if source.mask is None else select(source.mask, value, 0), to.shape
        )
        self._begin_copy(to, value)
        self.copies[-1].append((self.mask, to, value))

    def _begin_copy(self, to: Address, value: Tile) -> None:
        self.store(to, value)
        to.buffer.data.written[self._locate(to)[1]] = False

    def commit_copies(self) -> None:
        self.copies.append([])

    def wait_for_copies(self, unfinished: int) -> None:
        while len(self.copies) > unfinished + 1:
            for mask, to, value in self.copies.pop(0):
                with self.only(mask):
                    self.store(to, value)

    def box_barriers(self, count: int, boxes: int) -> Any:
        self.syncthreads()
        self.barriers_of_boxes.append(_Barriers(boxes, np.zeros((len(self.blocks), count), int)))
        return self.barriers_of_boxes[-1]

    def _per_block(self, x: Tile) -> Integers:
        """A value on which a block's threads agree."""
        return np.broadcast_to(x.data, self.ids.shape)[:: self.kernel.threads].astype(np.int64)

    def copy_box(self, to: Box, barrier: Barrier, source: Buffer, corner: list[Tile]) -> None:
        warps = self._require_together(WARP, "a box that a part of a warp asks for")
        asking = warps.reshape(len(self.blocks), -1).sum(1)
        memory, (_, offset, dims, strides, box) = source.data
        if asking.max() > 1 or to.size != math.prod(box):
            self.fault(int(self.ids[0]), f"one warp must ask for the {math.prod(box)} elements")
        # Each block's threads do the engine's work, so that later accesses can race with them.
        numbers = np.arange(to.size).reshape(-1, self.kernel.threads)
        numbers, blocks = np.tile(numbers, len(self.blocks)), self.ids // self.kernel.threads
        blocks, steps = blocks - self.blocks.start, np.unravel_index(numbers, box, order="F")
        index = [self._per_block(c)[blocks] + i for c, i in zip(corner, steps, strict=True)]
        inside = np.all([(i >= 0) & (i < n) for i, n in zip(index, dims, strict=True)], 0)
        places = offset + sum(i * stride for i, stride in zip(index, strides, strict=True))
        values = np.zeros(numbers.shape, to.buffer.dtype.numpy)
        values[inside] = memory.data.view(values.dtype)[places[inside]]
        start = (self._per_block(to.start)[blocks] + numbers).astype(np.int32)
        place = swizzle(to.buffer, Tile(S32, start.shape[:1], start))
        at, value = (
            Address(to.buffer, place, np.asarray(0), 1, None),
            Tile(to.buffer.dtype, place.shape, values),
        )
        with self.only(asking[blocks] > 0):
            self._begin_copy(at, value)
        slots = np.where(asking > 0, self._per_block(barrier.number), NOWHERE)
        barrier.buffer.data.pending.append((slots, at, value))

    def wait_for_boxes(self, barrier: Barrier, turn: Tile) -> None:
        self._require_together(self.kernel.threads, "a part of the block does not wait for a box")
        barriers: _Barriers = barrier.buffer.data
        waiting = self.mask[:: self.kernel.threads]
        own = np.arange(len(self.blocks)), self._per_block(barrier.number)
        for slots, at, value in barriers.pending:
            lands = waiting & (slots == own[1])
            if lands.any():
                with self.only(np.repeat(lands, self.kernel.threads)):
                    self.store(at, value)
            barriers.arrived[own] += lands
            slots[lands] = NOWHERE
        barriers.pending = [box for box in barriers.pending if (box[0] != NOWHERE).any()]
        is_stuck = waiting & (barriers.arrived[own] != (self._per_block(turn) + 1) * barriers.boxes)
        if is_stuck.any():
            thread = int(self.ids[is_stuck.argmax() * self.kernel.threads])
            self.fault(thread, "the barrier's count of boxes does not match this turn")

    def warp_product(self, totals: Tile, tall: Tile, wide: Tile) -> Any:
        self._require_together(WARP, "a product in which a part of the warp takes no part")
        # The axes are: line, term, warp, quad and thread of the quad.
        a, b = (
            _as_multiplied(np.broadcast_to(x.data, (*x.shape, self.ids.size))).reshape(
                -1, x.shape[-1], self.ids.size // WARP, 8, 4
            )
            for x in (tall, wide)
        )
        product = np.einsum("ikwqt,jkwrt->ijwqr", a, b, optimize=True)
        product = np.moveaxis(product.reshape(len(a), len(b), -1, 2), -1, 2)
        return totals.data + product.reshape(*totals.shape, -1).astype(totals.dtype.numpy)

    def recycle(self, shared: Buffer, dtype: ElementType) -> Any:
        if self.products or any(self.copies) or any(b.pending for b in self.barriers_of_boxes):
            self.fault(int(self.ids[0]), "a copy or a product may still be using the memory")
        self.syncthreads()
        return self.shared_array(dtype, shared.data.data.size // len(self.blocks) * 8 // dtype.bits)

    def _address(self, matrix: Matrix) -> Address:
        """All of a matrix, shared out among the threads of each warpgroup."""
        vector = 128 // matrix.buffer.dtype.bits
        numbers = np.arange(matrix.rows * 8 // WARPGROUP)[:, None, None]
        places = (self.ids % WARPGROUP * len(numbers) + numbers) * vector
        start = matrix.start + Tile(S32, places.shape[:-1], places.astype(np.int32))
        return Address(
            matrix.buffer, swizzle(matrix.buffer, start), np.arange(vector), vector, None
        )

    def _read(self, matrix: Matrix, at: Address) -> Any:
        """For each warpgroup, its rows by the sweep."""
        values, groups = np.moveaxis(self.load(at), -1, 0), self.ids.size // WARPGROUP
        if matrix.is_transposed:
            values = values.reshape(groups, -1, 64, 64).swapaxes(2, 3)
        return _as_multiplied(values).reshape(groups, matrix.rows, -1)

    def start_product(
        self, totals: Tile, tall: Matrix, wide: Matrix, metadata: Tile | None, fresh: bool
    ) -> Any:
        matrices = [tall, wide]
        if metadata is not None:
            matrices.append(wide.following)
        self.products.append(list(map(self._address, matrices)))
        a, *slabs = map(self._read, matrices, self.products[-1])
        b = np.concatenate(slabs, -1)
        if metadata is not None:
            # From the axes half, pair, warp, thread // 4 and thread % 4, to rows of words.
            words = metadata.data.reshape(2, 2, -1, 8, 4).transpose(2, 0, 3, 1, 4)
            a = Densify.of(Shape(F32, a.shape)).evaluate(a, words)
        return self._added(totals, a, b)

    def start_product_of(self, totals: Tile, tall: Tile, wide: Matrix) -> Any:
        slabs = [wide]
        while len(slabs) * 8 < tall.shape[0]:
            slabs.append(slabs[-1].following)
        self.products.append(list(map(self._address, slabs)))
        b = np.concatenate(list(map(self._read, slabs, self.products[-1])), -1)
        held = np.broadcast_to(tall.data, (*tall.shape, self.ids.size)).astype(np.float32)
        a = held.reshape(*tall.shape, -1, 8, 4).transpose(np.argsort(_TO_REGISTERS))
        return self._added(totals, a.reshape(len(b), PANEL, -1), b)

    def _added(self, totals: Tile, a: Any, b: Any) -> Any:
        problem = "a product in which a part of the warpgroup takes no part"
        self._require_together(WARPGROUP, problem)
        product = (a @ b.swapaxes(1, 2)).astype(totals.dtype.numpy)
        product = product.reshape(-1, 2, 8, totals.shape[0], 4, 2).transpose(_TO_REGISTERS)
        return totals.data + product.reshape(*totals.shape, -1)

    def wait_for_products(self, totals: Tile, unfinished: int) -> Any:
        while len(self.products) > unfinished:
            for at in self.products.pop(0):
                self.load(at)
        return totals.data
