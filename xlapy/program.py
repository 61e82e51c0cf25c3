"""What compiling leaves and running needs: kernels, buffers and thunks, as plain data.

A thunk is one step of a program. Thunks live through three stages, and each ends for all of them
before the next begins, so that nothing is compiled or loaded during a call:

1. `prepare` names the kernels that a thunk needs, and those are built.
2. `initialize` records it, once, in a CUDA graph or in a CPU driver.
3. `execute` runs it from the host. The simulator does so; the others run the recording instead.

XLA counterpart: Thunk, BufferAllocation::Slice and GpuExecutable.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from xlapy.errors import KernelFaultError
from xlapy.hlo.shape import AnyShape, Dims, TupleShape, leaves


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


@dataclass(frozen=True)
class SequentialThunk:
    thunks: tuple[KernelThunk | WhileThunk | ConditionalThunk, ...]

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


# The first two allocations belong to the executable. Each array of the arguments comes next, and
# then each array of the result that does not take over an argument.
CONSTANTS, TEMPORARIES, FIRST_ARGUMENT = 0, 1, 2
ALIGNMENT = 256
MAX_ARGUMENTS = 96  # Of one kernel.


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

    @property
    def allocations(self) -> int:
        arguments = len(leaves(TupleShape(self.signature.parameters)))
        return max(FIRST_ARGUMENT + arguments, max(self.results, default=0) + 1)
