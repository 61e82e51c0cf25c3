"""What fusion decides, why, and what the kernels then look like."""

import re
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    ROOT,
    assert_same,
    check,
    lowered,
    module_of,
    normal,
    on_compiled_backends,
    run,
    whole,
)

import xlapy
from xlapy.device import H100
from xlapy.hlo import builder
from xlapy.passes.fusion.cost_model import estimate

sys.path.append(str(ROOT / "benchmarks"))
from workloads import WORKLOADS


def planned(function, *shapes, **options):
    """An executable for arrays that need not exist."""
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return xlapy.compile(lowered(function, *arguments), "sim", xlapy.Options(**options))


def code(executable):
    return "\n".join(re.sub("#.*", "", kernel.source) for kernel in executable.kernels)


@pytest.mark.parametrize(
    ("name", "schedules"),
    [
        ("bias_gelu", ["loop"]),
        ("rope", ["loop"]),
        ("softmax_4k", ["row"]),
        ("layernorm_fwd", ["row"]),
        ("residual_rmsnorm", ["row"]),
        ("transpose_add", ["transpose"]),
        ("column_sum", ["column", "row"]),
    ],
)
def test_memory_bound_programs_touch_each_byte_once_in_whole_vectors(name, schedules):
    workload = WORKLOADS[name]
    kernels = xlapy.compile(workload.hlo("gpu"), "sim").kernels
    assert [kernel.name.split("_")[0] for kernel in kernels] == schedules
    assert "aligned=8" in kernels[0].source
    assert "s32(cuda.blockIdx.x)" in kernels[0].source
    floor = workload.min_bytes("gpu") / H100.memory_bandwidth
    assert sum(kernel.seconds for kernel in kernels) < 1.3 * floor


@on_compiled_backends
@pytest.mark.parametrize("dims", [(3, 5), (9, 1025), (2, 20_000), (130, 64), (4, 7, 96)])
@pytest.mark.parametrize("axis", [-1, -2])
def test_softmax_along_any_axis_of_any_size(backend, dims, axis):
    x = normal(*dims)
    check(lowered(lambda x: jax.nn.softmax(x, axis), x), x, backend=backend, tolerance=2e-6)


def test_a_reshape_and_its_inverse_leave_no_division():
    def there_and_back(x, y):
        return (jnp.tanh(x.reshape(35, 48, 9)) * y.reshape(35, 48, 9)).reshape(126, 120) + 1

    executable = planned(there_and_back, (126, 120), (126, 120))
    assert len(executable.kernels) == 1
    assert not re.search("//|%", code(executable))


def test_indices_are_64_bits_wide_only_where_they_must_be():
    assert "s64" not in code(planned(lambda x: x + 1, (2**30,)))
    assert "block = s64" in code(planned(lambda x: x + 1, (3, 2**30)))


def test_siblings_read_their_input_once():
    executable = planned(lambda x: (x.sum(1), x.max(1), x * 2), (4096, 1024))
    assert code(executable).count("load(x") == len(executable.kernels) == 1
    assert any(d.kind == "multi-output" and d.fused for d in executable.decisions)


def test_an_expensive_producer_is_not_recomputed_and_the_decision_has_both_costs():
    executable = planned(lambda v, x: x * jnp.sin(jnp.cos(jnp.tan(v))), (4096,), (4096, 4096))
    assert len(executable.kernels) == 2
    (refusal,) = (d for d in executable.decisions if not d.fused and d.kind == "producer")
    assert refusal.fused_seconds > refusal.unfused_seconds > 0
    assert "slower" in str(refusal)
    assert all(
        d.fused_seconds <= d.unfused_seconds and d.reason for d in executable.decisions if d.fused
    )


def test_kernels_are_not_merged_around_a_third():
    x = whole(64, 64)
    executable = check(lowered(lambda x: (x * 2, jnp.sort(x * 2) + x), x), x)
    assert any("third kernel" in d.reason for d in executable.decisions)


def test_the_cost_model_the_device_the_worklist_and_the_fuel_steer_fusion():
    def count(**options):
        return len(planned(lambda x: jnp.tanh(jnp.exp(-x)), (1024,), **options).kernels)

    assert count() == 1
    assert count(cost_model=lambda work, device: work.flops**3) == 3
    assert count(cost_model=estimate) == 1
    assert count(worklist=lambda computation: []) == 3
    assert [count(fusion_fuel=n) for n in range(3)] == [3, 2, 1]
    slow_launches = replace(H100, launch_cost=1.0)
    assert (
        len(
            planned(
                lambda v, x: x * jnp.tan(v), (4096,), (4096, 4096), device=slow_launches
            ).kernels
        )
        == 1
    )


def test_equal_layers_share_their_kernels():
    def layers(x):
        for _ in range(4):
            x = jnp.sort(jnp.tanh(x))
        return x

    kernels = planned(layers, (64, 64)).kernels
    assert len(kernels) == 8
    assert len(set(kernels)) <= 3  # The sort, and tanh in and out of place.


@on_compiled_backends
@pytest.mark.parametrize("dims", [(67, 130), (128, 64), (3, 40, 24)])
def test_transposes_with_ragged_edges(backend, dims):
    x, y = whole(*dims), whole(*dims[::-1], dtype=jnp.bfloat16)
    check(
        module_of(
            lambda x, y: (
                builder.convert(builder.transpose(x, range(len(dims))[::-1]), y.array.dtype) + y
            ),
            x,
            y,
        ),
        x,
        y,
        backend=backend,
    )


@on_compiled_backends
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 300, 70), (37, 65, 41), (64, 9000, 16), (130, 33, 1)]
)
@pytest.mark.parametrize("spec", ["mk,kn->mn", "km,nk->mn"])
def test_products_against_numpy(backend, m, k, n, spec):
    sizes = {"m": m, "k": k, "n": n}
    a, b = (whole(*(sizes[c] for c in side)) for side in spec[:5].split(","))
    text = lowered(lambda a, b: jnp.einsum(spec, a, b) + 1, a, b)
    assert_same(run(text, a, b, backend=backend), [np.einsum(spec, a, b) + 1])


@on_compiled_backends
def test_packed_weights_are_dequantised_inside_the_product(backend):
    x, q, scales = whole(1, 256), whole(256, 96, dtype=jnp.int4), whole(4, 96)
    text = lowered(
        lambda x, q, s: x @ (q.astype(x.dtype).reshape(4, 64, 96) * s[:, None]).reshape(256, 96),
        x,
        q,
        scales,
    )
    assert check(text, x, q, scales, backend=backend).program.temporary_bytes == 0
