"""`jit` and `from_jax` as a caller sees them: signatures, donation, writes and errors."""

import copy
import dataclasses
import math
import pickle
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy_cases import assert_agree, traced
from scipy import special
from support import normal, on_all_backends, on_compiled_backends, python, run_on_xla

import xlapy
from xlapy import cond, grad, scan, vmap, while_loop
from xlapy.errors import ArgumentError, CheckError, TraceError

X, TABLE = normal(4, 3), np.arange(5.0)


def counting(function, jit=traced, **options):
    """The compiled function, and a list that grows each time that it is traced."""
    traces = []

    def counted(x, y=None, **keywords):
        traces.append(x)
        return function(x, y, **keywords)

    return jit(counted, **options), traces


def test_there_is_one_trace_for_each_signature():
    function, traces = counting(lambda x, y: x * 2)
    for x in (
        X,
        X + 1,
        np.asfortranarray(X),
        X.astype(">f4"),
        xlapy.device_put(X, "cpu"),
        jnp.asarray(X),
    ):
        for _ in range(2):
            assert_agree(function(x), np.asarray(x, np.float32) * 2)
    assert len(traces) == 1
    others = X[1:], X.astype(float), 1, 1.0, True, np.float64(1), np.array(1.0)
    for x in others * 2:
        assert_agree(function(x), x * 2)
    assert len(traces) == 1 + len(others)


def test_containers_keywords_and_python_numbers_pass_as_in_python():
    pair = namedtuple("pair", "a b")

    def function(tree, *rest, scale, act=np.tanh, mode="none"):
        joined = np.concatenate(list(tree.values()))
        return pair(
            act(joined) * (scale / 2), [rest[0].a + rest[0].b[0], None, 3, np.sqrt(scale) * joined]
        ), mode

    compiled = traced(function)
    for tree, act in (
        ({"b": X, "a": -X}, np.sin),
        ({"a": -X, "b": X}, np.sin),
        ({"a": -X, "b": X}, np.exp),
    ):
        arguments, keywords = (tree, pair(X, [2])), {"scale": 0.5, "act": act, "mode": "fast"}
        got, mode = compiled(*arguments, **keywords)
        assert (type(got), mode) == (pair, "fast")
        assert_agree(got, function(*arguments, **keywords)[0])


@pytest.mark.parametrize("jit", [xlapy.jit, xlapy.from_jax])
def test_a_call_is_never_mistaken_for_an_earlier_one_that_is_nested_like_it(jit):
    def function(tree, *, last=None):
        leaves = [x for x in jax.tree.leaves((tree, last)) if not isinstance(x, str)]
        return sum(x * 3**n for n, x in enumerate(leaves)), str(jax.tree.structure(tree))

    compiled, pair = jit(function, backend="interpreter"), namedtuple("pair", "a b")
    a, b = X, np.flip(X)
    trees = [
        *({"b": a, "a": b}, {"a": a, "b": b}, {"b": a, "c": b}, {"b": a, "a": b[0]}),
        *([a, b], (a, b), pair(a, b), [a, b, a], [a, [b]], [a, None], [a, "text"], [a, "other"]),
    ]
    for count, latest in enumerate(trees, 1):  # Its outline meets all the earlier trees.
        for tree in latest, *trees[:count]:
            (got, name), (expected, own) = compiled(tree), function(tree)
            assert_agree(got, expected)
            assert name == own
    for last in a, b, None, "text", a:
        assert_agree(compiled([a], last=last)[0], function([a], last=last)[0])


def test_one_leaf_among_many_changes_the_signature():
    function, many = traced(sum), [xlapy.device_put(X, "cpu")] * 40
    for last in many[0], many[0][0], X, 2.0, many[0]:
        assert_agree(function([*many, last]), sum([X] * 40) + np.float32(last))


def test_a_repeated_call_with_containers_and_settings_flattens_nothing():
    function = traced(lambda p, n, act: act(p["w"][0][:n]), static_argnums=1)
    function({"w": [X], "b": None}, 2, act=np.abs)
    function._flatten = None
    assert_agree(function({"w": [-X], "b": None}, 2, act=np.abs), abs(X[:2]))


