"""`rng-bit-generator` as integer arithmetic on counters, giving the same bits as XLA.

Threefry and Philox (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") scramble a
counter under a key. No element depends on another, so the generator fuses into its readers.

XLA counterpart: RngBitGeneratorExpander.
"""

from __future__ import annotations

from typing import Any

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, convert, iota, make, reshape, slice_axis
from xlapy.hlo.element_type import U32, U64, integer_type
from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Shape, leaves

Pair = tuple[Instruction, Instruction]


def expand_random_bits(x: Instruction) -> Instruction | None:
    if not isinstance(x.op, ops.RngBitGenerator):
        return None
    (state,), shape = x.operands, leaves(x.shape)[1]
    words = [reshape(slice_axis(state, 0, n, n + 1), ()) for n in range(state.array.size)]
    if not shape.size:
        return make(ops.Tuple(), state, builder.full(state, shape, 0))
    words, bits = (_threefry_bits if x.op.algorithm == "rng_three_fry" else _philox_bits)(
        words, shape
    )
    bits = builder.bitcast(convert(bits, integer_type("unsigned", shape.dtype.bits)), shape.dtype)
    return make(ops.Tuple(), builder.concatenate([reshape(word, (1,)) for word in words], 0), bits)


def _split(x: Instruction) -> Pair:
    return convert(x, U32), convert(x >> 32, U32)


def _join(low: Instruction, high: Instruction) -> Instruction:
    return convert(low, U64) | convert(high, U64) << 32


def _interleave(parts: list[Instruction], axis: int) -> Instruction:
    dims = parts[0].array.dims
    stacked = builder.concatenate(
        [reshape(y, (*dims[: axis + 1], 1, *dims[axis + 1 :])) for y in parts], axis + 1
    )
    return reshape(stacked, (*dims[:axis], dims[axis] * len(parts), *dims[axis + 1 :]))


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """On u32 of any kind that has Python's operators: instructions, tracers or NumPy arrays."""
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(5):
        for turn in ((13, 15, 26, 6), (17, 29, 16, 24))[group % 2]:
            a += b
            b = (b << turn | b >> (32 - turn)) ^ a
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return a, b


def _threefry_bits(state: list[Instruction], shape: Shape) -> tuple[list[Instruction], Instruction]:
    key, start, *rest = state
    dims = list(shape.dims or [1])
    # A counter gives two 32-bit words, which go side by side along the first even axis.
    axis = next((a for a, size in enumerate(dims) if size % 2 == 0), dims.index(max(dims)))
    size = dims[axis]
    dims[axis] = size if shape.dtype.bits == 64 else (size + 1) // 2
    count = Shape(U64, tuple(dims)).size
    words = threefry(_split(key), _split(reshape(iota(key, [count], 0, U64), dims) + start))
    bits = (
        _join(*words)
        if shape.dtype.bits == 64
        else slice_axis(_interleave(list(words), axis), axis, 0, size)
    )
    return [key, start + count, *rest], reshape(bits, shape.dims)


def _philox(key: Pair, counter: list[Instruction]) -> list[Instruction]:
    (k, m), (a, b, c, d) = key, counter
    for _ in range(10):
        first, second = 0xD2511F53, 0xCD9E8D57
        a, b, c, d = (
            apply("mulhi", c, second) ^ b ^ k,
            c * second,
            apply("mulhi", a, first) ^ d ^ m,
            a * first,
        )
        k, m = k + 0x9E3779B9, m + 0xBB67AE85
    return [a, b, c, d]


def _philox_bits(state: list[Instruction], shape: Shape) -> tuple[list[Instruction], Instruction]:
    key, low, high = state[0], state[1], state[2 % len(state)]
    per_counter = 2 if shape.dtype.bits == 64 else 4
    count = -(-shape.size // per_counter)

    def advanced(steps: Instruction | int) -> Pair:
        total = low + steps
        return total, convert(compare("LT", total, low), U64) + high

    words = _philox(
        _split(key),
        [word for half in advanced(iota(key, [count], 0, U64)) for word in _split(half)],
    )
    parts = [_join(*words[:2]), _join(*words[2:])] if per_counter == 2 else words
    bits = reshape(slice_axis(_interleave(parts, 0), 0, 0, shape.size), shape.dims)
    return [key, *advanced(count)][: len(state)], bits
