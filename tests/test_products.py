"""Dots and convolutions on tensor cores. Whole numbers make every order of summing exact."""

from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support import HAS_GPU, assert_same, lowered, prefer_dots, run, whole

import xlapy
from xlapy.device import A100, H100
from xlapy.hlo.shape import flatten
from xlapy.passes import prepare_operands
from xlapy.runtime.backends import Cuda

BF16 = ml_dtypes.bfloat16
SIZES = st.sampled_from([64, 128, 16, 72, 2, 5, 33, 136, 256, 300])
KINDS = {"bf16": BF16, "tf32": np.float32, "f32": np.float32, "f64": np.float64, "s8": np.int8}
TYPES = st.sampled_from([BF16, np.float32, np.float16, ml_dtypes.float8_e4m3fn])


@pytest.fixture(params=["sim", "sim-sm_80", *["cuda", "cuda-sm_80"] * HAS_GPU], scope="module")
def check(request):
    """Compares a function with the interpreter. It is planned for a small GPU, for large tiles."""
    backend, _, older = request.param.partition("-")

    def compare(function, *arrays, processors=1, tf32=True):
        device = replace(A100 if older else H100, processors=processors)
        if backend == "cuda" and not older:
            device = replace(Cuda().device(), processors=processors)
        with jax.enable_x64():
            text = lowered(function, *arrays)
        options = xlapy.Options(tf32=tf32, device=device, cost_model=prefer_dots)
        executable = xlapy.compile(text, backend, options)
        got = [np.asarray(x) for x in flatten(executable(*arrays))]
        assert_same(got, run(text, *arrays, backend="interpreter"))
        return executable.kernels

    with pytest.MonkeyPatch.context() as patch:
        if older and HAS_GPU:  # Without its "a", a Hopper runs the code of other GPUs.
            patch.setattr(Cuda, "target", lambda self: self.device().architecture.rstrip("a"))
        yield compare


def schedules(kernels):
    return [kernel.name.partition("_")[0] for kernel in kernels]


