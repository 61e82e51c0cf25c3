"""Functions that add instructions to the computation of their operands.

>>> from xlapy.hlo.element_type import F32
>>> from xlapy.hlo.printer import print_computation
>>> double = build("double", [Shape(F32, (4,))], lambda x: apply("multiply", x, 2))
>>> print(print_computation(double))
double {
  parameter.0 = f32[4] parameter(0)
  constant.1 = f32[] constant(2)
  broadcast.2 = f32[4] broadcast(constant.1), dimensions={}
  ROOT multiply.3 = f32[4] multiply(parameter.0, broadcast.2)
}

A Python number or a scalar instruction is broadcast to fit the other operands.

XLA counterpart: XlaBuilder.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.hlo import ops
from xlapy.hlo.element_type import S32, ElementType
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.base import require
from xlapy.hlo.shape import AnyShape, Shape, TupleShape

Operand = Instruction | complex


def build(name: str, parameters: Iterable[AnyShape], function: Callable[..., Any]) -> Computation:
    """The computation that `function` makes from its parameters. It may return a sequence."""
    computation = Computation(name)
    result = function(*(computation.parameter(shape) for shape in parameters))
    is_single = isinstance(result, Instruction)
    computation.root = result if is_single else computation.add(ops.Tuple(), *result)
    return computation


def make(op: ops.Op, *operands: Instruction) -> Instruction:
    return operands[0].parent.add(op, *operands)


def constant(beside: Instruction, value: Any, dtype: ElementType | None = None) -> Instruction:
    """A constant in the computation of `beside`, of its type unless `dtype` is given."""
    with np.errstate(all="ignore"):
        array = np.array(value, (dtype or beside.array.dtype).numpy)
    return beside.parent.add(ops.Constant.of(array))


def full(beside: Instruction, shape: Shape, value: Any) -> Instruction:
    return broadcast(constant(beside, value, shape.dtype), shape.dims)


def iota(
    beside: Instruction, dims: Iterable[int], axis: int, dtype: ElementType = S32
) -> Instruction:
    shape = Shape(dtype, tuple(dims))
    return beside.parent.add(ops.Iota(shape, axis % shape.rank))


def _fitted(operands: Sequence[Operand], dims: Iterable[int] = ()) -> list[Instruction]:
    like = max((x for x in operands if isinstance(x, Instruction)), key=lambda x: x.array.rank)
    given = [x if isinstance(x, Instruction) else constant(like, x) for x in operands]
    return [x if x.array.rank else broadcast(x, like.array.dims or dims) for x in given]


def apply(opcode: str, *operands: Operand) -> Instruction:
    return make(ops.Elementwise(opcode), *_fitted(operands))


def compare(direction: str, x: Operand, y: Operand, order: str | None = None) -> Instruction:
    return make(ops.Compare(direction, order), *_fitted([x, y]))


def select(condition: Instruction, x: Operand, y: Operand) -> Instruction:
    choices = _fitted([x, y], condition.array.dims)
    return make(ops.Select(), _fitted([condition], choices[0].array.dims)[0], *choices)


def convert(x: Instruction, dtype: ElementType) -> Instruction:
    return x if x.array.dtype is dtype else make(ops.Convert(dtype), x)


def bitcast(x: Instruction, dtype: ElementType) -> Instruction:
    return x if x.array.dtype is dtype else make(ops.BitcastConvert(dtype), x)


def broadcast(x: Instruction, dims: Iterable[int], axes: Iterable[int] = ()) -> Instruction:
    op = ops.Broadcast(tuple(dims), tuple(axes))
    return x if op.axes == tuple(range(len(op.dims))) else make(op, x)


def reshape(x: Instruction, dims: Iterable[int]) -> Instruction:
    op = ops.Reshape(tuple(dims))
    return x if op.dims == x.array.dims else make(op, x)


def transpose(x: Instruction, permutation: Iterable[int]) -> Instruction:
    op = ops.Transpose(tuple(permutation))
    return x if op.permutation == tuple(range(x.array.rank)) else make(op, x)


def move_axis(x: Instruction, source: int, destination: int) -> Instruction:
    order = list(range(x.array.rank))
    order.insert(destination % len(order), order.pop(source))
    return transpose(x, order)


def slice_axis(x: Instruction, axis: int, start: int, limit: int, stride: int = 1) -> Instruction:
    ranges = [(0, size, 1) for size in x.array.dims]
    ranges[axis] = start, limit, stride
    return make(ops.Slice(tuple(ranges)), x)


def _starts(x: Instruction, axis: int, at: Instruction) -> list[Instruction]:
    return [at if a == axis % x.array.rank else constant(at, 0) for a in range(x.array.rank)]


def take(x: Instruction, axis: int, at: Instruction) -> Instruction:
    """`x` at one run-time position of an axis, without that axis."""
    sizes = list(x.array.dims)
    sizes[axis] = 1
    window = make(ops.DynamicSlice(tuple(sizes)), x, *_starts(x, axis, at))
    del sizes[axis]
    return reshape(window, sizes)


def put(x: Instruction, axis: int, at: Instruction, value: Instruction) -> Instruction:
    """`x` with `value` where `take` would read."""
    sizes = list(x.array.dims)
    sizes[axis] = 1
    return make(ops.DynamicUpdateSlice(), x, reshape(value, sizes), *_starts(x, axis, at))


def pad_axis(x: Instruction, axis: int, low: int, high: int, value: Operand = 0) -> Instruction:
    padding = [(0, 0, 0)] * x.array.rank
    padding[axis] = low, high, 0
    fill = value if isinstance(value, Instruction) else constant(x, value)
    return make(ops.Pad(tuple(padding)), x, fill) if low or high else x


def concatenate(parts: Sequence[Instruction], axis: int) -> Instruction:
    return make(ops.Concatenate(axis % parts[0].array.rank), *parts)


def elements(x: Instruction) -> list[Instruction]:
    """The elements of a tuple, or an array alone."""
    if not isinstance(x.shape, TupleShape):
        return [x]
    if isinstance(x.op, ops.Tuple):
        return list(x.operands)
    return [make(ops.GetTupleElement(index), x) for index in range(len(x.shape.elements))]


def one_or_tuple(parts: Sequence[Instruction]) -> Instruction:
    """The inverse of `elements`."""
    return parts[0] if len(parts) == 1 else make(ops.Tuple(), *parts)


def flatten(x: Instruction) -> list[Instruction]:
    """The arrays in nested tuples, depth first."""
    return [x] if isinstance(x.shape, Shape) else [y for e in elements(x) for y in flatten(e)]


def unflatten(
    computation: Computation, shape: AnyShape, arrays: Iterable[Instruction]
) -> Instruction:
    """Nests `arrays` in tuples, as `shape` nests its leaves."""
    remaining = iter(arrays)
    if isinstance(shape, Shape):
        return next(remaining)
    return computation.add(
        ops.Tuple(), *(unflatten(computation, e, remaining) for e in shape.elements)
    )


def apply_computation(scalar: Computation, *arrays: Instruction) -> list[Instruction]:
    """Inlines a computation on scalars so that it applies at every index of some arrays."""
    if not scalar.is_pointwise or scalar.callees:
        raise UnsupportedError(f"the scalar computation {scalar.name} must be elementwise")
    values = dict(zip(scalar.parameters, arrays, strict=True))
    for x in scalar.post_order():
        if x not in values:
            values[x] = arrays[0].parent.add_copy(x, *(values[y] for y in x.operands))
            if isinstance(x.op, ops.Constant):
                values[x] = broadcast(values[x], arrays[0].array.dims)
    return flatten(values[scalar.root])


def combiner(opcode: str, dtype: ElementType) -> Computation:
    return build(f"{opcode}_{dtype}", [Shape(dtype, ())] * 2, lambda x, y: apply(opcode, x, y))


def reduce(opcode: str, x: Instruction, axes: Iterable[int]) -> Instruction:
    """Reduces with a function that has an identity element, such as `add` or `maximum`."""
    dtype = x.array.dtype
    initial = constant(x, 0 if opcode == "add" else ops.reduction.identity_element(opcode, dtype))
    op = ops.Reduce(tuple(axis % x.array.rank for axis in axes), combiner(opcode, dtype))
    return make(op, x, initial)


def cumulative(opcode: str, x: Instruction, axis: int, *, backwards: bool = False) -> Instruction:
    """The running `add`, `maximum` or the like along an axis."""
    dtype, window = x.array.dtype, [ops.window.WindowAxis(1)] * x.array.rank
    window[axis] = ops.reduction.scan_windows(x.array.dims[axis])[backwards]
    neutral = constant(x, ops.reduction.identity_element(opcode, dtype))
    return make(ops.ReduceWindow(combiner(opcode, dtype), tuple(window)), x, neutral)


def repeat(
    name: str, count: int, step: Callable[..., Sequence[Instruction]], *state: Instruction
) -> list[Instruction]:
    """The state after `state = step(i, *state)` for each `i` below `count`, as a `while`."""
    require(count <= S32.limits[1], f"a {name} of {count} steps is too long; the limit is 2^31 - 1")
    start = make(ops.Tuple(), constant(state[0], 0, S32), *state)

    def body(carried: Instruction) -> list[Instruction]:
        i, *rest = elements(carried)
        return [apply("add", i, 1), *step(i, *rest)]

    condition = build(
        f"{name}_condition", [start.shape], lambda s: compare("LT", elements(s)[0], count)
    )
    return elements(make(ops.While(condition, build(name, [start.shape], body)), start))[1:]


def constant_value(x: Instruction) -> Any:
    """The scalar that fills `x`, if it is a constant or a broadcast of one; otherwise `None`."""
    while isinstance(x.op, ops.Broadcast | ops.Reshape):
        x = x.operands[0]
    return x.op.value.reshape(()) if isinstance(x.op, ops.Constant) and x.array.size == 1 else None
