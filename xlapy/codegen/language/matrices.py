"""Tensor cores, and the asynchronous copies that feed them.

An operand lies in shared memory as lines of 128 bytes. A line is one row of the matrix along the
sweep or, if the operand is transposed, 64 rows at one point of it. Reading a column of such lines
would hit one bank eight times, so the 16-byte vectors of each line are shuffled by `swizzle`.

A warpgroup of 128 threads multiplies 64 rows of one operand by all `n` of the other. Its totals
are a tile of shape (n / 8, 2, 2), whose element (group, half, pair) is at

    row = thread // 32 * 16 + half * 8 + thread % 32 // 4
    column = group * 8 + thread % 4 * 2 + pair
"""

from xlapy.codegen.language.arithmetic import fma
from xlapy.codegen.language.conversion import Type
from xlapy.codegen.language.memory import Lanes, address
from xlapy.codegen.language.tile import (
    Buffer,
    Matrix,
    Shared,
    Tile,
    Value,
    as_tile,
    cast,
    machine,
    permute,
    positions,
)
from xlapy.hlo.element_type import S32

__all__ = [
    "commit_copies",
    "copy_async",
    "fma_lanes",
    "recycle",
    "start_product",
    "swizzle",
    "wait_for_copies",
    "wait_for_products",
]


def swizzle(shared: Buffer, place: Value) -> Tile:
    """Where an element really is: the number of its vector is xored with that of its line."""
    place, vector = cast(as_tile(place, S32), S32), 128 // shared.dtype.bits
    return place ^ (place >> 3 & 7 * vector)


def copy_async(
    shared: Buffer,
    place: Value,
    places: Lanes,
    source: Buffer,
    start: Value,
    lanes: Lanes,
    aligned: int,
    where: Value | None = None,
) -> None:
    """Begins to copy whole vectors, not by way of registers. Outside `where` it writes zeros."""
    to = address(shared, place, places, 128 // shared.dtype.bits, None)
    machine().copy_async(to, address(source, start, lanes, aligned, where))


def commit_copies() -> None:
    """Makes a group of the copies that this thread has begun since the last."""
    machine().commit_copies()


def wait_for_copies(unfinished: int) -> None:
    """Waits for all but some newest groups. A barrier then shows them, and stores, to products."""
    machine().wait_for_copies(unfinished)


def start_product(
    totals: Tile,
    shared: Buffer,
    tall: Value,
    wide: Value,
    tall_transposed: bool = False,
    wide_transposed: bool = False,
) -> Tile:
    """Begins to add the product of the operands that start at `tall` and `wide`. f32 is TF32."""
    a = Matrix(shared, as_tile(tall, S32), 64, tall_transposed)
    b = Matrix(shared, as_tile(wide, S32), 8 * totals.shape[0], wide_transposed)
    return Tile(totals.dtype, totals.shape, machine().start_product(totals, a, b))


def wait_for_products(totals: Tile, unfinished: int) -> Tile:
    """Waits for all but some newest products. The totals can be read only if that is none."""
    return Tile(totals.dtype, totals.shape, machine().wait_for_products(totals, unfinished))


def fma_lanes(a: Tile, b: Tile, totals: Tile) -> Tile:
    """Adds the products along the last axis to the totals, one by one and without tensor cores."""
    for lane in range(a.shape[-1]):
        x, y = (permute(z, positions(z.shape)[..., lane : lane + 1]) for z in (a, b))
        totals = fma(x, y, totals)
    return totals


def recycle(shared: Buffer, element: Type) -> Buffer:
    """A barrier, after which a shared array is an unwritten one of another type."""
    return Shared(element.dtype, machine().recycle(shared, element.dtype))