def test_a_static_argument_counts_by_its_exact_value_however_it_is_passed():
    function, traces = counting(lambda x, y: np.copysign(x * y[0], y[0]), static_argnames="y")
    x, values = np.int8([1, 2]), [(1,), (1.0,), (True,), (0.0,), (-0.0,), [2]]
    for y in values * 2:
        expected = np.copysign(x * y[0], y[0])
        assert np.asarray(function(x, y)).tobytes() == expected.tobytes()
    assert len(traces) == len(values)
    assert_agree(traced(lambda x, n: x[:n], static_argnums=1)(x, n=1), x[:1])


def test_a_method_and_a_decorator_with_settings():
    class Model:
        weight = 3

        @xlapy.jit(static_argnums=0, backend="interpreter")
        def apply(self, x):
            """Scales."""
            return x * self.weight

    assert_agree(Model().apply(X), X * 3)
    assert Model.apply.__doc__ == "Scales."


@xlapy.jit(backend="interpreter")
def decorated(x):
    return x + 1


def test_a_jit_can_be_pickled_and_copied():
    wrapped = traced(np.roll, static_argnums=1, donate_argnums=0)
    wrapped(X, 1)
    for twin in pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(wrapped):
        assert_agree(twin(X, 1), np.roll(X, 1))
        assert (twin.settings, twin._donated) == (wrapped.settings, wrapped._donated)
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_value_put_into_an_arguments_container_must_be_returned():
    def step(state, returned):
        state["w"][0] = state["w"][0] * 2
        return state if returned else state["w"][0].sum()

    function = traced(step, static_argnums=1)
    assert_agree(function({"w": [X]}, True), [X * 2])
    with pytest.raises(TraceError, match=r"step sets state\.w\.0, which its caller would not see"):
        function({"w": [X]}, False)


def test_from_jax_without_jax_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "xlapy.frontend.jax_bridge", raising=False)
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ArgumentError, match="`jax` extra"):
        xlapy.from_jax(abs)


def test_a_tracer_of_jax_is_no_argument():
    with pytest.raises(ArgumentError, match="cannot pass x"):
        jax.jit(decorated)(X)


def test_a_transformation_keeps_the_settings_of_a_jit():
    function = traced(lambda x, n: (x[:n] ** 2).sum(), "sim", static_argnames="n")
    assert grad(function).executable(X, 2).backend == "sim"
    assert_agree(grad(function)(X, 2), 2 * X * (np.arange(4) < 2)[:, None])


def test_a_constant_is_captured_when_tracing():
    table = np.ones(3, np.float32)
    function = traced(lambda x: x * table)
    function(X)
    table[:] = 2
    assert_agree(function(X), X)


@on_all_backends
def test_a_donated_array_is_updated_in_place_and_then_unusable(backend):
    def step(state, position, row):
        state["table"][position] = row
        return row * 2, state

    function = traced(step, backend, donate_argnames="state")
    table, expected = xlapy.device_put(X, backend), X.copy()
    address, expected[2] = table._block.address, 7
    doubled, state = function({"table": table}, 2, np.float32([7, 7, 7]))
    assert_agree([doubled, state], [expected[2] * 2, expected])
    assert state["table"]._block.address == address
    with pytest.raises(ArgumentError, match=r"state\.table.*donated"):
        function({"table": table}, 2, X[0])


@on_compiled_backends
def test_a_write_to_an_argument_reaches_the_callers_array_or_is_refused(backend):
    def smooth(u, f):
        u[1:-1] = (u[:-2] + u[2:] + f[1:-1]) / 2

    function, ours, theirs = traced(smooth, backend), np.repeat(X, 2, 1), np.repeat(X, 2, 1)
    assert function(ours[:, ::2], ours[:, 1::2]) is None
    smooth(theirs[:, ::2], theirs[:, 1::2])
    assert_agree(ours, theirs)
    for u in xlapy.device_put(X, backend), jnp.asarray(X), np.broadcast_to(X, X.shape):
        with pytest.raises(
            ArgumentError, match=r"(?s)writes to u, which cannot change.*u\[1:-1\] ="
        ):
            function(u, X)
    with pytest.raises(ArgumentError, match="shares memory"):
        function(u := X.copy(), u[::-1])


