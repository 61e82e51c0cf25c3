"""A *lane* is a communicator with its symmetric buffers. It carries one exchange at a time.

A symmetric buffer has the same size on every member, and is registered with the engine once. A
start copies its operand there and a done copies the result out, so what is under way never depends
on where a rank's own buffer assignment put things, and a send can outlast its turn of a loop.

>>> requests, pair = Requests(), Clique((0, 1))
>>> requests.symmetric(pair, [64, 128])
>>> requests.symmetric(pair, 256)
>>> requests.communicator([Clique((0, 1, 2)), Clique((0,))])
>>> [(clique.members, sizes) for clique, sizes in requests.merged()]
[((0,), []), ((0, 1), [256, 128]), ((0, 1, 2), [])]

XLA counterpart: CollectiveCliqueRequests, CollectiveMemoryRequests and GpuCliques.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

import numpy as np

from xlapy.program import Exchange
from xlapy.runtime.array import Bytes, HostBlock
from xlapy.runtime.ranks.job import Clique, Job


class Route(NamedTuple):
    """A rank's part in an exchange. Between pairs it has peers, as positions in the clique."""

    clique: Clique
    target: int | None = None
    source: int | None = None


def route_of(exchange: Exchange, rank: int, ranks: int) -> Route | None:
    kind, groups = exchange.kind, exchange.groups
    if kind not in ("collective-permute", "send", "recv"):
        return next(Route(Clique(group)) for group in groups if rank in group)
    target = next((target for source, target in groups if source == rank), None)
    source = next((source for source, target in groups if target == rank), None)
    if exchange.channel is None:
        return Route(Clique(tuple(range(ranks))), target, source)
    if source == rank:
        return Route(Clique((rank,), exchange.channel), 0, 0)
    if kind == "send":
        return None if target is None else Route(Clique((rank, target), exchange.channel), 1, None)
    return None if source is None else Route(Clique((source, rank), exchange.channel), None, 0)


class Requests:
    """What the thunks of a program ask for while they prepare."""

    def __init__(self) -> None:
        self.sizes: dict[Clique, list[int]] = {}

    def communicator(self, cliques: Clique | Iterable[Clique]) -> None:
        for clique in [cliques] if isinstance(cliques, Clique) else cliques:
            self.sizes.setdefault(clique, [])

    def symmetric(self, clique: Clique, sizes: int | Iterable[int]) -> None:
        """The exchanges of a lane take turns, so they share buffers as large as the largest."""
        self.communicator(clique)
        self.sizes[clique] = _larger(
            self.sizes[clique], [sizes] if isinstance(sizes, int) else sizes
        )

    def merged(self) -> list[tuple[Clique, list[int]]]:
        """Granting blocks until all members ask, so every rank must go in this one order."""
        return sorted(self.sizes.items())


def _larger(old: Iterable[int], new: Iterable[int]) -> list[int]:
    return list(map(max, zip_longest(old, new, fillvalue=0)))


class Lane:
    """This one has a single member in host memory, whose result is what it sent."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.buffers: list[Any] = []  # It sends from the first, and receives into the last.

    def reserve(self, sizes: Iterable[int]) -> None:
        if (larger := _larger(self.sizes, sizes)) != self.sizes:
            self.buffers, self.sizes = self.allocate(larger), larger

    def allocate(self, sizes: list[int]) -> list[Any]:
        return list(map(HostBlock, sizes))

    def issue(self, exchange: Exchange, route: Route, is_overlapped: bool) -> None:
        ctypes.memmove(self.buffers[-1].address, self.buffers[0].address, exchange.sent.nbytes)

    def wait(self) -> None:
        """What the device does after this comes after the exchange."""


class Port:
    """Copies within, into and out of a backend's memory, in order with its kernels."""

    lanes: ClassVar[dict[Clique, Lane]] = {}  # They are costly, so all programs share them.

    def grant(self, job: Job, requests: Requests) -> None:
        for clique, sizes in requests.merged():
            if clique not in self.lanes:
                self.lanes[clique] = self.connect(job, clique)
            self.lanes[clique].reserve(sizes)

    def connect(self, job: Any, clique: Clique) -> Lane:
        if len(clique.members) == 1:
            return Lane()
        from xlapy.runtime.ranks.mpi import MpiLane

        return MpiLane(job, clique)

    def reserve(self, sizes: Sequence[int]) -> None:
        """Makes ready to fetch, or to store, buffers of these sizes at once."""

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def zero(self, target: int, size: int) -> None:
        ctypes.memset(target, 0, size)

    def fetch(self, buffers: Sequence[tuple[int, int]]) -> list[Bytes]:
        """The bytes at each address and size, when all earlier work is done. They are views."""
        return [view(address, size) for address, size in buffers]

    def store(self, addresses: Sequence[int], contents: Sequence[Bytes]) -> None:
        """It follows a `fetch`."""
        for address, data in zip(addresses, contents, strict=True):
            view(address, data.size)[:] = data


def view(address: int, size: int) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
