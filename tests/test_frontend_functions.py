"""Traced NumPy gives NumPy's values and types, and its writes have NumPy's effects."""

import importlib
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy_cases import (
    CASES,
    arrays_for,
    assert_agree,
    function_of,
    in_numpy,
    share_of_examples,
    traced,
    types_for,
)
from scipy import special
from support import assert_same

import xlapy
from xlapy.frontend.dispatch import FUNCTIONS
from xlapy.frontend.functions.ufuncs import UFUNCS

importlib.import_module("xlapy.frontend.functions.special")

ELEMENTWISE = [ufunc for ufunc in UFUNCS if not ufunc.signature]
OF_NUMPY = [ufunc for ufunc in ELEMENTWISE if getattr(np, ufunc.__name__, None) is ufunc]
OF_SCIPY = [ufunc for ufunc in ELEMENTWISE if ufunc not in OF_NUMPY]
TYPES = ["float32", "float64", "int32", "int64", "uint8", "int8", "uint64", "float16", "bool"]
EDGES = [0.0, -0.0, 1, -1, 0.5, -2.5, 8, 1000, 1e-9, 3e-5, 88.9, -1e30, np.inf, -np.inf, np.nan]
seeds = st.integers(0, 2**32)


def by_name(ufunc):
    return ufunc.__name__


def samples(dtype, seed):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "b":
        return rng.random(99) < 0.5
    if np.dtype(dtype).kind in "iu":
        limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        return rng.permutation(np.append(rng.integers(-9, 70, 97).astype(dtype), limits))
    values = np.concatenate([EDGES * 3, rng.uniform(-1, 1, 27), rng.normal(0, 9, 27)])
    return in_numpy(rng.permutation(values).astype, dtype)


@pytest.mark.parametrize("ufunc", OF_NUMPY, ids=by_name)
@share_of_examples(10)
@given(st.lists(st.sampled_from([*TYPES, 2, -3, 0.5, 300]), min_size=2, max_size=2), seeds)
def test_a_ufunc_agrees_with_numpy(ufunc, kinds, seed):
    kinds = [TYPES[seed % len(TYPES)] if ufunc.nin == 1 else kinds[0], kinds[1]][: ufunc.nin]
    inputs = [samples(k, [seed, n]) if k in TYPES else k for n, k in enumerate(kinds)]
    if ufunc is np.reciprocal and inputs[0].dtype.kind != "f":
        inputs = [
            inputs[0][inputs[0] != 0]
        ]  # NumPy casts infinity to an integer, which is undefined.
    function = traced(ufunc if seed % 2 else lambda x, *_: ufunc(x, *inputs[1:]))
    try:
        expected = in_numpy(ufunc, *inputs)
    except (TypeError, ValueError, OverflowError):
        with pytest.raises(xlapy.XlapyError):
            function(*inputs)
    else:
        assert_agree(
            function(*inputs), expected, ulps=8, scaled=ufunc.__name__.startswith("logadd")
        )


@pytest.mark.parametrize(
    ("dtype", "backend"), [("f2", "interpreter"), ("f4", "cpu"), ("f8", "interpreter")]
)
def test_frexp_and_ldexp_are_exact_from_subnormals_to_overflow(dtype, backend):
    def function(x, exponent):
        return *np.frexp(x), np.ldexp(x, exponent)

    rng, reach = np.random.default_rng(0), 3 * np.finfo(dtype).maxexp
    x = np.frombuffer(rng.bytes(40_000), dtype)
    arguments = x, rng.integers(-reach, reach, x.size)
    assert_same(
        map(np.asarray, traced(function, backend)(*arguments)), in_numpy(function, *arguments)
    )


@pytest.mark.parametrize("ufunc", OF_SCIPY, ids=by_name)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_special_function_agrees_with_scipy(ufunc, dtype):
    """Gamma's logarithm and its derivative have zeros, near which their error is absolute."""
    inputs = [samples(dtype, n) for n in range(ufunc.nin)]
    got, expected = np.asarray(traced(ufunc)(*inputs)), in_numpy(ufunc, *inputs)
    if ufunc in (special.gammaln, special.psi):
        got, expected = (y + np.copysign(1, expected) for y in (got, expected))
    # These magnify one rounding of a square, a logarithm or an angle, in SciPy as well.
    is_steep = ufunc.__name__ in ("erfc", "erfcx", "ndtr", "log_ndtr", "gamma", "psi")
    assert_agree(got, expected, ulps=512 if is_steep else 16, scaled=False)


@pytest.mark.parametrize("case", CASES)
@share_of_examples(20)
@given(st.tuples(*[st.integers(2, 4)] * 3), seeds)
def test_a_function_agrees_with_numpy(case, dims, seed):
    dtype = np.random.default_rng([seed, *case.encode()]).choice(types_for(case))
    function, arrays = function_of(case, arrays_for(str(dtype), dims, seed))
    assert_agree(traced(function)(**arrays), in_numpy(function, **arrays))


