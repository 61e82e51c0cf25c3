"""The gradient of each op, as the cotangents of its operands from those of its results.

Most ops are linear, and their rule is their transpose: a broadcast turns into a sum, a slice into
a pad, a gather into a scatter. An op with no rule here has an `equivalent` in ops that have one.

JAX counterpart: the JVP and transpose rules of lax.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from xlapy.frontend import graphs
from xlapy.frontend.autodiff import collectives, linear
from xlapy.frontend.autodiff.derivatives import DERIVATIVES
from xlapy.frontend.graphs import zeros
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, broadcast, compare, constant, convert, make, reshape, select
from xlapy.hlo.element_type import S64
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import inverse, others
from xlapy.hlo.ops.reduction import halves, simple_combiner
from xlapy.hlo.ops.window import WindowAxis
from xlapy.passes.expanders.fft import expand_fft
from xlapy.passes.expanders.structure import expand_structure

Cotangents = Sequence[Instruction | None]  # It may stop short of operands that can have none.


def pull_back(y: Instruction, cotangents: Cotangents) -> Cotangents | None:
    """`None` if the op has no rule."""
    if isinstance(y.op, ops.Sort):
        return _sort(y, y.op, cotangents)
    if (g := cotangents[0]) is None or (len(cotangents) > 1 and not isinstance(y.op, ops.TopK)):
        return None
    x, *rest = y.operands
    match y.op:
        case ops.Elementwise(name) if name in DERIVATIVES:
            return DERIVATIVES[name](g, y, *y.operands)
        case ops.Select():
            return None, select(x, g, 0), select(x, 0, g)
        case ops.Convert():
            return [convert(g, x.array.dtype)]
        case ops.ReducePrecision() | ops.Reverse():
            return [make(y.op, g)]
        case ops.Reduce():
            return _reduce(y, y.op, g)
        case ops.ReduceWindow():
            return _reduce_window(y, y.op, g)
        case ops.Gather():
            scatter = graphs.scatter_of(y.op, builder.combiner("add", g.array.dtype))
            return [make(scatter, zeros(g, x.array), _clamped(y.op, x, rest[0]), g)]
        case ops.Scatter():
            return _scatter(y, y.op, g)
        case ops.Collective():
            return collectives.pull_back(y, y.op, g)
        case ops.TopK():
            last, batch = x.array.rank - 1, tuple(range(x.array.rank - 1))
            add = builder.combiner("add", g.array.dtype)
            scatter = ops.Scatter((), (last,), (last,), last + 1, add, batch, batch, True)
            return [make(scatter, zeros(g, x.array), builder.elements(y)[1], g)]
    return linear.pull_back(y, g) or _movement(y, g)


def _total(x: Instruction) -> Instruction:
    return builder.reduce("add", x, range(x.array.rank)) if x.array.rank else x


def _movement(y: Instruction, g: Instruction) -> Cotangents | None:
    x, *rest = y.operands
    match y.op:
        case ops.Broadcast(dims, axes):
            added = others(axes, len(dims))
            summed = builder.reduce("add", g, added) if added else g
            return [builder.transpose(summed, map(sorted(axes).index, axes))]
        case ops.Reshape():
            return [reshape(g, x.array.dims)]
        case ops.Transpose(permutation):
            return [builder.transpose(g, inverse(permutation))]
        case ops.Slice(ranges):
            sizes = zip(ranges, x.array.dims, g.array.dims, strict=True)
            padding = ((a, m - a - max(0, (n - 1) * k + 1), k - 1) for (a, _, k), m, n in sizes)
            return [make(ops.Pad(tuple(padding)), g, constant(g, 0))]
        case ops.Pad(padding):
            is_fill = make(y.op, zeros(g, x.array), constant(g, 1))
            return _unpadded(g, padding), _total(select(compare("EQ", is_fill, 1), g, 0))
        case ops.Concatenate(axis):
            ends = itertools.accumulate((z.array.dims[axis] for z in y.operands), initial=0)
            return [builder.slice_axis(g, axis, a, b) for a, b in itertools.pairwise(ends)]
        case ops.DynamicSlice():
            return [make(ops.DynamicUpdateSlice(), zeros(g, x.array), g, *rest)]
        case ops.DynamicUpdateSlice():
            update, *starts = rest
            window = make(ops.DynamicSlice(update.array.dims), g, *starts)
            return make(y.op, g, zeros(g, update.array), *starts), window
    return None


def _unpadded(x: Instruction, padding: Sequence[tuple[int, int, int]]) -> Instruction:
    cut = make(ops.Pad(tuple((-low, -high, 0) for low, high, _ in padding)), x, constant(x, 0))
    ranges = ((0, size, gap + 1) for size, (_, _, gap) in zip(cut.array.dims, padding, strict=True))
    return make(ops.Slice(tuple(ranges)), cut)


def accumulate(total: Instruction, term: Instruction) -> Instruction:
    """A term that is mostly zeros is added in place, or a loop's gradient would be quadratic."""
    if term.operands and builder.constant_value(term.operands[0]) == 0:
        match term:
            case Instruction(ops.DynamicUpdateSlice(), [_, part, *starts]):
                old = make(ops.DynamicSlice(part.array.dims), total, *starts)
                return make(term.op, total, old + part, *starts)
            case Instruction(ops.Scatter(combiner=add), [_, *rest]) if linear.is_sum(add):
                return make(term.op, total, *rest)
    return _abutting(total, term) or _abutting(term, total) or total + term


