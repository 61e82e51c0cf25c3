"""Wraps a schedule's task in a function and a file.

On a GPU the function runs the task once, for the block that it finds itself in. On a CPU it runs
it for a range of blocks, and a pool of threads shares out the ranges.
"""

from __future__ import annotations

from collections.abc import Mapping

from xlapy.codegen.addressing import IndexOverflowError
from xlapy.codegen.elemental import Emitter
from xlapy.codegen.schedules import emit_task
from xlapy.codegen.writer import Names, indented
from xlapy.device import DeviceDescription
from xlapy.hlo.element_type import S32, S64, ElementType
from xlapy.hlo.graph import Computation
from xlapy.passes.fusion.accesses import trace_accesses
from xlapy.passes.fusion.plans import Plan
from xlapy.passes.fusion.region import Region
from xlapy.program import Kernel

CUDA_IMPORTS = ["from numba import cuda", ""]
IMPORTS = ["from xlapy.codegen.language import *", "", ""]


def emit_kernel(
    name: str, fused: Computation, plan: Plan, in_place: Mapping[int, int], device: DeviceDescription
) -> Kernel:
    """Its parameters are the inputs, then the outputs. `in_place` maps an input to the output that
    overwrites it, and such an input has no parameter of its own.
    """
    try:
        return _emit(name, fused, plan, in_place, device, S32 if device.is_gpu else S64)
    except IndexOverflowError:
        return _emit(name, fused, plan, in_place, device, S64)


def _emit(
    name: str,
    fused: Computation,
    plan: Plan,
    in_place: Mapping[int, int],
    device: DeviceDescription,
    index_type: ElementType,
) -> Kernel:
    names, region = Names(), Region.of_computation(fused)
    name = names(name)
    outputs = {x: names(f"out_{x.name}" if len(region.outputs) > 1 else "out") for x in region.outputs}
    inputs = {x: names(x.name) for n, x in enumerate(fused.parameters) if n not in in_place}
    overwritten = {fused.parameters[n]: outputs[region.outputs[m]] for n, m in in_place.items()}
    emitter = Emitter(inputs | overwritten, index_type, names)
    emit_task(emitter, trace_accesses(region, plan), outputs)

    parameters = [f"{buffer}: Input[{x.array.dtype}]," for x, buffer in inputs.items()]
    parameters += [f"{buffer}: Output[{x.array.dtype}]," for x, buffer in outputs.items()]
    shapes = [x.shape for x in (*inputs, *outputs)]
    parameters = [f"{text}  # {shape}" for text, shape in zip(parameters, shapes, strict=True)]
    task, body = list(emitter.code.top.render()), emitter.addressing.lane_definitions()
    if device.is_gpu:
        body += [f"{x} = {index_type}(cuda.{x}Idx.x)" for x in ("block", "thread")] + task
    else:
        parameters = ["first: int,", "last: int,", *parameters]
        body += ["for task in range(first, last):", *indented([f"block = {index_type}(task)", *task])]
    tile = f"{plan.repeats} x {plan.width} elements"
    threads = f" of {plan.threads} threads" * device.is_gpu
    lines = [f'"""{plan.schedule.title()} schedule: {plan.blocks} blocks{threads}, tiles of {tile}."""', ""]
    lines += CUDA_IMPORTS * device.is_gpu + IMPORTS
    for _, definition in emitter.functions.values():
        lines += [*definition, "", ""]
    lines += [f"def {name}(", *indented(parameters), "):", *indented(body), ""]
    return Kernel(name, "\n".join(lines), plan.blocks, plan.threads)
