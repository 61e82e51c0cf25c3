"""Products and asynchronous copies in PTX: `wgmma` on Hopper, and `mma.sync` everywhere else.

Both read the same swizzled shared memory and leave their totals in the same registers, so one
kernel source serves both. Either takes 32 bytes of the sweep at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from llvmlite import ir

from xlapy.codegen.cuda.machine import FLOAT, SHARED_MEMORY, CudaMachine, registers
from xlapy.codegen.language.matrices import swizzle
from xlapy.codegen.language.tile import (
    Address,
    Barrier,
    Box,
    Buffer,
    Matrix,
    Shared,
    Tile,
    as_tile,
    permute,
    positions,
)
from xlapy.codegen.llvm_machine import I8, I32, I64, TARGET, vector_type
from xlapy.hlo.element_type import F32, S32, U64, ElementType

SLICES = 4  # Of 32 bytes, in a line.


def _spelling(dtype: ElementType) -> tuple[str, str, int]:
    """The names in PTX of an operand's type and of its totals', and how many a slice holds."""
    return (
        "tf32" if dtype is F32 else dtype.name,
        "f32" if dtype.is_float else "s32",
        256 // dtype.bits,
    )


def _wgmma_text(wide: Matrix, totals: int, operands: Iterable[str], *, sparse: bool = False) -> str:
    """One group of instructions, with the operands of each after its totals."""
    name, total, depth = _spelling(wide.buffer.dtype)
    shape = f"m64n{wide.rows}k{depth * (1 + sparse)}"
    opcode = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.{shape}.{total}.{name}.{name}"
    products = " ".join(f"{opcode} {registers(0, totals)}, {rest};" for rest in operands)
    return f"wgmma.fence.sync.aligned; {products} wgmma.commit_group.sync.aligned;"


class TensorCoreMachine(CudaMachine):
    @property
    def has_wgmma(self) -> bool:
        return TARGET.get() == "sm_90a"

    def _shared_address(self, pointer: Any) -> Any:
        builder = self.builder
        generic = builder.bitcast(pointer, I8.as_pointer())
        return builder.ptrtoint(builder.addrspacecast(generic, I8.as_pointer(SHARED_MEMORY)), I32)

    def _element_address(self, buffer: Buffer, place: Tile) -> Any:
        return self.builder.add(
            self._shared_address(buffer.data), (place * (buffer.dtype.bits // 8)).data
        )

    def _accumulate(
        self, text: str, totals: list[Any], *inputs: Any, touches_memory: bool = True
    ) -> list[Any]:
        """Runs PTX that updates its first operands in place. `inputs` are numbered after them."""
        count, kind = len(totals), totals[0].type
        constraints = (
            ["=f" if kind == FLOAT else "=r"] * count
            + ["l" if x.type == I64 else "r" for x in inputs]
            + [*map(str, range(count))]
        )
        result = ir.LiteralStructType([kind] * count)
        updated = self.asm(
            text,
            ",".join(constraints + ["~{memory}"] * touches_memory),
            result,
            *inputs,
            *totals,
            pure=False,
        )
        return [self.builder.extract_value(updated, number) for number in range(count)]

    def copy_async(self, to: Address, source: Address) -> None:
        source = replace(source, lanes=np.broadcast_to(source.lanes, to.shape))
        sources = {m: run for run in self.runs(source, exact=True) for m, _ in run.members}
        for run in self.runs(to, exact=True):
            origin = sources[run.members[0][0]]
            wanted = self.wanted(source, origin)
            self.statement(
                "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;",
                "r,l,r,",
                self._shared_address(self.pointer(to, run, I8)),
                self.builder.ptrtoint(self.pointer(source, origin, I8, wanted), I64),
                I32(16) if wanted is None else self.builder.select(wanted, I32(16), I32(0)),
            )

    def commit_copies(self) -> None:
        self.statement("cp.async.commit_group;")

    def wait_for_copies(self, unfinished: int) -> None:
        fence = " fence.proxy.async.shared::cta;" * self.has_wgmma
        self.statement(f"cp.async.wait_group {unfinished};{fence}")

    def box_barriers(self, count: int, boxes: int) -> Any:
        barriers, thread = Shared(U64, self.shared_array(U64, count)), self.thread()
        with self.only_if((thread < count).data):
            text = f"mbarrier.init.shared::cta.b64 [$0], {boxes}; fence.proxy.async.shared::cta;"
            self.statement(text, "r,", self._element_address(barriers, thread))
        self.syncthreads()
        return barriers.data

    def copy_box(self, to: Box, barrier: Barrier, source: Buffer, corner: list[Tile]) -> None:
        size, rank = to.size * to.buffer.dtype.bits // 8, len(corner)
        self.statement(
            "{.reg .pred p; elect.sync _|p, -1;"
            f" @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {size};"
            f" @p cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            f" [$0], [$2, {registers(3, rank)}], [$1];}}",
            "r,r,l," + "r," * rank,
            self._element_address(to.buffer, to.start),
            self._element_address(*barrier),
            self.builder.ptrtoint(source.data, I64),
            *(x.data for x in corner),
        )

    def wait_for_boxes(self, barrier: Barrier, turn: Tile) -> None:
        # Each try sleeps for a while. After seconds of them, a fault is better than a hang.
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @p bra DONE;"
        self.statement(
            f"{{.reg .pred p; .reg .b32 n; {attempt} mov.u32 n, 0; AGAIN: {attempt}"
            " add.u32 n, n, 1; setp.lt.u32 p, n, 0x10000000; @p bra AGAIN; trap; DONE: }",
            "r,r,",
            self._element_address(*barrier),
            (turn & 1).data,
        )

    def recycle(self, shared: Buffer, dtype: ElementType) -> Any:
        self.syncthreads()
        return shared.data

    def start_product(
        self, totals: Tile, tall: Matrix, wide: Matrix, metadata: Tile | None, fresh: bool
    ) -> Any:
        if self.has_wgmma:
            return self.vector(self._wgmma(self.elements(totals.data), tall, wide, metadata, fresh))
        assert metadata is None
        first_row = (self.thread() >> 5 & 3) * 16
        slices = (self._fragments(tall, first_row, part) for part in range(SLICES))
        return self.vector(self._mma_from_shared(self.elements(totals.data), slices, wide))

    def start_product_of(self, totals: Tile, tall: Tile, wide: Matrix) -> Any:
        words, sums = self._in_words(tall), self.elements(totals.data)
        slices, slabs = [words[n : n + 4] for n in range(0, len(words), 4)], [wide]
        while len(slabs) * SLICES < len(slices):
            slabs.append(slabs[-1].following)
        if not self.has_wgmma:
            for number, slab in enumerate(slabs):
                sums = self._mma_from_shared(sums, slices[number * SLICES :][:SLICES], slab)
            return self.vector(sums)
        first, descriptors = (
            len(sums) + len(words),
            [d for s in slabs for d in self._descriptors(s)],
        )
        operands = (
            f"{registers(len(sums) + 4 * n, 4)}, ${first + n}, 1, 1, 1, {wide.is_transposed:d}"
            for n in range(len(slices))
        )
        text = _wgmma_text(wide, len(sums), operands)
        return self.vector(self._accumulate(text, sums, *words, *descriptors))

    def _in_words(self, x: Tile) -> list[Any]:
        kind = vector_type(I32, x.size * x.dtype.bits // 32)
        return self.elements(self.builder.bitcast(x.data, kind))

    def warp_product(self, totals: Tile, tall: Tile, wide: Tile) -> Any:
        # A slice is two words of each line, and an instruction takes two tall lines.
        count = tall.shape[-1] * tall.dtype.bits // 32
        a, b = (positions((x.size // x.shape[-1], count)) for x in (tall, wide))
        first, second, sums = *map(self._in_words, (tall, wide)), self.elements(totals.data)
        for word, i, j in itertools.product(range(0, count, 2), range(0, len(a), 2), range(len(b))):
            own = positions((len(a), len(b), 2))[i : i + 2, j].ravel()
            words = [first[n] for n in a[i : i + 2, word : word + 2].T.flat]
            words += [second[n] for n in b[j, word : word + 2]]
            for n, total in zip(
                own, self._mma(tall.dtype, [sums[n] for n in own], *words), strict=True
            ):
                sums[n] = total
        return self.vector(sums)

    def wait_for_products(self, totals: Tile, unfinished: int) -> Any:
        if not self.has_wgmma:
            return totals.data
        text = f"wgmma.wait_group.sync.aligned {unfinished};"
        return self.vector(self._accumulate(text, self.elements(totals.data)))

    def _descriptors(self, matrix: Matrix) -> list[Any]:
        """For each slice: its address, and the strides between panels and between 8 lines."""
        builder, address = self.builder, self._element_address(matrix.buffer, matrix.start)
        panel_bytes, advance = (64 * 128, 16 * 128) if matrix.is_transposed else (16, 32)
        layout = 1 << 62 | 1024 >> 4 << 32 | panel_bytes >> 4 << 16  # The first bit: swizzled.
        first = builder.zext(builder.lshr(builder.and_(address, I32(0x3FFFF)), I32(4)), I64)
        return [builder.add(first, I64(layout + (n * advance >> 4))) for n in range(SLICES)]

    def _wgmma(
        self, totals: list[Any], tall: Matrix, wide: Matrix, metadata: Tile | None, fresh: bool
    ) -> list[Any]:
        dtype, count = tall.buffer.dtype, len(totals)
        flags = ", 1, 1" * dtype.is_float  # The signs of the operands.
        flags += f", {tall.is_transposed:d}, {wide.is_transposed:d}" * (dtype.bits == 16)
        seconds, words, selectors = self._descriptors(wide), [], [""] * SLICES
        if metadata is not None:  # A slice of values meets two of the wide operand.
            seconds = (seconds + self._descriptors(wide.following))[::2]
            words = self._in_words(permute(metadata, positions((2, 2)).T))
            selectors = [f" ${count + 2 * SLICES + n // 2}, {n % 2}," for n in range(SLICES)]
        operands = (
            f"${count + n}, ${count + SLICES + n},{selector} {n > 0 or not fresh:d}{flags}"
            for n, selector in enumerate(selectors)
        )
        text = _wgmma_text(wide, count, operands, sparse=bool(words))
        totals = [total.type(ir.Undefined) for total in totals] if fresh else totals
        return self._accumulate(text, totals, *self._descriptors(tall), *seconds, *words)

    def _fragments(self, matrix: Matrix, first_row: Tile, part: int) -> list[Any]:
        """16 rows by one slice, as four quarters: down, then along the sweep."""
        vector, thread = 128 // matrix.buffer.dtype.bits, self.thread()
        row, k = first_row + (thread & 8), (2 * part + (thread >> 4 & 1)) * vector
        # Each of eight threads gives the address of one 16-byte line of a quarter.
        if matrix.is_transposed:
            place = (row // 64 * 64 + k + (thread & 7)) * 64 + row % 64
        else:
            place = (row + (thread & 7)) * 8 * vector + k
        address = self._element_address(matrix.buffer, matrix.start + swizzle(matrix.buffer, place))
        form = ".trans" * matrix.is_transposed
        text = f"ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {registers(0, 4)}, [$4];"
        kind = ir.LiteralStructType([I32] * 4)
        loaded = self.asm(text, "=r,=r,=r,=r,r,~{memory}", kind, address, pure=False)
        return [self.builder.extract_value(loaded, number) for number in range(4)]

    def _mma(self, dtype: ElementType, totals: list[Any], *words: Any) -> list[Any]:
        """16 tall lines by 8 wide ones, over one slice."""
        name, total, depth = _spelling(dtype)
        text = (
            f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{name}.{name}.{total}"
            f" {registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(0, 4)};"
        )
        return self._accumulate(text, totals, *words, touches_memory=False)

    def _mma_from_shared(
        self, totals: list[Any], slices: Iterable[list[Any]], wide: Matrix
    ) -> list[Any]:
        for part, a in enumerate(slices):
            for row in range(0, wide.rows, 16):
                b = self._fragments(wide, as_tile(row, S32), part)
                for half in range(2):
                    own = slice(row // 2 + 4 * half, row // 2 + 4 * half + 4)
                    totals[own] = self._mma(wide.buffer.dtype, totals[own], *a, *b[half::2])
        return totals
