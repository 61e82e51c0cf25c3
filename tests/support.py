"""What many test files share: the backends, the oracles and a few ways to make modules."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import xlapy
from xlapy.hlo import builder
from xlapy.hlo.graph import Module
from xlapy.hlo.shape import Shape, flatten
from xlapy.passes.fusion.cost_model import estimate
from xlapy.passes.fusion.planner import Planner
from xlapy.runtime.backends import get_backend

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
HAS_GPU = get_backend(None).name == "cuda"
COMPILED = ["sim", "cpu", *["cuda"] * HAS_GPU]

on_compiled_backends = pytest.mark.parametrize("backend", COMPILED)
on_gpus = pytest.mark.parametrize("backend", ["sim", *["cuda"] * HAS_GPU])
on_all_backends = pytest.mark.parametrize("backend", ["interpreter", *COMPILED])
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the outside corpus is not here")

COMBINERS = """
add { a = s32[] parameter(0) b = s32[] parameter(1) c = s32[] add(a, b) }
add_f32 { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] add(a, b) }
max_f32 { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] maximum(a, b) }
"""


def hlo(body, header="", before=""):
    """A module whose entry has the given instructions, separated by semicolons or lines."""
    lines = body.replace(";", "\n")
    return f"HloModule test{header}\n{COMBINERS}{before}\nENTRY main {{\n{lines}\n}}"


def module_of(function, *arrays):
    shapes = [Shape(xlapy.hlo.element_type.BY_NUMPY[x.dtype], x.shape) for x in arrays]
    return Module("test", builder.build("main", shapes, function))


def lowered(function, *arguments, platform="cpu", **jit):
    """The HLO text that JAX makes of a function."""
    import jax

    traced = jax.jit(function, keep_unused=True, **jit).trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text(dialect="hlo")


def run(program, *arguments, backend="sim", **options):
    """The arrays of the result, on the host."""
    executable = xlapy.compile(program, backend, xlapy.Options(**options))
    return [np.asarray(x) for x in flatten(executable(*arguments))]


def run_on_xla(text, *arguments):
    import jax
    from jaxlib import _hlo, _jax, xla_client

    with jax.enable_x64():
        device = jax.devices("cpu")[0]
        mlir = _jax.mlir.hlo_to_stablehlo(
            _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
        )
        executable = device.client.compile_and_load(mlir, [device], xla_client.CompileOptions())
        return [np.asarray(x) for x in executable.execute([jax.device_put(x) for x in arguments])]


def prefer_dots(work, device):
    """A cost model that takes the dot schedule for products too small to deserve it."""
    return estimate(work, device) / (1 + 9 * bool(work.shared_bytes))


def preferring(schedule):
    """Within this, a plan of the schedule wins wherever there is one."""
    ranked = Planner.ranked

    def rank(*arguments, **keywords):
        return sorted(ranked(*arguments, **keywords), key=lambda e: e.plan.schedule != schedule)

    return mock.patch.object(Planner, "ranked", rank)


def assert_same(got, expected, tolerance=0.0):
    """Equal types, shapes and values, within `tolerance` times the largest. NaN equals NaN."""
    for a, b in zip(got, map(np.asarray, expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            with np.errstate(invalid="ignore"):  # A signalling NaN.
                a, b = (x.astype(complex if b.dtype.kind == "c" else float) for x in (a, b))
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def check(program, *arguments, backend="sim", tolerance=0.0, **options):
    """Compares a backend with the interpreter, and returns the executable."""
    executable = xlapy.compile(program, backend, xlapy.Options(**options))
    got = [np.asarray(x) for x in flatten(executable(*arguments))]
    assert_same(got, run(program, *arguments, backend="interpreter"), tolerance)
    return executable


def normal(*dims, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *dims]).standard_normal(dims).astype(dtype)


def whole(*dims, dtype=np.float32, low=-4, high=5):
    """Small integers, whose sums and products are exact in any order."""
    return np.random.default_rng(dims).integers(low, high, dims).astype(dtype)


def python(*arguments, **environment):
    """Runs a new interpreter, and returns what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in environment.items()}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
