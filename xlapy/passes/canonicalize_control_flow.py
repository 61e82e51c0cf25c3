"""Leaves one spelling for each kind of structure, so that later passes handle only that.

Every result of a variadic op is taken by a `get-tuple-element`, and a conditional is steered by
a valid branch number.

XLA counterpart: ConditionalCanonicalizer.
"""

from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import PRED, S32
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.shape import TupleShape


def canonicalize_control_flow(computation: Computation) -> None:
    for x in computation.post_order():
        if isinstance(x.op, ops.Conditional):
            computation.set_operands(
                x, (_branch_number(x.operands[0], len(x.op.branches)), *x.operands[1:])
            )
        elif isinstance(x.op, ops.Reduction | ops.Scatter) and isinstance(x.shape, TupleShape):
            _take_apart(x)


def _branch_number(selector: Instruction, count: int) -> Instruction:
    if selector.array.dtype is PRED:
        return builder.convert(builder.apply("not", selector), S32)
    last = builder.apply("minimum", selector, count - 1)
    return builder.select(builder.compare("LT", selector, 0), count - 1, last)


def _take_apart(x: Instruction) -> None:
    users, parts = x.users, builder.elements(x)
    whole = builder.make(ops.Tuple(), *parts)
    for user in users:
        if isinstance(user.op, ops.GetTupleElement):
            parts[user.op.index].name = user.name
            x.parent.replace(user, parts[user.op.index])
        else:
            x.parent.set_operands(user, (whole if y is x else y for y in user.operands))
    if x.parent.root is x:
        x.parent.root = whole
