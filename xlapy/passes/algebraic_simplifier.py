"""Local rewrites that make a program smaller and change no result, not even a NaN or a zero's sign.

    b = broadcast(x), dimensions={1}
    t = transpose(b), dimensions={1,0}    ->    t = broadcast(x), dimensions={0}

So `x * 0`, `x + 0` and `x - x` stay as they are for floats. Kernels get data movement for free
from their indexing maps; it is simplified here so that CSE sees twins and fusion has less to do.

XLA counterpart: AlgebraicSimplifier and TupleSimplifier.
"""

from __future__ import annotations

import functools
import itertools
import math
from functools import partial

import numpy as np

from xlapy.hlo import builder
from xlapy.hlo.builder import apply, broadcast, constant_value, make, reshape, transpose
from xlapy.hlo.element_type import PRED, S32, S64
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops import (
    Broadcast,
    Concatenate,
    Constant,
    Convert,
    DynamicSlice,
    DynamicUpdateSlice,
    Elementwise,
    GetTupleElement,
    Pad,
    Pointwise,
    Reduce,
    Reshape,
    Reverse,
    Scatter,
    Select,
    Slice,
    Transpose,
    Tuple,
)
from xlapy.hlo.ops.base import inverse
from xlapy.hlo.ops.reduction import identity_element, simple_combiner
from xlapy.hlo.shape import Shape
from xlapy.passes import rewrite

RULES: list[rewrite.Rule] = []
rule = partial(rewrite.rule, RULES)

SHORT_REDUCTION = 4
LARGE_UPDATE = 0.75  # Of an array. A smaller one is better made in place.
SHORTEST_PATTERN = 4  # Fewer elements along an axis form a pattern by chance.


def _is(x: Instruction, value: object) -> bool:
    """Whether every element has exactly the bits of `value`."""
    fill = constant_value(x)
    return fill is not None and fill.tobytes() == np.array(value).astype(fill.dtype).tobytes()


