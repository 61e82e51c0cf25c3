"""Moving values between the lanes of a tile, and between the threads of a warp."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xlapy.codegen.language.arithmetic import bitwise_or, maximum, minimum, select
from xlapy.codegen.language.tile import (
    Static,
    Tile,
    Value,
    as_tile,
    broadcast_to,
    cast,
    machine,
    permute,
    positions,
    reinterpret,
)
from xlapy.hlo.element_type import PRED, S32, U32, U64, integer_type
from xlapy.hlo.shape import flatten

__all__ = [
    "across_cluster",
    "any_in_block",
    "any_in_warp",
    "ballot",
    "broadcast",
    "lanes",
    "last_lane",
    "rarely",
    "reduce_cluster",
    "reduce_lanes",
    "reduce_quad",
    "scan_lanes",
    "shfl_xor",
    "sync_block",
    "sync_cluster",
    "uniform",
    "unless_wrapped",
    "warp_extremes",
]


def lanes(*shape: int) -> Static:
    """The numbers 0, 1, ... along the first axis of `shape`: `lanes(4, 1)` is a column of four."""
    return positions(shape)


def broadcast(x: Value, over: Static) -> Tile:
    """`x`, repeated along the axes of some `lanes`."""
    x = as_tile(x)
    return broadcast_to(x, np.broadcast_shapes(x.shape, over.shape))


def reduce_lanes(combine: Callable[..., Any], x: Any, over: Static) -> Any:
    """Combines the elements of a tile, or of a tuple of tiles, along the axes of some `lanes`."""
    tiles = [broadcast(tile, over) for tile in flatten(x)]
    shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
    tiles = [broadcast_to(tile, shape) for tile in tiles]
    for axis in range(-over.ndim, 0):
        if over.shape[axis] > 1:
            tiles = _fold(combine, tiles, axis)
    # Leading axes of one element go, so that a whole reduction leaves a scalar.
    while tiles[0].shape[:1] == (1,):
        tiles = [permute(tile, positions(tile.shape)[0]) for tile in tiles]
    return tuple(tiles) if isinstance(x, tuple) else tiles[0]


def _fold(combine: Callable[..., Any], tiles: list[Tile], axis: int) -> list[Tile]:
    def part(start: int, stop: int) -> list[Tile]:
        chosen = positions(tiles[0].shape).take(range(start, stop), axis)
        return [permute(tile, chosen) for tile in tiles]

    size = tiles[0].shape[axis]
    if size == 1:
        return tiles
    half = size // 2
    total = _fold(combine, flatten(combine(*part(0, half), *part(half, 2 * half))), axis)
    return flatten(combine(*total, *part(size - 1, size))) if size % 2 else total


def scan_lanes(combine: Callable[[Tile, Tile], Tile], x: Tile, over: Static) -> Tile:
    """Each lane combined with all before it, in as many steps as their count has bits."""
    x = broadcast(x, over)
    for distance in (2**level for level in range((over.size - 1).bit_length())):
        earlier = permute(x, np.maximum(over - distance, 0))
        x = select(over >= distance, combine(earlier, x), x)
    return x


def last_lane(x: Tile) -> Tile:
    return permute(x, np.asarray(x.size - 1))


def _across_threads(combine: Callable[[Tile, Tile], Tile], x: Tile, threads: int) -> Tile:
    for level in range(min(threads, machine().warp_size).bit_length() - 1):
        x = combine(x, shfl_xor(x, 1 << level))
    return x


def reduce_quad(combine: Callable[[Tile, Tile], Tile], x: Tile) -> Tile:
    """Combines the `x` of four neighbouring threads, which share the rows of a product."""
    return _across_threads(combine, x, 4)


def warp_extremes(x: Tile, where: Value = True) -> tuple[Tile, ...]:
    """The least and the greatest element in a whole warp, of those where `where` holds."""
    ends = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.limits
    pairs = (minimum, select(where, x, ends[1])), (maximum, select(where, x, ends[0]))
    own = ((f, reduce_lanes(f, y, positions(y.shape))) for f, y in pairs)
    return tuple(_across_threads(f, y, 32) for f, y in own)


def unless_wrapped(lower: Tile, upper: Tile, least: int, most: int) -> tuple[Tile, Tile]:
    """Some bounds, or those of the whole type if they overflow it."""
    fits = (lower >= least) & (upper <= most)
    return select(fits, lower, least), select(fits, upper, most)


def any_in_warp(x: Tile) -> Tile:
    return ballot(reduce_lanes(bitwise_or, x, positions(x.shape))) != 0


def across_cluster(x: Tile, blocks: int) -> Tile:
    """The scalar `x` of one block of the cluster: the one whose number is `thread % blocks`.

    All threads of a block have the same `x`. The cluster must meet again before any block ends.
    """
    return Tile(x.dtype, (), machine().across_cluster(x, blocks))


def reduce_cluster(
    combine: Callable[[Tile, Tile], Tile], x: Tile, blocks: int, threads: int, where: Value = True
) -> Tile:
    """Combines the `x` of one thread in all blocks of the cluster. Outside `where` it is junk."""
    data = machine().reduce_cluster(combine, x, blocks, threads, as_tile(where, PRED))
    return Tile(x.dtype, x.shape, data)


def sync_block() -> None:
    """`cuda.syncthreads`, for functions, which Numba never sees."""
    machine().syncthreads()


def sync_cluster() -> None:
    machine().sync_cluster()


def any_in_block(x: Tile) -> Tile:
    """A barrier, and whether any element of `x` is true in any thread."""
    own = reduce_lanes(bitwise_or, x, positions(x.shape))
    return Tile(PRED, (), machine().any_in_block(own))


def uniform(x: Tile) -> Tile:
    """An s32 on which a warp agrees. Told so, the assembler keeps it in one register a warp."""
    return Tile(S32, (), machine().uniform(cast(x, S32)))


def rarely() -> None:
    """Keeps the branch that it is in from becoming selects, which would always do its work."""
    machine().rarely()


def ballot(x: Tile) -> Tile:
    """A bit for each thread of the warp, set if its `x` is true. All the warp takes part."""
    return Tile(U32, x.shape, machine().ballot(x))


def shfl_xor(x: Tile, distance: Value) -> Tile:
    """The `x` of the thread whose number is this one's xor `distance`. All its warp takes part."""
    dtype, mask = x.dtype, as_tile(distance, S32)

    def shuffled(word: Tile) -> Tile:
        return Tile(U32, x.shape, machine().shuffle_xor(cast(word, U32), mask))

    if dtype is PRED:
        return shuffled(x) != 0
    bits = reinterpret(x, integer_type("unsigned", max(8, dtype.bits)))
    if dtype.bits == 64:
        return reinterpret(cast(shuffled(bits >> 32), U64) << 32 | cast(shuffled(bits), U64), dtype)
    return reinterpret(cast(shuffled(bits), bits.dtype), dtype)
