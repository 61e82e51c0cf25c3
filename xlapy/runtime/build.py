"""Builds the kernels of a program: each distinct one once, from the cache or in parallel."""

from collections.abc import Iterable
from functools import partial

import loky

from xlapy import trace
from xlapy.codegen.identity import identity
from xlapy.program import Kernel
from xlapy.runtime import cache, progress
from xlapy.runtime.workers import Workers

# Starting a worker takes about as long as Numba needs for this many lines.
LINES_PER_WORKER = 400
LINES_PER_PRODUCT = 100


def build_kernels(kernels: Iterable[Kernel], workers: Workers) -> dict[Kernel, bytes]:
    backend, target = workers.backend, workers.backend.target()
    keys = {
        k: cache.key("kernel", backend.name, target, identity(k.source), k.threads, k.resident)
        for k in dict.fromkeys(kernels)
    }
    distinct = {key: kernel for kernel, key in reversed(keys.items())}
    binaries = {key: cache.load(key) for key in distinct}
    missing = [kernel for key, kernel in distinct.items() if binaries[key] is None]
    missing.sort(key=_effort, reverse=True)
    with trace.span(f"build {len(missing)} of {len(distinct)} kernels", "compile"):
        workers.start(_workers_for(missing))
        built = workers.map(partial(backend.build, target=target), missing)
        shown = progress.counted(built, "building kernels", len(missing))
        for kernel, binary in zip(missing, shown, strict=True):
            cache.store(keys[kernel], binary)
            binaries[keys[kernel]] = binary
    return {kernel: binaries[key] for kernel, key in keys.items()}


def _effort(kernel: Kernel) -> int:
    """In lines. One that holds the totals of tensor cores counts for many."""
    return kernel.source.count("\n") + LINES_PER_PRODUCT * kernel.source.count("_product(")


def _workers_for(kernels: list[Kernel]) -> int:
    lines = sum(map(_effort, kernels))
    count = min(loky.cpu_count(), len(kernels), 4 * lines // LINES_PER_WORKER)
    return count if lines * (1 - 1 / max(count, 1)) >= LINES_PER_WORKER else 0
