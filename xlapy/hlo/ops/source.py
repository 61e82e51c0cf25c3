"""Ops without operands: parameters, constants and iota."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from xlapy.hlo.attributes import INTEGER
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.ops.base import Array, Maps, Op, attribute, declared, require_axes
from xlapy.hlo.ops.conversion import Convert
from xlapy.hlo.shape import AnyShape, Shape


@dataclass(frozen=True)
class Parameter(Op, opcode="parameter"):
    number: int
    shape: AnyShape

    hints = ("parameter_replication",)

    def infer(self) -> AnyShape:
        return self.shape


@dataclass(frozen=True)
class Constant(Op, opcode="constant"):
    """Holds bytes, so that 0.0 differs from -0.0 and a NaN equals itself."""

    shape: Shape
    data: bytes

    @staticmethod
    def of(value: Any) -> Constant:
        array = np.asarray(value)
        return Constant(Shape(BY_NUMPY[array.dtype], array.shape), array.tobytes())

    @property
    def value(self) -> Array:
        return np.frombuffer(self.data, self.shape.dtype.numpy).reshape(self.shape.dims)

    def infer(self) -> Shape:
        return self.shape

    def evaluate(self) -> Array:
        return self.value

    def operand_maps(self, result: Shape) -> Maps:
        return ()


@dataclass(frozen=True)
class Iota(Op, opcode="iota"):
    """Each element is its own position along `axis`."""

    shape: Shape = declared()
    axis: int = attribute("iota_dimension", INTEGER)

    def infer(self) -> Shape:
        require_axes([self.axis], self.shape.rank, "iota_dimension")
        return self.shape

    def evaluate(self) -> Array:
        line = Convert(self.shape.dtype).evaluate(np.arange(self.shape.dims[self.axis]))
        trailing = (1,) * (self.shape.rank - self.axis - 1)
        return np.broadcast_to(line.reshape(line.shape + trailing), self.shape.dims)

    def operand_maps(self, result: Shape) -> Maps:
        return ()
