"""The sliding window of a convolution or a pooling op.

>>> (axis,) = WINDOW.parse("{size=3 stride=2 pad=1_1}")
>>> axis.result_size(10)
5

XLA counterpart: Window and window_util.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xlapy.hlo.attributes import Codec
from xlapy.hlo.ops.base import Array, require
from xlapy.hlo.ops.movement import Pad, padded_size
from xlapy.indexing import Constraint, Expression, Interval


class WindowAxis(NamedTuple):
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: int = 0

    @property
    def padding(self) -> tuple[int, int, int]:
        return self.low, self.high, self.base_dilation - 1

    def result_size(self, size: int) -> int:
        steps = self.stride, self.base_dilation, self.window_dilation
        require(min(steps) > 0 <= self.size, "window strides and dilations must be positive")
        extent = padded_size(self.size, 0, 0, self.window_dilation - 1)
        padded = padded_size(size, *self.padding)
        return max(0, (padded - extent) // self.stride + 1) if padded else 0

    def source(
        self, position: Expression, tap: Expression, size: int
    ) -> tuple[Expression, list[Constraint]]:
        """Where one tap of the window at `position` reads, and when that is not padding."""
        at = position * self.stride + tap * self.window_dilation - self.low
        inside = Constraint(at, Interval(0, (size - 1) * self.base_dilation))
        on_element = Constraint(at % self.base_dilation, Interval(0, 0))
        index = at // self.base_dilation if self.base_dilation > 1 else at
        return index, [c for c in (inside, on_element) if not c.always_holds]


Window = tuple[WindowAxis, ...]


def taps(
    x: Array, window: Sequence[WindowAxis], fill: Array
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each position in the window, the element that every window has there."""
    counts = [axis.result_size(size) for axis, size in zip(window, x.shape, strict=True)]
    if 0 in counts:
        return
    padded = Pad(tuple(axis.padding for axis in window)).evaluate(x, fill)
    for tap in np.ndindex(*(axis.size for axis in window)):
        starts = [t * axis.window_dilation for t, axis in zip(tap, window, strict=True)]
        ranges = zip(starts, counts, window, strict=True)
        slices = tuple(slice(s, s + n * a.stride, a.stride) for s, n, a in ranges)
        yield tap, np.asarray(padded[slices])


_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


def _parse(text: str) -> Window:
    parts = dict(part.split("=") for part in text.removeprefix("{").removesuffix("}").split())
    if parts and ("size" not in parts or not parts.keys() <= _FIELDS.keys()):
        raise ValueError(text)
    return tuple(
        WindowAxis(
            **{
                name: int(number)
                for key, entry in zip(parts, entries, strict=True)
                for name, number in zip(_FIELDS[key], entry.split("_"), strict=True)
            }
        )
        for entries in zip(*(value.split("x") for value in parts.values()), strict=True)
    )


def _format(window: Window) -> str:
    def spell(axis: WindowAxis, key: str) -> str:
        return "_".join(str(getattr(axis, name)) for name in _FIELDS[key])

    plain = WindowAxis(size=-1)
    keys = [key for key in _FIELDS if any(spell(a, key) != spell(plain, key) for a in window)]
    return "{" + " ".join(f"{key}={'x'.join(spell(a, key) for a in window)}" for key in keys) + "}"


WINDOW = Codec(_parse, _format)
