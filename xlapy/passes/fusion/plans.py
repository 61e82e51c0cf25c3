"""Plans: how the threads of a kernel share its work, as plain data.

A plan is a few numbers, from which follow index expressions in `block`, `thread`, the lanes of a
thread's tile and the counter of its loop. The cost model and the emitter read nothing else.

>>> LoopPlan((1024, 4096), threads=128, repeats=1, width=8).positions
[(block floordiv 4, (block mod 4) * 1024 + thread * 8 + lane)]

XLA counterpart: each emitter's ComputeThreadIdToOutputIndexing and its launch dimensions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar

from xlapy.hlo.ops.base import inverse
from xlapy.hlo.shape import Dims
from xlapy.indexing import Expression, Index, Variable, constant, simplify, variable, within
from xlapy.passes.fusion.reads import Guard, Lane, Skew, Step, guard, locate, simplified, unflatten

MAX_CLUSTER = 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def minor_size(dims: Dims) -> int:
    """The size of the last axis that has more than one element."""
    return next((size for size in reversed(dims) if size > 1), 1)


def power_of_two(at_least: float) -> int:
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each thread holds a tile of `repeats` rows by `width` neighbouring lanes."""

    threads: int
    repeats: int
    width: int

    schedule: ClassVar[str]

    @property
    def blocks(self) -> int:
        raise NotImplementedError

    @property
    def block(self) -> Variable:
        return variable("block", self.blocks)

    @property
    def thread(self) -> Variable:
        return variable("thread", self.threads)

    @property
    def row(self) -> Lane:
        return Lane("row", self.repeats, 1)

    @property
    def lane(self) -> Lane:
        return Lane("lane", self.width, 0)


@dataclass(frozen=True)
class ParallelPlan(Plan):
    """Each element of an array of `dims` belongs to one thread, which needs no other."""

    dims: Dims

    @property
    def positions(self) -> list[Index]:
        """The elements that a thread computes. They overshoot at a ragged edge."""
        raise NotImplementedError

    def inside(self, position: Index) -> Guard:
        return locate(position, self.dims)[1]


