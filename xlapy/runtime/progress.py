"""One line on a terminal or in a notebook, which says what a long compilation is doing.

    compiling: building kernels 12/38 [00:07]

A thread draws it, since a single pass or kernel may take long. It leaves nothing behind.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.2


@dataclass
class _Status:
    text: str


_status: ContextVar[_Status | None] = ContextVar("status", default=None)


def _is_watched(stream: Any) -> bool:
    is_notebook = any(kind.__module__.startswith("ipykernel") for kind in type(stream).__mro__)
    return is_notebook or (hasattr(stream, "isatty") and stream.isatty())


@contextmanager
def shown() -> Iterator[None]:
    if _status.get() or not _is_watched(sys.stderr):
        yield
        return
    status, done = _Status("reading"), threading.Event()
    token = _status.set(status)
    thread = threading.Thread(target=_draw, args=(status, done, sys.stderr), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _status.reset(token)


def _draw(status: _Status, done: threading.Event, stream: Any) -> None:
    start = time.monotonic()
    if done.wait(DELAY_SECONDS):
        return
    from tqdm import tqdm

    def line() -> str:
        return f"compiling: {status.text} [{tqdm.format_interval(time.monotonic() - start)}]"

    with tqdm(desc=line(), bar_format="{desc}", file=stream, leave=False) as bar:
        while not done.wait(REFRESH_SECONDS):
            bar.set_description_str(line())


def note(text: str) -> None:
    if status := _status.get():
        status.text = text


def counted(items: Iterable[T], text: str, total: int) -> Iterator[T]:
    """`items`, each of which takes long to arrive or to deal with."""
    status = _status.get() or _Status("")
    outer, status.text = status.text, f"{text} 0/{total}"
    for number, item in enumerate(items, 1):
        yield item
        status.text = f"{text} {number}/{total}"
    status.text = outer