@rule("x = f32[2] parameter(0); t = (f32[2]) tuple(x); y = f32[2] get-tuple-element(t), index=0")
def element_of_tuple(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(GetTupleElement(index), [Instruction(Tuple(), elements)]):
            return elements[index]
    return None


@rule("x = f32[2,3] parameter(0); y = f32[2,3] slice(x), slice={[0:2], [0:3]}")
def remove_identity(x: Instruction) -> Instruction | None:
    """An op that leaves every element where it was, and as it was."""
    match x.op:
        case Reshape() | Slice() | Convert() | Concatenate() | DynamicSlice() | Elementwise("copy"):
            return x.operands[0] if x.operands[0].shape == x.shape else None
        case Broadcast(_, axes) | Transpose(axes):
            return x.operands[0] if axes == tuple(range(x.array.rank)) else None
        case Pad(padding):
            return None if any(map(any, padding)) else x.operands[0]
        case Reverse(axes):
            return None if any(x.array.dims[axis] > 1 for axis in axes) else x.operands[0]
        case DynamicUpdateSlice():
            return x.operands[1] if x.operands[1].shape == x.shape else None
    return None


@rule("c = f32[2,2] constant({{7, 7}, {7, 7}})")
def uniform_constant_is_broadcast(x: Instruction) -> Instruction | None:
    if isinstance(x.op, Constant) and x.array.rank and x.array.size:
        first = x.op.value.reshape(-1)[:1]
        if x.op.data == first.tobytes() * x.array.size:
            return builder.full(x, x.array, first[0])
    return None


@rule("c = s32[1,4] constant({{3, 5, 7, 9}})")
def progression_is_iota(x: Instruction) -> Instruction | None:
    """What `np.arange` made before tracing. Later passes can reason about an iota's values."""
    if not isinstance(x.op, Constant) or x.array.dtype not in (S32, S64):
        return None
    values = x.op.value.reshape(-1)
    if values.size < SHORTEST_PATTERN or values.size != max(x.array.dims):
        return None
    steps = np.diff(values)
    if (steps != steps[0]).any():
        return None
    line = builder.iota(x, [values.size], 0, x.array.dtype) * int(steps[0]) + int(values[0])
    return reshape(line, x.array.dims)


@rule("c = f32[4,4] constant({{0,-9,-9,-9}, {0,0,-9,-9}, {0,0,0,-9}, {0,0,0,0}})")
def triangular_constant_is_comparison(x: Instruction) -> Instruction | None:
    """A causal mask that was made before tracing then takes no memory, and shows its shape."""
    dims = [size for size in x.array.dims if size != 1] if isinstance(x.op, Constant) else []
    if not isinstance(x.op, Constant) or len(dims) != 2 or min(dims) < SHORTEST_PATTERN:
        return None
    values = x.op.value.reshape(dims)
    below, above = values[-1, 0], values[0, -1]
    edge = np.concatenate([values[:0:-1, 0], values[0]])  # One element of each diagonal.
    with np.errstate(invalid="ignore"):
        offset = int((edge == below).sum()) - dims[0]
    if np.where(np.tri(dims[0], dims[1], offset, bool), below, above).tobytes() != x.op.data:
        return None
    rows, columns = (broadcast(builder.iota(x, [dims[a]], 0), dims, [a]) for a in (0, 1))
    is_below = builder.compare("GE", rows + offset, columns)
    if x.array.dtype is PRED:
        return reshape(is_below if below else ~is_below, x.array.dims)
    choices = (builder.constant(x, value) for value in (below, above))
    return reshape(builder.select(is_below, *choices), x.array.dims)


@rule("c = f32[] constant(2); b = f32[2,3] broadcast(c), dimensions={}; y = f32[6] reshape(b)")
def moved_scalar_is_broadcast(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(
            Reshape() | Slice() | Reverse() | DynamicSlice(),
            [Instruction(Broadcast(_, ()), [scalar]), *_],
        ):
            return broadcast(scalar, x.array.dims)
    return None


@rule("x = f32[6] parameter(0); r = f32[2,3] reshape(x); y = f32[3,2] reshape(r)")
def merge_reshapes(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(Reshape(dims), [Instruction(Reshape(), [y])]):
            return reshape(y, dims)
    return None


@rule(
    "x = f32[2,3,4] parameter(0); t = f32[3,4,2] transpose(x), dimensions={1,2,0};"
    "y = f32[3,2,4] transpose(t), dimensions={0,2,1}"
)
def merge_transposes(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(Transpose(outer), [Instruction(Transpose(inner), [y])]):
            return transpose(y, (inner[axis] for axis in outer))
    return None


@rule(
    "x = f32[3] parameter(0); b = f32[2,3] broadcast(x), dimensions={1};"
    "y = f32[3,2] transpose(b), dimensions={1,0}"
)
def merge_into_broadcast(x: Instruction) -> Instruction | None:
    """A broadcast or a transpose of a broadcast is one broadcast."""
    match x:
        case Instruction(
            Broadcast(_, moved) | Transpose(moved), [Instruction(Broadcast(_, axes), [y])]
        ):
            moved = inverse(moved) if isinstance(x.op, Transpose) else moved
            return broadcast(y, x.array.dims, (moved[axis] for axis in axes))
    return None


@rule("x = f32[2,3] parameter(0); y = f32[3,4,2] broadcast(x), dimensions={2,0}")
def broadcast_in_order(x: Instruction) -> Instruction | None:
    """A broadcast that also permutes is a transpose first, where the planner can see it."""
    match x:
        case Instruction(Broadcast(dims, axes), [y]) if list(axes) != sorted(axes):
            return broadcast(transpose(y, inverse(axes)), dims, sorted(axes))
    return None


@rule("x = f32[1,3] parameter(0); y = f32[3,1] transpose(x), dimensions={1,0}")
def move_of_unit_axes_is_reshape(x: Instruction) -> Instruction | None:
    """A reshape costs nothing even where it cannot be fused."""
    match x:
        case Instruction(Transpose(axes), [y]):
            moved = [axis for axis in axes if y.array.dims[axis] != 1]
        case Instruction(Broadcast(_, axes), [y]) if y.array.rank and y.array.size == x.array.size:
            moved = list(axes)
        case _:
            return None
    return reshape(y, x.array.dims) if moved == sorted(moved) else None


@rule(
    "x = f32[9] parameter(0); s = f32[4] slice(x), slice={[1:9:2]};"
    "y = f32[2] slice(s), slice={[1:4:2]}"
)
def merge_slices(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(Slice(outer), [Instruction(Slice(inner), [y])]) if x.array.size:
            taken = (range(*a)[slice(*b)] for a, b in zip(inner, outer, strict=True))
            return make(Slice(tuple((r[0], r[-1] + 1, r.step) for r in taken)), y)
    return None


@rule(
    "x = f32[5] parameter(0); i = s32[] constant(9);"
    "y = f32[2] dynamic-slice(x, i), dynamic_slice_sizes={2}"
)
def dynamic_slice_at_constant_is_slice(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(DynamicSlice(sizes), [y, *starts]):
            ranges = []
            for start, size, whole in zip(
                map(constant_value, starts), sizes, y.array.dims, strict=True
            ):
                if start is None:
                    return None
                first = min(max(int(start), 0), whole - size)
                ranges.append((first, first + size, 1))
            return make(Slice(tuple(ranges)), y)
    return None


@rule(
    "x = f32[9,16] parameter(0); u = f32[8,14] parameter(1); i = s32[] constant(1);"
    "y = f32[9,16] dynamic-update-slice(x, u, i, i)"
)
def large_update_is_concatenation(x: Instruction) -> Instruction | None:
    """A stencil writes all but a border. One pass over the result beats a copy and an update."""
    match x:
        case Instruction(DynamicUpdateSlice(), [y, update, *starts]):
            places = [constant_value(start) for start in starts]
            if any(at is None for at in places) or update.array.size <= LARGE_UPDATE * y.array.size:
                return None
            sizes = zip(places, update.array.dims, y.array.dims, strict=True)
            spans = [(first := min(max(int(at), 0), m - n), first + n) for at, n, m in sizes]
            return _surrounded(y, update, spans, 0)
    return None


def _surrounded(
    x: Instruction, middle: Instruction, spans: list[tuple[int, int]], axis: int
) -> Instruction:
    """`x` with `middle` between the given bounds of each axis from `axis` on."""
    if axis == x.array.rank:
        return middle
    bounds = itertools.pairwise([0, *spans[axis], x.array.dims[axis]])
    before, inner, after = (builder.slice_axis(x, axis, *pair) for pair in bounds)
    parts = before, _surrounded(inner, middle, spans, axis + 1), after
    return builder.concatenate([part for part in parts if part.array.size], axis)


@rule("x = f32[] parameter(0); c = f32[] constant(-inf); y = f32[] maximum(c, x)")
def remove_neutral_operand(x: Instruction) -> Instruction | None:
    """`x * 1`, `max(x, -inf)`, `x + -0` and the like. Adding +0 would turn -0 into +0."""
    match x:
        case Instruction(Elementwise(name), [a, b]) if x.array.dtype.kind != "complex":
            neutral = identity_element(name, x.array.dtype)
            if name == "add" and x.array.dtype.is_float:
                neutral = np.array(-0.0)
            if neutral is not None:
                return a if _is(b, neutral) else b if _is(a, neutral) else None
            if name in ("subtract", "divide") and x.array.dtype is not PRED:
                return a if _is(b, int(name == "divide")) else None
    return None


@rule("x = s8[] parameter(0); c = s8[] constant(99); y = s8[] add(x, c); z = s8[] add(y, c)")
def merge_integer_offsets(x: Instruction) -> Instruction | None:
    """`(x + 1) + 2` is `x + 3`, even if it wraps round."""
    match x:
        case Instruction(Elementwise("add"), [Instruction(Elementwise("add"), [y, a]), b]):
            is_constant = all(builder.constant_value(z) is not None for z in (a, b))
            if is_constant and x.array.dtype.is_integer and not x.array.rank:
                return builder.apply("add", y, builder.apply("add", a, b))
    return None


@rule("x = f32[] parameter(0); c = f32[] constant(8); y = f32[] divide(x, c)")
def divide_by_power_of_two(x: Instruction) -> Instruction | None:
    """Its reciprocal is exact, so multiplying rounds the same."""
    match x:
        case Instruction(Elementwise("divide"), [a, b]) if x.array.dtype.is_float:
            divisor = constant_value(b)
            if divisor is not None and abs(math.frexp(float(divisor))[0]) == 0.5:
                with np.errstate(all="ignore"):
                    reciprocal = float(np.array(1 / float(divisor)).astype(divisor.dtype))
                return (
                    apply("multiply", a, reciprocal) if reciprocal * float(divisor) == 1 else None
                )
    return None


@rule("x = f32[] parameter(0); n = f32[] negate(x); y = f32[] negate(n)")
def cancel_involutions(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(Elementwise("negate" | "not") | Reverse(), [Instruction(inner, [y])]):
            return y if inner == x.op else None
    return None


@rule("x = bf16[] parameter(0); w = f32[] convert(x); y = bf16[] convert(w)")
def cancel_widening(x: Instruction) -> Instruction | None:
    """Only a round trip through a type that holds every value; the other way round it rounds."""
    match x:
        case Instruction(Convert(dtype), [Instruction(Convert(wide), [y])]) if (
            y.array.dtype is dtype
        ):
            holds_all = dtype is PRED or (
                wide.kind == dtype.kind and wide.bits >= max(32, dtype.bits)
            )
            return y if holds_all else None
    return None


@rule(
    "x = f32[] parameter(0); z = f32[] negate(x); p = pred[] constant(false);"
    "y = f32[] select(p, x, z)"
)
def select_without_choice(x: Instruction) -> Instruction | None:
    match x:
        case Instruction(Select(), [condition, a, b]):
            return a if a is b or _is(condition, True) else b if _is(condition, False) else None
    return None


@rule("x = f32[] parameter(0); b = f32[4] broadcast(x), dimensions={}; y = f32[4] sine(b)")
def compute_before_broadcast(x: Instruction) -> Instruction | None:
    """An elementwise op on broadcasts of one kind is done on the smaller arrays."""
    if (
        isinstance(x.op, Pointwise)
        and x.array.rank
        and all(isinstance(y.op, Broadcast) for y in x.operands)
    ):
        small = max(x.operands, key=lambda y: y.operands[0].array.rank)
        if all(y.op == small.op or not y.operands[0].array.rank for y in x.operands):
            dims = small.operands[0].array.dims
            inner = [
                y.operands[0] if y.op == small.op else broadcast(y.operands[0], dims)
                for y in x.operands
            ]
            return make(small.op, make(x.op, *inner))
    return None


@rule(
    "x = s32[5,3] parameter(0); z = s32[] constant(0);"
    "y = s32[5] reduce(x, z), dimensions={1}, to_apply=add"
)
def unroll_short_reduction(x: Instruction) -> Instruction | None:
    """A few elements are combined as slices, which lets what is around them fuse as usual."""
    match x:
        case Instruction(Reduce(axes, combiner), [y, initial]):
            length, name = math.prod(y.array.dims[axis] for axis in axes), simple_combiner(combiner)
            if name is None or not 0 < length <= SHORT_REDUCTION:
                return None
            dtype = y.array.dtype
            wide = dtype.compute_type if dtype.is_float else dtype
            terms = [broadcast(initial, x.array.dims)]
            for position in np.ndindex(
                *(size if a in axes else 1 for a, size in enumerate(y.array.dims))
            ):
                ranges = [
                    (i, i + 1 if a in axes else y.array.dims[a], 1) for a, i in enumerate(position)
                ]
                terms.append(reshape(make(Slice(tuple(ranges)), y), x.array.dims))
            total = functools.reduce(
                partial(apply, name), (builder.convert(term, wide) for term in terms)
            )
            return builder.convert(total, dtype)
    return None


@rule(
    "i = s32[6,1] parameter(0); u = s32[6] parameter(1); c = s32[] constant(7);"
    "x = s32[6,3] broadcast(c), dimensions={}; y = s32[6,3] scatter(x, i, u),"
    " update_window_dims={}, inserted_window_dims={1}, scatter_dims_to_operand_dims={1},"
    " input_batching_dims={0}, scatter_indices_batching_dims={0}, index_vector_dim=1, to_apply=add"
)
def one_hot_scatter_is_select(x: Instruction) -> Instruction | None:
    """With one update a row, an element can tell whether it is hit, so the result need not exist.

    An array that is in memory anyway is better updated in place.
    """
    match x:
        case Instruction(Scatter() as op, [y, indices, updates]) if constant_value(y) is not None:
            dims, batch = x.array.dims, sorted(zip(op.indices_batching, op.batching, strict=True))
            rows = [dims[axis] for _, axis in batch]
            is_simple = op.combiner.is_pointwise and not op.combiner.callees and not op.window_axes
            if not is_simple or updates.array.size != math.prod(rows) or not x.array.size:
                return None

            def spread(z: Instruction) -> Instruction:
                return broadcast(reshape(z, rows), dims, (axis for _, axis in batch))

            # An unsigned index too large for s64 turns negative, and so still hits nothing.
            wide = S64 if max([indices.array.dtype.limits[1], *dims]) >= 2**31 else S32
            starts, hit = builder.convert(indices, wide), builder.full(x, Shape(PRED, dims), True)
            for axis in op.inserted:
                start: builder.Operand = 0
                if axis in op.start_axes and len(op.start_axes) > 1:
                    at = op.start_axes.index(axis)
                    start = spread(builder.slice_axis(starts, op.vector_axis, at, at + 1))
                elif axis in op.start_axes:
                    start = spread(starts)
                hit = apply(
                    "and", hit, builder.compare("EQ", builder.iota(x, dims, axis, wide), start)
                )
            (combined,) = builder.apply_computation(op.combiner, y, spread(updates))
            return builder.select(hit, combined, y)
    return None
