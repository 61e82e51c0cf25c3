"""Saves a division or a rounding on every element of a softmax.

    weights / broadcast(sum(weights))    ->    weights * broadcast(1 / sum(weights))
    convert(bf16 dot) to f32             ->    f32 dot                     in a nest
    scores / constant                    ->    scores * (1 / constant)     in a nest

These change last bits. `Options(disable=["prepare_softmax"])` turns them off.

XLA counterpart: rules of the algebraic simplifier, under `xla_allow_excess_precision`.
"""

import math
from dataclasses import replace

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.element_type import F32
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.base import others
from xlapy.passes.fusion.dot_planner import viewed
from xlapy.passes.fusion.nests.analysis import combiner_of, is_op, passes_on
from xlapy.passes.fusion.nests.proposals import members_of_nests
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.rewrite import rewrite


def prepare_softmax(computation: Computation, planner: Planner) -> None:
    nested = members_of_nests(computation, planner)
    rewrite(computation, [_reciprocal, lambda x: _cheaper_score(x) if x in nested else None])


def _cheaper_score(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(ops.Convert(dtype), [Instruction(ops.Dot() as op) as y]) if dtype is F32:
            return builder.make(replace(op, dtype=F32), *y.operands) if y.users == [x] else None
        case Instruction(ops.Elementwise("divide"), [y, z]) if x.array.dtype is F32:
            divisor = constant_value(z)
            if divisor is not None and 2**-64 < abs(divisor) < 2**64:
                return y * float(1 / divisor)
    return None


def _reciprocal(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(ops.Elementwise("divide"), [y, Instruction(ops.Broadcast() as op, [z])]):
            if x.array.dtype is F32 and _is_denominator(viewed(z)):
                return y * builder.make(op, 1 / z)
    return None


def _is_denominator(total: Instruction) -> bool:
    """Whether this is a sum of `exp(scores - max(scores))`. That is at least 1, or NaN."""
    if not _is_reduction(total, "add", 0):
        return False
    weight = total.operands[0]
    while passes_on(weight) and isinstance(weight.op, ops.Convert):
        (weight,) = weight.operands
    match weight:
        case Instruction(
            ops.Elementwise("exponential"),
            [
                Instruction(
                    ops.Elementwise("subtract"),
                    [scores, Instruction(ops.Broadcast(_, kept), [top])],
                )
            ],
        ):
            if _is_reduction(top, "maximum", -math.inf) and top.operands[0] is scores:
                assert isinstance(top.op, ops.Reduce)
                assert isinstance(total.op, ops.Reduce)
                return top.op.axes == total.op.axes and list(kept) == others(
                    top.op.axes, scores.array.rank
                )
    return False


def _is_reduction(x: Instruction, opcode: str, initial: float) -> bool:
    is_simple = is_op(x, "reduce") and combiner_of(x) == opcode
    return is_simple and bool(constant_value(x.operands[1]) == initial)
