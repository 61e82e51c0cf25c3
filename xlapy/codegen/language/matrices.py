"""Tensor cores, and the asynchronous copies that feed them.

An operand lies in shared memory as lines of 128 bytes. A line is one row of the matrix along the
sweep or, if the operand is transposed, 64 rows at one point of it. Reading a column of such lines
would hit one bank eight times, so the 16-byte vectors of each line are shuffled by `swizzle`.

A warpgroup of 128 threads multiplies 64 rows of one operand by all `n` of the other. Its totals
are a tile of shape (n / 8, 2, 2), whose element (group, half, pair) is at

    row = thread // 32 * 16 + half * 8 + thread % 32 // 4
    column = group * 8 + thread % 4 * 2 + pair
"""

from xlapy.codegen.language.arithmetic import fma, select
from xlapy.codegen.language.conversion import Type
from xlapy.codegen.language.memory import Lanes, address
from xlapy.codegen.language.tile import (
    Barrier,
    Box,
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
from xlapy.hlo.element_type import S32, U16, U64

__all__ = [
    "box_barriers",
    "commit_copies",
    "copy_async",
    "copy_box",
    "densify",
    "fma_lanes",
    "recycle",
    "start_product",
    "start_product_of",
    "swizzle",
    "wait_for_boxes",
    "wait_for_copies",
    "wait_for_products",
    "warp_product",
]


def swizzle(shared: Buffer, place: Value) -> Tile:
    """Where an element really is: the number of its vector is xored with that of its line."""
    place, vector = _index(place), 128 // shared.dtype.bits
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


def box_barriers(count: int, boxes: int) -> Buffer:
    """Barriers, each of which opens whenever so many more boxes have arrived. All take part."""
    return Shared(U64, machine().box_barriers(count, boxes))


def copy_box(
    shared: Buffer,
    place: Value,
    size: int,
    barriers: Buffer,
    number: Value,
    source: Buffer,
    *corner: Value,
) -> None:
    """One warp asks the copy engine for a box of `size` elements, which arrives swizzled."""
    to, barrier = Box(shared, _index(place), size), Barrier(barriers, _index(number))
    machine().copy_box(to, barrier, source, list(map(_index, corner)))


def wait_for_boxes(barriers: Buffer, number: Value, turn: Value) -> None:
    """Waits until a barrier has opened for the `turn`th time, counting from 0."""
    machine().wait_for_boxes(Barrier(barriers, _index(number)), _index(turn))


def _index(x: Value) -> Tile:
    return cast(as_tile(x, S32), S32)


def start_product(
    totals: Tile,
    shared: Buffer,
    tall: Value,
    wide: Value,
    tall_transposed: bool = False,
    wide_transposed: bool = False,
    metadata: Tile | None = None,
    fresh: bool = False,
) -> Tile:
    """Begins to add the product of the slabs that start at `tall` and `wide`. f32 is TF32.

    With `metadata`, the tall slab holds 2:4 values, and a second wide slab follows the first. The
    element (half, pair) of `metadata` is word `pair * 4 + thread % 4` of the thread's row.
    `fresh` promises that the totals are zero, so that no registers need to be cleared.
    """
    a = Matrix(shared, as_tile(tall, S32), 64, tall_transposed)
    b = Matrix(shared, as_tile(wide, S32), 8 * totals.shape[0], wide_transposed)
    return Tile(totals.dtype, totals.shape, machine().start_product(totals, a, b, metadata, fresh))


def start_product_of(
    totals: Tile, tall: Tile, shared: Buffer, wide: Value, transposed: bool = False
) -> Tile:
    """The same, for a 16-bit tall operand that is laid out like totals. It may span some slabs."""
    b = Matrix(shared, as_tile(wide, S32), 8 * totals.shape[0], transposed)
    return Tile(totals.dtype, totals.shape, machine().start_product_of(totals, tall, b))


def warp_product(totals: Tile, tall: Tile, wide: Tile) -> Tile:
    """Adds a product of tiles (line, term). The four threads of a quad share lines, not terms.

    Total (i, j, pair) is that of this quad's tall line i and of wide line j in the quad whose
    number is `thread % 4 * 2 + pair`.
    """
    return Tile(totals.dtype, totals.shape, machine().warp_product(totals, tall, wide))


def densify(first: Tile, second: Tile, metadata: Tile, column: Value) -> Tile:
    """An element of a 2:4 sparse row, from the two values and the word of its group."""
    column = cast(as_tile(column, S32), U16)
    bits, position = metadata >> (column & 12), column & 3
    return select(bits & 3 == position, first, select(bits >> 2 & 3 == position, second, 0))


def wait_for_products(totals: Tile, unfinished: int) -> Tile:
    """Waits for all but some newest products. The totals can be read only if that is none."""
    return Tile(totals.dtype, totals.shape, machine().wait_for_products(totals, unfinished))


def fma_lanes(a: Tile, b: Tile, totals: Tile) -> Tile:
    """Adds the products along the first axis to the totals, one by one and without tensor cores."""
    for lane in range(a.shape[0]):
        x, y = (permute(z, positions(z.shape)[lane]) for z in (a, b))
        totals = fma(x, y, totals)
    return totals


def recycle(shared: Buffer, element: Type) -> Buffer:
    """A barrier, after which a shared array is an unwritten one of another type."""
    return Shared(element.dtype, machine().recycle(shared, element.dtype))
