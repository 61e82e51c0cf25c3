"""Memory that remembers who touched it, to find faults that a GPU would only sometimes show.

Threads run in lockstep, which is just one of the orders that a GPU may choose. So a race is not
found by its effect, but by its cause: two threads touch an element, one of them writes, and no
barrier of a common block lies between.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]
NOBODY, ATOMICS = -1, -2


class Threads:
    """Those that make one access, an entry for each element that they touch."""

    def __init__(
        self, ids: Integers, per_block: int, barriers: Integers, fault: Callable[[int, str], Any]
    ) -> None:
        self.ids, self.per_block, self.fault = ids, per_block, fault
        self.blocks = ids // per_block
        self.epochs = barriers[self.blocks]  # How many barriers each has passed.

    def forbid(self, bad: npt.NDArray[np.bool_], problem: str, at: Integers) -> None:
        if bad.any():
            first = int(bad.argmax())
            self.fault(int(self.ids[first]), problem.format(at[first]))


class _History:
    """For each element, the lowest and highest thread that touched it since a barrier."""

    def __init__(self, size: int) -> None:
        self.lowest, self.highest = np.full(size, NOBODY), np.full(size, NOBODY)
        self.epochs = np.zeros(size, np.int64)

    def _is_settled(self, at: Integers, who: Threads) -> Any:
        """Whether a barrier orders all earlier accesses before this one."""
        lowest, highest = self.lowest[at], self.highest[at]
        same_block = (lowest // who.per_block == who.blocks) & (
            highest // who.per_block == who.blocks
        )
        return (lowest == NOBODY) | (same_block & (self.epochs[at] < who.epochs))

    def conflicts(self, at: Integers, who: Threads) -> Any:
        is_own = (self.lowest[at] == who.ids) & (self.highest[at] == who.ids)
        return ~(is_own | self._is_settled(at, who))

    def record(self, at: Integers, who: Threads) -> None:
        settled = self._is_settled(at, who)
        self.lowest[at[settled]] = self.highest[at[settled]] = who.ids[settled]
        np.minimum.at(self.lowest, at, who.ids)
        np.maximum.at(self.highest, at, who.ids)
        self.epochs[at] = who.epochs


class Memory:
    """One buffer during one launch. `written` has a flag for each element."""

    def __init__(
        self, name: str, data: npt.NDArray[np.uint8], written: npt.NDArray[np.bool_] | None
    ) -> None:
        self.name, self.data = name, data
        self.written = written  # `None` for an input, which is complete and cannot be raced on.
        if written is not None:
            self.reads, self.writes, self.atomics = (_History(written.size) for _ in range(3))

    def check_read(self, at: Integers, who: Threads) -> None:
        if self.written is not None:
            self._forbid_race(at, who, self.writes, self.atomics)
            who.forbid(~self.written[at], f"{self.name}[{{}}] is read before it is written", at)
            self.reads.record(at, who)

    def check_write(self, at: Integers, who: Threads, *, atomic: bool = False) -> None:
        if self.written is None:
            return who.forbid(
                np.ones(at.size, bool), f"{self.name}[{{}}] is an input, but is written", at
            )
        self._forbid_race(at, who, self.reads, self.writes, *[self.atomics] * (not atomic))
        (self.atomics if atomic else self.writes).record(at, who)
        self._forbid_race(at, who, self.writes)  # With each other.
        self.written[at] = True
        return None

    def _forbid_race(self, at: Integers, who: Threads, *histories: _History) -> None:
        for history in histories:
            who.forbid(
                history.conflicts(at, who), f"race with another thread on {self.name}[{{}}]", at
            )
