"""Which trace each thread is in, and which line of the user's program it is running.

`jit` asks the first question at every call, so this module imports nothing that tracing needs.

JAX counterpart: core.trace_ctx and source_info_util.
"""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xlapy.errors import TraceError

if TYPE_CHECKING:
    from xlapy.frontend.tracing import Trace

TRACES: dict[int, Trace] = {}  # The innermost, by thread.

_NUMPY, _XLAPY = os.path.dirname(np.__file__), os.path.dirname(os.path.dirname(__file__))
_SCIPY = os.path.join(os.path.dirname(_NUMPY), "scipy")
_LIBRARIES = tuple(folder + os.sep for folder in (_NUMPY, _SCIPY, _XLAPY))


def is_tracing() -> bool:
    return get_ident() in TRACES


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"  {os.path.basename(self.file)}:{self.number}    {text}".rstrip()


def first_user_line(frames: Iterable[tuple[FrameType, int]]) -> Line:
    lines = (Line(frame.f_code.co_filename, number) for frame, number in frames)
    return next((line for line in lines if not line.file.startswith(_LIBRARIES)), Line("?", 0))


def user_line() -> Line:
    """The innermost line on the stack that is neither ours nor NumPy's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def explain(problem: str, advice: str = "") -> str:
    """What went wrong, at which line, and the way out."""
    return "\n".join(filter(None, [problem, str(user_line()), advice]))


def refusal(problem: str, advice: str = "") -> TraceError:
    return TraceError(explain(problem, advice))
