"""Grows a random computation, an instruction or an idiom at a time.

Floats hold small integers, and are clamped after any op that could make them large. So every
order of summation gives the same bits, and results can be compared exactly.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from random import Random
from typing import Any, TypeVar

import numpy as np

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, make
from xlapy.hlo.element_type import BF16, F16, F32, F64, PRED, S4, S8, S32, S64, U8, U32, U64
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.reduction import identity_element, scan_windows
from xlapy.hlo.ops.window import WindowAxis
from xlapy.hlo.shape import Dims, Shape, TupleShape

T = TypeVar("T")

TYPES = F32, S32, F32, BF16, F16, F64, S8, U8, S4, S64
SIZES = 2, 3, 4, 8, 1, 5, 16, 33, 64, 130, 0
MAX_ELEMENTS = 20_000


def tame(x: Instruction) -> Instruction:
    if not x.array.dtype.is_float:
        return x
    return make(ops.Clamp(), builder.constant(x, -8), x, builder.constant(x, 8))


class Growth:
    """Each method that takes one instruction is a kind of step. It may decline with `None`."""

    def __init__(
        self, random: Random, values: Iterable[Instruction], kinds: Sequence[str], *, is_entry: bool
    ) -> None:
        self.random, self.values, self.kinds, self.is_entry = random, list(values), kinds, is_entry
        self.most = max(MAX_ELEMENTS, *(2 * x.array.size for x in self.values))

    def integer(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def pick(self, items: Iterable[T]) -> T:
        return self.random.choice(list(items))

    def shuffled(self, items: Iterable[T]) -> tuple[T, ...]:
        rest = list(items)
        return tuple(rest.pop(self.integer(0, n)) for n in reversed(range(len(rest))))

    def axes(self, x: Instruction) -> Dims:
        return tuple(a for a in range(x.array.rank) if self.integer(0, 1))

    def like(self, x: Instruction, shape: Shape) -> Instruction:
        """An earlier value of that shape, a new parameter, a constant, or a computed pattern."""
        earlier = [y for y in self.values if y.array.dims == shape.dims]
        if earlier and self.integer(0, 1):
            return tame(builder.convert(self.pick(earlier), shape.dtype))
        if self.is_entry and self.integer(0, 2) < 2:
            return x.parent.parameter(shape)
        if shape.size <= 256 and self.integer(0, 2):
            return builder.constant(x, self.literal(shape).astype(shape.dtype.numpy), shape.dtype)
        pattern = apply("remainder", builder.iota(x, [shape.size], 0) * 5, 7)
        return builder.convert(builder.reshape(pattern, shape.dims), shape.dtype)

    def literal(self, shape: Shape) -> Any:
        """What programs hold: one value, a progression, a triangle, or none of these."""
        first, index = self.integer(-4, 4), np.indices(shape.dims)
        flat = np.arange(shape.size).reshape(shape.dims)
        triangle = index[0] + first >= index[-1] if shape.rank else flat
        return np.asarray(self.pick([flat * 0, flat % 4, triangle * 3, flat * flat % 5]) + first)

    def grow(self, steps: int) -> None:
        kind = self.pick(self.kinds)
        for _ in range(steps):
            x = self.values[-min(self.pick([1, 1, 1, 1, 2, 3]), len(self.values))]
            y = getattr(self, kind)(x)
            if y is not None and y.array.size <= self.most:
                self.values.append(y)
            if self.integer(0, 3) < 3:  # Many rules are for two of a kind in a row.
                kind = self.pick(self.kinds)

    def results(self) -> list[Instruction]:
        """The last value and a few more. Nothing reads them, so they need not be clamped."""
        chosen = self.values[-1], *(self.pick(self.values) for _ in range(self.integer(0, 2)))
        return [
            x.operands[1] if x.op == ops.Clamp() and x.array.dtype in (F32, F64) else x
            for x in chosen
        ]

    def binary(self, x: Instruction) -> Instruction | None:
        name = self.pick(["add", "multiply", "subtract", "maximum", "minimum"])
        return tame(
            apply(name, x, self.like(x, x.array) if self.integer(0, 3) else self.pick([0, 1, 2]))
        )

    def select(self, x: Instruction) -> Instruction | None:
        other = self.like(x, x.array)
        return builder.select(builder.compare(self.pick(["LT", "EQ", "GE"]), x, other), -x, other)

    def convert(self, x: Instruction) -> Instruction | None:
        return tame(builder.convert(x, self.pick(TYPES)))

    def transpose(self, x: Instruction) -> Instruction | None:
        return builder.transpose(x, self.shuffled(range(x.array.rank)))

    def reverse(self, x: Instruction) -> Instruction | None:
        return make(ops.Reverse(self.axes(x)), x)

    def reshape(self, x: Instruction) -> Instruction | None:
        new, rest = [], x.array.size
        for _ in range(self.integer(0, 2) if rest else 0):
            new.append(self.pick(n for n in range(1, min(rest, 70) + 1) if rest % n == 0))
            rest //= new[-1]
        return builder.reshape(x, self.shuffled([*new, rest]))

    def broadcast(self, x: Instruction) -> Instruction | None:
        axis, old = self.integer(0, x.array.rank), x.array.dims
        new = (*old[:axis], self.pick(SIZES), *old[axis:])
        return builder.broadcast(x, new, others([axis], len(new))) if len(new) < 5 else None

    def slice(self, x: Instruction) -> Instruction | None:
        starts = [self.integer(0, size // 2) for size in x.array.dims]
        ranges = (
            (s, n - self.integer(0, (n - s) // 2), self.pick([1, 1, 2, 3]))
            for s, n in zip(starts, x.array.dims, strict=True)
        )
        return make(ops.Slice(tuple(ranges)), x)

    def pad(self, x: Instruction) -> Instruction | None:
        padding = tuple(
            (self.integer(-(n // 2), 3), self.integer(-(n // 2), 3), self.pick([0, 0, 1]))
            for n in x.array.dims
        )
        return make(ops.Pad(padding), x, builder.constant(x, 3)) if padding else None

    def concatenate(self, x: Instruction) -> Instruction | None:
        if x.array.rank:
            axis = self.integer(0, x.array.rank - 1)
            resized = (
                self.pick([n, n, 1, 3]) if a == axis else n for a, n in enumerate(x.array.dims)
            )
            return builder.concatenate(
                [x, self.like(x, x.array.with_dims(resized)), x][: self.integer(2, 3)], axis
            )
        return None

    def reduce(self, x: Instruction) -> Instruction | None:
        total = builder.reduce(self.pick(["add", "maximum", "minimum"]), x, self.axes(x))
        if self.integer(0, 1):  # An initial value that is not neutral, and may even win.
            beyond = builder.convert(builder.constant(x, self.pick([-8, 7]), S32), x.array.dtype)
            total = make(total.op, x, self.pick([beyond, self.like(x, beyond.array)]))
        return tame(total)

    def normalise(self, x: Instruction) -> Instruction | None:
        """A reduction that feeds back into its own input."""
        axes = self.axes(x)
        total = tame(builder.reduce(self.pick(["add", "maximum"]), x, axes))
        return tame(x - builder.broadcast(total, x.array.dims, others(axes, x.array.rank)))

    def argmax(self, x: Instruction) -> Instruction | None:
        def better(
            a: Instruction, i: Instruction, b: Instruction, j: Instruction
        ) -> list[Instruction]:
            wins = builder.compare("GT", a, b) | (
                builder.compare("EQ", a, b) & builder.compare("LT", i, j)
            )
            return [builder.select(wins, a, b), builder.select(wins, i, j)]

        combiner = builder.build("argmax", [x.array.with_dims(()), Shape(S32, ())] * 2, better)
        positions = builder.reshape(builder.iota(x, [x.array.size], 0), x.array.dims)
        initials = builder.constant(x, x.array.dtype.limits[0]), builder.constant(x, 2**30, S32)
        return builder.elements(make(ops.Reduce(self.axes(x), combiner), x, positions, *initials))[
            1
        ]

    def window_axis(self, size: int) -> WindowAxis:
        stride, low, high = self.integer(1, 2), self.integer(0, 2), self.integer(0, 2)
        return WindowAxis(size, stride, low, high, self.pick([1, 1, 2]), self.pick([1, 1, 2]))

    def pooled(self, x: Instruction, window: Iterable[WindowAxis]) -> Instruction:
        name, dtype = self.pick(["add", "maximum"]), x.array.dtype
        op = ops.ReduceWindow(builder.combiner(name, dtype), tuple(window))
        return tame(make(op, x, builder.constant(x, identity_element(name, dtype))))

    def pool(self, x: Instruction) -> Instruction | None:
        return self.pooled(x, (self.window_axis(self.integer(1, 3)) for _ in x.array.dims))

    def cumulative(self, x: Instruction) -> Instruction | None:
        if x.array.size and x.array.rank:
            axis = self.integer(0, x.array.rank - 1)
            scan = self.pick(scan_windows(x.array.dims[axis]))
            return self.pooled(
                x, (scan if a == axis else WindowAxis(1) for a in range(x.array.rank))
            )
        return None

    def dot(self, x: Instruction) -> Instruction | None:
        order = self.shuffled(range(x.array.rank))
        shared = order[: self.integer(0, len(order))]
        batch = self.integer(0, max(0, len(shared) - 1))
        sizes = [x.array.dims[a] for a in shared] + [self.pick(SIZES)]
        places = self.shuffled(range(len(sizes)))
        if math.prod(sizes) > self.most:
            return None
        other = self.like(x, x.array.with_dims(sizes[places.index(n)] for n in range(len(sizes))))
        axes = shared[:batch], shared[batch:], places[:batch], places[batch:-1]
        return tame(make(ops.Dot(x.array.dtype, *map(tuple, axes)), x, other))

    def convolution(self, x: Instruction) -> Instruction | None:
        if x.array.rank < 2 or not x.array.size:
            return None
        labels = ops.contraction.DimensionLabels(
            *(self.shuffled(range(x.array.rank)) for _ in range(3))
        )
        batch, features = x.array.dims[labels.input[0]], x.array.dims[labels.input[-1]]
        groups = self.pick([(1, 1), (math.gcd(features, 4), 1), (1, math.gcd(batch, 2))])
        window = tuple(
            self.window_axis(self.integer(1, 3))._replace(reversed=self.integer(0, 1))
            for _ in labels.input[2:]
        )
        sizes = [
            features // groups[0],
            *(axis.size for axis in window),
            max(groups) * self.integer(1, 3),
        ]
        kernel = self.like(
            x, x.array.with_dims(sizes[labels.kernel.index(n)] for n in range(len(sizes)))
        )
        return tame(make(ops.Convolution(x.array.dtype, labels, window, *groups), x, kernel))

    def starts(self, x: Instruction) -> list[Instruction]:
        return [self.like(x, Shape(S32, ())) for _ in x.array.dims]

    def window(self, x: Instruction) -> Dims:
        return tuple(self.integer(min(n, 1), n) for n in x.array.dims)

    def dynamic_slice(self, x: Instruction) -> Instruction | None:
        return make(ops.DynamicSlice(self.window(x)), x, *self.starts(x))

    def update(self, x: Instruction) -> Instruction | None:
        starts = self.starts(x)
        own = make(ops.DynamicSlice(self.window(x)), x, *self.pick([starts, starts[::-1]]))
        return make(
            ops.DynamicUpdateSlice(), x, self.pick([-own, self.like(x, own.array)]), *starts
        )

    def any_gather(self, x: Instruction) -> tuple[ops.Gather, Instruction]:
        """A gather of `x` with random dimension numbers, and its indices."""
        roles = [
            self.pick(["collapsed", "window", "moving window", "batching"]) for _ in x.array.dims
        ]

        def having(*wanted: str) -> Dims:
            return tuple(a for a, role in enumerate(roles) if role in wanted)

        start_axes = self.shuffled(having("collapsed", "moving window"))
        sizes = tuple(
            self.integer(1, n) if "window" in role else 1
            for n, role in zip(x.array.dims, roles, strict=True)
        )
        batch = [x.array.dims[a] for a in having("batching")] + [self.pick([1, 3, 40])]
        vector_axis = self.integer(0, len(batch))
        indices_batching = tuple(n + (n >= vector_axis) for n in range(len(batch) - 1))
        rank = len(batch) + len(having("window", "moving window"))
        offsets = tuple(sorted(self.shuffled(range(rank))[len(batch) :]))
        batch.insert(vector_axis, len(start_axes))
        op = ops.Gather(
            offsets,
            having("collapsed"),
            start_axes,
            vector_axis,
            sizes,
            having("batching"),
            indices_batching,
        )
        return op, self.like(x, Shape(self.pick([S32, S64]), tuple(batch)))

    def gather(self, x: Instruction) -> Instruction | None:
        if not x.array.size:
            return None
        op, indices = self.any_gather(x)
        return make(op, x, indices)

    def scatter(self, x: Instruction) -> Instruction | None:
        if not x.array.size:
            return None
        g, indices = self.any_gather(x)
        shape = g.infer(x.array, indices.array)
        # A sum in a 16-bit float would round differently in each order.
        name = "maximum" if x.array.dtype in (BF16, F16) else self.pick(["add", "maximum"])
        combiner = builder.combiner(name, x.array.dtype)
        op = ops.Scatter(
            g.offset_axes,
            g.collapsed,
            g.start_axes,
            g.vector_axis,
            combiner,
            g.batching,
            g.indices_batching,
        )
        return tame(make(op, x, indices, self.like(x, shape))) if shape.size <= self.most else None

    def sort(self, x: Instruction) -> Instruction | None:
        if not x.array.rank:
            return None
        other, direction = self.like(x, x.array.with_dtype(S32)), self.pick(["LT", "GT"])
        scalars = [x.array.with_dims(())] * 2 + [Shape(S32, ())] * 2
        comparator = builder.build(
            "less", scalars, lambda a, b, *_: builder.compare(direction, a, b)
        )
        return self.pick(
            builder.elements(
                make(ops.Sort(self.integer(0, x.array.rank - 1), comparator, True), x, other)
            )
        )

    def top_k(self, x: Instruction) -> Instruction | None:
        if not x.array.rank:
            return None
        op = ops.TopK(self.integer(0, x.array.dims[-1]), self.pick([True, False]))
        return self.pick(builder.elements(make(op, x + 0)))  # A sum's zero may have either sign.

    def unpool(self, x: Instruction) -> Instruction | None:
        if not x.array.size or x.array.dtype in (BF16, F16):
            return None
        window = tuple(WindowAxis(self.integer(1, min(n, 3)), 2) for n in x.array.dims)
        select = builder.build(
            "select", [x.array.with_dims(())] * 2, partial(builder.compare, "GE")
        )
        op = ops.SelectAndScatter(select, builder.combiner("add", x.array.dtype), window)
        return tame(make(op, x, self.pooled(x, window), builder.constant(x, 0)))

    def map(self, x: Instruction) -> Instruction | None:
        callee = builder.combiner(self.pick(["subtract", "maximum"]), x.array.dtype)
        return tame(make(ops.Map(callee), x, self.like(x, x.array)))

    def bits(self, x: Instruction) -> Instruction | None:
        rounded = make(ops.ReducePrecision(5, self.integer(0, 2)), tame(builder.convert(x, F32)))
        return builder.bitcast(rounded + 0, self.pick([F32, S32, U8]))

    def fourier(self, x: Instruction) -> Instruction | None:
        """The transform of two or four integers holds integers, so rounding makes it exact."""
        if not x.array.rank or x.array.dims[-1] not in (2, 4):
            return None
        parts = (tame(builder.convert(y, F32)) for y in (x, self.like(x, x.array)))
        z = apply("complex", *parts)
        spectrum = make(ops.Fft("FFT", x.array.dims[-1:]), z) * z
        return tame(apply("round-nearest-even", apply(self.pick(["real", "imag"]), spectrum)))

    def solve(self, x: Instruction) -> Instruction | None:
        """With a unit diagonal, a small system of integers has integers as its solution."""
        is_left, is_lower = self.pick([True, False]), self.pick([True, False])
        if x.array.rank < 2 or not 0 < (n := x.array.dims[-1 - is_left]) <= 4:
            return None
        op = ops.TriangularSolve(self.pick(["NO_TRANSPOSE", "TRANSPOSE"]), is_left, is_lower, True)
        a = self.like(x, Shape(F32, (*x.array.dims[:-2], n, n)))
        return tame(make(op, a, tame(builder.convert(x, F32))))

    def cholesky(self, x: Instruction) -> Instruction | None:
        """Of a product whose factor has a unit diagonal and integers below it."""
        if x.array.rank != 2 or not 0 < (n := x.array.dims[0]) <= 4:
            return None
        rows, columns = (builder.iota(x, (n, n), axis) for axis in range(2))
        below = _fitted(tame(builder.convert(x, F32)), Shape(F32, (n, n)))
        unit = builder.convert(builder.compare("EQ", rows, columns), F32)
        factor = builder.select(builder.compare("GT", rows, columns), below, unit)
        square = make(ops.Dot(F32, (), (1,), (), (1,)), factor, factor)
        return apply("round-nearest-even", make(ops.Cholesky(self.pick([True, False])), square)) + 0

    def random_bits(self, x: Instruction) -> Instruction | None:
        state = builder.convert(self.like(x, Shape(S32, (2,))), U64)
        shape = TupleShape((state.shape, x.array.with_dtype(self.pick([U8, U32]))))
        op = ops.RngBitGenerator(shape, self.pick(["rng_three_fry", "rng_philox"]))
        return builder.convert(builder.elements(make(op, state))[1] & 7, x.array.dtype)

    def scan(self, x: Instruction) -> Instruction | None:
        if not x.array.rank or not 0 < x.array.dims[axis := self.pick(range(x.array.rank))] <= 16:
            return None
        line = x.array.with_dims(x.array.dims[:axis] + x.array.dims[axis + 1 :])
        body = builder.build("step", [line, line], self.nested)
        op = ops.Scan(axis, 1, body, self.pick([True, False]))
        return self.pick(builder.elements(make(op, x, self.like(x, line))))

    def nested(self, *state: Instruction) -> list[Instruction]:
        """New values for some state, which may swap, repeat or stay as they are."""
        flat = [kind for kind in self.kinds if kind not in ("loop", "conditional", "call", "scan")]
        inner = Growth(self.random, state, [*flat, "binary"], is_entry=False)
        inner.grow(self.integer(1, 3))
        return [_fitted(self.pick(inner.values[::-1]), x.array) for x in state]

    def loop(self, x: Instruction) -> Instruction | None:
        state = x, self.like(x, x.array), self.pick(self.values)
        turns = self.pick([2, 3, 1, 0, 9, 14])  # The longer ones are unrolled, with a remainder.
        results = builder.repeat("loop", turns, lambda _, *s: self.nested(*s), *state)
        self.values += results[1:]
        return results[0]

    def conditional(self, x: Instruction) -> Instruction | None:
        selector = self.like(x, Shape(S32, ()))
        count = self.integer(2, 3)
        selector = (
            builder.convert(selector, PRED) if count == 2 and self.integer(0, 1) else selector
        )
        branches = tuple(
            builder.build("branch", [x.shape], lambda y: self.nested(y)[0]) for _ in range(count)
        )
        return make(ops.Conditional(branches), selector, *(self.like(x, x.array) for _ in branches))

    def call(self, x: Instruction) -> Instruction | None:
        return make(ops.Call(builder.build("callee", [x.shape], lambda y: self.nested(y)[0])), x)


def _fitted(x: Instruction, shape: Shape) -> Instruction:
    """`x` cut or padded to a shape."""
    if x.array.dims != shape.dims:
        line = builder.reshape(x, [x.array.size])
        x = builder.reshape(builder.pad_axis(line, 0, 0, shape.size - x.array.size), shape.dims)
    return x if x.array.dtype is shape.dtype else tame(builder.convert(x, shape.dtype))
