"""Counts what a planned kernel does: instructions, memory traffic and waits.

Coalescing is measured, not guessed. Each address is an expression in `thread` and the lanes, so
it is evaluated for a whole block, and the cache lines and sectors that it touches are counted.

XLA counterpart: GpuHloCostAnalysis and CoalescingAnalysis.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.elementwise import FUNCTIONS
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.hlo.ops.sparse import Densify
from xlapy.hlo.shape import Shape
from xlapy.indexing import Constraint, Expression, Index, Variable
from xlapy.indexing.expression import add_terms, variables_of
from xlapy.passes.fusion.accesses import Accesses, updated_operands, updater
from xlapy.passes.fusion.dot_plan import DotPlan, SkinnyPlan
from xlapy.passes.fusion.nests.plan import PlannedNest
from xlapy.passes.fusion.nests.slabs import StagedNest
from xlapy.passes.fusion.plans import RowPlan, TeamPlan, UpdatePlan, ceil_div
from xlapy.passes.fusion.reads import (
    CHOOSING,
    SWEEPING,
    Address,
    Lane,
    Step,
    innermost_step,
    is_fixed,
    lanes_of,
    locate,
    result_shape,
    split_lanes,
)
from xlapy.passes.fusion.region import NoPlanError
from xlapy.passes.fusion.slabs import PANEL, VECTORS

SECTOR_BYTES = 32
LINE_BYTES = 128
SHARED_LOAD_COST = 4  # Of a vector, in arithmetic instructions.
CLUSTER_BARRIERS = 3  # What one is worth in those of a block.
UNMASKED_SHARE = 0.7  # A guess at the tiles that a mask leaves.
GATHER_COST = 3  # To take an address out of a vector, load, and put the value into another.
MASK_COST = 4  # On a CPU, to add, compare, combine and select.
CPU_L1_BYTES = 32 << 10
STEP_OVERHEAD = 100  # Instructions, to wait for a tile of keys and to stage the next.
MOST_PRELOADED = 96  # Registers.
LOADS_IN_FLIGHT = 4  # How many steps of a simple loop the assembler overlaps.


@dataclass(frozen=True)
class KernelWork:
    """What a cost model prices."""

    launches: int  # More than one if an array must be copied first.
    blocks: int
    threads: int
    registers: int  # An estimate, for one thread.
    flops: float  # Instructions that one thread runs, index arithmetic and loads included.
    round_trips: float  # How many times a thread waits for memory.
    barriers: int
    memory_bytes: float  # From and to device memory, for the whole kernel.
    l2_bytes: float  # In whole sectors, so poor coalescing shows here.
    cache_lines: float  # Lines that the load and store instructions of one block touch.
    shared_bytes: int = 0
    tensor_products: float = 0  # Multiply-adds of one block on tensor cores, as of 16-bit floats.


class Traffic(NamedTuple):
    """Of one access, for one step of its loops."""

    instructions: int  # A thread.
    lines: float  # Touched by all those instructions, for a block.
    sectors: float  # Distinct ones, for a block; a sector that the next steps use again is shared.
    efficiency: float  # The share of the fetched bytes that the block uses.


def _distinct(ordered: Any) -> Any:
    """Ten times as quick as `np.unique`, which would hash them."""
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


@lru_cache(maxsize=1 << 13)
def traffic(offset: Expression, bits: int, threads: int, device: DeviceDescription) -> Traffic:
    (start, lanes, aligned), inner = split_lanes(offset), innermost_step([offset])
    # Only the first block is looked at, so many offsets come to the same.
    still = {v for v in start.variables if not isinstance(v, Lane) and v.name != "thread"} - {inner}
    if not device.is_gpu and (apart := lanes_of([start]).variables):
        # Each lane with a start of its own is moved by itself, even where they turn out equal.
        seen = _traffic(Address(start, lanes, aligned), inner, bits, threads, device)
        moves = max(seen.instructions, math.prod(v.range.size for v in apart))
        return seen._replace(instructions=GATHER_COST * moves, lines=max(seen.lines, moves))
    moving = add_terms(term for term in start.terms if not term[0].variables <= still)
    origin = (start - moving).evaluate(dict.fromkeys(still, 0))
    return _traffic(Address(moving + origin, lanes, aligned), inner, bits, threads, device)


@lru_cache(maxsize=1 << 13)
def _traffic(
    address: Address, inner: Step | None, bits: int, threads: int, device: DeviceDescription
) -> Traffic:
    (start, lanes, aligned), offset = address, address.start + address.lanes
    point: dict[Variable, Any] = dict.fromkeys(offset.variables, 0)
    for v in offset.variables:
        if isinstance(v, Lane):
            point[v] = np.arange(v.range.size).reshape(-1, *[1] * v.axis)
        elif v.name == "thread":
            point[v] = np.arange(threads).reshape(-1, 1, 1, 1)
    starts, pattern = np.broadcast_arrays(
        start.evaluate(point), lanes.evaluate(point), np.empty((threads, 1, 1, 1))
    )[:2]
    addresses = (starts + pattern).reshape(threads, -1) * bits // 8
    # Lanes move together if they have the same start and lie in one vector. NumPy finds distinct
    # pairs much faster as complex numbers than as columns.
    vector = device.vector_bytes * 8 // bits
    vectors = pattern[0].reshape(-1) // (min(vector, aligned) if device.is_gpu else vector)
    _, firsts = np.unique(starts[0].reshape(-1) + 1j * vectors, return_index=True)
    warp = np.sort(addresses[: device.warp_size, firsts] // LINE_BYTES, axis=0)
    lines = (int(np.count_nonzero(np.diff(warp, axis=0))) + len(firsts)) * ceil_div(
        threads, device.warp_size
    )
    # The innermost loop may come back to a sector while it is still in the first-level cache.
    visits = [{inner: n} for n in range(inner.range.size)[:8]] if inner else [{}]
    reached = [np.ravel(offset.evaluate(point | visit)) for visit in visits]
    touched = _distinct(np.sort(np.concatenate(reached) * bits // 8))
    sectors = len(_distinct(touched // SECTOR_BYTES))
    efficiency = len(touched) * max(bits, 8) / 8 / (sectors * SECTOR_BYTES)
    return Traffic(len(firsts), lines, sectors / len(visits), efficiency)


@lru_cache(maxsize=1 << 14)
def extent(index: Index) -> tuple[int, int]:
    """How many lanes a value at `index` has, and in how many loop steps it is computed."""
    lanes = (v.range.size for v in variables_of(index) if isinstance(v, Lane))
    # Lanes that differ only in a digit which the index drops have one value.
    atoms = {atom for i in index for atom, _ in i.terms if lanes_of([atom]).terms}
    step = innermost_step(index)
    return min(math.prod(lanes), math.prod(a.range.size for a in atoms)), step.trips if step else 1


def _flops(x: Instruction) -> float:
    """Instructions for one element, or for one term of a sweep."""
    if isinstance(x.op, Rearrangement | ops.Constant):
        return 0
    dtype, given = result_shape(x).dtype, result_shape((x.operands or [x])[0]).dtype
    slowdown = 2 if 64 in (dtype.bits, given.bits) else 1
    if isinstance(x.op, ops.Elementwise):
        rounding = 2 if dtype.compute_type is not dtype else 0
        return FUNCTIONS[x.op.name].cost * slowdown + rounding
    if isinstance(x.op, ops.Reduction):
        return sum(_flops(y) for y in x.op.combiner.graph)
    if isinstance(x.op, CHOOSING):
        return len(x.operands)
    if isinstance(x.op, Densify):
        return 6
    return slowdown if isinstance(x.op, ops.Pointwise | ops.Contraction | ops.Iota) else 0


def arithmetic_length(members: Iterable[Instruction]) -> float:
    """How many instructions it takes to compute each of them once."""
    return sum(map(_flops, members))


@lru_cache(maxsize=1 << 14)
def _footprint(index: Index, shape: Shape) -> int:
    """At most how many distinct elements an index reaches in the whole kernel."""
    box = math.prod(min(i.range.size, size) for i, size in zip(index, shape.dims, strict=True))
    variables = (v for v in variables_of(index) if not v.name.startswith("rt"))
    return min(box, math.prod(v.range.size for v in variables))


def is_read_whole(x: Instruction, accesses: Accesses) -> bool:
    return sum(_footprint(index, x.array) for index in accesses.loads.get(x, ())) >= x.array.size


def preloadable(accesses: Accesses, settled: Iterable[Instruction]) -> list[Instruction]:
    """Of some inputs that are there before a kernel starts, those that it can load at once."""
    # Before a product's long sweep, the operands of its epilogue would only take up registers.
    if isinstance(accesses.plan, DotPlan) or accesses.nest:
        return []
    loads = {x: accesses.loads[x] for x in settled if x in accesses.loads}
    held = {x: [extent(i)[0] for i in own if is_fixed(i)] for x, own in loads.items()}
    bits = sum(sum(lanes) * x.array.dtype.bits for x, lanes in held.items())
    return [x for x in loads if len(held[x]) == len(loads[x])] * (bits <= 32 * MOST_PRELOADED)


def unreshaped(x: Instruction) -> Instruction:
    return unreshaped(x.operands[0]) if isinstance(x.op, ops.Reshape) else x


def _touched(accesses: Accesses) -> list[tuple[Instruction, list[Index]]]:
    """Each input with the indices at which it is read, and each output likewise."""
    written: dict[Instruction, list[Index]] = {x: [] for x in accesses.region.outputs}
    for write in accesses.writes:
        for x in write.outputs:
            written[x].append(write.index)
    return [*accesses.loads.items(), *written.items()]


def streamed_arrays(accesses: Accesses, device: DeviceDescription) -> list[Instruction]:
    """Large arrays that are touched once, in a kernel that would overrun the cache with them.

    Marking them keeps the cache for what is used again, such as a broadcast table.
    """
    plan, streamed = accesses.plan, []
    for x, indices in _touched(accesses):
        touches = plan.blocks * plan.threads * sum(math.prod(extent(index)) for index in indices)
        if x.array.nbytes * 8 > device.l2_size and 0.5 < touches / x.array.size < 1.5:
            streamed.append(x)
    return streamed if sum(x.array.nbytes for x in streamed) > 2 * device.l2_size else []


def _masks(accesses: Accesses) -> set[Constraint]:
    """The tests of pads, concatenations and windows whose answers differ between lanes."""
    every = (c for reads in accesses.evaluated.values() for read in reads for c in read.where)
    return {c for c in every if lanes_of([c.expression]).terms}


def count_work(accesses: Accesses, device: DeviceDescription) -> KernelWork:
    plan = accesses.plan

    def instructions(index: Index, each: float) -> float:
        lanes, steps = extent(index)
        return ceil_div(lanes, device.instruction_lanes) * steps * each

    flops, round_trips = 10.0, 1.0
    for (x, index), reads in accesses.evaluated.items():
        if isinstance(x.op, SWEEPING) and reads:
            index = (*index, *reads[0].index, *reads[1].index)
            round_trips += extent(index)[1] / LOADS_IN_FLIGHT
        flops += instructions(index, _flops(x))

    if not device.is_gpu:
        flops += sum(instructions((x,), MASK_COST + 3 * x.divisions) for x, _ in _masks(accesses))

    memory_bytes = l2_bytes = cache_lines = held_bytes = 0.0
    for x, indices in _touched(accesses):
        shape, fetched, block_bytes = x.array, 0.0, 0.0
        # A held row comes from memory once, and then costs a load from shared memory a sweep.
        if x in accesses.held:
            flops += sum(extent(index)[1] for index in indices)
            indices = [accesses.held[x]]
        for index in indices:
            offset, (lanes, steps) = locate(index, shape.dims)[0], extent(index)
            seen = traffic(offset, shape.dtype.bits, plan.threads, device)
            terms = split_lanes(offset).start.terms
            flops += steps * seen.instructions + sum(
                instructions((a,), 1 + 3 * a.divisions) for a, _ in terms
            )
            cache_lines += steps * seen.lines
            block_bytes += steps * seen.sectors * SECTOR_BYTES
            waste = 1 / seen.efficiency if shape.nbytes > device.l2_size // 4 else 1
            fetched += min(
                _footprint(index, shape) * shape.dtype.bits / 8 * waste, shape.nbytes * waste
            )
            held_bytes += lanes * max(shape.dtype.bits, 16) / 8 * (x in accesses.loads)
        l2_bytes += block_bytes * plan.blocks
        # A second reading is served by the cache, unless the blocks in flight have overrun it.
        in_flight = min(
            plan.blocks, device.processors * max(1, device.threads_per_processor // plan.threads)
        )
        is_cached = block_bytes / len(indices) * in_flight < device.l2_size / 2
        memory_bytes += fetched / len(indices) if is_cached and fetched > shape.nbytes else fetched

    launches = 1
    if isinstance(plan, UpdatePlan) and (update := updater(accesses.region)):
        for number, target in enumerate(updated_operands(update)):
            twins = [x for x in accesses.loads if unreshaped(x) is unreshaped(target)]
            if not accesses.may_overwrite(number, twins):  # It has to work on a copy.
                launches, memory_bytes = launches + 1, memory_bytes + 2 * target.array.nbytes
    stages = sum(map(bool, accesses.stages))
    if isinstance(plan, TeamPlan):
        lanes, turns = extent((plan.kept,))
        flops += sum(map(len, accesses.stages)) * 2 * plan.members.bit_length() * lanes * turns
        stages *= turns * (1 + CLUSTER_BARRIERS * (plan.members > plan.team))
    flops, stages = (
        flops + (12 + plan.threads // 16) * len(accesses.by_block),
        stages + len(accesses.by_block),
    )
    row_bytes = sum(x.array.dtype.bits // 8 for x in accesses.held)
    if isinstance(plan, RowPlan) and plan.is_held:
        if not row_bytes:
            raise NoPlanError("no row is read twice")
        round_trips, row_bytes = (
            2,
            row_bytes * plan.steps * plan.threads * plan.repeats * plan.width,
        )
    tile = plan.repeats * plan.width
    work = KernelWork(
        launches=launches,
        blocks=plan.blocks,
        threads=plan.threads,
        registers=min(
            255, 16 + tile * (1 + len(accesses.columns)) + min(int(held_bytes) // 4, 3 * tile)
        ),
        flops=flops,
        round_trips=round_trips,
        barriers=stages,
        memory_bytes=memory_bytes,
        l2_bytes=l2_bytes,
        cache_lines=cache_lines,
        shared_bytes=row_bytes + 1024 * bool(row_bytes),
    )
    if accesses.nest:
        return _with_nest(work, accesses.nest, device)
    if isinstance(plan, SkinnyPlan):
        return _with_warp_products(work, plan)
    return _with_pipeline(work, accesses, plan) if isinstance(plan, DotPlan) else work


def _with_nest(work: KernelWork, planned: PlannedNest, device: DeviceDescription) -> KernelWork:
    plan, nest = planned.plan, planned.nest
    scores = plan.rows * plan.keys // plan.threads / device.instruction_lanes
    exponentials = [x for x, _ in nest.edges if x.op.opcode == "exponential"]
    # A total takes an instruction a term, and a GPU's exponential here is nearly as cheap.
    each = len(nest.totals) + sum(1 if device.is_gpu else _flops(x) for x in exponentials)
    each -= sum(_flops(x) for x in exponentials)
    flops = work.flops + plan.steps * (scores * each + STEP_OVERHEAD / device.instruction_lanes)
    if not isinstance(planned, StagedNest):
        depths = sum(planned.term_steps(x)[0].range.size for x in (*nest.inner, nest.outer) if x)
        # The rows' operands and totals crowd the keys out of the first-level cache.
        crowding = 1 + depths * plan.rows * 4 / CPU_L1_BYTES
        flops = (flops + plan.steps * scores * depths) * crowding
        return replace(work, flops=flops, l2_bytes=work.l2_bytes / 2)
    slabs = [s.slab for group in (*planned.key_sides.values(), planned.values) for s in group]
    products = plan.steps * plan.rows * sum(slab.lines for slab in slabs) * PANEL
    fmas = 0 if plan.on_tensor_cores else products / plan.threads * slabs[0].depth / PANEL
    waits = 0.5 / plan.ahead if all(s.source or s.boxes for s in planned.streamed) else 1
    tiles = len(nest.inner) + len(planned.planes) // 2
    share = (UNMASKED_SHARE if planned.masks else 1) / plan.cluster
    exchanged = (plan.cluster > 1) * plan.rows * (plan.columns + 32) * 4
    return replace(
        work,
        registers=min(255, 32 + int(scores) * tiles + plan.columns // 2),
        flops=(flops + fmas) * share,
        round_trips=work.round_trips + 2 + plan.steps * waits * share,
        barriers=int(3 * plan.steps * share) + 6 * CLUSTER_BARRIERS * (plan.cluster > 1),
        l2_bytes=work.l2_bytes / 2 * share,
        cache_lines=work.cache_lines * share,
        shared_bytes=planned.shared_bytes + 4 * plan.steps + exchanged,
        tensor_products=products * plan.on_tensor_cores * share,
    )


def _with_warp_products(work: KernelWork, plan: SkinnyPlan) -> KernelWork:
    products = plan.tile[plan.tall] * max(8, plan.tile[1 - plan.tall])
    return replace(
        work,
        registers=min(255, 48 + products // 32 + plan.terms * plan.tile[plan.tall] // 32),
        flops=work.flops / 2,  # Its arithmetic is on packed pairs.
        round_trips=work.round_trips + plan.steps - 1 + 1 / LOADS_IN_FLIGHT,
        tensor_products=2 * plan.steps * plan.depth * products * plan.dtype.bits / 16,
    )


def _with_pipeline(work: KernelWork, accesses: Accesses, plan: DotPlan) -> KernelWork:
    tall, wide = plan.tile[plan.tall], plan.tile[1 - plan.tall]
    # A copy is waited for some steps after it began, but a prologue waits for its loads at once.
    computed = [s.slab.lines for s in accesses.staged if not s.source and not s.boxes]
    waits = plan.steps * (1.5 if computed else 1 / plan.ahead)
    # The totals leave no registers in which a sweep of the prologue could overlap its loads.
    waits += (work.round_trips - 1) * (LOADS_IN_FLIGHT - 1)
    totals = tall * wide // plan.threads * plan.total_type.bits // 32
    work = replace(
        work,
        registers=min(255, 48 + totals + 64 * sum(computed) // plan.threads),
        round_trips=work.round_trips + waits + plan.write_step.trips / LOADS_IN_FLIGHT,
        barriers=plan.steps // 2 + 2,
        l2_bytes=work.l2_bytes / 2,  # Blocks in step with each other share the answer to a request.
        shared_bytes=plan.shared_bytes,
    )
    if plan.on_tensor_cores:  # A narrow product is bound by its reading of the tall operand.
        return replace(work, tensor_products=plan.steps * tall * max(wide, 32 + wide // 2) * 64)
    loads = (8 + wide // 16) * VECTORS * SHARED_LOAD_COST
    return replace(work, flops=work.flops + plan.steps * (totals * plan.depth + loads))
