"""The blocked expansions and the FFT, at sizes that reach each of their paths."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from support import COMPILED, hlo, module_of, run

import xlapy
from xlapy.device import H100
from xlapy.hlo import builder, ops
from xlapy.passes.expanders import expand, linear_algebra, lu

DEVICES = {"gpu": H100, "cpu": xlapy.device.describe_cpu(2, 32, 16)}
on_both_devices = pytest.mark.parametrize("device", DEVICES)


def normal(*dims, dtype=np.float32):
    x = np.random.default_rng(dims).normal(size=(2, *dims))
    return (x[0] + 1j * x[1] if np.dtype(dtype).kind == "c" else x[0]).astype(dtype)


def definite(*dims, dtype=np.float32):
    a = normal(*dims, dims[-1], dtype=dtype)
    return a @ a.conj().mT / dims[-1] + np.eye(dims[-1], dtype=dtype)


def applying(op, *arrays):
    return module_of(lambda *x: builder.make(op, *x), *arrays)


def expanded(op, *arrays, device="gpu"):
    """What the expansion of an op gives on the interpreter."""
    expand(module := applying(op, *arrays), DEVICES[device])
    return run(module, *arrays, backend="interpreter")[0]


def assert_close(x, wanted, tolerance=3e-6):
    scale = np.abs(wanted[np.isfinite(wanted)]).max()
    np.testing.assert_allclose(x, wanted, rtol=0, atol=tolerance * scale)


@pytest.fixture
def short_stages(monkeypatch):
    for name in "ON_GPU", "ON_CPU":
        monkeypatch.setattr(linear_algebra, name, linear_algebra.Blocking(16, 16, 1, 64))
    monkeypatch.setattr(linear_algebra, "WIDEST_SUBSTITUTION", 48)


@on_both_devices
@pytest.mark.usefixtures("short_stages")
@pytest.mark.parametrize(
    ("dims", "dtype"), [((1,), "f"), ((2, 3), "F"), ((9,), "f"), ((2, 21), "F"), ((131,), "f")]
)
def test_cholesky_reads_one_triangle(device, dims, dtype):
    a, lower = definite(*dims, dtype=dtype), device == "gpu"
    given = np.where(
        np.tri(dims[-1], dtype=bool) if lower else np.tri(dims[-1], dtype=bool).T, a, np.nan
    )
    assert_close(
        expanded(ops.Cholesky(lower), given, device=device), np.linalg.cholesky(a, upper=not lower)
    )


@on_both_devices
@pytest.mark.parametrize("row", [0, 39])
def test_only_the_indefinite_matrix_of_a_batch_is_nan(device, row):
    a = definite(2, 40)
    a[1, row, row] = -1
    factor = expanded(ops.Cholesky(True), a, device=device)
    assert np.isnan(factor[1]).all()
    assert_close(factor[0], np.linalg.cholesky(a[0]))


def test_a_small_factor_of_integers_is_exact():
    factor = np.float32([[7, 0, 0], [3, 11, 0], [-5, 13, 41]])
    np.testing.assert_array_equal(expanded(ops.Cholesky(True), factor @ factor.T), factor)


@pytest.mark.usefixtures("short_stages")
@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_every_form_of_triangular_solve(transpose):
    for left, lower, unit in itertools.product([True, False], repeat=3):
        op, a = ops.TriangularSolve(transpose, left, lower, unit), definite(2, 18, dtype="F") / 2
        is_read = np.tri(18, k=-unit, dtype=bool)
        a = np.where(is_read if lower else is_read.T, a, np.nan)
        b = normal(2, *(18, 3)[:: 1 if left else -1], dtype="F")
        assert_close(expanded(op, a, b), op.evaluate(a, b))


@pytest.mark.usefixtures("short_stages")
@pytest.mark.parametrize(("size", "sides"), [(1, 1), (7, 2), (30, 1), (101, 1), (131, 3)])
def test_a_nan_spoils_only_the_unknowns_that_depend_on_it(size, sides):
    op, a, b = ops.TriangularSolve("NO_TRANSPOSE", True, True), definite(size), normal(size, sides)
    assert_close(expanded(op, a, b), op.evaluate(a, b))
    if size > 1:
        a[size - 2, 0], b[size // 2, 0] = np.nan, np.nan
        assert_close(expanded(op, a, b), op.evaluate(a, b))


def test_an_ill_conditioned_triangle_leaves_a_small_residual():
    a = np.tril(normal(150, 150)) + 2 * np.eye(150, dtype="f")
    b = a @ normal(150, 20)
    x = expanded(ops.TriangularSolve("NO_TRANSPOSE", True, True), a, b).astype(float)
    assert np.linalg.cond(a.astype(float)) > 1e9
    assert (abs(a @ x - b) <= 1e-6 * (abs(a) @ abs(x))).all()


def factored(a, backend="interpreter"):
    return run(module_of(lu.lu, a), a, backend=backend)


def assert_like_getrf(results, a):
    for batch in np.ndindex(a.shape[:-2]):
        factors, pivots, info = scipy.linalg.get_lapack_funcs("getrf", [a])(a[batch])
        assert_close(results[0][batch], factors, 1e-4)
        assert (results[1][batch].tolist(), results[2][batch]) == (pivots.tolist(), info)


@pytest.mark.parametrize(
    ("dims", "dtype"), [((5, 5), "f"), ((2, 67, 67), "F"), ((90, 66), "f"), ((66, 90), "f")]
)
def test_lu_is_that_of_lapack(dims, dtype):
    a = normal(*dims, dtype=dtype)
    a[..., 3] *= dims[-1] % 2 == 0
    assert_like_getrf(factored(a), a)


def test_lu_of_nans_picks_no_row_that_is_not_there():
    assert factored(np.full((65, 65), np.nan, "f"))[1].tolist() == list(range(65))


def test_the_gradient_of_a_blocked_determinant_is_the_inverse():
    a = normal(66, 66, dtype="d")
    gradient = xlapy.jit(xlapy.grad(lambda a: np.linalg.slogdet(a)[1]), backend="interpreter")
    assert_close(np.asarray(gradient(a)), np.linalg.inv(a).T, 1e-10)


@on_both_devices
@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize(
    "lengths",
    [(1,), (2,), (15,), (67,), (131,), (262,), (512,), (2100,), (6, 70), (3, 4, 5)],
    ids=str,
)
def test_fourier_transforms_are_those_of_numpy(device, batch, lengths):
    for kind, (real, tolerance) in itertools.product(
        ["FFT", "IFFT", "RFFT", "IRFFT"], [("f", 1e-6), ("d", 1e-14)]
    ):
        last = lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1]
        x = normal(batch, *lengths[:-1], last, dtype=real if kind == "RFFT" else real.upper())
        op = ops.Fft(kind, lengths)
        assert_close(expanded(op, x, device=device), op.evaluate(x), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("case", ["cholesky", "vector", "matrix", "rfft", "irfft", "lu"])
def test_compiled_expansions_keep_f32_accuracy_despite_tf32(backend, case):
    if case == "lu":
        a = normal(70, 70)
        assert_like_getrf(run(module_of(lu.lu, a), a, backend=backend, tf32=True), a)
        return
    op, *arrays = {
        "cholesky": (ops.Cholesky(True), definite(70)),
        "vector": (ops.TriangularSolve("TRANSPOSE", True, True), definite(70), normal(70, 1)),
        "matrix": (ops.TriangularSolve("NO_TRANSPOSE", True, True), definite(130), normal(130, 17)),
        "rfft": (ops.Fft("RFFT", (512,)), normal(40, 512)),
        "irfft": (ops.Fft("IRFFT", (200,)), normal(3, 101, dtype="F")),
    }[case]
    (result,) = run(applying(op, *arrays), *arrays, backend=backend, tf32=True)
    assert_close(result, op.evaluate(*arrays))


@pytest.mark.parametrize("backend", COMPILED[::2])
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_tf32_spares_a_product_of_the_highest_precision(backend, precision):
    text = hlo(
        "a = f32[64,64] parameter(0); b = f32[64,64] dot(a, a), lhs_contracting_dims={1},"
        f" rhs_contracting_dims={{0}}, operand_precision={{{precision},{precision}}}"
    )
    a = normal(64, 64)
    (b,) = run(str(xlapy.parse(text)), a, backend=backend, tf32=True)
    assert (abs(b - a.astype(float) @ a).max() < 1e-4) == (precision == "highest")


def test_the_gradient_through_a_real_transform_and_back_is_the_identity():
    x, weights = normal(3, 70, dtype="d"), normal(70, dtype="d")
    there_and_back = xlapy.grad(lambda x: (np.fft.irfft(np.fft.rfft(x)) * weights).sum())
    gradient = np.asarray(xlapy.jit(there_and_back, backend="interpreter")(x))
    assert_close(gradient, np.broadcast_to(weights, x.shape), 1e-13)
