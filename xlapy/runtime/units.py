"""Compiles each compilation unit by itself: from the cache, or else in parallel.

Only the main process runs anything on the GPU. So a worker that has candidates to time hands them
back, and is given its unit again with the answers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xlapy import trace
from xlapy.codegen.linker import link_units
from xlapy.codegen.thunk_emitter import emit_program, signature_of
from xlapy.device import DeviceDescription
from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.graph import Module
from xlapy.options import Options
from xlapy.passes.autotuning import Question
from xlapy.passes.compilation_units import Unit
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.pipeline import Pipeline
from xlapy.program import Program
from xlapy.runtime import cache, progress
from xlapy.runtime.autotuner import Autotuner, Trial
from xlapy.runtime.backends import Backend
from xlapy.runtime.workers import Workers

INSTRUCTIONS_PER_WORKER = 500  # The passes take about as long for these as a worker to start.


@dataclass
class _Job:
    module: Module
    is_callee: bool
    device: DeviceDescription
    options: Options
    answers: dict[str, str | None] | None  # The autotuner's, if there is one.
    settled: set[str] = field(default_factory=set)  # The topics that have had their turn.


@dataclass
class _OpenQuestionsError(Exception):
    topic: str
    trials: list[Trial]


def _compile(job: _Job) -> Program | tuple[str, list[Trial]]:
    planner = Planner(job.device, job.options)
    pipeline = Pipeline(planner)
    tuner = Autotuner(Workers(Backend()), planner, job.options.autotune_seconds)

    def ask(questions: Sequence[Question]) -> list[str | None]:
        is_open = questions and questions[0].topic not in job.settled
        if is_open and (trials := tuner.trials(questions)):
            raise _OpenQuestionsError(questions[0].topic, trials)
        return tuner.known(questions)

    if job.answers is not None:
        pipeline.tuner, tuner.answers = ask, job.answers
    try:
        optimised = pipeline.run(job.module)
    except _OpenQuestionsError as error:
        return error.topic, error.trials
    signature = signature_of(optimised)
    return emit_program(optimised, signature, signature, planner, is_callee=job.is_callee)


def compile_units(
    units: Sequence[Unit], planner: Planner, workers: Workers, tuner: Autotuner | None
) -> Program:
    """The linked program of the last unit. Callees come before their callers."""
    setting = planner.device, planner.options
    keys = {u: cache.key("unit", setting, u is units[-1], fingerprint(u.module)) for u in units}
    programs = {unit: cache.load(key) for unit, key in keys.items()}
    sizes = {unit: len(unit.module.instructions()) for unit in units if programs[unit] is None}
    jobs = {
        unit: _Job(unit.module, unit is not units[-1], *setting, tuner.answers if tuner else None)
        for unit in sorted(sizes, key=sizes.__getitem__, reverse=True)
    }
    workers.expect([unit.module for unit in jobs], is_tuned=tuner is not None)
    if sum(sorted(sizes.values())[:-1]) >= INSTRUCTIONS_PER_WORKER:
        workers.start(len(jobs))
    with trace.span(f"optimise {len(jobs)} of {len(units)} units", "compile"):
        while jobs:
            outcomes, trials = workers.map(_compile, list(jobs.values())), list[Trial]()
            shown = progress.counted(outcomes, "optimising units", len(jobs))
            for unit, outcome in zip(list(jobs), shown, strict=True):
                if isinstance(outcome, Program):
                    cache.store(keys[unit], outcome)
                    programs[unit] = outcome
                    del jobs[unit]
                else:
                    jobs[unit].settled.add(outcome[0])
                    trials += outcome[1]
            if tuner:
                tuner.measure(trials)
    for unit in units:
        programs[unit] = link_units(programs[unit], [programs[callee] for callee in unit.callees])
    return programs[units[-1]]  # type: ignore[no-any-return]
