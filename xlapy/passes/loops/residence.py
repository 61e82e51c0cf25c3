"""Where the arrays of a loop in one kernel live, and where its threads must wait for each other.

The indexing maps decide it, read by read:

    at the index at which this thread made the element     a register
    elsewhere                                              the block's shared memory
    ... and another block of the cluster made it           that block sends it there

Shared memory has room for the whole part of the cluster, twice, and turns alternate between the
halves. Stores wait until just before the barrier that needs them, so one barrier serves many.

XLA counterpart: none.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from xlapy.hlo import ops
from xlapy.hlo.element_type import F32, S32, ElementType
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import Shape
from xlapy.indexing import Expression, Index, Interval, Variable, constant, simplify
from xlapy.indexing.expression import variables_of
from xlapy.passes.dataflow import Dataflow, Value
from xlapy.passes.fusion.accesses import Accesses, Write, accesses_of
from xlapy.passes.fusion.plans import Plan, TeamPlan, UpdatePlan, ceil_div
from xlapy.passes.fusion.reads import WARP, Guard, guard, is_indirect, locate
from xlapy.passes.fusion.region import NoPlanError
from xlapy.passes.loops.grid import Grid

MOST_ACCESSES = 1 << 22  # Of one read by one cluster, which are enumerated.


class Send(NamedTuple):
    write: int  # Which of the array's writes.
    distance: int  # To the rank of the block that gets it, round the cluster.
    threads: Interval  # Those that send.
    elements: Any  # How many each rank gets.


@dataclass(eq=False)
class Home:
    """An array that each turn makes."""

    name: str
    shape: Shape
    phase: int
    plan: Plan
    writes: list[Write]
    part: int  # The elements that one cluster has.
    position: int | None  # In the state, if the next turn gets it.
    # For the phases that read it from shared memory: whether they read the last turn's.
    readers: set[tuple[int, bool]] = field(default_factory=set)
    is_read: Any = None  # For each rank, which elements of the part it reads there.
    sends: list[Send] = field(default_factory=list)

    @property
    def half(self) -> int:
        return ceil_div(self.part, 16) * 16

    @property
    def stored_type(self) -> ElementType:
        """Only whole words can be sent."""
        dtype = self.shape.dtype
        return dtype if dtype.bits >= 32 or not self.sends else F32 if dtype.is_float else S32

    def register(self, index: Index, shape: Shape) -> int | None:
        """The write that has left the element at `index` with the thread that reads it."""
        offset, inside = locate(index, shape.dims)
        for number, write in enumerate(self.writes):
            # Past a ragged edge a register holds junk, which only a read that is junk too may get.
            if write.offset == offset and set(locate(write.index, self.shape.dims)[1]) <= {*inside}:
                return number
        return None


class Source(NamedTuple):
    home: Home
    is_old: bool  # Whether it is the array of the last turn.


@dataclass
class Phase:
    fusion: Instruction
    accesses: Accesses
    sources: dict[Instruction, Source] = field(default_factory=dict)  # Of its parameters on chip.
    positions: dict[Instruction, int] = field(default_factory=dict)  # In the state, of the others.


class Residence:
    def __init__(self, body: Computation, grid: Grid) -> None:
        """Raises `NoPlanError` if the fused body cannot run on the grid."""
        self.grid, flow = grid, Dataflow(body)
        # The slices for the next turn end the state. Their loads go first, as they take longest.
        order = [x for x in body.post_order(body.root.operands[::-1]) if x in flow.steps]
        if not all(isinstance(x.op, ops.Fusion) for x in order):
            raise NoPlanError("its body holds more than fusions")
        self.phases = [Phase(x, accesses_of(x)) for x in order]
        self.stacks = stacked_positions(body)
        self.homes = {
            value: self._home(value, number, flow)
            for number, phase in enumerate(self.phases)
            if not isinstance(phase.accesses.plan, UpdatePlan)
            for value in flow.values[phase.fusion]
        }
        for number, phase in enumerate(self.phases):
            self._connect(number, phase, flow)
        self.shared = [home for home in self.homes.values() if home.readers]
        for home in self.shared:
            self._find_sends(home)
        # For each phase that follows a barrier, or one past the last: what is stored before that.
        self.barriers: dict[int, list[Home]] = {}
        self.ends_in_meeting = False
        self._place_barriers()

    @property
    def shared_bytes(self) -> int:
        return sum(2 * home.half * home.stored_type.numpy.itemsize for home in self.shared)

    def _home(self, value: Value, number: int, flow: Dataflow) -> Home:
        accesses, size = self.phases[number].accesses, value.shape.size
        x, plan = accesses.region.outputs[value.leaf], accesses.plan
        writes = [write for write in accesses.writes if x in write.outputs]
        part = size if plan.blocks == 1 else self.grid.part(size)
        position = flow.outputs.index(value) if value in flow.outputs else None
        return Home(x.name, value.shape, number, plan, writes, part, position)

    def _connect(self, number: int, phase: Phase, flow: Dataflow) -> None:
        op = phase.fusion.op
        assert isinstance(op, ops.Fusion)
        for x, value in zip(op.callee.parameters, flow.operands(phase.fusion), strict=True):
            is_old = value in flow.inputs
            home = self.homes.get(flow.outputs[flow.inputs.index(value)] if is_old else value)
            if home is None and not is_old:
                raise NoPlanError(f"{x.name} is a constant array, and not a part of the state")
            if home is None:
                phase.positions[x] = flow.inputs.index(value)
                continue
            phase.sources[x] = Source(home, is_old)
            for index in phase.accesses.loads.get(x, ()):
                if home.register(index, x.array) is None:
                    home.readers.add((number, is_old))
                    offset, where = (
                        locate(index, x.array.dims)[0],
                        phase.accesses.needed_where(x, index),
                    )
                    self._note_read(home, phase.accesses.plan, offset, where)

    def block_of(self, plan: Plan) -> Expression:
        """The block of a phase that a block of the kernel stands for."""
        grid = self.grid
        if plan.blocks == grid.blocks:
            return simplify(grid.number * grid.cluster + grid.rank)
        return simplify(grid.number) if plan.blocks > 1 else constant(0)

    def place(self, home: Home, plan: Plan, offset: Expression) -> Expression:
        """Where an element is in its cluster's part."""
        return simplify(offset.substitute({plan.block: self.block_of(plan)}) - self.first(home))

    def first(self, home: Home) -> Expression:
        return self.grid.number * (home.part if home.part < home.shape.size else 0)

    def _touched(self, home: Home, plan: Plan, offset: Expression, where: Guard) -> tuple[Any, Any]:
        """For each rank and thread, the places of an access, and which of them it really makes."""
        grid, place = self.grid, self.place(home, plan, offset)
        where = guard(c.substitute({plan.block: self.block_of(plan)}) for c in where)
        where = tuple(c for c in where if grid.number not in c.expression.variables)
        own: list[Variable] = [grid.rank, plan.thread]
        own += variables_of([place, *(c.expression for c in where)]).difference(own)
        sizes = [v.range.size for v in own]
        if grid.number in own or math.prod(sizes) > MOST_ACCESSES:
            raise NoPlanError(f"a block would need {home.name} from another's rows")
        point = dict(zip(own, np.indices(sizes, sparse=True), strict=True))
        made = np.ones(sizes, bool)
        for x, (lower, upper) in where:
            made &= (lower <= (values := x.evaluate(point))) & (values <= upper)
        places = np.broadcast_to(place.evaluate(point), sizes)
        if (made & ((places < 0) | (places >= home.part))).any():
            raise NoPlanError(f"a block would need {home.name} from another's rows")
        return places.reshape(*sizes[:2], -1), made.reshape(*sizes[:2], -1)

    def _note_read(self, home: Home, plan: Plan, offset: Expression, where: Guard) -> None:
        if home.is_read is None:
            home.is_read = np.zeros((self.grid.cluster, home.part), bool)
        if not is_indirect((offset, *(c.expression for c in where))):
            places, made = self._touched(home, plan, offset, where)
            home.is_read[made.nonzero()[0], places[made]] = True
        elif home.part == home.shape.size or _stays_within(self.place(home, plan, offset), home):
            home.is_read[:] = True
        else:
            raise NoPlanError(f"a block might need {home.name} from another's rows")

    def _find_sends(self, home: Home) -> None:
        grid, ranks = self.grid, np.arange(self.grid.cluster)
        is_split = home.plan.blocks == grid.blocks > 1
        if home.plan.blocks > 1 and grid.clusters > 1 and home.part == home.shape.size:
            raise NoPlanError(f"no cluster would have all of {home.name}")
        for number, write in enumerate(home.writes):
            places, made = self._touched(home, home.plan, write.offset, write.where)
            for distance in range(1, grid.cluster) if is_split else ():
                readers = (ranks[:, None, None] + distance) % grid.cluster
                wanted = made & home.is_read[readers, np.where(made, places, 0)]
                if (threads := wanted.any((0, 2)).nonzero()[0]).size:
                    first, last = int(threads[0]), int(threads[-1])
                    counts = np.roll(made[:, first : last + 1].sum((1, 2)), distance)
                    home.sends.append(Send(number, distance, Interval(first, last), counts))

    def _place_barriers(self) -> None:
        end, barriers = len(self.phases), self.barriers

        def first_reader(home: Home) -> int:
            return min((n for n, is_old in home.readers if not is_old), default=end)

        for home in sorted(self.shared, key=first_reader):
            latest = first_reader(home)
            at = max((n for n in barriers if home.phase < n <= latest), default=latest)
            barriers.setdefault(at, []).append(home)
        for at, home in [(n, home) for n, homes in barriers.items() for home in homes]:
            # A half is written again two turns later, by when its last readers must be done.
            last = max((n for n, is_old in home.readers if is_old), default=-1)
            strong = (n for n in barriers if self.is_meeting(n) or not home.sends)
            if not any(n > last or n < at for n in strong):
                barriers.setdefault(end, [])
                self.ends_in_meeting |= bool(home.sends)
        if not barriers and any(_shares_totals(phase.accesses) for phase in self.phases):
            barriers[end] = []  # Before the totals of a team's warps are overwritten.

    def is_meeting(self, barrier: int) -> bool:
        """Whether the whole cluster waits there, and not each block by itself."""
        is_last = barrier == len(self.phases)
        return any(h.sends for h in self.barriers[barrier]) or (is_last and self.ends_in_meeting)


def _stays_within(place: Expression, home: Home) -> bool:
    return Interval(0, home.part - 1).contains(place.range)


def _shares_totals(accesses: Accesses) -> bool:
    plan = accesses.plan
    is_wide = isinstance(plan, TeamPlan) and plan.team * plan.member_stride > WARP
    return is_wide or bool(accesses.by_block)


def stacked_positions(body: Computation) -> dict[Instruction, int]:
    """The phases that update an array of the state where it is, in device memory."""
    return {
        x: n
        for n, x in enumerate(body.root.operands)
        if isinstance(x.op, ops.Fusion) and isinstance(x.op.plan, UpdatePlan)
    }
