"""One step of the walk from a kernel's outputs to its inputs: what an element reads.

The cost model and the emitter both walk a fusion by asking `reads(instruction, index)`, so what
is priced is what is emitted. The index is an expression in a kernel's own variables:

    reads(transpose(x), (block, thread * 8 + lane))  ->  x at (thread * 8 + lane, block)

An index may lie outside its array, at a ragged edge or on the unused side of a concatenation.
That is harmless: only loads are guarded, and the value is dropped later.

XLA counterpart: ComputeOutputToInputIndexing and ComposeIndexingMaps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.hlo.ops.reduction import identity_element, simple_combiner
from xlapy.hlo.ops.sparse import Densify
from xlapy.hlo.shape import Dims, Shape, leaves
from xlapy.indexing import (
    Constraint,
    Expression,
    Index,
    IndexingMap,
    Interval,
    Variable,
    constant,
    delinearize,
    linearize,
    simplify,
    simplify_constraint,
    within,
)
from xlapy.indexing.expression import add_terms, variables_of
from xlapy.passes.contract_multiply_add import is_contracted
from xlapy.passes.fusion.region import Region

Guard = tuple[Constraint, ...]

WARP = 32
MOST_IN_BLOCK_SWEEP = 32  # Elements a thread.


class Lane(Variable):
    """Runs over one axis of a thread's tile, so all its values are at hand at once."""

    def __init__(self, name: str, size: int, axis: int) -> None:
        super().__init__(name, Interval(0, size - 1))
        self.axis = axis  # Counted from the last.


def lanes_of(expressions: Iterable[Expression]) -> Expression:
    """The sum of their lanes, which has the shape of a tile that is indexed by them."""
    return add_terms((v, 1) for v in variables_of(expressions) if isinstance(v, Lane))


class Step(Variable):
    """The counter of a loop that each thread runs."""

    def __init__(self, name: str, size: int, outer: Step | None = None) -> None:
        super().__init__(name, Interval(0, size - 1))
        self.depth: int = outer.depth + 1 if outer else 1
        self.trips: int = size * outer.trips if outer else size  # In all, counting outer loops.


def innermost_step(expressions: Iterable[Expression]) -> Step | None:
    steps = (v for v in variables_of(expressions) if isinstance(v, Step))
    return max(steps, key=lambda step: step.depth, default=None)


class Loaded(Variable):
    """A runtime variable: the element at `index` of the instruction `source`, clamped to bounds."""

    def __init__(self, source: int, index: Index, bounds: Interval) -> None:
        super().__init__(f"rt{source}", bounds)
        self.index = index
        self.variables |= variables_of(index)

    def evaluate(self, point: Mapping[Variable, Any]) -> Any:
        """A stand-in for unknown data: different elements lead to scattered places."""
        mixed = sum((i.evaluate(point) * (7919 + 2 * n) for n, i in enumerate(self.index)), 0)
        return mixed % self.range.size


def is_indirect(index: Index) -> bool:
    return any(isinstance(v, Loaded) for v in variables_of(index))


def is_fixed(index: Index) -> bool:
    """Whether a thread knows it from the start: it follows no loop counter and no data."""
    return not any(isinstance(v, Loaded | Step) for v in variables_of(index))


class Skew(Variable):
    """How far the element at `offset` lies into its vector. A sweep that starts so much earlier
    loads whole vectors, wherever its row begins.
    """

    def __init__(self, offset: Expression, width: int) -> None:
        super().__init__("skew", Interval(0, width - 1))
        self.offset, self.width = offset, width


class Read(NamedTuple):
    operand: Instruction
    index: Index  # type: ignore[assignment]  # It hides the tuple's method.
    where: Guard = ()


class Reads(NamedTuple):
    operands: list[Read]
    loaded: tuple[tuple[Loaded, Read], ...] = ()  # The runtime variables in `operands`.


FUSIBLE = (
    ops.Pointwise,
    Rearrangement,
    ops.Reduction,
    ops.Contraction,
    ops.Concatenate,
    ops.Pad,
    ops.Iota,
    ops.DynamicSlice,
    ops.DynamicUpdateSlice,
    ops.Gather,
    ops.Scatter,
    Densify,
)
SWEEPING = ops.Reduction, ops.Contraction  # Ops that read a whole range for each element.
CHOOSING = ops.Concatenate, ops.Pad, ops.DynamicUpdateSlice  # Ops that take one of their reads.
# The operands after these only give positions, which come in as runtime variables.
_ARRAY_OPERANDS: dict[type, int] = {ops.Gather: 1, ops.DynamicSlice: 1, ops.DynamicUpdateSlice: 2}


