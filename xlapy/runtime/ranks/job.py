"""The ranks that one `mpiexec` started. A process that was started by itself is a job of one.

Every rank must compile and call the same programs in the same order. They check that by *meeting*
before each such step, so a rank that strays gives an error on all of them, and not a hang.

XLA counterpart: Rendezvous, and the coordination service.
"""

from __future__ import annotations

import atexit
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from xlapy import launcher
from xlapy.errors import RankError
from xlapy.program import Team


class Clique(NamedTuple):
    """The ranks that share a communicator, in its order. Sends have one for each channel."""

    members: tuple[int, ...]
    channel: int = -1


class Job:
    rank, size = 0, 1

    def __init__(self) -> None:
        self.lock, self.is_busy = threading.RLock(), False
        self.mail: dict[tuple[int, int | None], deque[Any]] = defaultdict(deque)

    @contextmanager
    def together(self, team: Team, verb: str) -> Iterator[None]:
        """A step that all ranks take. If this one fails in it, the others are told."""
        with self.lock:
            if self.is_busy:
                raise RankError("a callback of a program of several ranks cannot run another")
            self.meet(team, verb)
            self.is_busy = True
            try:
                yield
                self.flush()
            except BaseException as error:
                self.fail(error)
                raise
            finally:
                self.is_busy = False

    def meet(self, team: Team, verb: str) -> None:
        """Returns when every rank has come here, to do the same with the same program."""

    def fail(self, error: BaseException) -> None:
        self.mail.clear()

    def flush(self) -> None:
        """Returns when all that the interpreter sent has left."""

    def send(self, value: Any, target: int, channel: int | None) -> None:
        self.mail[self.rank, channel].append(value)

    def receive(self, source: int, channel: int | None) -> Any:
        if not self.mail[source, channel]:
            raise RankError(f"a receive on channel {channel} ends before its send has begun")
        return self.mail[source, channel].popleft()


_joining = threading.Lock()


@cache
def _job() -> Job:
    if launcher.size() is None:
        return Job()
    from xlapy.runtime.ranks.mpi import MpiJob

    return MpiJob()


def job(team: Team | None = None) -> Job:
    """It must have as many ranks as the team that is given."""
    with _joining:
        found = _job()
    if team and team.ranks != found.size:
        raise RankError(
            f"{team.name} is for {team.ranks} rank{'s' * (team.ranks > 1)}, but the job has "
            f"{found.size}; start it with `mpiexec -n {team.ranks} python ...`"
        )
    return found


def process_index() -> int:
    """This process's rank. In a traced function, use `xlapy.collectives.replica_id()` instead."""
    return job().rank


def process_count() -> int:
    """How many ranks `mpiexec` started, or 1."""
    return launcher.size() or 1


def _leave() -> None:
    """Other ranks may be waiting for this one, even if it has not yet used MPI."""
    if process_count() > 1 and find_spec("mpi4py"):
        from xlapy.runtime.ranks.mpi import leave

        leave(_job() if _job.cache_info().currsize else None)


if process_count() > 1:
    atexit.register(_leave)
