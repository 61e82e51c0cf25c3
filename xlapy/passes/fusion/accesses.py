"""Follows a plan through a region: every (instruction, index) that its kernel evaluates.

    out = exp(x - broadcast(reduce(x)))  under a row plan:
    out at (block, thread * 8 + lane) -> ... -> reduce at (block,), which is the team's own row,
    so the team sweeps it in stage 0 -> x at (block, thread * 8 + lane), which is already there.

A reduction that is reached at any other index is swept by the block if all its threads want that
one, and otherwise by each thread alone. So any region can run under any plan that fits its outputs,
and what is slow is for the cost model to refuse.

XLA counterpart: HloFusionAnalysis and ComputeGroupedOutputToInputIndexing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from xlapy.hlo import ops
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.graph import Instruction
from xlapy.indexing import (
    Constraint,
    Expression,
    Index,
    Interval,
    Variable,
    constant,
    simplify,
    within,
)
from xlapy.indexing.expression import add_terms, variables_of
from xlapy.passes.fusion.dot_plan import DotPlan, ProductPlan, SkinnyPlan
from xlapy.passes.fusion.nests.analysis import find_nest
from xlapy.passes.fusion.nests.plan import NestedPlan, PlannedNest
from xlapy.passes.fusion.nests.slabs import StagedNest, planned_nest
from xlapy.passes.fusion.plans import ParallelPlan, Plan, RowPlan, ScanPlan, TeamPlan, UpdatePlan
from xlapy.passes.fusion.reads import (
    SWEEPING,
    Guard,
    Lane,
    Loaded,
    Read,
    apply_map,
    as_scan,
    block_sweep,
    downstream,
    guard,
    innermost_step,
    locate,
    reads,
    reshaped,
    result_shape,
    runtime_variable,
    serial_sweep,
    simplified,
    split_lanes,
    substituted,
    swept_dims,
    unflatten,
)
from xlapy.passes.fusion.region import NoPlanError, Region
from xlapy.passes.fusion.slabs import Operand, Staged, stage_slab

MAX_EVALUATIONS = 600  # Numba's compile time grows faster than a kernel's length.
MAX_DIVISIONS = 64  # In one index.


@dataclass(frozen=True)
class Write:
    """Stores `values` in `outputs` at `index`. Only a variadic scatter has several."""

    outputs: tuple[Instruction, ...]
    values: tuple[Read, ...]
    index: Index
    where: Guard
    loaded: tuple[tuple[Loaded, Read], ...] = ()

    @property
    def offset(self) -> Expression:
        return locate(self.index, self.outputs[0].array.dims)[0]

    def substitute(self, values: Mapping[Variable, Expression]) -> Write:
        return replace(
            self,
            values=tuple(Read(x, substituted(index, values)) for x, index, _ in self.values),
            index=substituted(self.index, values),
            where=guard(constraint.substitute(values) for constraint in self.where),
        )


@dataclass
class Accesses:
    region: Region
    plan: Plan
    writes: list[Write]
    evaluated: dict[tuple[Instruction, Index], list[Read]]  # With what each of them reads.
    loads: dict[Instruction, list[Index]]
    # What the schedule itself reduces. A stage needs only earlier ones.
    stages: list[list[Instruction]]
    write_sweep: int  # The stage whose sweep also writes, or one past the last.
    staged: list[Staged]
    nest: PlannedNest | None
    columns: list[Instruction]  # The reductions over the rows that a block takes in turn.
    by_block: list[Read]  # Those that a whole block wants at one index, and sweeps together.

    @property
    def _as_first_sweep(self) -> dict[Variable, Expression]:
        """Each sweep of a team has its own counter, but gives a thread the same elements."""
        plan, sweeps = self.plan, range(len(self.stages) + 1)
        return {plan.step(n): plan.step(0) for n in sweeps} if isinstance(plan, TeamPlan) else {}

    @cached_property
    def held(self) -> dict[Instruction, Index]:
        """The inputs that several sweeps read in whole vectors, with their first indices."""
        plan, held = self.plan, {}
        if not isinstance(plan, RowPlan) or not plan.is_held:
            return {}
        same = self._as_first_sweep
        for x, indices in self.loads.items():
            swept = [substituted(i, same) for i in indices if variables_of(i) & set(same)]
            if len(swept) > 1 == len(set(swept)) and x.array.size >= plan.results * plan.length:
                _, lanes, aligned = split_lanes(locate(swept[0], x.array.dims)[0])
                vector = 128 // x.array.dtype.bits
                own = simplify(plan.row * plan.members * plan.width + plan.lane)
                if lanes == own and aligned % vector == 0 == plan.width % vector and vector <= 16:
                    held[x] = swept[0]
        return held

    @cached_property
    def _conditions(self) -> dict[tuple[Instruction, Index], Guard]:
        """For each value, the guards that hold on every path by which it is used."""
        found: dict[tuple[Instruction, Index], Guard] = {
            read[:2]: () for w in self.writes for read in (*w.values, *dict(w.loaded).values())
        }
        for key in sorted(self.evaluated, key=lambda key: -key[0].id):
            # A thread may sweep for the sake of others, which use the total where it does not.
            inherited = () if isinstance(key[0].op, SWEEPING) else found.get(key, ())
            for x, index, where in self.evaluated[key]:
                own = (*inherited, *where)
                found[x, index] = tuple(c for c in found.get((x, index), own) if c in own)
        return found

    def needed_where(self, x: Instruction, index: Index) -> Guard:
        """Where a load matters. On the unused side of a concatenation, its value is dropped."""
        known = variables_of([*index, self.plan.block, self.plan.thread])
        # A schedule may peel steps off a sweep, and so load at indices that were never traced.
        found = () if innermost_step(index) else self._conditions.get((x, index), ())
        return guard([*locate(index, x.array.dims)[1], *(_for_some(c, known) for c in found)])

    def may_overwrite(self, output: int, inputs: Iterable[Instruction]) -> bool:
        """Whether an output can share its buffer with some inputs: each thread must read in them
        only the elements that it then writes, and in the same type, since they share one parameter.
        """
        x, plan = self.region.outputs[output], self.plan
        read = [(y.array, index) for y in inputs for index in self.loads.get(y, ())]
        if isinstance(plan, UpdatePlan) and (plan.atomic or plan.serial_axes):
            return not read
        if isinstance(plan, RowPlan) and plan.cluster > 1 and x.array.size == plan.results:
            return not read
        same = self._as_first_sweep

        def place(dtype: ElementType, offset: Expression, where: Guard) -> Hashable:
            return dtype, offset.substitute(same), frozenset(c.substitute(same) for c in where)

        own = (w for w in self.writes if x in w.outputs and x.array.dtype.bits >= 8)
        written = {place(x.array.dtype, w.offset, w.where) for w in own}
        if written and isinstance(plan, TeamPlan) and x.array.size == plan.results:
            # The whole team reads what its first member writes, after a barrier.
            written = {
                place(x.array.dtype, *locate(unflatten(plan.kept, x.array.dims), x.array.dims))
            }
        return all(
            place(shape.dtype, *locate(index, shape.dims)) in written for shape, index in read
        )


def _for_some(constraint: Constraint, known: frozenset[Variable]) -> Constraint:
    """What must hold of the `known` variables, for a constraint to hold at some of the others."""
    x, (lower, upper) = constraint
    rest = add_terms(term for term in x.terms if not term[0].variables <= known)
    return Constraint(x - rest, Interval(lower - rest.range.upper, upper - rest.range.lower))


def trace_accesses(region: Region, plan: Plan) -> Accesses:
    stages = _stages(region, plan)
    stage_of = {x: number for number, stage in enumerate(stages) for x in stage}
    write_sweep = max(_last_stages(region, plan, stage_of), default=0)
    nest = find_nest(region) if isinstance(plan, NestedPlan) else None
    planned = planned_nest(nest, plan) if nest and isinstance(plan, NestedPlan) else None
    writes = _nested_writes(planned) if planned else _writes(region, plan, write_sweep, stages)
    evaluated: dict[tuple[Instruction, Index], list[Read]] = {}
    loads: dict[Instruction, dict[Index, None]] = defaultdict(dict)
    checked: set[Index] = set()
    pending = [read for w in writes for read in (*w.values, *(source for _, source in w.loaded))]
    reached: set[Instruction] = set()
    columns: list[Instruction] = []
    by_block: list[Read] = []
    staged, product = list[Staged](), last_product(region)
    while pending:
        x, index, _ = pending.pop()
        if x not in region.members:
            loads[x][index] = None
        elif (x, index) not in evaluated:
            if index in checked and not planned and isinstance(x.op, ops.Pointwise):
                # Most instructions come this short way.
                evaluated[x, index] = wanted = reads(x, index).operands
                pending += wanted
                _check_size(len(evaluated), ())
                continue
            swept: Index = ()
            if isinstance(x.op, ops.Scatter):
                raise NoPlanError("a scatter can only be the root of its kernel")
            if planned and (own := _nested_reads(x, index, planned)) is not None:
                evaluated[x, index] = []
                pending += own
                reached.add(x)
                continue
            if x in stage_of and isinstance(plan, TeamPlan) and index == team_index(x, plan):
                swept = team_sweep(x, plan, stage_of[x])
                reached.add(x)
            elif isinstance(plan, RowPlan) and is_column_sum(x, index, plan):
                swept = unflatten(plan.turn, swept_dims(x))
                columns.append(x)
            elif isinstance(plan, DotPlan | SkinnyPlan) and (x, index) == (
                product,
                *plan.positions,
            ):
                staged, wanted = _operands(x, region, plan)
                evaluated[x, index] = []
                pending += wanted
                reached.add(x)
                continue
            elif _is_carried(x, index, plan):
                evaluated[x, index] = [Read(x.operands[0], index), Read(x.operands[1], ())]
                pending += evaluated[x, index]
                reached.add(x)
                continue
            elif (position := block_sweep(x, index, plan.thread)) is not None:
                swept = unflatten(position, swept_dims(x))
                by_block.append(Read(x, index))
            elif isinstance(x.op, SWEEPING):
                swept = serial_sweep(x, index)
            operands, loaded = reads(x, index, swept)
            evaluated[x, index] = operands + [source for _, source in loaded]
            pending += evaluated[x, index]
            _check_size(len(evaluated), index)
            checked.add(index)
    if isinstance(plan, TeamPlan) and not reached:
        raise NoPlanError("no reduction is read along the team's own row")
    if isinstance(plan, ProductPlan) and not reached:
        raise NoPlanError("the product is not read at the block's own tile")
    stages = [[x for x in stage if x in reached] for stage in stages or [region.ordered]]
    read = {x: list(indices) for x, indices in loads.items()}
    if isinstance(planned, StagedNest):
        staged = planned.streamed
        read |= {x: [s.read.index for s in slabs] for x, slabs in planned.planes.items()}
    return Accesses(
        region,
        plan,
        writes,
        evaluated,
        read,
        stages,
        write_sweep,
        staged,
        planned,
        columns,
        by_block,
    )


def accesses_of(x: Instruction) -> Accesses:
    assert isinstance(x.op, ops.Fusion)
    return trace_accesses(Region.of_computation(x.op.callee), x.op.plan)


def last_product(region: Region) -> Instruction | None:
    return next((x for x in reversed(region.ordered) if isinstance(x.op, ops.Contraction)), None)


def _operands(x: Instruction, region: Region, plan: ProductPlan) -> tuple[list[Staged], list[Read]]:
    """The slabs of a product, and all that a thread reads for it."""
    operands = [plan.operand(x, side) for side in range(2)]
    if isinstance(plan, SkinnyPlan):
        return [], [operand.at(*plan.share(side)) for side, operand in enumerate(operands)]
    assert isinstance(plan, DotPlan)
    metadata = []
    if plan.is_sparse:
        lines, length, _ = dense = operands[plan.tall]

        def value(line: Expression, swept: Expression) -> Read:
            y, index, _ = dense.element(line, constant(0))
            return Read(y.operands[0], (*index[:-1], swept))

        operands[plan.tall], metadata = Operand(lines, length // 2, value), [metadata_read(x, plan)]
    staged = [
        stage_slab(s, operands[side], region, in_boxes=plan.in_boxes) for side, s in plan.slabs
    ]
    return staged, [operand.read for operand in staged] + metadata


def metadata_read(x: Instruction, plan: DotPlan) -> Read:
    """What sparse tensor cores want of a thread at a step: for its two rows, two words each."""
    word = plan.step * 8 + Lane("pair", 2, 0) * 4 + plan.thread % 4
    line = plan.corner[1 + plan.tall] + plan.fragment[0]
    y, index, _ = plan.operand(x, plan.tall).element(line, constant(0))
    return Read(y.operands[1], (*index[:-1], simplify(word)))


def _is_carried(x: Instruction, index: Index, plan: Plan) -> bool:
    """Whether `x` is a cumulative reduction that is read just where a scan plan has got to."""
    if not isinstance(plan, ScanPlan) or as_scan(x) != (plan.axis, plan.backwards):
        return False
    return x.array.dims == plan.dims and index == plan.positions[0]


def _check_size(evaluations: int, index: Index) -> None:
    if evaluations > MAX_EVALUATIONS:
        raise NoPlanError(f"the kernel would evaluate more than {MAX_EVALUATIONS} values")
    if any(i.divisions > MAX_DIVISIONS for i in index):
        raise NoPlanError(f"an index would take more than {MAX_DIVISIONS} divisions")


def geometry(x: Instruction) -> tuple[int, int]:
    """How many results a reduction or a contraction has, and how much each of them sweeps."""
    return result_shape(x).size, math.prod(swept_dims(x))


def is_column_sum(x: Instruction, index: Index, plan: RowPlan) -> bool:
    is_own = isinstance(x.op, ops.Reduce) and geometry(x) == (plan.blocks * plan.length, plan.turns)
    return is_own and plan.turns > 1 and index == unflatten(plan.column, result_shape(x).dims)


def team_index(x: Instruction, plan: TeamPlan) -> Index:
    return unflatten(plan.kept, result_shape(x).dims)


def team_sweep(x: Instruction, plan: TeamPlan, sweep: int) -> Index:
    return unflatten(plan.swept(sweep), swept_dims(x))


def _depths(region: Region, heroes: set[Instruction]) -> dict[Instruction, int]:
    """For each member, how many of the team's reductions lead to it in a chain, itself included."""
    depths: dict[Instruction, int] = {}
    for x in region.ordered:
        depths[x] = max([0, *[depths.get(y, 0) for y in x.operands]]) + (x in heroes)
    return depths


