"""The command line, the examples and the code in the docs."""

import doctest
import re

import numpy as np
import pytest
from support import ROOT, hlo, python

from xlapy.__main__ import main

TEXT = hlo("x = f32[3] parameter(0); n = f32[3] negate(x); y = f32[3] add(n, n)")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_takes_inputs_and_prints_the_result(tmp_path, capsys, encoding):
    (tmp_path / "m.hlo").write_text(TEXT, encoding, newline="\r\n")
    np.save(tmp_path / "x.npy", np.float32([1, 2, 3]))
    assert main(["run", str(tmp_path / "m.hlo"), str(tmp_path / "x.npy")]) == 0
    assert "[-2., -4., -6.]" in capsys.readouterr().out


def test_explain_gives_decisions_module_and_kernels(tmp_path, capsys):
    (tmp_path / "m.hlo").write_text(TEXT)
    assert main(["explain", str(tmp_path / "m.hlo")]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("n and y: fused", "kind=kLoop", "y = n + n"))


def test_an_error_is_one_line(tmp_path, capsys):
    (tmp_path / "m.hlo").write_text(TEXT.replace("negate", "neg"))
    assert (
        main(["run", str(tmp_path / "m.hlo")]) == main(["run", str(tmp_path / "absent.hlo")]) == 1
    )
    assert len(capsys.readouterr().err.splitlines()) == 2


@pytest.mark.parametrize(("shape", "status"), [("token[]", 0), (f"f32[{2**47}]", 1)])
def test_run_draws_any_input_or_says_why_not(shape, status, tmp_path, capsys):
    (path := tmp_path / "module.hlo").write_text(f"ENTRY e {{ x = {shape} parameter(0) }}")
    assert main(["run", str(path), "--backend", "interpreter"]) == status
    assert ("Unable to allocate" in capsys.readouterr().err) == bool(status)


def test_cache_shows_and_clears(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XLAPY_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "m.hlo").write_text(TEXT)
    for command in (
        ["run", str(tmp_path / "m.hlo"), "--backend", "sim"],
        ["cache"],
        ["cache", "--clear"],
    ):
        main(command)
    before, after = capsys.readouterr().out.splitlines()[-2:]
    assert ": 1 entries" in before
    assert ": 0 entries" in after


def test_the_example_shows_a_kernel_and_agrees_with_numpy():
    printed = python(ROOT / "examples/softmax.py")
    assert "shfl_xor" in printed
    assert "agrees with NumPy" in printed


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_examples_in_the_docs_are_true(page):
    examples = doctest.DocTestParser().get_doctest(
        page.read_text().replace("```", ""), {}, page.name, str(page), 0
    )
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0
    links = re.findall(r"\]\((?!https)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