def test_scalars_are_rebound_as_in_numpy():
    def function(x, count, cell):
        first, total = x[0, 0], x.sum()
        kept = total
        total += 1
        first *= 2
        count += 1
        cell += 1
        return x, kept, total, first, count

    cells = np.array(1.0), np.array(1.0)
    assert_agree([traced(function)(X, 1, cells[0]), cells[0]], [function(X, 1, cells[1]), cells[1]])


def test_the_module_knows_its_source_lines_and_runs_on_xla():
    def function(x, i):
        y = np.exp(x)
        return scan(lambda c, row: (c + row, c.max()), y[i], np.sort(y, 0))[0]

    module, line = (
        xlapy.jit(function, check_indices=False).lower(X, 1),
        function.__code__.co_firstlineno + 1,
    )
    (exponential,) = (x for x in module.instructions() if x.op.opcode == "exponential")
    assert exponential.where == f"exp (test_frontend_jit.py:{line})"
    assert f"source_line={line}" in str(module)
    assert all(x.origin for x in module.entry.graph if x.op.opcode not in ("parameter", "tuple"))
    assert_agree(run_on_xla(str(module), X, np.int64(1)), function(X, 1))
    assert_agree(xlapy.compile(str(module), "interpreter")(X, 1), function(X, 1))


