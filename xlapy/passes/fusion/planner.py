"""Chooses a region's plan: lists the few that are plausible and takes the cheapest.

XLA counterpart: GetEmitterFusionKind, which chooses by rules alone.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.base import others
from xlapy.hlo.shape import Dims, Shape
from xlapy.options import Options
from xlapy.passes.fusion import cost_model
from xlapy.passes.fusion.accesses import (
    Accesses,
    geometry,
    last_product,
    trace_accesses,
    updater,
)
from xlapy.passes.fusion.dot_planner import product_lines, product_plans
from xlapy.passes.fusion.nests.analysis import find_nest
from xlapy.passes.fusion.nests.planner import nested_plans
from xlapy.passes.fusion.plans import (
    MAX_CLUSTER,
    ColumnPlan,
    LoopPlan,
    Plan,
    RowPlan,
    ScanPlan,
    TransposePlan,
    UpdatePlan,
    ceil_div,
    minor_size,
    power_of_two,
)
from xlapy.passes.fusion.reads import SWEEPING, as_scan, result_shape, swept_dims
from xlapy.passes.fusion.region import NoPlanError, Region
from xlapy.passes.fusion.slabs import PANEL
from xlapy.passes.fusion.work import (
    KernelWork,
    arithmetic_length,
    count_work,
    preloadable,
    unreshaped,
)
from xlapy.program import MAX_ARGUMENTS

MAX_PIECES = 12
PATCH_ROWS = 4
VECTORS_AT_ONCE = 4  # On a CPU: independent work hides the latency of each instruction.
LONGEST_CPU_LOOP = 1200  # Priced instructions. Far more overrun the cache of decoded ones.
MAX_HELD = 32  # Elements of a row that one GPU thread keeps in registers.
SHORTEST_SKEWED_ROW = 16  # In vectors. A shorter row is mostly its ragged ends.
WIDEST_TURN = 8192


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    work: KernelWork
    seconds: float


def fits_cluster(results: int, length: int, device: DeviceDescription) -> bool:
    """Whether rows are too few or too long for a block each, but clusters can hold them."""
    is_awkward = results < 2 * device.processors or length > 1 << 16
    fills_device = results * MAX_CLUSTER >= device.processors // 2
    return device.is_hopper and is_awkward and fills_device and 1 << 14 <= length <= 1 << 19


def patch_width(dtype: ElementType, device: DeviceDescription) -> int:
    """How wide a CPU's patch of sums is, so that `PATCH_ROWS` of them fill half its registers."""
    return device.vector_registers // 8 * device.vector_bytes * 8 // max(32, dtype.bits)


# Equal plans are made one object, which then keeps the expressions that it derives.
_shared = lru_cache(maxsize=1 << 10)(lambda plan: plan)


