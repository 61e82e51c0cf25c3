"""A job of several ranks on MPI, and the lanes that carry its arrays in host memory.

No wait here is blind. A rank that fails, exits or waits long at a meeting sends the others a
*notice* of how far it got. One that waits for a step which that rank will never take raises an
error that names the rank and its reason.

XLA counterpart: MpiCollectives and MpiCommunicator.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from xlapy import launcher
from xlapy.errors import RankError
from xlapy.program import Exchange, Team
from xlapy.runtime.ranks.job import Clique, Job
from xlapy.runtime.ranks.lanes import Lane, Route

try:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status
except (ImportError, RuntimeError) as error:
    raise RankError(f"several ranks need xlapy's `mpi` extra: {error}") from error

NOTICE, MAIL = 1, 2  # Tags.
MEETINGS, POST = -2, -3  # Channels that no program has.
ABSENT = "xlapy: a rank has exited"  # A name that a rank publishes if it leaves before it joins.
QUICK_SECONDS, SLOW_SECONDS = 1e-3, 0.2
DIGEST_BYTES = 32

REDUCTIONS = {"add": MPI.SUM, "multiply": MPI.PROD, "maximum": MPI.MAX, "minimum": MPI.MIN}


class Notice(NamedTuple):
    reason: str
    steps: Counter[Clique] | None  # How many it has begun in each clique, unless it failed in one.
    is_final: bool = True  # Otherwise it holds only until the meeting at which the rank waits.


class MpiJob(Job):
    def __init__(self) -> None:
        super().__init__()
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        if self.size != launcher.size():
            raise RankError(
                f"{launcher.size()} processes were started, but MPI sees {self.size}; "
                "use the mpiexec that belongs to mpi4py's MPI"
            )
        self.everybody = Clique(tuple(range(self.size)), MEETINGS)
        self.steps, self.notices = Counter[Clique](), dict[int, Notice]()
        self.failure, self.has_left, self.sending = "", False, list[tuple[Any, Clique]]()
        self.names = bytearray(DIGEST_BYTES * self.size)  # Of what each rank has come to do.
        self.world, joined = MPI.COMM_WORLD.Idup()  # So that the user's own messages stay apart.
        for waited in _polls(joined.Test):
            if waited > SLOW_SECONDS:
                _require_nobody_absent()
                time.sleep(QUICK_SECONDS)
        # MPI deletes this first, if the user finalizes it.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self.leave(None)), 0)

    def wait(self, is_done: Callable[[], Any], clique: Clique) -> None:
        """Waits for the latest of the steps that this rank has begun in a clique."""
        for waited in _polls(is_done):
            if waited > QUICK_SECONDS:
                self.require_members(clique)

    def require_members(self, clique: Clique) -> None:
        while self.world.iprobe(tag=NOTICE):
            self.notices.update([self.world.recv(tag=NOTICE)])
        for rank, (reason, steps, is_final) in self.notices.items():
            if steps is None or (
                (is_final or steps[self.everybody] > self.steps[self.everybody])
                and rank in clique.members
                and steps[clique] < self.steps[clique]
            ):
                self.failure = f"rank {rank} {reason}, while rank {self.rank} waits for it"
                raise RankError(self.failure)

    def meet(self, team: Team, verb: str) -> None:
        if self.failure:
            raise RankError(f"the ranks can no longer work together: {self.failure}")
        own, has_told = hashlib.sha256(f"{verb}{team.fingerprint}".encode()).digest(), False
        self.steps[self.everybody] += 1
        try:
            self.require_members(self.everybody)
            for waited in _polls(self.world.Iallgather(own, self.names).Test):
                if waited > SLOW_SECONDS:
                    if not has_told:
                        self.tell(Notice("has finished the call", self.steps, is_final=False))
                        has_told = True
                    self.require_members(self.everybody)
                    time.sleep(QUICK_SECONDS)  # The others may need the core, to compile.
        except BaseException as error:
            self.fail(error)
            raise
        if self.names != own * self.size:
            deeds = self.world.allgather(f"{verb} {team.name} with the hash {own.hex()[:8]}")
            odd = next(rank for rank, deed in enumerate(deeds) if deed != deeds[0])
            raise RankError(
                f"the ranks run different programs: rank 0 {deeds[0]}, but rank {odd} "
                f"{deeds[odd]}. All need the same backend, options, shapes and constants."
            )

    def fail(self, error: BaseException) -> None:
        """What was under way can be neither finished nor cancelled, so the job is over."""
        if self.size > 1 and not self.failure:
            self.failure = f"rank {self.rank} failed with {_summary(error)}"
            self.leave(error)
        super().fail(error)

    def leave(self, error: BaseException | None) -> None:
        if not self.has_left:
            self.has_left = True
            reason = f"failed with {_summary(error)}" if error else "has exited"
            self.tell(Notice(reason, None if error else self.steps))

    def tell(self, notice: Notice) -> None:
        """Each learns only of its own cliques, so that MPI can send without waiting for it."""
        for rank in set(range(self.size)) - {self.rank}:
            shared = notice.steps and {c: n for c, n in notice.steps.items() if rank in c.members}
            steps = None if shared is None else Counter(shared)
            self.world.send((self.rank, notice._replace(steps=steps)), rank, NOTICE)

    def communicator(self, clique: Clique) -> Any:
        """Only the members make it, and they make theirs in the same order."""
        return self.world.Create_group(self.world.group.Incl(clique.members))

    def send(self, value: Any, target: int, channel: int | None) -> None:
        if target == self.rank:
            return super().send(value, target, channel)
        self.steps[clique := Clique((self.rank, target), POST)] += 1
        self.sending.append((self.world.isend((channel, value), target, MAIL), clique))
        return None

    def receive(self, source: int, channel: int | None) -> Any:
        while source != self.rank and not self.mail[source, channel]:
            self.steps[clique := Clique((source, self.rank), POST)] += 1
            self.wait(lambda: self.world.iprobe(source, MAIL), clique)
            arrived_on, value = self.world.recv(None, source, MAIL)
            self.mail[source, arrived_on].append(value)
        return super().receive(source, channel)

    def flush(self) -> None:
        for request, clique in self.sending:
            self.wait(request.Test, clique)
        self.sending.clear()


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def _polls(is_done: Callable[[], Any]) -> Iterator[float]:
    """The seconds so far. MPI's own waits spin, so ranks that share a core would be held up."""
    start = time.monotonic()
    while not is_done():
        yield time.monotonic() - start
        os.sched_yield()


