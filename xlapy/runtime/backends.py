"""What differs between the backends: the device, how kernels are built, and what runs them.

Each imports its tools only when it is asked to use them, so a warm start imports no compiler.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from xlapy.device import H100, DeviceDescription
from xlapy.errors import ArgumentError, DeviceError
from xlapy.program import SET_BRANCH, SET_LOOP_CONDITION, Kernel, Program, on_host
from xlapy.runtime.array import Block, HostBlock
from xlapy.runtime.executable import Runner

if TYPE_CHECKING:
    from xlapy.runtime.ranks.lanes import Port


class Backend:
    """The interpreter and the simulator, which build nothing; and the base of the others."""

    name = "sim"

    def device(self) -> DeviceDescription:
        return H100

    def target(self) -> str:
        """All that machine code depends on, besides its source and the tools."""
        return ""

    def memory(self) -> type[Block]:
        return HostBlock

    def prepare(self, program: Program) -> list[Kernel]:
        """The kernels that must be built."""
        return []

    def build(self, kernel: Kernel, target: str) -> bytes:
        raise NotImplementedError

    def link(self, program: Program, binaries: Mapping[Kernel, bytes]) -> Any:
        """What `initialize` needs, in a form that the cache can hold."""
        return binaries

    def initialize(self, program: Program, code: Any) -> Runner:
        if program.team is None and not any(on_host(program.thunk)):
            return self.load(program, code)
        from xlapy.runtime.hosted import HostedRunner

        return HostedRunner(program, partial(self.load, code=code), self.port())

    def port(self) -> Port:
        """How the host reaches the backend's memory, and the other ranks'."""
        from xlapy.runtime.ranks.lanes import Port

        return Port()

    def load(self, program: Program, code: Any) -> Runner:
        """What runs the program's segments."""
        from xlapy.runtime.simulator.launch import SimulatorRunner

        return SimulatorRunner(program)

    def part(self, block: Block, offset: int, size: int) -> Block:
        """Some bytes of a block, as a block."""
        return HostBlock.lending(block.read(offset + size)[offset : offset + size])

    def time(self, runner: Runner, blocks: list[Block], flush: Callable[[], None]) -> float:
        """The seconds that a run takes on the device, after `flush` has emptied the cache."""
        raise NotImplementedError


class Interpreter(Backend):
    name = "interpreter"


class Cuda(Backend):
    name = "cuda"

    def device(self) -> DeviceDescription:
        from xlapy.runtime.cuda.driver import gpu

        return replace(gpu().description, is_attached=True)

    def target(self) -> str:
        return self.device().architecture

    def memory(self) -> type[Block]:
        from xlapy.runtime.cuda.driver import CudaBlock

        return CudaBlock

    def prepare(self, program: Program) -> list[Kernel]:
        steers = any(segment.has_control_flow for segment in program.segments)
        return [*program.thunk.prepare(), *[SET_LOOP_CONDITION, SET_BRANCH] * steers]

    def build(self, kernel: Kernel, target: str) -> bytes:
        from xlapy.codegen.cuda.build import build

        return build(kernel, target)

    def port(self) -> Port:
        from xlapy.runtime.cuda.port import CudaPort

        return CudaPort()

    def load(self, program: Program, code: Any) -> Runner:
        from xlapy.runtime.cuda.graph import CudaRunner

        return CudaRunner(program, code)

    def part(self, block: Block, offset: int, size: int) -> Block:
        from xlapy.runtime.cuda.timing import Part

        return Part(block, offset)

    def time(self, runner: Runner, blocks: list[Block], flush: Callable[[], None]) -> float:
        from xlapy.runtime.cuda.timing import cold_seconds

        return cold_seconds(runner, blocks, flush)


class Cpu(Backend):
    name = "cpu"

    def device(self) -> DeviceDescription:
        from xlapy.codegen.cpu.target import describe

        return describe(self.target())

    def target(self) -> str:
        from xlapy.codegen.cpu.target import host

        return host()

    def prepare(self, program: Program) -> list[Kernel]:
        return list(program.thunk.prepare())

    def build(self, kernel: Kernel, target: str) -> bytes:
        from xlapy.codegen.cpu.build import build

        return build(kernel, target)

    def link(self, program: Program, binaries: Mapping[Kernel, bytes]) -> Any:
        from xlapy.codegen.cpu.driver import link

        return link(program, binaries, self.target())

    def load(self, program: Program, code: Any) -> Runner:
        from xlapy.runtime.cpu.runner import CpuRunner

        return CpuRunner(program, code)


BACKENDS = {backend.name: backend for backend in (Cuda(), Cpu(), Backend(), Interpreter())}


def get_backend(name: str | None) -> Backend:
    if name is not None and (not isinstance(name, str) or name not in BACKENDS):
        raise ArgumentError(f"unknown backend {name!r}; the choices are {', '.join(BACKENDS)}")
    return BACKENDS[name or _default()]


@cache
def _default() -> str:
    try:
        BACKENDS["cuda"].device()
    except DeviceError as error:
        if os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            warnings.warn(f"there is an NVIDIA GPU, but xlapy uses the CPU: {error}", stacklevel=4)
        return "cpu"
    return "cuda"
