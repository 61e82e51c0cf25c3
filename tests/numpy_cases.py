"""A use of every NumPy function that can be traced, and how to compare one with NumPy.

In a case, `a` and `b` have the shape (l, m, n), `x` is (m, n), `v` and `w` are (n,), `s` is a
well-conditioned (n, n), `p` is a mask like `a`, and `i` holds (l, m, 2) valid indices into n.
"""

import re
import warnings

import numpy as np
import optree
from hypothesis import Phase, settings
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import xlapy

ANY = """
a + b * 2 | 3 - a | a / (abs(b) + 1) | a ** 2 | (a == b, a != 1) | np.add(a, v, dtype=complex)
np.where(p, a, 2) | np.where(a, b, x) | np.select([p, a == b], [a, b], 7) | np.isclose(a, b)
np.allclose(a, a) | np.array_equal(a, b) | np.sum(a) | a.sum((0, -1), keepdims=True)
np.sum(a, 1, where=p, initial=2) | np.prod(x, 0) | a.all(1) | np.any(a, (0, 2)) | a.mean(-1)
np.mean(a, 0, where=p + (a == a)) | a.var(1) | np.std(a, (1, 2), ddof=1, keepdims=True)
np.count_nonzero(a, axis=1) | np.add.reduce(a, 1) | np.logical_xor.reduce(p) | a.cumsum()
np.multiply.outer(v, x) | np.add.accumulate(a, 1) | np.cumprod(x, 1) | np.cumulative_sum(v)
np.cumulative_prod(x, axis=0, include_initial=True) | np.average(a, 2, abs(v) + 1)
np.nansum(a, 0) | np.nanprod(x) | np.nancumsum(a, 1) | np.nancumprod(v) | np.nanmean(a, 1)
np.nanvar(a) | np.nanstd(a, 2) | np.cov(x) | np.cov(v, w, bias=True) | np.corrcoef(s)
a.reshape(-1, n) | np.reshape(a, (n, -1), order='F') | a.ravel() | a.flatten() | a.T | a.mT
np.transpose(a, (1, 2, 0)) | a.transpose(0, 2, 1) | a.swapaxes(0, -1) | np.moveaxis(a, 0, -1)
np.rollaxis(a, 2) | np.matrix_transpose(a) | np.linalg.matrix_transpose(x) | a[:1].squeeze(0)
np.expand_dims(a, (0, 2)) | np.atleast_1d(v[0], x) | np.atleast_2d(v) | np.atleast_3d(x)
np.broadcast_to(v, (2, m, n)) | np.broadcast_arrays(v, a, x[:, :1]) | np.flip(a, (0, 2))
np.fliplr(a) | np.flipud(a) | np.rot90(a, 3, (1, 2)) | np.split(a, [1], 1) | np.unstack(x)
np.array_split(a, 3, -1) | np.hsplit(a, [1, 2]) | np.vsplit(a, l) | np.dsplit(a, [1])
(a.real, a.imag, np.real(x), x.conjugate(), np.imag(x)) | a.diagonal(1, 0, 2) | np.linalg.diagonal(a, offset=-1)
np.diag(v, -1) | np.diag(v, 2) | np.diag(x) | sliding_window_view(a, (2, 2), (2, 1)) | np.trace(a, 1)
np.linalg.trace(a) | np.tril(a, -1) | np.triu(v) | np.zeros_like(a) | np.ones_like(a, float, shape=2)
np.full_like(x, v) | np.empty_like(a).shape | np.zeros((2, n), like=a) + v | np.ones(2, int, like=a)
np.empty(3, like=a).size | np.full((2, n), v, like=a) | np.arange(9, 1, -2, like=a) | a.copy()
np.eye(2, n, 1, like=a) | np.identity(2, like=a) | np.tri(m, n, -1, like=a) | np.copy(a)
np.array([v, w * 2], like=a) | np.asarray(a, complex, like=a) | np.asanyarray(x, like=a)
np.ascontiguousarray(a.T, like=a) | a.astype(bool) | np.astype(a, np.complex64) | np.meshgrid(v, x[0])
np.meshgrid(v, w, v, indexing='ij', sparse=True) | (np.shape(a), np.ndim(a), np.size(a, 1), len(a))
(np.iscomplexobj(a), np.isrealobj(a), np.can_cast(a, int), np.result_type(a, 1.0).itemsize)
np.concatenate([a, b[:, :1], p], 1) | np.concatenate((x, v), None) | np.stack([a, b], -2)
np.vstack([v, x]) | np.hstack([x, x]) | np.hstack([v[0], v]) | np.dstack([x, x]) | np.append(x, v)
np.column_stack([v, x.T]) | np.pad(a, 1) | np.pad(x, ((1, 2), (0, 3)), constant_values=(1, v[0]))
np.pad(x, (2, 9), 'reflect') | np.pad(x, 2, 'edge') | np.pad(x, (1, 0), 'wrap') | np.pad(v, 2, 'symmetric')
np.roll(a, 1) | np.roll(a, (-1, 7), (0, 2)) | np.roll(a, i[0, 0, 0], 1) | np.tile(x, (2, 1, 3))
a.repeat(2, 1) | np.repeat(v, np.arange(n)) | np.delete(a, 1, 2) | np.fft.fftshift(x) | np.fft.ifftshift(a, 1)
a.take(i, 2) | np.take(x, i * 3, mode='wrap') | np.take(v, i * 3, mode='clip') | np.take_along_axis(a, i, 2)
np.take_along_axis(a[:1], i[:, :1], -1) | a[..., i] | a[np.arange(l), 1:, i[:, 0, 0]] | a[i[0, 0, 0] % l]
a @ x.T | v @ a.mT | a @ v | v @ w | a[:1] @ b.mT | np.dot(a, b.mT) | x.dot(v) | np.dot(v[0], x) | np.inner(a, x)
np.vdot(a, b) | np.outer(x, v) | np.linalg.outer(v, w) | np.tensordot(a, b, ([0, 2], [0, 2])) | np.tensordot(a, x)
np.linalg.tensordot(a, v, axes=1) | np.vecdot(a, x) | np.linalg.vecdot(a, b, axis=1) | np.linalg.matmul(x, v)
np.matvec(a, v) | np.vecmat(v, a.mT) | np.kron(x, v) | np.linalg.multi_dot([v, x.T, x, s])
np.einsum('ijk,ilk->lij', a, b) | np.einsum('...k,jk,k', a, x, v) | np.einsum('ii->i', s) | np.einsum('ii', s)
np.einsum('ijk,ijk,jk->j', a, b[:1], x) | np.einsum(a, [0, 1, 2], v, [2], [1]) | np.einsum('ij,k->kji', x, v)
np.block([[s, x.T], [v, x[:, 0]]]) | np.block([v, 1]) | s[np.ix_(i[0, 0], [1, 0])] | a.sum(0, None, None, True)
np.convolve(a.ravel(), v) | np.convolve(v, a.ravel(), 'same') | np.correlate(a.ravel(), v)
np.correlate(v, a.ravel(), 'same') | np.correlate(v, x.ravel(), 'full') | np.diff(a, 2, 1, prepend=b)
np.diff(a, append=v[0]) | np.trapezoid(a, dx=0.5, axis=1) | np.polyval(v, x) | np.isin(a, v)
np.linalg.norm(a) | np.linalg.norm(a, 1, -1, True) | np.linalg.norm(x, np.inf) | np.linalg.norm(a, -1, (2, 0))
np.linalg.vector_norm(a, axis=(0, 1), ord=3) | np.linalg.vector_norm(a, ord=0) | np.linalg.matrix_norm(a)
np.linalg.solve(s, a.mT) | np.linalg.solve(s, v) | np.linalg.inv(s) | np.linalg.det(s[::-1]) | np.linalg.slogdet(s[::-1])
np.linalg.matrix_power(s, 3) | np.linalg.cholesky(s @ s.conj().T) | np.linalg.cholesky(s @ s.conj().T, upper=True)
np.fft.fft(a, 5, 1) | np.fft.ifft(a, norm='ortho') | np.fft.irfft(a) | np.fft.fft2(a) | np.fft.ifft2(x, (3, 2))
np.fft.fftn(x, norm='forward') | np.fft.ifftn(x) | np.fft.irfft2(a) | np.fft.irfftn(x, (3, 5), (1, 0))
a[p].sum() | x[p[0, :, 0] + (np.arange(m) < 1)].mean(0) | (a[p] * 2 + b[p]).sum() | a[:, p[0]].prod(1)
c = a.copy(); c[p] = 3; c | c = a.copy(); c[p] += b[p]; c | c = x.copy(); c[p[0, :, 0]] = v; c
c = a.copy(); c[:, 1:, ::-2] = b[:, :1, :1]; c | c = a.copy(); c[..., i[0, 0]] = b[..., :2]; c
c = a.copy(); c.T[0] *= b[..., 1].T; c | c = v.copy(); np.add.at(c, i, w[0]); c | c = a.copy(); c.fill(v[0]); c
c = a.copy(); np.put_along_axis(c, i, b[..., :2], 2); c | c = a.copy(); np.copyto(c, v, where=p); c
c = x.copy(); np.fill_diagonal(c, v); c | c = a.copy(); np.putmask(c, p, v); c
c = a.copy(); np.multiply(a, b, out=c, where=p); c | c = x.copy(); np.prod(a, 0, x.dtype, out=c); c
c = np.zeros(n, a.dtype); c += v; c *= w; c | k = abs(i[0, 0, 0]) % (n - 1); c = v.copy(); c[k:k + 2] = w[k + 1 - 1:2 + k]; c
"""
REAL = """
a // (abs(b) + 1) | divmod(a, 3) | a ** 3 | np.clip(a, b, 2) | a.clip(max=1) | np.round(a * 7, 1) | np.around(a * 7, -1)
np.nan_to_num(np.where(p, a, np.where(b > 0, np.inf, np.nan)), posinf=9) | np.nan_to_num(np.where(p, a, -np.inf)) < -1e30
np.logspace(v, w, 3, base=2) | np.max(a, 1, None, True, 1) | round(v[0] / 3, 1) | np.sinc(a) | np.angle(a + 1j * b, True) | np.isposinf(a / b) | np.isneginf(a / b)
a.max() | np.min(a, 1, where=p, initial=1) | np.amax(a, (0, 1)) | np.amin(a, -1, keepdims=True) | np.ptp(a, 0)
a.argmax() | np.argmin(a, 1, keepdims=True) | np.maximum.accumulate(a, 2) | np.logaddexp.reduce(a, 1)
np.nanmax(np.where(p, a, np.nan), 0) | np.nanmin(a) | np.fmax.reduce(a) | np.nanargmax(a, 1) | np.nanargmin(a)
np.argmax(np.where(p, a, np.nan), 2) | np.sort(np.where(p, a, np.nan), 1) | np.sort(a, None) | a.argsort(0, stable=True)
np.partition(a, 1)[..., 1] | np.take_along_axis(a, np.argpartition(a, 1), -1)[..., 1] | c = a.copy(); c.sort(1); c
np.median(a) | np.median(a, (0, 2), keepdims=True) | np.quantile(a, 0.3, 1) | np.percentile(a, [10, 100], (1, 2), keepdims=True)
np.quantile(a, abs(i[0, 0]) / n) | np.searchsorted(np.sort(v), a) | np.sort(a, None).searchsorted(b, 'right')
np.digitize(a, np.sort(v)) | np.digitize(a, [2, 1, -1], True) | np.interp(a, np.arange(n) - 1.5, v) | np.interp(x, [0, 2], v[:2], 5, 6)
np.bincount(i.ravel() % n, minlength=n) | np.bincount(np.arange(n) // 2, v) | np.histogram(a, 3, (-1, 2), weights=b)
np.histogram(a, 4) | np.histogram(a, [-1, 0, 3], density=True) | np.linspace(v, w, 4, axis=1) | np.linspace(0, v[0], 3, False)
np.gradient(a) | np.gradient(x, 0.5, axis=1) | np.trapezoid(a, v) | np.cross(a[..., [0, 1, 0]], b[..., [1, 1, 0]])
np.linalg.cross(v[[0, 1, 1]], w[[1, 0, 0]]) | np.fft.rfft(a) | np.fft.rfft2(a) | np.fft.rfftn(x) | a.view(f'u{a.itemsize}') > 0
c = v.copy(); np.maximum.at(c, i, a[..., :2]); c | c = v.copy(); np.subtract.at(c, i, 1); c | a[a >= a.mean()].min()
np.apply_along_axis(lambda r: np.outer(r, r[:2]), 1, a) | np.unravel_index(a.argmax(), a.shape) | c = a.copy(); c[p] = np.where(b[p] > 0, a[p].clip(0, 1), b[p]); c
"""