def _abutting(first: Instruction, second: Instruction) -> Instruction | None:
    """The cotangents of neighbouring slices, such as a split makes, are joined and not added."""
    match first, second:
        case Instruction(ops.Pad(p), [a, y]), Instruction(ops.Pad(q), [b, z]):
            axes = [axis for axis in range(len(p)) if p[axis] != q[axis]]
            if len(axes) != 1 or any(builder.constant_value(fill) != 0 for fill in (y, z)):
                return None
            (axis,), ((low, _, gap), (start, high, other_gap)) = axes, (p[axes[0]], q[axes[0]])
            rest = [x.array.dims[:axis] + x.array.dims[axis + 1 :] for x in (a, b)]
            if gap or other_gap or start != low + a.array.dims[axis] or rest[0] != rest[1]:
                return None
            parts = [x.operands if x.op == ops.Concatenate(axis) else (x,) for x in (a, b)]
            padding = (*p[:axis], (low, high, 0), *p[axis + 1 :])
            return make(ops.Pad(padding), builder.concatenate(parts[0] + parts[1], axis), y)
    return None


def _reduce(y: Instruction, op: ops.Reduce, g: Instruction) -> Cotangents | None:
    x, initial = y.operands

    def spread(z: Instruction) -> Instruction:
        return broadcast(z, x.array.dims, others(op.axes, x.array.rank))

    if linear.is_sum(op.combiner):
        return spread(g), _total(g)
    if (
        simple_combiner(op.combiner) not in ("maximum", "minimum")
        or builder.constant_value(initial) is None
    ):
        return None
    is_best = compare("EQ", x, spread(y))  # Ties share the cotangent.
    count = builder.reduce("add", convert(is_best, g.array.dtype), op.axes)
    return [select(is_best, spread(g / count), 0)]


def _reduce_window(y: Instruction, op: ops.ReduceWindow, g: Instruction) -> Cotangents | None:
    (x, initial), name = y.operands, simple_combiner(op.combiner)
    scan, add = op.as_scan(x.array.dims), builder.combiner("add", g.array.dtype)
    if builder.constant_value(initial) is None:
        return None
    if linear.is_sum(op.combiner):
        sizes = zip(op.window, x.array.dims, g.array.dims, strict=True)
        window = tuple(linear.transposed_axis(*axis)._replace(reversed=0) for axis in sizes)
        return [make(ops.ReduceWindow(add, window), g, constant(g, 0))]
    if scan or name not in ("maximum", "minimum") or any(a.window_dilation > 1 for a in op.window):
        return None
    padding = tuple(axis.padding for axis in op.window)
    keeps = builder.build(
        "keeps",
        [initial.shape] * 2,
        lambda a, b: compare("GE" if name == "maximum" else "LE", a, b),
    )
    winners = ops.SelectAndScatter(
        keeps, add, tuple(WindowAxis(a.size, a.stride) for a in op.window)
    )
    return [
        _unpadded(make(winners, make(ops.Pad(padding), x, initial), g, constant(g, 0)), padding)
    ]


def _clamped(op: ops.Gather, x: Instruction, indices: Instruction) -> Instruction:
    """The starts from which a gather really reads."""
    highest = indices.array.dtype.limits[1]
    limits = [min(x.array.dims[axis] - op.sizes[axis], highest) for axis in op.start_axes]
    if len(limits) > 1:
        upper = broadcast(constant(indices, limits), indices.array.dims, [op.vector_axis])
        return apply("maximum", apply("minimum", indices, upper), 0)
    return apply("maximum", apply("minimum", indices, max(limits, default=0)), 0)


