"""Ops that have their own schedule or an expansion, as JAX exports them, against XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import solve_triangular
from support import (
    assert_same,
    check,
    hlo,
    lowered,
    normal,
    on_all_backends,
    on_compiled_backends,
    run,
    run_on_xla,
    whole,
)

import xlapy


def agrees(function, *arguments, backend, tolerance=0.0, platform="cpu"):
    got = run(lowered(function, *arguments, platform=platform), *arguments, backend=backend)
    assert_same(got, jax.tree.leaves(jax.jit(function)(*arguments)), tolerance)


def with_ties_and_nans(*dims):
    x = whole(*dims, low=-50, high=50)
    x.flat[::17], x.flat[3::29], x.flat[5::31] = np.nan, -0.0, -np.inf
    return x


@on_all_backends
@pytest.mark.parametrize(
    ("dims", "axis"), [((2,), 0), ((1000,), 0), ((2, 9001), 1), ((700, 3), 1), ((33, 5), 0)]
)
def test_sort_is_stable(backend, dims, axis):
    agrees(
        lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis, descending=True)),
        with_ties_and_nans(*dims),
        backend=backend,
    )


@on_compiled_backends
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_long_rows_are_sorted_by_radix_on_a_gpu(backend, dtype):
    x = (with_ties_and_nans(2, 66_001) if dtype is np.float32 else normal(2, 66_001) * 1e8).astype(
        dtype
    )
    kernels = xlapy.compile(lowered(jnp.argsort, x), backend).kernels
    assert any(kernel.name == "count_digits" for kernel in kernels) == (backend != "cpu")
    agrees(partial(jnp.argsort, descending=dtype is np.int32), x, backend=backend)


@on_compiled_backends
@pytest.mark.parametrize(("length", "k"), [(5, 5), (3001, 4), (3001, 20)])
@pytest.mark.parametrize("dtype", [np.float32, np.uint32, np.int64])
def test_top_k_prefers_the_earlier_of_equals(backend, length, k, dtype):
    with jax.enable_x64():
        agrees(
            partial(lax.top_k, k=k),
            whole(3, length, dtype=dtype, low=-300, high=300),
            backend=backend,
        )


@on_all_backends
@pytest.mark.parametrize(("dims", "axis"), [((70_001,), 0), ((5, 333), 1), ((600, 12), 0)])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumulative_sums_and_maxima(backend, dims, axis, reverse):
    agrees(
        lambda x: (lax.cumsum(x * 2, axis, reverse), lax.cummax(x, axis, reverse) + 1),
        whole(*dims),
        backend=backend,
    )


@on_compiled_backends
@pytest.mark.parametrize("reverse", ["false", "true"])
def test_a_scan_that_only_sums_needs_no_loop(backend, reverse):
    body = "sum { x = f32[3] parameter(0) c = f32[3] parameter(1) n = f32[3] add(x, c) t = (f32[3], f32[3]) tuple(n, n) }"
    scan = f"s = (f32[3,500], f32[3]) scan(x, c), dimensions={{1}}, num_carries=1, is_reverse={reverse}, is_associative=true, to_apply=sum"
    text = hlo(f"x = f32[3,500] parameter(0); c = f32[3] parameter(1); {scan}", before=body)
    assert not check(text, whole(3, 500), whole(3), backend=backend).program.thunk.has_control_flow


def test_a_cumulative_sum_is_linear_work():
    def seconds(length):
        text = lowered(jnp.cumsum, jax.ShapeDtypeStruct((length,), np.float32))
        return sum(kernel.seconds for kernel in xlapy.compile(text, "sim").kernels)

    assert seconds(10**8) < 12 * seconds(10**7)


@on_all_backends
def test_pooling_and_its_gradient(backend):
    def pool(x):
        return (
            lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME") ** 2
        ).sum()

    agrees(jax.value_and_grad(pool), whole(2, 9, 10, 4), backend=backend)


@on_compiled_backends
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_segment_sum_applies_every_duplicate_and_drops_strays(backend, deterministic, dtype):
    rows, segments = whole(500, 24, dtype=dtype), whole(500, dtype=np.int32, low=-2, high=8)
    expected = np.stack([rows[segments == n].sum(0, dtype) for n in range(5)])
    text = lowered(lambda x, s: jax.ops.segment_sum(x, s, 5), rows, segments)
    assert_same(run(text, rows, segments, backend=backend, deterministic=deterministic), [expected])
    sources = [
        k.source
        for k in xlapy.compile(text, backend, xlapy.Options(deterministic=deterministic)).kernels
    ]
    assert any("atomic" in source for source in sources) == (backend != "cpu" and not deterministic)


@pytest.mark.slow
@on_all_backends
@pytest.mark.parametrize("length", [1, 12, 97, 360])
def test_fourier_transforms(backend, length):
    def transforms(x):
        spectrum = jnp.fft.rfft(x)
        return spectrum, jnp.fft.irfft(spectrum * 1j, length), jnp.fft.ifft2(x + 2j)

    agrees(transforms, normal(3, length), backend=backend, tolerance=3e-6)


def test_a_fourier_transform_of_nothing_is_empty():
    text = hlo("x = c64[0,2] parameter(0); y = c64[0,2] fft(x), fft_type=FFT, fft_length={2}")
    check(text, np.zeros((0, 2), np.complex64))


@pytest.mark.slow
@on_all_backends
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_linear_algebra_as_lowered_for_lapack_and_cusolver(backend, platform, dtype):
    a = (normal(2, 7, 7) + (1j if dtype is np.complex64 else 0) * normal(2, 7, 7, seed=1)).astype(
        dtype
    )

    def solve(a):
        factor = jnp.linalg.cholesky(a @ a.conj().mT + jnp.eye(7))
        return factor, solve_triangular(factor, a, lower=True, trans=2), jnp.linalg.inv(a)

    agrees(solve, a, backend=backend, tolerance=1e-4, platform=platform)


@on_all_backends
def test_cholesky_of_an_indefinite_matrix_is_nan(backend):
    agrees(jnp.linalg.cholesky, np.float32([[[1, 2], [2, 1]], [[4, 0], [0, 9]]]), backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    ("algorithm", "words"),
    [("rng_three_fry", 2), ("rng_philox", 2), ("rng_philox", 3), ("rng_default", 2)],
)
@pytest.mark.parametrize("shape", ["u32[3,5]", "u64[3]", "u8[3,2]"])
def test_random_bits_are_those_of_xla(backend, algorithm, words, shape):
    text = hlo(
        f"s = u64[{words}] parameter(0); r = (u64[{words}], {shape}) rng-bit-generator(s), algorithm={algorithm}"
    )
    state = np.uint64([0x1234567890ABCDEF, 2**64 - 2, 7][:words])
    assert_same(run(text, state, backend=backend), run_on_xla(text, state))


@on_all_backends
def test_placement_allocation_checkpoints_and_bitcasts(backend):
    def program(x):
        hosted = jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device)
        filled = (
            lax.empty((2, 4), x.dtype).at[0].set(hosted).at[1].set(lax.optimization_barrier(x * 2))
        )
        return filled, lax.bitcast_convert_type(x, jnp.uint8)

    x = normal(4)
    got = run(lowered(program, x, platform="cuda"), x, backend=backend)
    assert_same(got, [np.stack([x, x * 2]), x.view(np.uint8).reshape(4, 4)])


@on_compiled_backends
def test_map_scan_tokens_and_variadic_scatter(backend):
    callees = """
    step { x = f32[] parameter(0) c = f32[] parameter(1) n = f32[] add(x, c) t = (f32[], f32[]) tuple(c, n) }
    both { a = f32[] parameter(0) b = s32[] parameter(1) c = f32[] parameter(2) d = s32[] parameter(3)
           e = f32[] add(a, c) f = s32[] maximum(b, d) t = (f32[], s32[]) tuple(e, f) }"""
    text = hlo(
        "x = f32[6] parameter(0); i = s32[6] parameter(1); z = f32[] constant(0); k = token[] after-all();"
        "d = f32[6] add-dependency(x, k); m = f32[6] map(d, x), dimensions={0}, to_apply=add_f32;"
        "s = (f32[6], f32[]) scan(m, z), dimensions={0}, num_carries=1, is_reverse=true, to_apply=step;"
        "v = (f32[6], s32[6]) scatter(x, i, i, m, i), update_window_dims={}, inserted_window_dims={0},"
        " scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=both;"
        "r = ((f32[6], f32[]), (f32[6], s32[6]), token[]) tuple(s, v, k)",
        before=callees,
    )
    check(text, whole(6), np.int32([1, 1, 9, 0, 1, 5]), backend=backend)


@on_compiled_backends
@pytest.mark.parametrize("update", ["parameter(1)", "broadcast(one), dimensions={}"])
def test_a_scatter_counts_every_update_when_all_go_to_one_place(backend, update):
    """Neither the place nor the value varies over a thread's lanes, yet each lane is an update."""
    text = hlo(
        "x = f32[3] parameter(0); one = f32[] constant(1); z = s32[] constant(2);"
        f"u = f32[1000] {update}; i = s32[1000] broadcast(z), dimensions={{}};"
        "s = f32[3] scatter(x, i, u), update_window_dims={}, inserted_window_dims={0},"
        " scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add_f32"
    )
    arguments = [np.zeros(3, "f4"), np.ones(1000, "f4")][: 1 + update.startswith("parameter")]
    got = run(text, *arguments, backend=backend, cost_model=lambda work, device: work.blocks)
    assert_same(got, [np.float32([0, 0, 1000])])


