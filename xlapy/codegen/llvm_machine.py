"""The primitives of the kernel language as LLVM IR. A tile is an LLVM vector.

The CUDA and CPU machines derive from this one. They add their maths functions, and say which
neighbouring elements one instruction can move.

XLA counterpart: the lowering of the emitters' MLIR to LLVM.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from xlapy.codegen.language import narrow_floats
from xlapy.codegen.language.arithmetic import add, select
from xlapy.codegen.language.memory import overwrite
from xlapy.codegen.language.tile import (
    COMPARISONS,
    Address,
    Machine,
    Static,
    Tile,
    positions,
    reinterpret,
)
from xlapy.hlo.element_type import F32, F64, PRED, ElementType, integer_type

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
# What parameters point to. A machine sees only LLVM types, so these also tell it their kinds.
READ_ONLY, TENSOR_MAP = ir.ArrayType(I8, 1), ir.ArrayType(I64, 16)

TARGET: ContextVar[str] = ContextVar("target")  # What the kernel is being built for.

_SYMBOLS = dict(zip(COMPARISONS, ("==", "!=", "<", "<=", ">", ">="), strict=True))
_INSTRUCTIONS = {  # For floats, signed integers and unsigned ones.
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": (None, "srem", "urem"),
    "unsigned-divide": (None, "udiv", "udiv"),
    "unsigned-remainder": (None, "urem", "urem"),
    "negate": (None, "neg", "neg"),
    "and": (None, "and_", "and_"),
    "or": (None, "or_", "or_"),
    "xor": (None, "xor", "xor"),
    "shift-left": (None, "shl", "shl"),
    "shift-right": (None, "ashr", "lshr"),
    "select": ("select",) * 3,
}

# The names of C's maths library, which CUDA's libdevice shares.
C_FUNCTIONS = {
    "abs": "fabs", "atan2": "atan2", "cbrt": "cbrt", "ceil": "ceil", "copy-sign": "copysign",
    "cosine": "cos", "erf": "erf", "exponential": "exp", "exponential-minus-one": "expm1",
    "floor": "floor", "fma": "fma", "log": "log", "log-plus-one": "log1p", "power": "pow",
    "remainder": "fmod", "round-nearest-even": "rint", "rsqrt": "rsqrt", "sine": "sin",
    "sqrt": "sqrt", "tan": "tan", "tanh": "tanh",
}  # fmt: skip


def scalar_type(dtype: ElementType) -> Any:
    """The register type of an element. A narrow float is carried as its bits."""
    if dtype in (F32, F64):
        return ir.FloatType() if dtype is F32 else ir.DoubleType()
    return I1 if dtype is PRED else ir.IntType(max(8, dtype.bits))


def vector_type(element: Any, count: int) -> Any:
    return element if count == 1 else ir.VectorType(element, count)


def tile_type(dtype: ElementType, shape: tuple[int, ...]) -> Any:
    return vector_type(scalar_type(dtype), math.prod(shape))


def length(value: Any) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


class Run(NamedTuple):
    """Neighbours in memory that move together."""

    start: int  # The position in the tile `Address.start` from which they are counted.
    first: int
    length: int
    members: list[tuple[int, int]]  # For each element, its position in the tile and in the run.
    masks: list[int]  # For each element, its position in the tile `Address.mask`.

    @property
    def is_ragged(self) -> bool:
        """Whether the mask may keep only a part."""
        return len(set(self.masks)) > 1

    def singles(self) -> Iterator[Run]:
        for (member, place), mask in zip(self.members, self.masks, strict=True):
            yield Run(self.start, self.first + place, 1, [(member, 0)], [mask])


class LlvmMachine(Machine):
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def function(self, name: str, *operands: Tile) -> Any:
        """A primitive for which LLVM has no instruction."""
        raise NotImplementedError

    def spans(self, offsets: list[int], at: Address, exact: bool) -> Iterator[tuple[int, int]]:
        """Covers sorted offsets with vectors, as (first, length); if `exact`, no others."""
        raise NotImplementedError

    def alignment(self, run: Run, dtype: ElementType) -> int:
        raise NotImplementedError

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(callee, arguments)

    def element(self, vector: Any, position: int) -> Any:
        return (
            vector if length(vector) == 1 else self.builder.extract_element(vector, I32(position))
        )

    def elements(self, vector: Any) -> list[Any]:
        return [self.element(vector, position) for position in range(length(vector))]

    def vector(self, scalars: Sequence[Any]) -> Any:
        if len(scalars) == 1:
            return scalars[0]
        vector = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for position, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, I32(position))
        return vector

    def each(self, function: Callable[..., Any], *vectors: Any) -> Any:
        return self.vector([function(*xs) for xs in zip(*map(self.elements, vectors), strict=True)])

    def shuffle(self, vector: Any, chosen: Sequence[int], second: Any = None) -> Any:
        if list(chosen) == list(range(length(vector))):
            return vector
        if len(chosen) == 1:
            return self.element(vector, chosen[0])
        if length(vector) == 1:
            empty = ir.VectorType(vector.type, len(chosen))(ir.Undefined)
            vector = self.builder.insert_element(empty, vector, I32(0))
        second = vector.type(ir.Undefined) if second is None else second
        return self.builder.shuffle_vector(
            vector, second, ir.VectorType(I32, len(chosen))(list(chosen))
        )

    def concatenate(self, vectors: Sequence[Any]) -> Any:
        if len(vectors) == 1 or all(length(vector) == 1 for vector in vectors):
            return self.vector(vectors)
        halves = [
            self.concatenate(half)
            for half in (vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :])
        ]
        sizes = [length(half) for half in halves]
        left, right = (self.shuffle(h, [i % length(h) for i in range(max(sizes))]) for h in halves)
        return self.shuffle(
            left, [*range(sizes[0]), *range(max(sizes), max(sizes) + sizes[1])], right
        )

    def constant(self, values: Static, dtype: ElementType) -> Any:
        flat = values.reshape(-1)
        if dtype.is_float and dtype.bits < 32:
            flat = flat.view(f"u{flat.itemsize}")
        numbers = flat.tolist() if dtype is not PRED else flat.astype(int).tolist()
        return tile_type(dtype, values.shape)(numbers if len(numbers) > 1 else numbers[0])

    def apply(self, name: str, *operands: Tile) -> Any:
        builder, dtype, values = self.builder, operands[-1].dtype, [x.data for x in operands]
        kind = 0 if dtype.is_float else 1 if dtype.kind == "signed" else 2
        if name in _SYMBOLS:
            floats = builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered
            return (floats, builder.icmp_signed, builder.icmp_unsigned)[kind](
                _SYMBOLS[name], *values
            )
        if instruction := _INSTRUCTIONS.get(name, (None,) * 3)[kind]:
            return getattr(builder, instruction)(*values)
        if name in ("maximum", "minimum") and not dtype.is_float:
            x, y = operands
            return select(x > y if name == "maximum" else x < y, x, y).data
        return self.function(name, *operands)

    def extremum(self, name: str, x: Tile, y: Tile) -> Any:
        """A float `maximum` or `minimum` out of comparisons, with NaN spread and -0 below +0."""
        a, b = (reinterpret(z, integer_type("unsigned", z.dtype.bits)) for z in (x, y))
        tie = reinterpret(a & b if name == "maximum" else a | b, x.dtype)
        wins = (x > y if name == "maximum" else x < y) | (x != x)
        return select(x == y, tie, select(wins, x, y)).data

    def cast(self, x: Tile, dtype: ElementType) -> Any:
        source, target = x.dtype, tile_type(dtype, x.shape)
        if source.is_float and dtype.is_float:
            instruction = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            instruction = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            instruction = "sitofp" if source.kind == "signed" else "uitofp"
        elif scalar_type(dtype).width < scalar_type(source).width:
            instruction = "trunc"
        else:
            instruction = "sext" if source.kind == "signed" else "zext"
        return getattr(self.builder, instruction)(x.data, target)

    def reinterpret(self, x: Tile, dtype: ElementType) -> Any:
        return self.builder.bitcast(x.data, tile_type(dtype, x.shape))

    def widen(self, x: Tile) -> Any:
        return narrow_floats.decode(x).data

    def narrow(self, x: Tile, dtype: ElementType) -> Any:
        return narrow_floats.encode(x, dtype).data

    def permute(self, x: Tile, positions: Static) -> Any:
        return self.shuffle(x.data, positions.reshape(-1).tolist())

    def runs(self, at: Address, *, exact: bool) -> Iterator[Run]:
        """Splits an access into vectors. An exact one has no gaps."""

        def flat(values: Static) -> list[int]:
            return list(np.broadcast_to(values, at.shape).reshape(-1).tolist())

        masks = flat(positions(() if at.mask is None else at.mask.shape))
        groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        places = zip(flat(positions(at.start.shape)), flat(at.lanes), strict=True)
        for member, (start, offset) in enumerate(places):
            groups[start][offset].append(member)
        for start, users in groups.items():
            for first, count in self.spans(sorted(users), at, exact):
                members = [(m, i) for i in range(count) for m in users.get(first + i, ())]
                yield Run(start, first, count, members, [masks[member] for member, _ in members])

    def wanted(self, at: Address, run: Run, *, whole: bool = False) -> Any:
        """Whether the mask keeps any of a run, or the whole of it; `None` if there is no mask."""
        if at.mask is None:
            return None
        result, *rest = (self.element(at.mask.data, mask) for mask in dict.fromkeys(run.masks))
        for flag in rest:
            result = (self.builder.and_ if whole else self.builder.or_)(result, flag)
        return result

    def pointer(self, at: Address, run: Run, to: Any, wanted: Any = None) -> Any:
        builder, start = self.builder, self.element(at.start.data, run.start)
        base = builder.bitcast(at.buffer.data, scalar_type(at.buffer.dtype).as_pointer())
        if wanted is None:  # Two steps, so that runs share the first and differ by a constant.
            address = builder.gep(builder.gep(base, [start]), [I64(run.first)])
        else:  # Reading the first element instead needs no branch, so loads still overlap.
            offset = builder.select(
                wanted, builder.add(start, start.type(run.first)), start.type(0)
            )
            address = builder.gep(base, [offset])
        return builder.bitcast(address, to.as_pointer())

    def load_run(self, at: Address, run: Run) -> Any:
        dtype = at.buffer.dtype
        pointer = self.pointer(at, run, tile_type(dtype, (run.length,)), self.wanted(at, run))
        return self.read(at, pointer, self.alignment(run, dtype))

    def read(self, at: Address, pointer: Any, size: int) -> Any:
        return self.builder.load(pointer, align=size)

    def write(self, at: Address, pointer: Any, vector: Any, size: int) -> None:
        self.builder.store(vector, pointer, align=size)

    def store_run(self, at: Address, run: Run, vector: Any) -> None:
        whole = self.wanted(at, run, whole=True)
        with self.only_if(whole):
            pointer = self.pointer(at, run, vector.type)
            self.write(at, pointer, vector, self.alignment(run, at.buffer.dtype))
        if run.is_ragged and run.length > 1:
            with self.only_if(self.builder.not_(whole)):
                for single in run.singles():
                    self.store_run(at, single, self.element(vector, single.first - run.first))

    def load(self, at: Address) -> Any:
        vectors, chosen, loaded = [], [0] * math.prod(at.shape), 0
        for run in self.runs(at, exact=False):
            vectors.append(self.load_run(at, run))
            for member, place in run.members:
                chosen[member] = loaded + place
            loaded += run.length
        return self.shuffle(self.concatenate(vectors), chosen)

    def store(self, at: Address, value: Tile) -> None:
        for run in self.runs(at, exact=True):
            sources = {place: member for member, place in run.members}
            if run.is_ragged and len(sources) < len(run.members):  # The mask says which lane wins.
                for single in run.singles():
                    self.store_run(at, single, self.element(value.data, single.members[0][0]))
                continue
            self.store_run(at, run, self.shuffle(value.data, list(sources.values())))

    @contextmanager
    def only_if(self, condition: Any) -> Iterator[None]:
        if condition is None:
            yield
        else:
            with self.builder.if_then(condition):
                yield

    def atomic(self, at: Address, combine: Callable[..., Tile], operands: Sequence[Tile]) -> None:
        for run in self.runs(at, exact=True):
            self.atomic_run(at, run, combine, operands)

    def atomic_run(self, at: Address, run: Run, combine: Any, operands: Sequence[Tile]) -> None:
        dtype = at.buffer.dtype
        for single in run.singles():
            with self.only_if(self.wanted(at, single)):
                pointer, member = self.pointer(at, single, scalar_type(dtype)), single.members[0][0]
                scalars = [Tile(x.dtype, (), self.element(x.data, member)) for x in operands]
                if combine is overwrite:
                    self.builder.store(scalars[0].data, pointer)
                elif combine is add and dtype.bits >= 32:
                    self.atomic_add(pointer, scalars[0])
                else:
                    self.compare_and_swap_loop(pointer, dtype, combine, scalars)

    def atomic_add(self, pointer: Any, x: Tile) -> None:
        self.builder.atomic_rmw("fadd" if x.dtype.is_float else "add", pointer, x.data, "monotonic")

    def compare_and_swap_loop(
        self, pointer: Any, dtype: ElementType, combine: Callable[..., Tile], operands: list[Tile]
    ) -> None:
        """Retries until no other thread changed the word that holds the element."""
        builder, field, word = self.builder, ir.IntType(dtype.bits), ir.IntType(max(32, dtype.bits))
        address = builder.ptrtoint(pointer, I64)
        byte = builder.and_(address, I64(word.width // 8 - 1))
        shift = builder.trunc(builder.mul(byte, I64(8)), word)
        holder = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [builder.neg(byte)])
        holder = builder.bitcast(holder, word.as_pointer())
        first, entry = builder.load(holder), builder.block
        retry, done = builder.append_basic_block("retry"), builder.append_basic_block("done")
        builder.branch(retry)
        builder.position_at_end(retry)
        seen = builder.phi(word)
        old = builder.trunc(builder.lshr(seen, shift), field)
        new = combine(Tile(dtype, (), builder.bitcast(old, scalar_type(dtype))), *operands)
        change = builder.zext(builder.xor(old, builder.bitcast(new.data, field)), word)
        swapped = builder.xor(seen, builder.shl(change, shift))
        outcome = builder.cmpxchg(holder, seen, swapped, "monotonic", "monotonic")
        seen.add_incoming(first, entry)
        seen.add_incoming(builder.extract_value(outcome, 0), builder.block)
        builder.cbranch(builder.extract_value(outcome, 1), done, retry)
        builder.position_at_end(done)
