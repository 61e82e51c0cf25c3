"""Loads a program's object code, and calls its driver."""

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
        self.pool, self.thunk = pool(), program.thunk
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
        for code in objects:
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.driver = self.engine.get_function_address("run")
        self.run_alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.driver)
        self.is_parallel = any(chunks(kernel) > 1 for kernel in program.thunk.prepare())
        self.is_simple = not self.is_parallel and not program.thunk.has_control_flow
        self.owned = (
            HostBlock.holding(np.frombuffer(program.constants, np.uint8)),
            HostBlock(program.temporary_bytes),
        )
        self.table = (ctypes.c_uint64 * program.allocations)(
            *(block.address for block in self.owned)
        )
        self.table_address = ctypes.addressof(self.table)

    def execute(self, blocks: list[Block]) -> None:
        self.table[FIRST_ARGUMENT:] = [block.address for block in blocks]
        if _timing:
            return self.thunk.execute(self)
        if self.is_simple:
            return self.run_alone(self.table_address)  # type: ignore[no-any-return]
        if self.is_parallel and self.pool.sleepers:
            self.pool.wake()
        return self.pool.run(self.driver, self.table_address)  # type: ignore[no-any-return]

    def launch(self, thunk: KernelThunk) -> None:
        """Runs one kernel by itself, for a trace."""
        kernel, words = thunk.kernel, [*map(self._address, thunk.buffers), *thunk.scalars]
        entry = self.engine.get_function_address(symbol_of(kernel))
        arguments = (ctypes.c_uint64 * len(words))(*words)
        self.pool.wake()
        with trace.span(thunk.name, "kernel"):
            self.pool.share_out(entry, arguments, kernel.blocks, chunks(kernel))

    def read_scalar(self, buffer: Slice) -> int:
        return int.from_bytes(ctypes.string_at(self._address(buffer), buffer.size), "little")

    def _address(self, buffer: Slice) -> int:
        return int(self.table[buffer.allocation]) + buffer.offset
