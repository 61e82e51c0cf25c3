"""`x[key]` and `x[key] = value`, and the functions that take or put by position.

A key is split in two. Its slices make a view (slicing.py), and its arrays then gather from that
view or scatter into it:

    x[1:, rows, columns]    ->    gather(slice(x), stack([rows, columns], -1))
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from xlapy.frontend import graphs
from xlapy.frontend.dispatch import data_dependent, registers
from xlapy.frontend.functions.base import (
    Value,
    along,
    check,
    common_dims,
    element_type,
    holds_tracer,
    implements,
    iota,
    lift,
    make,
    part,
    require_traced,
    spread,
)
from xlapy.frontend.functions.selection import Selection, assign_masked
from xlapy.frontend.functions.slicing import index_type, position, window_of
from xlapy.frontend.functions.ufuncs import compute
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder, ops
from xlapy.hlo.ops.base import others
from xlapy.hlo.shape import Shape


def _item(item: Any) -> Any:
    """`None`, `...`, a slice, a NumPy array or a tracer."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if holds_tracer(item):
        return lift(item)
    array = np.asarray(item, None if np.size(item) or isinstance(item, np.ndarray) else int)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must hold integers or booleans, not {array.dtype}")
    return array


def _is_mask(item: Any) -> bool:
    return bool(getattr(item, "dtype", None) == np.bool_)


def _is_array(item: Any) -> bool:
    return hasattr(item, "dtype")


def _items(x: Tracer, key: Any) -> list[Any]:
    """The key with whole slices for the axes that it leaves out. An ellipsis stays, empty."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not ... for i in items)
    ellipses = [number for number, item in enumerate(items) if item is ...]
    if used > x.ndim or len(ellipses) > 1:
        raise IndexError("too many indices" if used > x.ndim else "more than one ellipsis")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * (x.ndim - used), *items[at:]]


class Places(NamedTuple):
    """The elements that arrays of positions pick."""

    gather: ops.Gather
    indices: Any
    are_distinct: bool

    def read(self, x: Value) -> Any:
        return make(self.gather, x, self.indices)

    def shape(self, x: Tracer) -> Shape:
        return self.gather.infer(x.instruction.array, self.indices.instruction.array)

    def combine(self, x: Tracer, updates: Value, opcode: str) -> Any:
        combiner = builder.combiner(opcode, element_type(x.dtype))
        op = graphs.scatter_of(self.gather, combiner, unique=self.are_distinct)
        return make(op, x, self.indices, Tracer(spread(updates, self.shape(x).dims)))

    def write(self, x: Tracer, value: Value) -> Any:
        updates = Tracer(fitted(value, x, self.shape(x).dims))
        if not updates.size:
            return x
        op = graphs.scatter_of(self.gather, graphs.overwrite(element_type(x.dtype)), unique=True)
        indices = self.indices if self.are_distinct else self._last_of_each(x)
        return make(op, x, indices, updates)

    def _last_of_each(self, x: Tracer) -> Any:
        """Of updates to one place NumPy keeps the last. The others are sent out of range."""
        gather, dims = self.gather, self.indices.shape[:-1]
        axes = sorted(gather.start_axes + gather.batching)
        starts, batching = (
            tuple(map(axes.index, own)) for own in (gather.start_axes, gather.batching)
        )
        single = ops.Gather(
            (), starts, starts, len(dims), (1,) * len(axes), batching, gather.indices_batching
        )
        places = Places(single, self.indices, are_distinct=False)
        turn = iota([math.prod(dims)], 0, index_type(math.prod(dims))).reshape(dims)
        nobody: Any = np.full_like(turn, -1, shape=[x.shape[axis] for axis in axes])
        is_last = places.read(places.combine(nobody, turn, "maximum")) == turn
        return np.where(is_last[..., None], self.indices, -1)


def _places(x: Tracer, positions: dict[int, Any], first: int) -> Places:
    """`positions` has an array for some axes. Their common shape goes at `first` in the result."""
    arrays = [lift(p, index_type(max(x.shape))) for p in positions.values()]
    dims, axes = common_dims(*arrays), tuple(positions)
    offsets = others(range(first, first + len(dims)), x.ndim - len(axes) + len(dims))
    sizes = tuple(min(size, 1) if axis in axes else size for axis, size in enumerate(x.shape))
    are_distinct = math.prod(dims) < 2
    if not holds_tracer(list(positions.values())) and not are_distinct:
        flat = np.ravel_multi_index(tuple(positions.values()), [x.shape[axis] for axis in axes])
        are_distinct = np.unique(flat).size == np.size(flat)
    indices = np.stack([np.broadcast_to(p, dims) for p in arrays], -1)
    return Places(ops.Gather(tuple(offsets), axes, axes, len(dims), sizes), indices, are_distinct)


def _split(x: Tracer, items: list[Any]) -> tuple[Any, Places | None]:
    """The view that a key's slices make, and what its arrays pick from that."""
    if not any(_is_array(item) and (item.ndim or _is_mask(item)) for item in items):
        window = window_of([item for item in items if item is not ...], x.shape)
        return x.view_by(window.read, window.write), None
    basic: list[Any] = []
    positions, sizes = {}, iter(x.shape)
    for item in items:
        if _is_mask(item):
            _require_shape(item, tuple(next(sizes) for _ in range(item.ndim)))
            for found in np.nonzero(np.atleast_1d(item)):
                positions[len(basic)] = found
                basic.append(slice(None) if item.ndim else None)
        elif _is_array(item):
            positions[len(basic)] = position(item, next(sizes))
            basic.append(slice(None))
        elif item is not ...:
            basic.append(item)
            if item is not None:
                next(sizes)
    numbers = [number for number, item in enumerate(items) if _is_array(item)]
    are_adjacent = numbers[-1] - numbers[0] < len(numbers)
    view, _ = _split(x, basic)
    return view, _places(view, positions, min(positions) if are_adjacent else 0)


