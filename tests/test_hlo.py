"""The parser, printer, verifier and fingerprint."""

import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED, assert_same, hlo, lowered, needs_shared, normal, python, run

import xlapy
from xlapy.errors import ShapeError, UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.graph import Computation, Module
from xlapy.hlo.verifier import verify

SUM = hlo(
    "x = f32[2,3]{1,0} parameter(0); c = f32[3] constant({1, -0, 2.5}); z = f32[] constant(0);"
    'b = f32[2,3] broadcast(c), dimensions={1}, metadata={op_name="a/*b*/{\\"" line=1};'
    "y = f32[2,3] multiply(x, b); ROOT s = f32[2] reduce(y, z), dimensions={1}, to_apply=add_f32"
)


def constant_module(value):
    entry = Computation("main")
    entry.root = entry.add(ops.Constant.of(value))
    return Module("constant", entry)


@pytest.mark.parametrize("dtype", BY_NUMPY.values(), ids=str)
def test_the_text_of_a_constant_keeps_every_bit(dtype):
    size = dtype.numpy.itemsize
    raw = np.random.default_rng(0).integers(0, 2 ** min(dtype.bits, 8), 2000 * size, np.uint8)
    value = (raw % 2 if dtype.kind == "pred" else raw).view(dtype.numpy).reshape(2, 10, 100)
    if dtype.is_float and size == 1:  # These NaNs have no payload in XLA's text.
        value = np.where(value != value, np.zeros((), dtype.numpy), value)
    parsed = xlapy.parse(str(constant_module(value)))
    assert parsed.entry.root.op.data == value.tobytes()


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: ("// a title\n" + text).replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" = ", "\t=\t").replace("\n", " \n\n\t"),
        lambda text: (
            "// saved by hand\n" + text.replace("\n", " // note\n").replace(", b)", ", /*rhs*/ b)")
        ),
        lambda text: text.replace("multiply(x, b)", "multiply(f32[2,3]{1,0} %x, f32[2,3] %b)"),
    ],
    ids=["crlf", "cr", "bom", "tabs", "comments", "long form"],
)
def test_how_a_file_is_saved_changes_nothing(respell):
    assert fingerprint(xlapy.parse(respell(SUM))) == fingerprint(xlapy.parse(SUM))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = f32[4] parameter(0); y = f32[4] add(x)", "line 9.*takes 2 operands, not 1"),
        ("x = f32[4] parameter(0); y = f32[4] and(x, x)", "line 9.*does not accept f32"),
        (
            "x = f32[4] parameter(0); y = f32[4] negate(x), flavour=1",
            "line 9.*unknown attribute flavour",
        ),
        (
            "x = f32[4] parameter(0); y = f32[4] transpose(x), dimensions={a}",
            "line 9.*cannot read dimensions",
        ),
        ("x = (f32[4]) parameter(0); y = f32[4] negate(x)", "line 9.*arrays, not tuples"),
        ("x = s8[] constant(300)", "line 8.*300 is out of range"),
        ("x = f32[2,2] constant({{1, 2, 3}, {4}})", "line 8.*braces"),
        ("x = f32[4]{1} parameter(0)", "line 8.*layout"),
        ("x = f33[4] parameter(0)", "line 8.*unknown element type"),
        ("x = f32[] parameter(0); y = f32[] parameter(0)", "line 9.*parameter 0 twice"),
        (
            "x = f32[4] parameter(0); y = f32[] reduce(x, x), dimensions={0}, to_apply=add",
            "line 9.*initial value",
        ),
    ],
)
def test_bad_hlo_names_its_line_and_cause(body, message):
    with pytest.raises(xlapy.XlapyError, match=message):
        xlapy.parse(hlo(body))


def test_everything_unsupported_is_listed_at_once():
    text = hlo(
        "x = f32[4] parameter(0); a = f32[4] collective-broadcast(x);"
        'b = f32[4] custom-call(a), custom_call_target="mine"; c = f32[4] ragged-dot(b, b)'
    )
    with pytest.raises(UnsupportedError) as caught:
        xlapy.compile(text, "sim")
    assert all(
        part in str(caught.value)
        for part in ("collective-broadcast", "'mine'", "ragged-dot", "line 11")
    )


@settings(max_examples=300)
@given(st.data())
def test_damaged_text_compiles_or_raises_only_our_error(data):
    pieces = re.findall(r"\w+|\W", SUM)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(pieces) - 1))
        pieces[at] = data.draw(st.sampled_from(["", "-1", "0", "99", *pieces, *ops.OPS]))
    try:
        executable = xlapy.compile("".join(pieces), "sim")
    except xlapy.XlapyError as error:
        assert "line" in str(error)
    else:
        verify(executable.module)


MALFORMED = {
    "empty": "empty", "truncated_paste": "line 6.*ends inside the operands of z",
    "escaped_newlines": "line 1.*repr", "two_modules": "line 8.*second HloModule",
    "elided_constant": r"line 5: w.*\{\.\.\.\}.*print_large_constants",
    "constant_wrong_count": "line 5: w.*3 values.*4", "undefined_operand": "line 5: bias is not defined",
    "undefined_computation": "line 6.*no computation region_0.4", "duplicate_name": "line 6: y.*line 5",
    "cycle": "line 5: b is used before", "unknown_opcode": "line 5.*exp.*exponential",
    "missing_attribute": "line 5.*compare.*direction", "parameter_gap": "line 5.*parameter 2.*parameter 1",
    "operand_shape_mismatch": r"line 6.*add.*f32\[4\].*f32\[5\]", "dtype_mismatch": "line 6.*f32.*s32",
    "result_shape_mismatch": "line 5.*reshape.*4.*6", "slice_out_of_range": "line 5.*limit 6.*4",
    "vendor_custom_call": r"cublas\$gemm.*line 5.*before optimization", "dynamic_dimension": "line 4.*static",
    "absurd_shape": "line 5.*too many", "deep_tuple": "line 4.*too deeply", "python_call_in_name": "line 5: ';'",
    "no_root": [-1, -2, -3, -4], "python_names": [-4, -16, -36, -64], "stablehlo_text": [-1, -2, -3, -4],
}  # fmt: skip


