"""Rewrites that leave a small loop's body with nothing but arithmetic and moves of data.

    conditional(p, f, g)           ->    select(p, f(...), g(...))
    scatter(x, one index, y)       ->    dynamic-update-slice(x, y if it fits, else what was there)

No op can fault, so the branch that is not taken does no harm.

XLA counterpart: ConditionalToSelect, and ScatterExpander for a single index.
"""

from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import PRED, S64
from xlapy.hlo.graph import Instruction


def conditional_to_select(x: Instruction) -> Instruction | None:
    if not isinstance(x.op, ops.Conditional):
        return None
    (selector, *operands), computation = x.operands, x.parent
    pairs = zip(x.op.branches, operands, strict=True)
    *others, chosen = (builder.flatten(computation.inline(branch, [y])) for branch, y in pairs)
    for number, results in enumerate(others):
        is_taken = (
            selector if selector.array.dtype is PRED else builder.compare("EQ", selector, number)
        )
        chosen = [builder.select(is_taken, a, b) for a, b in zip(results, chosen, strict=True)]
    return builder.unflatten(computation, x.shape, chosen)


def single_scatter_to_update(x: Instruction) -> Instruction | None:
    op = x.op
    if not isinstance(op, ops.Scatter) or len(x.operands) != 3 or op.batching:
        return None
    (target, indices, updates), dims = x.operands, x.array.dims
    is_single = (
        indices.array.size == len(op.start_axes) > 0 and x.array.size * updates.array.size > 0
    )
    if not is_single or not op.combiner.is_pointwise or op.combiner.callees:
        return None
    sizes = op.as_gather(dims, updates.array.dims).sizes
    # An unsigned index too large for s64 turns negative, and so is still dropped.
    vector = builder.convert(builder.reshape(indices, [indices.array.size]), S64)
    starts, fits = [builder.constant(vector, 0)] * len(dims), builder.constant(x, True, PRED)
    for number, axis in enumerate(op.start_axes):
        start = starts[axis] = builder.reshape(
            builder.slice_axis(vector, 0, number, number + 1), ()
        )
        fits &= builder.compare("GE", start, 0) & builder.compare(
            "LE", start, dims[axis] - sizes[axis]
        )
    old = builder.make(ops.DynamicSlice(sizes), target, *starts)
    (new,) = builder.apply_computation(op.combiner, old, builder.reshape(updates, sizes))
    return builder.make(ops.DynamicUpdateSlice(), target, builder.select(fits, new, old), *starts)
