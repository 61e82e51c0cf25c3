"""All that is known of one kernel: what it computes, where it reads, and what bounds its time."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.indexing import IndexingMap
from xlapy.passes.fusion import cost_model
from xlapy.passes.fusion.accesses import trace_accesses
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.reads import SWEEPING, locate, result_shape, swept_dims
from xlapy.passes.fusion.region import Region
from xlapy.program import Kernel

MOST_VARIABLES = 12  # In a composed map. A longer chain of reductions says nothing to a reader.


class Access(NamedTuple):
    """How a kernel reaches one input."""

    input: str
    composed: IndexingMap  # From an output's index, along the shortest path, as the ops give it.
    simplified: IndexingMap
    offsets: list[str]  # In the kernel's own variables, along every path.


class KernelReport:
    def __init__(self, fusion: Instruction, kernel: Kernel, planner: Planner) -> None:
        assert isinstance(fusion.op, ops.Fusion)
        self.fusion, self.kernel, self.device = fusion, kernel, planner.device
        self.name, self.source, self.plan = fusion.name, kernel.source, fusion.op.plan
        self.region = Region.of_computation(fusion.op.callee)
        estimate = planner.price(self.region, self.plan)
        self.work, self.seconds = estimate.work, estimate.seconds

    @property
    def instructions(self) -> list[Instruction]:
        return self.region.ordered

    @property
    def bytes(self) -> float:
        """From and to device memory."""
        return self.work.memory_bytes

    @cached_property
    def flops(self) -> int:
        """The program's own arithmetic, without what the kernel recomputes or spends on indices."""
        return sum(map(_flops, self.instructions))

    @property
    def times(self) -> dict[str, float]:
        """The seconds that each resource would need if it were the only one."""
        return {"launch": self.device.launch_cost} | cost_model.bounds(self.work, self.device)

    @property
    def bound(self) -> str:
        return max(self.times, key=self.times.__getitem__)

    @property
    def roofline(self) -> tuple[float, float, float]:
        """Flops a byte, flops a second as predicted, and the most that the device allows there."""
        device, intensity = self.device, self.flops / max(self.bytes, 1)
        lanes = device.instructions_per_clock * device.instruction_lanes
        peak = (
            2
            * device.processors
            * device.clock
            * (device.tensor_rate if self.work.tensor_products else lanes)
        )
        return intensity, self.flops / self.seconds, min(peak, intensity * device.memory_bandwidth)

    @cached_property
    def maps(self) -> list[Access]:
        found = {x: ops.base.identity_map(x.array) for x in self.region.outputs}
        pending = list(found)
        for x in pending:  # Breadth first, so the path to each instruction is a shortest one.
            if x not in self.region.members or len(found[x].variables) > MOST_VARIABLES:
                continue
            shapes = (result_shape(y) for y in (x, *x.operands))
            is_element = isinstance(x.op, ops.GetTupleElement | ops.Scatter)
            steps = () if is_element else x.op.operand_maps(*shapes)
            for y, step in zip(x.operands, steps, strict=False):
                if y not in found:
                    found[y] = found[x].compose(step)
                    pending.append(y)
            if isinstance(x.op, ops.GetTupleElement) and x.operands[0] not in found:
                found[x.operands[0]] = found[x]
                pending.append(x.operands[0])
        loads = trace_accesses(self.region, self.plan).loads
        return [
            Access(
                x.name,
                found[x],
                found[x].simplify(),
                [str(locate(i, x.array.dims)[0]) for i in loads.get(x, ())],
            )
            for x in self.region.inputs
            if x in found
        ]

    def ptx(self) -> str:
        """It needs the `cuda` extra, but no GPU."""
        from xlapy.codegen.cuda.build import build

        return build(self.kernel, self.device.architecture, "ptx").decode().rstrip("\0")

    @property
    def summary(self) -> str:
        blocks = self.kernel.blocks
        size = f"{blocks} block{'s' * (blocks != 1)} of {self.kernel.threads}"
        work = f"{quantity(self.bytes, 'B')}, {quantity(self.flops, 'FLOP')}"
        time = f"{self.seconds * 1e6:.1f} us predicted"
        return f"{self.name}: {size}, {work}, {time}, bound by {self.bound}"

    def describe(self) -> str:
        """All but the source."""
        intensity, rate, roof = self.roofline
        lines = [self.summary, f"plan: {self.plan}"]
        rates = f"{quantity(rate, 'FLOP/s')} predicted of {quantity(roof, 'FLOP/s')}"
        lines.append(f"roofline: {quantity(intensity, 'FLOP/byte')}, {rates}")
        lines.append(f"instructions: {', '.join(x.name for x in self.instructions)}")
        for access in self.maps:
            before, after = (
                str(m).partition(",\ndomain")[0].partition(", domain")[0] for m in access[1:3]
            )
            lines += [f"{access.input}:", f"  composed    {before}", f"  simplified  {after}"]
            lines += [f"  loaded at   {offset}" for offset in access.offsets[:4]]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.describe()

    def _repr_markdown_(self) -> str:
        return f"~~~~text\n{self.describe()}\n~~~~\n{self.kernel._repr_markdown_()}"


def quantity(number: float, unit: str) -> str:
    """To three digits.

    >>> quantity(1.37e11, "FLOP"), quantity(999_999, "B"), quantity(0, "B")
    ('137 GFLOP', '1 MB', '0 B')
    """
    rounded, prefixes = float(f"{number:.3g}"), ("", "k", "M", "G", "T", "P")
    power = sum(rounded >= 1000**n for n in range(1, len(prefixes)))
    return f"{rounded / 1000**power:g} {prefixes[power]}{unit}"


def _flops(x: Instruction) -> int:
    size = result_shape(x).size
    if isinstance(x.op, SWEEPING):
        return size * math.prod(swept_dims(x)) * (1 + isinstance(x.op, ops.Contraction))
    return size * (
        isinstance(x.op, ops.Pointwise) and not isinstance(x.op, ops.Convert | Rearrangement)
    )
