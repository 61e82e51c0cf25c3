"""Arrays of other libraries in, `xlapy.Array` as an array, and the array API on both."""

import copy
import ctypes
import gc
import pickle
import weakref

import array_api_strict
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy_cases import assert_agree, traced
from support import COMPILED, HAS_GPU, normal, on_all_backends, whole

import xlapy
from xlapy.errors import ArgumentError
from xlapy.frontend import array_api
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import Shape
from xlapy.runtime import dlpack
from xlapy.runtime.array import HostBlock
from xlapy.runtime.strided import dense_copy

X = normal(4, 6)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
LAYOUTS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[1:],
    lambda x: x[:, 1::2],
    lambda x: x.reshape(-1)[1:],
    lambda x: x[:0],
    lambda x: x[2, 3, ...],
]


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, x, **changes):
        self.x, self.__cuda_array_interface__ = x, x.__cuda_array_interface__ | changes


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda x: x[::-1, ::-2]])
def test_host_memory_comes_in_by_dlpack_with_any_strides(layout):
    x = layout(X)
    assert_agree(traced(np.negative)(OnlyDlpack(x)), -x)
    assert_agree([xlapy.asarray(OnlyDlpack(x)), xlapy.device_put(OnlyDlpack(x), "cpu")], [x, x])


def test_asarray_shares_memory_keeps_its_owner_and_is_never_overwritten():
    x = X.copy()
    owner, array = weakref.ref(x), xlapy.asarray(OnlyDlpack(x))
    assert np.shares_memory(np.asarray(array), x)
    result = traced(lambda x: x + 1, donate_argnums=0)(xlapy.asarray(x))
    assert_agree([result, x], [X + 1, X])
    del x
    assert_agree([array, owner()], [X, X])
    del array
    assert owner() is None


def test_dlpack_says_what_is_read_only_and_what_is_a_copy():
    array = xlapy.asarray(np.frombuffer(b"text", np.uint8))
    capsules = [array.__dlpack__(max_version=(1, 0), copy=copy) for copy in (None, True)]
    assert [dlpack._opened(capsule)[1].value for capsule in capsules] == [1, 2]
    assert not np.from_dlpack(array).flags.writeable


def test_dlpack_of_another_device_or_a_later_version_is_never_read():
    def later(**request):
        capsule = X.__dlpack__(**request)
        ctypes.c_uint32.from_address(dlpack._pointer_in(capsule, b"dltensor_versioned")).value = 2
        return capsule

    elsewhere, newer = OnlyDlpack(X), OnlyDlpack(X)
    elsewhere.__dlpack_device__, newer.__dlpack__ = lambda: (10, 0), later
    for given, message in (elsewhere, "type 10"), (newer, "version 1 of DLPack, not 2"):
        with pytest.raises(ArgumentError, match=message):
            xlapy.asarray(given)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.complex128])
@pytest.mark.parametrize(
    "layout",
    [
        *LAYOUTS[1:4],
        lambda x: x[::-1, ::-2],
        lambda x: np.broadcast_to(x[:, None, 3:], (4, 2, 3)),
        lambda x: np.ndarray((2, 3), x.dtype, x, 1, (7, 2)),
    ],
)
def test_the_program_that_makes_a_strided_array_dense(layout, dtype):
    memory = np.zeros(2048, np.uint8)  # With room for an aligned start before the array.
    whole_array = memory[1024:].view(dtype)[:24].reshape(4, 6)
    whole_array[:] = np.arange(24).reshape(4, 6)
    x = layout(whole_array)
    described = dlpack.Memory(x.ctypes.data, Shape(BY_NUMPY[x.dtype], x.shape), x.strides, True, x)
    copy = dense_copy(
        described, "sim", lambda at: HostBlock.lending(memory[at - memory.ctypes.data :])
    )
    assert np.asarray(copy).tobytes() == x.tobytes()