class Planner:
    def __init__(self, device: DeviceDescription, options: Options) -> None:
        self.device, self.options = device, options
        self.uses_tensor_cores = device.is_gpu and "tensor_cores" not in options.disable
        self.fuses_nests = not {"nests", "tensor_cores"} & set(options.disable)
        # The arguments, which a kernel may load while it waits for the one before it.
        self.settled: set[Instruction] = set()
        self._outcomes: dict[Hashable, Estimate | str] = {}
        self._combiners: dict[str, Computation] = {}
        self._prices: dict[Hashable, Estimate] = {}
        self._kinds: dict[Hashable, int] = {}
        self._kind_of: dict[Instruction, int] = {}

    def expect_overlap(self, entry: Computation) -> None:
        if self.device.is_hopper and "overlap" not in self.options.disable:
            self.settled.update(entry.parameters)
            for x in entry.post_order():
                if isinstance(x.op, ops.GetTupleElement) and x.operands[0] in self.settled:
                    self.settled.add(x)

    def plan(self, region: Region) -> Estimate:
        """Raises `NoPlanError` if no schedule can run the region."""
        structure = self._structure(region)
        if structure not in self._outcomes:
            try:
                self._outcomes[structure] = self.ranked(region)[0]
            except NoPlanError as error:
                self._outcomes[structure] = str(error)
        if isinstance(outcome := self._outcomes[structure], str):
            raise NoPlanError(outcome)
        return outcome

    def estimate(self, region: Region, plan: Plan) -> Estimate:
        """`price`, once for all the layers of a model."""
        if (key := (self._structure(region), plan)) not in self._prices:
            self._prices[key] = self.price(region, plan)
        return self._prices[key]

    def _structure(self, region: Region) -> Hashable:
        """Equal for regions that differ only in their names, as the layers of a model do."""
        place = {x: n for n, x in enumerate((*region.inputs, *region.ordered))}
        for x in region.members.difference(self._kind_of):
            kind = x.op.map_computations(self._first_like), *(y.shape for y in x.operands)
            self._kind_of[x] = self._kinds.setdefault(kind, len(self._kinds))
        members = [(self._kind_of[x], *map(place.get, x.operands)) for x in region.ordered]
        aliases = [place.get(unreshaped(x)) for x in region.inputs]
        settled = tuple(x in self.settled for x in region.inputs)
        return *members, tuple(aliases), settled, tuple(map(place.get, region.outputs))

    def _first_like(self, combiner: Computation) -> Computation:
        """A pass makes a new combiner for each reduction that it adds."""
        return self._combiners.setdefault(fingerprint(Module("", combiner)), combiner)

    def ranked(self, region: Region, *, every: bool = False) -> list[Estimate]:
        """The plans that can run a region, cheapest first. The autotuner asks for `every` one."""
        if len(region.inputs) + len(region.outputs) > MAX_ARGUMENTS:
            raise NoPlanError(f"the kernel would take more than {MAX_ARGUMENTS} buffers")
        estimates, reason = [], ""
        for plan in dict.fromkeys(map(_shared, self.candidates(region, every=every))):
            try:
                estimates.append(self.price(region, plan))
            except NoPlanError as error:
                reason = reason or str(error)
        if not estimates:
            raise NoPlanError(reason)
        return sorted(estimates, key=lambda estimate: estimate.seconds)

    def price(self, region: Region, plan: Plan) -> Estimate:
        accesses = trace_accesses(region, plan)
        work = self._overlapped(accesses, count_work(accesses, self.device))
        if self.device.is_gpu and work.shared_bytes > self.device.shared_bytes:
            raise NoPlanError(f"it would need {work.shared_bytes} bytes of shared memory")
        return Estimate(
            plan, work, (self.options.cost_model or cost_model.estimate)(work, self.device)
        )

    def _overlapped(self, accesses: Accesses, work: KernelWork) -> KernelWork:
        """Loads that it makes while it waits count half, as they still compete with others."""
        settled = self.settled.intersection(accesses.loads)
        if len(settled) == len(accesses.loads) or not cost_model.leaves_room(work, self.device):
            return work
        early = preloadable(accesses, settled)
        if 2 * sum(x.array.nbytes for x in early) < work.memory_bytes:
            return work
        later = {x: indices for x, indices in accesses.loads.items() if x not in early}
        rest = count_work(replace(accesses, loads=later), self.device)
        traffic = "memory_bytes", "l2_bytes", "cache_lines"
        work = replace(work, round_trips=work.round_trips - 0.5)  # What is left comes from L2.
        return replace(work, **{n: (getattr(work, n) + getattr(rest, n)) / 2 for n in traffic})

    def candidates(self, region: Region, *, every: bool) -> Iterator[Plan]:
        width = self.vector_width(region)
        if x := updater(region):
            yield from self.update_plans(x, width)
            return
        if plans := self.nested_plans(region, every):
            yield from plans
            return
        if (x := last_product(region)) and self.uses_tensor_cores:
            products = product_plans(
                x, region, width, self.device, tf32=self.options.tf32, every=every
            )
            yield from products
            if products and min(*product_lines(x), geometry(x)[1]) >= PANEL:
                return  # Nothing else comes near, so it is not worth pricing.
        sweeping = [x for x in region.ordered if isinstance(x.op, SWEEPING)]
        for x in sweeping:
            if scan := as_scan(x):
                yield self.scan_plan(x.array.dims, *scan, width)
        for x in {geometry(x): x for x in sweeping if not as_scan(x)}.values():
            yield from self.row_plans(x, width)
            yield from self.column_plans(x, width)
        yield from self.turn_plans([x for x in sweeping if isinstance(x.op, ops.Reduce)], width)
        dims = region.outputs[0].array.dims
        yield from self.loop_plans(dims, width, narrow=bool(sweeping))
        for x in region.ordered:
            is_even = len({y.shape for y in x.operands}) == 1 and len(x.operands) <= MAX_PIECES
            if isinstance(x.op, ops.Concatenate) and is_even and x.array.size == math.prod(dims):
                yield from self.loop_plans(x.array.dims, width, x.op.axis, len(x.operands))
        for x in sweeping:
            if isinstance(x.op, ops.Contraction) and x.array.size == math.prod(dims):
                yield from self.patch_products(x.array)
        if any(isinstance(x.op, ops.Transpose) for x in region.members):
            yield from self.transpose_plans(dims, width)
        elif len(dims) > 1 and dims[-1] % width and not self.device.is_gpu:
            yield TransposePlan(dims, len(dims) - 2, 1, threads=1, repeats=1, width=width)

    def nested_plans(self, region: Region, every: bool) -> Sequence[Plan]:
        try:
            nest = find_nest(region) if self.fuses_nests else None
            return (
                nested_plans(nest, self.device, tf32=self.options.tf32, every=every) if nest else []
            )
        except NoPlanError:
            return []  # Any other schedule still can, a thread at a time.

    def vector_width(self, region: Region) -> int:
        """How many elements fill a vector, in the type that most of the traffic has."""
        if not self.device.is_gpu:
            is_long = VECTORS_AT_ONCE * arithmetic_length(region.members) > LONGEST_CPU_LOOP
            return VECTORS_AT_ONCE // (2 if is_long else 1) * self.device.instruction_lanes
        traffic: Counter[int] = Counter()
        for x in (*region.inputs, *region.outputs):
            traffic[max(x.array.dtype.bits, 8)] += x.array.nbytes
        return 8 * self.device.vector_bytes // traffic.most_common(1)[0][0]

    def block_size(self, threads: float, *, whole_warps: bool = False) -> int:
        fewest = self.device.warp_size if whole_warps else 1
        return min(128, max(fewest, power_of_two(threads))) if self.device.is_gpu else 1

    def widths(self, dims: Dims, width: int, *, narrow: bool = False) -> list[int]:
        """A whole vector, and a part of one that never straddles two rows."""
        width = min(width, power_of_two(math.prod(dims)))
        return list(dict.fromkeys([width, math.gcd(width, minor_size(dims)), *[1] * narrow]))

    def loop_plans(
        self, dims: Dims, width: int, axis: int = 0, pieces: int = 1, *, narrow: bool = False
    ) -> Iterator[Plan]:
        piece = tuple(size // pieces if a == axis else size for a, size in enumerate(dims))
        size = math.prod(piece)
        fills_device = size >= self.device.processors * self.device.threads_per_processor * width
        for lanes in self.widths(piece, width, narrow=narrow):
            # Narrow accesses are repeated, so that a thread still has a vector's bytes in flight.
            repeats = min(width // lanes, 4) if fills_device and self.device.is_gpu else 1
            threads = self.block_size(size / lanes)
            yield LoopPlan(dims, axis, pieces, threads=threads, repeats=repeats, width=lanes)

    def patch_plan(
        self, dims: Dims, axis: int, rows: int, lanes: int, threads: int
    ) -> TransposePlan:
        rows, lanes = min(rows, power_of_two(dims[axis])), min(lanes, power_of_two(dims[-1]))
        down, along = power_of_two(dims[axis] / rows), power_of_two(dims[-1] / lanes)
        threads = min(threads, max(32, down * along)) if self.device.is_gpu else 1
        across = max(min(threads, 8, along), threads // down)
        return TransposePlan(dims, axis, across, threads=threads, repeats=rows, width=lanes)

    def transpose_plans(self, dims: Dims, width: int) -> Iterator[Plan]:
        side = min(self.device.instruction_lanes, 8)
        for axis in (axis for axis, size in enumerate(dims[:-1]) if size > 1):
            rows, lanes = (4, min(width, 8)) if self.device.is_gpu else (side, side)
            yield self.patch_plan(dims, axis, rows, lanes, 256)

    def patch_products(self, result: Shape) -> Iterator[Plan]:
        dims = result.dims
        for axis in (axis for axis, size in enumerate(dims[:-1]) if size > 1):
            if self.device.is_gpu:
                yield from (self.patch_plan(dims, axis, side, side, 128) for side in (8, 4, 2))
            else:
                plan = self.patch_plan(
                    dims, axis, PATCH_ROWS, patch_width(result.dtype, self.device), 1
                )
                yield replace(plan, down_first=True)

    def row_plans(self, x: Instruction, width: int) -> Iterator[Plan]:
        results, length = geometry(x)
        if not self.device.is_gpu:
            lanes = min(width, power_of_two(length))
            yield RowPlan(results, length, 1, threads=1, repeats=1, width=lanes)
            return
        lanes = math.gcd(width, *swept_dims(x)[-1:], length)
        yield from self.block_rows(results, length, lanes)
        if lanes < width and length >= SHORTEST_SKEWED_ROW * width:
            yield from self.block_rows(results, length, width, is_skewed=True)
        if fits_cluster(results, length, self.device):
            cluster = min(
                MAX_CLUSTER, power_of_two(max(2 * self.device.processors / results, length / 16384))
            )
            lanes = width if lanes < width else lanes
            for held in MAX_HELD, 2 * MAX_HELD:
                team = min(max(power_of_two(length / cluster / held), 128), 1024)
                repeats = min(
                    ceil_div(length + lanes - math.gcd(lanes, length), cluster * team * lanes),
                    2 * MAX_HELD // lanes,
                )
                yield RowPlan(
                    results,
                    length,
                    team,
                    length % lanes > 0,
                    cluster=cluster,
                    threads=team,
                    repeats=repeats,
                    width=lanes,
                )

    def block_rows(
        self, results: int, length: int, lanes: int, *, is_skewed: bool = False
    ) -> Iterator[Plan]:
        covered = length + (lanes - 1) * is_skewed
        # With more to a thread, a row such as 768 fills a team that 16 would leave a quarter idle.
        for held in 16, lanes, *[MAX_HELD] * (length < power_of_two(length)):
            team = min(power_of_two(length / max(held, lanes)), 512)
            repeats = ceil_div(covered, team * lanes)
            if repeats * lanes > MAX_HELD:
                team = 1024 if results < self.device.processors else team
                repeats = max(1, min(8, 16 // lanes))
            threads = max(team, self.block_size(results * team, whole_warps=True))
            plan = RowPlan(
                results, length, team, is_skewed, threads=threads, repeats=repeats, width=lanes
            )
            yield plan
            if plan.steps > 1:
                yield replace(plan, is_held=True, repeats=1)

    def turn_plans(self, sweeping: list[Instruction], width: int) -> Iterator[Plan]:
        """For the rows of one reduction, where another sums the columns of a few at a time."""
        sizes = dict.fromkeys(map(geometry, sweeping)) if self.device.is_gpu else {}
        for (rows, length), (sums, turns) in itertools.permutations(sizes, 2):
            lanes = math.gcd(width, length)
            if (
                1 < turns < rows
                and sums == ceil_div(rows, turns) * length
                and length <= WIDEST_TURN
            ):
                for held in lanes, 16:
                    team = min(max(power_of_two(length / max(held, lanes)), 32), 1024)
                    repeats = ceil_div(length, team * lanes)
                    yield RowPlan(
                        rows, length, team, turns=turns, threads=team, repeats=repeats, width=lanes
                    )

    def column_plans(self, x: Instruction, width: int) -> Iterator[Plan]:
        results, length = geometry(x)
        if results == 1:
            return
        if not self.device.is_gpu:
            for lanes in self.widths(result_shape(x).dims, 2 * width):
                yield ColumnPlan(results, length, 1, threads=1, repeats=1, width=lanes)
            return
        # All of a short last axis goes to one thread, whose results then share what they can.
        minor = minor_size(result_shape(x).dims)
        lanes = minor if minor < 8 else math.gcd(width, 8, minor)
        for teams in 32, 8, 2:
            team = min(256 // min(teams, power_of_two(results / lanes)), power_of_two(length / 2))
            repeats = min(4, ceil_div(length, team))
            yield ColumnPlan(results, length, team, threads=256, repeats=repeats, width=lanes)
        if 1 < minor < 8 and results % (4 * minor) == 0 and length >= 256:
            # In an all-pairs sum, four rows share each load.
            for team, repeats in (64, 2), (32, 4):
                yield ColumnPlan(
                    results, length, team, threads=64, repeats=repeats, width=4 * minor
                )

    def scan_plan(self, dims: Dims, axis: int, backwards: bool, width: int) -> Plan:
        lines, team = math.prod(dims) // dims[axis], 1
        if math.prod(dims[axis + 1 :]) > 1:
            lanes = self.widths(dims, width)[-1]
        elif self.device.is_gpu:
            lanes = math.gcd(8, dims[axis]) if lines > 1 else 8
            team = min(self.device.warp_size, power_of_two(dims[axis] / lanes))
        else:
            lanes = min(self.device.instruction_lanes, power_of_two(dims[axis]))
        threads = self.block_size(lines * team, whole_warps=True)
        return ScanPlan(dims, axis, backwards, team, threads=threads, repeats=1, width=lanes)

    def update_plans(self, x: Instruction, width: int) -> Iterator[Plan]:
        dims = x.operands[-1 if isinstance(x.op, ops.Scatter) else 1].array.dims
        colliding: Dims = ()
        if isinstance(x.op, ops.Scatter) and not x.op.unique_indices:
            colliding = _colliding_axes(x.op, x.operands[0].array.rank, len(dims))
        atomic = self.device.is_gpu and len(x.operands) == 3 and not self.options.deterministic
        serial = () if atomic else colliding
        parallel = tuple(size for axis, size in enumerate(dims) if axis not in serial)
        atomic = atomic and bool(colliding)
        for most in (self.device.atomic_lanes, 1) if atomic else (width,):
            lanes = self.widths(parallel, most)[-1]
            threads = self.block_size(math.prod(parallel) / lanes)
            yield UpdatePlan(dims, serial, atomic, threads=threads, repeats=1, width=lanes)


def _colliding_axes(op: ops.Scatter, rank: int, update_rank: int) -> Dims:
    """The axes of a scatter's updates along which two updates may go to one element."""
    windows = zip(op.window_axes, others(op.inserted + op.batching, rank), strict=True)
    batch = others(op.window_axes, update_rank)
    apart = [batch[axis - (axis > op.vector_axis)] for axis in op.indices_batching]
    return tuple(
        others(apart + [a for a, target in windows if target not in op.start_axes], update_rank)
    )
