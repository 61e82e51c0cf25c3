"""Messages within a cluster. What is sent cannot be read until the meeting, which counts it."""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.codegen.language.tile import Address, Buffer, Tile
from xlapy.program import Kernel
from xlapy.runtime.simulator.memory import NOBODY, Integers
from xlapy.runtime.simulator.tensor_cores import TensorCoreLockstep


class ClusterLockstep(TensorCoreLockstep):
    def __init__(self, kernel: Kernel, blocks: range, barriers: Integers) -> None:
        super().__init__(kernel, blocks, barriers)
        self.in_flight: list[tuple[Any, Integers]] = []
        self.received = np.zeros(len(blocks), np.int64)  # Bytes, since the last meeting.
        self.met = np.zeros(len(blocks), np.int64)  # How many barriers each had passed by then.

    def mailbox(self, blocks: int) -> Any:
        self._meet(blocks)

    def send(self, at: Address, value: Tile, mail: Buffer, meeting: Tile, rank: Tile) -> None:
        wanted, places, who, array = self._locate(at)
        memory, own = at.buffer.data, who.blocks - self.blocks.start
        to = own - own % self.kernel.cluster + np.broadcast_to(rank.data, wanted.shape)[wanted]
        places += (to - own) * (array.size // len(self.blocks))
        for history in memory.reads, memory.writes:
            is_recent = (history.lowest[places] != NOBODY) & (
                history.epochs[places] >= self.met[to]
            )
            who.forbid(is_recent, "another block may still use shared[{}]", places)
        array[places] = np.broadcast_to(value.data, wanted.shape)[wanted]
        memory.written[places] = False
        self.in_flight.append((memory.written, places))
        np.add.at(self.received, to, array.itemsize)

    def meet(self, mail: Buffer, meeting: Tile, blocks: int, size: Tile) -> None:
        received = np.repeat(self.received, self.kernel.threads)
        if (is_wrong := self.mask & (received != size.data)).any():
            first = int(is_wrong.argmax())
            self.fault(int(self.ids[first]), f"the block was sent {received[first]} bytes")
        for written, places in self.in_flight:
            written[places] = True
        self.in_flight, self.received[:] = [], 0
        self._meet(blocks)

    def _meet(self, blocks: int) -> None:
        self._require_together(blocks * self.kernel.threads, "a part of the cluster never arrives")
        self.syncthreads()
        self.met = self.barriers[self.blocks.start : self.blocks.stop].copy()
