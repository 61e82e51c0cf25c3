"""Messages between the blocks of a cluster, which cost a third of a barrier over it.

    send(mail, meeting, 1, halo, start, values)     into the shared memory of the next block
    meet(mail, meeting, 512)                        returns once 512 bytes have come from others

A cluster's barrier is slow because it must first make every earlier store visible. Here the
receiver counts the bytes that arrive. Each block also tells all others that it has reached the
meeting, so none can run two meetings ahead and overwrite what another still reads.
"""

from xlapy.codegen.language.memory import Lanes, address
from xlapy.codegen.language.tile import Buffer, Shared, Tile, Value, as_tile, broadcast_to, machine
from xlapy.hlo.element_type import S32, U64

__all__ = ["mailbox", "meet", "send"]


def mailbox(blocks: int) -> Buffer:
    """Opens one in each block of the cluster, which is also a barrier over all of them."""
    return Shared(U64, machine().mailbox(blocks))


def send(
    buffer: Buffer,
    start: Value,
    mail: Buffer,
    meeting: Tile,
    rank: Tile,
    value: Tile,
    lanes: Lanes = 0,
    aligned: int = 1,
    where: Value | None = None,
) -> None:
    """Stores words in the shared `buffer` of another block, which may read them after `meeting`."""
    at = address(buffer, start, lanes, aligned, where)
    machine().send(at, broadcast_to(value, at.shape), mail, meeting, as_tile(rank, S32))


def meet(mail: Buffer, meeting: Tile, blocks: int, size: Value) -> Tile:
    """Waits for all blocks, and for the `size` bytes sent here. Returns the next `meeting`."""
    machine().meet(mail, meeting, blocks, as_tile(size, S32))
    return meeting + 1
