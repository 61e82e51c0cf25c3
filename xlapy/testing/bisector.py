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
from typing import Any, TypeVar

import numpy as np

from xlapy.compiler import compile, parse, snapshot
from xlapy.errors import UnsupportedError
from xlapy.hlo.element_type import F16
from xlapy.hlo.graph import Module
from xlapy.hlo.shape import flatten, leaves, unflatten
from xlapy.hlo.verifier import verify
from xlapy.lowering import Lowering
from xlapy.options import Options
from xlapy.passes import rewrite
from xlapy.passes.dynamic.padder import is_dynamic
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.runtime import comparator
from xlapy.runtime.backends import get_backend
from xlapy.testing.case import Case
from xlapy.testing.finding import Finding
from xlapy.testing.verdicts import Failure, compiled, failure_of, interpret_changed, shrunk

T = TypeVar("T")

SHRINKING_SECONDS = 120
MADE_OF_RULES = "expand", "algebraic_simplifier"


def bisect(
    program: str | Module,
    arguments: Sequence[Any],
    backend: str = "sim",
    options: Options | None = None,
    command: Sequence[str] = (),
    tolerance: float | None = None,
) -> Finding | None:
    """`None` if nothing fails.

    With a `command`, that judges instead of the interpreter: it is given the path of a module, and
    exits with a status other than 0 if the module is bad. `tolerance` is relative, and by default
    that of the program's coarsest float.
    """
    module = parse(program) if isinstance(program, str) else snapshot(program)
    options = replace(options or Options(), entry_layouts=False)
    if is_dynamic(module):
        raise UnsupportedError("a program with dynamic shapes cannot be bisected")
    get_backend(backend)
    compile(module, "interpreter", options)(*arguments)  # Bad input is an error, not a finding.
    expand_meaningless_ops(module, options.custom_calls)
    pairs = zip(module.entry.parameters, arguments, strict=True)
    case = Case(module, [unflatten(x.shape, map(np.asarray, flatten(a))) for x, a in pairs])
    tolerance = _coarsest_rounding(case, options) if tolerance is None else tolerance
    bisector = _Bisector(backend, options, command, tolerance)
    if bisector.failure(case) is None:
        return None
    small, failure = shrunk(case, bisector.failure, SHRINKING_SECONDS)
    return Finding(bisector.culprit(small), failure.message, small, backend, command, tolerance)


def _coarsest_rounding(case: Case, options: Options) -> float:
    """A result in f32 is no more exact than the bf16 that it is made from. TF32 has f16's bits."""
    types = {leaf.dtype for x in case.instructions for leaf in leaves(x.shape)}
    floats = [t for t in types if t.is_float and t.bits >= 16] + [F16] * options.tf32
    return max((comparator.tolerance(t.numpy, case.longest_sum) for t in floats), default=0)


@dataclass
class _BadStepError(Exception):
    names: tuple[str, ...]  # The pass, and then its part if it has parts.
    failure: Failure


@dataclass(frozen=True)
class _Bisector:
    backend: str
    options: Options
    command: Sequence[str]
    tolerance: float

    def failure(self, case: Case) -> Failure | None:
        if not self.command:
            return failure_of(compiled(self.backend, self.options), case, self.tolerance)
        if failure := self._judged(case, case.module):
            return failure
        # The kind names the step, or shrinking might slip to an input that the command refuses.
        bad = self._first_bad_step(case)
        return Failure(f"{bad.failure.kind} {bad.names}", bad.failure.message) if bad else None

    def _judged(self, case: Case, module: Module) -> Failure | None:
        """Of what some passes have made of a case."""
        if not self.command:
            return failure_of(partial(interpret_changed, module=module), case, self.tolerance)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "module.hlo")).write_text(str(module), encoding="utf-8")
            done = subprocess.run([*self.command, path], capture_output=True, check=False)
        status = done.returncode
        return Failure(str(status), f"the command exits with status {status}") if status else None

    def _lowering(self, case: Case) -> Lowering:
        device = self.options.device or get_backend(self.backend).device()
        return Lowering(case.module.copy(), device, replace(self.options, autotune_seconds=0))

    def _first_bad_step(self, case: Case, fuel: rewrite.Fuel | None = None) -> _BadStepError | None:
        lowering, token = self._lowering(case), rewrite.fuel.set(fuel)
        module, pipeline, judged = lowering.module, lowering.pipeline, set[str]()

        def checked(name: str, run: Callable[[Any], T], subject: Any) -> T:
            try:
                result = run(subject)
                verify(module)
            except _BadStepError as inner:
                raise _BadStepError((name, *inner.names), inner.failure) from None
            except Exception as error:
                raise _BadStepError((name,), Failure.of(error)) from None
            # Most steps change nothing.
            if (text := str(module)) not in judged and (failure := self._judged(case, module)):
                raise _BadStepError((name,), failure)
            judged.add(text)
            return result

        for name, run in pipeline.simplifiers.items():
            pipeline.simplifiers[name] = partial(checked, name, run)
        try:
            for step in (s for s in pipeline.passes if s.name not in self.options.disable):
                checked(step.name, step.run, module)
        except _BadStepError as bad:
            return bad
        finally:
            rewrite.fuel.reset(token)
        return None

    def culprit(self, case: Case) -> str:
        if self.command and self._judged(case, case.module):
            return "the input itself"
        return self._bad_pass(case) or self._bad_kernel(case)

    def _bad_pass(self, case: Case) -> str | None:
        if (bad := self._first_bad_step(case, every := rewrite.Fuel(math.inf))) is None:
            return None

        def fails(fuel: int) -> bool:
            own = self._first_bad_step(case, rewrite.Fuel(fuel))
            return own is not None and own.names == bad.names

        text = f"the pass {', in '.join(bad.names)}"
        if bad.names[-1] in MADE_OF_RULES and (count := _fewest(len(every.firings), fails)):
            return f"{text}, at the firing of {every.firings[count - 1]}"
        return text

    def _bad_kernel(self, case: Case) -> str:
        def fails(fuel: int) -> bool:
            options = replace(self.options, fusion_fuel=fuel)
            return replace(self, options=options).failure(case) is not None

        taken = [made for made in self._lowering(case).optimised[1] if made.fused]
        if count := _fewest(len(taken), fails):
            return f"the kernel of fusion {count}: {taken[count - 1]}"
        return "the kernels or their buffers" + ", even with nothing fused" * (count == 0)


def _fewest(most: int, fails: Callable[[int], bool]) -> int | None:
    count = bisect_left(range(most + 1), True, key=fails)
    return count if count <= most else None