def _split(table):
    return [case for line in table.strip().splitlines() for case in line.split(" | ")]


CASES = _split(ANY) + _split(REAL)


def types_for(case):
    is_exact = not re.search(r"linalg\.(solve|inv|s?l?o?g?det|chol)|corrcoef", case)
    is_signed = not re.search(r"cross|ptp|quantile|percentile|subtract|gradient|trapez| - ", case)
    return [
        *("float64", "float32"),
        *("int32", "int64") * is_exact,
        *("uint8", "bool") * (is_exact and is_signed and not re.search(r"\+=|\*=|at\(|hist", case)),
        *("complex128",) * (case in _split(ANY)),
    ]


def arrays_for(dtype, dims, seed):
    rng, (_, m, n) = np.random.default_rng(seed), dims

    def draw(*shape):
        values = rng.standard_normal(shape) * (1 if dtype[0] in "fc" else 2)
        values = values + 1j * rng.standard_normal(shape) if dtype[0] == "c" else values
        return (
            values > 0 if dtype == "bool" else abs(values) if dtype[0] == "u" else values
        ).astype(dtype)

    return {
        "a": draw(*dims), "b": draw(*dims), "x": draw(m, n), "v": draw(n), "w": draw(n),
        "s": (draw(n, n) + 6 * np.eye(n)).astype(dtype), "p": rng.random(dims) < 0.5,
        "i": rng.integers(-n, n, (*dims[:2], 2)),
    }  # fmt: skip


def function_of(case, arrays):
    """The case as a function, and the arrays that it takes as keywords."""
    *statements, result = case.split("; ")
    used = {name: x for name, x in arrays.items() if re.search(rf"\b{name}\b", case)}
    scope = {"np": np, "special": special, "sliding_window_view": sliding_window_view}
    scope |= dict(zip("lmn", arrays["a"].shape, strict=True))
    exec(f"def case({', '.join(used)}): {'; '.join([*statements, f'return {result}'])}", scope)
    return scope["case"], used


def in_numpy(function, *arguments, **keywords):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return function(*arguments, **keywords)


def traced(function, backend="interpreter", **options):
    return xlapy.jit(function, backend=backend, **options)


def assert_agree(got, expected, ulps=64, scaled=True):
    """The same nesting, shapes and types. An error is relative to the largest value, or its own."""
    for a, b in zip(optree.tree_leaves(got), optree.tree_leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            info = np.finfo(b.dtype)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1) if scaled else info.smallest_normal
            tolerance = ulps * float(info.eps)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * float(scale))


def share_of_examples(part):
    """For a property with hundreds of cases. The soak profile still multiplies it."""
    return settings(
        max_examples=max(1, int(settings.default.max_examples / part)), phases=[Phase.generate]
    )
