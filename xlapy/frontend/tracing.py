"""A trace is the computation that a running Python function is building.

Traces nest: the body of a `scan` is traced within the function that calls it. A value of an outer
trace that an inner one uses is *captured*, and becomes one more parameter.

Compiled code cannot raise. Where NumPy would raise because of a value, as for an index out of
range, the trace adds a *check*. The number of a check that failed is one more result, which loops
and branches hand outwards, and which the caller turns into the error.

JAX counterpart: DynamicJaxprTrace, and checkify.
"""

from __future__ import annotations

import os
from threading import get_ident
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from xlapy.errors import TraceError
from xlapy.frontend.context import TRACES, Line, explain, refusal, user_line
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Computation, Instruction, Origin


class Trace:
    def __init__(self, name: str, *, checks: bool = True) -> None:
        self.computation = Computation(name)
        self.outer: Trace | None = TRACES.get(get_ident())
        self.captures: dict[Instruction, Instruction] = {}  # From outer values to parameters.
        self.wants_checks: bool = self.outer.wants_checks if self.outer else checks
        self.messages: list[str] = self.outer.messages if self.outer else []  # One for each check.
        self.fault: Instruction | None = None  # Which check failed; all passed if it is negative.
        self.refused: tuple[Line, TraceError] | None = None  # NumPy may hide it behind its own.
        self.is_dispatching = False
        self._tables: dict[ops.Constant, Instruction] = {}  # A loop may use one a thousand times.

    def __enter__(self) -> Self:
        TRACES[get_ident()] = self
        return self

    def __exit__(self, *_: object) -> None:
        if self.outer:
            TRACES[get_ident()] = self.outer
        else:
            del TRACES[get_ident()]

    def adopt(self, x: Instruction) -> Instruction:
        """An instruction of this trace with the value of `x`, which may be of an outer one."""
        if x.parent is self.computation:
            return x
        if self.outer is None:
            raise leaked(x)
        outside = self.outer.adopt(x)
        if (fill := builder.constant_value(outside)) is not None:
            return self.constant(np.broadcast_to(fill, x.array.dims))
        if outside not in self.captures:
            self.captures[outside] = self.computation.parameter(x.shape, x.name)
        return self.captures[outside]

    def constant(self, array: npt.NDArray[Any]) -> Instruction:
        """The array as it is now. An axis that only repeats its elements is not stored."""
        kept = [a for a in range(array.ndim) if array.strides[a] or not array.size]
        stored = array[*(slice(None) if a in kept else 0 for a in range(array.ndim)), ...]
        if stored.size and stored.tobytes() == stored.flat[:1].tobytes() * stored.size:
            stored, kept = stored.flat[:1].reshape(()), []
        op = ops.Constant.of(stored)
        if not kept or op not in self._tables:
            self._tables[op] = self.computation.add(op)
        return builder.broadcast(self._tables[op], array.shape, kept)

    def check(self, holds: Instruction, problem: str, advice: str = "") -> None:
        """Makes the call raise unless every element of `holds` is true."""
        if self.wants_checks:
            rank = holds.array.rank
            everywhere = builder.reduce("and", holds, range(rank)) if rank else holds
            number = builder.constant(holds, len(self.messages), S32)
            self.messages.append(explain(problem, advice))
            self.note_fault(builder.select(everywhere, -1, number))

    def note_fault(self, fault: Instruction) -> None:
        self.fault = fault if self.fault is None else first_fault(self.fault, fault)


def origin(name: str) -> Origin:
    line = user_line()
    return Origin(name, line.number, os.path.basename(line.file))


def first_fault(earlier: Instruction, later: Instruction) -> Instruction:
    """After one failure the values are wrong, so later ones mean nothing."""
    return builder.select(builder.compare("GE", earlier, 0), earlier, later)


def adopt(x: Instruction) -> Instruction:
    if (trace := TRACES.get(get_ident())) is None:
        raise leaked(x)
    return trace.adopt(x)


def current() -> Trace:
    if (trace := TRACES.get(get_ident())) is None:
        raise leaked(None)
    return trace


def leaked(x: Instruction | None) -> TraceError:
    what = "a traced value" if x is None else f"the traced {x.shape} from {x.where}"
    return refusal(
        f"{what} is used after the function that made it has returned.",
        "Return it from that function, instead of keeping it in a global, an attribute or a list.",
    )
