"""Wraps a schedule's task in a function and a file.

On a GPU the function runs the task once, for the block that it finds itself in. On a CPU it runs
it for a range of blocks, and a pool of threads shares out the ranges.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from xlapy.codegen.addressing import IndexOverflowError
from xlapy.codegen.elemental import Emitter
from xlapy.codegen.schedules import emit_task
from xlapy.codegen.writer import Names, indented
from xlapy.device import DeviceDescription
from xlapy.hlo.element_type import S32, S64, ElementType
from xlapy.hlo.graph import Computation, Instruction
from xlapy.passes.fusion.accesses import Accesses, trace_accesses
from xlapy.passes.fusion.cost_model import resident_blocks
from xlapy.passes.fusion.dot_plan import SkinnyPlan
from xlapy.passes.fusion.planner import Estimate
from xlapy.passes.fusion.plans import RowPlan
from xlapy.passes.fusion.region import Region
from xlapy.passes.fusion.work import streamed_arrays
from xlapy.passes.overlap import Overlap, plan_overlap
from xlapy.program import Kernel

CUDA_IMPORTS = ["from numba import cuda", ""]
IMPORTS = ["from xlapy.codegen.language import *", "", ""]


def emit_kernel(
    name: str,
    fused: Computation,
    estimate: Estimate,
    in_place: Mapping[int, int],
    given: Sequence[bool | None] | None,
    device: DeviceDescription,
) -> Kernel:
    """Its parameters are the inputs, then the outputs.

    `in_place` maps an input to the output that overwrites it, and such an input has no parameter
    of its own. `given` is as for `plan_overlap`, or `None` if the kernel must not overlap.
    """
    accesses, overlap = trace_accesses(Region.of_computation(fused), estimate.plan), None
    if given is not None:
        inputs = dict(zip(fused.parameters, given, strict=True))
        overlap = plan_overlap(accesses, inputs, estimate, device)
    emit = partial(_emit, name, fused, accesses, in_place, overlap, device)
    kernel = fitting_index_type(emit, device)
    # Left to itself, the assembler might take a few registers too many for a second block.
    resident = resident_blocks(estimate.work, device) if accesses.nest and device.is_gpu else 0
    if overlap and overlap.preloaded and isinstance(estimate.plan, SkinnyPlan):
        resident = min(resident_blocks(estimate.work, device), 2)
    if isinstance(plan := estimate.plan, RowPlan) and plan.cluster > 1:
        # A cluster needs its places in one group of processors, so some always stay empty.
        fitting = device.registers_per_processor // plan.threads // (plan.repeats * plan.width + 16)
        resident = min(fitting, plan.blocks // device.processors + 2)
    return replace(
        kernel, seconds=estimate.seconds, resident=resident, starts_early=overlap is not None
    )


def _emit(
    name: str,
    fused: Computation,
    accesses: Accesses,
    in_place: Mapping[int, int],
    overlap: Overlap | None,
    device: DeviceDescription,
    index_type: ElementType,
) -> Kernel:
    names, region, plan = Names(), accesses.region, accesses.plan
    name = names(name)
    outputs = {
        x: names(f"out_{x.name}" if len(region.outputs) > 1 else "out") for x in region.outputs
    }
    inputs = {x: names(x.name) for n, x in enumerate(fused.parameters) if n not in in_place}
    overwritten = {fused.parameters[n]: outputs[region.outputs[m]] for n, m in in_place.items()}
    emitter, buffers = Emitter(inputs | overwritten, index_type, names), inputs | outputs
    emitter.addressing.streamed = {
        buffers[x] for x in streamed_arrays(accesses, device) if x in buffers
    }
    if not device.is_gpu:  # Twice as many fit a register, and only these divide as vectors.
        emitter.addressing.lane_type = S32
    emitter.early = set(overlap.preloaded if overlap else ())
    emit_task(emitter, accesses, outputs)
    task = list(emitter.code.top.render())
    if overlap:
        task[:0] = [
            *["release_next_kernel()"] * overlap.releases,
            *(
                f"prefetch({emitter.buffers[x]}, {size}, block, {overlap.prefetching_blocks})"
                for x, size in overlap.prefetched.items()
            ),
            *emitter.code.preamble.render(),
            "wait_for_earlier_kernels()",
        ]

    kinds = {x: "Pending" if overlap and x not in overlap.settled else "Input" for x in inputs}
    kinds |= dict.fromkeys(emitter.early, "Preloaded")
    arrays = [
        *((x, kinds[x], inputs[x]) for x in inputs),
        *((x, "Output", outputs[x]) for x in outputs),
    ]
    parameters = [parameter_line(buffer, kind, x) for x, kind, buffer in arrays]
    maps = []
    for (buffer, form), parameter in emitter.tensor_maps.items():
        parameters.append(
            f"{parameter}: TensorMap,  # {form.dims} by {form.strides}, {form.box} a box"
        )
        maps.append(([own for _, _, own in arrays].index(buffer), form))
    kernel = Kernel(name, "", plan.blocks, plan.threads, tensor_maps=tuple(maps))
    title = f"{plan.schedule.title()} schedule, tiles of {plan.repeats} x {plan.width} elements"
    return wrap_task(kernel, title, parameters, task, emitter, device)


def parameter_line(buffer: str, kind: str, x: Instruction) -> str:
    return f"{buffer}: {kind}[{x.array.dtype}],  # {x.shape}"


def fitting_index_type(emit: Callable[[ElementType], Kernel], device: DeviceDescription) -> Kernel:
    try:
        return emit(index_type_for(0, device))
    except IndexOverflowError:
        return emit(S64)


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
