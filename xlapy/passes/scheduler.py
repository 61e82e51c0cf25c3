"""Puts the steps of a computation in order.

Depth first, so that a value is used soon after it is made and few are alive at once. A step that
could overwrite a value in place waits, if it can, until the value's other readers have run.

What the host runs keeps its order. A collective starts as soon as its operand is made, and its done
is put off until the next one has to start, or nothing else is left to do.

XLA counterpart: DFSMemoryScheduler, LatencyHidingScheduler, and the control edges of CopyInsertion.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import networkx as nx

from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.collective import Done, RecvDone
from xlapy.passes.dataflow import Dataflow, Value, runs_on_host


def schedule(
    dataflow: Dataflow, overwrites: Iterable[tuple[Value, Instruction]]
) -> list[Instruction]:
    position: dict[Instruction, float] = {x: number for number, x in enumerate(dataflow.steps)}
    order: nx.DiGraph[Instruction] = nx.DiGraph()
    order.add_nodes_from(dataflow.steps)
    for value, readers in dataflow.readers.items():
        order.add_edges_from(
            (value.instruction, x) for x in readers if value.instruction in position
        )
    if on_host := [x for x in dataflow.steps if _involves_host(x)]:
        position = _hiding_latency(order, on_host)
        order.add_edges_from(itertools.pairwise(on_host))
    for value, writer in overwrites:
        for reader in dataflow.readers[value] if writer in position else ():
            if reader is not writer and not nx.has_path(order, writer, reader):
                order.add_edge(reader, writer)
    return list(nx.lexicographical_topological_sort(order, key=position.__getitem__))


def _involves_host(x: Instruction) -> bool:
    inner = x.op.computations if isinstance(x.op, ops.While | ops.Conditional) else []
    return runs_on_host(x.op) or any(_involves_host(y) for c in inner for y in c.graph)


def _hiding_latency(
    order: nx.DiGraph[Instruction], on_host: list[Instruction]
) -> dict[Instruction, float]:
    """Each step comes with the first of the host's that needs it, save that a done comes late."""
    computation = on_host[0].parent
    needed = (x for x in computation.post_order([*on_host, computation.root]) if x in order)
    position: dict[Instruction, float] = {x: number for number, x in enumerate(needed)}
    for x, following in itertools.pairwise([*on_host, on_host[-1]]):
        if isinstance(x.op, Done | RecvDone):
            is_last = nx.has_path(order, x, following)
            position[x] = math.inf if is_last else position[following] - 0.5
    return position
