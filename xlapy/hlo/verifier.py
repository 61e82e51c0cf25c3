"""Checks that a module is well formed, as the parser leaves it and as every pass must.

XLA counterpart: HloVerifier.
"""

import networkx as nx

from xlapy.errors import ShapeError
from xlapy.hlo.graph import Computation, Module, infer_shape
from xlapy.hlo.ops import Parameter
from xlapy.hlo.ops.base import require
from xlapy.hlo.shape import AnyShape, Dims, TupleShape


def verify(module: Module) -> None:
    """Raises `ShapeError` at the first fault."""
    computations = module.computations()
    position = {computation: number for number, computation in enumerate(computations)}
    for computation in computations:
        for callee in computation.callees:
            require(position[callee] < position[computation], f"{callee.name} calls itself")
        _verify_computation(computation)
    verify_signature(module)


def _verify_computation(computation: Computation) -> None:
    graph, name = computation.graph, computation.name
    require(getattr(computation, "root", None) in graph, f"{name} has no root")
    if not nx.is_directed_acyclic_graph(graph):
        raise ShapeError(f"{name} has the cycle {[x for x, *_ in nx.find_cycle(graph)]}")
    numbers = {x: x.op.number for x in graph if isinstance(x.op, Parameter)}
    listed = {x: number for number, x in enumerate(computation.parameters)}
    require(numbers == listed, f"the parameters of {name} are not numbered from 0")
    for x in graph:
        try:
            require(x.parent is computation, "it belongs to another computation")
            require(set(graph.predecessors(x)) == set(x.operands), "its edges are not its operands")
            inferred = infer_shape(x.op, [operand.shape for operand in x.operands])
            if inferred != x.shape:
                raise ShapeError(f"it gives {inferred}, not {x.shape}")
        except ShapeError as error:
            line = f"line {x.origin.line}: " if x.origin else ""
            raise ShapeError(f"{line}{x.name} = {x.op.opcode}: {error}") from None


def verify_signature(module: Module) -> None:
    """Checks what the header says about the entry computation."""
    parameters, result = [x.shape for x in module.entry.parameters], module.entry.root.shape
    if module.entry_layout not in (None, (*parameters, result)):
        actual = f"{TupleShape(tuple(parameters))} -> {result}"
        raise ShapeError(f"entry_computation_layout does not match the entry's {actual}")
    for result_path, number, path in module.aliases:
        donated = _part(TupleShape(tuple(parameters)), (number, *path))
        aliased = _part(result, result_path)
        require(donated == aliased, f"a result of {aliased} cannot alias a parameter of {donated}")
    for side in [a.result_path for a in module.aliases], [a[1:] for a in module.aliases]:
        require(len(set(side)) == len(side), "an array takes part in two aliases")


def _part(shape: AnyShape, path: Dims) -> AnyShape:
    for index in path:
        if not isinstance(shape, TupleShape) or not 0 <= index < len(shape.elements):
            raise ShapeError(f"input_output_alias names element {index}, which {shape} lacks")
        shape = shape.elements[index]
    return shape
