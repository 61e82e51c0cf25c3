"""Decides which instructions share a kernel, always taking the step that saves most time next.

Every fusible instruction starts as a kernel of its own. There are two kinds of step:

- A producer is copied into its consumers, and disappears if no other reader is left. Copying
  recomputes it, which is priced and not forbidden.
- Two kernels become one with several outputs: a producer that others still read with one of its
  consumers, or two siblings that read the same array. These wait until no copy pays.

A step's priority is the predicted time before it, less the time after. A step changes only its
neighbours' priorities, and estimates of unchanged pairs are kept. Where it has very many
neighbours it changes each but little, so they keep their old priorities until their turn comes.

    exp = exponential(x)                 fusion = fusion(x), calls={exponential, negate}
    out = negate(exp)             ->

XLA counterpart: PriorityFusion and MultiOutputFusion.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from xlapy.errors import UnsupportedError
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.fusion.accesses import updated_operands
from xlapy.passes.fusion.kernel_graph import KernelGraph, Node, inputs_of, outputs_of
from xlapy.passes.fusion.nests.proposals import propose_nests
from xlapy.passes.fusion.planner import Estimate, Planner
from xlapy.passes.fusion.plans import UpdatePlan
from xlapy.passes.fusion.reads import is_free, is_fusible
from xlapy.passes.fusion.region import NoPlanError, Region

MAX_SIBLINGS = 8  # How many other readers of an array a kernel is tried with.
CROWD = 12  # With more producers or consumers than this, a kernel is not repriced at each step.
NEAR_GUESS = 0.9  # A step that is this close to its old priority keeps its turn.


@dataclass(frozen=True)
class Decision:
    """A step that was taken or refused. Kernels are named after their first output."""

    kind: Literal["producer", "multi-output"]
    producer: str
    consumers: tuple[str, ...]
    fused: bool
    reason: str
    unfused_seconds: float
    fused_seconds: float | None  # `None` if no kernel can hold both.

    def __str__(self) -> str:
        verdict = "fused" if self.fused else "kept apart"
        after = "no plan" if self.fused_seconds is None else f"{self.fused_seconds * 1e6:.1f} us"
        times = f"{self.unfused_seconds * 1e6:.1f} us apart, {after} together"
        return (
            f"{self.producer} and {', '.join(self.consumers)}: {verdict}, {self.reason} ({times})"
        )


@dataclass
class Step:
    """Replaces the kernels `before` by the kernels `after`."""

    decision: Decision
    before: list[Region]
    after: list[Region] = field(default_factory=list)

    @property
    def gain(self) -> float:
        fused = self.decision.fused_seconds
        return -1 if fused is None else self.decision.unfused_seconds - fused


def default_worklist(computation: Computation) -> list[Instruction]:
    return computation.post_order()


def _seed(outputs: list[Instruction]) -> Region:
    members, pending = set(outputs), list(outputs)
    while pending:
        x = pending.pop()
        # An array that is updated in place has to exist in memory.
        is_update = isinstance(x.op, ops.Scatter | ops.DynamicUpdateSlice)
        for y in set(x.operands).difference(members, updated_operands(x) if is_update else ()):
            if is_free(y) or isinstance(x.op, ops.GetTupleElement):
                members.add(y)
                pending.append(y)
    return Region(frozenset(members), tuple(outputs))


class PriorityFusion:
    def __init__(self, computation: Computation, planner: Planner, fuel: int | None) -> None:
        self.planner, self.fuel = planner, fuel
        self.decisions: list[Decision] = []
        self.history: list[Step] = []  # The steps that were taken.
        self.kernels = KernelGraph(computation.root)
        self.estimates: dict[Region, Estimate] = {}
        self.merged: dict[tuple[Region, Region, tuple[Instruction, ...]], Region | str] = {}
        self.heap: list[tuple[int, float, int, Region]] = []
        self.entries: dict[tuple[int, Region], int] = {}  # The live heap entry of each.
        self.rough: set[tuple[int, Region]] = set()  # The entries of kernels in a crowd.
        self.postponed: dict[Region, None] = {}  # Their crowds of consumers are still merging.
        self.serial = itertools.count()
        self.root = computation.root
        self._start(computation)
        worklist = (planner.options.worklist or default_worklist)(computation)
        for node in dict.fromkeys(self.kernels.writer.get(x) for x in worklist):
            if isinstance(node, Region):
                self._enqueue(node)

    def _start(self, computation: Computation) -> None:
        """Makes a kernel of each instruction that something reads from memory, or of its nest."""
        needed, written, nodes = {computation.root}, set[Instruction](), list[Node]()
        nests = propose_nests(computation, self.planner) if self.fuel != 0 else {}
        for x in reversed(computation.post_order()):
            if x not in needed or x in written:
                continue
            node: Node = x
            # A reshape of an array in memory is the same bytes, so it needs no kernel.
            if is_fusible(x) and not isinstance(x.op, ops.Reshape):
                is_element = isinstance(x.op, ops.GetTupleElement)
                node = _seed(sorted(x.operands[0].users, key=lambda y: y.id) if is_element else [x])
                node = nests.get(x, node)
                try:
                    self.estimates[node] = self.planner.plan(node)
                except NoPlanError as error:
                    raise UnsupportedError(f"cannot compile {x.where}: {error}") from None
            written.update(outputs_of(node))
            needed.update(inputs_of(node))
            nodes.append(node)
        self.kernels.add(nodes[::-1])

    def run(self) -> list[tuple[Region, Estimate]]:
        while (self.heap or self.postponed) and self.fuel != 0:
            if not self.heap:
                self._enqueue(self.postponed.popitem()[0], lazily=True)
            tier, negated_gain, serial, region = heapq.heappop(self.heap)
            if self.entries.get((tier, region)) != serial or region not in self.kernels:
                continue
            del self.entries[tier, region]
            step = self._best(tier, region)
            expected = -negated_gain * (NEAR_GUESS if (tier, region) in self.rough else 1)
            if step is not None and step.gain < expected:
                self._push(tier, region, step.gain)  # It was queued on a guess.
            elif step is not None:
                self._take(step)
        regions = [node for node in self.kernels if isinstance(node, Region)]
        self._record_refusals(regions)
        return [(region, self.estimates[region]) for region in regions]

    def _enqueue(self, region: Region, *, lazily: bool = False) -> None:
        if lazily:
            self.rough.add((0, region))
            if (0, region) not in self.entries:
                self._push(0, region, 0)
        else:
            self.rough.discard((0, region))
            self.entries.pop((0, region), None)
            if (step := self._best(0, region)) is not None:
                self._push(0, region, step.gain)
        # Pricing the second kind of step waits until it is wanted, as most regions never last.
        self._push(1, region, float("inf"))

    def _push(self, tier: int, region: Region, gain: float) -> None:
        self.entries[tier, region] = serial = next(self.serial)
        heapq.heappush(self.heap, (tier, -gain, serial, region))

    def _best(self, tier: int, region: Region) -> Step | None:
        steps = self._multi_output_steps(region) if tier else self._producer_steps(region)
        paying = sorted((step for step in steps if step.gain >= 0), key=lambda step: -step.gain)
        return next((step for step in paying if not (tier and self._makes_cycle(step))), None)

    def _merge(self, a: Region, b: Region, outputs: Iterable[Instruction]) -> Region | str:
        """The kernel that computes `outputs` from the members of both, or why there is none."""
        key = a, b, tuple(outputs)
        if key not in self.merged:
            region = Region.of(a.members | b.members, key[2])
            try:
                self.estimates[region], self.merged[key] = self.planner.plan(region), region
            except NoPlanError as error:
                self.merged[key] = str(error)
        return self.merged[key]

    def _step(
        self,
        kind: Literal["producer", "multi-output"],
        first: Region,
        others: list[Region],
        after: list[Region | str],
        reason: str,
    ) -> Step:
        unfused = sum(self.estimates[region].seconds for region in (first, *others))
        regions = [region for region in after if isinstance(region, Region)]
        fused: float | None = sum(self.estimates[region].seconds for region in regions)
        if refusals := [region for region in after if isinstance(region, str)]:
            fused, reason = None, refusals[0]
        elif fused is not None and fused > unfused:
            reason = "it would be slower"
        names = tuple(region.name for region in others)
        pays = fused is not None and fused <= unfused
        decision = Decision(kind, first.name, names, pays, reason, unfused, fused)
        kept = [first] * (first in regions)
        return Step(decision, [first, *others][len(kept) :], [r for r in regions if r is not first])

    def _producer_steps(self, producer: Region) -> Iterator[Step]:
        readers = list(self.kernels.successors(producer))
        consumers = [node for node in readers if isinstance(node, Region)]
        copies = {c: self._merge(producer, c, c.outputs) for c in consumers}
        if consumers and len(consumers) == len(readers) and self.root not in producer.outputs:
            reason = "the producer need not be stored"
            yield self._step("producer", producer, consumers, list(copies.values()), reason)
        elif consumers and self._can_wait(producer, readers):
            reason = "the update need not be waited for"
            step = self._step("producer", producer, consumers, list(copies.values()), reason)
            yield replace(step, before=consumers)
        # The producer may also stay, and be copied only where that beats reading it back.
        faster = {
            consumer: copy
            for consumer, copy in copies.items()
            if isinstance(copy, Region)
            and self.estimates[copy].seconds < self.estimates[consumer].seconds
        }
        if faster:
            reason = "recomputing the producer is cheaper than reading it"
            yield self._step(
                "producer", producer, list(faster), [producer, *faster.values()], reason
            )

    def _can_wait(self, producer: Region, readers: list[Node]) -> bool:
        """Whether it is a small update in place, as of a cache, that is otherwise only returned.

        If its consumers choose between old and new themselves, it can run beside later kernels.
        """
        estimate, device = self.estimates[producer], self.planner.device
        is_small = (
            isinstance(estimate.plan, UpdatePlan) and estimate.seconds < 2 * device.launch_cost
        )
        others = (node for node in readers if not isinstance(node, Region))
        return is_small and device.is_gpu and all(isinstance(x.op, ops.Tuple) for x in others)

    def _multi_output_steps(self, region: Region) -> Iterator[Step]:
        consumers = self._some(self.kernels.succ[region], CROWD, region)
        partners = dict.fromkeys(consumers, "the consumer need not reread it")
        largest = max(x.array.size for x in (*region.inputs, *region.outputs))
        for x in region.inputs:
            if x.array.size > 1 and x.array.size * 16 >= largest:
                for sibling in self._some(self.kernels.readers[x], MAX_SIBLINGS, region):
                    partners.setdefault(sibling, f"both read {x.name}")
        for partner, reason in partners.items():
            if isinstance(partner, Region) and partner is not region:
                yield self._multi_output_step(region, partner, reason)

    def _some(self, partners: Collection[Node], most: int, region: Region) -> Iterable[Node]:
        if len(partners) > CROWD:  # One is as good as another, and they keep changing.
            self.rough.add((1, region))
            most = 3
        return itertools.islice(partners, most)

    def _multi_output_step(self, region: Region, partner: Region, reason: str) -> Step:
        pair = sorted((region, partner), key=lambda r: r.outputs[0].id)
        outputs = [x for r in pair for x in r.outputs if self._is_read(x, besides=pair)]
        merged = self._merge(pair[0], pair[1], outputs)
        return self._step("multi-output", region, [partner], [merged], reason)

    def _is_read(self, x: Instruction, besides: list[Region]) -> bool:
        return x is self.root or any(r not in besides for r in self.kernels.readers[x])

    def _makes_cycle(self, step: Step) -> bool:
        return self.kernels.has_detour(*step.before)

    def _take(self, step: Step) -> None:
        self.decisions.append(step.decision)
        self.history.append(step)
        self.fuel = self.fuel and self.fuel - 1
        self.kernels.replace(step.before, step.after)
        changed: dict[Region, bool] = {}  # With whether each is one of a crowd of producers.
        for new in step.after:
            producers = [x for x in self.kernels.predecessors(new) if isinstance(x, Region)]
            changed[new] = False
            changed |= {x: len(producers) > CROWD for x in producers if x not in changed}
        for region, is_in_crowd in changed.items():
            is_hub = len(self.kernels.succ[region]) > CROWD
            if is_hub and step.decision.kind == "multi-output":
                self.postponed[region] = None
                self._push(1, region, float("inf"))
            else:
                self._enqueue(region, lazily=is_in_crowd or (is_hub and region not in step.after))

    def judge(self, a: Region, b: Region) -> Decision:
        """Why two of the final kernels are not one, and what it would cost if they were."""
        return self._refused(self._multi_output_step(a, b, "they could share a launch"))

    def _refused(self, step: Step) -> Decision:
        decision = step.decision
        if not decision.fused:
            return decision
        if decision.kind == "multi-output" and self._makes_cycle(step):
            reason = "a third kernel must run between them"
            return replace(decision, fused=False, reason=reason, fused_seconds=None)
        reason = "the fuel ran out" if self.fuel == 0 else "the queue does not try this pair"
        return replace(decision, fused=False, reason=reason)

    def _record_refusals(self, regions: list[Region]) -> None:
        for region in regions:
            steps = *self._producer_steps(region), *self._multi_output_steps(region)
            listed: dict[str, Decision] = {}  # With one reader, both kinds of step are the same.
            for decision in map(self._refused, steps):
                listed.setdefault(str(decision), decision)
            self.decisions += listed.values()
