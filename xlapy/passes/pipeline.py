"""The passes in their order: from a module as the user gave it to one made of planned fusions.

XLA counterpart: GpuCompiler::OptimizeHloModule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from xlapy import trace
from xlapy.errors import ArgumentError, XlapyError
from xlapy.hlo import ops
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.printer import UniqueNames
from xlapy.hlo.verifier import verify
from xlapy.passes.algebraic_simplifier import RULES
from xlapy.passes.autotuning import Tuner, no_tuner, plan_question, shortlist, split_question
from xlapy.passes.call_inliner import inline_calls
from xlapy.passes.canonicalize_control_flow import canonicalize_control_flow
from xlapy.passes.collectives.asynchronous import make_asynchronous
from xlapy.passes.collectives.combiner import combine_collectives
from xlapy.passes.collectives.legalize import legalize_collectives
from xlapy.passes.collectives.pipelining import decompose_permutes
from xlapy.passes.collectives.reduce_scatter import create_reduce_scatters
from xlapy.passes.constant_folding import fold_constants
from xlapy.passes.contract_multiply_add import contract_multiply_add
from xlapy.passes.cse import eliminate_common_subexpressions, merge_identical_combiners
from xlapy.passes.dce import eliminate_dead_code
from xlapy.passes.expanders import expand
from xlapy.passes.fusion.nests.proposals import members_of_nests
from xlapy.passes.fusion.outline import outline
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.fusion.priority_fusion import Decision, PriorityFusion
from xlapy.passes.fusion.region import NoPlanError, Region
from xlapy.passes.loop_state import hoist_invariants
from xlapy.passes.loops.fuse_loops import choose_grids, fuse_phases
from xlapy.passes.pack_dots import pack_convolution, pack_dot
from xlapy.passes.prepare_operands import prepare_operands
from xlapy.passes.prepare_softmax import prepare_softmax
from xlapy.passes.rewrite import Match, rewrite
from xlapy.passes.sparse_dot import recognise_sparse_dot
from xlapy.passes.split_dots import plausible_parts, split_dot
from xlapy.passes.split_reductions import split_reduction
from xlapy.passes.unfold_convolution import unfold_convolution
from xlapy.passes.unroll_loops import annotate_trip_counts, unroll_loops
from xlapy.passes.zero_sized import remove_empty_work

MAX_ROUNDS = 8


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Module], object]  # Changes the module in place.
    optional: bool = True  # Whether kernels can be made without it.


def kernel_computations(module: Module) -> list[Computation]:
    """The entry and the bodies of its loops and branches, as against combiners and fusions."""
    found = [module.entry]
    for computation in found:
        for x in computation.graph:
            if isinstance(x.op, ops.Conditional) or (isinstance(x.op, ops.While) and not x.op.grid):
                found += x.op.computations
    return list(dict.fromkeys(found))


def _everywhere(run: Callable[[Computation], object]) -> Callable[[Module], object]:
    return lambda module: [run(computation) for computation in module.computations()]


def fused_loops(module: Module) -> list[tuple[Instruction, ops.While]]:
    every = (x for computation in kernel_computations(module) for x in computation.graph)
    return [(x, x.op) for x in every if isinstance(x.op, ops.While) and x.op.grid]


def _in_kernels(
    run: Callable[[Computation], object], *, phases: bool = False
) -> Callable[[Module], object]:
    """`phases` takes in the bodies of the loops that are one kernel."""

    def run_all(module: Module) -> None:
        bodies = [op.body for _, op in fused_loops(module) if phases]
        for computation in kernel_computations(module) + bodies:
            run(computation)

    return run_all


def run_in_place(function: Callable[[Module], Module | None], module: Module, name: str) -> None:
    """Runs a user's pass, which may change the module or return another, and checks its form."""
    signature = [x.shape for x in (*module.entry.parameters, module.entry.root)]
    result = function(module)
    try:
        if not isinstance(result, Module | None):
            raise ArgumentError(f"it returns {type(result).__name__}, not a Module")
        module.entry = (result or module).entry
        verify(module)
        if signature != [x.shape for x in (*module.entry.parameters, module.entry.root)]:
            raise ArgumentError("it changes the parameters or the type of the result")
    except XlapyError as error:
        raise type(error)(f"the pass {name} is wrong: {error}") from None


