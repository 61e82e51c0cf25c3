"""Runs the source of a kernel statement by statement, for all threads at once.

Where threads disagree about an `if` or a `while`, both ways run under a mask, as on a GPU.
Expressions are left to Python, which evaluates them on the kernel language's tiles.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from xlapy import trace
from xlapy.codegen import language
from xlapy.codegen.language.tile import Input, Pending, TensorMap, Tile, as_tile
from xlapy.errors import KernelFaultError
from xlapy.hlo.element_type import PRED, S32, U8
from xlapy.program import Kernel, KernelThunk, Program, Slice
from xlapy.runtime.array import Block, Bytes, HostBlock
from xlapy.runtime.executable import Runner
from xlapy.runtime.simulator.cluster import ClusterLockstep
from xlapy.runtime.simulator.machine import Lockstep
from xlapy.runtime.simulator.memory import Memory

THREADS_AT_ONCE = 1 << 15

# Is told of each statement that has run: the threads, its line, and the variables.
watcher = ContextVar[Callable[[Lockstep, int, Mapping[str, Any]], None] | None](
    "watcher", default=None
)


def simulate(
    kernel: Kernel, buffers: Sequence[Bytes], fresh: Sequence[bool], scalars: Sequence[int] = ()
) -> None:
    """Runs a kernel on the bytes of its parameters. It must fill those that are `fresh`."""
    function, names = _parse(kernel.source, kernel.name)
    arguments = {}
    parameters = list(names[kernel.name].__annotations__.items())
    for (name, kind), data, is_fresh in zip(parameters, buffers, fresh, strict=False):
        written = np.full(data.size // kind.dtype.numpy.itemsize, not is_fresh)
        arguments[name] = type(kind)(
            kind.dtype, Memory(name, data, None if isinstance(kind, Input | Pending) else written)
        )
    memories = [buffer.data for buffer in arguments.values()]
    maps = [TensorMap(U8, (memories[number], form)) for number, form in kernel.tensor_maps]
    rest = (name for name, _ in parameters[len(buffers) :])
    names = {**names, **dict(zip(rest, [*maps, *scalars], strict=True))}
    barriers, batch = np.zeros(kernel.blocks, np.int64), max(1, THREADS_AT_ONCE // kernel.threads)
    for first in range(0, kernel.blocks, batch):
        machine = ClusterLockstep(kernel, range(kernel.blocks)[first : first + batch], barriers)
        with machine.active(), np.errstate(all="ignore"):
            _Interpreter(machine, {**names, **arguments, "cuda": _cuda(machine)}).run(function.body)
    for name, buffer in arguments.items():
        if buffer.data.written is not None and not buffer.data.written.all():
            raise KernelFaultError(
                f"{kernel.name}: {name}[{buffer.data.written.argmin()}] is never written"
            )


@lru_cache(maxsize=1 << 10)
def _parse(source: str, name: str) -> tuple[ast.FunctionDef, Mapping[str, Any]]:
    """The kernel's syntax tree, and the names that its file defines."""
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    names = dict(vars(language))
    exec(
        compile(ast.Module(list(functions), []), f"<kernel {name}>", "exec", dont_inherit=True),
        names,
    )
    return next(function for function in functions if function.name == name), names


@lru_cache(maxsize=1 << 16)
def _compiled(expression: ast.expr) -> CodeType:
    return compile(ast.Expression(expression), "<kernel>", "eval")


def _cuda(machine: Lockstep) -> SimpleNamespace:
    """Stands in for `numba.cuda`."""
    block, thread = (
        SimpleNamespace(x=Tile(S32, (), ids.astype(np.int32), weak=True))
        for ids in np.divmod(machine.ids, machine.kernel.threads)
    )
    return SimpleNamespace(blockIdx=block, threadIdx=thread, syncthreads=machine.syncthreads)


class _Interpreter:
    def __init__(self, machine: Lockstep, names: dict[str, Any]) -> None:
        self.machine, self.names = machine, names
        self.returned = np.zeros_like(machine.mask)

    def evaluate(self, expression: ast.expr) -> Any:
        self.machine.line = expression.lineno
        return eval(_compiled(expression), self.names)

    def test(self, condition: ast.expr) -> Any:
        return self.machine.mask & as_tile(self.evaluate(condition), PRED).data

    def run(self, body: list[ast.stmt], mask: Any = None) -> None:
        """Runs statements in the threads of `mask`, if there are any."""
        outer = self.machine.mask
        for statement in body:
            self.machine.mask = (outer if mask is None else mask) & ~self.returned
            if self.machine.mask.any():
                self.execute(statement)
                if (watch := watcher.get()) and isinstance(statement, ast.Assign | ast.Expr):
                    watch(self.machine, statement.lineno, self.names)
        self.machine.mask = outer & ~self.returned

    def execute(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([target], value):
                self.assign(target, self.evaluate(value))
            case ast.Expr(value):
                self.evaluate(value)
            case ast.For(target, values, body):
                for item in self.evaluate(values):
                    self.assign(target, item)
                    self.run(body)
            case ast.If(condition, body, otherwise):
                taken = self.test(condition)
                others = self.machine.mask & ~taken
                self.run(body, taken)
                self.run(otherwise, others)
            case ast.While(condition, body):
                while (taken := self.test(condition)).any():
                    self.machine.mask = taken
                    self.run(body)
            case ast.Return(None):
                self.returned |= self.machine.mask
            case ast.Pass():
                pass
            case _:
                self.machine.line = statement.lineno
                self.machine.fault(
                    0, f"the simulator cannot run a {type(statement).__name__} statement"
                )

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple):
            for element, item in zip(target.elts, value, strict=True):
                self.assign(element, item)
            return
        assert isinstance(target, ast.Name)
        old = self.names.get(target.id)
        if isinstance(old, Tile) and not self.machine.mask.all():
            value = language.select(Tile(PRED, (), self.machine.mask), value, old)
        self.names[target.id] = value


class SimulatorRunner(Runner):
    memory = HostBlock

    def __init__(self, program: Program) -> None:
        self.program, self.allocations = program, list[Bytes]()

    def bind(self, blocks: list[Block]) -> None:
        constants = np.frombuffer(self.program.constants, np.uint8)
        temporaries = np.full(self.program.temporary_bytes, 255, np.uint8)
        self.allocations = [constants, temporaries, *(block.read(-1) for block in blocks)]

    def execute(self, blocks: list[Block]) -> None:
        try:
            super().execute(blocks)
        finally:
            self.allocations = []

    def run(self, segment: int) -> None:
        self.program.segments[segment].execute(self)

    def address(self, buffer: Slice) -> int:
        return int(self.allocations[buffer.allocation].ctypes.data) + buffer.offset

    def _bytes(self, buffer: Slice) -> Bytes:
        return self.allocations[buffer.allocation][buffer.offset : buffer.offset + buffer.size]

    def launch(self, thunk: KernelThunk) -> None:
        fresh = [buffer in thunk.fresh for buffer in thunk.buffers]
        with trace.span(thunk.name, "kernel"):
            simulate(thunk.kernel, list(map(self._bytes, thunk.buffers)), fresh, thunk.scalars)

    def read_scalar(self, buffer: Slice) -> int:
        return int.from_bytes(self._bytes(buffer).tobytes(), "little")
