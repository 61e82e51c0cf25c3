"""Reductions whose rows are long, misaligned or summed both ways, each in one pass."""

from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import HAS_GPU, check, lowered, normal, whole

from xlapy.device import H100
from xlapy.passes.fusion.planner import Planner

BF16 = ml_dtypes.bfloat16

on_gpus = pytest.mark.parametrize("backend", ["sim", *["cuda"] * HAS_GPU])


def plans(wanted, function, *arrays, backend, tolerance=1e-5, processors=132):
    """Checks a function under plans for which `wanted` holds, wherever there is one."""
    price = Planner.price

    def biased(planner, region, plan):
        estimate = price(planner, region, plan)
        return replace(estimate, seconds=estimate.seconds / (1 + 9 * bool(wanted(plan))))

    device = replace(H100, processors=processors)
    with mock.patch.object(Planner, "price", biased):
        text = lowered(function, *arrays)
        module = check(text, *arrays, backend=backend, tolerance=tolerance, device=device).module
    return [x.op.plan for x in module.entry.post_order() if x.op.opcode == "fusion"]


def has(**fields):
    return lambda plan: all(getattr(plan, name, None) == value for name, value in fields.items())


@on_gpus
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (BF16, 1e-2)])
@pytest.mark.parametrize(
    "length, wanted",
    [
        (301, has(is_skewed=True)),
        (17_001, has(is_skewed=True, is_held=False, cluster=1)),
        (20_477, has(is_skewed=True, is_held=True)),
        (17_000, has(is_held=True)),
        (40_000, has(cluster=8)),
        (33_333, has(cluster=8, is_skewed=True)),
    ],
)
def test_a_long_or_misaligned_row_is_one_kernel(backend, length, wanted, dtype, tolerance):
    def loss_and_gradient(logits, gain, labels):
        def loss(x):
            return jnp.take_along_axis(jax.nn.log_softmax((x * gain).astype("f4")), labels, 1)

        losses, pullback = jax.vjp(loss, logits)
        return losses, *pullback(jnp.ones_like(losses))

    labels = np.array([0, length - 1, 7, 8, 9, length // 2, 1, 2, 3], np.int32)[:, None]
    arrays = normal(9, length, dtype=dtype), normal(length, dtype=dtype), labels
    (plan,) = plans(wanted, loss_and_gradient, *arrays, backend=backend, tolerance=tolerance)
    assert wanted(plan)


@on_gpus
def test_a_cluster_combines_any_totals(backend):
    x = whole(16, 16_384)
    found = plans(has(cluster=8), lambda x: (x.argmax(1), (x > 3).any(1)), x, backend=backend)
    assert all(plan.cluster == 8 for plan in found)


@on_gpus
@pytest.mark.parametrize("rows, length", [(512, 256), (515, 200)])
@pytest.mark.parametrize("stages", [1, 2])
def test_rows_and_columns_are_reduced_in_one_pass(backend, rows, length, stages):
    def both(x, y):
        for _ in range(stages):
            x = x - (x * y).max(1, keepdims=True)
        return x, (x * y).sum(0), y.max(0)

    def takes_turns(plan):
        return getattr(plan, "turns", 1) > 1

    arrays = whole(rows, length), whole(rows, length)[::-1]
    found = plans(takes_turns, both, *arrays, backend=backend, tolerance=0, processors=4)
    assert sum(map(takes_turns, found)) == 1


@on_gpus
def test_all_pairs_with_a_short_inner_axis(backend):
    def forces(x):
        offsets = x[None] - x[:, None]
        return (offsets * jax.lax.rsqrt((offsets**2).sum(-1, keepdims=True) + 1)).sum(1)

    (plan,) = plans(has(width=12), forces, normal(300, 3), backend=backend)
    assert plan.width == 12


@on_gpus
@pytest.mark.parametrize("axes", [1, (0, 2), (1, 2)])
def test_a_softmax_over_a_middle_axis_or_several(backend, axes):
    x = normal(24, 50, 40)
    assert len(plans(has(), lambda x: jax.nn.softmax(x, axes), x, backend=backend)) == 1
