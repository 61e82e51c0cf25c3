"""Removes the instructions that the root does not need. XLA counterpart: HloDCE."""

import networkx as nx

from xlapy.hlo.graph import Computation


def eliminate_dead_code(computation: Computation) -> bool:
    graph = computation.graph
    live = {computation.root, *computation.parameters, *nx.ancestors(graph, computation.root)}
    dead = [x for x in graph if x not in live]
    graph.remove_nodes_from(dead)
    return bool(dead)