@settings(max_examples=25)
@given(data=st.data())
def test_any_layout_size_and_type(check, data):
    sizes = {axis: data.draw(SIZES) for axis in "mnk"} | {"b": data.draw(st.integers(1, 2))}
    left, right, result = ("".join(data.draw(st.permutations(s))) for s in ("bmk", "bkn", "bmn"))
    dtype, wide = data.draw(TYPES), data.draw(st.sampled_from([np.float32, BF16]))
    x, y = (whole(*map(sizes.get, axes), dtype=dtype) for axes in (left, right))
    note(f"{left},{right}->{result} {sizes}")
    check(
        lambda x, y: jnp.einsum(
            f"{left},{right}->{result}", x, y, preferred_element_type="f4"
        ).astype(wide),
        x,
        y,
        processors=data.draw(st.sampled_from([1, 8, 132])),
        tf32=data.draw(st.booleans()),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spelling", ["mk,kn", "mk,nk", "km,kn", "km,nk"])
@pytest.mark.parametrize("m, n", [(136, 264), (16, 128)])
def test_a_pipeline_that_goes_round_its_ring(check, kind, spelling, m, n):
    sizes = {"m": m, "n": n, "k": 13 * 64 // np.dtype(KINDS[kind]).itemsize}
    x, y = (whole(*map(sizes.get, axes), dtype=KINDS[kind]) for axes in spelling.split(","))
    product = partial(jnp.einsum, f"{spelling}->mn", preferred_element_type={"s8": "i4"}.get(kind))
    (kernel,) = check(lambda x, y: product(x, y), x, y, tf32=kind == "tf32")
    assert kernel.source.count("copy_async(") >= 2 * (spelling[1] + spelling[4]).count("k")
    assert ("fma_lanes" if kind in ("f32", "f64") else "start_product") in kernel.source


@pytest.mark.parametrize("dtype", [BF16, np.float32, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("spelling", ["mk,kn", "km,kn", "km,nk"])
def test_awkward_operands_of_a_large_product_are_prepared(check, dtype, spelling):
    sizes = {"m": 301, "n": 259, "k": 227}
    x, y = (whole(*map(sizes.get, axes), dtype=dtype) for axes in spelling.split(","))
    product = partial(jnp.einsum, f"{spelling}->mn", preferred_element_type="f4")
    assert schedules(check(lambda x, y: product(x, y), x, y))[-1] == "dot"
    large = (jax.ShapeDtypeStruct([16 * n + 1 for n in z.shape], dtype) for z in (x, y))
    executable = xlapy.compile(lowered(lambda x, y: product(x, y), *large), "sim")
    assert "copy_async" in executable.kernels[-1].source
    assert "store(ring" not in executable.kernels[-1].source


def test_an_epilogue_with_two_outputs_and_a_transpose_is_in_the_kernel(check):
    def layer(x, w, bias):
        y = x @ w + bias
        return y, jax.nn.relu(y).reshape(2, 64, 2, 64).transpose(0, 2, 1, 3)

    arrays = whole(128, 96, dtype=BF16), whole(96, 128, dtype=BF16), whole(128, dtype=BF16)
    assert schedules(check(layer, *arrays)) == ["dot"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4])
@pytest.mark.parametrize("transposed", [False, True])
def test_quantised_weights_are_never_written_out(check, dtype, transposed):
    def layer(x, quantised, scales, zeros):
        quantised = quantised.T if transposed else quantised
        groups = quantised.astype(BF16).reshape(4, 96, 128) - zeros[:, None]
        return x @ (groups * scales[:, None]).reshape(384, 128)

    weights = abs(whole(*(384, 128)[:: -1 if transposed else 1])).astype(dtype)
    tables = whole(4, 128, dtype=BF16), whole(4, 128, dtype=BF16)[::-1]
    assert schedules(check(layer, whole(16, 384, dtype=BF16), weights, *tables)) == ["dot"]


@pytest.mark.parametrize(
    "prologue",
    [
        lambda x, i: x.at[i].add(1),
        lambda x, i: x[i],
        lambda x, i: x - x.max(1, keepdims=True),
        lambda x, i: jnp.concatenate([x[:, 24:], -x[:, :24]], 1),
        lambda x, i: jax.lax.dynamic_slice(jnp.pad(x, 3), (i[0], i[1]), x.shape),
        lambda x, i: jnp.sort(x)[::-1, ::-1],
    ],
    ids=["scatter", "gather", "reduce", "concatenate", "dynamic-slice", "sort"],
)
def test_an_operand_may_come_from_any_op(check, prologue):
    arrays = whole(80, 72, dtype=BF16), whole(72, 64, dtype=BF16), abs(whole(80, dtype=np.int32))
    assert schedules(check(lambda x, w, i: prologue(x, i) @ w, *arrays))[-1] == "dot"


def test_a_long_sweep_with_few_results_is_split(check):
    x, y = whole(16, 2048, dtype=BF16), whole(2048, 64, dtype=BF16)
    kernels = check(lambda x, y: jax.nn.relu(x @ y), x, y, processors=132)
    assert len(kernels) == 2
    assert kernels[0].name.startswith("dot")
    assert kernels[0].blocks > 4


def with_gradients(layout, stride, groups=1):
    def convolve(x, w):
        strides = stride, stride
        return jax.lax.conv_general_dilated(x, w, strides, "SAME", None, None, layout, groups)

    def both_ways(x, w):
        y, pullback = jax.vjp(convolve, x, w)
        return y, *pullback(jnp.sign(y))

    return both_ways


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_its_gradients_are_implicit_products(check, layout, stride):
    x = whole(*map({"N": 2, "H": 10, "W": 8, "C": 16}.get, layout[0]), dtype=BF16)
    w = whole(*map({"H": 3, "W": 3, "I": 16, "O": 32}.get, layout[1]), dtype=BF16)
    assert schedules(check(with_gradients(layout, stride), x, w)).count("dot") == 3


@settings(max_examples=10)
@given(data=st.data())
def test_prepared_convolutions_in_any_layout(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    layout = tuple("".join(data.draw(st.permutations(s))) for s in ("NCHW", "OIHW", "NCHW"))
    groups, taps, stride, dtype = draw(1, 1, 2), draw(1, 2, 3), draw(1, 2), draw(BF16, np.float32)
    inputs, outputs = draw(1, 3, 8, 9), draw(2, 5, 8, 11)
    image = {"N": draw(1, 3, 4), "C": groups * inputs, "H": 5, "W": 6}
    kernel = {"O": groups * outputs, "I": inputs, "H": taps, "W": taps}
    x, w = (
        whole(*map(s.get, axes), dtype=dtype)
        for s, axes in zip((image, kernel), layout[:2], strict=True)
    )
    text = lowered(with_gradients(layout, stride, groups), x, w)
    with mock.patch.multiple(prepare_operands, FEWEST_TERMS=0, FEWEST_USES=2, PANEL=3):
        got = run(text, x, w, tf32=True, cost_model=prefer_dots)
    assert_same(got, run(text, x, w, backend="interpreter"))


@pytest.mark.parametrize("dilation", [(1, 1), (2, 1)])
@pytest.mark.parametrize("dtype", [BF16, np.float32, np.int8])
@pytest.mark.parametrize("features", [24, 128])
def test_a_convolution_that_is_packed_for_a_cpu(dilation, dtype, features):
    def convolve(x, w):
        padding, layout = [(2, 1), (-1, 3)], ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (2, 1), padding, dilation, None, layout)

    arrays = whole(2, 9, 7, 5, dtype=dtype), whole(3, 2, 5, features, dtype=dtype)
    text = lowered(convolve, *arrays)
    assert_same(*(run(text, *arrays, backend=backend) for backend in ("cpu", "interpreter")))


def test_what_lies_past_a_ragged_edge_reaches_no_result(check):
    x, y = whole(70, 128, dtype=BF16), whole(128, 80, dtype=BF16)
    x[:, 100:], y[100:], x[3, 5], y[7, 9] = np.nan, np.inf, np.nan, np.inf
    assert schedules(check(lambda x, y: x[:, :100] @ y[:100], x, y)) == ["dot"]


@pytest.mark.parametrize("backend", ["sim", *["cuda"] * HAS_GPU])
def test_f32_keeps_its_accuracy_unless_tf32_is_allowed(backend):
    x, y = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    text, exact = lowered(jnp.matmul, x, y), x.astype(float) @ y
    full, rough = (
        np.linalg.norm(run(text, x, y, backend=backend, tf32=tf32)[0] - exact)
        / np.linalg.norm(exact)
        for tf32 in (False, True)
    )
    assert full < 1e-6 < rough < 2**-10
