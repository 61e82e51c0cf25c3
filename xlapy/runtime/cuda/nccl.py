"""The lanes between GPUs. MPI only hands round the number by which NCCL's members find each other.

An exchange is queued on the stream of the kernels. If kernels are to run beside it, it goes to a
stream of the lane's, which events fork from that one and join to it again. The host never waits.

XLA counterpart: NcclCommunicator and NcclSymmetricMemory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from xlapy.errors import DeviceError
from xlapy.hlo.element_type import U8
from xlapy.hlo.shape import Shape
from xlapy.program import Exchange
from xlapy.runtime.cuda.driver import _order, check, cu, gpu
from xlapy.runtime.ranks.job import Clique
from xlapy.runtime.ranks.lanes import Lane, Route

try:
    from nccl.bindings import nccl
except ImportError as error:
    raise DeviceError("collectives on the cuda backend need xlapy's `nccl` extra") from error

SYMMETRIC, WINDOW_ALIGNMENT = 1, 4096  # NCCL_WIN_COLL_SYMMETRIC and NCCL_WIN_REQUIRED_ALIGNMENT.
BYTE = int(nccl.DataType.Uint8)
REDUCTIONS = {"add": "Sum", "multiply": "Prod", "maximum": "Max", "minimum": "Min"}
KINDS = {"float": "Float", "signed": "Int", "unsigned": "Uint"}


class Window(NamedTuple):
    address: int
    handle: Any


class NcclLane(Lane):
    def __init__(self, job: Any, clique: Clique) -> None:
        super().__init__()
        self.gpu, self.count, self.is_forked = gpu().activate(), len(clique.members), False
        self.side = check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        position = clique.members.index(job.rank)
        try:
            name = bytes(nccl.get_unique_id()) if position == 0 else b""
            if self.count > 1:
                name = (members := job.communicator(clique)).bcast(name)
                members.Free()
            self.communicator = nccl.comm_init_rank_scalable(
                self.count, position, 1, bytearray(name), 0
            )
        except (nccl.NCCLError, RuntimeError) as error:
            problem = f"NCCL cannot join the ranks {clique.members}, which need a GPU each"
            raise DeviceError(f"{problem}: {error}") from None
        if clique.channel >= 0 and self.count > 1:
            # A first receive blocks the host until the sender comes, which in a ring is never.
            byte, ends = Shape(U8, ()), ((1, None), (None, 0))[position]
            self.reserve([1])
            self.issue(Exchange("send", (), byte, byte), Route(clique, *ends), False)
            check(cu.cuStreamSynchronize(self.gpu.stream))

    def allocate(self, sizes: list[int]) -> list[Any]:
        check(cu.cuCtxSynchronize())  # Queued exchanges may still use the old buffers.
        for address, handle in self.buffers:
            if handle:
                nccl.comm_window_deregister(self.communicator, handle)
            nccl.mem_free(address)
        self.buffers, self.sizes = [], []
        return [self._window((size // WINDOW_ALIGNMENT + 1) * WINDOW_ALIGNMENT) for size in sizes]

    def _window(self, size: int) -> Window:
        address = int(nccl.mem_alloc(size))
        return Window(
            address, nccl.comm_window_register(self.communicator, address, size, SYMMETRIC)
        )

    def issue(self, exchange: Exchange, route: Route, is_overlapped: bool) -> None:
        if is_overlapped:
            _order(self.gpu.stream, self.side)
            self.is_forked = True
        on = self.communicator, int(self.side if is_overlapped else self.gpu.stream)
        sent, received = self.buffers[0].address, self.buffers[-1].address
        kind, size, dtype = exchange.kind, exchange.sent.nbytes, exchange.sent.dtype
        if exchange.reduction:
            reduce = nccl.all_reduce if kind == "all-reduce" else nccl.reduce_scatter
            number = int(nccl.DataType[f"{KINDS[dtype.kind]}{dtype.bits}"])
            function = int(nccl.RedOp[REDUCTIONS[exchange.reduction]])
            reduce(sent, received, exchange.received.size, number, function, *on)
        elif kind == "all-gather":
            nccl.all_gather(sent, received, size, BYTE, *on)
        else:
            messages = [(0, route.target, route.source)]
            if kind == "all-to-all":
                size //= self.count
                messages = [(peer * size, peer, peer) for peer in range(self.count)]
            nccl.group_start()
            try:
                for offset, target, source in messages:
                    if target is not None:
                        nccl.send(sent + offset, size, BYTE, target, *on)
                    if source is not None:
                        nccl.recv(received + offset, size, BYTE, source, *on)
            finally:
                nccl.group_end()

    def wait(self) -> None:
        if self.is_forked:
            _order(self.side, self.gpu.stream)
            self.is_forked = False
