"""The autotuner, on the simulator with a clock of the test's own, and on a GPU with the real one."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import HAS_GPU, assert_same, hlo, run, whole

import xlapy
from xlapy.device import H100
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.pipeline import Pipeline
from xlapy.runtime import autotuner
from xlapy.runtime.autotuner import Autotuner, RejectedCandidateWarning
from xlapy.runtime.backends import Backend
from xlapy.runtime.comparator import mismatch
from xlapy.runtime.simulator.launch import SimulatorRunner
from xlapy.runtime.workers import Workers

BF16 = ml_dtypes.bfloat16


def product(m, k, n):
    return hlo(f"""a = bf16[{m},{k}] parameter(0); b = bf16[{k},{n}] parameter(1)
        ROOT c = bf16[{m},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}""")


class Clocked(Backend):
    """The simulator, on which a program takes `seconds(its kernels)`."""

    def __init__(self, seconds, spoil=None):
        self.seconds, self.spoil, self.timed = seconds, spoil, []

    def initialize(self, program, code):
        runner = SimulatorRunner(program)
        run, kernels = runner.execute, list(program.thunk.prepare())
        if self.spoil and self.seconds(kernels) == 0:
            runner.execute = lambda blocks: (run(blocks), self.spoil(blocks[-1].data))
        return runner

    def time(self, runner, blocks, flush):
        self.timed.append(list(runner.program.thunk.prepare()))
        return self.seconds(self.timed[-1])


@pytest.fixture
def tune(monkeypatch, tmp_path):
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotuner, "SHORTEST_SECONDS", 0)

    def fusions(text, backend, seconds=1000, **options):
        planner = Planner(replace(H100, processors=4), xlapy.Options(**options))
        module = Pipeline(planner, Autotuner(Workers(backend), planner, seconds)).run(
            xlapy.parse(text)
        )
        return [x.op.plan for x in module.entry.post_order() if x.op.opcode == "fusion"]

    return fusions


@pytest.mark.parametrize("launches", [1, 2])
def test_the_clock_decides_whether_to_split(tune, launches):
    backend = Clocked(lambda kernels: abs(len(kernels) - launches))
    assert len(tune(product(32, 512, 64), backend, disable=["tune_plans"])) == launches


@pytest.mark.parametrize("threads", [128, 256])
def test_the_clock_decides_the_plan_once(tune, threads):
    backend = Clocked(lambda kernels: abs(kernels[0].threads - threads))
    for seconds in 1000, 0:  # The second time, only the cache can know.
        (plan,) = tune(product(128, 64, 128), backend, seconds)
        assert plan.threads == threads
        assert bool(backend.timed) == bool(seconds)
        backend.timed.clear()


def write_before(data):
    start = data.ctypes.data - data.base.ctypes.data
    data.base[start - 1] = 0


@pytest.mark.parametrize(
    "spoil, cause",
    [(lambda data: data[:2].fill(0x70), "differs in 1 of"), (write_before, "outside")],
)
def test_a_wrong_candidate_is_reported_and_loses(tune, spoil, cause):
    backend = Clocked(
        lambda kernels: int(kernels[0].threads != 256 or "ring" not in kernels[0].source), spoil
    )
    with pytest.warns(RejectedCandidateWarning, match=cause):
        (plan,) = tune(product(128, 64, 128), backend)
    assert plan.threads != 256


def test_the_comparator_scales_with_the_type_and_the_length():
    x = np.linspace(-1, 1, 101, dtype=np.float32)
    assert mismatch(x + np.float32(1e-5), x) is not None
    assert mismatch(x + np.float32(1e-5), x, length=10**4) is None
    assert mismatch((x * 1.01).astype(BF16), x.astype(BF16)) is None
    assert mismatch((x * 1.1).astype(BF16), x.astype(BF16)) is not None


@pytest.mark.parametrize("a", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("b", [np.nan, np.inf, -np.inf, 1e30])
def test_the_comparator_matches_what_is_not_finite_only_with_itself(a, b):
    def result(value, small):
        return np.arange(3), (np.array([value, small], np.float32),)

    assert (mismatch(result(a, 1), result(b, 1 + 1e-7)) is None) == (a == b or a is b)


@pytest.mark.skipif(not HAS_GPU, reason="it times kernels")
def test_cuda_splits_a_long_sweep_by_itself():
    text, arrays = (
        product(16, 32768, 256),
        (whole(16, 32768, dtype=BF16), whole(32768, 256, dtype=BF16)),
    )
    executable = xlapy.compile(text, "cuda")
    assert len(executable.kernels) == 2
    assert_same([np.asarray(executable(*arrays))], run(text, *arrays, backend="interpreter"))
    warm = xlapy.compile(text, "cuda")
    assert [x.name for x in warm.module.entry.post_order() if x.op.opcode == "fusion"] == [
        x.name for x in executable.module.entry.post_order() if x.op.opcode == "fusion"
    ]
