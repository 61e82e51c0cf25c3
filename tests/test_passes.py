"""The passes before fusion: each does what it says, and keeps the value."""

import numpy as np
import pytest
from support import assert_same, check, hlo, module_of, normal, on_compiled_backends, run, whole

import xlapy
from xlapy.errors import ArgumentError
from xlapy.hlo import builder, interpreter
from xlapy.hlo.shape import flatten
from xlapy.hlo.verifier import verify
from xlapy.passes.algebraic_simplifier import RULES
from xlapy.passes.rewrite import rewrite


def opcodes(program, **options):
    module = xlapy.compile(program, "sim", xlapy.Options(**options)).module
    return [x.op.opcode for x in module.instructions()]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_fires_on_its_example_and_keeps_the_value(rule):
    module = xlapy.parse(hlo(rule.example))
    arguments = [normal(*x.shape.dims, dtype=x.shape.dtype.numpy) for x in module.entry.parameters]
    expected = flatten(interpreter.evaluate(module.entry, *arguments))
    assert rewrite(module.entry, [rule.match])
    verify(module)
    assert_same(flatten(interpreter.evaluate(module.entry, *arguments)), expected)


def test_a_scatter_into_a_constant_scalar_adds_its_update():
    text = hlo(
        "c = f32[] constant(2); i = s32[0] parameter(0); u = f32[] parameter(1)\n"
        "y = f32[] scatter(c, i, u), update_window_dims={}, inserted_window_dims={},"
        " scatter_dims_to_operand_dims={}, index_vector_dim=0, to_apply=add_f32"
    )
    assert xlapy.compile(text, "sim")(np.int32([]), np.float32(3)).item() == 5


def test_a_rule_can_be_turned_off_and_a_misspelt_name_is_an_error():
    text = hlo("x = f32[4] parameter(0); n = f32[4] negate(x); y = f32[4] negate(n)")
    assert "negate" not in opcodes(text)
    assert opcodes(text, disable=["cancel_involutions"]).count("negate") == 2
    with pytest.raises(ArgumentError, match="cannot disable 'cancel_involution'"):
        opcodes(text, disable=["cancel_involution"])


@on_compiled_backends
def test_identities_of_real_numbers_are_not_applied_to_floats(backend):
    x = np.float32([-0.0, 0.0, np.inf, np.nan, 1.5, 3e38])
    module = module_of(
        lambda x: [x + 0, x * 0, x - x, x / x, 0 - x, (x + 1e8) - 1e8, x / 3, x / 2**-130], x
    )
    for got, expected in zip(
        run(module, x, backend=backend), run(module, x, backend="interpreter"), strict=True
    ):
        assert_same(
            [got, np.signbit(got) & (got == 0)], [expected, np.signbit(expected) & (expected == 0)]
        )


def test_equal_work_is_done_once_even_with_separate_combiners():
    x = normal(40, 50)
    module = module_of(
        lambda x: builder.reduce("add", x * x, [1]) - builder.reduce("add", x * x, [1]), x
    )
    assert [opcodes(module).count(name) for name in ("multiply", "reduce")] == [1, 1]


def test_constants_fold_and_dead_code_goes():
    text = hlo(
        "x = f32[] parameter(0); a = f32[] constant(2); s = f32[] sqrt(a); d = f32[] tanh(x); y = f32[] multiply(x, s)"
    )
    assert not {"sqrt", "tanh"} & set(opcodes(text))
    assert_same(run(text, np.float32(3)), [np.float32(3) * np.sqrt(np.float32(2))])


def test_a_product_skips_its_rounding_only_if_it_has_one_reader():
    x = np.float32([1 + 2**-12])
    alone, shared = module_of(lambda x: x * x - 1, x), module_of(lambda x: [x * x - 1, x * x], x)
    unrounded, rounded = np.float32([2**-11 + 2**-24]), np.float32([2**-11])
    assert_same(run(alone, x), [unrounded])
    assert_same(run(alone, x, disable=["contract_multiply_add"]), [rounded])
    assert_same(run(shared, x)[:1], [rounded])


def test_every_instruction_knows_its_origin():
    callee = "f { p = f32[8,9] parameter(0) t = f32[9,8] transpose(p), dimensions={1,0} }"
    text = hlo(
        "x = f32[8,9] parameter(0); c = f32[9,8] call(x), to_apply=f; e = f32[9,8] tanh(c)",
        before=callee,
    )
    lines = text.splitlines()
    for x in xlapy.compile(text, "sim").module.instructions():
        assert f"{x.origin.name} = " in lines[x.origin.line - 1]


@on_compiled_backends
@pytest.mark.parametrize(
    ("dims", "axes"), [((300_001,), [0]), ((70_000, 6), [0]), ((3, 9, 40_000), [0, 2])]
)
def test_a_long_reduction_is_split_and_still_takes_its_initial_value_once(backend, dims, axes):
    x = whole(*dims)

    def total(x):
        op = xlapy.hlo.ops.Reduce(tuple(axes), builder.combiner("add", x.array.dtype))
        return builder.make(op, x, builder.constant(x, 100))

    executable = check(module_of(total, x), x, backend=backend)
    is_in_clusters = "across_cluster" in executable.kernels[0].source
    assert len(executable.kernels) == 2 - is_in_clusters or backend == "cpu"


def test_a_chain_of_thousands_of_instructions_compiles():
    x = np.arange(8, dtype=np.int32)

    def chain(x):
        for n in range(1500):
            x = x * 3 if n % 2 else x + n
        return x

    check(module_of(chain, x), x)


def test_reading_each_step_at_two_places_does_not_blow_up():
    x = whole(64, dtype=np.int32)

    def steps(x):
        for _ in range(30):
            x = builder.slice_axis(x, 0, 1, x.array.size) + builder.slice_axis(
                x, 0, 0, x.array.size - 1
            )
        return x

    check(module_of(steps, x), x)


@pytest.mark.parametrize("dtype", ["i1", "i4", "u4"])
def test_a_one_hot_scatter_over_several_axes_drops_what_is_out_of_range(dtype):
    kind = {"i1": "s8", "i4": "s32", "u4": "u32"}[dtype]
    text = hlo(
        f"i = {kind}[4,2,3] parameter(0); u = s32[4,3] parameter(1); c = s32[] constant(7);"
        "x = s32[3,2,200,4,2] broadcast(c), dimensions={};"
        "y = s32[3,2,200,4,2] scatter(x, i, u), update_window_dims={}, inserted_window_dims={1,2,4},"
        " scatter_dims_to_operand_dims={4,2}, input_batching_dims={0,3},"
        " scatter_indices_batching_dims={2,0}, index_vector_dim=1, to_apply=add"
    )
    indices = np.random.default_rng(0).choice([0, 1, 0, 1, 2, -100], (4, 2, 3)).astype(dtype)
    executable = check(text, indices, np.arange(1, 13, dtype="i4").reshape(4, 3))
    assert [kernel.name[:4] for kernel in executable.kernels] == ["loop"]
