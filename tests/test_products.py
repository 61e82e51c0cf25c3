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
from support import (
    HAS_GPU,
    assert_same,
    hlo,
    lowered,
    module_of,
    prefer_dots,
    preferring,
    run,
    run_on_xla,
    whole,
)

import xlapy
from xlapy.device import A100, H100
from xlapy.hlo.shape import flatten
from xlapy.passes import prepare_operands
from xlapy.passes.sparse_dot import prune, sparse_dot
from xlapy.runtime.backends import Cuda

BF16 = ml_dtypes.bfloat16
SIZES = st.sampled_from([64, 128, 16, 72, 2, 5, 33, 136, 256, 300])
KINDS = {"bf16": BF16, "tf32": np.float32, "f32": np.float32, "f64": np.float64, "s8": np.int8}
TYPES = st.sampled_from([BF16, np.float32, np.float16, ml_dtypes.float8_e4m3fn])


@pytest.fixture(params=["sim", "sim-sm_80", *["cuda", "cuda-sm_80"] * HAS_GPU], scope="module")
def check(request):
    """Compares a function with the interpreter. It is planned for a small GPU, for large tiles."""
    backend, _, older = request.param.partition("-")

    def compare(function, *arrays, processors=1, tf32=True, only="dot"):
        device = replace(A100 if older else H100, processors=processors)
        if backend == "cuda" and not older:
            device = replace(Cuda().device(), processors=processors)
        with jax.enable_x64():
            text = function if isinstance(function, str) else lowered(function, *arrays)
        options = xlapy.Options(tf32=tf32, device=device, cost_model=prefer_dots)
        with preferring(only), pytest.MonkeyPatch.context() as patch:
            if older:  # Without its "a", a Hopper runs the code of other GPUs.
                patch.setattr(Cuda, "target", lambda self: self.device().architecture.rstrip("a"))
            executable = xlapy.compile(text, backend, options)
        got = [np.asarray(x) for x in flatten(executable(*arrays))]
        assert_same(got, run(text, *arrays, backend="interpreter"))
        return executable.kernels

    return compare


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
@pytest.mark.parametrize("m, n", [(136, 264), (24, 128)])
def test_a_pipeline_that_goes_round_its_ring(check, kind, spelling, m, n):
    sizes = {"m": m, "n": n, "k": 13 * 64 // np.dtype(KINDS[kind]).itemsize}
    x, y = (whole(*map(sizes.get, axes), dtype=KINDS[kind]) for axes in spelling.split(","))
    product = partial(jnp.einsum, f"{spelling}->mn", preferred_element_type={"s8": "i4"}.get(kind))
    (kernel,) = check(lambda x, y: product(x, y), x, y, tf32=kind == "tf32")
    assert kernel.source.count("store(ring") <= 4 - 2 * (spelling[1] + spelling[4]).count("k")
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
    assert "copy_box" in executable.kernels[-1].source
    assert "store(ring" not in executable.kernels[-1].source


def test_an_epilogue_with_two_outputs_and_a_transpose_is_in_the_kernel(check):
    def layer(x, w, bias):
        y = x @ w + bias
        return y, jax.nn.relu(y).reshape(2, 64, 2, 64).transpose(0, 2, 1, 3)

    arrays = whole(128, 96, dtype=BF16), whole(96, 128, dtype=BF16), whole(128, dtype=BF16)
    assert schedules(check(layer, *arrays)) == ["dot"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows, schedule", [(1, "skinny"), (16, "skinny"), (40, "dot")])
def test_quantised_weights_are_never_written_out(check, dtype, transposed, rows, schedule):
    def layer(x, quantised, scales, zeros):
        quantised = quantised.T if transposed else quantised
        groups = quantised.astype(BF16).reshape(4, 96, 128) - zeros[:, None]
        return x @ (groups * scales[:, None]).reshape(384, 128)

    weights = whole(*(384, 128)[:: -1 if transposed else 1], dtype=int, low=0, high=256).astype(
        dtype
    )
    tables = whole(4, 128, dtype=BF16), whole(4, 128, dtype=BF16)[::-1]
    kernels = check(layer, whole(rows, 384, dtype=BF16), weights, *tables, only=schedule)
    assert schedules(kernels) == [schedule]


@pytest.mark.parametrize("schedule", ["skinny", "dot"])
def test_the_group_of_a_scale_is_found_through_a_transpose_a_broadcast_and_a_bitcast(
    check, schedule
):
    text = hlo("""
        x = bf16[8,256] parameter(0); w = s8[256,64] parameter(1); s = bf16[64,4] parameter(2)
        t = bf16[4,64] transpose(s), dimensions={1,0}
        b = bf16[4,64,64] broadcast(t), dimensions={0,2}
        scales = bf16[256,64] bitcast(b); c = bf16[256,64] convert(w)
        m = bf16[256,64] multiply(c, scales)
        ROOT d = f32[8,64] dot(x, m), lhs_contracting_dims={1}, rhs_contracting_dims={0}""")
    arrays = whole(8, 256, dtype=BF16), whole(256, 64, dtype=np.int8), whole(64, 4, dtype=BF16)
    assert schedules(check(text, *arrays, only=schedule)) == [schedule]


@settings(max_examples=15)
@given(data=st.data())
def test_any_skinny_product(check, data):
    few, many = (
        data.draw(st.sampled_from([1, 2, 5, 8, 16])),
        data.draw(SIZES.filter(lambda n: n > 15)),
    )
    m, n = data.draw(st.permutations([few, many]))
    sizes = {"b": data.draw(st.integers(1, 2)), "m": m, "n": n, "k": data.draw(SIZES) * 3}
    left, right, result = ("".join(data.draw(st.permutations(s))) for s in ("bmk", "bkn", "bmn"))
    dtype = data.draw(TYPES | st.just(np.int8))
    x, y = (whole(*map(sizes.get, axes), dtype=dtype) for axes in (left, right))
    wide = "i4" if dtype is np.int8 else "f4"
    product = partial(jnp.einsum, f"{left},{right}->{result}", preferred_element_type=wide)
    note(f"{left},{right}->{result} {sizes}")
    assert "skinny" in schedules(check(lambda x, y: product(x, y), x, y, only="skinny"))


@pytest.mark.parametrize("m, k, n", [(264, 640, 136), (8, 48, 64), (128, 272, 24)])
def test_a_sparse_dot_is_the_dense_one_of_the_pruned_matrix(check, request, m, k, n):
    dense, rhs = whole(m, k, dtype=BF16), whole(k, n, dtype=BF16)
    values, metadata = prune(dense)
    text = str(module_of(sparse_dot, values, metadata, rhs))
    order = np.argsort(-abs(dense.reshape(-1, 4).astype(float)), kind="stable")
    np.put_along_axis(dense.reshape(-1, 4), order[:, 2:], 0, 1)
    expected = (dense.astype(float) @ rhs.astype(float)).astype(BF16)
    assert_same(run_on_xla(text, values, metadata, rhs), [expected])
    kernels = check(text, values, metadata, rhs, only="dot")
    assert ("metadata=" in kernels[-1].source) == ("sm_80" not in request.node.name)


def test_a_composite_means_what_its_body_says():
    arrays = *prune(whole(16, 32, dtype=BF16)), whole(32, 8, dtype=BF16)
    text = str(module_of(sparse_dot, *arrays))
    assert "is_composite=true, frontend_attributes={composite" in text
    for variant in text, text.replace("direction=EQ", "direction=NE"):
        module = xlapy.compile(variant, "sim").module
        assert ("densify" in str(module)) == (variant == text)
        for program in variant, str(module):
            assert_same(run(program, *arrays, backend="cpu"), run_on_xla(variant, *arrays))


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
    x, y = whole(16, 4096, dtype=BF16), whole(4096, 64, dtype=BF16)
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
