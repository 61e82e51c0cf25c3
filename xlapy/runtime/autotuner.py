"""Answers the passes' questions by building the candidates, and running them.

Every array lies between red zones, and the result must agree with that of the same piece unfused
and without tensor cores. A candidate that fails is reported and cannot win. Questions go in the
order of the time at stake, for as long as the budget lasts, and answers are cached.

XLA counterpart: Autotuner, RedzoneAllocator and GpuProfiler.
"""

from __future__ import annotations

import hashlib
import math
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import loky
import ml_dtypes
import numpy as np

from xlapy import trace
from xlapy.codegen.thunk_emitter import emit_program, signature_of
from xlapy.hlo import builder
from xlapy.hlo.element_type import U32
from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.graph import Module
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import Shape, TupleShape, leaves
from xlapy.passes.autotuning import Question
from xlapy.passes.fusion.accesses import geometry
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.reads import SWEEPING, result_shape
from xlapy.passes.pipeline import Pipeline
from xlapy.program import Kernel, Program
from xlapy.runtime import cache, progress
from xlapy.runtime.array import Block
from xlapy.runtime.backends import Backend
from xlapy.runtime.build import build_kernels
from xlapy.runtime.comparator import mismatch
from xlapy.runtime.executable import Runner
from xlapy.runtime.workers import Workers

SHORTEST_SECONDS = 5e-6  # A shorter kernel is mostly its launch, whatever its plan.
SMALLEST_SHARE = 0.02
NOISE = 0.02  # By how much a rival must beat the cost model's own choice.
SECONDS_TO_BUILD = 8.0  # A question's candidates, on one core.
MOST_BYTES = 4 << 30  # Of any array of a piece, since the reference stores them all.
RED_ZONE, RED = 1 << 16, 0xFF  # As a float the pattern is NaN, so reading it shows too.
FLUSHED_ROW = 4096
TF32_ROUNDING = 2.0**-7  # Tensor cores truncate both operands, and in a nest twice.


class RejectedCandidateWarning(RuntimeWarning):
    """A kernel that the compiler might have chosen gave a wrong result."""


@dataclass(frozen=True)
class Trial:
    """A question whose candidates are ready to be built."""

    key: str
    title: str
    stake: float  # The predicted seconds of all that it decides.
    piece: Module
    reference: Program
    rivals: dict[str, Program]


