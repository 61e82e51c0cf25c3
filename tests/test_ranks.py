"""Real jobs of several processes. What each rank checks is in on_ranks.py."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import numpy as np
import pytest
from support import HAS_GPU, ROOT, assert_same, python

slow = pytest.mark.slow
HAS_NCCL = bool(HAS_GPU and find_spec("nccl"))
MPIEXEC = shutil.which("mpiexec", path=f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}")
CHECKS = [
    "every_collective",
    "every_type_and_reduction",
    "starts_and_dones",
    "sends_and_receives",
    "loops_and_branches",
    "gradients_and_batches",
    "an_own_slice_of_a_sum",
    "callbacks_between_collectives",
]
OF_SEVERAL = ["replicas_and_partitions", "a_slow_rank", "strays_are_named_and_forgiven"]
EXAMPLES = "data_parallel", "tensor_parallel", "pipeline"


def launch(ranks, *arguments):
    """A job that hangs is ended by mpiexec, with all its processes, and fails its test."""
    path = [str(ROOT), str(ROOT / "examples"), os.environ.get("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "MPIEXEC_TIMEOUT": "240"}
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "TIMED OUT" not in done.stdout + done.stderr
    return done


def passes(ranks, backends, checks):
    done = launch(ranks, ROOT / "tests/on_ranks.py", ",".join(backends), *checks)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" passes on ") == ranks * len(backends) * len(checks)


def test_two_ranks_agree_with_numpy():
    passes(2, ["interpreter", "sim"], CHECKS + OF_SEVERAL)


@slow
def test_four_ranks_agree_with_numpy():
    passes(4, ["sim"], CHECKS + OF_SEVERAL)


@slow
@pytest.mark.parametrize(("ranks", "backend"), [(2, "interpreter"), (4, "sim")])
def test_exported_shard_maps_agree_with_jax_on_as_many_devices(ranks, backend):
    passes(ranks, [backend], ["jax_exports"])


@pytest.mark.skipif(not HAS_NCCL, reason="it needs a GPU and the `nccl` extra")
def test_one_rank_goes_through_nccl_on_cuda():
    passes(1, ["cuda"], [*CHECKS, "nccl_is_called"])


@pytest.mark.parametrize(
    ("ranks", "backend"),
    [
        pytest.param(2, "cpu", marks=slow),
        pytest.param(4, "sim", marks=slow),
        *[(1, "cuda")] * HAS_NCCL,
    ],
)
def test_the_examples_agree_with_one_process(ranks, backend, tmp_path, monkeypatch):
    script = f"""import numpy, xlapy, {", ".join(EXAMPLES)}
results = [example.main({backend!r}) for example in ({", ".join(EXAMPLES)})]
numpy.savez(f"{tmp_path}/{{xlapy.process_index()}}", *results)"""
    done = launch(ranks, "-c", script)
    assert done.returncode == 0, done.stderr
    monkeypatch.syspath_prepend(ROOT / "examples")
    alone = [__import__(name).main("interpreter") for name in EXAMPLES]
    for rank in range(ranks):
        assert_same(np.load(tmp_path / f"{rank}.npz").values(), alone, 1e-5)


PROGRAM = """
import os, sys, numpy as np, xlapy
is_odd = os.environ["PMI_RANK"] == "1"
text = "ENTRY e { x = f32[1] parameter(0) y = f32[2] all-gather(x), dimensions={0} }"
def gather(text=text):
    return xlapy.compile(text, "interpreter")(np.float32([1]))
"""
RAISING = """
def function(x):
    xlapy.io_callback(lambda: 1 / (not is_odd), None)
    return xlapy.collectives.all_reduce(xlapy.io_callback(abs, x, x))
try:
    xlapy.jit(function, backend="sim")(np.float32([1]))
except ZeroDivisionError:
    print("the caller has it")
"""
SKIPPING = """
from xlapy.collectives import all_reduce, replica_id
function = xlapy.jit(lambda x: xlapy.cond(replica_id() == 0, all_reduce, abs, x), backend="sim")
function(1.0), function(1.0)
"""
FAULTS = {
    "skips_a_collective": (SKIPPING, ["rank 1 has finished the call, while rank 0 waits"]),
    "killed": ("gather(); is_odd and os.kill(os.getpid(), 9); gather()", ["Killed (signal 9)"]),
    "exits": ("gather(); is_odd and sys.exit(); gather()", ["rank 1 has exited, while rank 0"]),
    "exits_at_once": ("is_odd and sys.exit(); gather()", ["rank 1 has exited without joining"]),
    "finalizes": (
        "from mpi4py import MPI; gather(); MPI.Finalize() if is_odd else gather()",
        ["rank 1 has exited, while rank 0"],
    ),
    "cannot_compile": (
        "gather(text.replace('gather', 'gahter') if is_odd else text)",
        ["rank 1 ends the job: ParseError", "did you mean all-gather"],
    ),
    "other_module": ("gather(text.replace('f32', 's32', 2 * is_odd))", ["different programs"]),
    "callback_raises": (RAISING, ["the caller has it", "rank 1 failed with ZeroDivisionError"]),
}


@pytest.mark.parametrize(
    "fault", [name if name == "exits" else pytest.param(name, marks=slow) for name in FAULTS]
)
def test_a_faulty_rank_ends_the_job_with_its_cause(fault):
    script, messages = FAULTS[fault]
    done = launch(2, "-c", PROGRAM + script)
    assert done.returncode != 0
    assert all(message in done.stdout + done.stderr for message in messages), done.stderr


@slow
def test_ranks_that_need_nobody_are_left_alone():
    """One uses MPI without xlapy, and takes any message. The other's child is not a rank."""
    script = """import subprocess, sys
from mpi4py import MPI
if MPI.COMM_WORLD.rank:
    import xlapy
    subprocess.run([sys.executable, "-c", "import xlapy; assert xlapy.process_count() == 1"], check=True)
    MPI.COMM_WORLD.send("mine", 0)
else:
    print(MPI.COMM_WORLD.recv())"""
    done = launch(2, "-c", script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "mine\n", "")


def test_a_single_process_imports_neither_mpi_nor_nccl():
    script = """import sys, xlapy
print(xlapy.jit(xlapy.collectives.all_reduce, backend="sim")(2), xlapy.process_index())
print({"mpi4py", "nccl"} & set(sys.modules))"""
    assert python("-c", script) == "2 0\nset()\n"
