"""The disk cache, warm starts and parallel builds."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
from support import COMPILED, assert_same, hlo, python, run

import xlapy
from xlapy.runtime import cache
from xlapy.runtime.backends import Cpu

TEXT = hlo("x = f32[4] parameter(0); c = f32[4] constant({1, 2, 3, 0}); y = f32[4] divide(x, c)")
X, EXPECTED = np.float32([1, 2, 3, 4]), np.float32([1, 1, 1, np.inf])


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a list of the kernels that are built."""
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path / "cache"))
    built, build = [], Cpu.build
    monkeypatch.setattr(
        Cpu,
        "build",
        lambda self, kernel, target: built.append(kernel) or build(self, kernel, target),
    )
    return built


@pytest.mark.parametrize("backend", COMPILED[1:])
def test_a_warm_start_imports_no_compiler(backend, tmp_path):
    script = f"""
import sys, numpy, xlapy
result = xlapy.compile({TEXT!r}, {backend!r})(numpy.float32([1, 2, 3, 4]))
print(numpy.asarray(result), [name in sys.modules for name in ("numba", "networkx", "xlapy.passes")])"""
    cold, warm = (python("-c", script, XLAPY_CACHE_DIR=tmp_path).strip() for _ in range(2))
    assert cold == f"{EXPECTED} [True, True, True]"
    assert warm == f"{EXPECTED} [False, False, False]"


def test_a_cached_executable_has_the_same_module_and_kernels(builds):
    cold, warm = (xlapy.compile(TEXT, "cpu") for _ in range(2))
    assert len(builds) == 1
    assert (str(cold.module), cold.kernels, cold.decisions) == (
        str(warm.module),
        warm.kernels,
        warm.decisions,
    )


def test_the_key_covers_constants_options_target_and_compiler(builds, monkeypatch):
    def is_new(text=TEXT, **options):
        before = len(cache.entries())
        xlapy.compile(text, "cpu", xlapy.Options(**options))
        return len(cache.entries()) > before

    assert [is_new(), is_new(), is_new(tf32=True), is_new(TEXT.replace("3, 0", "3, -0"))] == [
        True,
        False,
        True,
        True,
    ]
    assert_same(
        run(TEXT.replace("3, 0", "3, -0"), X, backend="cpu"), [EXPECTED * np.float32([1, 1, 1, -1])]
    )
    assert len(builds) == 1  # The kernel is the same in all.
    target = Cpu().target()
    monkeypatch.setattr(Cpu, "target", lambda self: target + ",-prefer-256-bit")
    assert is_new()
    monkeypatch.setattr(cache, "_compiler_version", lambda: b"another")
    assert is_new()
    assert len(builds) == 3


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1]), lambda b: b""]
)
def test_a_damaged_entry_is_a_miss(builds, damage):
    xlapy.compile(TEXT, "cpu")
    for path, _ in cache.entries():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert_same(run(TEXT, X, backend="cpu"), [EXPECTED])
    assert len(builds) == 2


def test_the_cache_is_private_and_is_not_trusted_once_others_can_write(builds):
    xlapy.compile(TEXT, "cpu")
    paths = cache.directory().parent, cache.directory(), *(path for path, _ in cache.entries())
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)
    cache.directory().chmod(0o777)
    xlapy.compile(TEXT, "cpu")
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert_same(run(TEXT, X, backend="cpu"), [EXPECTED])


def test_eviction_drops_what_was_used_longest_ago(builds):
    for name in "abc":
        cache.store(name, bytes(1000))
        os.utime(cache.directory() / name, (ord(name), ord(name)))
    assert cache.load("a") == bytes(1000)
    cache.evict(down_to=2500)
    assert sorted(path.name for path, _ in cache.entries()) == ["a", "c"]


def test_one_process_keeps_the_cache_under_its_cap(builds, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 64_000)
    for number in range(200):
        cache.store(str(number), bytes(1000))
    cache.store("huge", bytes(64_000))
    assert 60_000 < sum(status.st_size for _, status in cache.entries()) < 64_000 * 1.05
    assert cache.load("199") == bytes(1000)


@pytest.mark.parametrize("tool", ["numba", "llvmlite", "numba-cuda"])
def test_an_upgrade_of_a_tool_changes_every_key(tool, tmp_path, monkeypatch):
    (folder := tmp_path / f"{tool.replace('-', '_')}-99.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {tool}\nVersion: 99\n")
    before = cache._compiler_version()
    assert cache._compiler_version.__wrapped__() == before
    monkeypatch.syspath_prepend(tmp_path)
    assert cache._compiler_version.__wrapped__() != before


@pytest.mark.slow
def test_racing_killed_and_starved_processes_leave_a_cache_that_is_right(tmp_path):
    script = f"""
import os, resource, sys, numpy, xlapy
exec(sys.argv[1])
print(xlapy.compile({TEXT!r}, "cpu")(numpy.float32([1, 2, 3, 4])))"""
    killed = "os.replace = lambda half, _: (os.truncate(half, 99), os._exit(0))"
    full_disk = "resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    start = partial(python, "-B", "-c", script, XLAPY_CACHE_DIR=tmp_path)
    assert [start(killed), start(full_disk)] == ["", f"{EXPECTED}\n"]
    with ThreadPoolExecutor(3) as pool:
        assert {*pool.map(start, [""] * 3), start("sys.modules['numba'] = None")} == {
            f"{EXPECTED}\n"
        }


def test_a_disk_without_room_for_a_pools_semaphores_only_costs_time(builds, monkeypatch):
    monkeypatch.setattr("xlapy.runtime.build.LINES_PER_WORKER", 1)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    monkeypatch.setattr("loky.ProcessPoolExecutor", mock.Mock(side_effect=OSError))
    results = xlapy.jit(lambda x, y: (-x, ~y), backend="cpu")(X, np.arange(3))
    assert_same(map(np.asarray, results), [-X, ~np.arange(3)])
    assert len(builds) == 2


def test_a_script_without_a_main_guard_builds_in_parallel_and_leaves_no_worker(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import multiprocessing, sys, numpy, loky, xlapy, xlapy.runtime.build
xlapy.runtime.build.LINES_PER_WORKER, loky.cpu_count = 1, lambda: 2
print("started")
text = "ENTRY e { x = f32[2] parameter(0) y = s32[3] parameter(1) a = f32[2] negate(x) b = s32[3] not(y) t = (f32[2], s32[3]) tuple(a, b) }"
results = xlapy.compile(text, "cpu")(numpy.float32([1, 2]), numpy.int32([0, 1, 2]))
print(*map(numpy.asarray, results), "numba" in sys.modules, multiprocessing.active_children())
""")
    assert python(script, XLAPY_CACHE_DIR=tmp_path).splitlines() == [
        "started",
        "[-1. -2.] [-1 -2 -3] False []",
    ]
