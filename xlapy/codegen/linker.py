"""Joins the programs of compilation units into one, so that calling a unit costs nothing.

A caller holds each call as a launch of a kernel that has no source. The unit's own thunks take its
place, on the caller's buffers. One unit runs at a time, so all share one stretch of temporaries:

    temporaries = | the neediest unit's | the caller's |      constants = | caller's | each unit's |

XLA counterpart: ModuleLinker, which joins optimised modules and not programs.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from xlapy.program import (
    CONSTANTS,
    FIRST_ARGUMENT,
    TEMPORARIES,
    Kernel,
    KernelThunk,
    Program,
    SequentialThunk,
    Slice,
)

UNIT = Kernel("unit", "", blocks=0, threads=0)  # Its one scalar is the number of the unit.


def link_units(caller: Program, units: Sequence[Program]) -> Program:
    if not units:
        return caller
    shared = max(unit.temporary_bytes for unit in units)
    constants = [caller.constants, *(unit.constants for unit in units)]
    starts = list(itertools.accumulate(map(len, constants)))

    def own_place(buffer: Slice) -> Slice:
        return buffer._replace(offset=buffer.offset + shared * (buffer.allocation == TEMPORARIES))

    def expand(call: KernelThunk) -> Sequence[Any]:
        (number,) = call.scalars
        homes = {CONSTANTS: Slice(CONSTANTS, starts[number], 0)}
        homes[TEMPORARIES] = Slice(TEMPORARIES, 0, 0)
        homes |= enumerate(call.inputs, FIRST_ARGUMENT)
        homes |= zip(units[number].results, call.outputs, strict=True)

        def place(buffer: Slice) -> Slice:
            home = homes[buffer.allocation]
            return Slice(home.allocation, home.offset + buffer.offset, buffer.size)

        return moved(units[number].thunk, place).thunks  # type: ignore[no-any-return]

    def moved(part: Any, place: Callable[[Slice], Slice]) -> Any:
        """A thunk or a part of one, with each slice in its new place and each call expanded."""
        if isinstance(part, Slice):
            return place(part)
        if isinstance(part, SequentialThunk):
            groups = (
                expand(x) if isinstance(x, KernelThunk) and x.kernel == UNIT else [x]
                for x in moved(part.thunks, place)
            )
            return SequentialThunk(tuple(itertools.chain.from_iterable(groups)))
        if type(part) is tuple:
            return tuple(moved(item, place) for item in part)
        if dataclasses.is_dataclass(part) and not isinstance(part, Kernel | type):
            names = (field.name for field in dataclasses.fields(part))
            return replace(part, **{name: moved(getattr(part, name), place) for name in names})
        return part

    return replace(
        caller,
        thunk=moved(caller.thunk, own_place),
        constants=b"".join(constants),
        temporary_bytes=shared + caller.temporary_bytes,
    )
