"""The testing kit, as a user meets it. `planted_faults.py` measures how much it catches."""

import re
import runpy
import shlex
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import find, given, settings
from planted_faults import FAULTS, Fault
from support import check, hlo, normal

import xlapy
from xlapy.__main__ import main
from xlapy.errors import ArgumentError
from xlapy.hlo.element_type import F32
from xlapy.hlo.shape import Shape
from xlapy.hlo.verifier import verify
from xlapy.passes.cse import eliminate_common_subexpressions
from xlapy.testing import Case, bisect, check_pass, check_simplifier, shrink, strategies

PROGRAM = hlo(
    "x = f32[6,40] parameter(0); y = f32[6,40] parameter(1); t = f32[6,40] tanh(x);"
    "n = f32[6,40] negate(t); a = f32[6,40] abs(n); m = f32[6,40] multiply(a, y);"
    "z = f32[] constant(0); s = f32[6] reduce(m, z), dimensions={1}, to_apply=add_f32"
)
ARGUMENTS = [normal(6, 40), normal(6, 40, seed=1)]
PLUG_IN = """
import xlapy

def drop_abs(x):
    return x.operands[0] if x.op.opcode == "abs" else None

OPTIONS = xlapy.Options(rules=[drop_abs])
"""


def editing(old, new):
    return lambda module: xlapy.parse(re.sub(old, new, str(module)))


def fault(words):
    (found,) = (f for f in FAULTS if words in f.description)
    return found


def opcodes(case):
    return [x.op.opcode for x in case.module.entry.post_order() if x.operands]


def test_a_right_pass_is_accepted():
    def cse(module):
        eliminate_common_subexpressions(module.entry)

    assert check_pass(cse, examples=60) is None


def test_a_wrong_pass_is_reported_with_one_instruction():
    with pytest.raises(AssertionError, match="the pass is wrong") as report:
        check_pass(editing(r" maximum\(", " minimum("))
    text = re.search(r"HloModule.*\n}", str(report.value), re.DOTALL)[0]
    assert len(opcodes(Case(xlapy.parse(text), []))) == 1 and " maximum(" in text


def test_the_sign_of_a_zero_counts():
    with pytest.raises(AssertionError, match=r"0\.0 where -0\.0|-0\.0 where 0\.0"):
        check_pass(editing(r"constant\(0\)", "constant(-0)"), strategies.arithmetic_programs())


def test_a_pass_that_makes_a_loop_endless_is_reported(monkeypatch):
    monkeypatch.setattr("xlapy.testing.verdicts.MOST_TURNS", 20)
    loops = strategies.programs(["loop"], steps=1)
    with pytest.raises(AssertionError, match="a loop now takes over 20 turns"):
        check_pass(editing("direction=LT", "direction=GE"), loops)


def test_a_wrong_simplifier_is_reported_with_a_shrunk_map():
    check_simplifier(examples=30)
    with pytest.raises(AssertionError, match=r"wrong:\n.* -> \(\), domain"):
        check_simplifier(lambda m: replace(m, constraints=()))