def is_fusible(x: Instruction) -> bool:
    if isinstance(x.op, ops.GetTupleElement):
        return is_fusible(x.operands[0])
    # A bitcast that is still here changes the width of elements, which only memory can do.
    return isinstance(x.op, FUSIBLE) and not isinstance(x.op, ops.Bitcast)


def is_free(x: Instruction) -> bool:
    """Whether every reader should hold its own copy, whatever the cost model says."""
    return isinstance(x.op, ops.Reshape) or constant_value(x) is not None or is_contracted(x)


def result_shape(x: Instruction) -> Shape:
    """The shape of an array, or of the first result of a variadic op."""
    return x.shape if isinstance(x.shape, Shape) else leaves(x.shape)[0]


_MAPS: WeakKeyDictionary[Instruction, tuple[IndexingMap, ...]] = WeakKeyDictionary()


def operand_maps(x: Instruction) -> tuple[IndexingMap, ...]:
    if (maps := _MAPS.get(x)) is None:
        op = x.op.map_computations(lambda _: None)  # type: ignore[arg-type,return-value]
        maps = _MAPS[x] = _simplified_maps(op, result_shape(x), *(y.array for y in x.operands))
    return maps


@lru_cache(maxsize=1 << 12)
def _simplified_maps(op: ops.Op, *shapes: Shape) -> tuple[IndexingMap, ...]:
    # Only the results are simplified, so that the variables keep the bounds of their arrays.
    maps = op.operand_maps(*shapes)
    return tuple(
        IndexingMap(
            m.dimensions,
            simplified(m.results),
            m.range_variables,
            m.runtime_variables,
            m.constraints,
        )
        for m in maps
    )


def swept_dims(x: Instruction) -> Dims:
    """The sizes of the range that a reduction or a contraction sweeps for one element."""
    return tuple(s.range.size for s in operand_maps(x)[0].range_variables)


def as_scan(x: Instruction) -> tuple[int, bool] | None:
    """The axis and direction of a cumulative reduction whose padding changes nothing."""
    if not isinstance(x.op, ops.ReduceWindow) or len(x.operands) != 2:
        return None
    identity = identity_element(simple_combiner(x.op.combiner), x.array.dtype)
    is_neutral = identity is None or constant_value(x.operands[1]) == identity
    return x.op.as_scan(x.operands[0].array.dims) if is_neutral else None


def serial_sweep(x: Instruction, index: Index) -> Index:
    """A loop counter for each swept dimension, for a thread that sweeps alone."""
    outer, steps = innermost_step(index), []
    for size in swept_dims(x):
        steps.append(Step(f"k{outer.depth if outer else 0}", size, outer))
        outer = steps[-1] if size > 1 else outer
    return simplified(steps)


