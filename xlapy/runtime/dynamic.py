"""Calls a program with bounded dynamic shapes: pads its arguments, and cuts its results to size.

Both happen on the host, since the shape of a result is not known until the program has run.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import Shape, TupleShape, leaves, unflatten
from xlapy.runtime.array import as_numpy, put
from xlapy.runtime.executable import Executable


class DynamicExecutable(Executable):
    def __call__(self, *arguments: Any) -> Any:
        signature, arrays, sizes = self.program.visible, [], []
        shapes = leaves(TupleShape(signature.parameters))
        for position, (x, shape) in enumerate(zip(self._flatten(arguments), shapes, strict=True)):
            if shape.dynamic:
                x = self._within_bounds(as_numpy(x, self._name_of(position)), shape, position)
                sizes += [np.int32(x.shape[axis]) for axis in shape.dynamic]
                padded = np.zeros(shape.dims, x.dtype)
                padded[tuple(map(slice, x.shape))] = x
            arrays.append(padded if shape.dynamic else x)
        *flat, ok = self._run((*arrays, *sizes))
        if not np.asarray(ok):
            raise ArgumentError(
                "set-dimension-size was given a size that is negative or over its bound"
            )
        shapes = leaves(signature.result)
        results, counts = (
            flat[: len(shapes)],
            (int(np.asarray(size)) for size in flat[len(shapes) :]),
        )
        for position, shape in enumerate(shapes):
            if shape.dynamic:
                kept = [
                    slice(next(counts) if axis in shape.dynamic else None)
                    for axis in range(shape.rank)
                ]
                results[position] = put(np.asarray(results[position])[*kept], ok._form.memory)
        return unflatten(signature.result, iter(results))

    def _within_bounds(self, x: Any, shape: Shape, position: int) -> Any:
        fits = x.ndim == shape.rank and all(
            size <= bound if axis in shape.dynamic else size == bound
            for axis, (size, bound) in enumerate(zip(x.shape, shape.dims, strict=True))
        )
        if not fits or x.dtype != shape.dtype.numpy:
            given = Shape(BY_NUMPY[x.dtype], x.shape)
            raise ArgumentError(
                f"{self._name_of(position)} must be within the bounds {shape}, but it is {given}"
            )
        return x
