"""Sees a dot or a convolution as a matrix product, and lists the plans that are worth pricing.

    dot(bf16[16,4096], bf16[4096,512])    16 rows, 512 columns; the right operand is the tall one

XLA counterpart: the candidate configurations of GemmFusionAutotuner.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.element_type import BF16, F32, F64, S8, U8, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.hlo.ops.sparse import Densify
from xlapy.hlo.shape import Dims
from xlapy.indexing import Index, Variable
from xlapy.indexing.expression import variables_of
from xlapy.indexing.indexing_map import numbered
from xlapy.passes.fusion.dot_plan import DotPlan, ProductPlan, SkinnyPlan
from xlapy.passes.fusion.plans import ceil_div, minor_size, power_of_two
from xlapy.passes.fusion.reads import (
    SWEEPING,
    Read,
    locate,
    operand_maps,
    reads,
    result_shape,
    swept_dims,
)
from xlapy.passes.fusion.region import Region
from xlapy.passes.fusion.slabs import PANEL, VECTORS, WARPGROUP

TILES = (128, 256), (128, 192), (128, 128), (128, 64), (64, 64), (64, 32)  # Tall by wide.
SPARSE_TILES = (256, 128), (128, 128), (64, 64)  # A tall slab is half the size, so take more.
FEWEST_LINES = 2  # Below this no staged element would be used twice.
MOST_SKINNY_LINES = 16
STEP_BITS, MOST_HELD = 1024, 256  # What a thread takes of the tall operand at a skinny step.
MOST_WARPS = 16  # Each repeats the prologue of the narrow operand.
FEWEST_TERMS_IN_BOXES = 256  # For the copy engine to make up for fetching its tensor map.


def operand_type(x: Instruction) -> ElementType | None:
    """The type in which both operands of `x` are multiplied, if the dot schedule has one."""
    types, result = {y.array.dtype for y in x.operands}, x.array.dtype
    if all(dtype.is_float for dtype in (*types, result)):
        if F64 in (*types, result):
            return F64
        # Either 16-bit type holds every value of a narrower one. Tensor cores could take fp8 as
        # it is, but would then sum with fewer bits than f32 has.
        wide = {dtype for dtype in types if dtype.bits > 8} or {BF16}
        return wide.pop() if len(wide) == 1 else F32
    if all(dtype.is_integer for dtype in (*types, result)) and result.bits <= 32:
        wide = {dtype.compute_type for dtype in types}
        return wide.pop() if wide in ({S8}, {U8}) else None
    return None


def free_axes(x: Instruction) -> tuple[Dims, Dims]:
    left, right = (
        {
            axis
            for axis, v in enumerate(m.dimensions)
            if v in variables_of([*m.results, *(c.expression for c in m.constraints)])
        }
        for m in operand_maps(x)
    )
    return tuple(sorted(left - right)), tuple(sorted(right - left))


def product_lines(x: Instruction) -> list[int]:
    return [math.prod(x.array.dims[axis] for axis in axes) for axes in free_axes(x)]


def suits_dot_schedule(x: Instruction, device: DeviceDescription) -> bool:
    if not device.is_gpu or not isinstance(x.op, ops.Contraction):
        return False
    return operand_type(x) is not None and min(product_lines(x)) >= FEWEST_LINES


def is_precise(x: Instruction) -> bool:
    return isinstance(x.op, ops.Contraction) and x.op.is_precise


def viewed(x: Instruction) -> Instruction:
    """What `x` only rearranges."""
    return viewed(x.operands[0]) if isinstance(x.op, Rearrangement) else x


def product_plans(
    x: Instruction,
    region: Region,
    width: int,
    device: DeviceDescription,
    *,
    tf32: bool,
    every: bool,
) -> list[ProductPlan]:
    """The few plans that are worth pricing or, for the autotuner, `every` one that may be best."""
    dtype, lines = operand_type(x), product_lines(x)
    if dtype is None:
        return []
    rows = (minor_size(y.array.dims) for y in (x, *region.outputs) if y.array.size > 1)
    is_sparse = device.is_hopper and dtype.bits == 16 and _has_sparse_operand(x, region)
    tall = int(lines[0] < min(lines[1], PANEL) and not is_sparse)
    index, swept = numbered("d", x.array.dims), numbered("s", swept_dims(x))
    operands = reads(x, index, swept).operands
    along = [
        lies_along(read, swept, [index[axis] for axis in axes], region)
        for read, axes in zip(operands, free_axes(x), strict=True)
    ]
    form: dict[str, Any] = {
        "dims": x.array.dims,
        "free": free_axes(x),
        "swept": swept_dims(x),
        "tall": tall,
        "along_sweep": (along[0] or is_sparse, along[1]),
        "dtype": dtype,
        "result_type": x.array.dtype,
    }
    width = math.gcd(width, 8, *rows)
    plans: list[ProductPlan] = []
    on_tensor_cores = dtype.bits < 32 or (dtype is F32 and tf32 and not is_precise(x))
    if min(lines) >= FEWEST_LINES:
        computed = (viewed(y) in region.members or y.array.dtype is not dtype for y in x.operands)
        tiled = form | {"on_tensor_cores": on_tensor_cores, "is_sparse": is_sparse}
        plans += _dot_plans(tiled, lines, width, device, any(computed) and not is_sparse, every)
    if on_tensor_cores and not is_sparse and lines[1 - tall] <= MOST_SKINNY_LINES <= lines[tall]:
        stored_bits = result_shape(_largest_input(operands[tall], region)[0]).dtype.bits
        plans += _skinny_plans(form, lines, width, stored_bits, device, every)
    return plans


def _has_sparse_operand(x: Instruction, region: Region) -> bool:
    y = x.operands[0]
    is_swept = isinstance(x.op, ops.Dot) and x.op.lhs_contracting == (y.array.rank - 1,)
    return is_swept and isinstance(y.op, Densify) and y in region.members


def _dot_plans(
    form: dict[str, Any],
    lines: list[int],
    width: int,
    device: DeviceDescription,
    is_computed: bool,
    every: bool,
) -> list[DotPlan]:
    """The largest tile that fills the device, and the smaller ones."""
    tall = form["tall"]

    def plan(high: int, wide: int) -> DotPlan:
        high = min(high, max(PANEL, power_of_two(lines[tall])))
        threads = high // PANEL * WARPGROUP
        wide = min(wide, max(threads // VECTORS, power_of_two(lines[1 - tall])))
        plan = DotPlan(
            **form,
            tile=(wide, high) if tall else (high, wide),
            slots=2,
            in_boxes=device.is_hopper and math.prod(form["swept"]) >= FEWEST_TERMS_IN_BOXES,
            threads=threads,
            repeats=min(high * wide // threads // width, 32 // width, 8),
            width=width,
        )
        # Blocks on one processor hide each other's waits. One that is alone needs more slots, but
        # they are of no use to a prologue, which waits for its loads at once.
        fitting = min(device.shared_bytes // plan.slot_bytes, 8)
        is_shared = plan.blocks > device.processors and fitting >= 6
        slots = max(2, min(4, fitting // 2) if is_shared else fitting)
        waits = is_computed or any(slab.is_turned for _, slab in plan.slabs)
        return replace(plan, slots=min(plan.steps, 2 if waits else slots))

    tiles = SPARSE_TILES if form["is_sparse"] else TILES[0 if form["on_tensor_cores"] else 2 :]
    fit = [p for p in dict.fromkeys(starmap(plan, tiles)) if p.shared_bytes <= device.shared_bytes]
    filling = (n for n, p in enumerate(fit) if p.blocks * 2 >= device.processors)
    if every:
        deepest = [min(device.shared_bytes // p.slot_bytes, 6, p.steps) for p in fit]
        others = [replace(p, in_boxes=False) for p in fit if p.steps <= 2 * p.slots]
        return fit + others + [replace(p, slots=n) for p, n in zip(fit, deepest, strict=True)]
    return fit[max(0, min(next(filling, len(fit)), len(fit) - 2)) :]


def _skinny_plans(
    form: dict[str, Any],
    lines: list[int],
    width: int,
    stored_bits: int,
    device: DeviceDescription,
    every: bool,
) -> list[SkinnyPlan]:
    """A thread loads about 128 bytes of the tall operand at a step, in as few vectors as it can."""
    tall, length, plans = form["tall"], math.prod(form["swept"]), list[SkinnyPlan]()
    wide, vector = power_of_two(lines[1 - tall]), 128 // max(stored_bits, 4)
    is_along, fewest_terms = form["along_sweep"][tall], 128 // form["dtype"].bits
    most = min(16, 256 // max(wide, 8), power_of_two(lines[tall] / 8))  # Totals fill the registers.
    choices = (4, 2) if is_along else (vector, vector // 2, vector // 4)
    for held in dict.fromkeys(min(max(n, 2), most) for n in choices):
        terms = min(STEP_BITS // stored_bits // held, MOST_HELD // held, power_of_two(length / 4))
        terms = max(terms, fewest_terms)
        shares = [(terms, min(n, power_of_two(length / (4 * terms)))) for n in (16, 8, 4)]
        # With all its terms at one step, a thread can load them before it waits for other kernels.
        single = [(n, ceil_div(length, 4 * n)) for n in (terms, 2 * terms)]
        shares[3 if every else 2 :] = [pair for pair in single if pair[1] <= MOST_WARPS][:1]
        for terms, warps in shares:
            plan = SkinnyPlan(
                **form,
                width=min(width, 4 if wide > 1 else 2, 8 if tall else wide),
                tile=(wide, 8 * held) if tall else (8 * held, wide),
                terms=terms,
                run=min(terms, max(vector * is_along, fewest_terms)),
                threads=32 * warps,
                repeats=1,
            )
            plans += [plan] * (plan.shared_bytes <= device.shared_bytes)
    return plans


def _largest_input(read: Read, region: Region) -> tuple[Instruction, Index]:
    pending, reached = [read], dict[Instruction, Index]()
    while pending:
        y, at, _ = pending.pop()
        is_opaque = y not in region.members or isinstance(y.op, (*SWEEPING, ops.Scatter))
        if y not in reached and not is_opaque:
            pending += reads(y, at).operands
        reached.setdefault(y, at)
    y = max(reached, key=lambda y: (y not in region.members, result_shape(y).nbytes))
    return y, reached[y]


def lies_along(
    read: Read, swept: Sequence[Variable], lines: Sequence[Variable], region: Region
) -> bool:
    """Whether neighbours in the largest input behind an operand are neighbours in the sweep."""
    y, index = _largest_input(read, region)
    offset = locate(index, result_shape(y).dims)[0]

    def stride(variables: Sequence[Variable]) -> float:
        fastest = [v for v in variables if v.range.size > 1][-1:]
        origin = dict.fromkeys(offset.variables, 0)
        moved = offset.evaluate(origin | dict.fromkeys(fastest, 1)) - offset.evaluate(origin)
        return abs(moved) or math.inf

    return stride(swept) <= stride(lines)
