"""What compiling leaves and running needs: kernels, buffers and thunks, as plain data.

A thunk is one step of a program. Thunks live through three stages, and each ends for all of them
before the next begins, so that nothing is compiled or loaded during a call:

1. `prepare` names the kernels that a thunk needs, and those are built.
2. `initialize` records it, once, in a CUDA graph or in a CPU driver.
3. `execute` runs it from the host. The simulator does so; the others run the recording instead.

Collectives and callbacks cannot be recorded. They cut a program into *segments*, each recorded by
itself, and `runtime/hosted.py` runs them in between. What they prepare is their communicators.

XLA counterpart: Thunk, BufferAllocation::Slice and GpuExecutable.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from xlapy.errors import KernelFaultError
from xlapy.hlo.shape import AnyShape, Dims, Shape, TupleShape, leaves


class TensorMap(NamedTuple):
    """Describes an array to the copy engine, in elements and with the fastest axis first."""

    element_bytes: int
    offset: int
    dims: Dims
    strides: Dims
    box: Dims  # What one copy fetches.


@dataclass(frozen=True)
class Kernel:
    name: str  # Of the function in `source`.
    source: str = field(repr=False)
    blocks: int
    threads: int
    seconds: float = field(default=0, compare=False)  # As the cost model predicts.
    # The parameters after its buffers: each describes the buffer at some position.
    tensor_maps: tuple[tuple[int, TensorMap], ...] = field(default=(), repr=False)
    resident: int = (
        0  # If not 0, it must use so few registers that this many blocks fit a processor.
    )
    starts_early: bool = False  # Whether it waits by itself for the kernels before it.
    cluster: int = 1  # How many blocks send each other messages.

    def _repr_markdown_(self) -> str:
        return f"```python\n{self.source}```"


def _steering_kernel(name: str, dtype: str) -> Kernel:
    source = f"""from xlapy.codegen.language import *


def {name}(value: Input[{dtype}], handle: int):
    set_condition(handle, load(value, 0))
