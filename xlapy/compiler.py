"""The whole path, from text to executable.

    text -> Module -> passes -> Program (thunks, buffers, kernel source) -> machine code -> Runner

The cache is asked first, by the text itself. So a warm start parses nothing, and imports neither
networkx nor Numba: every step that only compiling needs is imported where it is used.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache as once
from typing import TYPE_CHECKING, Any

from xlapy import launcher
from xlapy.errors import ArgumentError
from xlapy.options import Options
from xlapy.program import Program
from xlapy.runtime import cache, progress
from xlapy.runtime.array import Array, put
from xlapy.runtime.backends import Backend, get_backend
from xlapy.runtime.dynamic import DynamicExecutable
from xlapy.runtime.executable import Executable, Runner
from xlapy.runtime.foreign import borrow

if TYPE_CHECKING:
    from xlapy.hlo.graph import Module
    from xlapy.lowering import Lowering


def parse(text: str) -> Module:
    """The verified module that HLO text describes. `str(module)` parses back."""
    from xlapy.hlo import ops, parser

    module = parser.parse(text)
    if any(isinstance(x.op, ops.Unsupported) for x in module.instructions()):
        from xlapy.passes.expanders.custom_calls import refuse_unsupported

        refuse_unsupported(module)  # Their attributes were dropped, so it would not print back.
    return module


def compile(
    text_or_module: str | Module, backend: str | None = None, options: Options | None = None
) -> Executable:
    """Compiles, caches and loads everything that a call will need.

    `backend` is `"cuda"`, `"cpu"`, `"sim"` or `"interpreter"`. `None` takes CUDA where a GPU is
    usable, and otherwise the CPU.
    """
    chosen, options = get_backend(backend), Options() if options is None else options
    if not isinstance(options, Options):
        raise ArgumentError(f"options must be an xlapy.Options, not {type(options).__name__}")
    device = options.device or chosen.device()
    if device.is_gpu != chosen.device().is_gpu:
        raise ArgumentError(
            f"the {chosen.name} backend cannot run kernels planned for {device.name}"
        )
    source = text_or_module if isinstance(text_or_module, str) else snapshot(text_or_module)

    @once
    def lowering() -> Lowering:
        from xlapy.lowering import Lowering

        return Lowering(parse(source) if isinstance(source, str) else source, device, options)

    if chosen.name == "interpreter":
        return _executable(chosen.name, *lowering().interpret(), lambda: (lowering().module, []))
    target = chosen.name, chosen.target(), launcher.size()
    key = cache.key("program", target, device, options, _identity(source))
    entry = None if options.holds_code else cache.load(key)
    if entry is None:
        entry = _compile(lowering, chosen)
        if not options.holds_code and not entry[0].holds_code:
            cache.store(key, entry)
    return _executable(
        chosen.name, entry[0], chosen.initialize(*entry), lambda: lowering().optimised
    )


def _compile(lowering: Callable[[], Lowering], backend: Backend) -> tuple[Program, Any]:
    with progress.shown():
        from xlapy.runtime.build import build_kernels
        from xlapy.runtime.workers import Workers

        with Workers(backend) as workers:
            program = lowering().program(workers)
            return program, backend.link(program, build_kernels(backend.prepare(program), workers))


def _identity(source: str | Module) -> object:
    """All of a program that its kernels depend on. Printing large constants would be slow."""
    if isinstance(source, str):
        return source
    from xlapy.hlo.fingerprint import fingerprint

    return fingerprint(source), [x.name for x in source.instructions()]


def _executable(backend: str, program: Program, runner: Runner, optimise: Any) -> Executable:
    kind = Executable if program.visible is program.signature else DynamicExecutable
    return kind(backend, program, runner, optimise)


def snapshot(module: Any) -> Module:
    """A verified copy, so that later edits of the module do not reach the executable."""
    from xlapy.hlo.graph import Module
    from xlapy.hlo.verifier import verify

    if not isinstance(module, Module):
        raise ArgumentError(f"expected HLO text or a Module, not {type(module).__name__}")
    verify(module)
    return module.copy()


def device_put(array: Any, backend: str | None = None) -> Array:
    """A copy of an array in a backend's memory, which calls can then use without another."""
    memory = get_backend(backend).memory()
    try:
        x = borrow(array)
    except ArgumentError as error:
        raise ArgumentError(f"cannot put the value on a device: {error}") from None
    if type(x) is Array and x._form.memory is memory and x._form.is_plain:
        return Array(x._form, x._block.copy(x._form.size))
    return put(x._values() if type(x) is Array else x, memory)
