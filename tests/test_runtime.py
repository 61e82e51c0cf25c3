"""Calls: arguments, results, donation, buffers, layouts and threads."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import (
    HAS_GPU,
    assert_same,
    check,
    hlo,
    lowered,
    normal,
    on_all_backends,
    on_compiled_backends,
    run,
    whole,
)

import xlapy
from xlapy.errors import ArgumentError
from xlapy.program import WhileThunk

ADD = "x = f32[4,6] parameter(0); y = f32[4,6] parameter(1); z = f32[4,6] add(x, y)"
DONATING = ", input_output_alias={ {}: (0, {}, may-alias) }"


@on_all_backends
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([normal(4, 6)], r"takes 2 arguments \(f32\[4,6\], f32\[4,6\]\), but was given 1"),
        (
            [normal(4, 6), normal(6, 4)],
            r"argument 1 \(y\) must be f32\[4,6\], but it is f32\[6,4\]",
        ),
        (
            [normal(4, 6, dtype=float), normal(4, 6)],
            r"argument 0 \(x\) must be f32\[4,6\], but it is f64",
        ),
        ([normal(4, 6), "text"], r"argument 1 \(y\).*not an array of numbers"),
        ([None, normal(4, 6)], r"argument 0 \(x\).*NoneType"),
        ([normal(4, 6), [[1], [1, 2]]], r"argument 1 \(y\).*not an array"),
    ],
)
def test_a_bad_argument_is_named(backend, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        xlapy.compile(hlo(ADD), backend)(*arguments)


@pytest.mark.parametrize(
    "bad", [{"text_or_module": b"x"}, {"backend": "tpu"}, {"options": {"tf32": True}}]
)
def test_a_bad_request_to_compile_is_our_error(bad):
    with pytest.raises(ArgumentError):
        xlapy.compile(**{"text_or_module": hlo(ADD), "backend": "sim"} | bad)


@on_all_backends
def test_any_way_of_storing_an_argument_gives_the_same_answer(backend):
    x, executable = normal(4, 6), xlapy.compile(hlo(ADD), backend)
    misaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(4, 6)
    strided, elsewhere = np.repeat(x, 2, 1)[:, ::2], xlapy.device_put(x, "sim")
    for y in np.asfortranarray(x), strided, misaligned, x.astype(">f4"), jnp.asarray(x), elsewhere:
        assert_same([np.asarray(executable(y, y))], [x + x])


@on_all_backends
def test_tuples_nest_in_arguments_and_results(backend):
    text = hlo(
        "t = (s32[], (f32[2])) parameter(0); e = () tuple(); r = ((s32[], (f32[2])), ()) tuple(t, e)"
    )
    (number, (vector,)), empty = xlapy.compile(text, backend)((7, (normal(2),)))
    assert_same([np.asarray(number), np.asarray(vector)], [np.int32(7), normal(2)])
    assert empty == ()


@on_all_backends
def test_a_result_is_never_overwritten_by_a_later_call(backend):
    executable, x = xlapy.compile(hlo(ADD), backend), whole(4, 6)
    arrays = [executable(x, x * n) for n in range(8)]
    views = [np.asarray(executable(x, x * n)) for n in range(8)]
    assert_same([*map(np.asarray, arrays), *views], [x * (n + 1) for n in range(8)] * 2)


@on_compiled_backends
def test_a_steady_stream_of_calls_allocates_compiles_and_loads_nothing(backend, monkeypatch):
    text = lowered(
        lambda x: lax.fori_loop(0, 3, lambda i, x: lax.cond(i > 0, jnp.sort, jnp.tanh, x), x),
        normal(9),
    )
    executable, x = xlapy.compile(text, backend), xlapy.device_put(normal(9), backend)
    called = set()

    def watch(frame, event, function):
        called.add(
            frame.f_globals["__name__"] if event == "call" else getattr(function, "__name__", "")
        )

    sys.setprofile(watch)
    try:
        first = executable(x)
    finally:
        sys.setprofile(None)
    compiling = (
        "numba",
        "llvmlite",
        "xlapy.passes",
        "xlapy.runtime.build",
        "xlapy.runtime.cache",
        "cuModule",
        "cuGraphInst",
    )
    assert "xlapy.runtime.executable" in called
    assert not [name for name in called if name.startswith(compiling)]
    expected = np.array(first)
    del first
    monkeypatch.setattr(type(x._block), "__init__", None)
    for _ in range(5):
        executable(x)
    assert_same([np.array(executable(x))], [expected])


@on_all_backends
def test_only_a_donated_array_is_written_and_it_is_then_unusable(backend):
    executable, x = xlapy.compile(hlo(ADD, DONATING), backend), whole(4, 6)
    original, array = x.copy(), xlapy.device_put(x, backend)
    assert_same([np.asarray(executable(x, x)), x], [2 * original, original])
    address, result = array._block.address, executable(array, x)
    assert result._block.address == address
    for use in np.asarray, lambda a: executable(a, x), lambda a: executable(x, a):
        with pytest.raises(ArgumentError, match="donated"):
            use(array)
    # A failed call donates nothing, and a view that was taken earlier keeps its values.
    with pytest.raises(ArgumentError):
        executable(result, None)
    view = np.asarray(result)
    assert_same([np.asarray(executable(result, x)), view], [3 * x, 2 * x])


@on_all_backends
def test_an_array_may_be_donated_and_also_passed_elsewhere(backend):
    body = "x = f32[900] parameter(0); y = f32[900] parameter(1); r = f32[900] reverse(y), dimensions={0}; z = f32[900] add(x, r)"
    x = whole(900)
    array = xlapy.device_put(x, backend)
    assert_same(run(hlo(body, DONATING), array, array, backend=backend), [x + x[::-1]])


def test_donated_state_and_loop_state_are_updated_in_place():
    def write_rows(table, row):
        return lax.fori_loop(0, 5, lambda i, t: t.at[i].add(row), table * 2)

    table, row = whole(1000, 64), whole(64)
    executable = check(lowered(write_rows, table, row, donate_argnums=0), table, row)
    (loop,) = (thunk for thunk in executable.program.thunk.thunks if isinstance(thunk, WhileThunk))
    assert "copy" not in [thunk.kernel.name for thunk in loop.launches()]
    assert executable.program.temporary_bytes < table.nbytes / 10


@on_compiled_backends
@pytest.mark.parametrize(
    ("dims", "axis"), [((700, 5), 0), ((37, 3000), 1), ((3, 70, 5), 1), ((9, 3, 40), 2)]
)
def test_a_donated_array_takes_a_sum_in_place(backend, dims, axis):
    def step(bias, x):
        return bias - (x * jnp.expand_dims(bias, axis)).sum(axis)

    arguments = whole(*np.delete(dims, axis)), whole(*dims)
    executable = check(lowered(step, *arguments, donate_argnums=0), *arguments, backend=backend)
    assert "copy" not in [kernel.name for kernel in executable.kernels]


def test_temporaries_share_memory():
    def chain(x):
        for _ in range(8):
            x = lax.optimization_barrier(jnp.flip(x) + 1)
        return x

    x = whole(4096)
    assert check(lowered(chain, x), x).program.temporary_bytes == 2 * x.nbytes


@on_all_backends
def test_declared_layouts_are_kept_only_on_request_and_then_cost_no_copy(backend):
    header = ", entry_computation_layout={(f32[40,64]{0,1})->f32[64,40]{0,1}}"
    text = hlo(
        "x = f32[40,64] parameter(0); t = f32[64,40] transpose(x), dimensions={1,0}; y = f32[64,40] negate(t)",
        header,
    )
    x = np.asfortranarray(normal(40, 64))
    for program in text, xlapy.parse(text):
        plain, kept = (
            np.asarray(xlapy.compile(program, backend, xlapy.Options(entry_layouts=e))(x))
            for e in (False, True)
        )
        assert_same([plain, kept], [-x.T, -x.T])
        assert plain.flags.c_contiguous
        assert kept.flags.f_contiguous
    same = hlo("x = f32[40,64]{0,1} parameter(0); y = f32[40,64]{0,1} negate(x)")
    executable = xlapy.compile(same, backend, xlapy.Options(entry_layouts=True))
    assert_same([np.asarray(executable(executable(x)))], [x])
    assert all(kernel.name.startswith("loop") for kernel in executable.kernels)


@on_all_backends
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.bfloat16, np.complex64, bool]
)
def test_device_put_keeps_values_and_packs_narrow_types(backend, dtype):
    x = whole(3, 7, dtype=dtype)
    array = xlapy.device_put(x, backend).block_until_ready()
    assert (array.shape, array.dtype) == (x.shape, x.dtype)
    assert_same([np.asarray(array)], [x])
    assert array._form.size == {ml_dtypes.int4: 11, ml_dtypes.uint2: 6}.get(dtype, x.nbytes)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool])
def test_a_host_array_goes_out_through_dlpack_and_outlives_its_owner(dtype):
    x = whole(3, 7, dtype=dtype)
    imported = jax.dlpack.from_dlpack(xlapy.device_put(x, "cpu"))
    gc.collect()
    assert_same([np.asarray(imported)], [x])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_gpu_array_goes_to_pytorch_without_a_copy():
    torch = pytest.importorskip("torch")
    x = whole(4, 6)
    result = xlapy.compile(hlo(ADD), "cuda")(x, x)
    for tensor in torch.from_dlpack(result), torch.as_tensor(result, device="cuda"):
        assert tensor.data_ptr() == result._block.address
        assert_same([tensor.cpu().numpy()], [2 * x])
    assert (
        torch.from_dlpack(xlapy.device_put(x.astype(jnp.bfloat16), "cuda")).dtype == torch.bfloat16
    )


@pytest.mark.parametrize("backend", ["cpu", *["cuda"] * HAS_GPU])
def test_threads_may_call_executables_at_once(backend):
    x = whole(300, 2000)
    executables = [
        xlapy.compile(lowered(lambda x: jnp.flip(jnp.cumsum(x, 1)) + x, x), backend)
        for _ in range(2)
    ]
    expected = np.flip(np.cumsum(x, 1)) + x
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: np.asarray(executables[n % 2](x * n)), range(40))
        assert_same(list(results), [expected * n for n in range(40)])


@on_compiled_backends
def test_a_donated_number_is_the_same_at_every_call(backend):
    text = hlo(
        "x = f32[] parameter(0); y = f32[] add(x, x)", ", input_output_alias={ {}: (0, {}) }"
    )
    executable = xlapy.compile(text, backend)
    assert [float(executable(x)) for x in (3.0, 3.0, 4.0, 3.0)] == [6, 6, 8, 6]
