"""Makes one collective of several small ones, whose time is mostly latency.

    a = all-reduce(x)          both = all-reduce(concatenate(x, y))
    b = all-reduce(y)    ->    a, b = slice(both), slice(both)

An instruction's *wave* is the largest number of collectives on a path to it. None in a wave needs
another, so any of them can be merged, all at once, without making a cycle. After `legalize` each is
a matrix with a row for each part, so joining their columns works for every kind.

XLA counterpart: AllReduceCombiner, AllGatherCombiner, ReduceScatterCombiner and
CollectivePermuteCombiner.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from xlapy.hlo import builder
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.collective import Collective, Reducing
from xlapy.hlo.ops.reduction import simple_combiner

# A larger one is limited by bandwidth, and is better started early than made to wait for others.
MAX_BYTES = 1 << 20


def combine_collectives(module: Module) -> None:
    for computation in module.computations() if module.ranks else ():
        for bucket in _buckets(computation):
            if len(bucket) > 1:
                _merge(bucket)


def _buckets(computation: Computation) -> list[list[Instruction]]:
    waves: dict[Instruction, int] = {}
    buckets: dict[Hashable, list[list[Instruction]]] = defaultdict(lambda: [[]])
    room: dict[Hashable, int] = defaultdict(lambda: MAX_BYTES)
    for x in computation.post_order():
        waves[x] = max(map(waves.__getitem__, x.operands), default=0)
        if isinstance(op := x.op, Collective):
            waves[x] += 1
            reduction = isinstance(op, Reducing) and simple_combiner(op.combiner)
            key = waves[x], op.opcode, op.groups, x.array.dtype, reduction
            if (size := max(x.array.nbytes, x.operands[0].array.nbytes)) <= MAX_BYTES:
                if size > room[key]:
                    buckets[key].append([])
                    room[key] = MAX_BYTES
                buckets[key][-1].append(x)
                room[key] -= size
    return list(itertools.chain(*buckets.values()))


def _merge(bucket: list[Instruction]) -> None:
    first, joined = bucket[0], builder.concatenate([x.operands[0] for x in bucket], 1)
    assert isinstance(first.op, Collective)
    shape = first.array.with_dims((first.array.dims[0], joined.array.dims[1]))
    merged, start = first.parent.add_copy(first, joined, op=replace(first.op, shape=shape)), 0
    for x in bucket:
        x.parent.replace(x, builder.slice_axis(merged, 1, start, start := start + x.array.dims[1]))
