"""Side effects in a trace.

Loops, branches and transformations already hand on the number of a failed check, in order. So an
effect takes that number and gives one, which keeps it alive and in its place.

The way back through a loop or a branch computes it again, and `vmap` runs a branch for members that
do not take it. A repeat of a callback that gives nothing is left out, and any other is refused.

JAX counterpart: the tokens of ordered effects, and the checks of effects in transformations.
"""

import numpy as np

from xlapy.frontend import graphs, tracing
from xlapy.frontend.context import refusal
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.callback import TARGET
from xlapy.hlo.shape import leaves
from xlapy.passes.collectives.ordering import inline_effects
from xlapy.passes.dce import eliminate_dead_code


def _has_effects(computation: Computation) -> bool:
    return bool(Module("", computation).holding(lambda op: op.has_effect))


def latest_fault(trace: tracing.Trace | None) -> Instruction:
    while trace and trace.fault is None:
        trace = trace.outer
    if trace and trace.fault:
        return tracing.adopt(trace.fault)
    return tracing.current().constant(np.array(-1, np.int32))


def note_effect(fault: Instruction) -> None:
    trace = tracing.current()
    trace.messages.append("")  # No check fails, but a caller must know that there is a number.
    trace.note_fault(fault)


def inline_module(entry: Computation, arrays: graphs.Arrays) -> graphs.Arrays:
    """Its effects take their place among those of the trace."""
    trace = tracing.current()
    if not _has_effects(entry):
        return graphs.inline(trace.computation, entry, arrays)
    remaining = iter(arrays)
    arguments = [builder.unflatten(trace.computation, x.shape, remaining) for x in entry.parameters]
    root, fault = inline_effects(entry, arguments, latest_fault(trace))
    note_effect(fault)
    return builder.flatten(root)


def silenced(computation: Computation) -> Computation:
    if not _has_effects(computation):
        return computation
    twin = computation.copy(silenced)
    for x in twin.post_order():
        if isinstance(x.op, ops.Callback) and x.op.target == TARGET and len(leaves(x.shape)) == 1:
            twin.replace(x, builder.make(ops.Tuple(), x.operands[0]))
    return twin


def refuse_effects(computation: Computation, where: str) -> None:
    if _has_effects(computation):
        eliminate_dead_code(computation)
        if _has_effects(computation):
            raise refusal(
                f"an ordered callback in {where} would run too often.",
                "Move it out of there, or use pure_callback.",
            )
