"""Records a program's thunks as one native function, so that a call crosses from Python once.

    void run_0(i64* allocations)

Loops and branches are those of the machine. A kernel that is long enough goes to the thread pool.
A program with collectives or callbacks has such a function for each segment between them.

XLA counterpart: the CPU runtime's ThunkExecutor.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from xlapy.codegen.cpu.target import cores, target_machine
from xlapy.codegen.identity import identity
from xlapy.program import (
    MAX_ARGUMENTS,
    ConditionalThunk,
    Kernel,
    KernelThunk,
    Program,
    SequentialThunk,
    Slice,
    WhileThunk,
)

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
ENTRY = ir.FunctionType(ir.VoidType(), [I64, I64, I64.as_pointer()])
PARALLEL = ir.FunctionType(ir.VoidType(), [ENTRY.as_pointer(), I64.as_pointer(), I64, I64])
INTERRUPTED = ir.FunctionType(I32, [I64.as_pointer()])

SECONDS_PER_CHUNK = 5e-6  # Less than this does not pay for moving its data to another core.
CHUNKS_PER_CORE = 8


def symbol_of(kernel: Kernel) -> str:
    return f"kernel_{identity(kernel.source)[:24]}"


def chunks(kernel: Kernel) -> int:
    """Into how many ranges of blocks to cut a kernel."""
    worthwhile = int(kernel.seconds * cores() / SECONDS_PER_CHUNK)
    return max(1, min(kernel.blocks, worthwhile, CHUNKS_PER_CORE * cores())) if cores() > 1 else 1


def link(program: Program, binaries: Mapping[Kernel, bytes], target: str) -> list[bytes]:
    """The object code of the kernels and of their driver."""
    driver = _Driver()
    for number, segment in enumerate(program.segments):
        driver.record(f"run_{number}", segment)
    return [
        *{symbol_of(kernel): code for kernel, code in binaries.items()}.values(),
        target_machine(target, 0).emit_object(llvm.parse_assembly(str(driver.module))),
    ]


class _Driver:
    def __init__(self) -> None:
        self.module = ir.Module("driver")
        self.parallel = ir.Function(self.module, PARALLEL, "xlapy_parallel")
        self.interrupted = ir.Function(self.module, INTERRUPTED, "xlapy_interrupted")

    def record(self, name: str, segment: SequentialThunk) -> None:
        run = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
        self.builder, (self.allocations,) = ir.IRBuilder(run.append_basic_block()), run.args
        self.arguments = self.builder.alloca(I64, MAX_ARGUMENTS)
        self.clock, self.microseconds = self.builder.alloca(I64), self.builder.alloca(I64)
        for counter in self.clock, self.microseconds:
            self.builder.store(I64(0), counter)
        segment.initialize(self)
        self.builder.ret_void()

    def address(self, buffer: Slice) -> Any:
        start = self.builder.load(self.builder.gep(self.allocations, [I64(buffer.allocation)]))
        return self.builder.add(start, I64(buffer.offset))

    def read(self, buffer: Slice, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(self.address(buffer), kind.as_pointer()))

    def launch(self, thunk: KernelThunk) -> None:
        builder, kernel, symbol = self.builder, thunk.kernel, symbol_of(thunk.kernel)
        entry = self.module.globals.get(symbol) or ir.Function(self.module, ENTRY, symbol)
        for position, word in enumerate(
            [*map(self.address, thunk.buffers), *map(I64, thunk.scalars)]
        ):
            builder.store(word, builder.gep(self.arguments, [I64(position)]))
        if chunks(kernel) > 1:
            builder.call(
                self.parallel, [entry, self.arguments, I64(kernel.blocks), I64(chunks(kernel))]
            )
        else:
            builder.call(entry, [I64(0), I64(kernel.blocks), self.arguments])

    def loop(self, thunk: WhileThunk) -> None:
        builder = self.builder
        test, body, done = map(builder.append_basic_block, ("test", "body", "done"))
        builder.branch(test)
        builder.position_at_end(test)
        thunk.condition.initialize(self)
        builder.cbranch(
            builder.icmp_unsigned("!=", self.read(thunk.predicate, I8), I8(0)), body, done
        )
        builder.position_at_end(body)
        thunk.body.initialize(self)
        self.heed_signals(sum(launch.kernel.seconds for launch in thunk.launches()))
        builder.branch(test)
        builder.position_at_end(done)

    def heed_signals(self, seconds: float) -> None:
        """Returns after Ctrl-C. Looking takes as long as a short turn, so it is done seldom."""
        builder = self.builder
        spent = builder.add(builder.load(self.microseconds), I64(1 + int(seconds * 1e6)))
        builder.store(spent, self.microseconds)
        with builder.if_then(builder.icmp_unsigned(">", spent, I64(500)), likely=False):
            builder.store(I64(0), self.microseconds)
            with builder.if_then(builder.trunc(builder.call(self.interrupted, [self.clock]), I1)):
                builder.ret_void()

    def branch(self, thunk: ConditionalThunk) -> None:
        builder, done = self.builder, self.builder.append_basic_block("done")
        switch = builder.switch(self.read(thunk.index, I32), done)
        for number, branch in enumerate(thunk.branches):
            switch.add_case(number, block := builder.append_basic_block("branch"))
            builder.position_at_end(block)
            branch.initialize(self)
            builder.branch(done)
        builder.position_at_end(done)
