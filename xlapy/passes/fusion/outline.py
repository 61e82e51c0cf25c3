"""Writes fusion's decisions into the graph: each region becomes a `fusion` instruction.

XLA counterpart: HloComputation::CreateFusionInstruction.
"""

from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.dce import eliminate_dead_code
from xlapy.passes.fusion.plans import Plan, TeamPlan
from xlapy.passes.fusion.region import Region


def outline(computation: Computation, planned: list[tuple[Region, Plan]]) -> None:
    # All bodies are copied first, while every member still has its original operands.
    bodies = [(region, plan, body_of(region)) for region, plan in planned]
    results: dict[Instruction, Instruction] = {}
    for region, plan, body in bodies:
        kind = "kInput" if isinstance(plan, TeamPlan) else "kLoop"
        op = ops.Fusion(body, kind, plan)
        fusion = computation.add(op, *region.inputs, name=f"{plan.schedule}_{region.name}")
        fusion.origin = region.outputs[0].origin
        for output, result in zip(region.outputs, builder.elements(fusion), strict=True):
            results[output], result.origin = result, output.origin
    for x in list(computation.graph):
        computation.set_operands(x, (results.get(y, y) for y in x.operands))
    computation.root = results.get(computation.root, computation.root)
    eliminate_dead_code(computation)


def body_of(region: Region) -> Computation:
    body = Computation(f"fused_{region.name}")
    copies = {x: body.parameter(x.shape, x.name) for x in region.inputs}
    for x in region.inputs:
        copies[x].origin = x.origin
    for x in region.ordered:
        copies[x] = body.add_copy(x, *(copies[y] for y in x.operands))
    body.root = builder.one_or_tuple([copies[x] for x in region.outputs])
    return body
