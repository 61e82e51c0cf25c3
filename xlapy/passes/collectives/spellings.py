"""Leaves one spelling for each collective, and finds how many ranks the module is for.

XLA numbers a device by its replica and its partition, and an op's attributes say which of the two
its groups list. Here both become the rank, `replica * partitions + partition`. Starts and dones
are joined, since xlapy decides afresh what to overlap, and several operands are taken apart.

    s = all-gather-start(x), replica_groups={}
    y = all-gather-done(s)                        ->    y = all-gather(x), replica_groups={{0,1}}

XLA counterpart: GetParticipatingDevicesGroups, and ConvertAsyncCollectivesToSync.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from xlapy import launcher
from xlapy.errors import ShapeError, UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, make
from xlapy.hlo.element_type import U32
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.base import require
from xlapy.hlo.ops.callback import Callback
from xlapy.hlo.ops.collective import (
    AllReduce,
    AllToAll,
    AsyncStart,
    Collective,
    CollectivePermute,
    Communication,
    Done,
    PartitionId,
    PointToPoint,
    Reducing,
    ReplicaId,
    Start,
)
from xlapy.hlo.replica_groups import GROUPS, MAX_RANKS, Groups
from xlapy.hlo.shape import leaves
from xlapy.passes.collectives.callbacks import is_complex, real_callback
from xlapy.passes.collectives.channels import match_channels, with_pairs
from xlapy.passes.collectives.legalize import by_gathering
from xlapy.passes.dce import eliminate_dead_code
from xlapy.passes.dynamic.padder import is_dynamic
from xlapy.passes.rewrite import rewrite


def _is_foreign(op: ops.Op) -> bool:
    return isinstance(op, Communication | ReplicaId | Callback)


def unify_spellings(module: Module) -> None:
    if not module.holding(_is_foreign):
        return
    if is_dynamic(module):
        raise UnsupportedError("collectives and callbacks need shapes that are not dynamic")
    for computation in module.computations():
        eliminate_dead_code(computation)
        rewrite(computation, [_synchronous, real_callback])
    found = [x for x in module.instructions() if isinstance(x.op, Communication | ReplicaId)]
    match_channels([x for x in found if isinstance(x.op, PointToPoint)])
    numbering = _Numbering(module, found)
    for x in found:
        try:
            if x in x.parent.graph:
                x.parent.replace(x, numbering.respelt(x))
        except (ShapeError, UnsupportedError) as error:
            raise type(error)(f"{x.where}: {error}") from None
    if module.holding(lambda op: isinstance(op, Communication | ReplicaId)):
        module.ranks, module.header = numbering.ranks, {"replica_count": str(numbering.ranks)}


def _synchronous(x: Instruction) -> Instruction | None:
    if isinstance(x.op, Done):
        (started,) = x.operands
        return started if x.op.opcode == "all-reduce-done" else builder.elements(started)[1]
    if not isinstance(x.op, Start | AsyncStart):
        return None
    op = x.op.synchronous if isinstance(x.op, Start) else ops.Call(x.op.callee)
    result = x.parent.add_copy(x, *x.operands, op=op)
    if isinstance(x.op, AllReduce):
        return result
    arrays = [z for y in (*x.operands, result) for z in builder.flatten(y)]
    contexts = [builder.full(x, shape, 0) for shape in leaves(x.shape)[len(arrays) :]]
    return builder.unflatten(x.parent, x.shape, arrays + contexts)


def _group_size(x: Instruction, op: Collective) -> int | None:
    """As far as the shapes tell."""
    if isinstance(op, AllToAll):
        return len(x.operands) if op.axis is None else None
    small, large = sorted([x.operands[0].array.size, leaves(x.shape)[0].size])
    return large // small if small and any(op.parts) else None


class _Numbering:
    """A header that gives no counts leaves them to the ops, or else to the launcher."""

    def __init__(self, module: Module, found: list[Instruction]) -> None:
        counts = [module.header.get(key) for key in ("replica_count", "num_partitions")]
        are_counts = all(n.isdigit() and 0 < int(n) <= MAX_RANKS for n in counts if n)
        require(are_counts, f"replica_count and num_partitions must be from 1 to {MAX_RANKS}")
        self.is_declared, (replicas, self.partitions) = any(counts), (int(n or 1) for n in counts)
        self.ranks = replicas * self.partitions if self.is_declared else self.implied(found)
        self.has_partitions = bool(counts[1])
        self.is_alone = self.ranks == 1 and launcher.size() is None

    @staticmethod
    def implied(found: list[Instruction]) -> int:
        fewest = launcher.size() or 1
        for x in found:
            if isinstance(x.op, CollectivePermute | PointToPoint):
                pairs = x.op.pairs if isinstance(x.op, PointToPoint) else x.op.groups
                fewest = max([fewest, *(max(pair) + 1 for pair in pairs)])
            elif isinstance(x.op, Collective) and (x.op.groups or _group_size(x, x.op)):
                return sum(map(len, x.op.groups)) or _group_size(x, x.op) or fewest
        return fewest

    def groups(self, op: Collective | PointToPoint) -> Groups:
        """A row of the table holds the ranks for which one of the op's numbers stands."""
        is_pairs = isinstance(op, CollectivePermute | PointToPoint)
        given = op.pairs if isinstance(op, PointToPoint) else op.groups
        table = np.arange(self.ranks).reshape(-1, self.partitions)
        spans_partitions = bool(op.channel) and hasattr(op, "is_global")
        if getattr(op, "is_global", False) or not self.has_partitions:
            table, spans_partitions = table.reshape(-1, 1), False
        elif op.channel and not spans_partitions:
            table = table.T
        listed = set(itertools.chain(*given))
        if listed - set(range(len(table))) or (
            listed and not is_pairs and len(listed) < len(table)
        ):
            raise ShapeError(f"{GROUPS.format(given)} does not fit a module of {len(table)} ranks")
        rows = [table[list(group)] for group in given or [range(len(table))] * (not is_pairs)]
        lines = [y for x in rows for y in ([x.T.reshape(-1)] if spans_partitions else x.T)]
        return tuple(tuple(line.tolist()) for line in lines)

    def respelt(self, x: Instruction) -> Instruction:
        op = x.op
        if isinstance(op, PointToPoint):
            return with_pairs(x.parent.add_copy(x, *x.operands), self.groups(op))
        if not isinstance(op, Collective):
            rank = builder.constant(x, 0, U32) if self.is_alone else x.parent.add(ReplicaId())
            if not self.is_declared:
                return rank
            return apply(
                "remainder" if isinstance(op, PartitionId) else "divide", rank, self.partitions
            )
        groups, operands, shapes = self.groups(op), list(x.operands), leaves(x.shape)
        sizes, size = set(map(len, groups)), _group_size(x, op)
        require(not any(op.parts) or len(sizes) == 1, "its groups must have one size")
        require(
            size is None or sizes == {size}, f"its shapes are for groups of {size}, not {sizes}"
        )
        op = replace(op, groups=groups, channel=None)
        op = replace(op, is_global=False) if hasattr(op, "is_global") else op  # type: ignore[call-arg]
        if isinstance(op, AllToAll) and op.axis is None:
            stack = builder.concatenate(
                [builder.reshape(y, (1, *y.array.dims)) for y in operands], 0
            )
            moved = self.single(x, replace(op, shape=stack.shape, axis=0), stack)
            parts = (builder.slice_axis(moved, 0, n, n + 1) for n in range(len(shapes)))
            results = [builder.reshape(y, shapes[0].dims) for y in parts]
        else:
            pairs = zip(operands, shapes, strict=True)
            results = [self.single(x, replace(op, shape=shape), y) for y, shape in pairs]
        return builder.unflatten(x.parent, x.shape, results)

    def single(self, like: Instruction, op: Collective, x: Instruction) -> Instruction:
        (shape,) = leaves(op.shape)
        if isinstance(op, AllToAll) and x.array.dims[op.axis or 0] % len(op.groups[0]):
            raise ShapeError(f"{x.shape} cannot be cut into {len(op.groups[0])} equal parts")
        if self.is_alone:
            return x if op.groups else builder.full(x, shape, 0)
        if not is_complex(shape):
            return x.parent.add_copy(like, x, op=op)
        if isinstance(op, Reducing):
            return by_gathering(op, x, partial(self.single, like))
        real = replace(op, shape=shape.with_dtype(shape.dtype.real_type))
        return apply("complex", *(make(real, apply(part, x)) for part in ("real", "imag")))