def _require_shape(mask: Value, dims: tuple[int, ...]) -> None:
    if mask.shape != dims:
        raise IndexError(f"a mask of shape {mask.shape} does not match axes of sizes {dims}")


def _masked(x: Tracer, items: list[Any]) -> Selection | None:
    """What a key with a traced mask selects."""
    masks = [n for n, item in enumerate(items) if isinstance(item, Tracer) and _is_mask(item)]
    if not masks:
        return None
    if sum(map(_is_array, items)) > 1:
        raise data_dependent("the result of a traced mask among other integer indices")
    mask, before, after = items[masks[0]], items[: masks[0]], items[masks[0] + 1 :]
    view, _ = _split(x, [*before, *[slice(None)] * mask.ndim, *after])
    axis = sum(item is not ... for item in before)
    _require_shape(mask, view.shape[axis : axis + mask.ndim])
    return Selection(view, lift(mask), axis)


@registers(operator.getitem)
def getitem(x: Tracer, key: Any) -> Any:
    items = _items(x, key)
    if (selection := _masked(x, items)) is not None:
        return selection.copy()
    view, places = _split(x, items)
    if places:
        return places.read(view)
    is_element = not view.shape and not any(item is ... for item in items)
    # To NumPy an array without dimensions is an array of positions, and so asks for a copy.
    parts = key if isinstance(key, tuple) else (key,)
    copies = any(type(i) is np.ndarray or not getattr(i, "is_scalar", True) for i in parts)
    return Tracer(view.instruction) if is_element or copies else view


def fitted(value: Value, x: Tracer, dims: tuple[int, ...]) -> Any:
    """The right side of an assignment, which may have extra leading axes of size 1."""
    value = lift(value, x.dtype)
    while value.ndim > len(dims) and value.shape[0] == 1:
        value = value[0]
    return spread(value, dims)


