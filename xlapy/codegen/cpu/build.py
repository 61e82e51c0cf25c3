"""Kernel source to object code. Numba only lowers it to LLVM IR, so running it needs no Numba.

Every kernel gets the same entry, `void (i64 first, i64 last, i64* arguments)`, so that one thread
pool can run any range of blocks of any kernel.
"""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, imputils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates

from xlapy.codegen import numba_binding
from xlapy.codegen.cpu.driver import ENTRY, symbol_of
from xlapy.codegen.cpu.machine import CpuMachine
from xlapy.codegen.cpu.target import target_machine
from xlapy.codegen.llvm_machine import I64, TARGET
from xlapy.program import Kernel

numba_binding.install("cpu", templates, imputils, CpuMachine)


class _Collector:
    """Stands in for Numba's code library, and only keeps the IR."""

    recorded_timings = None
    has_dynamic_globals = False

    def __init__(self) -> None:
        self.codegen = cpu_target.target_context.codegen()
        self.modules: list[Any] = []
        self._reload_init: set[Any] = set()

    def create_ir_module(self, name: str) -> Any:
        return self.codegen._create_empty_module(name)

    def add_ir_module(self, module: Any) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        """Kernels allocate nothing, so they need none of Numba's runtime."""


def build(kernel: Kernel, target: str) -> bytes:
    function, signature = numba_binding.load_kernel(kernel.source, kernel.name)
    flags, library = compiler.Flags(), _Collector()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.noalias = True
    flags.error_model = "numpy"
    TARGET.set(target)
    contexts = cpu_target.typing_context, cpu_target.target_context
    with global_compiler_lock:
        result = compiler.compile_extra(
            *contexts, function, signature, types.void, flags, {}, library
        )
    (lowered,) = library.modules
    _add_entry(lowered, lowered.globals[result.fndesc.llvm_func_name], symbol_of(kernel))
    module, machine = llvm.parse_assembly(str(lowered)), target_machine(target)
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration and value.name != symbol_of(kernel):
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # Tiles are vectors already.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _add_entry(module: Any, kernel: Any, symbol: str) -> None:
    entry = ir.Function(module, ENTRY, symbol)
    builder, (first, last, table) = ir.IRBuilder(entry.append_basic_block()), entry.args
    # Numba's own convention begins with places for a result and for an exception.
    arguments = [*(builder.alloca(slot.type.pointee) for slot in kernel.args[:2]), first, last]
    for position, parameter in enumerate(kernel.args[4:]):
        word = builder.load(builder.gep(table, [I64(position)]))
        arguments.append(word if parameter.type == I64 else builder.inttoptr(word, parameter.type))
    builder.call(kernel, arguments)
    builder.ret_void()
