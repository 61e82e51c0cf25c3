"""Hypothesis strategies for whole programs.

Floats hold small integers, and are clamped after any op that could make them large. So every
order of summation gives the same bits, and results can be compared exactly.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from hypothesis import strategies as st

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, make
from xlapy.hlo.element_type import BF16, F16, F32, F64, PRED, S4, S8, S32, S64, U8, ElementType
from xlapy.hlo.graph import Alias, Computation, Instruction, Module
from xlapy.hlo.ops.base import others
from xlapy.hlo.ops.reduction import identity_element, scan_windows
from xlapy.hlo.ops.window import WindowAxis
from xlapy.hlo.shape import Dims, Shape

T = TypeVar("T")

TYPES = st.sampled_from([F32, S32, F32, BF16, F16, F64, S8, U8, S4, S64])
SIZES = st.sampled_from([2, 3, 4, 8, 1, 5, 16, 33, 64, 130, 0])
MAX_ELEMENTS = 20_000

dims = st.lists(SIZES, max_size=3).map(tuple).filter(lambda d: math.prod(d) <= MAX_ELEMENTS // 4)


def tame(x: Instruction) -> Instruction:
    return (
        make(ops.Clamp(), builder.constant(x, -8), x, builder.constant(x, 8))
        if x.array.dtype.is_float
        else x
    )


class Growth:
    """Adds random instructions to a computation. Each method is one kind."""

    def __init__(self, draw: st.DrawFn, values: Iterable[Instruction], *, is_entry: bool) -> None:
        self.draw, self.values, self.is_entry = draw, list(values), is_entry

    def integer(self, low: int, high: int) -> int:
        return self.draw(st.integers(low, high))

    def pick(self, items: Iterable[T]) -> T:
        return self.draw(st.sampled_from(list(items)))

    def axes(self, x: Instruction) -> Dims:
        return tuple(a for a in range(x.array.rank) if self.draw(st.booleans()))

    def like(self, x: Instruction, shape: Shape) -> Instruction:
        """An earlier value of that shape, a new parameter, or a pattern."""
        earlier = [y for y in self.values if y.array.dims == shape.dims]
        if earlier and self.draw(st.booleans()):
            return tame(builder.convert(self.pick(earlier), shape.dtype))
        if self.is_entry and self.integer(0, 3):
            return x.parent.parameter(shape)
        pattern = apply("remainder", builder.iota(x, [shape.size], 0) * 5, 7)
        return builder.convert(builder.reshape(pattern, shape.dims), shape.dtype)

    def grow(self, steps: int, kinds: Sequence[str]) -> None:
        for _ in range(steps):
            x = self.values[-1 - self.integer(0, min(3, len(self.values) - 1))]
            y = getattr(self, self.pick(kinds))(x)
            if y is not None and y.array.size <= MAX_ELEMENTS:
                self.values.append(y)

    def binary(self, x: Instruction) -> Instruction | None:
        name = self.pick(["add", "multiply", "subtract", "maximum", "minimum"])
        return tame(
            apply(name, x, self.like(x, x.array) if self.integer(0, 3) else self.pick([0, 1, 2]))
        )

    def select(self, x: Instruction) -> Instruction | None:
        other = self.like(x, x.array)
        return builder.select(builder.compare(self.pick(["LT", "EQ", "GE"]), x, other), -x, other)

    def convert(self, x: Instruction) -> Instruction | None:
        return tame(builder.convert(x, self.draw(TYPES)))

    def transpose(self, x: Instruction) -> Instruction | None:
        return builder.transpose(x, self.draw(st.permutations(range(x.array.rank))))

    def reverse(self, x: Instruction) -> Instruction | None:
        return make(ops.Reverse(self.axes(x)), x)

    def reshape(self, x: Instruction) -> Instruction | None:
        new, rest = [], x.array.size
        for _ in range(self.integer(0, 2) if rest else 0):
            new.append(self.pick(n for n in range(1, min(rest, 70) + 1) if rest % n == 0))
            rest //= new[-1]
        return builder.reshape(x, self.draw(st.permutations([*new, rest])))

    def broadcast(self, x: Instruction) -> Instruction | None:
        axis, old = self.integer(0, x.array.rank), x.array.dims
        new = (*old[:axis], self.draw(SIZES), *old[axis:])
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
        return tame(builder.reduce(self.pick(["add", "maximum", "minimum"]), x, self.axes(x)))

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
        return WindowAxis(
            size,
            *(self.integer(*r) for r in ((1, 2), (0, 2), (0, 2))),
            self.pick([1, 1, 2]),
            self.pick([1, 1, 2]),
        )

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
        order = self.draw(st.permutations(range(x.array.rank)))
        shared = order[: self.integer(0, len(order))]
        batch = self.integer(0, max(0, len(shared) - 1))
        sizes = [x.array.dims[a] for a in shared] + [self.draw(SIZES)]
        places = self.draw(st.permutations(range(len(sizes))))
        if math.prod(sizes) > MAX_ELEMENTS:
            return None
        other = self.like(x, x.array.with_dims(sizes[places.index(n)] for n in range(len(sizes))))
        axes = shared[:batch], shared[batch:], places[:batch], places[batch:-1]
        return tame(make(ops.Dot(x.array.dtype, *map(tuple, axes)), x, other))

    def convolution(self, x: Instruction) -> Instruction | None:
        if x.array.rank < 2 or not x.array.size:
            return None
        labels = ops.contraction.DimensionLabels(
            *(tuple(self.draw(st.permutations(range(x.array.rank)))) for _ in range(3))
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

        start_axes = tuple(self.draw(st.permutations(having("collapsed", "moving window"))))
        sizes = tuple(
            self.integer(1, n) if "window" in role else 1
            for n, role in zip(x.array.dims, roles, strict=True)
        )
        batch = [x.array.dims[a] for a in having("batching")] + [self.pick([1, 3, 40])]
        vector_axis = self.integer(0, len(batch))
        indices_batching = tuple(n + (n >= vector_axis) for n in range(len(batch) - 1))
        rank = len(batch) + len(having("window", "moving window"))
        offsets = tuple(sorted(self.draw(st.permutations(range(rank)))[len(batch) :]))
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
        return (
            tame(make(op, x, indices, self.like(x, shape))) if shape.size <= MAX_ELEMENTS else None
        )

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

    def nested(self, *state: Instruction) -> list[Instruction]:
        """New values for some state, which may swap, repeat or stay as they are."""
        inner = Growth(self.draw, state, is_entry=False)
        inner.grow(self.integer(1, 3), FLAT)
        return [self.pick(y for y in inner.values[::-1] if y.shape == x.shape) for x in state]

    def loop(self, x: Instruction) -> Instruction | None:
        state = x, self.like(x, x.array), self.pick(self.values)
        results = builder.repeat("loop", self.integer(0, 3), lambda _, *s: self.nested(*s), *state)
        self.values += results[1:]
        return results[0]

    def conditional(self, x: Instruction) -> Instruction | None:
        selector = self.like(x, Shape(S32, ()))
        count = self.integer(2, 3)
        selector = (
            builder.convert(selector, PRED) if count == 2 and self.draw(st.booleans()) else selector
        )
        branches = tuple(
            builder.build("branch", [x.shape], lambda y: self.nested(y)[0]) for _ in range(count)
        )
        return make(ops.Conditional(branches), selector, *(self.like(x, x.array) for _ in branches))

    def call(self, x: Instruction) -> Instruction | None:
        return make(ops.Call(builder.build("callee", [x.shape], lambda y: self.nested(y)[0])), x)


MOVEMENT = [
    "transpose",
    "reshape",
    "broadcast",
    "slice",
    "pad",
    "concatenate",
    "reverse",
    "binary",
    "convert",
]
REDUCTIONS = [
    "normalise",
    "binary",
    "reduce",
    "transpose",
    "dot",
    "argmax",
    "pool",
    "cumulative",
    "reshape",
    "convolution",
]
INDEXED = ["gather", "scatter", "update", "dynamic_slice", "sort", "select", "binary"]
FLAT = [*MOVEMENT, *REDUCTIONS, *INDEXED]
CONTROL = ["loop", "conditional", "call", "update", "binary", "reverse", "scatter"]
FAMILIES = {
    "movement": MOVEMENT,
    "reductions": REDUCTIONS,
    "indexed": INDEXED,
    "control": CONTROL,
    "all": FLAT + CONTROL,
}


@st.composite
def programs(
    draw: st.DrawFn,
    kinds: Sequence[str] = FLAT + CONTROL,
    types: st.SearchStrategy[ElementType] = TYPES,
    steps: int = 7,
) -> tuple[Module, list[Any]]:
    """A module, which may donate some arguments, and its arguments."""
    entry = Computation("main")
    growth = Growth(draw, [entry.parameter(Shape(draw(types), draw(dims)))], is_entry=True)
    growth.grow(draw(st.integers(1, steps)), kinds)
    results = [growth.values[-1], *draw(st.lists(st.sampled_from(growth.values), max_size=2))]
    entry.root = entry.add(ops.Tuple(), *results)
    aliases = {}
    for position, result in enumerate(results):
        fitting = [n for n, x in enumerate(entry.parameters) if x.shape == result.shape]
        if fitting and draw(st.booleans()):
            number = draw(st.sampled_from(fitting))
            aliases[number] = Alias((position,), number, ())
    generator = np.random.default_rng(draw(st.integers(0, 9)))
    arguments = [
        generator.integers(-4, 8, x.shape.dims).astype(x.shape.dtype.numpy)
        for x in entry.parameters
    ]
    return Module("random", entry, tuple(aliases.values())), arguments
