"""A nest: sums and products whose terms come from other products, as in attention.

    scores[row, key] = dot(q[row], k[key])                          an inner product
    maximum[row]     = max over keys of scores                      a total
    weight[row, key] = exp(scores - maximum)
    sum[row]         = sum over keys of weight                      a total
    out[row, column] = sum over keys of weight / sum * v[key, column]    the outer product

One sweep over the keys gives all the totals, and no array of rows by keys is ever stored. Two
things let a term use a total that is not finished. A weight may use the maximum so far, since a
total that is linear in the weights can be rescaled when the maximum rises (online softmax). And a
factor that is the same for all keys can wait until the end.

Nothing here knows a spelling or a layout. Which axes are rows, keys and columns follows from the
indexing maps, and so does the backward pass, whose nests only have more inner products.

XLA counterpart: CudnnFusedMHARewriter, which matched a list of patterns and has been removed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.element_type import F32
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.hlo.ops.reduction import simple_combiner
from xlapy.hlo.shape import Dims
from xlapy.indexing import Index, Variable
from xlapy.indexing.expression import variables_of
from xlapy.indexing.indexing_map import numbered
from xlapy.passes.fusion.reads import (
    SWEEPING,
    Guard,
    Read,
    downstream,
    reads,
    reshaped,
    simplified,
    swept_dims,
)
from xlapy.passes.fusion.region import NoPlanError, Region

Element = tuple[Instruction, Index]


class Inner(NamedTuple):
    """An inner product, and what it reads at the point `swept` of its own sweep."""

    swept: tuple[Variable, ...]
    row_side: Read
    key_side: Read


@dataclass
class Total:
    index: Index
    term: Read
    path: list[Element] = field(default_factory=list)  # Along which its term is linear in a total.


def is_op(x: Instruction, *opcodes: str) -> bool:
    return x.op.opcode in opcodes


def passes_on(x: Instruction) -> bool:
    """Whether `x` only moves or rounds a float."""
    is_rounding = isinstance(x.op, ops.Convert) and x.operands[0].array.dtype.is_float
    return isinstance(x.op, Rearrangement) or (
        is_rounding and x.array.dtype.is_float and x.array.dtype.bits >= 16
    )


def _over_products(region: Region) -> set[Instruction]:
    """The members that have a product behind them."""
    found: set[Instruction] = set()
    for x in region.ordered:
        if any(y in found or (y in region.members and is_op(y, "dot")) for y in x.operands):
            found.add(x)
    return found


@lru_cache(maxsize=64)
def find_nest(region: Region) -> Nest | None:
    """Raises `NoPlanError` if the region looks like a nest but one sweep cannot compute it."""
    over = _over_products(region)
    heroes = [x for x in region.ordered if x in over and is_op(x, "dot", "reduce")]
    if not heroes or any(len(x.operands) != 2 for x in heroes):
        return None
    anchor = max(heroes, key=lambda x: (is_op(x, "dot"), x.id))
    nested = [y in over or (y in region.members and is_op(y, "dot")) for y in anchor.operands]
    return Nest(region, anchor, nested.index(True)) if sum(nested) == 1 else None


class Nest:
    """All indices are in the variables of the anchor: its `axes`, and the `keys` of its sweep."""

    def __init__(self, region: Region, anchor: Instruction, side: int) -> None:
        self.region, self.anchor, self.side = region, anchor, side
        self.axes, self.keys = numbered("d", anchor.array.dims), numbered("s", swept_dims(anchor))
        self.totals: dict[Instruction, Total] = {}
        self.inner: dict[Instruction, Inner] = {}
        self.edges: dict[Element, list[Read]] = {}  # What each element reads.
        self._reached: dict[Instruction, Index] = {}
        index, self._swept = simplified(self.axes), simplified(self.keys)
        self._walk(anchor, index)
        # The outer product's other operand. A nest of reductions alone has none.
        self.values = reads(anchor, index, self._swept).operands[1 - side]
        self.writes = self._writes(index)
        self.rows, self.columns = self._free_axes()
        self._check_operands()
        self.maximum: Instruction | None = None
        self.weights: dict[Instruction, Read] = {}  # Each `exp` of the running maximum's scores.
        self.deferred: dict[Instruction, int] = {}  # Which operand is a factor that can wait.
        for x, total in self.totals.items():
            self._follow(x, total)

    @property
    def outer(self) -> Instruction | None:
        return self.anchor if is_op(self.anchor, "dot") else None

    def _walk(self, start: Instruction, at: Index) -> None:
        pending = [Read(start, at)]
        while pending:
            x, index, _ = pending.pop()
            if x not in self.region.members or (x, index) in self.edges:
                continue
            if isinstance(x.op, ops.Scatter) or len(self.edges) > 4 * len(self.region.members):
                raise NoPlanError("the nest is not elementwise between its products")
            if not isinstance(x.op, SWEEPING):
                operands, loaded = reads(x, index)
                self.edges[x, index] = operands + [source for _, source in loaded]
            elif self._reached.setdefault(x, index) != index:
                raise NoPlanError(f"{x.name} would be needed at two places at once")
            elif is_op(x, "dot") and x is not self.anchor:
                self.inner[x], self.edges[x, index] = self._inner(x, index), []
            else:
                self.totals[x] = Total(index, self._term(x, index))
                self.edges[x, index] = [self.totals[x].term]
            pending += self.edges[x, index]

    def _term(self, x: Instruction, index: Index) -> Read:
        if x is not self.outer:
            is_simple = is_op(x, "reduce") and simple_combiner(x.op.computations[0])
            if is_simple not in ("add", "maximum") or x.array.dtype.compute_type is not F32:
                raise NoPlanError(f"{x.name} is neither a sum nor a maximum of floats")
        sizes = swept_dims(self.anchor)
        if math.prod(swept_dims(x)) != math.prod(sizes) or variables_of(index) & set(self.keys):
            raise NoPlanError(f"{x.name} does not sweep the keys")
        swept = reshaped(self._swept, sizes, swept_dims(x))
        return reads(x, index, swept).operands[self.side * (x is self.outer)]

    def _inner(self, x: Instruction, index: Index) -> Inner:
        swept = numbered("t", swept_dims(x))
        sides = reads(x, index, simplified(swept)).operands
        has_keys = [bool(variables_of(side.index) & set(self.keys)) for side in sides]
        if sum(has_keys) != 1:
            raise NoPlanError(f"{x.name} is not a product of rows and keys")
        return Inner(swept, *sides[:: 1 if has_keys[1] else -1])

    def _writes(self, index: Index) -> dict[Instruction, tuple[Index, Guard]]:
        """Where each output is, for the anchor's element."""
        known = downstream(self.region, {x: (total.index, ()) for x, total in self.totals.items()})
        own = [(i, i.range.size) for i in index if variables_of([i]) <= self._term_variables]
        for x in self.region.outputs:
            if x not in known:
                if x.array.size != math.prod(size for _, size in own):
                    raise NoPlanError("an output is neither one value a row nor the outer product")
                at, dims = tuple(i for i, _ in own), tuple(size for _, size in own)
                known[x] = reshaped(at, dims, x.array.dims), ()
            self._walk(x, known[x][0])
        return {x: known[x] for x in self.region.outputs}

    @property
    def _term_variables(self) -> frozenset[Variable]:
        return variables_of(self.totals[self.anchor].term.index)

    def _free_axes(self) -> tuple[Dims, Dims]:
        """Rows share their keys and values, and columns share their terms."""
        streamed = [inner.key_side for inner in self.inner.values()] + [self.values]
        shared = variables_of(i for read in streamed for i in read.index)
        used = [a for a, v in enumerate(self.axes) if v in self._term_variables]
        columns = [a for a, v in enumerate(self.axes) if a not in used and v.range.size > 1]
        return tuple(a for a in used if self.axes[a] not in shared), tuple(columns)

    def _check_operands(self) -> None:
        """The operands of the products, and the epilogue, must not need the sweep itself."""
        staged = [
            r.operand for inner in self.inner.values() for r in (inner.row_side, inner.key_side)
        ]
        behind = Region.of(self.region.members, [*staged, self.values.operand]).members
        if not self.inner or behind & {*self.inner, *self.totals}:
            raise NoPlanError("an operand of the nest depends on the nest")
        if any(self.varies(x, index) & set(self.keys) for x, (index, _) in self.writes.items()):
            raise NoPlanError("an output depends on the key")
        columns = {self.axes[axis] for axis in self.columns}
        others = (total for x, total in self.totals.items() if x is not self.outer)
        if (columns and not self.outer) or any(variables_of(t.index) & columns for t in others):
            raise NoPlanError("a reduction's rows are not the nest's")

    @cached_property
    def _facts(self) -> dict[Element, tuple[frozenset[Variable], frozenset[Instruction]]]:
        facts: dict[Element, tuple[frozenset[Variable], frozenset[Instruction]]] = {}
        for x, index in sorted(self.edges, key=lambda element: element[0].id):
            if isinstance(x.op, SWEEPING):
                facts[x, index] = variables_of(index), frozenset([x])
                continue
            operands = self.edges[x, index]
            own = [index[x.op.axis]] if isinstance(x.op, ops.Iota) else []
            own += [c.expression for read in operands for c in read.where]
            own += index if is_op(x, "custom-call") else ()
            known = [facts.get(r[:2], (variables_of(r.index), frozenset())) for r in operands]
            facts[x, index] = (
                variables_of(own).union(*(variables for variables, _ in known)),
                frozenset[Instruction]().union(*(sources for _, sources in known)),
            )
        return facts

    def varies(self, x: Instruction, index: Index) -> frozenset[Variable]:
        """What a value really depends on. A broadcast's index mentions more."""
        return self._facts[x, index][0] if (x, index) in self._facts else variables_of(index)

    def sources(self, read: Read) -> frozenset[Instruction]:
        """The totals and the inner products that a value is made from."""
        return self._facts[read[:2]][1] if read[:2] in self._facts else frozenset()

    def has_keys(self, read: Read) -> bool:
        return bool(self.varies(*read[:2]) & set(self.keys))

    def _is_unfinished(self, read: Read) -> bool:
        return any(x in self.totals for x in self.sources(read))

    @cached_property
    def inputs(self) -> list[Read]:
        """What the code between and after the products reads from memory."""
        every = (Read(*read[:2]) for own in self.edges.values() for read in own)
        return [read for read in dict.fromkeys(every) if read.operand not in self.region.members]

    def operands(self, read: Read) -> list[Read]:
        return self.edges.get(read[:2], [])

    def behind(self, read: Read) -> tuple[Read, set[Instruction]]:
        """What a value only moves or rounds, and the instructions that do that."""
        passed = set()
        while read[:2] in self.edges and passes_on(read.operand):
            passed.add(read.operand)
            (read,) = self.operands(read)
        return read, passed

    def _follow(self, owner: Instruction, total: Total) -> None:
        """Goes down a term, which must be a product of one weight at most and of row factors."""
        pending = [total.term]
        while pending:
            if self._is_unfinished(read := pending.pop()):
                total.path.append(read[:2])
                if not is_op(read.operand, "exponential") or not self._is_weight(read):
                    pending += self._linear_operands(read)
        is_sum = owner is self.outer or combiner_of(owner) == "add"
        if sum(x in self.weights for x, _ in total.path) > 1 or (total.path and not is_sum):
            raise NoPlanError(f"{owner.name} needs a total that the sweep has yet to finish")

    def _linear_operands(self, read: Read) -> list[Read]:
        x, operands = read.operand, self.operands(read)
        unfinished = [n for n, y in enumerate(operands) if self._is_unfinished(y)]
        factors = [n for n in unfinished if not self.has_keys(operands[n])]
        if factors and (is_op(x, "multiply") or (is_op(x, "divide") and 1 in factors)):
            self.deferred[x] = factors[-1]
            return [operands[1 - factors[-1]]]
        is_kept = isinstance(x.op, ops.Select) and unfinished in ([1], [2])
        if is_kept and constant_value(x.operands[3 - unfinished[0]]) == 0:
            return operands
        if (
            passes_on(x)
            or is_op(x, "negate", "multiply")
            or (is_op(x, "divide") and unfinished == [0])
        ):
            return operands
        raise NoPlanError(f"{x.name} needs a total that the sweep has yet to finish")

    def _is_weight(self, read: Read) -> bool:
        """Whether this is `exp(scores - max(scores))`, which it then records."""
        difference, _ = self.behind(self.operands(read)[0])
        if not is_op(difference.operand, "subtract"):
            return False
        (scores, before), (shift, after) = map(self.behind, self.operands(difference))
        x = shift.operand
        if x not in self.totals or x is self.outer or combiner_of(x) != "maximum":
            return False
        term, between = self.behind(self.totals[x].term)
        exact = {F32, scores.operand.array.dtype}
        is_exact = all(y.array.dtype in exact for y in (*before, *after, *between))
        is_same = term[:2] == scores[:2] and not self._is_unfinished(scores)
        starts_low = constant_value(x.operands[1]) == -math.inf
        if not (is_exact and is_same and starts_low and self.maximum in (None, x)):
            return False
        self.maximum, self.weights[read.operand] = x, scores
        return True


def combiner_of(x: Instruction) -> str | None:
    return simple_combiner(x.op.computations[0])
