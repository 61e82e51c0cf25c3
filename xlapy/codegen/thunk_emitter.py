"""Turns an optimised module into a `Program`: buffers get places, and steps become thunks.

Fusions that differ only in their names share one kernel, as the layers of a model do.

XLA counterpart: ThunkEmitter.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from xlapy.codegen.sort import emit_sort
from xlapy.codegen.source import emit_kernel
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import integer_type
from xlapy.hlo.fingerprint import fingerprints
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.shape import Shape, TupleShape, leaf_range, leaves
from xlapy.passes.buffer_assignment import Branch, Buffer, Copy, Launch, Loop, Step, assign_buffers
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.plans import Plan, UpdatePlan
from xlapy.passes.fusion.region import Region
from xlapy.passes.heap_simulator import lifetimes, padded, place
from xlapy.program import (
    CONSTANTS,
    FIRST_ARGUMENT,
    TEMPORARIES,
    ConditionalThunk,
    Kernel,
    KernelThunk,
    Program,
    SequentialThunk,
    Signature,
    Slice,
    WhileThunk,
)


def allocate_arrays(module: Module) -> tuple[list[Buffer], list[Buffer], dict[Buffer, Slice]]:
    """Buffers for the arrays of the arguments and of the result, and their places."""
    entry = module.entry
    parameters = TupleShape(tuple(x.shape for x in entry.parameters))
    arguments = [Buffer(shape.nbytes) for shape in leaves(parameters)]
    results = [Buffer(shape.nbytes) for shape in leaves(entry.root.shape)]
    for result_path, number, path in module.aliases:
        donated = leaf_range(parameters, (number, *path))
        for leaf, argument in zip(leaf_range(entry.root.shape, result_path), donated, strict=True):
            results[leaf] = arguments[argument]
    numbered = enumerate(dict.fromkeys(arguments + results), FIRST_ARGUMENT)
    return (
        arguments,
        results,
        {buffer: Slice(number, 0, buffer.size) for number, buffer in numbered},
    )


def emit_program(
    module: Module, signature: Signature, visible: Signature, planner: Planner
) -> Program:
    arguments, results, slices = allocate_arrays(module)
    constants, blob = dict[bytes, Buffer](), bytearray()
    steps = assign_buffers(module.entry, arguments, results, constants)
    for data, buffer in constants.items():
        slices[buffer] = Slice(CONSTANTS, len(blob), len(data))
        blob += data.ljust(padded(len(data)), b"\0")
    offsets, arena = place({b: life for b, life in lifetimes(steps).items() if b not in slices})
    slices |= {
        buffer: Slice(TEMPORARIES, offset, buffer.size) for buffer, offset in offsets.items()
    }
    thunk = _ThunkEmitter(module, planner, slices).sequence(steps)
    return Program(
        signature, visible, thunk, bytes(blob), arena, tuple(slices[b].allocation for b in results)
    )


class _ThunkEmitter:
    def __init__(self, module: Module, planner: Planner, slices: dict[Buffer, Slice]) -> None:
        self.planner, self.slices, self.fingerprints = planner, slices, fingerprints(module)
        self.kernels: dict[Hashable, Kernel] = {}

    def sequence(self, steps: list[Step]) -> SequentialThunk:
        return SequentialThunk(tuple(thunk for step in steps for thunk in self.thunks(step)))

    def places(self, buffers: list[Buffer]) -> list[Slice]:
        return [self.slices[buffer.home] for buffer in buffers]

    def thunks(self, step: Step) -> Iterator[KernelThunk | WhileThunk | ConditionalThunk]:
        match step:
            case Loop(condition, predicate, body):
                yield WhileThunk(
                    self.sequence(condition), self.slices[predicate.home], self.sequence(body)
                )
            case Branch(index, branches):
                yield ConditionalThunk(self.slices[index.home], tuple(map(self.sequence, branches)))
            case Copy(shape, source, target):
                word = integer_type("unsigned", 8 * min(8, shape.dtype.numpy.itemsize))
                words = Shape(word, (shape.nbytes * 8 // word.bits,))
                fused = builder.build("copy", [words], lambda x: builder.apply("copy", x))
                plan = self.planner.plan(Region.of_computation(fused)).plan
                yield self.launch("copy", fused, words, plan, [source], [target])
            case Launch(Instruction(ops.Fusion(fused, _, plan)) as x, inputs, outputs):
                yield self.launch(x.name, fused, self.fingerprints[fused], plan, inputs, outputs)
            case Launch(x, inputs, outputs, scratch):
                passes, sources = emit_sort(x, self.planner.device), self.places(inputs)
                for remaining, (kernel, scalars) in reversed(list(enumerate(reversed(passes)))):
                    targets = self.places(scratch if remaining % 2 else outputs)
                    yield KernelThunk(kernel, (*sources, *targets), tuple(targets), scalars)
                    sources = targets

    def launch(
        self,
        name: str,
        fused: Computation,
        identity: Hashable,
        plan: Plan,
        inputs: list[Buffer],
        outputs: list[Buffer],
    ) -> KernelThunk:
        read, written = self.places(inputs), self.places(outputs)
        in_place = {n: written.index(place) for n, place in enumerate(read) if place in written}
        key = identity, plan, tuple(in_place.items())
        if key not in self.kernels:
            kernel = emit_kernel(name, fused, plan, in_place, self.planner.device)
            seconds = self.planner.price(Region.of_computation(fused), plan).seconds
            self.kernels[key] = replace(kernel, seconds=seconds)
        fresh = [] if isinstance(plan, UpdatePlan) else [s for s in written if s not in read]
        return KernelThunk(
            self.kernels[key], (*(s for s in read if s not in written), *written), tuple(fresh)
        )