def _stages(region: Region, plan: Plan) -> list[list[Instruction]]:
    if not isinstance(plan, TeamPlan):
        return []
    sweeping = [x for x in region.ordered if isinstance(x.op, SWEEPING)]
    heroes = [x for x in sweeping if geometry(x) == (plan.results, plan.length)]
    depths = _depths(region, set(heroes))
    return [[x for x in heroes if depths[x] == n + 1] for n in range(max(depths.values()))]


def _last_stages(region: Region, plan: Plan, stage_of: dict[Instruction, int]) -> list[int]:
    """Lower bounds on the sweep that writes. It is the last, so that nothing reads after it."""
    if not isinstance(plan, TeamPlan):
        return []
    depths = _depths(region, set(stage_of))
    return [
        *stage_of.values(),
        *(depths[x] for x in region.outputs if x.array.size != plan.results),
    ]


def _writes(region: Region, plan: Plan, sweep: int, stages: list[list[Instruction]]) -> list[Write]:
    if isinstance(plan, UpdatePlan):
        return [_update(region, plan)]
    if isinstance(plan, TeamPlan):
        return [_team_write(x, plan, sweep, stages) for x in region.outputs]
    assert isinstance(plan, ParallelPlan)
    known = {}
    if isinstance(plan, ProductPlan) and (product := last_product(region)):
        known = downstream(region, {product: (plan.positions[0], plan.inside(plan.positions[0]))})
    if any(x not in known and x.array.size != math.prod(plan.dims) for x in region.outputs):
        raise NoPlanError("its outputs differ in size")
    return [
        _write(x, *known.get(x, (reshaped(at, plan.dims, x.array.dims), plan.inside(at))))
        for x in region.outputs
        for at in plan.positions
    ]


