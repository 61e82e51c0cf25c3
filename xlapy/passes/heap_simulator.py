"""Places temporary buffers in one arena, so that those that are never alive together share bytes.

The largest goes first, each into the tightest gap that is free for its whole life.

XLA counterpart: GlobalDecreasingSizeBestFitHeap.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from xlapy.passes.buffer_assignment import Branch, Buffer, Copy, Launch, Loop, SideBySide, Step
from xlapy.program import ALIGNMENT

BUCKET = 64  # Lifetimes are filed by time in buckets of this many steps, to find overlaps quickly.


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lifetimes(steps: list[Step]) -> dict[Buffer, range]:
    """From the first to the last step that touches each buffer."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    clock = itertools.count()

    def touch(*buffers: Buffer) -> set[Buffer]:
        now, homes = next(clock), [buffer.home for buffer in buffers]
        for buffer in homes:
            first.setdefault(buffer, now)
            last[buffer] = now
        return set(homes)

    def visit(steps: list[Step]) -> set[Buffer]:
        touched: set[Buffer] = set()
        for step in steps:
            match step:
                case Launch(_, inputs, outputs, scratch):
                    touched |= touch(*inputs, *outputs, *scratch)
                case Copy(_, source, target):
                    touched |= touch(source, target)
                case SideBySide():
                    touched |= touch(*step.homes)
                case Branch(index, branches):
                    touched = touched.union(touch(index), *map(visit, branches))
                case Loop(condition, predicate, body):
                    start = next(clock)
                    inside = visit(condition) | touch(predicate) | visit(body)
                    # What a loop finds in place must still be there on its next turn.
                    touch(*(buffer for buffer in inside if first[buffer] < start))
                    touched |= inside
        return touched

    visit(steps)
    return {buffer: range(start, last[buffer] + 1) for buffer, start in first.items()}


def place(lives: dict[Buffer, range]) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer, and the size of the arena."""
    offsets: dict[Buffer, int] = {}
    filed: dict[int, list[Buffer]] = defaultdict(list)
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        life, size = lives[buffer], padded(buffer.size)
        buckets = range(life[0] // BUCKET, life[-1] // BUCKET + 1)
        near = {other for bucket in buckets for other in filed[bucket]}
        alive = (b for b in near if lives[b].start < life.stop and life.start < lives[b].stop)
        end, gaps = 0, []
        for start, stop in sorted((offsets[b], offsets[b] + padded(b.size)) for b in alive):
            if start - end >= size:
                gaps.append((start - end, end))
            end = max(end, stop)
        offsets[buffer] = min(gaps)[1] if gaps else end
        for bucket in buckets:
            filed[bucket].append(buffer)
    return offsets, max((offset + padded(b.size) for b, offset in offsets.items()), default=0)
