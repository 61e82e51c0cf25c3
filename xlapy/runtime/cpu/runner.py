"""Loads a program's object code, and calls its driver."""

from __future__ import annotations

import ctypes

import llvmlite.binding as llvm
import numpy as np

from xlapy.codegen.cpu.driver import chunks
from xlapy.codegen.cpu.target import host, target_machine
from xlapy.program import FIRST_ARGUMENT, Program
from xlapy.runtime.array import Block, HostBlock
from xlapy.runtime.cpu.pool import pool
from xlapy.runtime.executable import Runner


class CpuRunner(Runner):
    memory = HostBlock

    def __init__(self, program: Program, objects: list[bytes]) -> None:
        self.pool = pool()
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
        for code in objects:
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.driver = self.engine.get_function_address("run")
        self.run_alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.driver)
        self.is_parallel = any(chunks(kernel) > 1 for kernel in program.thunk.prepare())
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
        if not self.is_parallel:
            return self.run_alone(self.table_address)  # type: ignore[no-any-return]
        if self.pool.sleepers:
            self.pool.wake()
        return self.pool.run(self.driver, self.table_address)  # type: ignore[no-any-return]
