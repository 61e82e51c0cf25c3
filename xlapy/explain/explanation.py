"""One compilation, kept whole: the module after each pass, the fusion queue and the kernels."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from xlapy.compiler import parse, snapshot
from xlapy.errors import ArgumentError
from xlapy.explain.kernel import KernelReport
from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.graph import Instruction, Module
from xlapy.lowering import Lowering
from xlapy.options import Options
from xlapy.passes.fusion.priority_fusion import Decision, PriorityFusion
from xlapy.passes.fusion.region import Region
from xlapy.passes.pipeline import kernel_computations
from xlapy.runtime.backends import get_backend


class Stage(NamedTuple):
    """The module as one pass left it."""

    name: str
    module: Module


@dataclass(frozen=True, repr=False)
class Verdict:
    """Whether two instructions share a kernel, and why. Times are predicted seconds."""

    subject: str
    fused: bool
    reason: str
    apart: float | None = None
    together: float | None = None  # `None` if no kernel can hold both, or if there was no choice.

    @property
    def cost_of_forcing(self) -> float | None:
        """How much longer the other choice would take. `None` if it is not possible."""
        if self.apart is None or self.together is None:
            return None
        return self.apart - self.together if self.fused else self.together - self.apart

    def __repr__(self) -> str:
        times = [(self.apart, "apart"), (self.together, "together")]
        listed = ", ".join(f"{t * 1e6:.1f} us {what}" for t, what in times if t is not None)
        return f"{self.subject}: {self.reason}" + f" ({listed})" * bool(listed)


def explain(
    program: str | Module, backend: str = "sim", options: Options | None = None
) -> Explanation:
    """Compiles HLO text or a module as far as kernel source, and keeps every step."""
    return Explanation(program, backend, options or Options())


class Explanation:
    def __init__(self, program: str | Module, backend: str, options: Options) -> None:
        module = parse(program) if isinstance(program, str) else snapshot(program)
        self.text = program if isinstance(program, str) else None
        self.device = options.device or get_backend(backend).device()
        self.stages = [Stage("input", module.copy())]
        lowering = Lowering(module, self.device, replace(options, autotune_seconds=0))
        self.planner, self.module = lowering.planner, lowering.module
        for name in lowering.pipeline.steps(self.module):
            self.stages.append(Stage(name, self.module.copy()))
        self.decisions: list[Decision] = lowering.pipeline.decisions
        self.program = lowering.emit(self.module)

    @cached_property
    def kernels(self) -> list[KernelReport]:
        """One for each fusion, in the order of their launches."""
        fusions = {x.name: x for x in self.module.instructions() if isinstance(x.op, ops.Fusion)}
        return [
            KernelReport(fusions[name], thunk.kernel, self.planner)
            for thunk in self.program.thunk.launches()
            for name in thunk.fusions
        ]

    @cached_property
    def queues(self) -> list[PriorityFusion]:
        """The fusion of each computation, run again so that its graph stays as it was."""
        before = next(a for a, b in itertools.pairwise(self.stages) if b.name == "priority_fusion")
        queues, fuel = [], self.planner.options.fusion_fuel
        for computation in kernel_computations(before.module.copy()):
            computation.renumber()
            queues.append(PriorityFusion(computation, self.planner, fuel))
            queues[-1].run()
            fuel = queues[-1].fuel
        return queues

    def why(self, a: str | int, b: str | int) -> Verdict:
        """Of two instructions, each given by its name, its NumPy call's, or its source line."""
        subject = " and ".join(f"line {x}" if isinstance(x, int) else x for x in (a, b))
        sought = self._descendants(a), self._descendants(b)
        first, second = map(self._holders, sought)
        for wanted, holders in (a, first), (b, second):
            if not holders:
                return Verdict(f"{subject} share no kernel", False, self._fate(wanted))
        if common := [region for region in first if region in second]:
            return self._joined(subject, sought, common[0], first[common[0]])
        pairs = [(x, y) for x in first for y in second if first[x] is second[y]]
        if not pairs:
            return Verdict(
                f"{subject} are kept apart", False, "a loop or a branch lies between them"
            )
        x, y = max(pairs, key=lambda pair: first[pair[0]].kernels.has_edge(*pair))
        decision = first[x].judge(x, y)
        times = decision.unfused_seconds, decision.fused_seconds
        return Verdict(f"{subject} are kept apart", False, decision.reason, *times)

    @cached_property
    def _regions(self) -> dict[Region, PriorityFusion]:
        return {r: queue for queue in self.queues for r in queue.kernels if isinstance(r, Region)}

    def _descendants(self, wanted: str | int) -> set[Instruction]:
        """Constants count only if there is nothing else, since unrelated lines share them."""
        found = {x for region in self._regions for x in region.members if _is(x, wanted)}
        return {x for x in found if constant_value(x) is None} or found

    def _holders(self, sought: set[Instruction]) -> dict[Region, PriorityFusion]:
        return {r: queue for r, queue in self._regions.items() if r.members & sought}

    def _joined(
        self,
        subject: str,
        sought: Sequence[set[Instruction]],
        region: Region,
        queue: PriorityFusion,
    ) -> Verdict:
        subject = (
            f"{subject} share the kernel {queue.estimates[region].plan.schedule}_{region.name}"
        )

        def both(regions: list[Region]) -> bool:
            return any(all(r.members & own for own in sought) for r in regions)

        for step in queue.history:
            if both(step.after) and not both(step.before):
                made = step.decision
                return Verdict(subject, True, made.reason, made.unfused_seconds, made.fused_seconds)
        return Verdict(
            subject, True, "they began as one kernel, as reshapes, constants, FMAs and nests do"
        )

    def _fate(self, wanted: str | int) -> str:
        """Why an instruction is in no kernel."""
        found = [[x for x in s.module.instructions() if _is(x, wanted)] for s in self.stages]
        if not any(found):
            raise ArgumentError(f"the program has no instruction {self._missing(wanted)}")
        if found[-1]:
            return f"{found[-1][-1].where} is a {found[-1][-1].op.opcode}, which no fusion holds"
        last = max(number for number, instructions in enumerate(found) if instructions)
        return f"the pass {self.stages[last + 1].name} removes {found[last][-1].where}"

    def _missing(self, wanted: str | int) -> str:
        if isinstance(wanted, int):
            return f"on line {wanted}"
        names = {name for x in self.stages[0].module.instructions() for name in _names(x)}
        close = difflib.get_close_matches(wanted, sorted(names))
        return f"named {wanted!r}" + f"; the nearest names are {', '.join(close)}" * bool(close)

    def html(self) -> str:
        """The report: one page that needs no network."""
        from xlapy.explain.report import report  # It imports this module.

        return report(self)

    def __repr__(self) -> str:
        return "\n".join(
            [*map(str, self.decisions), "", *(k.summary for k in self.kernels)]
        ).strip()

    def _repr_html_(self) -> str:
        from xlapy.explain.report import kernel_table

        return kernel_table(self)


def _is(x: Instruction, wanted: str | int) -> bool:
    if isinstance(wanted, int):
        return x.origin is not None and x.origin.line == wanted
    return wanted.lstrip("%") in _names(x)


def _names(x: Instruction) -> list[str]:
    return [x.name, x.origin.name] if x.origin else [x.name]
