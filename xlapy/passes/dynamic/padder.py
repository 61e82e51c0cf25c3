"""Makes a module with bounded dynamic shapes static.

    (f32[<=8] x) -> f32[<=8]    becomes    (f32[8] x, s32[] size) -> (f32[8], s32[] size, pred[] ok)

The new entry takes every array of the arguments and then their sizes. It returns likewise, and
last whether each `set-dimension-size` was within its bound.

XLA counterpart: DynamicPadder.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, elements
from xlapy.hlo.element_type import PRED, S32
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.shape import AnyShape, Shape, TupleShape, leaves, unflatten, with_leaves
from xlapy.passes.dynamic.sizes import Padded, pad_op

Value = Any  # A `Padded`, or a list of values for a tuple.


def is_dynamic(module: Module) -> bool:
    return any(
        isinstance(x.op, ops.GetDimensionSize | ops.SetDimensionSize)
        or any(s.dynamic for s in leaves(x.shape))
        for x in module.instructions()
    )


def _arrays(value: Value) -> list[Padded]:
    return [value] if isinstance(value, Padded) else [y for item in value for y in _arrays(item)]


def _shape_with(shape: AnyShape, *values: Value) -> AnyShape:
    """`shape`, also dynamic wherever one of the values is."""
    rows = zip(leaves(shape), *map(_arrays, values), strict=True)
    axes = ((leaf, {*leaf.dynamic}.union(*(y.sizes for y in arrays))) for leaf, *arrays in rows)
    return with_leaves(
        shape, (replace(leaf, dynamic=tuple(sorted(dynamic))) for leaf, dynamic in axes)
    )


def _flat_shapes(shape: AnyShape) -> list[Shape]:
    arrays = leaves(shape)
    return [replace(x, dynamic=()) for x in arrays] + [
        Shape(S32, ()) for x in arrays for _ in x.dynamic
    ]


def _flatten(value: Value, shape: AnyShape, ok: Instruction) -> Instruction:
    """A tuple of the arrays, their sizes and `ok`."""
    pairs, zero = (
        list(zip(_arrays(value), leaves(shape), strict=True)),
        builder.constant(ok, 0, S32),
    )
    sizes = [zero + y.size(axis) for y, leaf in pairs for axis in leaf.dynamic]
    return builder.make(ops.Tuple(), *(y.array for y, _ in pairs), *sizes, ok)


def _unflatten(flat: Iterable[Instruction], shape: AnyShape) -> Value:
    remaining: Iterator[Instruction] = iter(flat)
    arrays = [(next(remaining), leaf) for leaf in leaves(shape)]
    return unflatten(
        shape, iter([Padded(x, {a: next(remaining) for a in leaf.dynamic}) for x, leaf in arrays])
    )


def pad_dynamic_shapes(module: Module) -> AnyShape:
    """Changes the module, and returns its old result's shape, with the axes that are dynamic."""
    old, entry = module.entry, Computation(module.entry.name)
    parameters = TupleShape(tuple(x.shape for x in old.parameters))
    padder = _Padder(entry, entry.add(ops.Constant.of(True)))
    result = padder.expand(
        old, _unflatten(map(entry.parameter, _flat_shapes(parameters)), parameters)
    )
    shape = _shape_with(old.root.shape, result)
    entry.root = _flatten(result, shape, padder.ok)
    module.entry, module.aliases, module.entry_layout = entry, (), None
    return shape


class _Padder:
    def __init__(self, computation: Computation, ok: Instruction) -> None:
        self.computation, self.ok = computation, ok

    @staticmethod
    def called(old: Computation, shape: AnyShape) -> tuple[_Padder, Value]:
        """Starts a new form of `old`, which takes its one parameter flattened."""
        new = Computation(old.name)
        *flat, ok = elements(new.parameter(TupleShape((*_flat_shapes(shape), Shape(PRED, ())))))
        padder = _Padder(new, ok)
        return padder, padder.expand(old, [_unflatten(flat, shape)])

    def finish(self, value: Value, shape: AnyShape) -> Computation:
        self.computation.root = _flatten(value, shape, self.ok)
        return self.computation

    def call(self, op: ops.Op, operands: list[Instruction], shape: AnyShape) -> Value:
        *flat, self.ok = elements(self.computation.add(op, *operands))
        return _unflatten(flat, shape)

    def expand(self, old: Computation, arguments: Iterable[Value]) -> Value:
        values = dict(zip(old.parameters, arguments, strict=True))
        for x in old.post_order():
            if x not in values:
                values[x] = self.expand_op(x, [values[y] for y in x.operands])
                for y in _arrays(values[x]):
                    y.array.inherit(x.origin)
        return values[old.root]

    def expand_op(self, x: Instruction, operands: list[Value]) -> Value:
        match x.op:
            case ops.Tuple():
                return operands
            case ops.GetTupleElement(index):
                return operands[0][index]
            case ops.OptimizationBarrier() | ops.AddDependency():
                return operands[0]
            case ops.Call(callee):
                return self.expand(callee, operands)
            case ops.While():
                return self.expand_while(x.op, x.shape, operands[0])
            case ops.Conditional(branches):
                shapes = [
                    _shape_with(y.shape, value)
                    for y, value in zip(x.operands[1:], operands[1:], strict=True)
                ]
                started = list(map(self.called, branches, shapes))
                shape = _shape_with(x.shape, *(value for _, value in started))
                op = ops.Conditional(
                    tuple(padder.finish(value, shape) for padder, value in started)
                )
                flat = (
                    _flatten(value, s, self.ok)
                    for value, s in zip(operands[1:], shapes, strict=True)
                )
                return self.call(op, [operands[0].array, *flat], shape)
            case ops.GetDimensionSize(axis):
                return Padded(builder.constant(self.ok, 0, S32) + operands[0].size(axis), {})
            case ops.SetDimensionSize(axis):
                size = apply("minimum", apply("maximum", operands[1].array, 0), x.array.dims[axis])
                self.ok &= compare("EQ", size, operands[1].array)
                return Padded(operands[0].array, operands[0].sizes | {axis: size})
        if any(y.sizes for y in operands):
            result, sizes = pad_op(x, operands)
        else:
            result, sizes = self.computation.add_copy(x, *(y.array for y in operands)), {}
        return unflatten(x.shape, (Padded(y, sizes) for y in builder.flatten(result)))

    def expand_while(self, op: ops.While, shape: AnyShape, state: Value) -> Value:
        shape = _shape_with(shape, state)
        while True:  # The body may make more of the state dynamic.
            padder, result = self.called(op.body, shape)
            if repr(wider := _shape_with(shape, result)) == repr(shape):
                break
            shape = wider
        tester, predicate = self.called(op.condition, shape)
        tester.computation.root = predicate.array
        loop = ops.While(tester.computation, padder.finish(result, shape))
        return self.call(loop, [_flatten(state, shape, self.ok)], shape)
