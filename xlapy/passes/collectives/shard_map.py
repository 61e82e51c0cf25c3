"""Turns a module that JAX exports from `shard_map` into the program of one rank.

The export is about whole arrays, and marks where they are cut into shards and put together again.
Between two `shard_map`s every rank holds the whole array, so a cut is a slice and a join is an
all-gather. A join that is cut again in the same way is dropped, as are the cut of a parameter and
the join of a result: callers pass their own shards, and get their own.

    x = f32[8] parameter(0)
    y = f32[2] GlobalToLocalShape(x)    ->    y = f32[2] parameter(0)

XLA counterpart: Shardy's ShardMapExport, and the manual part of SpmdPartitioner.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from xlapy.errors import ShapeError, UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.collective import AllGather, PartitionId
from xlapy.hlo.replica_groups import Groups, along
from xlapy.hlo.shape import Shape, TupleShape, leaf_range, leaves
from xlapy.passes.collectives.ordering import transcribe, twin_of

CUT, JOIN = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
RESULT = "xla.sdy.FuncResultSharding"

# For each axis that is cut: the groups whose members hold its parts, in order.
Sharding = dict[int, Groups]


def _is_mark(op: ops.Op, *targets: str) -> bool:
    return isinstance(op, ops.CustomCall) and op.target in (targets or (CUT, JOIN))


def expand_shard_maps(module: Module, *, takes_shards: bool = True) -> None:
    """Without `takes_shards`, every rank takes and gives whole arrays."""
    if not (holders := module.holding(_is_mark)):
        return
    expander = _Expander(module.header.get("frontend_attributes", ""), holders)
    old = expander.rebuilt(module.entry, expands=False)
    new, arguments = Computation(old.name), list[Instruction]()
    for x in old.parameters:
        sharding = expander.of_parameter(x) if takes_shards else {}
        shape = _shard_shape(x.array, sharding) if sharding else x.shape
        new.parameters.append(new.add_copy(x, op=ops.Parameter(len(arguments), shape)))
        arguments.append(expander.join(new.parameters[-1], sharding))
    new.root = expander.copy(old, new, arguments, expands=True)
    if takes_shards:
        results = [expander.shards.get(x, (x,))[0] for x in builder.flatten(new.root)]
        new.root, module.entry_layout = builder.unflatten(new, old.root.shape, results), None
        taken = TupleShape(tuple(x.shape for x in new.parameters))
        module.aliases = tuple(
            alias
            for alias in module.aliases
            if [leaves(taken)[n] for n in leaf_range(taken, (alias.parameter, *alias[2]))]
            == [results[n].shape for n in leaf_range(new.root.shape, alias.result_path)]
        )
    module.entry, module.header = new, {"num_partitions": str(expander.ranks)}
    module.ranks = expander.ranks if expander.ranks > 1 else 0


def _shard_shape(whole: Shape, sharding: Sharding) -> Shape:
    counts = [len(sharding[axis][0]) if axis in sharding else 1 for axis in range(whole.rank)]
    if any(size % count for size, count in zip(whole.dims, counts, strict=True)):
        raise ShapeError(f"{whole} cannot be cut into {counts} equal parts")
    return whole.with_dims(size // count for size, count in zip(whole.dims, counts, strict=True))


class _Expander:
    def __init__(self, header: str, holders: set[Computation]) -> None:
        self.holders = holders
        self.meshes = {
            name: {axis: int(size) for axis, size in re.findall(r'"([^"]*)"=(\d+)', axes)}
            for name, axes in re.findall(r"(\w+) = #sdy\.mesh<\[([^\]]*)\]>", header)
        }
        self.ranks = max((math.prod(mesh.values()) for mesh in self.meshes.values()), default=1)
        self.shards: dict[Instruction, tuple[Instruction, Sharding]] = {}  # Of what was joined.

    def rebuilt(self, old: Computation, *, expands: bool = True) -> Computation:
        if old not in self.holders:
            return old
        new = twin_of(old)
        new.root = self.copy(old, new, new.parameters, expands)
        return new

    def copy(
        self, old: Computation, new: Computation, arguments: list[Instruction], expands: bool
    ) -> Instruction:
        """Takes away what stands between a parameter and its cut, or a join and the result."""

        def special(x: Instruction, operands: list[Instruction]) -> Instruction | None:
            if isinstance(x.op, ops.Call) and x.op.callee in self.holders:
                return self.copy(x.op.callee, new, operands, expands)
            if isinstance(x.op, ops.GetTupleElement) and isinstance(operands[0].op, ops.Tuple):
                return operands[0].operands[x.op.index]
            if _is_mark(x.op, "Sharding") and len(operands) == 1:
                return operands[0]
            if expands and _is_mark(x.op, CUT, JOIN, RESULT):
                return self.expand(new, x, operands)
            if not self.holders.isdisjoint(x.op.computations):
                return new.add_copy(x, *operands, op=x.op.map_computations(self.rebuilt))
            return None

        return transcribe(old, new, arguments, special)

    def expand(self, new: Computation, x: Instruction, operands: list[Instruction]) -> Instruction:
        results = []
        for y, sharding in zip(operands, self.shardings(x, len(operands)), strict=True):
            y = y if _is_mark(x.op, JOIN) else self.cut(y, sharding)
            results.append(y if _is_mark(x.op, CUT) else self.join(y, sharding))
        if [y.shape for y in results] != leaves(x.shape):
            raise ShapeError(f"{x.where}: its shardings give {[y.shape for y in results]}")
        return builder.unflatten(new, x.shape, results)

    def of_parameter(self, x: Instruction) -> Sharding:
        """As it is declared, or else as the first `shard_map` that takes it wants it."""
        if "#sdy.sharding<" in x.annotations.get("frontend_attributes", ""):
            return self.shardings(x, 1)[0]
        for user in x.users:
            if _is_mark(user.op, CUT):
                return self.shardings(user, len(user.operands))[user.operands.index(x)]
        return {}

    def shardings(self, x: Instruction, count: int) -> list[Sharding]:
        """From `<@mesh, [{"a", "b"}, {}]>` for each array. A `shard_map` cuts its manual axes."""
        text = x.annotations.get("frontend_attributes", "").replace("\\", "")
        manual = re.search(r"manual_axes\{([^}]*)\}", text)
        found = re.findall(r"<@(\w+), \[([^\]:]*)\](?:, replicated=\{[^}]*\})?>", text)
        if len(found) != count:
            raise UnsupportedError(f"{x.where}: cannot read the shardings in {text}")

        def sharding(name: str, dims: str) -> Sharding:
            mesh, cut = self.meshes.get(name, {}), {}
            for axis, listed in enumerate(re.findall(r"\{([^}]*)\}", dims)):
                names = [n for n in _quoted(listed) if not manual or n in _quoted(manual[1])]
                if not mesh.keys() >= set(names):
                    raise UnsupportedError(f"{x.where}: the header has no mesh with {names}")
                if any(mesh[n] > 1 for n in names):
                    cut[axis] = along(mesh, names)
            return cut

        return [sharding(*pair) for pair in found]

    def cut(self, whole: Instruction, sharding: Sharding) -> Instruction:
        if whole in self.shards and self.shards[whole][1] == sharding:
            return self.shards[whole][0]
        if not sharding:
            return whole
        sizes, rank = _shard_shape(whole.array, sharding).dims, whole.parent.add(PartitionId())
        starts = [builder.constant(whole, 0, S32)] * len(sizes)
        for axis, groups in sharding.items():
            table = {r: n * sizes[axis] for group in groups for n, r in enumerate(group)}
            offsets = builder.constant(whole, [table[r] for r in sorted(table)], S32)
            starts[axis] = builder.take(offsets, 0, rank)
        return builder.make(ops.DynamicSlice(sizes), whole, *starts)

    def join(self, shard: Instruction, sharding: Sharding) -> Instruction:
        whole = shard
        for axis, groups in sharding.items():
            dims = [size * len(groups[0]) ** (n == axis) for n, size in enumerate(whole.array.dims)]
            op = AllGather(
                whole.array.with_dims(dims), groups, is_global=True, axis=axis, channel=1
            )
            whole = builder.make(op, whole)
        if sharding:
            self.shards[whole] = shard, sharding
        return whole


def _quoted(text: str) -> Sequence[str]:
    return re.findall(r'"([^"]*)"', text)