def block_sweep(x: Instruction, index: Index, thread: Variable) -> Expression | None:
    """A thread's positions in a short reduction that its whole block wants, such as a norm."""
    threads = thread.range.size
    is_common = all(type(v) is Variable and v is not thread for v in variables_of(index))
    if not isinstance(x.op, ops.Reduce) or not is_common or threads % WARP:
        return None
    if not WARP < (length := math.prod(dims := swept_dims(x))) <= MOST_IN_BLOCK_SWEEP * threads:
        return None
    each = -(-length // threads)
    width = math.gcd(128 // max(16, x.operands[0].array.dtype.bits), dims[-1], each)
    vector = Lane(f"sum{each // width}_row", each // width, 1) * threads + thread
    return simplify(vector * width + Lane(f"sum{width}_lane", width, 0))


def reads(x: Instruction, index: Index, swept: Index = ()) -> Reads:
    """What `x` reads at `index`, and at one point of its range if it sweeps one.

    For an op that chooses, the first read whose guard holds is taken, and otherwise the last.
    """
    if isinstance(x.op, ops.Pointwise):
        return Reads([Read(operand, index if operand.array.dims else ()) for operand in x.operands])
    if isinstance(x.op, ops.GetTupleElement):
        return Reads([Read(x.operands[0], index)])
    if isinstance(x.op, Rearrangement):
        return Reads([Read(x.operands[0], *apply_map(operand_maps(x)[0], index))])
    maps, shapes = operand_maps(x), [operand.array for operand in x.operands]
    if isinstance(x.op, Densify):
        pair = [Read(x.operands[0], *apply_map(maps[0], index, (constant(n),))) for n in range(2)]
        return Reads([*pair, Read(x.operands[1], *apply_map(maps[1], index))])
    sources = x.op.runtime_sources(result_shape(x), *shapes)
    bounds = [v.range for m in maps for v in m.runtime_variables]
    loaded = tuple(runtime_variable(x, *s, index, b) for s, b in zip(sources, bounds, strict=True))
    symbols = swept + simplified(variable for variable, _ in loaded)
    arrays = x.operands[: _ARRAY_OPERANDS.get(type(x.op))]
    found = [
        Read(y, *apply_map(m, index, symbols if m.symbols else ()))
        for y, m in zip(arrays, maps, strict=False)
    ]
    if isinstance(x.op, ops.DynamicUpdateSlice):
        found.reverse()
    if isinstance(x.op, CHOOSING):
        found = [r for r in found if not any(c.never_holds for c in r.where)] or found[-1:]
        found = found[: next((n + 1 for n, read in enumerate(found) if not read.where), None)]
    return Reads(found, tuple(pair for pair in loaded if pair[0].range.size > 1))


Place = tuple[Index, Guard]


def downstream(region: Region, known: Mapping[Instruction, Place]) -> dict[Instruction, Place]:
    """Where some elements end up, in the members that map, move or crop them."""
    known = dict(known)
    for x in region.ordered:
        sources = [y for y in x.operands if y in known]
        if sources and x not in known:
            y, (index, where) = sources[0], known[sources[0]]
            if isinstance(x.op, ops.Transpose):
                known[x] = tuple(index[axis] for axis in x.op.permutation), where
            elif isinstance(x.op, ops.Slice) and reads(x, index).operands[0].index == index:
                known[x] = index, guard([*where, *locate(index, x.array.dims)[1]])
            elif isinstance(x.op, ops.Pointwise | ops.Reshape) and x.array.size == y.array.size:
                known[x] = reshaped(index, y.array.dims, x.array.dims), where
    return known


def runtime_variable(
    x: Instruction, operand: int, source: IndexingMap, index: Index, bounds: Interval
) -> tuple[Loaded, Read]:
    read = Read(x.operands[operand], apply_map(source, index)[0])
    return Loaded(read.operand.id, read.index, bounds), read


@lru_cache(maxsize=1 << 14)
def apply_map(indexing_map: IndexingMap, index: Index, symbols: Index = ()) -> tuple[Index, Guard]:
    results, constraints = indexing_map.apply(index, symbols)
    # The first constraints say that `index` is inside its array, which is left to the loads.
    return simplified(results), guard(constraints[len(index) :])


def simplified(index: Iterable[Expression]) -> Index:
    return tuple(map(simplify, index))


def substituted(index: Index, values: Mapping[Variable, Expression]) -> Index:
    return simplified(i.substitute(values) for i in index)


def guard(constraints: Iterable[Constraint]) -> Guard:
    """The constraints that may fail."""
    return tuple(
        dict.fromkeys(c for c in map(simplify_constraint, constraints) if not c.always_holds)
    )


@lru_cache(maxsize=1 << 14)
def locate(index: Index, dims: Dims) -> tuple[Expression, Guard]:
    """An element's position in a row-major array, and the guard that keeps it inside."""
    offset = simplify(linearize(index, dims))
    for skew in (v for v in offset.variables if isinstance(v, Skew)):
        vectors = simplify(skew.offset // skew.width) * skew.width
        aligned = offset.substitute({skew: skew.offset - vectors})
        offset = aligned if split_lanes(aligned).aligned >= skew.width else offset
    return offset, guard(map(within, index, dims))


class Address(NamedTuple):
    """An offset as a kernel spells it: `start + lanes`, where `aligned` divides `start`."""

    start: Expression
    lanes: Expression
    aligned: int


@lru_cache(maxsize=1 << 14)
def split_lanes(offset: Expression) -> Address:
    def is_static(atom: Expression) -> bool:
        return all(isinstance(v, Lane) for v in atom.variables)

    lanes = add_terms(term for term in offset.terms if is_static(term[0]))
    start = offset - lanes
    if not lanes.terms:
        return Address(start, lanes, 1)
    aligned = math.gcd(64, *(factor for _, factor in start.terms))
    # What is odd in the constant goes with the lanes, which then straddle aligned vectors.
    rest = start.constant % aligned
    return Address(start - rest, lanes + rest, aligned)


@lru_cache(maxsize=1 << 12)
def unflatten(offset: Expression, dims: Dims) -> Index:
    return simplified(delinearize(offset, dims))


def reshaped(index: Index, dims: Dims, new_dims: Dims) -> Index:
    if dims == new_dims:
        return index
    return _reshaped(index, dims, new_dims)


@lru_cache(maxsize=1 << 12)
def _reshaped(index: Index, dims: Dims, new_dims: Dims) -> Index:
    # Simplifying for a valid index first keeps dimensions apart even when `index` overshoots.
    step = IndexingMap.from_function(dims, lambda *i: unflatten(linearize(i, dims), new_dims))
    return apply_map(step, index)[0]