def test_bf16_comes_in_by_dlpack_and_jax_memory_is_shared():
    x = jnp.asarray(whole(3, 5, dtype=ml_dtypes.bfloat16))
    for given in x, OnlyDlpack(x):
        array = xlapy.asarray(given)
        assert (array.dtype, array._block.address) == (x.dtype, x.unsafe_buffer_pointer())


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_GPU])
def test_pytorch_tensors_of_any_layout_are_arguments(device):
    torch = pytest.importorskip("torch")
    function = traced(lambda x, y: x.astype(np.float32) * 2 + y, device)
    for dtype in torch.float32, torch.bfloat16:
        tensor = torch.tensor(whole(4, 6), device=device, dtype=dtype)
        assert xlapy.asarray(tensor)._block.address == tensor.data_ptr()
        for layout in LAYOUTS[:5]:
            assert_agree(function(layout(tensor), layout(tensor)), layout(whole(4, 6)) * 3)
    traced(lambda x: x + 1, device, donate_argnums=0)(tensor).block_until_ready()
    assert_agree(tensor.float().cpu().numpy(), whole(4, 6))
    with pytest.raises(ArgumentError, match="detach"):
        function(tensor, tensor.float().requires_grad_())


@needs_gpu
def test_gpu_memory_comes_in_by_either_protocol_with_any_strides():
    from xlapy.codegen.cuda.build import cuda

    array, negative = xlapy.device_put(X, "cuda"), traced(np.negative, "cuda")
    start = array._block.address
    for given in OnlyDlpack(array), OnlyCudaInterface(array), cuda.as_cuda_array(array):
        assert xlapy.asarray(given)._block.address == start
        assert_agree([negative(given), traced(np.negative, "cpu")(given)], [-X, -X])
    for layout in *LAYOUTS, lambda x: x[::-1, ::-2]:
        x = layout(X)
        data = start + x.ctypes.data - X.ctypes.data, False
        given = OnlyCudaInterface(array, shape=x.shape, strides=x.strides, data=data)
        assert_agree(xlapy.device_put(given, "cuda"), x)


@needs_gpu
@pytest.mark.parametrize("protocol", ["dlpack", "cuda interface"])
def test_a_gpu_argument_is_read_after_its_stream_fills_it_and_before_its_memory_is_reused(protocol):
    torch = pytest.importorskip("torch")
    slow = traced(
        lambda x: xlapy.scan(lambda c, _: (np.roll(c, 1) + x, None), x, length=99)[0], "cuda"
    )
    slow(np.zeros(1 << 22, np.float32)).block_until_ready()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.zeros(1, device="cuda").fill_(1)  # Loading a kernel would wait for everything.
        tensor = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(50_000_000)
        tensor.fill_(1)
        given = (
            tensor if protocol == "dlpack" else OnlyCudaInterface(tensor, stream=stream.cuda_stream)
        )
        result = slow(given)
        del tensor, given
        torch.zeros(1 << 22, device="cuda")  # This would take the same memory, were it free.
    assert (np.asarray(result) == 100).all()


@needs_gpu
def test_a_gpu_argument_is_released_when_its_kernels_are_done():
    given = OnlyCudaInterface(xlapy.device_put(X, "cuda"))
    owner, result = weakref.ref(given), traced(np.negative, "cuda")(given)
    del given
    result.block_until_ready()
    gc.collect()
    assert owner() is None


@pytest.mark.parametrize("backend", COMPILED[1:])
def test_overlapping_and_misaligned_arguments_give_right_answers(backend):
    function = traced(lambda x, y: x + y[::-1], backend, donate_argnums=0)
    x = np.frombuffer(bytearray(b"." + whole(300).tobytes()), np.float32, offset=1)
    array = xlapy.device_put(x[1:], backend)
    view = OnlyCudaInterface(array) if backend == "cuda" else np.from_dlpack(array)
    assert_agree(
        [function(x[1:], x[:-1]), function(array, view)], [x[1:] + x[-2::-1], x[1:] + x[:0:-1]]
    )
    assert_agree([x, xlapy.asarray(view)], [whole(300), x[1:]])


