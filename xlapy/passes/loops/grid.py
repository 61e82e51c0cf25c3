"""The threads that run a loop in one kernel, and the few grids that are worth pricing.

The state is cut into *rows* along axes that no step mixes, such as a batch. A block takes some
rows, or a cluster of blocks takes one, and none ever waits for another's rows.

    16 rows of an LSTM    ->    Grid(rows=16, rows_a_block=1, cluster=4, threads=256)
    a stencil             ->    Grid(rows=1, rows_a_block=1, cluster=16, threads=256)

XLA counterpart: none; XLA launches the kernels of a body in every turn.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.indexing import Variable, variable
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.plans import ceil_div, power_of_two
from xlapy.passes.fusion.reads import SWEEPING, WARP, is_fusible, operand_maps, result_shape
from xlapy.passes.loop_state import invariants, position

SHORT_AXIS = 8  # One thread can hold all of it.
MOST_HELD = 32  # Elements of one array, in one thread.
TERMS_A_THREAD = 128  # As many weights as it can keep in registers.
BUSY_THREADS = 128  # Fewer leave some of a processor's schedulers idle.
FEWEST_STEPS_A_BLOCK = 4096  # Elements and terms, for a cluster to make up for its meetings.
MOST_TERMS_A_BLOCK = 1 << 19


@dataclass(frozen=True)
class Grid:
    rows: int
    rows_a_block: int
    cluster: int  # How many blocks share a row.
    threads: int
    seconds: float = 0  # Of a turn, as predicted.

    @property
    def clusters(self) -> int:
        return ceil_div(self.rows, self.rows_a_block)

    @property
    def blocks(self) -> int:
        return self.clusters * self.cluster

    @property
    def number(self) -> Variable:
        """Which cluster a block is in."""
        return variable("cluster", self.clusters)

    @property
    def rank(self) -> Variable:
        """Which block of its cluster it is."""
        return variable("rank", self.cluster)

    def sharing(self, device: DeviceDescription) -> int:
        """How many blocks the busiest processor gets."""
        # A cluster lies within one group of processors, so some of each group are left over.
        return ceil_div(self.blocks, device.processors * (8 - (self.cluster > 1)) // 8)

    def part(self, size: int) -> int:
        """How many of an array's elements a cluster has. Each has all of one without rows."""
        return size if size % self.rows else size // self.rows * self.rows_a_block


def is_stack(x: Instruction) -> bool:
    """Whether `x` puts whole slices in an array of the state that the loop never reads."""
    if not isinstance(x.op, ops.DynamicUpdateSlice):
        return False
    (target, update, *_), root = x.operands, x.parent.root
    places = [n for n, y in enumerate(root.operands) if y is x]
    is_unread = target.users == [x] and x.users == [root] and x.operands.count(target) == 1
    sizes = zip(update.array.dims, target.array.dims, strict=True)
    return is_unread and places == [position(target)] and all(n in (1, m) for n, m in sizes)


def _is_unmixed(body: Computation, state: list[Instruction], size: int, axis: int) -> bool:
    """Whether each element needs only those at its own place along an axis of the state."""
    axes = {
        x: axis if dims[axis : axis + 1] == (size,) else dims.index(size)
        for x in state
        if size in (dims := x.array.dims)
    }
    for x in filter(is_fusible, body.post_order()):
        if isinstance(x.op, ops.GetTupleElement):
            axes.update((x, axes[y]) for y in x.operands if y in axes)
        elif any(y in axes for y in x.operands) and not is_stack(x):
            pairs = zip(x.operands, operand_maps(x), strict=False)
            places = {m.results[axes[y]] for y, m in pairs if y in axes and m.results}
            own = operand_maps(x)[0].dimensions
            found = [n for n, v in enumerate(own) if places == {v} and v.range.size == size]
            if not found:
                return False
            axes[x] = found[0]
    return True


def _rows(body: Computation, state: list[Instruction]) -> int:
    dims = max(state, key=lambda x: x.array.size).array.dims
    free = (n > 1 and _is_unmixed(body, state, n, axis) for axis, n in enumerate(dims))
    # A short axis in front, such as the three coordinates of many points, can stay in a thread.
    axes = itertools.dropwhile(
        lambda pair: not pair[1] and pair[0] <= SHORT_AXIS, zip(dims, free, strict=True)
    )
    return math.prod(size for size, _ in itertools.takewhile(lambda pair: pair[1], axes))


def _rows_a_block(rows: int, each: int, terms: int, device: DeviceDescription) -> int:
    if each <= SHORT_AXIS and not terms:
        return min(max(power_of_two(rows / device.processors), WARP), BUSY_THREADS, rows)
    return max(1, min(BUSY_THREADS // each, rows // device.processors))


def _threads(elements: float, terms: float) -> int:
    """A turn is a chain of waits, so work is spread thinly until the processor is busy."""
    thinly = max(min(max(elements, terms / 4), BUSY_THREADS), min(terms / 64, 2 * BUSY_THREADS))
    return min(max(power_of_two(max(thinly, elements / 4, terms / TERMS_A_THREAD)), WARP), 512)


def plausible_grids(body: Computation, device: DeviceDescription) -> Iterator[Grid]:
    fixed, order = invariants(body), body.post_order()
    changing = [x for x in order if x not in fixed and is_fusible(x) and not is_stack(x)]
    state = [
        x
        for x in order
        if position(x) is not None and x not in fixed and not all(map(is_stack, x.users))
    ]
    if not state:
        return
    sweeping = [x for x in changing if isinstance(x.op, SWEEPING)]
    elements = max(result_shape(x).size for x in (*state, *sweeping))
    terms = sum(math.prod(geometry(x)) for x in sweeping)
    for rows in dict.fromkeys([_rows(body, state), 1]):
        each = ceil_div(elements, rows)
        for cluster in (1, 4, 8, 16) if device.is_hopper else (1,):
            together = _rows_a_block(rows, each, terms, device) if cluster == 1 else 1
            own, swept = each * together / cluster, terms / rows * together / cluster
            is_threaded = together > 1 and each <= SHORT_AXIS and not terms  # A thread a row.
            threads = _threads(together if is_threaded else own, swept)
            is_busy = own * len(changing) + swept >= FEWEST_STEPS_A_BLOCK
            # Sixteen blocks need a whole group of processors, which a cut-down chip may not have.
            is_placed = rows * cluster <= 4 * device.processors and cluster * 8 < device.processors
            fits = own <= MOST_HELD * threads and swept <= MOST_TERMS_A_BLOCK
            if fits and (cluster == 1 or (is_busy and is_placed)):
                yield Grid(rows, together, cluster, threads)
