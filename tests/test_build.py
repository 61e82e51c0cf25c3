"""Kernels build for GPUs and for other CPUs, with neither at hand."""

import re
import sys
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from support import ROOT, check, lowered, python, whole

import xlapy
from xlapy.device import A100, H100
from xlapy.program import SET_BRANCH, SET_LOOP_CONDITION
from xlapy.runtime.backends import Cpu, Cuda
from xlapy.testing.programs import programs

sys.path.append(str(ROOT / "benchmarks"))
from operations import OPERATIONS
from workloads import WORKLOADS

needs_toolkit = pytest.mark.skipif(find_spec("numba_cuda") is None, reason="needs the cuda extra")
for_each_gpu = pytest.mark.parametrize(
    "device", [A100, H100], ids=lambda device: device.architecture
)

EVERY_SCHEDULE = (
    "bias_gelu softmax_4k column_sum transpose_add rope cross_entropy_fwd_bwd dequant_int4_m1 gemm_bias_gelu "
    "lstm_scan sort_large cumsum_large gather_large segment_sum_large"
)


def kernels_of(program, device):
    return dict.fromkeys(xlapy.compile(program, "sim", xlapy.Options(device=device)).kernels)


@pytest.mark.slow
@needs_toolkit
@for_each_gpu
def test_every_schedule_builds_a_cubin(device):
    texts = [(WORKLOADS | OPERATIONS)[name].hlo("gpu") for name in EVERY_SCHEDULE.split()]
    for kernel in (
        SET_BRANCH,
        SET_LOOP_CONDITION,
        *(k for text in texts for k in kernels_of(text, device)),
    ):
        assert Cuda().build(kernel, device.architecture).startswith(b"\x7fELF")


@needs_toolkit
@for_each_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
def test_a_product_too_large_for_32_bit_indices_builds(device, dtype):
    x, y = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(70_000, 40_000), (32_768, 40_000)])
    (kernel,) = kernels_of(lowered(lambda x, y: jnp.einsum("mk,nk->mn", x, y), x, y), device)
    assert "block = s64(" in kernel.source
    assert Cuda().build(kernel, device.architecture).startswith(b"\x7fELF")


@needs_toolkit
@for_each_gpu
@settings(max_examples=15)
@given(programs())
def test_random_programs_build(device, program):
    for kernel in kernels_of(program[0], device):
        assert Cuda().build(kernel, device.architecture).startswith(b"\x7fELF")


@needs_toolkit
@pytest.mark.parametrize("name", ["bias_gelu", "softmax_4k", "rope", "residual_rmsnorm"])
def test_the_machine_code_moves_16_bytes_at_a_time_and_stays_in_f32_registers(name):
    from xlapy.codegen.cuda.build import build

    (kernel,) = kernels_of(WORKLOADS[name].hlo("gpu"), H100)
    ptx = build(kernel, "sm_90a", "ptx").decode()
    accesses = re.findall(r"\b(?:ld|st)\.global\S*", ptx)
    assert accesses
    assert all(access.endswith(".v4.b32") for access in accesses)
    assert not re.search(r"\.f64|\.local|div\.[su]", ptx)
    assert ("shfl.sync" in ptx) == kernel.name.startswith("row")


@pytest.mark.skipif("x86" not in Cpu().target(), reason="runs code for older x86 processors")
@pytest.mark.parametrize("processor", ["x86-64 +sse2", "haswell +avx2,+fma,+f16c"])
def test_processors_with_fewer_features_give_the_same_results(processor, monkeypatch):
    triple = Cpu().target().split()[0]
    monkeypatch.setattr(Cpu, "target", lambda self: f"{triple} {processor}")
    x, y = whole(37, 50, dtype=np.float16), whole(50, 41)
    check(
        lowered(lambda x, y: jnp.tanh(jnp.floor(x @ y / 64)).astype(x.dtype).max(0), x, y),
        x,
        y,
        backend="cpu",
        tolerance=1e-3,
    )


@needs_toolkit
def test_one_process_builds_for_a_gpu_before_and_after_the_cpu(tmp_path):
    script = """if True:
    import pathlib, sys, xlapy, xlapy.explain
    text = pathlib.Path(sys.argv[1]).read_text()
    (kernel,) = xlapy.explain.explain(text).kernels
    print(kernel.ptx().count("shfl"), xlapy.compile(text, "cpu").backend, kernel.ptx().count("shfl"))
    """
    printed = python("-c", script, ROOT / "examples/softmax.hlo", XLAPY_CACHE_DIR=tmp_path)
    before, _, after = printed.split()
    assert before == after != "0"
