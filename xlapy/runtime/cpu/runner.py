"""Loads a program's object code, and calls its drivers."""

from __future__ import annotations

import ctypes

import llvmlite.binding as llvm
import numpy as np

from xlapy import trace
from xlapy.codegen.cpu.driver import chunks, symbol_of
from xlapy.codegen.cpu.target import host, target_machine
from xlapy.program import FIRST_ARGUMENT, KernelThunk, Program, Slice
from xlapy.runtime.array import Block, HostBlock
from xlapy.runtime.cpu.pool import pool
from xlapy.runtime.executable import Runner

_timing = trace.listeners["kernel"]


class CpuRunner(Runner):
    memory = HostBlock

    def __init__(self, program: Program, objects: list[bytes]) -> None:
        self.pool, self.segments = pool(), program.segments
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
        for code in objects:
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        # For each segment: its driver, and a way to call that directly if it needs no other thread.
        self.drivers = []
        for number, segment in enumerate(self.segments):
            driver = self.engine.get_function_address(f"run_{number}")
            is_parallel = any(chunks(kernel) > 1 for kernel in segment.prepare())
            is_simple = not is_parallel and not segment.has_control_flow  # Ctrl-C may end a loop.
            alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(driver) if is_simple else None
            self.drivers.append((driver, alone, is_parallel))
        self.owned = (
            HostBlock.holding(np.frombuffer(program.constants, np.uint8)),
            HostBlock(program.temporary_bytes),
        )
        self.table = (ctypes.c_uint64 * program.allocations)(
            *(block.address for block in self.owned)
        )
        self.table_address = ctypes.addressof(self.table)

    def bind(self, blocks: list[Block]) -> None:
        self.table[FIRST_ARGUMENT:] = [block.address for block in blocks]

    def run(self, segment: int) -> None:
        if _timing:
            return self.segments[segment].execute(self)
        driver, run_alone, is_parallel = self.drivers[segment]
        if run_alone:
            return run_alone(self.table_address)  # type: ignore[no-any-return]
        if is_parallel and self.pool.sleepers:
            self.pool.wake()
        return self.pool.run(driver, self.table_address)  # type: ignore[no-any-return]

    def launch(self, thunk: KernelThunk) -> None:
        """Runs one kernel by itself, for a trace."""
        kernel, words = thunk.kernel, [*map(self.address, thunk.buffers), *thunk.scalars]
        entry = self.engine.get_function_address(symbol_of(kernel))
        arguments = (ctypes.c_uint64 * len(words))(*words)
        self.pool.wake()
        with trace.span(thunk.name, "kernel"):
            self.pool.share_out(entry, arguments, kernel.blocks, chunks(kernel))

    def read_scalar(self, buffer: Slice) -> int:
        return int.from_bytes(ctypes.string_at(self.address(buffer), buffer.size), "little")

    def address(self, buffer: Slice) -> int:
        return int(self.table[buffer.allocation]) + buffer.offset