def test_every_traced_function_has_a_case():
    words = set(re.findall(r"\w+", " ".join(CASES))) | {"__call__"}
    names = {f.__name__ for f in FUNCTIONS if getattr(f, "__module__", "") != "_operator"}
    assert names <= words


def test_narrow_floats_keep_numpys_types():
    def function(x, w):
        return x * 2.5 + 1, np.tanh(x), x @ w, (x @ w).astype(x.dtype), x.max(1), abs(x) ** 0.5

    x, w = (samples("int8", n)[:9].reshape(3, 3).astype(ml_dtypes.bfloat16) for n in range(2))
    for got, expected in zip(traced(function)(x, w), function(x, w), strict=True):
        np.testing.assert_array_equal(np.asarray(got), expected, strict=True)


def test_a_power_of_the_base_has_a_whole_logarithm():
    for function, base in (np.log2, 2.0), (np.log10, 10.0):
        for dtype in np.float32, np.float64:
            powers = (base ** np.arange(-30, 31)).astype(dtype)
            np.testing.assert_array_equal(traced(function)(powers), np.arange(-30, 31))


@st.composite
def keys(draw, dims):
    """Any mixture of integers, slices, new axes, an ellipsis, integer arrays and masks."""
    if draw(st.booleans()) or 0 in dims:
        return draw(hnp.basic_indices(dims, allow_newaxis=True))
    rng, items = np.random.default_rng(draw(seeds)), []
    for size in dims:
        array = rng.integers(-size, size, [(2,), (3, 1), (1,), ()][rng.integers(4)])
        mask = rng.permutation(size) < 2
        choices = [array, array, draw(st.slices(size)), int(rng.integers(size)), mask]
        items += [choices[rng.integers(5)], *[None] * (rng.random() < 0.15)]
    cut = rng.integers(len(items) + 1)
    return (*items[:cut], *[...] * (rng.random() < 0.3), *items[cut:])


def with_traced_positions(function, x, key, *rest):
    """Calls `function(x, key, *rest)` with the key's integer arrays among the arguments."""
    items = key if isinstance(key, tuple) else (key,)
    given = {n: i for n, i in enumerate(items) if type(i) is np.ndarray and i.dtype != bool}

    def call(x, given, *rest):
        return function(x, tuple(given.get(n, item) for n, item in enumerate(items)), *rest)

    return traced(call)(x, given, *rest)


@share_of_examples(0.5)
@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4))
def test_reading_and_writing_by_any_key_agree_with_numpy(data, dims):
    def read_and_write(x, key, new):
        old, x = x[key].copy(), x.copy()
        x[key] = new
        x[key] += 1
        return old, x

    x, key = np.arange(np.prod(dims)).reshape(dims), data.draw(keys(dims))
    new = -np.arange(x[key].size).reshape(x[key].shape)
    expected = read_and_write(x, key, new)
    assert_agree(traced(lambda x, new: read_and_write(x, key, new))(x, new), expected)
    assert_agree(with_traced_positions(read_and_write, x, key, new), expected)


STEPS = {
    "slice": lambda x: x[..., ::-1][1:],
    "stride": lambda x: x[::2],
    "row": lambda x: x[-1, ...],
    "turn": lambda x: x.T,
    "flat": lambda x: x.reshape(-1),
    "ravel": lambda x: x.ravel(),
    "pairs": lambda x: x.reshape(*x.shape[:-1], 2, -1),
    "new axis": lambda x: np.expand_dims(x, 0),
    "half": lambda x: np.array_split(x, 2)[0],
    "copy": lambda x: x.copy(),
    "sum": lambda x: x + 0,
    "roll": lambda x: np.roll(x, 0),
    "no difference": lambda x: np.diff(x, 0),
    "chosen": lambda x: x[[0]],
    "same": lambda x: np.asarray(x, like=x),
    "dense": lambda x: np.ascontiguousarray(x, like=x),
    "einsum": lambda x: np.einsum("...->...", x),
    "wide": lambda x: np.broadcast_to(x, (2, *x.shape)),
    "add": lambda x: x.__iadd__(100),
    "set": lambda x: x.__setitem__(0, -1) or x,
    "mask": lambda x: x.__setitem__(x % 3 == 0, 7) or x,
    "out": lambda x: np.negative(np.flip(x), out=x),
}
AMBIGUOUS = {"flat", "ravel", "dense", "einsum"}


@share_of_examples(0.3)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(1, 3)), max_size=6),
    st.sampled_from("CF"),
)
def test_a_write_through_any_views_is_numpys_or_an_error(steps, order):
    def function(x):
        made = [x]
        for name, back in steps:
            made.append(STEPS[name](made[-min(back, len(made))]))
        return made

    ours, theirs = (np.arange(24).reshape(2, 3, 4).copy(order) for _ in range(2))
    try:
        expected = function(theirs)
    except (ValueError, IndexError, TypeError):
        return
    try:
        got = traced(function)(ours)
    except xlapy.XlapyError as error:
        assert "strides would decide" in str(error) or "read-only" in str(error)
        assert AMBIGUOUS & {name for name, _ in steps}
    else:
        assert_agree([ours, *got], [theirs, *expected])