def _nested_writes(planned: PlannedNest) -> list[Write]:
    plan, writes = planned.plan, []
    for x, (index, where) in planned.nest.writes.items():
        point = planned.point(planned.row, constant(0), plan.fragment[1])
        constraints = [within(planned.row, planned.lines), *(c.substitute(point) for c in where)]
        constraints.append(Constraint(plan.block % plan.cluster, Interval(0, 0)))
        if planned.is_in_columns(x):
            constraints.append(within(plan.fragment[1], plan.lines[1 - plan.tall]))
        else:  # All four threads of a quad have a row's totals.
            constraints.append(Constraint(plan.thread % 4, Interval(0, 0)))
        writes.append(_write(x, substituted(index, point), guard(constraints)))
    return writes


def _nested_reads(x: Instruction, index: Index, planned: PlannedNest) -> list[Read] | None:
    """What `x` reads, if the nested schedule computes it in its own way."""
    nest = planned.nest
    if x in nest.inner:
        if planned.plan.step not in variables_of(index):
            raise NoPlanError(f"{x.name} does not move on with the keys")
        return planned.operand_reads(x)
    if x in nest.totals:
        values = planned.operand_reads(x) if x is nest.outer else []
        return [planned.at(nest.totals[x].term), *values]
    if x in nest.weights:
        return [planned.at(nest.weights[x])]
    if x in nest.deferred:
        operands = reads(x, index).operands
        factor = next(own[nest.deferred[x]] for (y, _), own in nest.edges.items() if y is x)
        return [operands[1 - nest.deferred[x]], planned.at(factor, key=constant(0))]
    return None


