"""The examples work, and the benchmarks' NumPy programs compile as their HLO does."""

import sys

import jax
import numpy as np
import pytest
from numpy_cases import traced
from support import ROOT, normal

import xlapy

sys.path += [str(ROOT / "examples"), str(ROOT / "benchmarks")]
import gpt2
import train_transformer
from numpy_twins import TWINS
from workloads import WORKLOADS


def small_gpt2(width=8, vocabulary=50):
    def layer(*dims, seed):
        return {"weight": normal(*dims, seed=seed), "bias": normal(dims[-1], seed=seed) / 9}

    def block(n):
        attention = {
            "c_attn": layer(width, 3 * width, seed=n),
            "c_proj": layer(width, width, seed=n),
        }
        mlp = {"c_fc": layer(width, 4 * width, seed=n), "c_proj": layer(4 * width, width, seed=n)}
        return {
            "ln_1": layer(width, seed=n),
            "ln_2": layer(width, seed=9 + n),
            "attn": attention,
            "mlp": mlp,
        }

    tables = {"wte": layer(vocabulary, width, seed=0), "wpe": layer(16, width, seed=0)}
    return tables | {"h": {"0": block(0), "1": block(1)}, "ln_f": layer(width, seed=5)}


def test_gpt2_with_a_compiled_cache_generates_what_numpy_does_without_one():
    params, tokens = small_gpt2(), [3, 14, 15]
    step = traced(gpt2.next_token, donate_argnames="cache")
    got = list(gpt2.generate(step, params, 2, tokens, 8))
    for _ in range(8):
        tokens += gpt2.generate(gpt2.next_token, params, 2, tokens, 1)
    assert got == tokens[3:]
    assert len(set(got)) > 2


def test_the_transformers_loss_falls(monkeypatch):
    for name, value in {"LAYERS": 1, "LENGTH": 2, "BATCH": 16, "WIDTH": 16, "RATE": 0.03}.items():
        monkeypatch.setattr(train_transformer, name, value)
    losses = [float(loss) for _, loss in train_transformer.train(30, "interpreter")]
    assert np.mean(losses[-3:]) < losses[0] / 4


@pytest.mark.parametrize("name", ["cross_entropy_fwd_bwd", "attn_causal_d64"])
def test_a_workload_in_numpy_has_the_kernels_of_its_hlo(name):
    workload = WORKLOADS[name]
    arguments = jax.tree.map(
        lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), workload.abstract_inputs("gpu")
    )
    ours = traced(TWINS[workload.fn], "sim", check_indices=False).executable(*arguments).kernels
    theirs = xlapy.compile(workload.hlo("gpu"), "sim").kernels
    assert [k.seconds for k in ours] == pytest.approx([k.seconds for k in theirs], rel=0.01)


def test_a_causal_mask_that_numpy_made_takes_no_memory():
    mask = np.triu(np.full((256, 256), -np.inf, np.float32), 1)

    def masked(x):
        return np.where(np.tri(256, k=3, dtype=bool), x, mask).argmax(0) + np.arange(9, 521, 2)

    function, x = traced(masked, "sim"), normal(256, 256)
    assert not function.executable(x).program.constants
    np.testing.assert_array_equal(function(x), masked(x))