@on_compiled_backends
@pytest.mark.parametrize(
    "first, test, limit, stride, trips",
    [
        (0, "LT", 16, 1, 4),
        (3, "LE", 1000, 1, 249),
        (-7, "LT", 50, 3, 4),
        (5, "LT", 2, 1, 0),
        (0, "LT", 7, 1, 7),
    ],
)
def test_a_counted_loop_takes_just_its_steps(backend, first, test, limit, stride, trips):
    state = "s = (s32[], s32[50]) parameter(0) i = s32[] get-tuple-element(s), index=0"
    callees = f"""
    test {{ {state} n = s32[] constant({limit}) c = pred[] compare(i, n), direction={test} }}
    step {{ {state} x = s32[50] get-tuple-element(s), index=1 r = s32[50] reverse(x), dimensions={{0}}
            b = s32[50] broadcast(i), dimensions={{}} m = s32[50] xor(x, b) y = s32[50] add(r, m)
            d = s32[] constant({stride}) j = s32[] add(i, d) t = (s32[], s32[50]) tuple(j, y) }}"""
    text = hlo(
        f"x = s32[50] parameter(0); i = s32[] constant({first}); t = (s32[], s32[50]) tuple(i, x);"
        "w = (s32[], s32[50]) while(t), condition=test, body=step",
        before=callees,
    )
    check(text, x := whole(50, dtype=np.int32), backend=backend)
    module = check(text, x, backend=backend, disable=["fuse_loops"]).module
    assert [x.op.trip_count for x in module.instructions() if x.op.opcode == "while"] == [trips]


@on_compiled_backends
def test_a_kernel_does_not_read_its_input_in_the_type_of_its_output(backend):
    text = hlo(
        "x = s32[64] parameter(0); n = s32[64] negate(x); b = s32[64] opt-barrier(n);"
        "y = f32[64] convert(b); c = f32[64] opt-barrier(y); z = f32[64] reverse(c), dimensions={0}"
    )
    check(text, np.arange(64, dtype=np.int32), backend=backend)