@settings(max_examples=25)
@given(strategies.focused_programs() | strategies.arithmetic_programs())
def test_programs_verify_and_their_arguments_survive_as_source(program):
    verify(program[0])
    rebuilt = eval(Case(*program).as_python(), {"np": np, "inf": np.inf, "nan": np.nan})
    for a, b in zip(rebuilt, program[1], strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_awkward_arrays_have_nan_infinities_and_both_zeros():
    x = find(strategies.awkward_arrays(Shape(F32, (500,))), lambda _: True)
    assert np.isnan(x).any() and np.isinf(x).any()
    assert set(np.signbit(x[x == 0])) == {True, False}


def test_shrinking_keeps_a_donation_that_the_failure_needs():
    text = hlo(
        "x = f32[9] parameter(0); n = f32[9] negate(x); a = f32[9] abs(n); t = (f32[9], f32[9]) tuple(n, a)",
        ", input_output_alias={ {1}: (0, {}, may-alias) }",
    )
    small = shrink(Case(xlapy.parse(text), [normal(9)]), lambda case: case.module.aliases)
    assert small.module.aliases and opcodes(small) == [] and small.arguments[0].shape == (1,)


def test_every_planted_fault_still_fits_the_source():
    for planted in FAULTS:
        with planted.planted():
            pass
    assert len(FAULTS) == 30


def test_bisect_finds_nothing_in_a_sound_compiler_and_refuses_bad_input():
    assert bisect(PROGRAM, ARGUMENTS) is None
    with pytest.raises(ArgumentError):
        bisect(PROGRAM, [normal(3), normal(3)])


def test_bisect_names_a_pass():
    options = xlapy.Options(passes={"simplify": editing(r" tanh\(", " sine(")})
    finding = bisect(PROGRAM, ARGUMENTS, options=options)
    assert (finding.culprit, opcodes(finding.case)) == ("the pass <lambda>", ["tanh"])


def test_bisect_names_the_part_of_a_pass():
    body = "x = f32[4] parameter(0); y = f32[4] parameter(1); a = f32[4] subtract(x, y); b = f32[4] subtract(y, x); c = f32[4] multiply(a, b)"
    with fault("CSE").planted():
        finding = bisect(hlo(body), [normal(4), normal(4, seed=1)])
    assert finding.culprit == "the pass simplify, in cse"


def test_bisect_names_a_fusion():
    line = "plan = accesses.plan"
    refusal = "assert not {'negate', 'abs'} <= {x.op.opcode for x in accesses.region.members}"
    with Fault("", "codegen.schedules:emit_task", line, f"{line}; {refusal}").planted():
        finding = bisect(PROGRAM, ARGUMENTS)
    assert finding.culprit.startswith("the kernel of fusion 1")
    assert finding.message.startswith("emit_task raises AssertionError")
    assert opcodes(finding.case) == ["negate", "abs"]


def test_bisect_blames_kernels_when_every_pass_is_right():
    with fault("warp shuffles").planted():
        finding = bisect(PROGRAM, ARGUMENTS)
    assert finding.culprit.startswith("the kernels") and opcodes(finding.case) == ["reduce"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "program.hlo").write_text(PROGRAM)
    (tmp_path / "wrong_rule.py").write_text(PLUG_IN)
    yield tmp_path
    sys.modules.pop("wrong_rule", None)


def assert_fails_until_fixed(path, monkeypatch):
    test = runpy.run_path(str(path))["test_the_shrunk_program"]
    with pytest.raises(AssertionError):
        test(monkeypatch)
    monkeypatch.setattr("wrong_rule.OPTIONS", xlapy.Options())
    test(monkeypatch)


def test_the_command_line_names_a_rule_and_writes_a_test(folder, monkeypatch, capsys):
    assert main(["bisect", "program.hlo", "--options", "wrong_rule:OPTIONS"]) == 1
    assert "at the firing of drop_abs on a" in capsys.readouterr().out
    assert_fails_until_fixed(folder / "test_bisected.py", monkeypatch)


def test_an_outside_command_can_judge(folder, monkeypatch, capsys):
    # It objects to a tanh whose abs has gone.
    judge = "import sys; text = open(sys.argv[1]).read(); sys.exit('tanh(' in text and 'abs(' not in text)"
    (folder / "program.hlo").write_text(
        hlo("x = f32[] parameter(0); a = f32[] abs(x); t = f32[] tanh(a)")
    )
    command = shlex.join([sys.executable, "-S", "-c", judge])
    status = main(
        ["bisect", "program.hlo", "--options", "wrong_rule:OPTIONS", "--command", command]
    )
    assert status == 1 and "at the firing of drop_abs" in capsys.readouterr().out
    assert_fails_until_fixed(folder / "test_bisected.py", monkeypatch)


@pytest.mark.parametrize(
    ("kind", "opcode"),
    [("random_bits", "rng-bit-generator"), ("cholesky", "cholesky"), ("scan", "scan")],
)
def test_rare_ops_are_drawn_and_compile(kind, opcode):
    programs = strategies.programs(["broadcast", kind], steps=3)
    module, arguments = find(programs, lambda drawn: f" {opcode}(" in str(drawn[0]))
    check(module, *arguments)
