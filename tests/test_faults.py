"""Whatever goes wrong round a compile or a call, the next one works and nothing leaks."""

import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import COMPILED, HAS_GPU, assert_same, hlo, python, whole

import xlapy
from xlapy.errors import ArgumentError, OutOfMemoryError

on_real_backends = pytest.mark.parametrize("backend", COMPILED[1:])
on_a_gpu = pytest.mark.parametrize("backend", ["cuda"] * HAS_GPU)
MIB = 1 << 20

# Two kernels, which two workers build. One of them first runs `before`.
PARALLEL_BUILD = """
import multiprocessing, os, signal, time, loky, numpy as np, xlapy
from xlapy.runtime import backends, build
signal.signal(signal.SIGINT, signal.default_int_handler)
build.LINES_PER_WORKER, loky.cpu_count = 1, lambda: 2
class Faulty(backends.Cpu):
    def build(self, kernel, target):
        if "f64[2]" in kernel.source:
            {before}
        return super().build(kernel, target)
function = xlapy.jit(lambda x, y: (-x, ~y), backend="cpu")
backends.BACKENDS["cpu"] = Faulty()
try:
    function(np.ones(2), np.arange(3))
except (xlapy.XlapyError, KeyboardInterrupt) as error:
    print(repr(error), multiprocessing.active_children())
backends.BACKENDS["cpu"] = backends.Cpu()
print(*function(np.ones(2), np.arange(3)), multiprocessing.active_children())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "error"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "a process that was compiling died"),
        (
            "os.kill(os.getppid(), signal.SIGINT); time.sleep(99)",
            "KeyboardInterrupt",
        ),
    ],
    ids=["dead worker", "Ctrl-C"],
)
def test_a_broken_build_leaves_no_process_and_the_next_one_works(before, error, tmp_path):
    script = PARALLEL_BUILD.format(before=before)
    failed, worked = python("-c", script, XLAPY_CACHE_DIR=tmp_path).splitlines()
    assert error in failed and failed.endswith("[]")
    assert worked == "[-1. -1.] [-1 -2 -3] []"


def test_ctrl_c_stops_a_long_loop_and_its_donated_state_is_not_readable(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def count(x, step):
        return xlapy.while_loop(lambda x: x[0] < 5, lambda x: x + step, x)

    function = xlapy.jit(count, backend="cpu", donate_argnums=0)
    assert function(np.zeros(2), 1.0).tolist() == [5, 5]
    state = xlapy.device_put(np.zeros(2), "cpu")
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.thread_time()
    with pytest.raises(KeyboardInterrupt):
        function(state, 1e-9)
    assert time.thread_time() - start < 3
    with pytest.raises(ArgumentError, match="donated"):
        state.tolist()
    assert function(np.zeros(2), 2.0).tolist() == [6, 6]


@on_real_backends
def test_running_out_of_memory_is_one_error_and_the_next_call_works(backend):
    def iota(size):
        text = hlo(f"x = s64[{size}] iota(), iota_dimension=0")
        return xlapy.compile(text, backend, xlapy.Options(autotune_seconds=0))

    small = iota(3)
    with pytest.raises(OutOfMemoryError, match=r"out of memory for [\d,]+ more bytes"):
        iota(2**46 if backend == "cpu" else 2**36)()  # A host may promise more than it has.
    assert small().tolist() == [0, 1, 2]


@pytest.mark.slow
@on_a_gpu
def test_a_full_gpu_is_one_error_and_has_room_again_once_arrays_are_dropped(backend):
    function = xlapy.jit(lambda x: np.full(1 << 30, x, like=x), backend=backend)
    kept = []
    with pytest.raises(OutOfMemoryError, match="are free"):
        for _ in range(1000):
            kept.append(function(1.0))
    kept.append(kept)  # Only the collector can drop them now.
    del kept
    assert float(xlapy.jit(np.max, backend=backend)(function(2.0))) == 2


@on_real_backends
def test_threads_may_compile_at_once(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path))
    shared = xlapy.jit(lambda d: (d["x"] * 2).sum(0), backend=backend)

    def work(n):
        x = whole(5, 3 + n % 3)
        own = xlapy.jit(lambda x: x + n % 2, backend=backend)
        assert_same(
            map(np.asarray, [shared({"x": x}), own(x[0, :3])]), [x.sum(0) * 2, x[0, :3] + n % 2]
        )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


@on_a_gpu
def test_threads_that_start_together_share_one_stream(backend):
    script = """
from concurrent.futures import ThreadPoolExecutor
from xlapy.runtime.cuda.driver import gpu
print(len(set(ThreadPoolExecutor(8).map(lambda _: gpu(), range(8)))))"""
    assert python("-c", script) == "1\n"


@on_real_backends
@pytest.mark.parametrize("size", [3, 1000, 100_000])
def test_a_host_argument_may_change_as_soon_as_the_call_returns(backend, size):
    function, x, results = xlapy.jit(np.negative, backend=backend), np.zeros(size, np.int32), []
    for n in range(200):
        x[:] = n
        results.append(function(x))
    assert [set(np.unique(np.asarray(y))) for y in results] == [{-n} for n in range(200)]


def used_bytes(backend):
    """Of the host, and of the GPU."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if backend != "cuda":
        return np.array([host, 0])
    from xlapy.runtime.cuda.driver import check, cu, gpu

    gpu().synchronize()
    free, total = check(cu.cuMemGetInfo())
    return np.array([host, total - free])


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc").exists(), reason="reads the memory in use from /proc")
@on_real_backends
def test_a_million_calls_and_a_thousand_executables_leak_nothing(backend):
    step = xlapy.jit(lambda d, x: {"sum": d["sum"] + x}, backend=backend, donate_argnums=0)
    text = hlo("x = f32[99999] parameter(0); y = f32[99999] reverse(x), dimensions={0}")
    x, large = np.ones(64, np.float32), np.ones(99999, np.float32)

    def work(share):
        state, kinds = {"sum": x}, [x, *[xlapy.device_put(x, backend)] * 9]
        for n in range(1_000_000 // share):
            state = step(state, kinds[n % 10])
        assert float(state["sum"][0]) == 1 + 1_000_000 // share
        for _ in range(1000 // share):
            (executable := xlapy.compile(text, backend))(large)
        return weakref.ref(executable)

    work(10)
    before, last = used_bytes(backend), work(1)
    assert (used_bytes(backend) - before < 4 * MIB).all()
    assert last() is None


@pytest.mark.slow
@on_real_backends
def test_an_array_may_have_more_than_2_to_the_31_elements(backend):
    rows, columns = 2**16 + 3, 2**15 + 1

    def pattern(i):
        return (i + (i >> 29)) & 127  # It differs where a 32-bit index would wrap round.

    def fill(marked):
        i = np.arange(rows * columns, like=marked)
        return np.where(i == marked, 255, pattern(i)).astype(np.uint8)

    def read(x, at):
        table = x.reshape(rows, columns)
        return x.argmax(), x[at], x[::-1][:9], table.max(0), table.max(1)

    size, at = rows * columns, np.array([7, 2**31 + 11])
    results = xlapy.jit(read, backend=backend)(xlapy.jit(fill, backend=backend)(size - 5), at)
    end = np.where(np.arange(9) == 4, 255, pattern(size - 1 - np.arange(9)))
    peaks = (np.where(np.arange(n) == n - back, 255, 127) for n, back in [(columns, 5), (rows, 1)])
    for got, expected in zip(results, [size - 5, pattern(at), end, *peaks], strict=True):
        np.testing.assert_array_equal(np.asarray(got), expected)
