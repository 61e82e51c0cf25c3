"""Arrays pass to and from CuPy and Numba without a copy, and in the order of their streams."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
from support import HAS_GPU, assert_same, whole

import xlapy
from xlapy.errors import ArgumentError

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
on_both_libraries = pytest.mark.parametrize("library", ["cupy", "numba"], indirect=True)
X, SIZE = whole(40, 60), 1 << 22
ONES = np.ones(SIZE, np.float32)


class Cupy:
    """It has both protocols, so xlapy takes DLPack. These uses of it compile no kernel."""

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self.current, self.takers = self.stream, [self.cupy.from_dlpack, self.cupy.asarray]

    def put(self, x):
        with self.stream:
            array = self.cupy.asarray(x)
        self.stream.synchronize()
        return array

    def queue_copy(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes, self.stream)

    def get(self, x):
        return x.get(self.stream)


class Numba:
    """It has only `__cuda_array_interface__`, which names each array's stream."""

    def __init__(self):
        from xlapy.codegen.cuda.build import cuda
        from xlapy.runtime.cuda.driver import check, cu, gpu

        gpu().activate()
        handle = check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.cuda, self.stream = cuda, cuda.external_stream(int(handle))
        self.current, self.takers = mock.MagicMock(), [cuda.as_cuda_array]

    def put(self, x):
        array = self.cuda.to_device(x, self.stream)
        self.stream.synchronize()
        return array

    def queue_copy(self, target, source):
        target.copy_to_device(source, self.stream)

    def get(self, x):
        values = x.copy_to_host(stream=self.stream)
        self.stream.synchronize()
        return values


@pytest.fixture
def library(request):
    """While it is in use its own stream is current, and nothing orders that with the default."""
    library = {"cupy": Cupy, "numba": Numba}[request.param]()
    with library.current:
        yield library


@xlapy.jit(backend="cuda")
def slow_multiple(x):
    """It reads `x` at each of its steps, and gives 1000 times an even one."""
    return xlapy.scan(lambda total, _: (np.roll(total, 1) + x, None), x, length=999)[0]


def address(x):
    return x.__cuda_array_interface__["data"][0]


@on_both_libraries
def test_memory_is_shared_both_ways_and_outlives_its_first_owner(library):
    theirs = library.put(X)
    ours = xlapy.asarray(theirs)
    assert address(ours) == address(theirs)
    del theirs
    result = xlapy.jit(lambda x: x + 1, backend="cuda", donate_argnums=0)(ours)
    taken = [take(result) for take in library.takers]
    assert {address(x) for x in taken} == {address(result)} != {address(library.put(X))}
    del result
    gc.collect()
    others = [xlapy.device_put(-X, "cuda") for _ in range(9)]  # They would take its place.
    assert_same([*map(library.get, taken), np.asarray(others[0])], [X + 1] * len(taken) + [-X])


@on_both_libraries
def test_an_argument_is_read_after_its_stream_has_filled_it(library):
    slow_multiple(ONES).block_until_ready()
    x, ones, ballast = (library.put(y) for y in (0 * ONES, ONES, np.zeros(1 << 28, np.uint8)))
    spare = library.put(np.zeros(1 << 28, np.uint8))
    for _ in range(200):
        library.queue_copy(spare, ballast)
    library.queue_copy(x, ones)
    assert (np.asarray(slow_multiple(x)) == 1000).all()


@on_both_libraries
def test_a_result_is_read_after_its_kernels_have_filled_it(library):
    for number, take in enumerate(library.takers, 2):
        x = xlapy.device_put(ONES * number, "cuda")
        assert (library.get(take(slow_multiple(x))) == 1000 * number).all()


@on_both_libraries
def test_an_argument_lives_until_its_kernels_are_done_and_no_longer(library):
    slow_multiple(ONES).block_until_ready()
    x = library.put(ONES)
    owner, result = weakref.ref(x), slow_multiple(x)
    del x
    assert owner() is not None
    result.block_until_ready()
    gc.collect()
    assert owner() is None
    assert (np.asarray(result) == 1000).all()


@pytest.mark.parametrize("library", ["numba"], indirect=True)
def test_a_stream_that_is_named_overwrites_an_argument_only_after_it_is_read(library):
    x, zeros = library.put(ONES), library.put(0 * ONES)
    result = slow_multiple(x)
    library.queue_copy(x, zeros)
    assert (np.asarray(result) == 1000).all()


@on_both_libraries
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.complex128])
def test_misaligned_strided_and_overlapping_arguments_stay_on_the_gpu(library, dtype):
    from xlapy.runtime.cuda.driver import CudaBlock

    x = abs(X).astype(dtype)
    theirs, add = library.put(x), xlapy.jit(np.add, backend="cuda", donate_argnums=0)
    for first, second in [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:, 1::2], np.s_[:, ::2]),
        (np.s_[::-1, 3], np.s_[:, 4]),
        (np.s_[:], np.s_[:]),
    ]:
        with mock.patch.object(CudaBlock, "holding", wraps=CudaBlock.holding) as uploads:
            result = add(theirs[first], theirs[second])
            uploads.reset_mock()  # Loading a program puts its constants there.
            add(theirs[first], theirs[second])
        assert not uploads.called
        assert_same([np.asarray(result)], [x[first] + x[second]])
    assert_same([library.get(theirs)], [x])


def test_a_gpu_array_reaches_the_host_by_dlpack_only_as_a_copy():
    array = xlapy.device_put(X, "cuda")
    assert_same([np.from_dlpack(array, device="cpu")], [X])
    with pytest.raises(BufferError):
        np.from_dlpack(array, device="cpu", copy=False)


def test_an_address_that_is_not_the_gpus_is_refused_before_any_kernel_reads_it():
    class Stray:
        def __init__(self):
            self.__cuda_array_interface__ = X.__array_interface__

    with pytest.raises(ArgumentError, match="cannot be shared"):
        xlapy.asarray(Stray())
