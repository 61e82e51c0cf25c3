"""Gives every value a buffer, and inserts the copies that this needs.

Values form chains: a scatter, a dynamic-update-slice or a loop takes over the buffer of an
operand that nothing reads afterwards, and otherwise works on a copy. Then a chain that ends in a
result is moved into that result's buffer, if the buffer is free by the time that the chain starts.
That is all there is to donation and to loop state, whose buffers begin with an argument in them.

    state = (i, x)    body: x' = f(x), i' = i + 1    ->    both in place, no copy
    state = (x, y)    body: (y, x)                   ->    copies, through temporaries

XLA counterpart: HloAliasAnalysis, CopyInsertion and BufferAssigner.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.element_type import PRED
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.transfer import Transfer
from xlapy.hlo.ops.unit import UnitCall
from xlapy.hlo.packing import pack
from xlapy.hlo.shape import Shape
from xlapy.passes.dataflow import Dataflow, Value
from xlapy.passes.fusion.accesses import Accesses, accesses_of, updated_operands, updater
from xlapy.passes.fusion.plans import UpdatePlan
from xlapy.passes.loops.residence import stacked_positions
from xlapy.passes.scheduler import schedule
from xlapy.passes.sort_plan import scratch_sizes


@dataclass(eq=False)
class Buffer:
    """Some bytes that have no place yet."""

    size: int
    constant: bytes | None = None
    moved_to: Buffer | None = None
    is_pinned: bool = False  # Whether it is in host memory.

    @property
    def home(self) -> Buffer:
        buffer = self
        while buffer.moved_to is not None:
            buffer = buffer.moved_to
        return buffer


@dataclass
class Launch:
    instruction: Instruction
    inputs: list[Buffer]
    outputs: list[Buffer]
    scratch: list[Buffer] = field(default_factory=list)


@dataclass
class Copy:
    shape: Shape
    source: Buffer
    target: Buffer

    @property
    def inputs(self) -> list[Buffer]:
        return [self.source]

    @property
    def outputs(self) -> list[Buffer]:
        return [self.target]


@dataclass
class SideBySide:
    """Launches and copies that share a kernel."""

    steps: list[Step]

    @property
    def homes(self) -> list[Buffer]:
        own = (step for step in self.steps if isinstance(step, Launch | Copy))
        return list(dict.fromkeys(b.home for step in own for b in (*step.inputs, *step.outputs)))


@dataclass
class Loop:
    condition: list[Step]
    predicate: Buffer
    body: list[Step]
    trip_count: int | None


@dataclass
class Branch:
    index: Buffer
    branches: list[list[Step]]


Step = Launch | Copy | SideBySide | Loop | Branch


@dataclass
class Shared:
    """What all computations of a module have in common."""

    device: DeviceDescription
    constants: dict[bytes, Buffer] = field(default_factory=dict)
    rank: Buffer = field(default_factory=lambda: Buffer(4))


def assign_buffers(
    computation: Computation,
    inputs: list[Buffer],
    outputs: list[Buffer],
    shared: Shared,
) -> list[Step]:
    """Steps that read `inputs` and leave the root in `outputs`, the only inputs that they write."""
    return _Assigner(Dataflow(computation), inputs, outputs, shared).run()


@dataclass
class _Assigner:
    dataflow: Dataflow
    inputs: list[Buffer]
    outputs: list[Buffer]
    shared: Shared
    steps: list[Step] = field(default_factory=list)
    # For each buffer that is made here: when, and which kernel output (if one) it then holds.
    births: dict[Buffer, tuple[int, Value | None]] = field(default_factory=dict)

    def run(self) -> list[Step]:
        flow = self.dataflow
        self.accesses: Callable[[Instruction], Accesses] = cache(accesses_of)
        self.buffers = dict(zip(flow.inputs, self.inputs, strict=True))
        self.writable = set(self.outputs)
        order = schedule(flow, self._wanted_overwrites())
        self.last_read = {value: time for time, x in enumerate(order) for value in flow.operands(x)}
        self.last_read |= dict.fromkeys(flow.outputs, len(order))
        for time, x in enumerate(order):
            self._assign(x, time)
        self.deaths: dict[Buffer, int] = {}
        for value, buffer in self.buffers.items():
            death = self.last_read.get(value, self.births.get(buffer, (-1,))[0])
            self.deaths[buffer] = max(death, self.deaths.get(buffer, -1))
        self._move_into_outputs()
        self._reuse_dying_inputs()
        self._copy_into_outputs()
        return self.steps

    def _buffer(self, value: Value) -> Buffer:
        if isinstance(op := value.instruction.op, ops.Constant):
            data = pack(op.value).tobytes()
            return self.shared.constants.setdefault(data, Buffer(len(data), data))
        return self.shared.rank if isinstance(op, ops.ReplicaId) else self.buffers[value]

    def _updated(self, x: Instruction) -> list[tuple[Value, Value]]:
        """The results of a step that must begin as one of its operands, each with that operand."""
        flow = self.dataflow
        if isinstance(x.op, ops.While) and x.op.grid:
            stacks = stacked_positions(x.op.body).values()
            return [(flow.values[x][n], flow.operands(x)[n]) for n in stacks]
        if isinstance(x.op, ops.While):
            pairs = zip(flow.values[x], flow.operands(x), strict=True)
            return [(new, old) for new, old in pairs if new != old]
        if isinstance(x.op, UnitCall):
            olds = map(flow.operands(x).__getitem__, x.op.updated)
            return [(flow.values[x][n], old) for n, old in zip(x.op.in_place, olds, strict=True)]
        if isinstance(x.op, ops.Fusion) and isinstance(x.op.plan, UpdatePlan):
            update = updater(self.accesses(x).region)
            assert update is not None
            positions = map(x.op.callee.parameters.index, updated_operands(update))
            return [
                (new, flow.operands(x)[n]) for new, n in zip(flow.values[x], positions, strict=True)
            ]
        return []

    def _wanted_overwrites(self) -> Iterator[tuple[Value, Instruction]]:
        flow = self.dataflow
        yield from ((old, x) for x in flow.steps for _, old in self._updated(x))
        first_holder = dict(zip(self.inputs, flow.inputs, strict=True))
        for value, buffer in zip(flow.outputs, self.outputs, strict=True):
            if buffer in first_holder:
                yield first_holder[buffer], value.instruction

    def _may_overwrite(self, new: Value, buffer: Buffer) -> bool:
        """Whether a kernel can write one of its outputs over a buffer that it also reads."""
        x = new.instruction
        if not isinstance(x.op, ops.Fusion):
            return False
        held = [self._buffer(value).home for value in self.dataflow.operands(x)]
        readers = [
            p
            for p, held_in in zip(x.op.callee.parameters, held, strict=True)
            if held_in is buffer.home
        ]
        return self.accesses(x).may_overwrite(new.leaf, readers)

    def _fresh(self, value: Value, time: int, *, is_copy: bool = False) -> Buffer:
        buffer = self.buffers[value] = Buffer(value.shape.nbytes, is_pinned=value.is_pinned)
        self.births[buffer] = time, None if is_copy else value
        self.writable.add(buffer)
        return buffer

    def _assign(self, x: Instruction, time: int) -> None:
        flow = self.dataflow
        operands = [self._buffer(value) for value in flow.operands(x)]
        taken: set[Buffer] = set()
        for new, old in self._updated(x):
            buffer = self._buffer(old)
            is_free = (
                buffer in self.writable and buffer not in taken and self.last_read[old] == time
            )
            # A loop may also start from the same array in a place that it only reads.
            is_safe = (
                flow.operands(x).count(old) == [y for _, y in self._updated(x)].count(old)
                if isinstance(x.op, ops.While)
                else operands.count(buffer) == 1
                if isinstance(x.op, UnitCall)
                else self._may_overwrite(new, buffer)
            )
            if is_free and is_safe:
                self.buffers[new] = buffer
                taken.add(buffer)
            else:
                self._copy(old.shape, buffer, self._fresh(new, time, is_copy=True))
        for value in flow.values[x]:
            if value.instruction is x and value not in self.buffers:
                self._fresh(value, time)
        results = [self._buffer(value) for value in flow.values[x]]
        match x.op:
            case ops.While(_, body, _, grid) if grid:
                stacks = stacked_positions(body).values()
                read = [buffer for n, buffer in enumerate(operands) if n not in stacks]
                made = [self._buffer(v) for v in flow.values[x] if v.instruction is x]
                self.steps.append(Launch(x, read, made))
            case ops.While(condition, body, trip_count):
                predicate = Buffer(Shape(PRED, ()).nbytes)
                test = assign_buffers(condition, results, [predicate], self.shared)
                turn = assign_buffers(body, results, results, self.shared)
                self.steps.append(Loop(test, predicate, turn, trip_count))
            case ops.Conditional(branches):
                arguments = ([self._buffer(v) for v in flow.values[y]] for y in x.operands[1:])
                pairs = zip(branches, arguments, strict=True)
                lowered = [assign_buffers(branch, a, results, self.shared) for branch, a in pairs]
                self.steps.append(Branch(operands[0], lowered))
            case Transfer():
                self._copy(x.array, operands[0], results[0])
            case ops.Sort():
                scratch = list(map(Buffer, scratch_sizes(x, self.shared.device)))
                self.steps.append(Launch(x, operands, results, scratch))
            case _:
                self.steps.append(Launch(x, operands, results))

    def _can_move(self, buffer: Buffer, target: Buffer) -> bool:
        (birth, first), death = self.births[buffer], self.deaths.get(target, -1)
        if buffer.is_pinned != target.is_pinned:
            return False
        return death < birth or (
            death == birth and first is not None and self._may_overwrite(first, target)
        )

    def _move(self, buffer: Buffer, target: Buffer) -> None:
        buffer.moved_to, self.deaths[target] = target, self.deaths[buffer]

    def _move_into_outputs(self) -> None:
        for value, target in zip(self.dataflow.outputs, self.outputs, strict=True):
            buffer = self._buffer(value).home
            if buffer in self.births and self._can_move(buffer, target):
                self._move(buffer, target)

    def _reuse_dying_inputs(self) -> None:
        """An elementwise result takes over a temporary that its kernel is the last to read."""
        for buffer, (birth, first) in self.births.items():
            if buffer.moved_to is None and first is not None:
                for value in self.dataflow.operands(first.instruction):
                    target = self._buffer(value).home
                    fits = target in self.births and target.size == buffer.size
                    if fits and self.deaths[target] == birth and self._can_move(buffer, target):
                        self._move(buffer, target)
                        self.deaths[target] = max(self.deaths[target], birth + 1)
                        break

    def _copy_into_outputs(self) -> None:
        pairs = zip(self.dataflow.outputs, self.outputs, strict=True)
        moves = [
            (v.shape, self._buffer(v), out) for v, out in pairs if self._buffer(v).home is not out
        ]
        targets, staged = {target for _, _, target in moves}, []
        # All outputs change at once, so a source that is also a target is set aside first.
        for shape, source, target in moves:
            staged.append(
                (shape, Buffer(source.size) if source.home in targets else source, target)
            )
            self._copy(shape, source, staged[-1][1])
        for move in staged:
            self._copy(*move)

    def _copy(self, shape: Shape, source: Buffer, target: Buffer) -> None:
        if source is not target and shape.size:
            self.steps.append(Copy(shape, source, target))
