"""Marks the products that may skip their rounding, by becoming part of a fused multiply-add.

A value must have one rounding for all its readers. If `x * c` were rounded for a row's maximum
but not for the subtraction of that maximum, a softmax of large logits would be NaN. So only a
product with a single reader is marked, and the mark is made before fusion copies anything.

This changes rounding. `Options(disable=["contract_multiply_add"])` turns it off.

XLA counterpart: none; XLA leaves the choice to LLVM, kernel by kernel.
"""

from xlapy.hlo.builder import make
from xlapy.hlo.element_type import F32, F64
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops import Elementwise, Reduce, Reshape, Slice
from xlapy.hlo.ops.reduction import simple_combiner
from xlapy.passes.rewrite import rewrite

MARK = "frontend_attributes", '{xlapy.contracted="true"}'


def is_contracted(x: Instruction) -> bool:
    return MARK in x.annotations.items()


def _slice_of_product(x: Instruction) -> Instruction | None:
    """A short sum adds slices. Slicing the factors instead brings the products next to it."""
    if not isinstance(x.op, Reshape) or not isinstance((part := x.operands[0]).op, Slice):
        return None
    product = part.operands[0]
    if product.op != Elementwise("multiply") or not all(
        isinstance(y.op, Slice) for y in product.users
    ):
        return None
    if sum(y.array.size for y in product.users) > product.array.size:
        return None
    a, b = (make(x.op, make(part.op, factor)) for factor in product.operands)
    return a * b


def contract_multiply_add(computation: Computation) -> None:
    rewrite(computation, [_slice_of_product])
    for x in computation.post_order():
        if is_contracted(x):  # From an earlier compilation, whose readers may have been others.
            del x.annotations[MARK[0]]
        if x.op in (Elementwise("add"), Elementwise("subtract")) and x.array.dtype in (F32, F64):
            products = [y for y in x.operands if y.op == Elementwise("multiply") and y.users == [x]]
            if products and x.operands[0] is not x.operands[1]:
                products[0].annotations.update([MARK])
        elif isinstance(x.op, Reduce) and simple_combiner(x.op.combiner) == "add":
            y = x.operands[0]
            if y.op == Elementwise("multiply") and y.users == [x] and y.array.dtype in (F32, F64):
                y.annotations.update([MARK])
