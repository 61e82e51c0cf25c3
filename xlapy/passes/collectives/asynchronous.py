"""Puts all that leaves the device in one order, and splits each collective in two.

    y = all-reduce(x)    ->    started = all-reduce-start(x);  y = all-reduce-done(started)

Ranks must issue their collectives in the same order, but may fuse differently, since each tunes on
its own device. So the order is fixed here, before any pass looks at the device: what is ready
soonest goes first. One collective is under way at a time, and the scheduler puts kernels beside it.

XLA counterpart: CollectivesScheduleLinearizer and AsyncCollectiveCreator.
"""

import networkx as nx

from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.collective import HALVES, AllGather, AllReduce, CollectivePermute
from xlapy.hlo.shape import AnyShape, TupleShape
from xlapy.passes.collectives.legalize import collectives_of
from xlapy.passes.collectives.ordering import chain
from xlapy.passes.dataflow import runs_on_host
from xlapy.passes.dce import eliminate_dead_code


def _soonest_first(computation: Computation) -> list[Instruction]:
    eliminate_dead_code(computation)
    generations = nx.topological_generations(computation.graph)
    return [x for generation in generations for x in sorted(generation, key=lambda x: x.id)]


def make_asynchronous(module: Module) -> None:
    chain(module, runs_on_host, _soonest_first)
    for x, op in collectives_of(module):
        (start, done), (operand,) = HALVES[type(op)], x.operands
        is_bare = isinstance(op, AllGather | CollectivePermute)  # As XLA spells them.
        taken: AnyShape = operand.shape if is_bare else TupleShape((operand.shape,))
        shape = x.shape if isinstance(op, AllReduce) else TupleShape((taken, x.shape))
        started = x.parent.add_copy(x, operand, op=start(**vars(op) | {"shape": shape}))
        started.name = f"{x.name}.start"
        x.parent.replace(x, x.parent.add_copy(x, started, op=done(x.shape)))