class Pipeline:
    def __init__(self, planner: Planner, tuner: Tuner = no_tuner, skip: Iterable[str] = ()) -> None:
        self.planner, self.tuner, self.disabled = planner, tuner, (*planner.options.disable, *skip)
        self.decisions: list[Decision] = []
        rules = [rule.match for rule in RULES if rule.name not in self.disabled]
        self.simplifiers: dict[str, Callable[[Computation], bool]] = {
            "algebraic_simplifier": partial(rewrite, matches=[*rules, *planner.options.rules]),
            "constant_folding": fold_constants,
            "cse": eliminate_common_subexpressions,
        }
        split = partial(split_reduction, device=planner.device)
        prepare = partial(prepare_operands, device=planner.device)
        pack = [partial(match, device=planner.device) for match in (pack_dot, pack_convolution)]
        unroll = partial(unroll_loops, device=planner.device)
        unfold = partial(unfold_convolution, device=planner.device)
        hoist = _everywhere(partial(self.remake_loops, hoist_invariants))
        self.passes = [
            Pass(
                "recognise_sparse_dots",
                _everywhere(partial(rewrite, matches=[recognise_sparse_dot])),
            ),
            Pass("inline_calls", inline_calls, optional=False),
            Pass("expand", partial(expand, device=planner.device), optional=False),
            Pass("merge_identical_combiners", merge_identical_combiners),
            Pass("simplify", _everywhere(self.simplify), optional=False),
            Pass("create_reduce_scatters", create_reduce_scatters),
            Pass("legalize_collectives", legalize_collectives, optional=False),
            Pass("combine_collectives", combine_collectives),
            *[Pass("decompose_permutes", decompose_permutes)]
            * planner.options.pipeline_parallelism,
            Pass("make_asynchronous", make_asynchronous, optional=False),
            Pass("hoist_invariants", hoist),
            Pass("fuse_loops", _everywhere(self.choose_grids)),
            Pass("unroll_loops", _everywhere(partial(self.remake_loops, unroll))),
            Pass("prepare_softmax", _in_kernels(partial(prepare_softmax, planner=planner))),
            Pass(
                "prepare_operands",
                _in_kernels(partial(self.rewrite_outside_nests, matches=[prepare])),
            ),
            Pass("unfold_convolutions", _in_kernels(partial(rewrite, matches=[unfold]))),
            Pass("split_dots", self.split_dots),
            Pass(
                "split_reductions",
                _in_kernels(partial(self.rewrite_outside_nests, matches=[split])),
            ),
            *[Pass("pack_dots", _in_kernels(partial(self.rewrite_outside_nests, matches=pack)))]
            * (not planner.device.is_gpu),
            Pass("hoist_operands", hoist),
            Pass("simplify_again", _everywhere(self.simplify), optional=False),
            Pass(
                "canonicalize_control_flow", _everywhere(canonicalize_control_flow), optional=False
            ),
            Pass("annotate_trip_counts", _everywhere(annotate_trip_counts), optional=False),
            Pass("dce", _everywhere(eliminate_dead_code), optional=False),
            Pass("contract_multiply_add", _in_kernels(contract_multiply_add, phases=True)),
            Pass("priority_fusion", self.fuse, optional=False),
            Pass("tune_plans", self.tune_plans),
        ]
        known = [
            "tensor_cores",
            "overlap",
            "horizontal_fusion",
            "nests",
            *(p.name for p in self.passes if p.optional),
            *self.simplifiers,
            *(r.name for r in RULES),
        ]
        if unknown := [name for name in self.disabled if name not in known]:
            raise ArgumentError(
                f"cannot disable {unknown[0]!r}; the choices are {', '.join(known)}"
            )
        self._add_own_passes(dict(planner.options.passes))

    def _add_own_passes(self, passes: dict[str, Callable[[Module], Module | None]]) -> None:
        for after, function in passes.items():
            names = [step.name for step in self.passes]
            places = names[
                : names.index("canonicalize_control_flow")
            ]  # Later ones only prepare kernels.
            if after not in places:
                raise ArgumentError(
                    f"cannot add a pass after {after!r}; the choices are {', '.join(places)}"
                )
            name = getattr(function, "__name__", "own_pass")
            step = Pass(name, partial(self._run_own, name, function), optional=False)
            self.passes.insert(names.index(after) + 1, step)

    def _run_own(
        self, name: str, function: Callable[[Module], Module | None], module: Module
    ) -> None:
        """What it makes may hold any op, so that is brought down to the common ones again."""
        run_in_place(function, module, name)
        inline_calls(module)
        expand(module, self.planner.device)

    def steps(self, module: Module) -> Iterator[str]:
        """Changes a module pass by pass, and yields the name of each that has run."""
        for step in self.passes:
            if step.name not in self.disabled:
                with trace.span(step.name, "pass"):
                    step.run(module)
                yield step.name

    def run(self, module: Module) -> Module:
        """The optimised module. The one that is given stays as it is."""
        module = module.copy()
        list(self.steps(module))
        verify(module)
        return module

    def simplify(self, computation: Computation) -> None:
        steps: list[Callable[[Computation], bool]] = [partial(rewrite, matches=[remove_empty_work])]
        steps += [run for name, run in self.simplifiers.items() if name not in self.disabled]
        for _ in range(MAX_ROUNDS):
            eliminate_dead_code(computation)
            changes = [step(computation) for step in steps]
            if not any(changes):
                break

    def remake_loops(
        self, run: Callable[[Computation], Iterable[Computation]], computation: Computation
    ) -> None:
        """`run` yields the bodies that it makes, whose tuples are still to be simplified."""
        for body in run(computation):
            self.simplify(body)

    def choose_grids(self, computation: Computation) -> None:
        if self.planner.device.is_gpu and self.planner.options.fusion_fuel is None:
            choose_grids(computation, self.planner, self.simplify)

    def rewrite_outside_nests(self, computation: Computation, matches: Iterable[Match]) -> None:
        nested = members_of_nests(computation, self.planner)

        def outside(match: Match) -> Match:
            return lambda x: None if x in nested else match(x)

        rewrite(computation, map(outside, matches))

    def _instructions(self, module: Module) -> list[Instruction]:
        return [x for computation in kernel_computations(module) for x in computation.post_order()]

    def split_dots(self, module: Module) -> None:
        nested = {x for c in kernel_computations(module) for x in members_of_nests(c, self.planner)}
        others = (x for x in self._instructions(module) if x not in nested)
        counts = {x: plausible_parts(x, self.planner.device) for x in others}
        if self.tuner is not no_tuner:
            optimise = Pipeline(self.planner, skip=("prepare_operands", "split_dots")).run
            dots = [x for x in counts if len(counts[x]) > 1]
            questions = [split_question(x, counts[x], self.planner, optimise) for x in dots]
            for x, answer in zip(dots, self.tuner(questions), strict=True):
                counts[x] = [int(answer or counts[x][0])]
        for x, (parts, *_) in counts.items():
            split_dot(x, parts)

    def tune_plans(self, module: Module) -> None:
        if self.tuner is no_tuner:
            return
        asked = {x: q for x in self._instructions(module) if (q := plan_question(x, self.planner))}
        for x, answer in zip(asked, self.tuner(list(asked.values())), strict=True):
            if answer and isinstance(x.op, ops.Fusion):
                plan = shortlist(Region.of_computation(x.op.callee), self.planner)[answer]
                x.op, x.name = (
                    replace(x.op, plan=plan),
                    f"{plan.schedule}_{x.name.partition('_')[2]}",
                )

    def fuse(self, module: Module) -> None:
        fuel = self.planner.options.fusion_fuel
        for x, op in fused_loops(module):
            try:
                self.decisions += fuse_phases(body := op.body.copy(), op.grid, self.planner)[1]
                x.op = replace(op, body=body)
            except NoPlanError:  # A later pass has changed the body.
                x.op = replace(op, grid=None)
        self.planner.expect_overlap(module.entry)
        for computation in kernel_computations(module):
            computation.renumber()
            fusion = PriorityFusion(computation, self.planner, fuel)
            outline(computation, [(region, estimate.plan) for region, estimate in fusion.run()])
            self.decisions += fusion.decisions
            fuel = fusion.fuel
        names = UniqueNames()  # Traces and reports tell launches apart by these.
        phases = (x for _, op in fused_loops(module) for x in op.body.post_order())
        for x in (*self._instructions(module), *phases):
            x.name = names(x) if isinstance(x.op, ops.Fusion | ops.While) else x.name