"""
    return Kernel(name, source, blocks=1, threads=1)


# These hand a loop's predicate, or a branch's number, to a conditional node of a CUDA graph.
SET_LOOP_CONDITION = _steering_kernel("set_loop_condition", "pred")
SET_BRANCH = _steering_kernel("set_branch", "s32")


class Slice(NamedTuple):
    allocation: int
    offset: int
    size: int


class Recorder(Protocol):
    def launch(self, thunk: KernelThunk) -> None: ...
    def loop(self, thunk: WhileThunk) -> None: ...
    def branch(self, thunk: ConditionalThunk) -> None: ...


class Host(Protocol):
    def launch(self, thunk: KernelThunk) -> None: ...
    def read_scalar(self, buffer: Slice) -> int: ...


@dataclass(frozen=True)
class KernelThunk:
    kernel: Kernel
    inputs: tuple[Slice, ...]
    outputs: tuple[Slice, ...]
    fresh: tuple[Slice, ...]  # The outputs that hold nothing before it, and that it must fill.
    scalars: tuple[int, ...] = ()  # Arguments after the buffers.
    fusions: tuple[str, ...] = ()  # The names of those that it runs.

    @property
    def name(self) -> str:
        return self.fusions[0] if len(self.fusions) == 1 else self.kernel.name

    @property
    def buffers(self) -> tuple[Slice, ...]:
        """One for each parameter of the kernel."""
        return self.inputs + self.outputs

    def launches(self) -> Iterator[KernelThunk]:
        yield self

    def initialize(self, recorder: Recorder) -> None:
        recorder.launch(self)

    def execute(self, host: Host) -> None:
        host.launch(self)


class Exchange(NamedTuple):
    """What a collective, a send or a receive moves. It is the same on every rank."""

    kind: str  # The opcode.
    groups: tuple[Dims, ...]  # Or pairs of a source and a target.
    sent: Shape
    received: Shape
    reduction: str | None = None
    channel: int | None = None  # Only sends and receives have one.


@dataclass(frozen=True)
class HostThunk:
    name: str

    def launches(self) -> Iterator[KernelThunk]:
        return iter(())

    def initialize(self, recorder: Recorder) -> None:
        raise NotImplementedError("it is in no segment")

    def execute(self, host: Host) -> None:
        raise NotImplementedError("it is in no segment")


@dataclass(frozen=True)
class StartThunk(HostThunk):
    exchange: Exchange
    source: Slice


@dataclass(frozen=True)
class DoneThunk(HostThunk):
    exchange: Exchange
    target: Slice


@dataclass(frozen=True)
class CallbackThunk(HostThunk):
    function: Callable[..., Any]
    shapes: tuple[Shape, ...]  # Of the inputs.
    inputs: tuple[Slice, ...]
    outputs: tuple[Slice, ...]


@dataclass(frozen=True)
class SequentialThunk:
    thunks: tuple[KernelThunk | WhileThunk | ConditionalThunk | HostThunk, ...]

    def parts(self) -> Iterator[SequentialThunk | WhileThunk | ConditionalThunk | HostThunk]:
        """Its thunks, with each stretch that does without the host as one segment."""
        for needs_host, stretch in itertools.groupby(self.thunks, lambda x: any(on_host(x))):
            thunks = tuple(stretch)
            yield from thunks if needs_host else [SequentialThunk(thunks)]  # type: ignore[misc]

    def segments(self) -> Iterator[SequentialThunk]:
        for part in self.parts():
            if isinstance(part, SequentialThunk):
                yield part
            else:
                yield from (segment for inner in _inner(part) for segment in inner.segments())

    @property
    def has_control_flow(self) -> bool:
        return not all(isinstance(thunk, KernelThunk) for thunk in self.thunks)

    def launches(self) -> Iterator[KernelThunk]:
        """Those in a loop or a branch count once."""
        for thunk in self.thunks:
            yield from thunk.launches()

    def prepare(self) -> Iterator[Kernel]:
        return (thunk.kernel for thunk in self.launches())

    def initialize(self, recorder: Recorder) -> None:
        for thunk in self.thunks:
            thunk.initialize(recorder)

    def execute(self, host: Host) -> None:
        for thunk in self.thunks:
            thunk.execute(host)


@dataclass(frozen=True)
class WhileThunk:
    """Runs `body` for as long as `condition` leaves true in `predicate`."""

    condition: SequentialThunk
    predicate: Slice
    body: SequentialThunk
    trip_count: int | None = None  # Where it is known, a runner may skip tests that must hold.

    def launches(self) -> Iterator[KernelThunk]:
        yield from self.condition.launches()
        yield from self.body.launches()

    def initialize(self, recorder: Recorder) -> None:
        recorder.loop(self)

    def execute(self, host: Host) -> None:
        for turns in itertools.count():
            self.condition.execute(host)
            goes_on = bool(host.read_scalar(self.predicate))
            if self.trip_count is not None and goes_on != (turns < self.trip_count):
                raise KernelFaultError(f"a loop does not take its {self.trip_count} turns")
            if not goes_on:
                return
            self.body.execute(host)


@dataclass(frozen=True)
class ConditionalThunk:
    """Runs one branch. `index` holds an s32 that is a valid number of one."""

    index: Slice
    branches: tuple[SequentialThunk, ...]

    def launches(self) -> Iterator[KernelThunk]:
        for branch in self.branches:
            yield from branch.launches()

    def initialize(self, recorder: Recorder) -> None:
        recorder.branch(self)

    def execute(self, host: Host) -> None:
        self.branches[host.read_scalar(self.index)].execute(host)


def _inner(thunk: object) -> tuple[SequentialThunk, ...]:
    if isinstance(thunk, WhileThunk):
        return thunk.condition, thunk.body
    return thunk.branches if isinstance(thunk, ConditionalThunk) else ()


def on_host(thunk: object) -> Iterator[HostThunk]:
    """The host thunks in a thunk, at any depth."""
    if isinstance(thunk, HostThunk):
        yield thunk
    for inner in thunk.thunks if isinstance(thunk, SequentialThunk) else _inner(thunk):
        yield from on_host(inner)


# The first two allocations belong to the executable. Each array of the arguments comes next, and
# then each array of the result that does not take over an argument.
CONSTANTS, TEMPORARIES, FIRST_ARGUMENT = 0, 1, 2
ALIGNMENT = 256
MAX_ARGUMENTS = 96  # Of one kernel.
RANK = Slice(CONSTANTS, 0, 4)  # In the program of a team, each rank puts its own number here.


class Team(NamedTuple):
    """The ranks that run a program together, and how they know that it is the same one."""

    ranks: int
    name: str
    fingerprint: str


@dataclass(frozen=True)
class Signature:
    parameters: tuple[AnyShape, ...]
    result: AnyShape
    names: tuple[str, ...]  # Of the parameters.


@dataclass(frozen=True)
class Program:
    signature: Signature
    visible: Signature  # What callers see. It differs only if shapes are dynamic.
    thunk: SequentialThunk
    constants: bytes = field(repr=False)
    temporary_bytes: int
    results: tuple[int, ...]  # The allocation of each array of the result.
    # What a GPU keeps in pinned host memory: the end of the temporaries, and some results.
    pinned_bytes: int = 0
    pinned_results: frozenset[int] = frozenset()
    team: Team | None = None

    @cached_property
    def segments(self) -> list[SequentialThunk]:
        """What a backend records. Most programs are one segment."""
        return list(self.thunk.segments()) or [SequentialThunk(())]

    @property
    def holds_code(self) -> bool:
        """Whether it calls a function of the user's, which no cache can hold."""
        return any(isinstance(thunk, CallbackThunk) for thunk in on_host(self.thunk))

    @property
    def allocations(self) -> int:
        arguments = len(leaves(TupleShape(self.signature.parameters)))
        return max(FIRST_ARGUMENT + arguments, max(self.results, default=0) + 1)