@needs_shared
@pytest.mark.parametrize(
    "name", sorted(path.stem for path in SHARED.glob("conformance/malformed/*.hlo"))
)
def test_malformed_files_get_their_stated_outcome(name):
    text, x = (SHARED / f"conformance/malformed/{name}.hlo").read_text(), np.float32([1, 2, 3, 4])
    if isinstance(MALFORMED[name], str):
        with pytest.raises(xlapy.XlapyError, match=MALFORMED[name]):
            xlapy.compile(text, "cpu")
    else:
        assert_same(run(text, x, backend="cpu"), [np.float32(MALFORMED[name])])


def test_stablehlo_runs_with_jaxlib_and_is_explained_without(monkeypatch):
    import jax

    x = normal(30)
    table = np.arange(30, dtype=np.float32)
    text = jax.jit(lambda x: x + table).lower(x).as_text()
    assert_same(run(text, x), [x + table])
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(xlapy.XlapyError, match=r"line 1: this is StableHLO.*dialect='hlo'"):
        xlapy.parse(text)


def test_names_from_the_input_never_become_code():
    names = [
        "lambda",
        "load",
        "cuda",
        "block",
        "k0",
        "step0",
        "f32",
        "out",
        "range",
        "a.b",
        "a-b",
        "a_b",
        "__import__",
        "_",
    ]
    lines = ["thread = f32[64] parameter(0)"]
    lines += [
        f"{new} = f32[64] add({old}, thread)"
        for old, new in zip(["thread", *names], names, strict=False)
    ]
    x = np.arange(64, dtype=np.float32)
    for backend in "sim", "cpu":
        assert_same(run(hlo(";".join(lines)), x, backend=backend), [x * (len(names) + 1)])
    module = xlapy.parse(hlo(";".join(lines[:2])))
    module.entry.root.name = '"""\nraise SystemExit(42)\n'
    assert_same(run(module, x), [x + x])


def break_by_cycle(entry):
    entry.set_operands(entry.root.operands[0], [entry.root, entry.root])


def break_by_shape(entry):
    entry.set_operands(entry.root.operands[0], entry.root.operands)


def break_by_op(entry):
    entry.root.op = ops.Transpose(None)


def break_by_root(entry):
    del entry.root


@pytest.mark.parametrize("damage", [break_by_cycle, break_by_shape, break_by_op, break_by_root])
def test_an_invalid_graph_is_refused_but_still_prints(damage):
    module = xlapy.parse(SUM)
    damage(module.entry)
    assert all(f" {name} = " in str(module) for name in "xcbys")
    with pytest.raises(ShapeError):
        verify(module)


def test_the_fingerprint_ignores_names_and_covers_every_bit():
    assert fingerprint(
        xlapy.parse(SUM.replace(" y", " w").replace("y =", "w =").replace("(y", "(w"))
    ) == fingerprint(xlapy.parse(SUM))
    values = [np.zeros(1200, np.float32) for _ in range(5)]
    values[1][600], values[2][600] = -0.0, np.nan
    values[3].view(np.uint32)[600] = 0x7FC00001
    values[4] = values[4].view(np.int32)
    assert len({fingerprint(constant_module(value)) for value in values}) == len(values)


def test_the_fingerprint_is_the_same_in_every_process():
    script = f"import xlapy; from xlapy.hlo.fingerprint import *; print(fingerprint(xlapy.parse({SUM!r})))"
    assert {python("-c", script, PYTHONHASHSEED=seed).strip() for seed in (1, 2)} == {
        fingerprint(xlapy.parse(SUM))
    }


def test_an_operand_may_repeat_and_keeps_its_order():
    x, y = normal(3), normal(3, seed=1)
    shape = xlapy.parse(SUM).entry.parameters[0].shape.with_dims([3])
    module = Module("m", builder.build("main", [shape] * 2, lambda a, b: b - a * a))
    assert_same(run(module, x, y, backend="interpreter"), [y - x * x])


def test_reads_what_jax_prints_with_source_locations():
    import jax

    x = normal(4, 5)
    text = jax.jit(jax.nn.softmax).lower(x).as_text(dialect="hlo", debug_info=True)
    assert fingerprint(xlapy.parse(text)) == fingerprint(xlapy.parse(lowered(jax.nn.softmax, x)))


@pytest.mark.parametrize(
    ("order", "ranks"),
    [
        ("TOTAL", [0, 1, 2, 3, 4, 5]),
        ("WEAK", [9, 1, 2, 2, 4, 9]),
        ("PARTIAL", [np.nan, 1, 2, 2, 4, np.nan]),
    ],
)
def test_the_newer_spelling_of_comparison_orders(order, ranks):
    text = hlo(
        f"x = f32[6,6] parameter(0); y = f32[6,6] parameter(1); z = pred[6,6] compare(x, y), direction=LT, order={order}"
    )
    values = np.float32([-np.nan, -np.inf, -0.0, 0.0, np.inf, np.nan])
    assert_same(run(text, *np.meshgrid(values, values)), [np.less(*np.meshgrid(ranks, ranks))])
