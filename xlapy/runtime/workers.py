"""The processes of one compilation, which build kernels and optimise compilation units.

A process needs over a second before it can build, so they may be started early, to get ready
while the passes run. They end with the compilation.
"""

from __future__ import annotations

import gc
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

import loky

from xlapy.errors import DeviceError
from xlapy.hlo.graph import Module
from xlapy.passes.autotuning import SHORTLIST
from xlapy.passes.fusion.reads import SWEEPING
from xlapy.program import Kernel
from xlapy.runtime.backends import Backend

T = TypeVar("T")

MANY_KERNELS = 8

_NOTHING = Kernel("nothing", "def nothing(first: int, last: int): pass", blocks=1, threads=1)
_cores = threading.Lock()  # While one compilation has them, another does its own work.


def _get_ready(backend: Backend, target: str) -> None:
    with suppress(Exception):  # A real build will report what is wrong.
        backend.build(_NOTHING, target)
    gc.freeze()
    gc.set_threshold(50_000)


class Workers:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.count = backend, 0
        self._pool: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.count:
            self.count = 0
            _cores.release()
        if pool := self._pool:
            self._pool = None
            pool.shutdown(kill_workers=True)

    def start(self, wanted: int) -> None:
        """Returns at once. Those that run already are replaced only if they are far too few."""
        count = min(wanted, loky.cpu_count())
        # A daemon, such as a worker of a user's own pool, may not start processes.
        if count <= max(1, 2 * self.count) or multiprocessing.current_process().daemon:
            return
        self.__exit__()
        if _cores.acquire(blocking=False):
            self.count = count
            # loky's workers do not import `__main__`, so a script needs no guard.
            with suppress(OSError):  # Its semaphores are files, so a full disk allows no pool.
                self._pool = loky.ProcessPoolExecutor(
                    count,
                    initializer=_get_ready,
                    initargs=(self.backend, self.backend.target()),
                    env={"OPENBLAS_NUM_THREADS": "1"},
                )
            if self._pool:
                self._pool.submit(int)  # The first task starts all the processes.

    def expect(self, modules: Sequence[Module], *, is_tuned: bool) -> None:
        """Starts early for modules that will have many kernels: one for each kind of sweep."""
        sweeps = (
            x for module in modules for x in module.instructions() if isinstance(x.op, SWEEPING)
        )
        kinds = len({(x.op.opcode, x.shape, x.operands[0].shape) for x in sweeps})
        if kinds >= MANY_KERNELS and self.backend.name != "sim":
            spare = loky.cpu_count() - 1  # The passes must not wait for a core.
            self.start(min(spare, kinds * (SHORTLIST if is_tuned else 1)))

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        """In this process, unless some have been started."""
        try:
            yield from (self._pool.map if self._pool else map)(function, items)
        except BrokenExecutor as error:
            raise DeviceError("a process that was compiling died") from error
