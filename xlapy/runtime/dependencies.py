"""Which earlier kernels a kernel must wait for, so that the others can run beside it.

Two kernels conflict if they touch the same bytes and one of them writes. That covers the reuse of
buffers as well as the flow of values, so nothing else about the program needs to be known.

>>> a, b, c = (Slice(1, offset, 256) for offset in (0, 256, 512))
>>> order = Dependencies()
>>> order.add(read=[a], written=[b]), order.add([a], [c]), order.add([b, c], [a])
([], [], [1, 0])

XLA counterpart: the concurrent mode of CommandBufferCmdExecutor, and its ExecutionGraph.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from xlapy.program import Slice

History = defaultdict[int, list[tuple[Slice, int]]]  # For each allocation: what, and by whom.


def _overlapping(history: History, buffers: Sequence[Slice]) -> Iterator[int]:
    for new in buffers:
        for old, kernel in history[new.allocation]:
            if old.offset < new.offset + new.size and new.offset < old.offset + old.size:
                yield kernel


def _covers(new: Slice, old: Slice) -> bool:
    return new.offset <= old.offset and old.offset + old.size <= new.offset + new.size


class Dependencies:
    """Kernels are numbered in the order in which they are added."""

    def __init__(self) -> None:
        self.reads: History = defaultdict(list)
        self.writes: History = defaultdict(list)
        self.ancestors: list[int] = []  # Of each kernel, as a bit set that includes itself.
        self.last: set[int] = set()  # Those that nothing waits for yet.

    def add(self, read: Sequence[Slice], written: Sequence[Slice]) -> list[int]:
        """The kernels that a new one waits for, without those that it would wait for anyway."""
        conflicts = {*_overlapping(self.writes, [*read, *written])}
        conflicts.update(_overlapping(self.reads, written))
        number = len(self.ancestors)
        ancestors, direct = 1 << number, []
        for kernel in sorted(conflicts, reverse=True):
            if not ancestors >> kernel & 1:
                ancestors |= self.ancestors[kernel]
                direct.append(kernel)
        self.ancestors.append(ancestors)
        self.last.difference_update(direct)
        self.last.add(number)
        for new in read:
            self.reads[new.allocation].append((new, number))
        for new in written:  # Whoever would conflict with what it covers now conflicts with it.
            for accesses in self.reads[new.allocation], self.writes[new.allocation]:
                accesses[:] = [(old, kernel) for old, kernel in accesses if not _covers(new, old)]
            self.writes[new.allocation].append((new, number))
        return direct