@registers(operator.setitem)
def setitem(x: Tracer, key: Any, value: Value) -> None:
    items = _items(x, key)
    if x.is_scalar:
        raise TypeError("a scalar cannot be written")
    if (
        not isinstance(value, Selection)
        and not lift(value).ndim
        and sum(map(_is_array, items)) == 1
    ):
        items = [lift(item) if _is_mask(item) else item for item in items]  # No scatter is needed.
    if (selection := _masked(x, items)) is not None:
        return assign_masked(selection, value)
    view, places = _split(x, items)
    if places:
        view.assign(places.write(view, value).instruction)
    elif not (isinstance(value, Tracer) and _is_write_back(view, value)):
        view.assign(fitted(value, x, view.shape))
    return None


def _is_write_back(view: Tracer, value: Tracer) -> bool:
    """`x[key] += y` ends by assigning a view to itself, which changes nothing."""
    return view.is_writable and graphs.is_same_value(view.instruction, value.instruction)


_SCATTERS = {np.add: "add", np.multiply: "multiply", np.maximum: "maximum", np.minimum: "minimum"}


@registers(np.ufunc.at)
def at(ufunc: np.ufunc, x: Tracer, key: Any, value: Value) -> None:
    if ufunc is np.subtract:
        return at(np.add, x, key, -lift(value, np.result_type(x, value)))
    require_traced(x)
    if ufunc not in _SCATTERS or not np.can_cast(np.result_type(x, value), x.dtype, "same_kind"):
        raise TypeError(
            "xlapy traces add, subtract, multiply, maximum and minimum, within one kind"
        )
    view, places = _split(x, _items(x, key))
    value = lift(value, x.dtype)
    new = (
        places.combine(view, value, _SCATTERS[ufunc])
        if places
        else compute(ufunc, [view, value])[0]
    )
    view.assign(new.instruction)
    return None


def gather(x: Value, positions: Value, axis: int = 0) -> Any:
    """`take`, for positions that are known to be in range."""
    return _places(x, {axis: positions}, axis).read(x)


@implements(np.take)
def take(a: Value, indices: Value, axis: int | None = None, *, mode: str = "raise") -> Any:
    (a, axis), indices = along(a, axis), _item(indices)
    indices = indices.astype(int) if _is_mask(indices) else indices
    if mode == "raise":
        return part(a, axis, indices)
    wide, size = indices.astype(int), a.shape[axis]
    return gather(a, {"wrap": wide % size, "clip": np.clip(wide, 0, size - 1)}[mode], axis)


def _along_axis(x: Value, indices: Value, axis: int) -> Places:
    """The other axes are batch axes of the gather, which lets later passes see their order."""
    if np.ndim(indices) != x.ndim:
        raise ValueError("the indices must have as many dimensions as the array")
    at = lift(position(_item(indices), x.shape[axis]), index_type(x.shape[axis]))
    dims = (*x.shape[:axis], at.shape[axis], *x.shape[axis + 1 :])
    rest, sizes = tuple(others([axis], x.ndim)), tuple(min(size, 1) for size in x.shape)
    op = ops.Gather((), (axis,), (axis,), x.ndim, sizes, rest, rest)
    return Places(op, np.broadcast_to(at, dims)[..., None], are_distinct=dims[axis] < 2)


@implements(np.take_along_axis)
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Any:
    x, axis = along(arr, axis)
    pairs = enumerate(zip(x.shape, np.shape(indices), strict=True))
    x = np.broadcast_to(x, [n if n != 1 or a == axis else m for a, (n, m) in pairs])
    return _along_axis(x, indices, axis).read(x)


@registers(np.put_along_axis)
def put_along_axis(arr: Value, indices: Value, values: Value, axis: int) -> None:
    require_traced(arr)
    x, axis = along(arr, axis)
    x.assign(_along_axis(x, indices, axis).write(x, values).instruction)


@implements(np.unravel_index)
def unravel_index(indices: Value, shape: Any) -> tuple[Any, ...]:
    dims, flat = np.broadcast_shapes(shape), lift(indices, np.intp)
    check(
        (flat >= 0) & (flat < math.prod(dims)), f"an index is out of bounds for the shape {dims}."
    )
    return tuple(flat // math.prod(dims[axis + 1 :]) % size for axis, size in enumerate(dims))