@dataclass(frozen=True)
class LoopPlan(ParallelPlan):
    """Threads walk the array in memory order.

    With several `pieces`, the array is cut into equal parts along `axis` and a thread computes the
    same place in each. That resolves a concatenation at compile time, and its parts share loads.
    """

    axis: int = 0
    pieces: int = 1

    schedule = "loop"

    @property
    def piece(self) -> Dims:
        return tuple(n // self.pieces if a == self.axis else n for a, n in enumerate(self.dims))

    @property
    def blocks(self) -> int:
        return ceil_div(math.prod(self.piece), self.threads * self.repeats * self.width)

    @cached_property
    def offset(self) -> Expression:
        vector = (self.block * self.repeats + self.row) * self.threads + self.thread
        return simplify(vector * self.width + self.lane)

    @cached_property
    def positions(self) -> list[Index]:
        first = unflatten(self.offset, self.piece)
        return [
            tuple(i + n * self.piece[a] * (a == self.axis) for a, i in enumerate(first))
            for n in range(self.pieces)
        ]

    def inside(self, position: Index) -> Guard:
        return guard([within(self.offset, math.prod(self.piece))])


@dataclass(frozen=True)
class TransposePlan(ParallelPlan):
    """A thread's tile is a patch: `repeats` neighbours along `axis` by `width` along the last.

    An input that is stored the other way round is loaded as vectors along `axis`, so it is
    transposed in registers, for nothing. The same patch makes a plain dot: each load along one
    side of it serves the whole other side.
    """

    axis: int
    across: int  # How many threads of a block lie side by side along the last axis.
    down_first: bool = False  # Whether consecutive blocks follow `axis`, and not the last axis.

    schedule = "transpose"

    @property
    def grid(self) -> Dims:
        covered = {self.axis: self.threads // self.across * self.repeats}
        covered[len(self.dims) - 1] = self.across * self.width
        return tuple(ceil_div(size, covered.get(axis, 1)) for axis, size in enumerate(self.dims))

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def positions(self) -> list[Index]:
        order = sorted(
            range(len(self.dims)), key=lambda axis: self.down_first and axis == self.axis
        )
        counters = unflatten(self.block, tuple(self.grid[axis] for axis in order))
        index, down = [counters[n] for n in inverse(order)], self.threads // self.across
        patch = index[self.axis] * down + self.thread // self.across
        index[self.axis] = patch * self.repeats + self.row
        index[-1] = (index[-1] * self.across + self.thread % self.across) * self.width + self.lane
        return [simplified(index)]


@dataclass(frozen=True)
class UpdatePlan(ParallelPlan):
    """Threads walk the update of a scatter or a dynamic-update-slice, and write into its operand.

    Updates that may collide are either applied with atomics or, along `serial_axes`, in turn.
    """

    serial_axes: Dims = ()
    atomic: bool = False

    schedule = "update"

    def _sizes(self, *, serial: bool) -> Dims:
        return tuple(n for axis, n in enumerate(self.dims) if (axis in self.serial_axes) == serial)

    @property
    def _parallel(self) -> LoopPlan:
        dims = self._sizes(serial=False)
        return LoopPlan(dims, threads=self.threads, repeats=self.repeats, width=self.width)

    @property
    def blocks(self) -> int:
        return self._parallel.blocks

    @property
    def step(self) -> Step:
        return Step("step", math.prod(self._sizes(serial=True)))

    @cached_property
    def positions(self) -> list[Index]:
        parts = (
            iter(self._parallel.positions[0]),
            iter(unflatten(self.step, self._sizes(serial=True))),
        )
        return [tuple(next(parts[axis in self.serial_axes]) for axis in range(len(self.dims)))]

    def inside(self, position: Index) -> Guard:
        return self._parallel.inside(position)


@dataclass(frozen=True)
class ScanPlan(ParallelPlan):
    """Threads step along `axis` and carry a running total, so a cumulative sum is linear work.

    Along the last axis, a `team` of at most a warp shares a line and lanes lie along it. Along any
    other, lanes lie across it and each has a line to itself.
    """

    axis: int
    backwards: bool
    team: int

    schedule = "scan"

    @property
    def is_along_lanes(self) -> bool:
        return math.prod(self.dims[self.axis + 1 :]) == 1

    @property
    def _lines(self) -> Dims:
        return self.dims[: self.axis] + self.dims[self.axis + 1 :]

    @property
    def blocks(self) -> int:
        per_block = self.threads // self.team if self.is_along_lanes else self.threads * self.width
        return ceil_div(math.prod(self._lines), per_block)

    @property
    def step(self) -> Step:
        return Step(
            "step",
            ceil_div(self.dims[self.axis], self.team * self.width if self.is_along_lanes else 1),
        )

    @property
    def line(self) -> Expression:
        team = (self.block * self.threads + self.thread) // self.team
        return simplify(team if self.is_along_lanes else team * self.width + self.lane)

    @cached_property
    def positions(self) -> list[Index]:
        at: Expression = self.step
        if self.is_along_lanes:
            at = (at * self.team + self.thread % self.team) * self.width + self.lane
        line = unflatten(self.line, self._lines)
        at = self.dims[self.axis] - 1 - at if self.backwards else at
        return [simplified((*line[: self.axis], at, *line[self.axis :]))]

    def inside(self, position: Index) -> Guard:
        return guard([*super().inside(position), within(self.line, math.prod(self._lines))])


@dataclass(frozen=True)
class TeamPlan(Plan):
    """A team of threads sweeps `length` elements together, for each of `results` results.

    Every reduction of that size is the team's. Each member ends up with its total, so it can feed
    the next reduction or a last sweep that writes. When one step covers the sweep, the values stay
    in registers from the first reduction to the last.
    """

    results: int
    length: int
    team: int

    @property
    def teams(self) -> int:
        return self.threads // self.team

    @property
    def member_stride(self) -> int:
        """How far apart the numbers of a team's threads are."""
        raise NotImplementedError

    @cached_property
    def member(self) -> Expression:
        return simplify(self.thread // self.member_stride % self.team)

    @property
    def members(self) -> int:
        """The threads of a team, in all its blocks."""
        return self.team

    @property
    def rank(self) -> Expression:
        """Which of those a thread is."""
        return self.member

    @property
    def skew(self) -> Expression:
        return constant(0)

    @property
    def group(self) -> Expression:
        """Which of its block's teams a thread is in."""
        raise NotImplementedError

    @property
    def swept_lanes(self) -> tuple[Lane, ...]:
        raise NotImplementedError

    @property
    def kept(self) -> Expression:
        """The number of the result that a thread works on."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        at_once = self.members * math.prod(v.range.size for v in self.swept_lanes)
        return ceil_div(self.length + self.skew.range.upper, at_once)

    def step(self, sweep: int) -> Step:
        return Step(f"step{sweep}", self.steps)

    @lru_cache(maxsize=1 << 10)  # noqa: B019  (A plan is a small value.)
    def swept(self, sweep: int) -> Expression:
        """The position along the sweep of the elements that a thread holds."""
        position = (self.step(sweep) * self.repeats + self.row) * self.members + self.rank
        if self.lane in self.swept_lanes:
            position = position * self.width + self.lane - self.skew
        return simplify(position)


@dataclass(frozen=True)
class RowPlan(TeamPlan):
    """For sweeps along memory: a team is neighbouring threads, and lanes lie along the sweep.

    A row that is too long for one block's registers is held in shared memory, or is split over a
    `cluster` of blocks. A block that takes some rows in `turns` can also sum their columns.
    """

    is_skewed: bool = False  # Whether sweeps start at the vector in which their row begins.
    is_held: bool = False
    cluster: int = 1
    turns: int = 1

    schedule = "row"
    member_stride = 1

    @property
    def blocks(self) -> int:
        return ceil_div(self.results, self.teams * self.turns) * self.cluster

    @property
    def members(self) -> int:
        return self.team * self.cluster

    @cached_property
    def rank(self) -> Expression:
        return simplify(self.block % self.cluster * self.team + self.member)

    @property
    def skew(self) -> Expression:
        return Skew(self.kept * self.length, self.width) if self.is_skewed else constant(0)

    @property
    def turn(self) -> Step:
        return Step("step9", self.turns)

    @property
    def column(self) -> Expression:
        """The number of a thread's column sums among those of all blocks."""
        return simplify(self.block * self.length + self.swept(0))

    @property
    def group(self) -> Expression:
        return simplify(self.thread // self.team)

    @property
    def swept_lanes(self) -> tuple[Lane, ...]:
        return self.row, self.lane

    @cached_property
    def kept(self) -> Expression:
        first = self.block // self.cluster * self.turns + self.turn
        return simplify(first * self.teams + self.group)


@dataclass(frozen=True)
class ColumnPlan(TeamPlan):
    """For sweeps across memory: neighbouring threads and lanes work on neighbouring results."""

    schedule = "column"

    @property
    def member_stride(self) -> int:
        return self.teams

    @property
    def blocks(self) -> int:
        return ceil_div(self.results, self.teams * self.width)

    @property
    def group(self) -> Expression:
        return simplify(self.thread % self.teams)

    @property
    def swept_lanes(self) -> tuple[Lane, ...]:
        return (self.row,)

    @cached_property
    def kept(self) -> Expression:
        return simplify((self.block * self.teams + self.group) * self.width + self.lane)