def _write(x: Instruction, index: Index, where: Guard) -> Write:
    return Write((x,), (Read(x, index),), index, where)


def _team_write(
    x: Instruction, plan: TeamPlan, sweep: int, stages: list[list[Instruction]]
) -> Write:
    inside = within(plan.kept, plan.results)
    if x.array.size == plan.results:
        first_member = Constraint(plan.rank, Interval(0, 0))
        return _write(x, unflatten(plan.kept, x.array.dims), guard([inside, first_member]))
    if isinstance(plan, RowPlan) and plan.turns > 1 and x.array.size == plan.blocks * plan.length:
        where = guard([within(plan.swept(0), plan.length)])
        return _write(x, unflatten(plan.column, x.array.dims), where)
    for hero in (hero for stage in stages for hero in stage):
        # An output as large as a reduction's input is written where that input is read.
        swept = reads(hero, team_index(hero, plan), team_sweep(hero, plan, sweep)).operands[0]
        if isinstance(hero.op, ops.Reduce) and x.array.size == swept.operand.array.size:
            index = reshaped(swept.index, swept.operand.array.dims, x.array.dims)
            return _write(x, index, guard([inside, within(plan.swept(sweep), plan.length)]))
    raise NoPlanError("an output is neither one value a row nor a whole row")


