"""Builds the kernels of a program: each distinct one once, from the cache or in parallel."""

from collections.abc import Iterable

import joblib

from xlapy.program import Kernel
from xlapy.runtime import cache
from xlapy.runtime.backends import Backend

# Starting a worker takes about as long as Numba needs for this many lines.
LINES_PER_WORKER = 300


def build_kernels(kernels: Iterable[Kernel], backend: Backend) -> dict[Kernel, bytes]:
    target = backend.target()
    keys = {k: cache.key("kernel", backend.name, target, k.source, k.threads) for k in dict.fromkeys(kernels)}
    binaries = {kernel: cache.load(key) for kernel, key in keys.items()}
    missing = sorted((k for k in keys if binaries[k] is None), key=lambda k: -len(k.source))
    lines = sum(kernel.source.count("\n") for kernel in missing)
    # joblib's workers are new processes that do not import `__main__`, so a script needs no guard.
    workers = joblib.cpu_count() if len(missing) > 1 and lines > LINES_PER_WORKER else 1
    jobs = (joblib.delayed(backend.build)(kernel, target) for kernel in missing)
    for kernel, binary in zip(missing, joblib.Parallel(workers, batch_size=1)(jobs), strict=True):
        cache.store(keys[kernel], binary)
        binaries[kernel] = binary
    return binaries
