"""Loads and stores of whole tiles.

An access names `buffer[start + lanes]`. Since `lanes` is known when the kernel is compiled, the
machine finds the runs of neighbours in it and moves each run as one vector, whichever axis of
the tile it lies along. On a GPU a vector must also be aligned, so the kernel states a number
that divides `start`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from xlapy.codegen.language.arithmetic import clamp
from xlapy.codegen.language.conversion import Type, from_bits, to_bits
from xlapy.codegen.language.tile import (
    Address,
    Buffer,
    Shared,
    Static,
    Tile,
    Value,
    as_tile,
    broadcast_to,
    cast,
    machine,
    permute,
    positions,
)
from xlapy.hlo.element_type import PRED, S32, S64, U8, U32, U64

__all__ = [
    "atomic_update",
    "load",
    "load_as",
    "overwrite",
    "prefetch",
    "release_next_kernel",
    "set_condition",
    "shared_array",
    "store",
    "wait_for_earlier_kernels",
]

Lanes = Static | int


def address(
    buffer: Buffer,
    start: Value,
    lanes: Lanes,
    aligned: int,
    where: Value | None,
    streaming: bool = False,
) -> Address:
    mask = None if where is None else as_tile(where, PRED)
    return Address(buffer, as_tile(start), np.asarray(lanes), aligned, mask, streaming)


def load(
    buffer: Buffer,
    start: Value,
    lanes: Lanes = 0,
    aligned: int = 1,
    where: Value | None = None,
    streaming: bool = False,
) -> Tile:
    """`buffer[start + lanes]`. Outside `where`, the index may be bad and the value is junk."""
    at, dtype = address(buffer, start, lanes, aligned, where, streaming), buffer.dtype
    if dtype.bits >= 8 and dtype is not PRED:
        return Tile(dtype, at.shape, machine().load(at))
    at, shift = _in_bytes(at)
    return from_bits(Tile(U8, at.shape, machine().load(at)) >> shift, dtype)


def load_as(
    buffer: Buffer,
    start: Value,
    element: Type,
    lanes: Lanes = 0,
    aligned: int = 1,
    where: Value | None = None,
    streaming: bool = False,
) -> Tile:
    """Loads small integers and converts them. A machine may do that without unpacking them."""
    at, bits = address(buffer, start, lanes, aligned, where, streaming), buffer.dtype.bits
    if aligned % (8 // bits) == 0:
        shifts = np.broadcast_to(at.lanes * bits % 8, at.shape)
        data = machine().load_floats(_in_bytes(at)[0], shifts, buffer.dtype, element.dtype)
        if data is not None:
            return Tile(element.dtype, at.shape, data)
    return element(load(buffer, start, lanes, aligned, where, streaming))


def store(
    buffer: Buffer,
    start: Value,
    value: Value,
    lanes: Lanes = 0,
    aligned: int = 1,
    where: Value | None = None,
    streaming: bool = False,
) -> None:
    at, value = (
        address(buffer, start, lanes, aligned, where, streaming),
        as_tile(value, buffer.dtype),
    )
    if value.dtype is not buffer.dtype:
        raise TypeError(f"cannot store {value.dtype} in a buffer of {buffer.dtype}")
    value = broadcast_to(value, at.shape)
    if buffer.dtype is PRED:
        machine().store(_in_bytes(at)[0], to_bits(value))
    elif buffer.dtype.bits >= 8:
        machine().store(at, value)
    elif not _store_whole_bytes(at, value):
        _atomic(at, overwrite, value)  # Another thread may own the rest of the byte.


def overwrite(old: Tile, new: Tile) -> Tile:
    return new


def atomic_update(
    buffer: Buffer,
    start: Value,
    value: Tile,
    combine: Callable[[Tile, Tile], Tile],
    lanes: Lanes = 0,
    aligned: int = 1,
    where: Value | None = None,
) -> None:
    """Replaces each element by `combine(element, value)`, even if other threads do so too."""
    _atomic(address(buffer, start, lanes, aligned, where), combine, value)


def _atomic(at: Address, combine: Callable[[Tile, Tile], Tile], value: Tile) -> None:
    dtype, shape = at.buffer.dtype, np.broadcast_shapes(at.lanes.shape, value.shape)
    at = replace(at, lanes=np.broadcast_to(at.lanes, shape))  # Lanes may collide too.
    if dtype.bits >= 8 and dtype is not PRED:
        return machine().atomic(at, combine, [broadcast_to(value, at.shape)])

    def combine_field(byte: Tile, new: Tile, shift: Tile) -> Tile:
        field = to_bits(combine(from_bits(byte >> shift, dtype), new))
        return byte & ~(as_tile(2**dtype.bits - 1, U8) << shift) | field << shift

    at, shift = _in_bytes(at)
    return machine().atomic(at, combine_field, [broadcast_to(x, at.shape) for x in (value, shift)])


def _in_bytes(at: Address) -> tuple[Address, Tile]:
    """The bytes that hold some packed elements, and the bit at which each element begins."""
    bits, buffer = at.buffer.dtype.bits, replace(at.buffer, dtype=U8)
    per_byte = 8 // bits
    if at.aligned % per_byte:
        at = replace(at, start=at.start + at.lanes, lanes=np.asarray(0), aligned=per_byte)
        shift = cast(at.start & (per_byte - 1), U8) * bits
    else:
        shift = as_tile(at.lanes % per_byte * bits, U8)
    start = at.start >> (per_byte.bit_length() - 1)
    lanes, aligned = np.asarray(at.lanes // per_byte), at.aligned // per_byte
    return replace(at, buffer=buffer, start=start, lanes=lanes, aligned=aligned), shift


def _store_whole_bytes(at: Address, value: Tile) -> bool:
    """Packs and stores neighbours along the last axis, if they fill their bytes."""
    per_byte = 8 // value.dtype.bits
    others = [x.shape[-1:] for x in (at.start, at.mask) if x is not None]
    if at.aligned % per_byte or not at.lanes.ndim or set(others) - {(), (1,)}:
        return False
    first = at.lanes[..., ::per_byte]
    expected = (first[..., None] + np.arange(per_byte)).reshape(*first.shape[:-1], -1)
    if (first % per_byte).any() or not np.array_equal(expected, at.lanes):
        return False
    packed = as_tile(0, U8)
    for field in range(per_byte):
        part = permute(to_bits(value), positions(value.shape)[..., field::per_byte])
        packed |= part << field * value.dtype.bits
    machine().store(_in_bytes(replace(at, lanes=first))[0], packed)
    return True


def shared_array(element: Type, size: int) -> Buffer:
    """Memory that the threads of a block share."""
    return Shared(element.dtype, machine().shared_array(element.dtype, size))


def release_next_kernel() -> None:
    """Once all blocks have said this, the kernels that wait for this one may start."""
    machine().release_next_kernel()


def prefetch(buffer: Buffer, size: int, block: Tile, blocks: int) -> None:
    """Asks L2 for a block's share of the first `size` bytes of a buffer."""
    share = -(-size // 16 // blocks) * 16
    start = cast(block, S64) * share
    machine().prefetch(buffer, start, cast(clamp(0, size // 16 * 16 - start, share), S32))


def wait_for_earlier_kernels() -> None:
    """Before this, a kernel that has it may touch only its `Input`s."""
    machine().wait_for_earlier_kernels()


def set_condition(handle: Value, value: Tile) -> None:
    """Steers a `while` or a `conditional` that runs as a node of a CUDA graph."""
    machine().set_condition(as_tile(handle, U64), cast(value, U32))
