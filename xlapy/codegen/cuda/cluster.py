"""Messages within a cluster on Hopper: `st.async`, counted by an `mbarrier` of the receiver.

A mailbox is two barriers, which meetings use in turn, and a word that takes the greetings.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xlapy.codegen.cuda.machine import words_of
from xlapy.codegen.cuda.tensor_cores import TensorCoreMachine
from xlapy.codegen.language.tile import Address, Barrier, Buffer, Shared, Tile, as_tile
from xlapy.codegen.llvm_machine import I32, vector_type
from xlapy.hlo.element_type import S32, U64

GREETING_BYTES = 4


@dataclass(frozen=True)
class _Remote(Shared):
    rank: Any = None
    barrier: Any = None  # Its address in that block.


class ClusterMachine(TensorCoreMachine):
    def mailbox(self, blocks: int) -> Any:
        self.require_cluster(blocks)
        mail, thread = Shared(U64, self.shared_array(U64, 3)), self.thread()
        with self.only_if((thread < 2).data):
            text = "mbarrier.init.shared::cta.b64 [$0], 1; fence.mbarrier_init.release.cluster;"
            self.statement(text, "r,", self._element_address(mail, thread))
        self.sync_cluster()
        return mail.data

    def _in_block(self, address: Any, rank: Any) -> Any:
        return self.asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", I32, address, rank)

    def send(self, at: Address, value: Tile, mail: Buffer, meeting: Tile, rank: Tile) -> None:
        barrier = self._in_block(self._element_address(mail, meeting & 1), rank.data)
        remote = _Remote(at.buffer.dtype, at.buffer.data, rank.data, barrier)
        self.store(replace(at, buffer=remote), value)

    def write(self, at: Address, pointer: Any, vector: Any, size: int) -> None:
        if not isinstance(remote := at.buffer, _Remote):
            return super().write(at, pointer, vector, size)
        words, suffix, listed, _ = words_of(size)
        values = self.elements(self.builder.bitcast(vector, vector_type(I32, len(words))))
        return self.statement(
            f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{suffix}"
            f" [${len(words)}], {listed}, [${len(words) + 1}];",
            "r," * (len(words) + 2),
            *values,
            self._in_block(self._shared_address(pointer), remote.rank),
            remote.barrier,
        )

    def meet(self, mail: Buffer, meeting: Tile, blocks: int, size: Tile) -> None:
        thread, zero = self.thread(), as_tile(0, S32)
        self.syncthreads()
        slot = Address(Shared(S32, mail.data), zero + 4, np.asarray(0), 1, thread < blocks)
        self.send(slot, zero, mail, meeting, thread & blocks - 1)
        with self.only_if((thread == 0).data):
            self.statement(
                "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
                "r,r,",
                self._element_address(mail, meeting & 1),
                (size + GREETING_BYTES * blocks).data,
            )
        self.wait_for_boxes(Barrier(mail, meeting & 1), meeting >> 1)