def _scatter(y: Instruction, op: ops.Scatter, g: Instruction) -> Cotangents | None:
    x, indices, updates = y.operands
    gather, dims = op.as_gather(x.array.dims, updates.array.dims), updates.array.dims
    assigns = op.combiner.root is op.combiner.parameters[1]
    if not x.array.size:
        return [g]
    fits = compare("EQ", _clamped(gather, x, indices), indices)  # Other updates are dropped.
    fits = (
        builder.reduce("and", fits, [op.vector_axis]) if op.vector_axis < fits.array.rank else fits
    )
    lands = broadcast(fits, dims, others(op.window_axes, len(dims)))
    if simple_combiner(op.combiner) in ("maximum", "minimum"):
        wins, stays = lands & compare("EQ", updates, make(gather, y, indices)), compare("EQ", x, y)
        count = replace(op, combiner=builder.combiner("add", g.array.dtype))
        share = g / make(
            count, convert(stays, g.array.dtype), indices, convert(wins, g.array.dtype)
        )
        return select(stays, share, 0), None, select(wins, make(gather, share, indices), 0)
    if not assigns and not linear.is_sum(op.combiner):
        return None
    if assigns and not op.unique_indices:  # Of the updates to one place, the last is taken to win.
        turn = reshape(builder.iota(g, [math.prod(dims)], 0, S64), dims)
        latest = replace(op, combiner=builder.combiner("maximum", S64))
        last = make(latest, zeros(g, x.array.with_dtype(S64)), indices, turn)
        lands &= compare("EQ", make(gather, last, indices), turn)
    kept = make(op, g, indices, zeros(g, updates.array)) if assigns else g
    return kept, None, select(lands, make(gather, g, indices), 0)


def _sort(y: Instruction, op: ops.Sort, cotangents: Cotangents) -> Cotangents:
    """Sorts positions along with the operands, and then sorts the cotangents by those."""
    positions = builder.iota(y.operands[0], y.operands[0].array.dims, op.axis)

    def sort(
        compared: Sequence[Instruction], precedes: Callable[..., Instruction]
    ) -> list[Instruction]:
        scalars = [z.array.with_dims(()) for z in compared for _ in range(2)]
        comparator = builder.build("precedes", scalars, precedes)
        return builder.elements(make(ops.Sort(op.axis, comparator, True), *compared))

    order = sort([*y.operands, positions], lambda *xs: xs[0].parent.inline(op.comparator, xs[:-2]))[
        -1
    ]
    _, *restored = sort([order, *filter(None, cotangents)], lambda a, b, *_: compare("LT", a, b))
    return [g and restored.pop(0) for g in cotangents]


def equivalent(y: Instruction) -> Instruction | None:
    """The same value from ops that have rules."""
    match y.op:
        case ops.Clamp():
            low, x, high = y.operands
            return apply("minimum", apply("maximum", x, low), high)
        case ops.Elementwise("sign"):
            size = apply("abs", y.operands[0])
            return y.operands[0] / convert(select(compare("EQ", size, 0), 1, size), y.array.dtype)
        case ops.Reduce():
            return _by_halves(y, y.op)
        case ops.ReduceWindow() if scan := y.op.as_scan(y.operands[0].array.dims):
            return _by_doubling(y, y.op, *scan)
    return expand_fft(y) or expand_structure(y)


def _by_halves(y: Instruction, op: ops.Reduce) -> Instruction:
    """A reduction as a tree of its combiner. A product then has a gradient even at a zero."""
    arrays, initials = halves(y.operands)
    dims = op.result_dims(arrays[0].array)
    order = *op.axes, *others(op.axes, arrays[0].array.rank)
    length = math.prod(arrays[0].array.dims[axis] for axis in op.axes)
    rows = [
        builder.concatenate(
            [broadcast(z, (1, *dims)), reshape(builder.transpose(x, order), (length, *dims))], 0
        )
        for x, z in zip(arrays, initials, strict=True)
    ]
    while half := (length := rows[0].array.dims[0]) // 2:
        left, right, odd = (
            [builder.slice_axis(x, 0, *bounds) for x in rows]
            for bounds in ((0, 2 * half, 2), (1, 2 * half, 2), (2 * half, length))
        )
        merged = builder.apply_computation(op.combiner, *left, *right)
        rows = [builder.concatenate(pair, 0) for pair in zip(merged, odd, strict=True)]
    return builder.one_or_tuple([reshape(x, dims) for x in rows])


def _by_doubling(y: Instruction, op: ops.ReduceWindow, axis: int, backwards: bool) -> Instruction:
    """A running reduction as log(n) steps, each of which reaches twice as far."""
    arrays, initials = halves(y.operands)
    for power in range((arrays[0].array.dims[axis] - 1).bit_length()):
        reach = -(2**power) if backwards else 2**power
        moved = [
            builder.pad_axis(x, axis, reach, -reach, z)
            for x, z in zip(arrays, initials, strict=True)
        ]
        arrays = builder.apply_computation(op.combiner, *moved, *arrays)
    return builder.one_or_tuple(arrays)
