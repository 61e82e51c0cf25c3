"""Plans and prices the fusions of a loop's body as *phases* of one kernel, on a given grid.

The plans are the usual ones, cut so that a block computes its own share of each array. A phase
may have fewer blocks or threads than the kernel. The others then repeat its work, so that what is
small, such as a counter or a norm, is at hand everywhere without a message.

What differs is the price. A phase costs a barrier in place of a launch, its operands are on chip,
and invariant operands are loaded only once, if they fit in registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.indexing import Index
from xlapy.passes.fusion.accesses import Accesses, geometry, trace_accesses, updater
from xlapy.passes.fusion.cost_model import resident_blocks
from xlapy.passes.fusion.planner import Estimate, Planner
from xlapy.passes.fusion.plans import (
    ColumnPlan,
    LoopPlan,
    Plan,
    RowPlan,
    UpdatePlan,
    ceil_div,
    minor_size,
    power_of_two,
)
from xlapy.passes.fusion.reads import SWEEPING, WARP, innermost_step, is_fixed, swept_dims
from xlapy.passes.fusion.region import NoPlanError, Region
from xlapy.passes.fusion.work import count_work, extent
from xlapy.passes.loop_state import invariants
from xlapy.passes.loops.grid import MOST_HELD, SHORT_AXIS, TERMS_A_THREAD, Grid, is_stack
from xlapy.passes.loops.residence import Home

# In clocks.
BLOCK_BARRIER, CLUSTER_MEETING, TEAM_TOTAL = 80, 220, 120
NEAR_ROUND_TRIP, FAR_ROUND_TRIP = 40, 500  # To a processor's own memory, and to L2.
DEPENDENT_ISSUE, A_SEND = 2, 20

WORKING_REGISTERS = 64
L1_BYTES = 128 << 10
L2_BYTES_A_CLOCK, SENT_BYTES_A_CLOCK = 36, 20  # For one processor.


def spare_registers(grid: Grid, planner: Planner) -> int:
    """How many registers of a thread may hold invariant operands."""
    return min(255, planner.device.registers_per_processor // grid.threads) - WORKING_REGISTERS


def sending_clocks(home: Home) -> float:
    most = max(sum((send.elements for send in home.sends), np.zeros(1)))
    return len(home.sends) * A_SEND + most * home.stored_type.bits / 8 / SENT_BYTES_A_CLOCK


class PhasePlanner(Planner):
    def __init__(self, body: Computation, grid: Grid, outer: Planner) -> None:
        super().__init__(outer.device, outer.options)
        self.grid, self.invariants, self.fuses_nests = grid, invariants(body), False
        for x in body.graph:  # If it is fused already, as when it is explained.
            if isinstance(x.op, ops.Fusion):
                pairs = zip(x.op.callee.parameters, x.operands, strict=True)
                self.invariants.update([own for own, given in pairs if given in self.invariants])

    def _structure(self, region: Region) -> Hashable:
        fixed = tuple(x in self.invariants for x in region.inputs)
        return super()._structure(region), fixed, tuple(map(is_stack, region.outputs))

    def candidates(self, region: Region, *, every: bool) -> Iterator[Plan]:
        grid = self.grid
        plans = [p for p in self._plans(region) if p.blocks in (grid.blocks, grid.clusters, 1)]
        if not plans:
            raise NoPlanError(f"{region.name} cannot be shared out evenly among the blocks")
        return iter(plans)

    def _plans(self, region: Region) -> Iterator[Plan]:
        if (x := updater(region)) and is_stack(x):
            dims = x.operands[1].array.dims
            for threads, repeats, width in self._tiles(dims):
                yield UpdatePlan(dims, threads=threads, repeats=repeats, width=width)
            return
        for x in {geometry(x): x for x in region.ordered if isinstance(x.op, SWEEPING)}.values():
            yield from self._team_plans(x)
        dims = region.outputs[0].array.dims
        short = [(axis, size) for axis, size in enumerate(dims) if 1 < size <= SHORT_AXIS]
        for axis, pieces in (*short, (0, 1)):
            piece = tuple(size // pieces if a == axis else size for a, size in enumerate(dims))
            if (math.prod(piece) % self.grid.rows == 0) == (math.prod(dims) % self.grid.rows == 0):
                for threads, repeats, width in self._tiles(piece):
                    yield LoopPlan(
                        dims, axis, pieces, threads=threads, repeats=repeats, width=width
                    )

    def _shares(self, size: int) -> list[int]:
        """A block computes its piece of its cluster's elements, or all of them."""
        grid, part = self.grid, self.grid.part(size)
        is_split = size % grid.rows == 0 and (part % grid.cluster == 0 or grid.rows == 1)
        return list(dict.fromkeys([*[ceil_div(part, grid.cluster)] * is_split, part]))

    def _tiles(self, dims: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
        """Threads, repeats and width."""
        for share in self._shares(math.prod(dims)):
            width = math.gcd(4, share, minor_size(dims), power_of_two(share / self.grid.threads))
            vectors = share // width
            # A block that overshot its share would run into another's rows.
            counts = itertools.count(ceil_div(vectors, self.grid.threads))
            repeats = next(n for n in counts if vectors % n == 0 or self.grid.clusters == 1)
            if repeats * width <= MOST_HELD:
                yield ceil_div(vectors, repeats), repeats, width

    def _team_plans(self, x: Instruction) -> Iterator[Plan]:
        (results, length), most = geometry(x), self.grid.threads
        lanes = math.gcd(4, *swept_dims(x)[-1:], length)
        for share in self._shares(results):
            widest = min(most // power_of_two(share), power_of_two(length / lanes))
            # Warps meet in shared memory, where no second copy of the team may write.
            teams = {min(widest, WARP), *[widest] * (widest * share == most)} - {0}
            for team in sorted(teams):
                whole, threads = ceil_div(length, team * lanes), team * share
                for repeats in min(whole, TERMS_A_THREAD // lanes), min(whole, 4):
                    yield RowPlan(
                        results, length, team, threads=threads, repeats=repeats, width=lanes
                    )
            width = math.gcd(4, share)
            if 1 < share == power_of_two(share) and 0 < (team := most * width // share) <= length:
                repeats = min(4, ceil_div(length, team))
                yield ColumnPlan(results, length, team, threads=most, repeats=repeats, width=width)

    def price(self, region: Region, plan: Plan) -> Estimate:
        accesses, grid, device = trace_accesses(region, plan), self.grid, self.device
        if any(innermost_step(write.index) for write in accesses.writes):
            raise NoPlanError("a thread's results would not fit in its registers")
        if accesses.by_block and WARP < plan.threads < grid.threads:
            raise NoPlanError("the threads that repeat it would race for its totals")
        held, loaded = self._split_loads(accesses)
        if held > spare_registers(grid, self):
            raise NoPlanError("its invariant operands would not fit in registers")
        work = count_work(replace(accesses, loads=loaded), device)
        work = replace(work, threads=grid.threads, registers=WORKING_REGISTERS + held)
        cached = sum(
            min(x.array.nbytes, plan.threads * math.prod(extent(index)) * x.array.dtype.bits // 8)
            for x in self.invariants.intersection(loaded)
            for index in loaded[x]
        )
        sharing, is_far = grid.sharing(device), cached > L1_BYTES
        is_split = grid.cluster > 1 and plan.blocks == grid.blocks
        waiting: float = CLUSTER_MEETING if is_split else BLOCK_BARRIER * (plan.threads > 1)
        waiting += work.barriers * TEAM_TOTAL + work.flops * DEPENDENT_ISSUE
        waiting += (work.round_trips - 1) * (FAR_ROUND_TRIP if is_far else NEAR_ROUND_TRIP)
        issuing = max(work.flops * grid.threads / device.instructions_per_clock, work.cache_lines)
        busy = max(issuing / 2, is_far * cached / L2_BYTES_A_CLOCK)  # Half hides in the waits.
        # A block that finds no room starts when another has finished all its turns.
        waves = ceil_div(sharing, resident_blocks(work, device))
        return Estimate(plan, work, (waves * waiting + sharing * busy) / device.clock)

    def _split_loads(self, accesses: Accesses) -> tuple[int, dict[Instruction, list[Index]]]:
        """The registers that hold invariant operands, and the loads that are left in a turn."""
        held, loaded = 0, dict[Instruction, list[Index]]()
        for x, indices in accesses.loads.items():
            for index in indices:
                if x in self.invariants and is_fixed(index):
                    held += extent(index)[0] * ceil_div(x.array.dtype.bits, 32)
                else:
                    loaded.setdefault(x, []).append(index)
        return held, loaded
