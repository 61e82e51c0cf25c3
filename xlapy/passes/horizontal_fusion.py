"""Puts short kernels that do not depend on each other side by side, in one launch.

    a = f(x); b = g(a); c = h(y)    ->    (a, c) = f(x) beside h(y); b = g(a)

Each keeps its own plan and takes its own range of blocks. This runs after buffer assignment, when
updates in place and copies are known. A kernel moves up to the last launch that it can join.

XLA counterpart: HorizontalLoopFusion, which flattens and concatenates the outputs instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.passes.buffer_assignment import Branch, Buffer, Copy, Launch, Loop, SideBySide, Step
from xlapy.passes.fusion.planner import Estimate
from xlapy.passes.fusion.plans import LoopPlan, RowPlan, TeamPlan, TransposePlan, UpdatePlan
from xlapy.passes.overlap import LONGEST_LAUNCHES
from xlapy.program import MAX_ARGUMENTS

MOST_INSTRUCTIONS = 1500  # That a thread runs. A task's loops are unrolled.
MOST_TASKS = 32
MOST_KEPT_BYTES = 1 << 18
MOST_TRIED = 8  # Earlier launches.

Price = Callable[[Step], Estimate | None]


def _is_short(estimate: Estimate, device: DeviceDescription) -> bool:
    plan, work = estimate.plan, estimate.work
    is_plain = isinstance(plan, LoopPlan | TransposePlan | UpdatePlan | TeamPlan)
    is_plain &= not work.shared_bytes and not (isinstance(plan, RowPlan) and plan.cluster > 1)
    is_brief = estimate.seconds <= LONGEST_LAUNCHES * device.launch_cost
    return is_plain and is_brief and work.flops <= MOST_INSTRUCTIONS


def _fit_together(estimates: list[Estimate]) -> bool:
    """Spare threads idle, which a barrier cannot bear, and which a large kernel would feel."""
    threads = max(estimate.plan.threads for estimate in estimates)
    return len(estimates) <= MOST_TASKS and all(
        e.plan.threads == threads or (not e.work.barriers and e.plan.blocks * threads <= 1 << 16)
        for e in estimates
    )


def fuse_horizontally(steps: list[Step], price: Price, device: DeviceDescription) -> list[Step]:
    """`price` gives the estimate of a step that is one fusion or a copy, and otherwise `None`."""
    slots: list[list[Step]] = []
    joinable: dict[int, list[Estimate]] = {}
    last_read: dict[Buffer, int] = {}
    last_written: dict[Buffer, int] = {}
    ready: dict[int, int] = {}  # For each launch, the last one that it waits for.
    first_late = 0
    early, late = _split_off_last(steps, price, device)
    for number, step in enumerate(early + late):
        first_late = len(slots) if number <= len(early) else first_late
        if (estimate := price(step)) is None or not isinstance(step, Launch | Copy):
            slots.append([_within(step, price, device)])
            joinable.clear()  # Nothing moves past it, so what it touches need not be known.
            continue
        read, written = ([b.home for b in side] for side in (step.inputs, step.outputs))
        conflicts = [last_written.get(b, -1) for b in read + written]
        after = max(conflicts + [last_read.get(b, -1) for b in written])
        slot = len(slots)
        if _is_short(estimate, device):
            for other in (n for n in list(joinable)[: -MOST_TRIED - 1 : -1] if n > after):
                # It must not hold up a launch that others wait for.
                if after > ready[other] and other < first_late:
                    continue
                buffers = SideBySide([*slots[other], step]).homes
                if len(buffers) <= MAX_ARGUMENTS and _fit_together([*joinable[other], estimate]):
                    slot = other
                    break
            joinable.setdefault(slot, []).append(estimate)
            ready.setdefault(slot, after)
        slots += [[]] * (slot == len(slots))
        slots[slot].append(step)
        last_read |= {b: max(slot, last_read.get(b, -1)) for b in read}
        last_written |= dict.fromkeys(written, slot)
    return [slot[0] if len(slot) == 1 else SideBySide(slot) for slot in slots]


def _split_off_last(
    steps: list[Step], price: Price, device: DeviceDescription
) -> tuple[list[Step], list[Step]]:
    """Short steps that nothing waits for go to the end, where they can all share a launch."""
    made = {b.home for step in steps if isinstance(step, Launch | Copy) for b in step.outputs}
    read, written, kept = set[Buffer](), set[Buffer](), set[Buffer]()
    staying, moved, pending = list[Step](), list[Step](), list(steps)
    while pending and isinstance(step := pending[-1], Launch | Copy):
        pending.pop()
        inputs, outputs = ({b.home for b in side} for side in (step.inputs, step.outputs))
        is_free = not (outputs & read or outputs & written or inputs & written)
        longer = kept | ((inputs - outputs) & made)  # The temporaries that would live to the end.
        is_small = is_free and sum(b.size for b in longer) <= MOST_KEPT_BYTES
        if is_small and (estimate := price(step)) and _is_short(estimate, device):
            moved.append(step)
            kept = longer
        else:
            staying.append(step)
            read |= inputs
            written |= outputs
    return pending + staying[::-1], moved[::-1]


def _within(step: Step, price: Price, device: DeviceDescription) -> Step:
    if isinstance(step, Loop):
        return replace(step, body=fuse_horizontally(step.body, price, device))
    if isinstance(step, Branch):
        return replace(step, branches=[fuse_horizontally(b, price, device) for b in step.branches])
    return step
