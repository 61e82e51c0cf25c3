"""Marks the products that may skip their rounding, by becoming part of a fused multiply-add.

A value must have one rounding for all its readers. If `x * c` were rounded for a row's maximum
but not for the subtraction of that maximum, a softmax of large logits would be NaN. So only a
product with a single reader is marked, and the mark is made before fusion copies anything.

This changes rounding. `Options(disable=["contract_multiply_add"])` turns it off.

XLA counterpart: none; XLA leaves the choice to LLVM, kernel by kernel.
"""

from xlapy.hlo.element_type import F32, F64
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops import Elementwise

MARK = "frontend_attributes", '{xlapy.contracted="true"}'


def is_contracted(x: Instruction) -> bool:
    return MARK in x.annotations.items()


def contract_multiply_add(computation: Computation) -> None:
    for x in computation.post_order():
        if is_contracted(x):  # From an earlier compilation, whose readers may have been others.
            del x.annotations[MARK[0]]
        if x.op in (Elementwise("add"), Elementwise("subtract")) and x.array.dtype in (F32, F64):
            products = [y for y in x.operands if y.op == Elementwise("multiply") and y.users == [x]]
            if products and x.operands[0] is not x.operands[1]:
                products[0].annotations.update([MARK])
