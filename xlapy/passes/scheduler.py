"""Puts the steps of a computation in order.

Depth first, so that a value is used soon after it is made and few are alive at once. A step that
could overwrite a value in place waits, if it can, until the value's other readers have run.

XLA counterpart: DFSMemoryScheduler, and the control edges that CopyInsertion adds.
"""

from collections.abc import Iterable

import networkx as nx

from xlapy.hlo.graph import Instruction
from xlapy.passes.dataflow import Dataflow, Value


def schedule(
    dataflow: Dataflow, overwrites: Iterable[tuple[Value, Instruction]]
) -> list[Instruction]:
    position = {x: number for number, x in enumerate(dataflow.steps)}
    order: nx.DiGraph[Instruction] = nx.DiGraph()
    order.add_nodes_from(dataflow.steps)
    for value, readers in dataflow.readers.items():
        order.add_edges_from(
            (value.instruction, x) for x in readers if value.instruction in position
        )
    for value, writer in overwrites:
        for reader in dataflow.readers[value] if writer in position else ():
            if reader is not writer and not nx.has_path(order, writer, reader):
                order.add_edge(reader, writer)
    return list(nx.lexicographical_topological_sort(order, key=position.__getitem__))