class Autotuner:
    def __init__(self, workers: Workers, planner: Planner, seconds: float) -> None:
        """With no `seconds` it measures nothing, and only repeats the cached answers."""
        self.workers, self.backend = workers, workers.backend
        self.planner, self.seconds = planner, seconds
        self.answers: dict[str, str | None] = {}
        plain = replace(
            planner.options, edits=(), fusion_fuel=0, disable=("tensor_cores", "split_dots")
        )
        self.plain_planner = Planner(planner.device, plain)

    def __call__(self, questions: Sequence[Question]) -> list[str | None]:
        self.measure(self.trials(questions))
        return self.known(questions)

    def known(self, questions: Sequence[Question]) -> list[str | None]:
        return [self._answer(self._key(question)) for question in questions]

    def _key(self, question: Question) -> str:
        setting = self.planner.device, replace(self.planner.options, autotune_seconds=0)
        return cache.key(question.topic, setting, fingerprint(question.piece))

    def _answer(self, key: str) -> str | None:
        if key not in self.answers:
            self.answers[key] = cache.load(key)
        return self.answers[key]

    @property
    def _affordable(self) -> int:
        return math.ceil(max(0, self.seconds) * int(loky.cpu_count()) / SECONDS_TO_BUILD)

    def trials(self, questions: Sequence[Question]) -> list[Trial]:
        """For the open questions that are worth the time. This needs no device."""
        asked, stakes = dict[str, Question](), Counter[str]()
        for question in questions:
            asked[key := self._key(question)] = question
            stakes[key] += question.seconds  # type: ignore[assignment]
        least = SMALLEST_SHARE * stakes.total()
        worthwhile = [
            key
            for key, stake in stakes.most_common()
            if self._answer(key) is None and stake >= least
            if asked[key].seconds >= SHORTEST_SECONDS and _bytes(asked[key].piece) <= MOST_BYTES
        ]
        trials = []
        for key in worthwhile[: self._affordable]:
            topic, piece, candidates = asked[key].topic, asked[key].piece, asked[key].candidates()
            if len(candidates) > 1:
                rivals = {name: _program(m, self.planner) for name, m in candidates.items()}
                title = f"tune {topic} of {piece.name}"
                trials.append(Trial(key, title, stakes[key], piece, self._plain(piece), rivals))
        return trials

    def measure(self, trials: Sequence[Trial]) -> None:
        started, distinct = time.monotonic(), {trial.key: trial for trial in trials}.values()
        trials = sorted(distinct, key=lambda trial: -trial.stake)[: self._affordable]
        if not trials:
            return
        programs = [self._flusher, *(p for t in trials for p in (t.reference, *t.rivals.values()))]
        kernels = (kernel for program in programs for kernel in self.backend.prepare(program))
        binaries = build_kernels(kernels, self.workers)
        for trial in progress.counted(trials, "autotuning", len(trials)):
            with trace.span(trial.title, "tune"):
                self.answers[trial.key] = self._fastest(trial, binaries)
            cache.store(trial.key, self.answers[trial.key])
            if time.monotonic() - started > 2 * self.seconds:  # What is built is worth timing.
                break
        self.seconds -= min(time.monotonic() - started, self.seconds / 2)  # For later questions.

    @cached_property
    def _flusher(self) -> Program:
        """It only reads. Writing would leave the cache full of lines to write back."""
        shape = Shape(U32, (self.planner.device.l2_size // 2 // FLUSHED_ROW, FLUSHED_ROW))
        entry = builder.build("flush", [shape], lambda x: builder.reduce("or", x, [1]))
        return self._plain(Module("flush", entry))

    def _plain(self, piece: Module) -> Program:
        return _program(Pipeline(self.plain_planner).run(piece), self.plain_planner)

    def _fastest(self, trial: Trial, binaries: Mapping[Kernel, bytes]) -> str:
        piece, rivals = trial.piece, trial.rivals
        bench, times = _Bench(piece, self.backend, self.planner.options.tf32), {}

        def loaded(program: Program) -> Runner:
            own = {kernel: binaries[kernel] for kernel in self.backend.prepare(program)}
            return self.backend.initialize(program, self.backend.link(program, own))

        size = 2 * self.planner.device.l2_size
        arrays = [self.backend.memory()(size), self.backend.memory()(size // FLUSHED_ROW)]
        flush = partial(loaded(self._flusher).execute, arrays)
        bench.expect(loaded(trial.reference))
        for name, program in rivals.items():
            runner = loaded(program)
            if fault := bench.fault(runner):
                message = f"the autotuner rejected {name} for {piece.name}: {fault}"
                warnings.warn(message, RejectedCandidateWarning, stacklevel=2)
            else:
                times[name] = self.backend.time(runner, bench.blocks, flush)
        first = next(iter(rivals))
        return min(
            times, key=lambda name: times[name] * (1 + NOISE * (name != first)), default=first
        )


def _bytes(piece: Module) -> int:
    return max(shape.nbytes for x in piece.entry.graph for shape in leaves(x.shape))


def _program(module: Module, planner: Planner) -> Program:
    signature = signature_of(module)
    return emit_program(module, signature, signature, planner)


def _sample(shape: Shape, random: np.random.Generator) -> Any:
    """Small multiples of a quarter, whose sums are exact in any order."""
    values = random.integers(-4 * (shape.dtype.kind != "unsigned"), 5, min(shape.size, 100_003))
    values = (values / 4 if shape.dtype.is_float else values).astype(shape.dtype.numpy)
    return pack(np.resize(values, shape.dims))


class _Bench:
    """The arrays of a piece, between red zones in one block of memory each."""

    def __init__(self, piece: Module, backend: Backend, tf32: bool) -> None:
        random, self.backend = np.random.default_rng(0), backend
        parameters = leaves(TupleShape(tuple(x.shape for x in piece.entry.parameters)))
        self.results, self.agreed = leaves(piece.entry.root.shape), set[bytes]()
        self.inputs = [self._guarded(_sample(shape, random)) for shape in parameters]
        self.blank = [self._guarded(np.full(x.nbytes, RED, np.uint8)) for x in self.results]
        self.sizes = [shape.nbytes for shape in (*parameters, *self.results)]
        instructions = piece.entry.graph
        self.length = max(
            (geometry(x)[1] for x in instructions if isinstance(x.op, SWEEPING)), default=1
        )
        # A value that is rounded on the way passes its error on to a wider result.
        floats = (t for x in instructions if (t := result_shape(x).dtype).is_float and t.bits >= 16)
        roundings = [4 * float(ml_dtypes.finfo(t.numpy).eps) for t in floats]
        self.rounding = max([TF32_ROUNDING * tf32, *roundings])

    def _guarded(self, data: Any) -> Block:
        return self.backend.memory().holding(np.pad(data, RED_ZONE, constant_values=RED))

    def _run(self, runner: Runner) -> list[Any] | None:
        """The bytes of the results, or `None` if a red zone was written."""
        blanks = zip(self.blank, self.results, strict=True)
        self.held = self.inputs + [x.copy(shape.nbytes + 2 * RED_ZONE) for x, shape in blanks]
        pairs = list(zip(self.held, self.sizes, strict=True))
        self.blocks = [self.backend.part(block, RED_ZONE, size) for block, size in pairs]
        runner.execute(self.blocks)
        zones = (
            self.backend.part(block, at, RED_ZONE)
            for block, size in pairs
            for at in (0, RED_ZONE + size)
        )
        if any((zone.read(RED_ZONE) != RED).any() for zone in zones):
            return None
        outputs = zip(self.blocks[len(self.inputs) :], self.results, strict=True)
        return [block.read(shape.nbytes) for block, shape in outputs]

    def expect(self, runner: Runner) -> None:
        self.expected = self._run(runner)

    def fault(self, runner: Runner) -> str | None:
        if (got := self._run(runner)) is None or self.expected is None:
            return "it wrote outside its arrays"
        # Most candidates give the same bits, and those need comparing only once.
        digest = b"".join(hashlib.sha256(data).digest() for data in got)
        if digest in self.agreed:
            return None
        ours, theirs = (tuple(map(unpack, side, self.results)) for side in (got, self.expected))
        fault = mismatch(ours, theirs, self.length, self.rounding)
        self.agreed.update([digest] * (fault is None))
        return fault
