"""Builds the kernels of a program: each distinct one once, from the cache or in parallel."""

import multiprocessing
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor
from functools import partial

import loky
from tqdm import tqdm

from xlapy import trace
from xlapy.errors import DeviceError
from xlapy.program import Kernel
from xlapy.runtime import cache
from xlapy.runtime.backends import Backend

# Starting a worker takes about as long as Numba needs for this many lines.
LINES_PER_WORKER = 400
LINES_PER_PRODUCT = 100
IDLE_SECONDS = 5

_one_build_at_a_time = threading.Lock()


def build_kernels(
    kernels: Iterable[Kernel], backend: Backend, *, is_last: bool = True
) -> dict[Kernel, bytes]:
    """Unless this is the last build of a compilation, its workers stay a moment for the next."""
    target = backend.target()
    keys = {
        k: cache.key("kernel", backend.name, target, k.source, k.threads, k.resident)
        for k in dict.fromkeys(kernels)
    }
    binaries = {kernel: cache.load(key) for kernel, key in keys.items()}
    missing = sorted((k for k in keys if binaries[k] is None), key=_effort, reverse=True)
    built = _build(missing, backend, target, is_last)
    shown = tqdm(built, "building kernels", len(missing), leave=False, delay=2, disable=None)
    with trace.span(f"build {len(missing)} of {len(keys)} kernels", "compile"):
        for kernel, binary in zip(missing, shown, strict=True):
            cache.store(keys[kernel], binary)
            binaries[kernel] = binary
    return binaries


def _effort(kernel: Kernel) -> int:
    """In lines. One that holds the totals of tensor cores counts for many."""
    return kernel.source.count("\n") + LINES_PER_PRODUCT * kernel.source.count("_product(")


def _build(kernels: list[Kernel], backend: Backend, target: str, is_last: bool) -> Iterator[bytes]:
    build, lines = partial(backend.build, target=target), sum(map(_effort, kernels))
    workers = min(loky.cpu_count(), len(kernels), 4 * lines // LINES_PER_WORKER)
    saved = lines * (1 - 1 / max(workers, 1))
    # A daemon, such as a worker of a user's own pool, may not start processes.
    if saved < LINES_PER_WORKER or multiprocessing.current_process().daemon:
        yield from map(build, kernels)
        return
    # loky's workers do not import `__main__`, so a script needs no guard.
    with _one_build_at_a_time:
        try:
            pool = loky.get_reusable_executor(workers, timeout=IDLE_SECONDS)
        except OSError:  # Its semaphores are files, so a full or read-only disk has no pool.
            yield from map(build, kernels)
            return
        try:
            yield from pool.map(build, kernels)
        except BrokenExecutor as error:
            raise DeviceError("a process that was building kernels died") from error
        finally:
            if is_last or sys.exception():
                pool.shutdown(kill_workers=True)
