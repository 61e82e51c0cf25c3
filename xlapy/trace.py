"""Records how long passes, builds, tuning and kernels take.

>>> with record() as trace, span("sleep", "example"):
...     pass
>>> [(event.name, event.category) for event in trace.events]
[('sleep', 'example')]

`trace.save(path)` writes a file that Perfetto opens. While nothing records, a span is one test.

XLA counterpart: TraceMe and its recorder.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from xlapy.errors import ArgumentError

# Each level also records those before it. The last runs kernels one at a time, to time each.
LEVELS = "compile", "pass", "kernel"


class Event(NamedTuple):
    name: str
    category: str
    start: float
    seconds: float
    thread: int


class Trace:
    def __init__(self, level: str) -> None:
        if level not in LEVELS:
            raise ArgumentError(f"unknown level {level!r}; the choices are {', '.join(LEVELS)}")
        self.levels, self.events = LEVELS[: LEVELS.index(level) + 1], list[Event]()

    def save(self, path: str | os.PathLike[str]) -> None:
        """In Chrome's trace-event format, whose unit is the microsecond."""
        events = [
            {"name": name, "cat": category, "ph": "X", "ts": start * 1e6, "dur": seconds * 1e6}
            | {"pid": os.getpid(), "tid": thread}
            for name, category, start, seconds, thread in self.events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def table(self, category: str = "kernel") -> str:
        """A row for each name, the costliest first."""
        times = defaultdict(list)
        for event in self.events:
            if event.category == category:
                times[event.name].append(event.seconds * 1e6)
        width = max(map(len, [category, *times]))
        rows = [f"{category:{width}}  {'calls':>7}  {'each, us':>10}  {'total, us':>10}"]
        for name, own in sorted(times.items(), key=lambda item: -sum(item[1])):
            rows.append(
                f"{name:{width}}  {len(own):7}  {sum(own) / len(own):10.1f}  {sum(own):10.1f}"
            )
        return "\n".join(rows)

    def __repr__(self) -> str:
        return self.table(self.levels[-1])


# The traces that are recording at each level. Appending to a list is safe from any thread.
listeners: dict[str, list[Trace]] = {level: [] for level in LEVELS}


@contextmanager
def record(level: str = "kernel") -> Iterator[Trace]:
    """Records what all threads do within the block."""
    trace = Trace(level)
    for own in trace.levels:
        listeners[own].append(trace)
    try:
        yield trace
    finally:
        for own in trace.levels:
            listeners[own].remove(trace)


def add(name: str, category: str, start: float, seconds: float) -> None:
    event = Event(name, category, start, seconds, threading.get_native_id())
    for trace in tuple(_listening(category)):
        trace.events.append(event)


def _listening(category: str) -> list[Trace]:
    return listeners.get(category, listeners["compile"])


def span(name: str, category: str) -> AbstractContextManager[None]:
    return _timed(name, category) if _listening(category) else _UNTIMED


_UNTIMED = nullcontext()


@contextmanager
def _timed(name: str, category: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        add(name, category, start, time.perf_counter() - start)
