"""Wraps a schedule's task in a function and a file.

On a GPU the function runs the task once, for the block that it finds itself in. On a CPU it runs
it for a range of blocks, and a pool of threads shares out the ranges.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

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
from xlapy.passes.fusion.work import streamed_arrays
from xlapy.program import Kernel

CUDA_IMPORTS = ["from numba import cuda", ""]
IMPORTS = ["from xlapy.codegen.language import *", "", ""]


def emit_kernel(
    name: str,
    fused: Computation,
    plan: Plan,
    in_place: Mapping[int, int],
    device: DeviceDescription,
) -> Kernel:
    """Its parameters are the inputs, then the outputs. `in_place` maps an input to the output that
    overwrites it, and such an input has no parameter of its own.
    """
    try:
        return _emit(name, fused, plan, in_place, device, index_type_for(0, device))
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
    outputs = {
        x: names(f"out_{x.name}" if len(region.outputs) > 1 else "out") for x in region.outputs
    }
    inputs = {x: names(x.name) for n, x in enumerate(fused.parameters) if n not in in_place}
    overwritten = {fused.parameters[n]: outputs[region.outputs[m]] for n, m in in_place.items()}
    emitter = Emitter(inputs | overwritten, index_type, names)
    accesses, buffers = trace_accesses(region, plan), inputs | outputs
    emitter.addressing.streamed = {
        buffers[x] for x in streamed_arrays(accesses, device) if x in buffers
    }
    emit_task(emitter, accesses, outputs)

    parameters = [f"{buffer}: Input[{x.array.dtype}]," for x, buffer in inputs.items()]
    parameters += [f"{buffer}: Output[{x.array.dtype}]," for x, buffer in outputs.items()]
    shapes = [x.shape for x in (*inputs, *outputs)]
    parameters = [f"{text}  # {shape}" for text, shape in zip(parameters, shapes, strict=True)]
    for (buffer, (_, _, dims, strides, box)), parameter in emitter.tensor_maps.items():
        parameters.append(
            f"{parameter}: TensorMap,  # {buffer} as {dims} by {strides}, {box} a box"
        )
    maps = tuple(
        ([*inputs.values(), *outputs.values()].index(b), m) for b, m in emitter.tensor_maps
    )
    title = f"{plan.schedule.title()} schedule, tiles of {plan.repeats} x {plan.width} elements"
    task = list(emitter.code.top.render())
    return wrap_task(
        Kernel(name, "", plan.blocks, plan.threads, tensor_maps=maps),
        title,
        parameters,
        task,
        emitter,
        device,
    )


def index_type_for(largest: int, device: DeviceDescription) -> ElementType:
    """A GPU computes in 32 bits. A CPU would only have to extend them for each address."""
    return S32 if device.is_gpu and largest <= S32.limits[1] else S64


def wrap_task(
    kernel: Kernel,
    title: str,
    parameters: list[str],
    task: list[str],
    emitter: Emitter,
    device: DeviceDescription,
) -> Kernel:
    """`kernel` with its source."""
    body, index_type = emitter.addressing.lane_definitions(), emitter.addressing.index_type
    if device.is_gpu:
        body += [f"{x} = {index_type}(cuda.{x}Idx.x)" for x in ("block", "thread")] + task
    else:
        parameters = ["first: int,", "last: int,", *parameters]
        body += [
            "for task in range(first, last):",
            *indented([f"block = {index_type}(task)", *task]),
        ]
    threads = f" of {kernel.threads} threads" * device.is_gpu
    lines = [
        f'"""{title}: {kernel.blocks} blocks{threads}."""',
        "",
        *CUDA_IMPORTS * device.is_gpu,
        *IMPORTS,
    ]
    for _, definition in emitter.functions.values():
        lines += [*definition, "", ""]
    lines += [f"def {kernel.name}(", *indented(parameters), "):", *indented(body), ""]
    return replace(kernel, source="\n".join(lines))
