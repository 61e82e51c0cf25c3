"""Split-K: cuts the sweep of a dot with few results into parts, which become a batch.

    dot(bf16[16,16384], bf16[16384,512])  ->  reduce(f32[16,16,512] dot(...)) over {0}

The partial sums are f32 and are added in a fixed order, by a kernel that takes in any epilogue.

XLA counterpart: SplitKRewriter.
"""

import math
from dataclasses import replace

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.sparse import Densify
from xlapy.passes.fusion.dot_planner import MOST_SKINNY_LINES, operand_type, product_lines, viewed
from xlapy.passes.fusion.plans import ceil_div
from xlapy.passes.fusion.slabs import PANEL
from xlapy.passes.split_reductions import cut, equal_parts, team_parts

CACHED_LENGTH = 512
SHORTEST_PART = 256
OPERAND_SHARE, FEW_BYTES = 16, 1 << 18
SINGLE_STEP = 3072  # The longest sweep that a block of the skinny schedule holds at once.


def plausible_parts(x: Instruction, device: DeviceDescription) -> list[int]:
    """Into how many parts a dot might be cut. The first is the choice if nothing is measured."""
    op = x.op
    if not isinstance(op, ops.Dot) or len(op.lhs_contracting) != 1:
        return [1]
    lhs, rhs = (y.array for y in x.operands)
    length, dtype, lines = lhs.dims[op.lhs_contracting[0]], operand_type(x), product_lines(x)
    if not device.is_gpu:
        # A CPU wants a part of both operands to stay in its cache, if the partial sums are few.
        are_few = x.array.size * length // CACHED_LENGTH < lhs.size + rhs.size
        is_long = length > 8 * CACHED_LENGTH
        return [equal_parts(length, length // CACHED_LENGTH) if is_long and are_few else 1]
    if isinstance(x.operands[0].op, Densify):
        return [1]
    if dtype is None or (min(lines) == 1 and (dtype.bits >= 32 or max(lines) < MOST_SKINNY_LINES)):
        return [team_parts(x, length, math.prod(rhs.dims[op.rhs_contracting[0] + 1 :]), device)]
    tiles = x.array.size // math.prod(lines) * math.prod(ceil_div(n, PANEL) for n in lines)
    # Copies run ahead by themselves, but it takes other blocks to hide the loads of a prologue.
    largest = viewed(max(x.operands, key=lambda y: y.array.size))
    is_staged = isinstance(largest.op, ops.Pointwise) and MOST_SKINNY_LINES < min(lines) < PANEL
    # Each part must be long enough to pay for its partial sums, and for the kernel that adds them.
    is_short = length < 2048 or (length <= SINGLE_STEP and min(lines) <= MOST_SKINNY_LINES)
    longest = 1 if is_short else length // max(SHORTEST_PART, 4 * min(lines))
    usual = min(device.processors * (8 if is_staged else 1) // tiles, longest)
    # Nor may a rival take much more memory for its sums than the usual count does.
    spare = max((lhs.nbytes + rhs.nbytes) // OPERAND_SHARE, FEW_BYTES)
    affordable = max(usual, spare // (4 * x.array.size))
    most = min(length // SHORTEST_PART, affordable)
    rivals = (min(device.processors * n // tiles, most) for n in (0, 1, 2, 4))
    counts = (equal_parts(length, n, PANEL) if n > 1 else 1 for n in (usual, *rivals))
    return list(dict.fromkeys(counts))


def split_dot(x: Instruction, parts: int) -> None:
    op = x.op
    if parts == 1 or not isinstance(op, ops.Dot):
        return
    (left,), (right,) = op.lhs_contracting, op.rhs_contracting
    batched = replace(
        op,
        dtype=op.dtype.compute_type,
        lhs_batch=(left, *(a + (a > left) for a in op.lhs_batch)),
        lhs_contracting=(left + 1,),
        rhs_batch=(right, *(a + (a > right) for a in op.rhs_batch)),
        rhs_contracting=(right + 1,),
    )
    partial = builder.make(
        batched, cut(x.operands[0], left, parts, 0), cut(x.operands[1], right, parts, 0)
    )
    x.parent.replace(x, builder.convert(builder.reduce("add", partial, [0]), op.dtype))
