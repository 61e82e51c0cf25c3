"""Turns an optimised module into a `Program`: buffers get places, and steps become thunks.

Fusions that differ only in their names share one kernel, as the layers of a model do.

XLA counterpart: ThunkEmitter.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from xlapy.codegen.device_loop import emit_device_loop
from xlapy.codegen.host_thunks import host_thunks
from xlapy.codegen.linker import UNIT
from xlapy.codegen.merge_sort import Pass, emit_merge_sort
from xlapy.codegen.radix_sort import emit_radix_kernels
from xlapy.codegen.side_by_side import side_by_side
from xlapy.codegen.source import emit_kernel
from xlapy.codegen.writer import identifier
from xlapy.errors import ArgumentError
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import integer_type
from xlapy.hlo.fingerprint import fingerprints
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.unit import UnitCall
from xlapy.hlo.shape import Shape, TupleShape, leaf_range, leaves
from xlapy.passes.buffer_assignment import (
    Branch,
    Buffer,
    Copy,
    Launch,
    Loop,
    Shared,
    SideBySide,
    Step,
    assign_buffers,
)
from xlapy.passes.dataflow import Dataflow
from xlapy.passes.fusion.planner import Estimate, Planner
from xlapy.passes.fusion.plans import Plan, UpdatePlan
from xlapy.passes.fusion.region import Region
from xlapy.passes.heap_simulator import lifetimes, padded, place
from xlapy.passes.horizontal_fusion import fuse_horizontally
from xlapy.passes.loop_state import position
from xlapy.passes.loops.residence import stacked_positions
from xlapy.passes.sort_plan import plan_radix_sort
from xlapy.program import (
    ALIGNMENT,
    CONSTANTS,
    FIRST_ARGUMENT,
    RANK,
    TEMPORARIES,
    ConditionalThunk,
    HostThunk,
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


def signature_of(module: Module) -> Signature:
    parameters = module.entry.parameters
    shapes, names = tuple(x.shape for x in parameters), tuple(x.name for x in parameters)
    return Signature(shapes, module.entry.root.shape, names)


def emit_program(
    module: Module,
    signature: Signature,
    visible: Signature,
    planner: Planner,
    *,
    is_callee: bool = False,
) -> Program:
    arguments, results, slices = allocate_arrays(module)
    for buffer, value in zip(results, Dataflow(module.entry).outputs, strict=True):
        buffer.is_pinned = value.is_pinned and buffer not in arguments
    shared, blob = Shared(planner.device), bytearray(ALIGNMENT * bool(module.ranks))
    slices[shared.rank] = RANK
    steps = assign_buffers(module.entry, arguments, results, shared)
    if planner.device.is_gpu and "horizontal_fusion" not in planner.options.disable:
        steps = fuse_horizontally(steps, partial(_price, planner), planner.device)
    for data, buffer in shared.constants.items():
        slices[buffer] = Slice(CONSTANTS, len(blob), len(data))
        blob += data.ljust(padded(len(data)), b"\0")
    lives, ends = {b: life for b, life in lifetimes(steps).items() if b not in slices}, [0]
    for is_pinned in False, True:
        offsets, size = place({b: life for b, life in lives.items() if b.is_pinned == is_pinned})
        slices |= {
            b: Slice(TEMPORARIES, ends[-1] + offset, b.size) for b, offset in offsets.items()
        }
        ends.append(ends[-1] + size)
    given = {slices[b].allocation: b not in results for b in arguments} | {CONSTANTS: True}
    is_alone = len(steps) == 1 and isinstance(steps[0], Launch | Copy | SideBySide)
    if is_callee:  # Its caller's kernels run before it, and write its arguments.
        given, is_alone = {CONSTANTS: True}, False
    overlaps = not is_alone and "overlap" not in planner.options.disable
    thunk = _ThunkEmitter(module, planner, slices, given if overlaps else None).sequence(steps)
    if unknown := sorted(dict(planner.options.edits).keys() - {k.name for k in thunk.prepare()}):
        names = ", ".join(dict.fromkeys(kernel.name for kernel in thunk.prepare()))
        raise ArgumentError(f"cannot edit {unknown[0]!r}; the kernels are {names}")
    places = tuple(slices[buffer].allocation for buffer in results)
    pinned = frozenset(slices[buffer].allocation for buffer in results if buffer.is_pinned)
    return Program(
        signature, visible, thunk, bytes(blob), ends[2], places, ends[2] - ends[1], pinned
    )


def _copier(shape: Shape) -> Computation:
    word = integer_type("unsigned", 8 * min(8, shape.dtype.numpy.itemsize))
    words = Shape(word, (shape.nbytes * 8 // word.bits,))
    return builder.build("copy", [words], lambda x: builder.apply("copy", x))


def _price(planner: Planner, step: Step) -> Estimate | None:
    """Of a step that might share its launch. An edited kernel might not bear that."""
    match step:
        case Copy(shape):
            return planner.plan(Region.of_computation(_copier(shape)))
        case Launch(Instruction(ops.Fusion(fused, _, plan), name=name)):
            if identifier(name) not in dict(planner.options.edits):
                return planner.estimate(Region.of_computation(fused), plan)
    return None


def _header(source: str, name: str) -> list[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ArgumentError(f"the edit of {name}, line {error.lineno}: {error.msg}") from None
    return [
        ast.dump(x.args) for x in tree.body if isinstance(x, ast.FunctionDef) and x.name == name
    ]


class _ThunkEmitter:
    def __init__(
        self,
        module: Module,
        planner: Planner,
        slices: dict[Buffer, Slice],
        given: dict[int, bool] | None,
    ) -> None:
        # If kernels may overlap: the allocations that a call starts with, and whether they stay so.
        self.given = given
        self.untouched = set(given or ())  # Those that no thunk has written so far.
        self.planner, self.slices, self.fingerprints = planner, slices, fingerprints(module)
        self.kernels: dict[Hashable, Kernel] = {}

    def sequence(self, steps: list[Step]) -> SequentialThunk:
        thunks = []
        for step in steps:
            if not isinstance(step, Launch | Copy | SideBySide):
                self.untouched.clear()  # A later turn comes after all that a loop writes.
            for thunk in self.thunks(step):
                thunks.append(thunk)
                if isinstance(thunk, KernelThunk):
                    self.untouched -= {buffer.allocation for buffer in thunk.outputs}
                else:
                    self.untouched.clear()
        return SequentialThunk(tuple(thunks))

    def places(self, buffers: list[Buffer]) -> list[Slice]:
        return [self.slices[buffer.home] for buffer in buffers]

    def thunks(
        self, step: Step
    ) -> Iterator[KernelThunk | WhileThunk | ConditionalThunk | HostThunk]:
        match step:
            case Loop(condition, predicate, body, trip_count):
                yield WhileThunk(
                    self.sequence(condition),
                    self.slices[predicate.home],
                    self.sequence(body),
                    trip_count,
                )
            case Branch(index, branches):
                yield ConditionalThunk(self.slices[index.home], tuple(map(self.sequence, branches)))
            case Copy(shape, source, target):
                yield self.launch_own(_copier(shape), [source], [target])
            case SideBySide(steps):
                thunk = side_by_side(list(self.sequence(steps).launches()))
                yield replace(thunk, kernel=self.edited(thunk.kernel))
            case Launch(Instruction(ops.Fusion(fused, _, plan)) as x, inputs, outputs):
                thunk = self.launch(x.name, fused, self.fingerprints[fused], plan, inputs, outputs)
                yield replace(thunk, fusions=(x.name,), kernel=self.edited(thunk.kernel))
            case Launch(Instruction(ops.While(_, body)) as x, inputs, outputs):
                yield self.device_loop(x, body, self.places(inputs), self.places(outputs))
            case Launch(Instruction(UnitCall(number=number)), inputs, outputs):
                given, made = tuple(self.places(inputs)), tuple(self.places(outputs))
                yield KernelThunk(UNIT, given, made, (), (number,))
            case Launch(x, inputs, outputs) if not isinstance(x.op, ops.Sort):
                yield from host_thunks(x, self.places(inputs), self.places(outputs))
            case Launch(x, inputs, outputs, scratch):
                yield from self.sort(x, inputs, outputs, scratch)

    def device_loop(
        self, x: Instruction, body: Computation, read: list[Slice], written: list[Slice]
    ) -> KernelThunk:
        changed = (y for n, y in enumerate(body.root.operands) if position(y) != n)
        stacks = stacked_positions(body)
        fresh = (s for s, y in zip(written, changed, strict=True) if y not in stacks)
        kernel = self.edited(emit_device_loop(x, self.planner.device))
        phases = tuple(y.name for y in Dataflow(body).steps)
        return KernelThunk(kernel, tuple(read), tuple(written), tuple(fresh), fusions=phases)

    def edited(self, kernel: Kernel) -> Kernel:
        if (source := dict(self.planner.options.edits).get(kernel.name)) is None:
            return kernel
        if _header(source, kernel.name) != _header(kernel.source, kernel.name):
            raise ArgumentError(f"the edit of {kernel.name} must keep its name and its parameters")
        return replace(kernel, source=source)

    def sort(
        self, x: Instruction, sources: list[Buffer], outputs: list[Buffer], scratch: list[Buffer]
    ) -> Iterator[KernelThunk]:
        """Passes go back and forth between the scratch and the outputs, and end in the outputs."""
        spare, counters, device = (
            scratch[: len(outputs)],
            scratch[len(outputs) :],
            self.planner.device,
        )

        def thunk(
            kernel: Kernel, read: list[Buffer], written: list[Buffer], *scalars: int
        ) -> KernelThunk:
            inputs, fresh = tuple(self.places(read)), tuple(self.places(written))
            return KernelThunk(kernel, inputs, fresh, fresh, scalars)

        if radix := plan_radix_sort(x, device):
            count, distribute = emit_radix_kernels(x, radix, device)
            passes = [
                Pass(distribute, (bit,)) for bit in range(0, radix.key.root.array.dtype.bits, 8)
            ]
            summed = builder.build(
                "sum_counts", [radix.counts], lambda y: builder.cumulative("add", y, 1)
            )
        else:
            passes = emit_merge_sort(x, device)
        for number, (kernel, scalars) in enumerate(passes):
            targets = outputs if (len(passes) - number) % 2 else spare
            if radix:
                yield thunk(count, [sources[radix.operand]], counters[:1], *scalars)
                yield self.launch_own(summed, counters[:1], counters[1:])
            yield thunk(kernel, sources + counters[1:], targets, *scalars)
            sources = targets

    def launch_own(
        self, fused: Computation, inputs: list[Buffer], outputs: list[Buffer]
    ) -> KernelThunk:
        """Launches a small computation that is not part of the module."""
        plan = self.planner.plan(Region.of_computation(fused)).plan
        return self.launch(fused.name, fused, (fused.name, fused.root.shape), plan, inputs, outputs)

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
        given = None
        if self.given is not None and self.planner.device.is_hopper:
            given = tuple(
                (s.allocation in self.untouched and s not in written)
                or self.given.get(s.allocation)
                for s in read
            )
        key = identity, plan, tuple(in_place.items()), given
        if key not in self.kernels:
            estimate, device = (
                self.planner.estimate(Region.of_computation(fused), plan),
                self.planner.device,
            )
            self.kernels[key] = emit_kernel(name, fused, estimate, in_place, given, device)
        fresh = [] if isinstance(plan, UpdatePlan) else [s for s in written if s not in read]
        return KernelThunk(
            self.kernels[key],
            tuple(s for s in read if s not in written),
            tuple(written),
            tuple(fresh),
        )
