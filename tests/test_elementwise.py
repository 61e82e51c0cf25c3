"""Each elementwise op and conversion, on each backend, against the interpreter's NumPy meaning."""

import numpy as np
import pytest
from support import COMPILED, assert_same, check, module_of, on_compiled_backends, run

from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import BY_NAME, BY_NUMPY, F32, F64
from xlapy.hlo.ops.elementwise import DIRECTIONS, FUNCTIONS

REAL_TYPES = [dtype for dtype in BY_NUMPY.values() if dtype.kind != "complex"]
# The largest error of each function in f32 and f64, in units in the last place. docs/numerics.md
# repeats this. All other functions are exact.
ULPS = {
    "exponential": 2, "exponential-minus-one": 2, "log": 2, "log-plus-one": 2, "tanh": 3,
    "logistic": 4, "erf": 5, "sine": 2, "cosine": 2, "tan": 4, "atan2": 3, "power": 4, "rsqrt": 2,
    "cbrt": 4,
}  # fmt: skip


def awkward(dtype, count=2048, seed=0):
    """Edge cases, then random bit patterns, then moderate values."""
    generator = np.random.default_rng([seed, dtype.bits])
    if dtype.kind == "pred":
        return generator.integers(0, 2, count).astype(bool)
    values = generator.integers(
        0, 2 ** min(8, dtype.bits), count * dtype.numpy.itemsize, np.uint8
    ).view(dtype.numpy)
    with np.errstate(all="ignore"):
        values[count // 2 :] = (
            (generator.standard_normal(count // 2) * 4)
            .astype(np.float32 if dtype.is_float else int)
            .astype(dtype.numpy)
        )
        edges = (
            [0.0, -0.0, 1, -1, 0.5, -2.5, np.nan, np.inf, -np.inf, 2.0**31, 65520, 1e-40]
            if dtype.is_float
            else [0, 1, dtype.bits]
        )
        edges = np.concatenate(
            [
                np.array(edges).astype(dtype.numpy),
                np.array(dtype.limits, dtype.numpy),
                np.array([-1]).astype(dtype.numpy),
            ]
        )
    pairs = np.repeat(edges, len(edges)) if seed else np.tile(edges, len(edges))
    values[: len(pairs)] = pairs
    return values


def assert_within_ulps(got, expected, ulps, name):
    dtype = BY_NUMPY[expected.dtype]
    if not dtype.is_float:
        return np.testing.assert_array_equal(got, expected, name)
    keys = [ops.elementwise.total_order_key(x).astype(object) for x in (got, expected)]
    distance = np.where((got != got) & (expected != expected), 0, abs(keys[0] - keys[1]))
    worst = distance.argmax()
    assert distance[worst] <= ulps, (
        f"{name}: element {worst} is {got[worst]}, not {expected[worst]}"
    )
    return None


@on_compiled_backends
@pytest.mark.parametrize(
    "name",
    [
        "pred",
        "s4",
        "u2",
        "s8",
        "u8",
        "s32",
        "u32",
        "s64",
        "u64",
        "f16",
        "bf16",
        "f32",
        "f64",
        "f8e4m3fn",
    ],
)
def test_every_function_of_every_type(backend, name):
    dtype = BY_NAME[name]
    x, y = awkward(dtype), awkward(dtype, seed=1)
    names = [n for n, f in FUNCTIONS.items() if dtype.kind in f.kinds and n != "complex"]
    module = module_of(
        lambda *xs: [builder.apply(n, *xs[: FUNCTIONS[n].arity]) for n in names], x, y
    )
    results = zip(
        names,
        run(module, x, y, backend=backend),
        run(module, x, y, backend="interpreter"),
        strict=True,
    )
    for function, got, expected in results:
        ulps = ULPS.get(function, 0)
        assert_within_ulps(got, expected, ulps if dtype in (F32, F64) else min(ulps, 1), function)


@on_compiled_backends
@pytest.mark.parametrize("name", ["pred", "s4", "u32", "s64", "bf16", "f32", "f64", "f4e2m1fn"])
def test_every_comparison(backend, name):
    x, y = awkward(BY_NAME[name]), awkward(BY_NAME[name], seed=1)
    orders = [None, "TOTALORDER"][: 1 + BY_NAME[name].is_float]
    check(
        module_of(
            lambda a, b: [builder.compare(d, a, b, o) for d in DIRECTIONS for o in orders], x, y
        ),
        x,
        y,
        backend=backend,
    )


@on_compiled_backends
@pytest.mark.parametrize("name", ["f32", "f64", "s64", "u32", "s4", "pred", "bf16", "f16"])
def test_conversion_to_and_from_every_type(backend, name):
    source, others = awkward(BY_NAME[name], 512), [awkward(dtype, 512) for dtype in REAL_TYPES]

    def both_ways(x, *rest):
        return [builder.convert(x, y.array.dtype) for y in rest] + [
            builder.convert(y, x.array.dtype) for y in rest
        ]

    module = module_of(both_ways, source, *others)
    results = (
        run(module, source, *others, backend=backend),
        run(module, source, *others, backend="interpreter"),
    )
    for number, (got, expected) in enumerate(zip(*results, strict=True)):
        assert_within_ulps(got, expected, 0, f"{name} and {REAL_TYPES[number % len(REAL_TYPES)]}")


@pytest.mark.parametrize("backend", COMPILED[1:])
@pytest.mark.parametrize("dtype", [t for t in REAL_TYPES if t.is_float and t.bits < 32], ids=str)
def test_rounding_to_a_narrow_float_at_every_tie(backend, dtype):
    with np.errstate(all="ignore"):
        exact = np.sort(
            np.arange(2**dtype.bits)
            .astype(f"u{dtype.numpy.itemsize}")
            .view(dtype.numpy)
            .astype(np.float32)
        )
        ties = exact[:-1] / 2 + exact[1:] / 2
        x = np.concatenate(
            [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), exact * 1.07]
        )
        expected = x.astype(dtype.numpy)
    (got,) = run(module_of(lambda x: builder.convert(x, dtype), x), x, backend=backend)
    assert_within_ulps(got[x == x], expected[x == x], 0, str(dtype))


@on_compiled_backends
def test_reduce_precision_rounds_as_the_narrower_type_does(backend):
    x = awkward(F32)
    x = x[~(abs(x) < 2.0**-14)]  # The op has no subnormals.
    with np.errstate(all="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    assert_same(
        run(
            module_of(lambda x: builder.make(ops.ReducePrecision(5, 10), x), x), x, backend=backend
        ),
        [expected],
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", COMPILED)
def test_complex_functions(backend):
    generator = np.random.default_rng(0)
    x, y = (generator.standard_normal((200, 2)).view(complex)[:, 0] for _ in range(2))
    names = [n for n, f in FUNCTIONS.items() if "complex" in f.kinds]
    module = module_of(
        lambda *xs: [builder.apply(n, *xs[: FUNCTIONS[n].arity]) for n in names], x, y
    )
    check(module, x, y, backend=backend, tolerance=1e-13)