def test_threads_trace_and_call_at_once():
    function = traced(lambda x: np.sort(x) * x.sum())
    arrays = [normal(n % 7 + 1, seed=n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_agree(list(pool.map(function, arrays)), [np.sort(x) * x.sum() for x in arrays])


def test_importing_xlapy_and_defining_a_function_import_no_compiler():
    script = "import sys, xlapy; xlapy.jit(len); print({'numba', 'networkx', 'scipy', 'jax'} & {*sys.modules})"
    assert python("-c", script).strip() == "set()"


def aliased(x):
    total = np.zeros(3)
    kept = total
    total += x[0]
    return kept


def into_constant(x):
    out = np.zeros(3)
    out[0] = x[0, 0]


def into_view_of_constant(x):
    out = np.zeros(3)
    out[1:] += x[0, 1:]


def through_reshape(x):
    x.T.reshape(-1)[0] = 1
    return x + 1


def into_outer(x):
    def step(carry, row):
        x[0] = row
        return carry, None

    return scan(step, 0, x)


def into_argument(x):
    x -= 1
    return x.sum()


MISTAKES = [
    (lambda x: x if x.sum() > 0 else -x, r"Python's if.*pred\[\] from gt.*np.where"),
    (lambda x: [x for _ in range(x.argmax())], r"a size, a range.*static_argnames"),
    (lambda x: np.zeros(x.argmax()), r"a size, a range"),
    (lambda x: math.exp(x[0, 0]), r"a Python number needs.*functions of numpy"),
    (lambda x: np.array([x[0], x[1]]), r"np.stack"),
    (lambda x: TABLE[x.argmax(0)], r"np.asarray\(table, like=x\)"),
    (lambda x: np.linalg.svd(x), r"cannot trace numpy.linalg.svd"),
    (lambda x: special.j0(x), r"cannot trace the ufunc j0"),
    (lambda x: np.add.reduceat(x, [0]), r"cannot trace add.reduceat"),
    (lambda x: x.strides, r"cannot trace the .strides"),
    (lambda x: np.unique(x), r"shape of numpy.unique depends on data"),
    (lambda x: np.where(x > 0), r"depends on data"),
    (lambda x: len(x[x > 0]), r"selection from traced f32\[4,3\].*np.where"),
    (lambda x: x[x > 0] + x[x < 0], r"selection from"),
    (lambda x: x[: x.argmax()], r"slice with a traced bound"),
    (lambda x: x - x.max(1), r"f32\[4,3\] and traced f32\[4\].*keepdims=True"),
    (lambda x: x @ x, r"matmul.*sizes 3 and 4"),
    (lambda x: x.sum(2), r"axis 2 is out of bounds"),
    (lambda x: x[4], r"index 4 is out of bounds"),
    (lambda x: np.pad(x, 1, "median"), r"mode 'median'"),
    (lambda x: np.sort(x, order="a"), r"unexpected keyword argument 'order'"),
    (lambda x: np.add(x, 1j, out=x), r"cannot write complex64 to float32"),
    (lambda x: np.broadcast_to(x, (2, 4, 3)).fill(0), r"read-only"),
    (lambda x: scan(lambda c, y: (y, c), x, x), r"one type.*f32\[4,3\] and f32\[3\]"),
    (lambda x: scan(lambda c, y: ((c, c), y), x, x), r"nested alike.*array and \(array, array\)"),
    (lambda x: scan(lambda c, y: c, x, x), r"must return a pair"),
    (lambda x: scan(lambda c, y: (c, y), 0, (x, x.T)), r"one length"),
    (lambda x: cond(x > 0, np.sin, np.cos, x), r"must be one value"),
    (lambda x: cond(x[0, 0], np.sin, np.sum, x), r"two branches must have one type"),
    (lambda x: grad(np.sin)(x), r"one real float, not traced f32\[4,3\]"),
    (lambda x: grad(lambda n: n * 1.5)(x.argmax()), r"with respect to s64"),
    (lambda x: grad(lambda y: while_loop(lambda z: z < 9, np.exp, y))(x[0, 0]), r"depends on data.*Use scan"),
    (lambda x: vmap(np.add)(x, x.T), r"sizes are \[3, 4\]"),
    (lambda x: vmap(np.add, (0, 2))(x, x), r"axis 2 of traced f32"),
    (lambda x: vmap(np.sin, 0, None)(x), r"out_axes is None"),
]  # fmt: skip
LOST_WRITES = [
    (aliased, r"total \+= x\[0\].*np.zeros_like"),
    (into_constant, r"out\[0\] = x\[0, 0\].*np.zeros_like"),
    (into_view_of_constant, r"out\[1:\] \+=.*np.zeros_like"),
    (through_reshape, r"x.T.reshape\(-1\)\[0\] = 1.*return x \+ 1"),
    (into_outer, r"enclosing function.*x\[0\] = row"),
    (grad(into_argument), r"under grad writes to an argument.*x -= 1"),
    (vmap(into_argument), r"under vmap writes to an argument"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES + LOST_WRITES)
def test_a_mistake_is_named_with_its_line_and_a_way_out(function, message):
    with pytest.raises(TraceError, match=f"(?s){message}") as caught:
        traced(function)(X.copy())
    line = function.__code__.co_firstlineno if function.__name__ == "<lambda>" else ""
    assert f"test_frontend_jit.py:{line}" in str(caught.value)
    assert_agree(traced(np.negative)(X), -X)  # No trace is left open.


def test_a_leaked_tracer_says_where_it_was_made():
    kept = []
    traced(lambda x: kept.append(np.exp(x)))(X)
    inner = traced(lambda x: (scan(lambda c, y: (c, kept.append(np.exp(y))), 0, x), kept[-1]))
    for use in (
        lambda: kept[0] + 1,
        lambda: np.asarray(kept[0]),
        lambda: traced(lambda x: x + kept[0])(X),
        lambda: traced(np.sin)(kept[0]),
        lambda: inner(X),
    ):
        with pytest.raises(
            xlapy.XlapyError, match=r"from exp \(test_frontend_jit.py:\d+\) is used after"
        ):
            use()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: traced(lambda x, config: x)(X, {"a": object()}), r"config\.a.*static_argnames"),
        (lambda: traced(lambda x: x)(np.ma.array(X)), "MaskedArray"),
        (lambda: traced(lambda x: x)(np.array(["a"])), "not an array of numbers"),
        (lambda: traced(lambda x: x)(2**70), "must be s64"),
        (lambda: traced(lambda x: x, static_argnums=0)(X), "hashable"),
        (lambda: traced(lambda x: x, static_argnames="y"), "no parameter 'y'"),
        (lambda: traced(lambda x: x, donate_argnums=1), "no parameter 1"),
        (lambda: traced(lambda x: x, "tpu")(X), "unknown backend"),
        (lambda: traced(lambda x: object())(X), "result holds an instance of object"),
        (lambda: xlapy.jit(3), "not int"),
    ],
)
def test_a_bad_argument_or_setting_is_our_error(call, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        call()


CHECKED = [
    (lambda x, i: x[i], 3, 4),
    (lambda x, i: x[:, i + np.arange(2)], -3, -4),
    (lambda x, i: x.copy().__setitem__(i, 0) or x, -4, 2**32),
    (lambda x, i: x[i : i + 2], 2, 3),
    (lambda x, i: np.int8(1) + i, 100, 300),
    (lambda x, i: scan(lambda c, y: (c + 1, y[c]), i, x)[1], -2, 0),
    (lambda x, i: cond(i < 9, lambda: x[i], lambda: x[0]), 9, 8),
    (
        lambda x, i: vmap(lambda j: cond(j < 9, lambda x: x[j], lambda x: x[0], x))(
            i + np.arange(2)
        ),
        9,
        8,
    ),
    (lambda x, i: while_loop(lambda s: (s != i) & (x[s, 0] < 99), lambda s: s + 1, 0), 3, 9),
    (lambda x, i: np.linalg.inv(x[:2, :2] * i), 1, 0),
    (lambda x, i: x[x > i].max(), 0, 9),
]


@pytest.mark.parametrize(("function", "good", "bad"), CHECKED)
def test_values_for_which_numpy_raises_are_an_error_not_a_wrong_result(function, good, bad):
    compiled = traced(function)
    assert_agree(compiled(X, good), function(X, good))
    with pytest.raises(
        CheckError, match=f"test_frontend_jit.py:{function.__code__.co_firstlineno}"
    ):
        compiled(X, bad)


def test_checks_pass_through_grad_and_can_be_turned_off():
    with pytest.raises(CheckError, match="axis of size 4"):
        traced(grad(lambda x, i: x[i].sum()))(X, 7)
    assert_agree(traced(lambda x, i: x[i], check_indices=False)(X, 7), X[-1])


def from_jax(function, backend="interpreter", **options):
    return xlapy.from_jax(function, backend=backend, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    activation: object
    repeats: int = dataclasses.field(metadata={"static": True})


@on_all_backends
def test_a_jax_function_keeps_its_containers_and_donates(backend):
    def step(layer, x, *, rate):
        def loss(weight):
            return layer.activation(x * weight).sum() * layer.repeats

        value, slope = jax.value_and_grad(loss)(layer.weight)
        return dataclasses.replace(layer, weight=layer.weight - rate * slope), {"loss": value}

    function, weight = from_jax(step, backend, donate_argnums=0), xlapy.device_put(X[0], backend)
    layer, metrics = function(Layer(weight, jnp.tanh, 2), jnp.asarray(X), rate=0.1)
    expected = step(Layer(X[0], jnp.tanh, 2), X, rate=0.1)
    assert_agree([layer.weight, metrics], [expected[0].weight, expected[1]])
    assert (layer.activation, layer.repeats) == (jnp.tanh, 2)
    with pytest.raises(ArgumentError, match="donated"):
        np.asarray(weight)


def test_a_jax_function_sees_the_types_that_jax_jit_gives_it():
    function, traces = counting(lambda x, y: x * y, from_jax)
    half, wide = X.astype(np.float16), X.astype(float)
    calls = (
        (half, 2.0),
        (half, np.float32(2)),
        (half, jnp.asarray(2.0)),
        (wide, 2),
        (X, 2),
        (X, True),
    )
    for arguments in calls * 2:
        assert_agree(function(*arguments), jax.jit(jnp.multiply)(*arguments))
    assert len(traces) == 4
    with jax.enable_x64():
        assert_agree(function(wide, 2), wide * 2)


def test_a_jax_function_may_have_constants_and_ignore_arguments():
    table = jnp.asarray(X)
    assert_agree(
        from_jax(lambda unused, x: (x * table + TABLE[:3], 1))(TABLE, X),
        [X * X + np.float32([0, 1, 2]), np.int32(1)],
    )
    assert from_jax(lambda: None)() is None


def test_jax_keys_go_in_and_come_out():
    def draw(key):
        return jax.random.fold_in(key, 1), jax.random.uniform(key, (3,))

    (key, got), (next_key, expected) = (f(jax.random.key(5)) for f in (from_jax(draw), draw))
    assert_agree([jax.random.key_data(key), got], [jax.random.key_data(next_key), expected])


def test_a_jax_function_can_be_called_and_differentiated_inside_numpy_code():
    inner = from_jax(lambda tree, scale: {"y": jax.nn.softmax(tree["x"] * scale)})
    got = traced(grad(lambda x: np.sum(inner({"x": np.sin(x)}, 2.0)["y"] ** 2)))(X)
    assert_agree(got, jax.jit(jax.grad(lambda x: jnp.sum(jax.nn.softmax(jnp.sin(x) * 2) ** 2)))(X))
