"""Finds where the compiler goes wrong on a program: the pass, then the rule or the fusion.

The interpreter runs the module after each pass, so the first bad pass is seen and not guessed. To
find a rule or a fusion, only so many are let happen, and that number is bisected.

XLA counterpart: hlo_bisect, and compiler fuel.
"""

from __future__ import annotations

import math
import subprocess
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from xlapy.compiler import parse, snapshot
from xlapy.hlo.graph import Module
from xlapy.hlo.verifier import verify
from xlapy.lowering import Lowering
from xlapy.options import Options
from xlapy.passes import rewrite
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.runtime.backends import get_backend
from xlapy.testing.shrinker import Case
from xlapy.testing.verdicts import Failure, compiled, failure_of, interpret_changed, shrunk

_TEST = '''"""{culprit}"""

import ml_dtypes  # noqa: F401  (It gives NumPy the names of the narrow types.)
import numpy as np
from numpy import inf, nan  # noqa: F401

import xlapy
{imports}
TEXT = {text}


def test_{name}():
{body}
'''


@dataclass(frozen=True)
class Finding:
    culprit: str  # The pass, the rule's firing or the fusion.
    message: str
    case: Case  # Shrunk.
    backend: str
    command: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.culprit}\n{self.message}\n\n{self.case}"

    def as_pytest(self, options: str | None = None) -> str:
        """A test that fails until the fault is fixed. `options` names them, as `module:name`."""
        module, _, name = (options or "").partition(":")
        imports = [
            "from xlapy.testing import mismatch",
            *[f"from {module} import {name}"] * bool(options),
        ]
        body = [
            f"arguments = {self.case.as_python()}",
            f'expected = xlapy.compile(TEXT, "interpreter", {name or None})(*arguments)',
            f"got = xlapy.compile(TEXT, {self.backend!r}, {name or None})(*arguments)",
            "assert mismatch(got, expected) is None",
        ]
        signature = "the_program_agrees_with_the_interpreter()"
        if self.command:
            imports, signature = ["import subprocess"], "the_command_accepts_the_program(tmp_path)"
            body = [
                '(path := tmp_path / "module.hlo").write_text(TEXT)',
                f"subprocess.run([*{list(self.command)!r}, path], check=True)",
            ]
        lines = "".join(
            f"\n    {line!r}" for line in str(self.case.module).splitlines(keepends=True)
        )
        return _TEST.replace("{name}()", "{name}").format(
            culprit="Written by xlapy bisect.",
            imports="".join(f"{line}\n" for line in imports),
            text=f"({lines}\n)",
            name=signature,
            body="\n".join(f"    {line}" for line in body),
        )


def bisect(
    program: str | Module,
    arguments: Sequence[Any],
    backend: str = "sim",
    options: Options | None = None,
    command: Sequence[str] = (),
) -> Finding | None:
    """`None` if nothing fails.

    With a `command`, that judges instead of the interpreter: it is given the path of a module, and
    exits with a status other than 0 if the module is bad.
    """
    module, options = (
        parse(program) if isinstance(program, str) else snapshot(program),
        options or Options(),
    )
    if not command:
        expand_meaningless_ops(module, options.custom_calls)
    bisector, case = _Bisector(backend, options, command), Case(module, list(arguments))
    if bisector.failure(case) is None:
        return None
    small, failure = shrunk(case, bisector.failure)
    return Finding(bisector.culprit(small), failure.message, small, backend, command)


@dataclass(frozen=True)
class _Bisector:
    backend: str
    options: Options
    command: Sequence[str]

    def failure(self, case: Case) -> Failure | None:
        if not self.command:
            return failure_of(compiled(self.backend, self.options), case)
        return self._judged(case, case.module) or self._first_bad_pass(case)[1]

    def _judged(self, case: Case, module: Module) -> Failure | None:
        """Of what some passes have made of a case."""
        if not self.command:
            return failure_of(partial(interpret_changed, module=module), case)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "module.hlo")).write_text(str(module))
            status = subprocess.run(
                [*self.command, path], capture_output=True, check=False
            ).returncode
        return Failure(str(status), f"the command exits with status {status}") if status else None

    def _lowering(self, case: Case) -> Lowering:
        device = self.options.device or get_backend(self.backend).device()
        return Lowering(case.module.copy(), device, replace(self.options, autotune_seconds=0))

    def _first_bad_pass(
        self, case: Case, fuel: rewrite.Fuel | None = None
    ) -> tuple[str, Failure | None]:
        lowering, token = self._lowering(case), rewrite.fuel.set(fuel)
        try:
            for step in (s for s in lowering.pipeline.passes if s.name not in self.options.disable):
                try:
                    step.run(lowering.module)
                    verify(lowering.module)
                except Exception as error:
                    return step.name, Failure.of(error)
                if failure := self._judged(case, lowering.module):
                    return step.name, failure
        finally:
            rewrite.fuel.reset(token)
        return "", None

    def culprit(self, case: Case) -> str:
        if self.command and self._judged(case, case.module):
            return "the input itself"
        every = rewrite.Fuel(math.inf)
        if name := self._first_bad_pass(case, every)[0]:
            count = _fewest(
                len(every.firings), lambda n: self._first_bad_pass(case, rewrite.Fuel(n))[0] == name
            )
            is_rule = count and name.startswith("simplify")
            return f"the pass {name}" + (
                f", where {every.firings[count - 1]} fires" if is_rule else ""
            )
        taken = [made for made in self._lowering(case).optimised[1] if made.fused]

        def fails(fuel: int) -> bool:
            return bool(
                failure_of(compiled(self.backend, replace(self.options, fusion_fuel=fuel)), case)
            )

        if count := _fewest(len(taken), fails):
            return f"the kernel of fusion {count}, which is {taken[count - 1]}"
        return "the kernels or their buffers, even with nothing fused"


def _fewest(most: int, fails: Callable[[int], bool]) -> int:
    return min(bisect_left(range(most + 1), True, key=fails), most)
