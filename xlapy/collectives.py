"""Collectives for traced functions. Each takes an array, or containers of them, on every rank.

>>> import numpy as np, xlapy
>>> def mean_over_ranks(x):
...     return all_reduce(x) / xlapy.process_count()
>>> xlapy.jit(mean_over_ranks)(np.float32([1, 2]))
Array([1., 2.], dtype=float32)

`groups` lists the ranks that take part together, such as `[[0, 1], [2, 3]]`. By default all do.
Outside of a trace, a collective compiles itself.

JAX counterpart: lax.psum, all_gather, psum_scatter, all_to_all, ppermute and axis_index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from xlapy.errors import ArgumentError, ShapeError
from xlapy.frontend import tracing, trees
from xlapy.frontend.context import is_tracing, refusal
from xlapy.frontend.jit import Jitted
from xlapy.frontend.staging import as_tracer
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import builder
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops import collective
from xlapy.hlo.ops.base import require
from xlapy.hlo.replica_groups import Groups
from xlapy.hlo.shape import Shape
from xlapy.runtime.ranks.job import process_count, process_index

__all__ = ["all_gather", "all_reduce", "all_to_all", "permute", "reduce_scatter", "replica_id"]

Lists = Iterable[Iterable[int]]

REDUCTIONS = "add", "multiply", "maximum", "minimum", "and", "or", "xor"


def replica_id() -> Any:
    """The rank, as an int32 that is traced, so that all ranks still compile the same program."""
    if not is_tracing():
        return np.int32(process_index())
    return Tracer(builder.convert(tracing.current().computation.add(collective.ReplicaId()), S32))


def all_reduce(x: Any, reduction: str = "add", *, groups: Lists | None = None) -> Any:
    """The elementwise sum of all members' arrays, or another of `REDUCTIONS`."""
    return _each(x, (_all_reduce, _groups(groups), reduction))


def all_gather(x: Any, axis: int = 0, *, groups: Lists | None = None) -> Any:
    """All members' arrays, joined along an axis."""
    return _each(x, (_all_gather, _groups(groups), axis))


def reduce_scatter(
    x: Any, axis: int = 0, reduction: str = "add", *, groups: Lists | None = None
) -> Any:
    """This member's part, along an axis, of what `all_reduce` gives."""
    return _each(x, (_reduce_scatter, _groups(groups), axis, reduction))


def all_to_all(
    x: Any, split_axis: int = 0, concat_axis: int = 0, *, groups: Lists | None = None
) -> Any:
    """Sends a part along one axis to each member, and joins what arrives along another."""
    return _each(x, (_all_to_all, _groups(groups), split_axis, concat_axis))


def permute(x: Any, pairs: Lists) -> Any:
    """Sends from the first rank of each pair to the second. One that gets nothing gets zeros."""
    return _each(x, (_permute, _lists(pairs)))


def _lists(lists: Lists) -> Groups:
    try:
        found = tuple(tuple(map(operator.index, ranks)) for ranks in lists)
    except TypeError:
        raise ArgumentError(f"expected lists of ranks, as in [[0, 1]], not {lists!r}") from None
    if any(not 0 <= rank < process_count() for ranks in found for rank in ranks):
        raise ArgumentError(f"{found} names a rank that a job of {process_count()} does not have")
    return found


def _groups(groups: Lists | None) -> Groups:
    found = _lists([range(process_count())] if groups is None else groups)
    if sum(map(len, found)) != process_count():
        raise ArgumentError(f"the groups {found} must list each of {process_count()} ranks once")
    return found


def _on_each_array(x: Any, recipe: tuple[Any, ...]) -> Any:
    build: Callable[..., Instruction] = recipe[0]
    name = build.__name__.lstrip("_")

    def run(leaf: Any) -> Tracer:
        operand = as_tracer(leaf, f"the argument of {name}").instruction
        try:
            with operand.parent.originating(tracing.origin(name)):
                return Tracer(build(operand, *recipe[1:]))
        except (ShapeError, np.exceptions.AxisError, TypeError) as error:
            raise refusal(f"{name} of {operand.shape}: {error}") from None

    return trees.map_leaves(run, x)


_each = Jitted(_on_each_array, static_argnums=1)


def _combiner(x: Instruction, reduction: str) -> Any:
    require(reduction in REDUCTIONS, f"the reductions are {REDUCTIONS}, not {reduction!r}")
    return builder.combiner(reduction, x.array.dtype)


def _resized(shape: Shape, axis: int, times: int = 1, over: int = 1) -> Shape:
    dims = list(shape.dims)
    require(dims[axis] % over == 0, f"axis {axis} cannot be cut into {over} equal parts")
    dims[axis] = dims[axis] * times // over
    return shape.with_dims(dims)


def _all_reduce(x: Instruction, groups: Groups, reduction: str) -> Instruction:
    return builder.make(collective.AllReduce(x.shape, groups, combiner=_combiner(x, reduction)), x)


def _all_gather(x: Instruction, groups: Groups, axis: int) -> Instruction:
    axis = normalize_axis_index(axis, x.array.rank)
    shape = _resized(x.array, axis, times=len(groups[0]))
    return builder.make(collective.AllGather(shape, groups, axis=axis), x)


def _reduce_scatter(x: Instruction, groups: Groups, axis: int, reduction: str) -> Instruction:
    axis, combiner = normalize_axis_index(axis, x.array.rank), _combiner(x, reduction)
    shape = _resized(x.array, axis, over=len(groups[0]))
    return builder.make(collective.ReduceScatter(shape, groups, combiner=combiner, axis=axis), x)


def _all_to_all(x: Instruction, groups: Groups, split_axis: int, concat_axis: int) -> Instruction:
    split, joined = (normalize_axis_index(a, x.array.rank) for a in (split_axis, concat_axis))
    part = _resized(x.array, split, over=(count := len(groups[0])))
    moved = builder.make(collective.AllToAll(x.shape, groups, axis=split), x)
    parts = builder.reshape(moved, (*part.dims[:split], count, *part.dims[split:]))
    return builder.reshape(
        builder.move_axis(parts, split, joined), _resized(part, joined, count).dims
    )


def _permute(x: Instruction, pairs: Groups) -> Instruction:
    return builder.make(collective.CollectivePermute(x.shape, pairs), x)