@on_all_backends
def test_an_array_behaves_like_numpys(backend):
    def uses(a):
        arrays = (
            a + 1,
            2 / a,
            a @ a.T,
            a > 0,
            -a[1:, ::2],
            a[a > 0],
            a.sum(0),
            a.reshape(-1).astype(int),
            *a,
        )
        return arrays, (
            len(a),
            a.ndim,
            a.nbytes,
            float(a[0, 0]),
            a.tolist(),
            [9] * 24 + [a.argmax().item()],
            str(a),
            f"{a.max():.2f}",
            bool(a.any()),
            (round(a.max()), float(round(a.max(), 2))),
        )

    array = xlapy.device_put(X, backend)
    (arrays, others), (expected, plain) = uses(array), uses(X)
    assert_agree(
        [arrays, pickle.loads(pickle.dumps(array)), copy.deepcopy(array)], [expected, X, X]
    )
    assert others == plain
    assert {type(x) for x in arrays} == {xlapy.Array}
    for write in lambda: array.__setitem__(0, 1), lambda: array.__iadd__(1), array.sort:
        with pytest.raises(ArgumentError, match="cannot be written"):
            write()


def test_an_array_in_a_closure_meets_tracers():
    table = xlapy.device_put(X, "cpu")
    function = traced(lambda i, x: (table[i] * 2, table + x, x @ table.T, table[:, i : i + 2]))
    assert_agree(function(1, X), (X[1] * 2, X + X, X @ X.T, X[:, 1:3]))


def test_the_namespace_has_every_name_of_the_standard():
    with array_api_strict.ArrayAPIStrictFlags(api_version=array_api.__array_api_version__):
        names = {n for n in array_api_strict.__all__ if "strict" not in n.lower() and n != "Device"}
    later = {"broadcast_shapes", "isin", "top_k", "__version__"}
    assert [name for name in sorted(names - later) if not hasattr(array_api, name)] == []
    with pytest.raises(ArgumentError, match="only 2021"):
        xlapy.asarray(X).__array_namespace__(api_version="2099.12")


def portable(x):
    xp = x.__array_namespace__()
    rows = xp.arange(x.shape[0], dtype=xp.int32, device=x.device)
    weights = xp.exp(x - xp.max(x, axis=-1, keepdims=True)) + xp.eye(4, 6, k=1, dtype=x.dtype)
    ties = xp.round(x)
    return (
        weights / xp.sum(weights, axis=-1, keepdims=True),
        xp.take(x, xp.flip(rows), axis=0).mT @ xp.ones((4, 2), dtype=x.dtype),
        (xp.argsort(ties, descending=True), xp.sort(ties, axis=0, descending=True)),
        xp.concat([xp.asarray([1.0, 2.0]), xp.linspace(0, 1, 3), xp.full(2, 5.0)]),
        xp.clip(xp.astype(x, xp.float64), min=xp.finfo(x.dtype).eps),
        (
            xp.std(x, axis=0, correction=1),
            xp.linalg.vector_norm(x, axis=1),
            xp.fft.rfft(x),
            xp.fft.fftfreq(4),
        ),
        xp.permute_dims(xp.expand_dims(xp.tril(x, k=1), axis=0), (2, 0, 1)),
        xp.reshape(xp.cumulative_sum(xp.pow(x, 2), axis=1), shape=(-1,)),
        xp.where(xp.isfinite(x) & (x > 0), xp.zeros_like(x), xp.asarray(x, copy=True)),
        xp.ones(2, dtype=xp.result_type(x, xp.float64)) * xp.vecdot(x, x)[0],
    )


def test_code_for_the_standard_compiles_and_runs_on_arrays():
    expected = xlapy.frontend.trees.map_leaves(
        np.from_dlpack, portable(array_api_strict.asarray(X))
    )
    assert_agree(traced(portable)(X), expected)
    assert_agree(eager := portable(xlapy.asarray(X)), expected)
    assert {type(x) for x in xlapy.frontend.trees.flatten(eager)[0]} == {xlapy.Array}
