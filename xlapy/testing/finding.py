"""What bisecting finds, as a message and as a test to keep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xlapy.testing.case import Case

# Every field is filled with a Python literal, so nothing from the input becomes code.
_HEAD = '''"""Written by xlapy bisect. It fails until the fault is fixed."""

import pkgutil

import numpy as np
from numpy import inf, nan  # noqa: F401

import xlapy
from xlapy import testing

TEXT = ({lines}
)
ARGUMENTS = {arguments}
OPTIONS = {options!r}


def test_the_shrunk_program(monkeypatch):
    monkeypatch.syspath_prepend(".")  # Where `xlapy bisect --options` looks too.
    options = OPTIONS and pkgutil.resolve_name(OPTIONS)
'''
_AGAINST_THE_INTERPRETER = """\
    expected = xlapy.compile(TEXT, "interpreter")(*ARGUMENTS)
    got = xlapy.compile(TEXT, {backend!r}, options)(*ARGUMENTS)
    assert testing.mismatch(got, expected, {length!r}, {tolerance!r}) is None
"""
_AGAINST_A_COMMAND = """\
    finding = testing.bisect(xlapy.parse(TEXT), ARGUMENTS, {backend!r}, options, {command!r})
    assert finding is None, str(finding)
"""


@dataclass(frozen=True)
class Finding:
    culprit: str  # The pass, the rule's firing or the fusion.
    message: str
    case: Case  # Shrunk.
    backend: str
    command: Sequence[str] = ()
    tolerance: float = 0

    def __str__(self) -> str:
        return f"{self.culprit}\n{self.message}\n\n{self.case}"

    def as_pytest(self, options: str | None = None) -> str:
        """A test that fails until the fault is fixed. `options` names them, as `module:name`."""
        lines = str(self.case.module).splitlines(keepends=True)
        return (_HEAD + (_AGAINST_A_COMMAND if self.command else _AGAINST_THE_INTERPRETER)).format(
            lines="".join(f"\n    {line!r}" for line in lines),
            arguments=self.case.as_python(),
            options=options,
            backend=self.backend,
            command=list(map(str, self.command)),
            length=self.case.longest_sum,
            tolerance=float(self.tolerance),
        )
