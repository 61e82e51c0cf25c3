"""The recorder of spans."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import hlo, on_compiled_backends, whole

import xlapy
from xlapy import trace
from xlapy.__main__ import main

TEXT = hlo("""
x = f32[70,90] parameter(0); e = f32[70,90] negate(x)
y = f32[90,70] transpose(e), dimensions={1,0}
""")


@on_compiled_backends
def test_a_trace_has_the_passes_and_each_launch(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path / "cache"))
    x = whole(70, 90)
    with trace.record() as recorded:
        executable = xlapy.compile(TEXT, backend, xlapy.Options(fusion_fuel=0))
        results = [np.asarray(executable(x)) for _ in range(3)]
    np.testing.assert_array_equal(results, [-x.T] * 3)
    recorded.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"priority_fusion", "emit kernels"} <= {event["name"] for event in events}
    launches = [event for event in events if event["cat"] == "kernel"]
    assert len(launches) == 3 * len(executable.kernels) == 6
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in launches)
    assert [row.split()[1] for row in recorded.table().splitlines()] == ["calls", "3", "3"]


@on_compiled_backends
def test_a_traced_loop_gives_the_same_result(backend):
    def doubling(x):
        return xlapy.while_loop(lambda y: y.sum() < 1000, lambda y: y * 2, x)

    function = xlapy.jit(doubling, backend=backend, options=xlapy.Options(disable=["fuse_loops"]))
    with trace.record() as recorded:
        np.testing.assert_array_equal(function(np.ones(5, np.float32)), [256] * 5)
    assert sum(event.category == "kernel" for event in recorded.events) >= 8


def test_a_level_leaves_out_the_finer_ones_and_nothing_is_recorded_afterwards():
    with trace.record("pass") as recorded:
        for category in trace.LEVELS:
            with trace.span("inside", category):
                pass
    with trace.span("outside", "compile"):
        pass
    assert [event.category for event in recorded.events] == ["compile", "pass"]
    with pytest.raises(xlapy.XlapyError, match="compile, pass, kernel"), trace.record("all"):
        pass


def test_threads_lose_no_span():
    def work(number):
        with trace.span(str(number), "pass"):
            pass

    with trace.record() as recorded, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2000)))
    assert sorted(int(event.name) for event in recorded.events) == list(range(2000))


def test_the_command_writes_a_trace_and_prints_the_table(tmp_path, capsys):
    (tmp_path / "m.hlo").write_text(TEXT)
    arguments = tmp_path / "m.hlo", "--backend", "sim", "--trace", tmp_path / "t.json"
    assert main(["run", *map(str, arguments)]) == 0
    assert "total, us" in capsys.readouterr().out
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
