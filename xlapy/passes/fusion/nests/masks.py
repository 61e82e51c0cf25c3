"""Finds the masks of a nest, under which a whole tile of keys may change no total.

    weight = exp(select(keep, scores, fill) - maximum)

Where `keep` is false the weight is exactly 0, provided that the maximum exceeds the fill by 104. A
finite fill is a score like any other, so that proviso is checked when the kernel runs: beforehand
if the maximum is an input, and otherwise afterwards, when a block that fails it sweeps again.

Only a `select` is a mask. A product with zero is not, since it spreads NaN.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.nests.analysis import Nest, combiner_of, is_op
from xlapy.passes.fusion.reads import Read

UNDERFLOW = 104.0  # In f32, the exponential of minus this is 0.


@dataclass
class Masks:
    """A tile is skipped if no select keeps any of it, and all the shifts are high enough."""

    # Each with its condition, and the value of that which keeps an element.
    selects: dict[Instruction, tuple[Read, bool]] = field(default_factory=dict)
    shifts: dict[Read, float] = field(default_factory=dict)  # Each with what it must exceed.
    fill: float | None = None  # Of the scores whose maximum the nest finds.


def find_masks(nest: Nest) -> Masks | None:
    masks = Masks()
    for x, total in nest.totals.items():
        if x is nest.outer or combiner_of(x) == "add":
            if not _vanishes(nest, total.term, masks):
                return None
        elif x is not nest.maximum:
            return None
    return masks if nest.maximum is None or masks.fill is not None else None


def _vanishes(nest: Nest, read: Read, masks: Masks) -> bool:
    """Whether masks can make a term zero. If so, it adds them."""
    read, _ = nest.behind(read)
    x, operands = read.operand, nest.operands(read)
    if not operands or x in nest.totals:
        return False
    if is_op(x, "exponential"):
        return _is_masked_weight(nest, read, masks)
    if isinstance(x.op, ops.Select):
        is_idle = [constant_value(y) == 0 for y in x.operands[1:]]
        if any(is_idle) and _vanishes(nest, operands[1 + is_idle.index(False)], masks):
            _fill_of(nest, read, masks, if_known=True)
            return True
        return False
    factors = {"multiply": 2, "divide": 1, "negate": 1}.get(x.op.opcode, 0)
    return any(_vanishes(nest, operand, masks) for operand in operands[:factors])


def _is_masked_weight(nest: Nest, read: Read, masks: Masks) -> bool:
    if read.operand in nest.weights:
        masks.fill = _fill_of(nest, nest.weights[read.operand], masks)
        return masks.fill is not None
    difference, _ = nest.behind(nest.operands(read)[0])
    if not is_op(difference.operand, "subtract") or not nest.operands(difference):
        return False
    scores, shift = nest.operands(difference)
    if nest.sources(shift) or is_planar(nest, shift):
        return False
    if (fill := _fill_of(nest, nest.behind(scores)[0], masks)) is not None:
        masks.shifts[shift] = threshold(fill)
    return fill is not None


def threshold(fill: float) -> float:
    """A maximum above this leaves the fill no weight, however the two are rounded."""
    return fill + UNDERFLOW + abs(fill) / 64 if fill > -float("inf") else fill


def is_planar(nest: Nest, read: Read) -> bool:
    """Whether a value differs both from row to row and from key to key."""
    rows = {nest.axes[axis] for axis in nest.rows}
    return nest.has_keys(read) and bool(nest.varies(*read[:2]) & rows)


def _fill_of(nest: Nest, read: Read, masks: Masks, *, if_known: bool = False) -> float | None:
    """The constant that a select puts where it masks. It becomes one of the masks."""
    x, operands = read.operand, nest.operands(read)
    if not isinstance(x.op, ops.Select) or not operands or nest.sources(operands[0]):
        return None
    condition, _ = nest.behind(operands[0])
    fills = [constant_value(y) for y in x.operands[1:]]
    keeps = fills[1] is not None
    fill = fills[keeps]
    if fill is None or not float(fill) < float("inf") or not nest.has_keys(condition):
        return None
    if not if_known or (condition, keeps) in masks.selects.values():
        masks.selects[x] = condition, keeps
    return float(fill)
