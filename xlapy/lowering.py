"""From a user's module to a `Program`. A warm start never imports this."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from xlapy import trace
from xlapy.codegen.host_thunks import team_of
from xlapy.codegen.thunk_emitter import allocate_arrays, emit_program
from xlapy.device import DeviceDescription
from xlapy.hlo.graph import Module
from xlapy.options import Options
from xlapy.passes.autotuning import no_tuner
from xlapy.passes.compilation_units import Unit, join_units, split_units
from xlapy.passes.entry_signature import lower_signature
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.priority_fusion import Decision
from xlapy.passes.pipeline import Pipeline
from xlapy.program import Program, SequentialThunk
from xlapy.runtime import progress
from xlapy.runtime.autotuner import Autotuner
from xlapy.runtime.backends import Backend
from xlapy.runtime.interpreter import InterpreterRunner
from xlapy.runtime.units import compile_units
from xlapy.runtime.workers import Workers


class Lowering:
    def __init__(self, module: Module, device: DeviceDescription, options: Options) -> None:
        """Takes over `module`."""
        self.planner = Planner(device, options)
        self.pipeline = Pipeline(self.planner)
        is_steered = options.holds_code or options.device or options.fusion_fuel is not None
        self.is_tuned = device.is_attached and options.autotune_seconds > 0 and not is_steered
        expand_meaningless_ops(module, options.custom_calls)
        self.module, self.signature, self.visible = module, *lower_signature(module, options)

    @cached_property
    def units(self) -> list[Unit]:
        """What changes the compiler must see the whole program, so then the tags are ignored."""
        options = self.planner.options
        is_whole = options.holds_code or options.edits or options.fusion_fuel is not None
        return [Unit(self.module)] if is_whole else split_units(self.module)

    def _tuner(self, workers: Workers, seconds: float) -> Autotuner | None:
        return Autotuner(workers, self.planner, seconds) if self.is_tuned else None

    def _optimise(self, tuner: Autotuner | None) -> tuple[Module, list[Decision]]:
        self.pipeline.tuner, modules = tuner or no_tuner, dict[Unit, Module]()
        with trace.span("run passes", "compile"):
            for unit in self.units:
                callees = [modules[callee] for callee in unit.callees]
                modules[unit] = join_units(self.pipeline.run(unit.module), callees)
        return modules[self.units[-1]], self.pipeline.decisions

    @cached_property
    def optimised(self) -> tuple[Module, list[Decision]]:
        """After a warm start this retraces the passes, with the autotuner's cached answers."""
        return self._optimise(self._tuner(Workers(Backend()), 0))

    def program(self, workers: Workers) -> Program:
        progress.note("optimising")
        tuner = self._tuner(workers, self.planner.options.autotune_seconds)
        if len(self.units) > 1:
            program = compile_units(self.units, self.planner, workers, tuner)
            return replace(program, signature=self.signature, visible=self.visible)
        workers.expect([self.module], is_tuned=self.is_tuned)
        self.optimised = self._optimise(tuner)
        return self.emit(self.optimised[0])

    def emit(self, optimised: Module) -> Program:
        with trace.span("emit kernels", "compile"):
            program = emit_program(optimised, self.signature, self.visible, self.planner)
        return replace(program, team=team_of(self.module, program.thunk))

    def interpret(self) -> tuple[Program, InterpreterRunner]:
        """The oracle runs the module as it is, save for ops that have no meaning of their own."""
        _, results, slices = allocate_arrays(self.module)
        program = Program(
            self.signature,
            self.visible,
            SequentialThunk(()),
            b"",
            0,
            tuple(slices[b].allocation for b in results),
            team=team_of(self.module, None),
        )
        return program, InterpreterRunner(program, self.module)
