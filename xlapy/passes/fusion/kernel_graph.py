"""The kernels that fusion has so far. Edges run from the writer of an array to its readers.

Two kernels cannot become one if a third must run between them. Each kernel has a rank above those
of its producers, so the search for that third looks only at the ranks between theirs.

XLA counterpart: HloDfsReachability.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import networkx as nx

from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.region import Region

Node = Region | Instruction  # A kernel, or an instruction that can be in none.


def inputs_of(node: Node) -> Sequence[Instruction]:
    return node.inputs if isinstance(node, Region) else node.operands


def outputs_of(node: Node) -> Sequence[Instruction]:
    return node.outputs if isinstance(node, Region) else (node,)


class KernelGraph(nx.DiGraph):  # type: ignore[type-arg]
    def __init__(self, root: Instruction) -> None:
        super().__init__()
        self.root = root
        self.writer: dict[Instruction, Node] = {}
        self.rank: dict[Node, int] = {}
        self.readers: dict[Instruction, dict[Node, None]] = defaultdict(dict)  # Ordered sets.

    def add(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.writer |= dict.fromkeys(outputs_of(node), node)
            self.rank[node] = max(x.id for x in outputs_of(node))
        for node in nodes:
            self.add_node(node)
            for x in inputs_of(node):
                self.readers[x][node] = None
                self._connect(self.writer[x], node)

    def _connect(self, writer: Node, reader: Node) -> None:
        self.add_edge(writer, reader)
        pending = [(writer, reader)]
        while pending:
            first, second = pending.pop()
            if self.rank[second] <= self.rank[first]:
                self.rank[second] = self.rank[first] + 1
                pending += ((second, third) for third in self.successors(second))

    def replace(self, before: Collection[Region], after: Sequence[Region]) -> None:
        """Also removes each kernel whose last reader now recomputes its value."""
        sources = [node for old in before for node in self.predecessors(old)]
        for old in before:
            self._remove(old)
        self.add(after)
        for x in (x for old in before for x in old.outputs):
            for reader in self.readers[x]:
                self._connect(self.writer[x], reader)
        while sources:
            node = sources.pop()
            is_unread = node in self and not self.succ[node]
            if is_unread and isinstance(node, Region) and self.root not in node.outputs:
                sources += self.predecessors(node)
                self._remove(node)

    def _remove(self, region: Region) -> None:
        self.remove_node(region)
        for x in region.inputs:
            del self.readers[x][region]

    def has_detour(self, a: Node, b: Node) -> bool:
        """Whether a third kernel must run after one of two kernels and before the other."""
        first, last = sorted((a, b), key=self.rank.__getitem__)

        def onward(node: Node) -> Iterable[Node]:
            return (x for x in self.successors(node) if self.rank[x] < self.rank[last])

        return any(self.has_edge(x, last) for _, x in nx.generic_bfs_edges(self, first, onward))
