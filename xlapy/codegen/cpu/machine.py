"""The primitives of the kernel language on a CPU. A tile is some vector registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

from llvmlite import ir

from xlapy.codegen.cpu import maths
from xlapy.codegen.language.arithmetic import absolute, sqrt
from xlapy.codegen.language.tile import Address, Tile, cast
from xlapy.codegen.llvm_machine import (
    C_FUNCTIONS,
    I1,
    I8,
    I32,
    I64,
    TARGET,
    LlvmMachine,
    Run,
    scalar_type,
    tile_type,
    vector_type,
)
from xlapy.hlo.element_type import F16, F32, F64, U32, ElementType

MOST_PATCH_ROWS = 8

_INTRINSICS = {
    name: C_FUNCTIONS[name] for name in ("abs", "ceil", "copy-sign", "floor", "fma", "sqrt")
}
_INTRINSICS |= {"round-nearest-even": "roundeven", "popcnt": "ctpop", "count-leading-zeros": "ctlz"}
_INTRINSICS |= {"maximum": "maximum", "minimum": "minimum"}  # These two spread NaN.


def _suffix(dtype: ElementType, count: int) -> str:
    """How LLVM names a vector type in an intrinsic."""
    element = dtype.name if dtype in (F32, F64) else f"i{scalar_type(dtype).width}"
    return f"v{count}" * (count > 1) + element


class CpuMachine(LlvmMachine):
    warp_size = 1  # A block is one thread, and its shared memory is its stack.

    def shared_array(self, dtype: ElementType, size: int) -> Any:
        with self.builder.goto_entry_block():
            array = self.builder.alloca(scalar_type(dtype), size)
            array.align = 64
            return self.builder.bitcast(array, I8.as_pointer())

    def ballot(self, x: Tile) -> Any:
        return cast(x, U32).data

    def uniform(self, x: Tile) -> Any:
        return x.data

    def any_in_block(self, x: Tile) -> Any:
        return x.data

    def function(self, name: str, *operands: Tile) -> Any:
        x, values = operands[0], [operand.data for operand in operands]
        if name == "negate":
            return self.builder.fneg(x.data)
        if name == "power-of-two":
            return maths.small_power_of_two(x).data
        if name == "rsqrt":
            return (1 / sqrt(x)).data
        if name in _INTRINSICS:
            values += [I1(0)] * (name == "count-leading-zeros")  # It is defined for zero.
            return self.call(
                f"llvm.{_INTRINSICS[name]}.{_suffix(x.dtype, x.size)}", x.data.type, *values
            )

        def from_libm() -> Any:
            symbol = C_FUNCTIONS[name] + "f" * (x.dtype is F32)
            return self.each(lambda *xs: self.call(symbol, xs[0].type, *xs), *values)

        if (vectorised := (maths.FOR_F32 if x.dtype is F32 else maths.FOR_F64).get(name)) is None:
            return from_libm()
        result = vectorised(*operands).data
        if name in ("sine", "cosine"):
            is_rare = self.builder.bitcast(
                (~(absolute(x) < maths.LARGEST_ANGLE)).data, ir.IntType(x.size)
            )
            usual = self.builder.block
            with self.builder.if_then(
                self.builder.icmp_unsigned("!=", is_rare, is_rare.type(0)), likely=False
            ):
                choices = (result, usual), (from_libm(), self.builder.block)
            result = self.builder.phi(result.type)
            for choice in choices:
                result.add_incoming(*choice)
        return result

    @property
    def converts_half(self) -> bool:
        return "+f16c" in TARGET.get() or TARGET.get().startswith(("aarch64", "arm64"))

    def widen(self, x: Tile) -> Any:
        if x.dtype is F16 and self.converts_half:
            halves = self.builder.bitcast(x.data, vector_type(ir.HalfType(), x.size))
            return self.builder.fpext(halves, tile_type(F32, x.shape))
        return super().widen(x)

    def narrow(self, x: Tile, dtype: ElementType) -> Any:
        if dtype is F16 and self.converts_half:
            halves = self.builder.fptrunc(x.data, vector_type(ir.HalfType(), x.size))
            return self.builder.bitcast(halves, tile_type(F16, x.shape))
        return super().narrow(x, dtype)

    def spans(self, offsets: list[int], at: Address, exact: bool) -> Iterator[tuple[int, int]]:
        """A vector is any run of neighbours, aligned or not."""
        if not exact and at.mask is None and offsets[-1] - offsets[0] < 4 * len(offsets):
            yield offsets[0], offsets[-1] - offsets[0] + 1  # Loading the gaps too is cheaper.
            return
        for _, grouped in itertools.groupby(enumerate(offsets), lambda pair: pair[1] - pair[0]):
            run = list(grouped)
            yield run[0][1], len(run)

    def alignment(self, run: Run, dtype: ElementType) -> int:
        return dtype.bits // 8

    def _masked(self, kind: str, at: Address, run: Run) -> tuple[str, Any, Any]:
        """The name of LLVM's masked load or store for a run, its address and its mask."""
        assert at.mask is not None
        flags = [[] for _ in range(run.length)]  # type: ignore[var-annotated]
        for (_, place), mask in zip(run.members, run.masks, strict=True):
            flags[place].append(mask)
        # An element that several lanes read is wanted if any of them is.
        layers = [[own[n % len(own)] for own in flags] for n in range(max(map(len, flags)))]
        mask, *others = (self.shuffle(at.mask.data, layer) for layer in layers)
        for other in others:
            mask = self.builder.or_(mask, other)
        pointer = self.pointer(at, run, tile_type(at.buffer.dtype, (run.length,)))
        return f"llvm.masked.{kind}.{_suffix(at.buffer.dtype, run.length)}.p0", pointer, mask

    def _whether_whole(self, mask: Any) -> Any:
        """Most masks keep everything. AVX2 masks narrow types an element at a time, and AMD's
        processors take dozens of steps for any masked store.
        """
        bits = self.builder.bitcast(mask, ir.IntType(mask.type.count))
        return self.builder.if_else(self.builder.icmp_signed("==", bits, bits.type(-1)), True)

    def load(self, at: Address) -> Any:
        """A row of a patch that the mask leaves out reads another row instead.

        Which one does not depend on `start`, so a loop that moves `start` chooses only once.
        """
        if at.mask is None or at.start.size > 1 or not 1 < at.mask.size <= MOST_PATCH_ROWS:
            return super().load(at)
        if not at.mask.shape == at.lanes.shape == (at.mask.size, 1):
            return super().load(at)
        builder, flags = self.builder, self.elements(at.mask.data)
        rows = list(zip(flags, map(I64, at.lanes.ravel().tolist()), strict=True))
        spare = I64(0)
        for flag, offset in rows[::-1]:
            spare = builder.select(flag, offset, spare)
        start = builder.select(reduce(builder.or_, flags), at.start.data, at.start.data.type(0))
        base = builder.bitcast(at.buffer.data, scalar_type(at.buffer.dtype).as_pointer())
        bases = (builder.gep(base, [builder.select(*row, spare)]) for row in rows)
        return self.vector([builder.load(builder.gep(own, [start])) for own in bases])

    def load_run(self, at: Address, run: Run) -> Any:
        if not run.is_ragged or run.length == 1:
            return super().load_run(at, run)
        name, pointer, mask = self._masked("load", at, run)
        kind, choices = pointer.type.pointee, []
        masked = partial(self.call, name, kind, pointer, I32(1), mask, kind(None))
        if at.buffer.dtype.bits >= 32:
            return masked()
        with self._whether_whole(mask) as (whole, ragged):
            with whole:
                choices.append((self.builder.load(pointer, align=1), self.builder.block))
            with ragged:
                choices.append((masked(), self.builder.block))
        result = self.builder.phi(kind)
        for choice in choices:
            result.add_incoming(*choice)
        return result

    def store_run(self, at: Address, run: Run, vector: Any) -> None:
        if not run.is_ragged or run.length == 1:
            return super().store_run(at, run, vector)
        name, pointer, mask = self._masked("store", at, run)
        with self._whether_whole(mask) as (whole, ragged):
            with whole:
                self.builder.store(vector, pointer, align=1)
            with ragged:
                self.call(name, ir.VoidType(), vector, pointer, I32(1), mask)
        return None
