"""The primitives of the kernel language on an NVIDIA GPU, for sm_80 and later."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir

from xlapy.codegen.language.arithmetic import add
from xlapy.codegen.language.memory import load, store
from xlapy.codegen.language.tile import (
    Address,
    Buffer,
    Input,
    Shared,
    Static,
    Tile,
    as_tile,
    cast,
    positions,
)
from xlapy.codegen.llvm_machine import (
    C_FUNCTIONS,
    I8,
    I16,
    I32,
    I64,
    READ_ONLY,
    TARGET,
    TENSOR_MAP,
    LlvmMachine,
    Run,
    scalar_type,
    tile_type,
    vector_type,
)
from xlapy.hlo.element_type import BF16, F16, F32, S32, U16, U32, U64, ElementType

VECTOR_BYTES = 16
SHARED_MEMORY = 3  # Its address space.
FLOAT = ir.FloatType()


class _ByValue(ir.values.ArgumentAttributes):  # type: ignore[misc]
    def _to_list(self, *_: Any) -> list[str]:
        return ["byval", "align 64"]  # NVVM's parser is older than llvmlite's spelling.


class CudaMachine(LlvmMachine):
    def __init__(self, builder: Any) -> None:
        super().__init__(builder)
        kernel, module = builder.function, builder.module
        maps = [n for n, x in enumerate(kernel.args) if x.type == TENSOR_MAP.as_pointer()]
        if maps and not isinstance(kernel.args[maps[0]].attributes, _ByValue):
            # As `__grid_constant__` parameters, the copy engine can read them where they are.
            for position in maps:
                kernel.args[position].attributes = _ByValue()
            annotation = [kernel, "grid_constant", module.add_metadata(list(map(I32, maps)))]
            module.add_named_metadata("nvvm.annotations", annotation)
        # No parameter overlaps an input: an in-place update takes one for both sides.
        for argument in kernel.args[1:]:  # The first is Numba's return slot.
            if argument.type == READ_ONLY.as_pointer():
                argument.add_attribute("noalias")

    def asm(
        self, text: str, constraints: str, result: Any, *arguments: Any, pure: bool = True
    ) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        code = ir.InlineAsm(signature, text, constraints, side_effect=not pure)
        return self.builder.call(
            code, arguments, attrs=["readnone"] if pure else ["convergent"] * ("sync" in text)
        )

    def statement(self, text: str, constraints: str = "", *arguments: Any) -> None:
        self.asm(text, constraints + "~{memory}", ir.VoidType(), *arguments, pure=False)

    def thread(self) -> Tile:
        return Tile(S32, (), self.call("llvm.nvvm.read.ptx.sreg.tid.x", I32))

    def apply(self, name: str, *operands: Tile) -> Any:
        if operands[0].dtype.bits != 8 or name not in ("negate", "subtract"):
            return super().apply(name, *operands)

        # NVVM 13.0 miscompiles an 8-bit absolute value, so it is not shown the negation in one.
        def subtract(*xs: Any) -> Any:
            left, right = [I16(0), *(self.builder.zext(x, I16) for x in xs)][-2:]
            return self.builder.trunc(
                self.asm("sub.s16 $0, $1, $2;", "=h,h,h", I16, left, right), I8
            )

        return self.each(subtract, *(x.data for x in operands))

    def function(self, name: str, *operands: Tile) -> Any:
        x, values = operands[0], [operand.data for operand in operands]
        if name == "negate":
            return self.builder.fsub(self.shuffle(scalar_type(x.dtype)(-0.0), [0] * x.size), x.data)
        if name in ("maximum", "minimum"):
            if x.dtype is not F32:
                return self.extremum(name, *operands)
            text = f"{name[:3]}.NaN.f32 $0, $1, $2;"
            return self.each(lambda a, b: self.asm(text, "=f,f,f", FLOAT, a, b), *values)
        if name == "power-of-two":
            text = "ex2.approx.ftz.f32 $0, $1;"
            return self.each(lambda a: self.asm(text, "=f,f", FLOAT, a), x.data)
        if name in ("popcnt", "count-leading-zeros"):
            word = cast(x, U64 if x.dtype.bits == 64 else U32)
            symbol = ("__nv_popc" if name == "popcnt" else "__nv_clz") + "ll" * (word.dtype is U64)
            count = Tile(U32, x.shape, self.each(lambda a: self.call(symbol, I32, a), word.data))
            return cast(count - (name != "popcnt") * (word.dtype.bits - x.dtype.bits), x.dtype).data
        symbol = f"__nv_{C_FUNCTIONS[name]}" + "f" * (x.dtype is F32)
        return self.each(lambda *xs: self.call(symbol, xs[0].type, *xs), *values)

    def widen(self, x: Tile) -> Any:
        builder = self.builder
        if x.dtype is F16:
            return self.each(lambda a: self.asm("cvt.f32.f16 $0, $1;", "=f,h", FLOAT, a), x.data)
        if x.dtype is not BF16 or x.size % 2:
            return super().widen(x)
        # Two to a register, so each takes one shift or one mask.
        pairs = self.elements(builder.bitcast(x.data, vector_type(I32, x.size // 2)))
        words = [(builder.shl(pair, I32(16)), builder.and_(pair, I32(-65536))) for pair in pairs]
        return self.vector([builder.bitcast(word, FLOAT) for word in itertools.chain(*words)])

    def narrow(self, x: Tile, dtype: ElementType) -> Any:
        if dtype not in (BF16, F16):
            return super().narrow(x, dtype)
        if x.size % 2:
            return self.each(
                lambda a: self.asm(f"cvt.rn.{dtype}.f32 $0, $1;", "=h,f", I16, a), x.data
            )
        values, text = self.elements(x.data), f"cvt.rn.{dtype}x2.f32 $0, $2, $1;"
        pairs = [
            self.asm(text, "=r,f,f", I32, *values[i : i + 2]) for i in range(0, len(values), 2)
        ]
        return self.builder.bitcast(self.vector(pairs), tile_type(dtype, x.shape))

    def shortcut(self, name: str, dtype: ElementType, *operands: Tile) -> Any:
        if name == "rsqrt":
            text = "rsqrt.approx.ftz.f32 $0, $1;"
            return self.each(lambda a: self.asm(text, "=f,f", FLOAT, a), operands[0].data)
        if name != "tanh":
            return self._in_pairs(name, dtype, *operands)
        if dtype is not BF16:
            return None
        (x,), text = operands, "tanh.approx.f32 $0, $1;"  # Good to 11 bits, and bf16 keeps 8.
        values = self.each(lambda a: self.asm(text, "=f,f", FLOAT, a), self.widen(x))
        return self.narrow(Tile(F32, x.shape, values), dtype)

    def _in_pairs(self, name: str, dtype: ElementType, *operands: Tile) -> Any:
        """One packed FMA rounds just as the op in f32 and a conversion would."""
        x, builder = operands[0], self.builder
        if x.size % 2:
            return None
        fma, kind = partial(self._packed_fma, dtype), vector_type(I32, x.size // 2)
        forms: dict[str, Callable[..., Any]] = {
            "add": lambda a, b: fma(a, 1.0, b),
            "subtract": lambda a, b: fma(b, -1.0, a),
            "multiply": lambda a, b: fma(a, b, -0.0),
            "convert": partial(self._packed_conversion, x.dtype, dtype),
        }
        halves = [cast(x, U16).data] if name == "convert" else [y.data for y in operands]
        words = self.each(forms[name], *(builder.bitcast(y, kind) for y in halves))
        return builder.bitcast(words, tile_type(dtype, x.shape))

    def _packed_fma(self, dtype: ElementType, *operands: Any) -> Any:
        words = (I32(_twice(x, dtype)) if isinstance(x, float) else x for x in operands)
        return self.asm(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", "=r,r,r,r", I32, *words)

    def _packed_conversion(self, source: ElementType, dtype: ElementType, word: Any) -> Any:
        """Two floats from a word whose halves each begin with the bits of a small integer."""
        # From `unit` up a float counts in ones, so an integer can be put in its mantissa.
        unit, top = 2.0 ** ml_dtypes.finfo(dtype.numpy).nmant, 1 << source.bits - 1
        fma, bias = partial(self._packed_fma, dtype), top * (source.kind == "signed")

        def counted(mask: int, start: float) -> Any:
            constants = I32(mask * 0x10001), I32(_twice(start, dtype))
            text = "lop3.b32 $0, $1, $2, $3, 0x6A;"  # a & b ^ c
            return self.asm(text, "=r,r,r,r", I32, word, *constants)

        if top < unit:
            return fma(counted(2 * top - 1, unit + bias), 1.0, -unit - bias)
        rest, high = counted(top - 1, unit), counted(top, unit)  # The top bit has no room.
        return fma(high, -1.0, rest) if bias else fma(fma(high, 1.0, -2 * unit), 1.0, rest)

    def load_floats(self, at: Address, shifts: Static, source: ElementType, to: ElementType) -> Any:
        """One byte permutation gathers each pair from the loaded words, whichever hold it."""
        builder, runs = self.builder, list(self.runs(at, exact=False))
        places: dict[int, tuple[Any, int]] = {}
        if shifts.size % 2 or any(run.length % 4 for run in runs):
            return None
        for run in runs:
            loaded = builder.bitcast(self.load_run(at, run), vector_type(I32, run.length // 4))
            words = self.elements(loaded)
            places |= {member: (words[place // 4], place % 4) for member, place in run.members}
        pairs = []
        for first in range(0, shifts.size, 2):
            (a, i), (b, j), (m, n) = places[first], places[first + 1], shifts.flat[first:][:2]
            if m != n:
                a, b, m = builder.lshr(a, I32(int(m))), builder.lshr(b, I32(int(n))), 0
            pair = self.asm(f"prmt.b32 $0, $1, $2, {i | 4 + j << 8};", "=r,r,r", I32, a, b)
            pairs.append(self._packed_conversion(source, to, builder.lshr(pair, I32(int(m)))))
        return builder.bitcast(self.vector(pairs), tile_type(to, at.shape))

    def spans(self, offsets: list[int], at: Address, exact: bool) -> Iterator[tuple[int, int]]:
        """A vector is a power of two of elements, aligned to its own size."""

        def cover(offsets: list[int], width: int) -> Iterator[tuple[int, int]]:
            for block, grouped in itertools.groupby(offsets, lambda offset: offset // width):
                inside = list(grouped)
                uses_both_halves = inside[0] * 2 // width != inside[-1] * 2 // width
                if len(inside) == width or (uses_both_halves and not exact):
                    yield block * width, width
                else:
                    yield from cover(inside, width // 2)

        widest = 8 * VECTOR_BYTES // at.buffer.dtype.bits
        return cover(offsets, min(widest, at.aligned & -at.aligned))

    def alignment(self, run: Run, dtype: ElementType) -> int:
        return run.length * dtype.bits // 8

    def read(self, at: Address, pointer: Any, size: int) -> Any:
        kind = pointer.type.pointee
        if isinstance(at.buffer, Shared) or not isinstance(kind, ir.VectorType):
            return super().read(at, pointer, size)
        words, suffix, listed, letter = words_of(size)
        is_input = type(at.buffer) is Input  # Its loads may move anywhere.
        # A streamed line is fetched whole, although a warp may use only a part.
        hints = ".nc" * is_input + ".L2::128B" * at.streaming
        text = f"ld.global{hints}{suffix} {listed}, [${len(words)}];"
        constraints = f"={letter}," * len(words) + ("l" if is_input else "l,~{memory}")
        result = ir.LiteralStructType(words) if len(words) > 1 else words[0]
        loaded = self.asm(
            text, constraints, result, self.builder.ptrtoint(pointer, I64), pure=is_input
        )
        if len(words) > 1:
            loaded = self.vector([self.builder.extract_value(loaded, i) for i in range(len(words))])
        return self.builder.bitcast(loaded, kind)

    def write(self, at: Address, pointer: Any, vector: Any, size: int) -> None:
        if isinstance(at.buffer, Shared) or not isinstance(vector.type, ir.VectorType):
            return super().write(at, pointer, vector, size)
        words, suffix, listed, letter = words_of(size)
        values = self.elements(self.builder.bitcast(vector, vector_type(words[0], len(words))))
        text, constraints = (
            f"st.global{'.cs' * at.streaming}{suffix} [${len(words)}], {listed};",
            f"{letter}," * len(words),
        )
        address = self.builder.ptrtoint(pointer, I64)
        return self.statement(text, constraints + "l,", *values, address)

    def atomic_run(self, at: Address, run: Run, combine: Any, operands: Sequence[Tile]) -> None:
        is_float_sum = (
            combine is add and at.buffer.dtype is F32 and not isinstance(at.buffer, Shared)
        )
        is_vector = 1 < run.length == len(run.members) and not run.is_ragged
        if not is_float_sum or not is_vector or TARGET.get().startswith("sm_8"):
            return super().atomic_run(at, run, combine, operands)
        with self.only_if(self.wanted(at, run)):
            values = [self.element(operands[0].data, member) for member, _ in run.members]
            text = f"red.global.add.v{run.length}.f32 [${run.length}], {registers(0, run.length)};"
            address = self.builder.ptrtoint(self.pointer(at, run, FLOAT), I64)
            self.statement(text, "f," * run.length + "l,", *values, address)
        return None

    def atomic_add(self, pointer: Any, x: Tile) -> None:
        if not x.dtype.is_float:
            return super().atomic_add(pointer, x)
        text, register = f"red.add.{x.dtype} [$0], $1;", "f" if x.dtype is F32 else "d"
        address = self.builder.ptrtoint(pointer, I64)
        return self.statement(text, f"l,{register},", address, x.data)

    def shared_array(self, dtype: ElementType, size: int) -> Any:
        module, storage = self.builder.module, ir.ArrayType(I8, size * max(8, dtype.bits) // 8)
        array = ir.GlobalVariable(module, storage, module.get_unique_name("shared"), SHARED_MEMORY)
        array.initializer, array.linkage = storage(ir.Undefined), "internal"
        # Tensor cores swizzle the address itself, in a pattern that repeats every 1024 bytes.
        array.align = VECTOR_BYTES if storage.count % 1024 else 1024
        first = self.builder.bitcast(array, I8.as_pointer(SHARED_MEMORY))
        return self.builder.addrspacecast(first, I8.as_pointer())

    def shuffle_xor(self, x: Tile, distance: Tile) -> Any:
        text = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
        return self.each(
            lambda a: self.asm(text, "=r,r,r", I32, a, distance.data, pure=False), x.data
        )

    def ballot(self, x: Tile) -> Any:
        text = "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}"
        return self.each(lambda a: self.asm(text, "=r,r", I32, a, pure=False), cast(x, U32).data)

    def rarely(self) -> None:
        self.asm("", "", ir.VoidType(), pure=False)

    def uniform(self, x: Tile) -> Any:
        return self.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", I32, x.data, pure=False)

    def require_cluster(self, blocks: int) -> None:
        if not hasattr(kernel := self.builder.function, "cluster"):
            kernel.cluster = [kernel, "cluster_dim_x", I32(blocks)]
            self.builder.module.add_named_metadata("nvvm.annotations", kernel.cluster)

    def _in_cluster(self, shared: Buffer, number: Tile, blocks: int) -> Buffer:
        """A shared array of another block."""
        builder = self.builder
        self.require_cluster(blocks)
        own, text = builder.ptrtoint(shared.data, I64), "mapa.u64 $0, $1, $2;"
        remote = self.asm(text, "=l,l,r,~{memory}", I64, own, number.data, pure=False)
        return Shared(shared.dtype, builder.inttoptr(remote, I8.as_pointer()))

    def across_cluster(self, x: Tile, blocks: int) -> Any:
        slot = Shared(x.dtype, self.shared_array(U64, 1))
        store(slot, 0, x, where=self.thread() == 0)
        self.sync_cluster()
        return load(self._in_cluster(slot, self.thread() % blocks, blocks), 0).data

    def reduce_cluster(self, combine: Any, x: Tile, blocks: int, threads: int, where: Tile) -> Any:
        slots, width = Shared(x.dtype, self.shared_array(x.dtype, x.size * threads)), min(x.size, 4)
        vector, lane = np.divmod(positions(x.shape), width)
        start, lanes = self.thread() * width, vector * threads * width + lane
        store(slots, start, x, lanes, width)
        self.sync_cluster()
        before = self.builder.block
        with self.only_if(where.data):
            every = (self._in_cluster(slots, as_tile(n, S32), blocks) for n in range(blocks))
            total = reduce(combine, (load(array, start, lanes, width) for array in every))
            inside = self.builder.block
        result = self.builder.phi(x.data.type)
        result.add_incoming(x.data, before)
        result.add_incoming(total.data, inside)
        self.sync_cluster()  # No block may end, or come here again, while another still reads.
        return result

    def syncthreads(self) -> None:
        self.statement("bar.sync 0;")

    def sync_cluster(self) -> None:
        self.statement("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; // sync")

    def any_in_block(self, x: Tile) -> Any:
        count = self.call("llvm.nvvm.barrier0.or", I32, cast(x, U32).data)
        return (Tile(S32, (), self.uniform(Tile(S32, (), count))) != 0).data

    def release_next_kernel(self) -> None:
        self.statement("griddepcontrol.launch_dependents;")

    def prefetch(self, buffer: Buffer, start: Tile, size: Tile) -> None:
        if TARGET.get().startswith("sm_8"):
            return
        address = self.builder.add(self.builder.ptrtoint(buffer.data, I64), start.data)
        with self.only_if(((size > 0) & (self.thread() == 0)).data):
            self.statement("cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r,", address, size.data)

    def wait_for_earlier_kernels(self) -> None:
        self.statement("griddepcontrol.wait;")

    def set_condition(self, handle: Tile, value: Tile) -> None:
        self.call("cudaGraphSetConditional", ir.VoidType(), handle.data, value.data)


def _twice(value: float, dtype: ElementType) -> int:
    """A word with a 16-bit float in both halves."""
    return int(np.array(value, dtype.numpy).view(np.uint16)) * 0x10001


def words_of(size: int) -> tuple[list[Any], str, str, str]:
    """How PTX moves `size` bytes: register types, suffix, operand list and constraint letter.

    Vector accesses are spelt in PTX because NVVM splits those of narrow elements in two.
    """
    if size <= 4:
        return [I32 if size == 4 else I16], f".b{8 * size}", "$0", "r" if size == 4 else "h"
    return [I32] * (size // 4), f".v{size // 4}.b32", registers(0, size // 4), "r"


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"
