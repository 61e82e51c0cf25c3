"""Sees a dot or a convolution as a matrix product, and lists the plans that are worth pricing.

    dot(bf16[16,4096], bf16[4096,512])    16 rows, 512 columns; the right operand is the tall one

XLA counterpart: the candidate configurations of GemmFusionAutotuner.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.element_type import BF16, F32, F64, S8, U8, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.hlo.shape import Dims
from xlapy.indexing import Index, Variable
from xlapy.indexing.expression import variables_of
from xlapy.indexing.indexing_map import numbered
from xlapy.passes.fusion.dot_plan import LINE_BYTES, PANEL, VECTORS, WARPGROUP, DotPlan
from xlapy.passes.fusion.plans import minor_size, power_of_two
from xlapy.passes.fusion.reads import (
    SWEEPING,
    locate,
    operand_maps,
    reads,
    result_shape,
    swept_dims,
)
from xlapy.passes.fusion.region import Region

TILES = (128, 256), (128, 128), (128, 64), (64, 64), (64, 32)  # Tall by wide.
FEWEST_LINES = 2  # Below this a product is a sweep over one operand, which a team does as well.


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


def viewed(x: Instruction) -> Instruction:
    """What `x` only rearranges."""
    return viewed(x.operands[0]) if isinstance(x.op, Rearrangement) else x


def dot_plans(
    x: Instruction, region: Region, width: int, device: DeviceDescription, *, tf32: bool
) -> list[DotPlan]:
    """The largest tile that fills the device, and the smaller ones."""
    dtype, dims, lines = operand_type(x), x.array.dims, product_lines(x)
    assert dtype is not None
    tall = int(lines[0] < min(lines[1], PANEL))
    rows = (minor_size(y.array.dims) for y in (x, *region.outputs) if y.array.size > 1)
    width = math.gcd(width, 8, *rows)
    along = tuple(_lies_along_sweep(x, side, region) for side in range(2))
    on_tensor_cores = dtype.bits < 32 or (dtype is F32 and tf32)
    is_computed = any(viewed(y) in region.members or y.array.dtype is not dtype for y in x.operands)

    def plan(high: int, wide: int) -> DotPlan:
        high = min(high, max(PANEL, power_of_two(lines[tall])))
        threads = high // PANEL * WARPGROUP
        wide = min(wide, max(threads // VECTORS, power_of_two(lines[1 - tall])))
        plan = DotPlan(
            dims,
            free_axes(x),
            swept_dims(x),
            (wide, high) if tall else (high, wide),
            tall,
            along,
            dtype,
            x.array.dtype,
            on_tensor_cores,
            slots=2,
            threads=threads,
            repeats=min(high * wide // threads // width, 32 // width, 8),
            width=width,
        )
        # Blocks on one processor hide each other's waits. One that is alone needs more slots, but
        # they are of no use to a prologue, which waits for its loads at once.
        fitting = min(device.shared_bytes // ((high + wide) * LINE_BYTES), 8)
        shared = (
            min(4, fitting // 2) if plan.blocks > device.processors and fitting >= 6 else fitting
        )
        is_turned = any(
            not (a or s.is_transposed) for a, s in zip(along, plan.stagings, strict=True)
        )
        return replace(
            plan, slots=min(plan.steps, 2 if is_computed or is_turned else max(2, shared))
        )

    plans = dict.fromkeys(itertools.starmap(plan, TILES[not on_tensor_cores :]))
    fit = [p for p in plans if p.shared_bytes <= device.shared_bytes]
    filling = (n for n, p in enumerate(fit) if p.blocks * 2 >= device.processors)
    return fit[max(0, min(next(filling, len(fit)), len(fit) - 2)) :]


def _lies_along_sweep(x: Instruction, side: int, region: Region) -> bool:
    """Whether neighbours in the largest input behind an operand are neighbours in the sweep."""
    index, swept = numbered("d", x.array.dims), numbered("s", swept_dims(x))
    pending, reached = [reads(x, index, swept).operands[side]], dict[Instruction, Index]()
    while pending:
        y, at, _ = pending.pop()
        is_opaque = y not in region.members or isinstance(y.op, (*SWEEPING, ops.Scatter))
        if y not in reached and not is_opaque:
            pending += reads(y, at).operands
        reached.setdefault(y, at)
    y = max(reached, key=lambda y: (y not in region.members, result_shape(y).nbytes))
    offset = locate(reached[y], result_shape(y).dims)[0]

    def stride(variables: Sequence[Variable]) -> float:
        fastest = [v for v in variables if v.range.size > 1][-1:]
        origin = dict.fromkeys(offset.variables, 0)
        moved = offset.evaluate(origin | dict.fromkeys(fastest, 1)) - offset.evaluate(origin)
        return abs(moved) or math.inf

    return stride(swept) <= stride([index[axis] for axis in free_axes(x)[side]])
