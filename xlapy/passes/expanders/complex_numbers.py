"""Replaces each complex array by two real ones, so that no kernel knows of complex numbers.

    c = c64[4] multiply(a, b)    ->    c.real = a.real * b.real - a.imag * b.imag;  c.imag = ...

In a tuple or a loop's state the two make a pair. Only the entry's arguments and results keep their
parts side by side in memory.

XLA counterpart: none; its emitters carry complex values.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import compare, make
from xlapy.hlo.element_type import PRED
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.shape import AnyShape, Shape, TupleShape, leaves, with_leaves
from xlapy.passes.expanders.complex_functions import FUNCTIONS, Complex, precedes
from xlapy.passes.expanders.structure import reinterpret

Value = Instruction | Complex


def _is_complex(shape: AnyShape) -> bool:
    return any(leaf.dtype.kind == "complex" for leaf in leaves(shape))


def _in_pairs(shape: AnyShape) -> AnyShape:
    def pair(leaf: Shape) -> AnyShape:
        return (
            TupleShape((leaf.with_dtype(leaf.dtype.real_type),) * 2) if _is_complex(leaf) else leaf
        )

    return with_leaves(shape, map(pair, leaves(shape)))


def _packed(value: Value) -> Instruction:
    return make(ops.Tuple(), *value) if isinstance(value, Complex) else value


def _unpacked(x: Instruction, shape: AnyShape) -> Value:
    return Complex(*builder.elements(x)) if isinstance(shape, Shape) and _is_complex(shape) else x


def _parts(value: Value) -> list[Instruction]:
    return list(value) if isinstance(value, Complex) else [value]


def _from_memory(x: Instruction) -> Complex:
    dims = x.array.dims
    pairs = reinterpret(x, Shape(x.array.dtype.real_type, (*dims, 2)))
    return Complex(
        *(builder.reshape(builder.slice_axis(pairs, -1, n, n + 1), dims) for n in (0, 1))
    )


def _to_memory(z: Complex, shape: Shape) -> Instruction:
    pairs = builder.concatenate([builder.reshape(part, (*shape.dims, 1)) for part in z], -1)
    return reinterpret(pairs, shape)


def expand_complex_numbers(module: Module) -> None:
    if not any(_is_complex(x.shape) for x in module.instructions()):
        return
    old, entry = module.entry, Computation(module.entry.name)
    arguments = []
    for x in old.parameters:
        arrays = builder.flatten(entry.parameter(x.shape, x.name))
        parts = [
            part for y in arrays for part in (_from_memory(y) if _is_complex(y.shape) else [y])
        ]
        arguments.append(builder.unflatten(entry, _in_pairs(x.shape), parts))
    results = iter(builder.flatten(_Expander().expand_into(entry, old, arguments)))
    stored = (
        _to_memory(Complex(next(results), next(results)), shape)
        if _is_complex(shape)
        else next(results)
        for shape in leaves(old.root.shape)
    )
    entry.root, module.entry = builder.unflatten(entry, old.root.shape, stored), entry


class _Expander:
    def __init__(self) -> None:
        self.callee = cache(self._callee)

    def _callee(self, old: Computation) -> Computation:
        new = Computation(old.name)
        new.root = self.expand_into(
            new, old, [new.parameter(_in_pairs(x.shape), x.name) for x in old.parameters]
        )
        return new

    def scalar_function(self, old: Computation, *, is_comparator: bool) -> Computation:
        """A combiner or comparator whose op takes each part as an operand of its own."""
        new, shapes = Computation(old.name), [_in_pairs(x.shape) for x in old.parameters]
        if is_comparator:  # It takes a left and a right element of each operand in turn.
            pairs = [
                [(new.parameter(leaf), new.parameter(leaf)) for leaf in leaves(shape)]
                for shape in shapes[::2]
            ]
            scalars = [[pair[side] for pair in parts] for parts in pairs for side in (0, 1)]
        else:
            scalars = [[new.parameter(leaf) for leaf in leaves(shape)] for shape in shapes]
        arguments = [builder.unflatten(new, *pair) for pair in zip(shapes, scalars, strict=True)]
        new.root = builder.one_or_tuple(builder.flatten(self.expand_into(new, old, arguments)))
        return new

    def expand_into(
        self, new: Computation, old: Computation, arguments: list[Instruction]
    ) -> Instruction:
        values = {x: _unpacked(y, x.shape) for x, y in zip(old.parameters, arguments, strict=True)}
        for x in old.post_order():
            if x not in values:
                values[x] = self.expand(new, x, [values[y] for y in x.operands])
                for part in _parts(values[x]):
                    part.inherit(x.origin)
        return _packed(values[old.root])

    def expand(self, new: Computation, x: Instruction, operands: list[Any]) -> Value:
        op = x.op
        if op.takes_tuples:
            return _unpacked(
                new.add_copy(x, *map(_packed, operands), op=op.map_computations(self.callee)),
                x.shape,
            )
        if isinstance(op, ops.Reduction | ops.Scatter | ops.Sort):
            op = op.map_computations(
                lambda c: self.scalar_function(c, is_comparator=isinstance(x.op, ops.Sort))
            )
            results = builder.elements(
                new.add_copy(x, *(y for z in operands for y in _parts(z)), op=op)
            )
            return _unpacked(builder.unflatten(new, _in_pairs(x.shape), results), x.shape)
        if not any(_is_complex(y.shape) for y in (x, *x.operands)):
            return new.add_copy(x, *operands)
        match op:
            case ops.Constant():
                return Complex(
                    *(new.add(ops.Constant.of(part)) for part in (op.value.real, op.value.imag))
                )
            case ops.Iota(shape):
                return _promoted(
                    new.add(replace(op, shape=shape.with_dtype(shape.dtype.real_type))), x
                )
            case ops.Elementwise(name) if name in FUNCTIONS:
                return FUNCTIONS[name](*operands)
            case ops.Clamp():
                return FUNCTIONS["minimum"](
                    FUNCTIONS["maximum"](operands[1], operands[0]), operands[2]
                )
            case ops.Compare(direction):
                return _compare(direction, *operands)
            case ops.Convert(dtype) if dtype is PRED:
                return compare("NE", operands[0].real, 0) | compare("NE", operands[0].imag, 0)
            case ops.Convert(dtype):
                return (
                    _promoted(operands[0], x)
                    if _is_complex(x.shape)
                    else builder.convert(operands[0].real, dtype)
                )
            case ops.Bitcast():
                (y,) = operands
                stored = reinterpret(
                    _to_memory(y, x.operands[0].array) if isinstance(y, Complex) else y, x.array
                )
                return _from_memory(stored) if _is_complex(x.shape) else stored
            case ops.Dot() | ops.Convolution():
                real, ((a, b), (c, d)) = (
                    replace(op, dtype=op.dtype.real_type),
                    (_promoted(z, x) for z in operands),
                )
                return Complex(
                    make(real, a, c) - make(real, b, d), make(real, a, d) + make(real, b, c)
                )
        # What is left only moves elements, or is linear in them.
        sides = ([z[side] if isinstance(z, Complex) else z for z in operands] for side in (0, 1))
        return Complex(*(new.add_copy(x, *side) for side in sides))


def _promoted(value: Value, like: Instruction) -> Complex:
    parts = [builder.convert(part, like.array.dtype.real_type) for part in _parts(value)]
    return Complex(parts[0], parts[1] if parts[1:] else builder.full(parts[0], parts[0].array, 0))


def _compare(direction: str, z: Complex, w: Complex) -> Instruction:
    equal = compare("EQ", z.real, w.real) & compare("EQ", z.imag, w.imag)
    if direction in ("EQ", "NE"):
        return equal if direction == "EQ" else ~equal
    strictly = precedes(z, w) if direction.startswith("L") else precedes(w, z)
    return strictly | equal if direction.endswith("E") else strictly
