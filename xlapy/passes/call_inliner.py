"""Replaces each call by a copy of its callee, so that the other passes see across it.

A fusion in the input is a call like any other: xlapy decides afresh what to fuse.

XLA counterpart: CallInliner.
"""

from xlapy.errors import UnsupportedError
from xlapy.hlo.graph import Computation, Module
from xlapy.hlo.ops import Call
from xlapy.limits import MAX_INSTRUCTIONS


def check_inlined_size(module: Module) -> None:
    sizes: dict[Computation, int] = {}
    for computation in module.computations():
        sizes[computation] = sum(
            1 + sum(map(sizes.__getitem__, x.op.computations)) for x in computation.graph
        )
    if sizes[module.entry] > MAX_INSTRUCTIONS:
        raise UnsupportedError(
            f"with its calls inlined the module has over {MAX_INSTRUCTIONS} instructions"
        )


def inline_calls(module: Module) -> None:
    check_inlined_size(module)
    for computation in module.computations():  # Callees come first, so each is already flat.
        for x in computation.post_order():
            if isinstance(x.op, Call):
                computation.replace(x, computation.inline(x.op.callee, x.operands))
