"""2:4 sparsity: of each four neighbours along the last axis, two are stored.

    values   = [a, b]                   the two that are kept
    metadata = 0b...11_01               their positions, two bits each, lowest first
    dense    = [0, a, 0, b]

One u16 of metadata covers 16 elements, which is the form that sparse tensor cores read.

XLA counterpart: the SparsityDescriptor that `dot` once had.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xlapy.hlo.element_type import U16
from xlapy.hlo.ops.base import Array, Maps, require
from xlapy.hlo.ops.control import CustomCall
from xlapy.hlo.shape import AnyShape, Shape
from xlapy.indexing import IndexingMap
from xlapy.indexing.indexing_map import numbered

TARGET = "xlapy.densify"


@dataclass(frozen=True)
class Densify(CustomCall):
    """The dense array. It is an op of its own so that a dot can read the values in its place."""

    @staticmethod
    def of(values: Shape) -> Densify:
        return Densify(values.with_dims((*values.dims[:-1], 2 * values.dims[-1])), TARGET)

    def infer(self, values: AnyShape, metadata: AnyShape) -> AnyShape:  # type: ignore[override]
        assert isinstance(values, Shape)
        wanted = Shape(U16, (*values.dims[:-1], values.dims[-1] // 8))
        fits = metadata == wanted and values.dims[-1] % 8 == 0
        require(fits, f"{values} needs a multiple of 8 values a row, and metadata {wanted}")
        return self.shape

    def evaluate(self, values: Array, metadata: Array) -> Array:
        positions = (metadata[..., None] >> np.arange(0, 16, 2) & 3).reshape(-1, 2)
        pairs, groups = values.reshape(-1, 2), np.zeros((values.size // 2, 4), values.dtype)
        for member in 1, 0:
            groups[np.arange(len(groups)), positions[:, member]] = pairs[:, member]
        return groups.reshape(*values.shape[:-1], 2 * values.shape[-1])

    def operand_maps(self, result: Shape, values: Shape, metadata: Shape) -> Maps:
        *rows, k = index = numbered("d", result.dims)
        (member,) = numbered("s", [2])
        return (
            IndexingMap(index, (*rows, k // 4 * 2 + member), (member,)),
            IndexingMap(index, (*rows, k // 16)),
        )