def updater(region: Region) -> Instruction | None:
    """The scatter or dynamic-update-slice that is a region's whole result and can run in place."""
    x, *others = {
        y.operands[0] if isinstance(y.op, ops.GetTupleElement) else y for y in region.outputs
    }
    is_update = not others and isinstance(x.op, ops.Scatter | ops.DynamicUpdateSlice)
    return x if is_update and not region.members.intersection(updated_operands(x)) else None


def updated_operands(x: Instruction) -> tuple[Instruction, ...]:
    return x.operands[: len(x.operands) // 2 if isinstance(x.op, ops.Scatter) else 1]


def _update(region: Region, plan: UpdatePlan) -> Write:
    x = updater(region)
    assert x is not None
    target, (position,) = x.operands[0].array, plan.positions
    # An update goes where the matching read would have come from.
    if isinstance(x.op, ops.Scatter):
        _, indices, updates = x.op.split(x.operands)
        op: ops.Op = x.op.as_gather(target.dims, plan.dims)
        others, skipped = [indices.array], len(updates) - 1
    else:
        updates, op = [x.operands[1]], ops.DynamicSlice(plan.dims)
        others, skipped = [start.array for start in x.operands[2:]], 1
    shapes = updates[0].array, target, *others
    to_target = op.operand_maps(*shapes)[0]
    sources = zip(op.runtime_sources(*shapes), to_target.runtime_variables, strict=True)
    loaded = tuple(runtime_variable(x, n + skipped, m, position, v.range) for (n, m), v in sources)
    index, _ = apply_map(to_target, position, simplified(variable for variable, _ in loaded))
    where = guard([*plan.inside(position), *locate(index, target.dims)[1]])
    return Write(region.outputs, tuple(Read(u, position) for u in updates), index, where, loaded)
