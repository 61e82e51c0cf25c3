"""The one pool of threads that runs all parallel kernels.

Handing work to a Python thread takes over ten microseconds, which is more than many kernels do.
So the workers are Python threads that wait in native code (pool.ll), without the GIL, and claim
chunks of a kernel from an atomic counter. After a short while with no program running they come
back to Python and sleep.

The calling thread claims chunks too, and never waits for a worker that has claimed none. So a
worker that is asleep, or was lost in a fork, costs speed and nothing else.
"""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache
from importlib import resources
from queue import SimpleQueue

import llvmlite.binding as llvm

from xlapy.codegen.cpu.target import cores, host, target_machine

# Turns of waiting, of a few nanoseconds each. Waking takes long, so they must outlast the Python
# between two calls, which grows with the number of arrays.
PATIENCE = 1_000_000


class Pool:
    def __init__(self) -> None:
        module = llvm.parse_assembly(resources.files(__package__).joinpath("pool.ll").read_text())
        self.engine = llvm.create_mcjit_compiler(module, target_machine(host(), 0))
        self.engine.finalize_object()
        address = self.engine.get_function_address
        for name in "xlapy_parallel", "xlapy_interrupted":
            llvm.add_symbol(name, address(name))
        # As one of Python's own functions, it raises what a signal handler has raised.
        self.run = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address("xlapy_run"))
        words = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
        self.share_out = ctypes.CFUNCTYPE(None, *words)(address("xlapy_parallel"))
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_int64)(address("xlapy_work"))
        self.engine.detach()  # Workers may still be in this code when the interpreter exits.
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        # An entry for each sleeper: the queue on which it waits, or `None` if it has yet to start.
        self.sleepers: list[SimpleQueue[None] | None] = [None] * (cores() - 1)

    def wake(self) -> None:
        with suppress(IndexError):  # Another caller may be waking them too.
            while True:
                if alarm := self.sleepers.pop():
                    alarm.put(None)
                else:
                    threading.Thread(target=self._serve, name="xlapy worker", daemon=True).start()

    def _serve(self) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        while True:
            self._work(PATIENCE)
            self.sleepers.append(alarm)
            alarm.get()


_creation = threading.Lock()


def pool() -> Pool:
    with _creation:
        return _pool()


_pool = cache(Pool)
