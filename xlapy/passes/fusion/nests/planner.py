"""Lists the plans that are worth pricing for a nest."""

from __future__ import annotations

import math
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo.element_type import F32, F64
from xlapy.hlo.shape import Dims
from xlapy.passes.fusion.dot_planner import is_precise, operand_type
from xlapy.passes.fusion.nests.analysis import Nest, is_op
from xlapy.passes.fusion.nests.masks import is_planar
from xlapy.passes.fusion.nests.plan import NestedPlan
from xlapy.passes.fusion.plans import MAX_CLUSTER, power_of_two
from xlapy.passes.fusion.region import NoPlanError
from xlapy.passes.fusion.slabs import (
    PANEL,
    WARPGROUP,
    depth_of,
)

FEWEST_KEYS = 16
WIDEST = 256  # The sweep of an inner product, and the columns of the outer one.
MOST_TILES = 4096
TILES = (128, 128), (128, 64), (64, 128), (64, 64)  # Rows by keys.


def nested_plans(
    nest: Nest, device: DeviceDescription, *, tf32: bool, every: bool
) -> list[NestedPlan]:
    products = [x for x in (*nest.inner, nest.outer) if x]
    types = {operand_type(x) or F64 for x in products}
    tf32 = tf32 and not any(map(is_precise, products))
    if any(not dtype.is_float or dtype is F64 for dtype in types):
        raise NoPlanError("a nest multiplies floats of at most 32 bits")
    dims, swept = nest.anchor.array.dims, tuple(v.range.size for v in nest.keys)
    rows, columns = (math.prod(dims[axis] for axis in axes) for axes in (nest.rows, nest.columns))
    depths = [math.prod(v.range.size for v in inner.swept) for inner in nest.inner.values()]
    if max(columns, *depths) > WIDEST or not FEWEST_KEYS <= math.prod(swept) <= MOST_TILES * PANEL:
        raise NoPlanError("its products are too wide for a nest, or its keys too few or too many")
    dtype = types.pop() if len(types) == 1 and device.is_gpu else F32

    def plan(high: int, keys: int, wide: int) -> NestedPlan:
        return NestedPlan(
            dims=dims,
            free=(nest.columns, nest.rows) if nest.side else (nest.rows, nest.columns),
            swept=swept,
            tile=(wide, high) if nest.side else (high, wide),
            tall=nest.side,
            along_sweep=(),
            dtype=dtype,
            result_type=nest.anchor.array.dtype,
            keys=keys,
            slots=2,
            on_tensor_cores=device.is_gpu and (dtype.bits < 32 or tf32),
            in_boxes=device.is_hopper,
            batch_axes=_batch_axes(nest),
            last_rows_first=_rows_are_queries(nest),
            threads=high // PANEL * WARPGROUP if device.is_gpu else 1,
            repeats=1,
            width=1,
        )

    if not device.is_gpu:  # The scores fill half the registers.
        high = device.vector_registers // 8 * device.instruction_lanes
        return [plan(min(high, max(power_of_two(rows), device.instruction_lanes)), 4, columns)]
    wide = max(depth_of(dtype), power_of_two(columns)) if nest.outer else 1
    fitting = (
        t for t in TILES if t[0] < 2 * max(rows, PANEL) and t[1] < 2 * max(math.prod(swept), PANEL)
    )
    plans = [_with_cluster(plan(high, keys, wide), device) for high, keys in fitting]
    if every:
        return plans + [replace(plan, slots=3) for plan in plans]
    return [plan for plan in plans if plan.keys == PANEL]  # Small blocks hide each other's waits.


def _with_cluster(plan: NestedPlan, device: DeviceDescription) -> NestedPlan:
    """Few rows cannot fill the device, unless several blocks share out the keys of each."""
    most = min(MAX_CLUSTER, 2 * device.processors // plan.blocks, plan.steps // 4)
    return (
        replace(plan, cluster=1 << most.bit_length() - 1) if device.is_hopper and most > 1 else plan
    )


def _batch_axes(nest: Nest) -> Dims:
    """Batches that share a bias, or keys, are neighbours, so that they find it in L2."""
    shared = [r for r in nest.inputs if is_planar(nest, r)] or [
        next(iter(nest.inner.values())).key_side
    ]
    used = nest.varies(*max(shared, key=lambda read: read.operand.array.nbytes)[:2])
    batch = [axis for axis in range(len(nest.axes)) if axis not in (*nest.rows, *nest.columns)]
    return tuple(sorted(batch, key=lambda axis: nest.axes[axis] not in used))


def _rows_are_queries(nest: Nest) -> bool:
    """Whether a softmax runs along the keys. If so, the usual masks leave later rows more keys."""
    differences = (own for (x, _), own in nest.edges.items() if is_op(x, "subtract"))
    return any(not nest.has_keys(shift) and nest.sources(scores) for scores, shift in differences)
