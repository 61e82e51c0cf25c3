"""Tensor cores and asynchronous copies, a whole tile at a time.

What is asynchronous touches memory twice here: when it begins and when it is waited for. So a
kernel that reads a copy too early, or overwrites what a product may still be reading, is caught.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.codegen.language.arithmetic import select
from xlapy.codegen.language.matrices import swizzle
from xlapy.codegen.language.tile import Address, Buffer, Matrix, Tile, broadcast_to
from xlapy.hlo.element_type import F32, S32, ElementType
from xlapy.program import Kernel
from xlapy.runtime.simulator.machine import Lockstep
from xlapy.runtime.simulator.memory import Integers

WARPGROUP = 128
TF32_BITS = 0xFFFFE000


class TensorCoreLockstep(Lockstep):
    def __init__(self, kernel: Kernel, blocks: range, barriers: Integers) -> None:
        super().__init__(kernel, blocks, barriers)
        self.copies: list[list[tuple[Address, Tile]]] = [[]]  # The last group is still open.
        self.products: list[list[Address]] = []

    def copy_async(self, to: Address, source: Address) -> None:
        value = Tile(to.buffer.dtype, source.shape, self.load(source))
        value = broadcast_to(
            value if source.mask is None else select(source.mask, value, 0), to.shape
        )
        self.store(to, value)
        to.buffer.data.written[self._locate(to)[1]] = False
        self.copies[-1].append((to, value))

    def commit_copies(self) -> None:
        self.copies.append([])

    def wait_for_copies(self, unfinished: int) -> None:
        while len(self.copies) > unfinished + 1:
            for to, value in self.copies.pop(0):
                self.store(to, value)

    def recycle(self, shared: Buffer, dtype: ElementType) -> Any:
        if self.products or any(self.copies):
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
        if matrix.buffer.dtype is F32:
            values = (values.view(np.uint32) & TF32_BITS).view(np.float32)
        if matrix.is_transposed:
            values = values.reshape(groups, -1, 64, 64).swapaxes(2, 3)
        # Within one step, f32 also holds any sum of products of bytes exactly.
        return values.reshape(groups, matrix.rows, -1).astype(np.float32)

    def start_product(self, totals: Tile, tall: Matrix, wide: Matrix) -> Any:
        self._require_together(
            WARPGROUP, "a product in which a part of the warpgroup takes no part"
        )
        self.products.append([self._address(tall), self._address(wide)])
        a, b = map(self._read, (tall, wide), self.products[-1])
        # The axes are: warp, half, thread // 4, group, thread % 4 and pair.
        product = (a @ b.swapaxes(1, 2)).astype(totals.dtype.numpy)
        product = product.reshape(-1, 2, 8, wide.rows // 8, 4, 2)
        return totals.data + product.transpose(3, 1, 5, 0, 2, 4).reshape(*totals.shape, -1)

    def wait_for_products(self, totals: Tile, unfinished: int) -> Any:
        while len(self.products) > unfinished:
            for at in self.products.pop(0):
                self.load(at)
        return totals.data