def _require_nobody_absent() -> None:
    with suppress(MPI.Exception):
        raise RankError(f"rank {MPI.Lookup_name(ABSENT)} has exited without joining the others")


def leave(job: Job | None) -> None:
    """At exit. After an exception or a failed step the others may wait anywhere, so it aborts."""
    if MPI.Is_finalized() or not MPI.Is_initialized():
        return
    error = getattr(sys, "last_value", None)
    if failure := getattr(job, "failure", "") or (error and _summary(error)):
        print(f"xlapy: rank {MPI.COMM_WORLD.rank} ends the job: {failure}", file=sys.stderr)
        set_abort_status(1)
        if isinstance(job, MpiJob):
            job.leave(error or RankError(failure))
        time.sleep(SLOW_SECONDS)  # The others get a moment to say what they know.
    elif isinstance(job, MpiJob):
        job.leave(None)
    else:
        with suppress(MPI.Exception):
            MPI.Publish_name(ABSENT, str(MPI.COMM_WORLD.rank))


class MpiLane(Lane):
    def __init__(self, job: MpiJob, clique: Clique) -> None:
        super().__init__()
        self.job, self.clique, self.communicator = job, clique, job.communicator(clique)
        self.requests: list[Any] = []

    def issue(self, exchange: Exchange, route: Route, is_overlapped: bool) -> None:
        self.job.steps[self.clique] += 1
        kind, communicator = exchange.kind, self.communicator
        sent = self.buffers[0].data[: exchange.sent.nbytes]
        received = self.buffers[-1].data[: exchange.received.nbytes]
        if exchange.reduction:
            reduce = (
                communicator.Iallreduce
                if kind == "all-reduce"
                else communicator.Ireduce_scatter_block
            )
            numbers = (x.view(exchange.sent.dtype.numpy) for x in (sent, received))
            self.requests = [reduce(*numbers, REDUCTIONS[exchange.reduction])]
        elif kind in ("all-gather", "all-to-all"):
            move = communicator.Iallgather if kind == "all-gather" else communicator.Ialltoall
            self.requests = [move(sent, received)]
        else:
            ends = (
                (communicator.Irecv, received, route.source),
                (communicator.Isend, sent, route.target),
            )
            self.requests = [post(data, peer) for post, data, peer in ends if peer is not None]

    def wait(self) -> None:
        self.job.wait(lambda: MPI.Request.Testall(self.requests), self.clique)
        self.requests = []
