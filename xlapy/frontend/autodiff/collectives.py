"""The gradient of a collective is its transpose over all ranks, which is a collective again.

So `grad` gives the gradient, for this rank's argument, of the sum of all ranks' results.

JAX counterpart: the transpose rules of lax.parallel.
"""

from dataclasses import replace

from xlapy.frontend.autodiff.linear import is_sum
from xlapy.hlo import builder
from xlapy.hlo.builder import compare, convert, make, select
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.collective import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    CollectivePermute,
    ReduceScatter,
    Reducing,
)
from xlapy.hlo.ops.reduction import simple_combiner


def pull_back(y: Instruction, op: Collective, g: Instruction) -> list[Instruction] | None:
    (x,), add = y.operands, builder.combiner("add", g.array.dtype)
    match op:
        case AllToAll():
            return [make(op, g)]
        case CollectivePermute():
            return [make(replace(op, groups=tuple(pair[::-1] for pair in op.groups)), g)]
        case AllGather():
            return [make(ReduceScatter(x.shape, op.groups, combiner=add, axis=op.axis), g)]
    assert isinstance(op, Reducing)
    total = AllReduce(x.shape, op.groups, combiner=add)
    gather = isinstance(op, ReduceScatter) and AllGather(x.shape, op.groups, axis=op.axis)
    spread = make(gather or total, g)
    if is_sum(op.combiner):
        return [spread]
    name = simple_combiner(op.combiner)
    whole = make(gather, y) if gather else y
    if name in ("maximum", "minimum"):
        is_best = compare("EQ", x, whole)  # Ties share the cotangent.
        return [select(is_best, spread / make(total, convert(is_best, g.array.dtype)), 0)]
    if name == "multiply":  # By the product of the others, which is also right at a zero.
        is_zero = compare("EQ", x, 0)
        factor, own = select(is_zero, 1, x), convert(is_zero, g.array.dtype)
        others = make(replace(total, combiner=op.combiner), factor) / factor
        return [select(compare("EQ", make(total, own), own), spread * others, 0)]
    return None
