"""What a user can change through `Options`, which the cache must never confuse."""

import numpy as np
import pytest
from support import hlo, on_all_backends, on_compiled_backends, run

import xlapy
from xlapy.explain import step_through
from xlapy.hlo import builder

X = np.float32([1, 2, 3])
TEXT = hlo("x = f32[3] parameter(0); n = f32[3] negate(x); y = f32[3] multiply(n, x)")


def scaling_negations(factor):
    def rule(x):
        if x.op.opcode == "negate":
            return builder.apply("multiply", x.operands[0], factor)
        return None

    return rule


def scaling_the_result(factor):
    def scale(module):
        module.entry.root = builder.apply("multiply", module.entry.root, factor)

    return scale


def test_rules_and_passes_that_differ_only_in_a_closure_give_their_own_results():
    assert run(TEXT, X)[0].tolist() == [-1, -4, -9]
    for factor in 2, 3:
        own = run(TEXT, X, rules=[scaling_negations(factor)])
        np.testing.assert_array_equal(own[0], factor * X * X)
        own = run(TEXT, X, passes={"simplify": scaling_the_result(factor)})
        np.testing.assert_array_equal(own[0], -factor * X * X)
    assert run(TEXT, X)[0].tolist() == [-1, -4, -9]


@on_all_backends
def test_an_op_of_ones_own(backend):
    text = hlo('x = f32[3] parameter(0); y = f32[3] custom-call(x), custom_call_target="shift"')
    for by in 1, 2:
        calls = {"shift": lambda x, by=by: builder.apply("add", x, by)}
        np.testing.assert_array_equal(run(text, X, backend=backend, custom_calls=calls)[0], X + by)


def changes_the_type(module):
    module.entry.root = builder.reshape(module.entry.root, (3, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": {"simplfy": print}}, "after 'simplfy'; the choices are .*simplify"),
        ({"disable": ["cse2"]}, "cannot disable 'cse2'"),
        ({"passes": {"simplify": changes_the_type}}, "changes_the_type is wrong"),
        ({"passes": {"simplify": lambda module: 3}}, "returns int, not a Module"),
        ({"passes": [print]}, "take dicts"),
        ({"edits": {"absent": ""}}, "absent"),
    ],
)
def test_a_wrong_plug_in_is_named(options, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        run(TEXT, X, **options)


@on_compiled_backends
def test_an_edited_kernel_runs(backend):
    (kernel,) = xlapy.compile(TEXT, backend).kernels
    for operator, expected in ("+", 0 * X), ("-", -2 * X):
        edits = {kernel.name: kernel.source.replace("n * x", f"n {operator} x")}
        np.testing.assert_array_equal(run(TEXT, X, backend=backend, edits=edits)[0], expected)


def test_stepping_shows_each_variable_as_it_is_set():
    statements = step_through(xlapy.compile(TEXT, "sim"), X)
    negation = next(statement for statement in statements if statement.text.startswith("n = "))
    assert negation["n"].ravel()[:3].tolist() == [-1, -2, -3]
    with pytest.raises(xlapy.XlapyError, match="no 'y'"):
        negation["y"]
