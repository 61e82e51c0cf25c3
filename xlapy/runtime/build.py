"""Builds the kernels of a program: each distinct one once, from the cache or in parallel."""

import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor
from functools import partial

import loky

from xlapy.errors import DeviceError
from xlapy.program import Kernel
from xlapy.runtime import cache
from xlapy.runtime.backends import Backend

# Starting a worker takes about as long as Numba needs for this many lines.
LINES_PER_WORKER = 400


def build_kernels(kernels: Iterable[Kernel], backend: Backend) -> dict[Kernel, bytes]:
    target = backend.target()
    keys = {
        k: cache.key("kernel", backend.name, target, k.source, k.threads)
        for k in dict.fromkeys(kernels)
    }
    binaries = {kernel: cache.load(key) for kernel, key in keys.items()}
    missing = sorted((k for k in keys if binaries[k] is None), key=lambda k: -len(k.source))
    for kernel, binary in zip(missing, _build(missing, backend, target), strict=True):
        cache.store(keys[kernel], binary)
        binaries[kernel] = binary
    return binaries


def _build(kernels: list[Kernel], backend: Backend, target: str) -> Iterator[bytes]:
    build, lines = partial(backend.build, target=target), sum(k.source.count("\n") for k in kernels)
    workers = min(loky.cpu_count(), len(kernels), 4 * lines // LINES_PER_WORKER)
    saved = lines * (1 - 1 / max(workers, 1))
    # A daemon, such as a worker of a user's own pool, may not start processes.
    if saved < LINES_PER_WORKER or multiprocessing.current_process().daemon:
        yield from map(build, kernels)
        return
    # loky's workers do not import `__main__`, so a script needs no guard.
    pool = loky.ProcessPoolExecutor(workers)
    try:
        yield from pool.map(build, kernels)
    except BrokenExecutor as error:
        raise DeviceError("a process that was building kernels died") from error
    finally:
        pool.shutdown(kill_workers=True)
