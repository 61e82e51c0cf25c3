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
from xlapy.passes.entry_signature import lower_signature
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.priority_fusion import Decision
from xlapy.passes.pipeline import Pipeline
from xlapy.program import Program, SequentialThunk
from xlapy.runtime.autotuner import Autotuner
from xlapy.runtime.backends import get_backend
from xlapy.runtime.interpreter import InterpreterRunner


class Lowering:
    def __init__(self, module: Module, device: DeviceDescription, options: Options) -> None:
        """Takes over `module`."""
        self.planner = Planner(device, options)
        self.pipeline = Pipeline(self.planner)
        is_steered = options.holds_code or options.device or options.fusion_fuel is not None
        self.is_tuned = device.is_attached and options.autotune_seconds > 0 and not is_steered
        expand_meaningless_ops(module, options.custom_calls)
        self.module, self.signature, self.visible = module, *lower_signature(module, options)

    def _optimise(self, tuning_seconds: float) -> tuple[Module, list[Decision]]:
        if self.is_tuned:
            self.pipeline.tuner = Autotuner(get_backend("cuda"), self.planner, tuning_seconds)
        with trace.span("run passes", "compile"):
            return self.pipeline.run(self.module), self.pipeline.decisions

    @cached_property
    def optimised(self) -> tuple[Module, list[Decision]]:
        """After a warm start this retraces the passes, with the autotuner's cached answers."""
        return self._optimise(0)

    def program(self) -> Program:
        self.optimised = self._optimise(self.planner.options.autotune_seconds)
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
