"""Measures the testing kit: plants 30 faults in the compiler, one at a time, and counts the caught.

    python tests/planted_faults.py [--jobs N] [--seed N] [--verbose] [WORD ...]

A fault is one changed line. It gets the check that the author of that line would run, with its
default strategies. Words choose the faults whose descriptions have them.
"""

import argparse
import inspect
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import xlapy
from xlapy import testing
from xlapy.device import H100
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.pipeline import Pipeline

MOST_MISSED = 2


def passes_before_fusion(module):
    for name in Pipeline(Planner(H100, xlapy.Options())).steps(module):
        if name == "dce":
            return


CHECKS = {
    "check_pass": partial(testing.check_pass, passes_before_fusion),
    "check_simplifier": testing.check_simplifier,
    "check_backend": testing.check_backend,
}


class Fault(NamedTuple):
    description: str
    function: str  # Below `xlapy`.
    right: str
    wrong: str

    @contextmanager
    def planted(self):
        """The function's code is swapped, so the fault reaches every table and importer."""
        function = inspect.unwrap(pkgutil.resolve_name(f"xlapy.{self.function}"))
        source, original = textwrap.dedent(inspect.getsource(function)), function.__code__
        if source.count(self.right) != 1:
            raise LookupError(f"{self.function} must have {self.right!r} once")
        parts = compile(source.replace(self.right, self.wrong), "<planted>", "exec").co_consts
        function.__code__ = next(c for c in parts if getattr(c, "co_name", "") == original.co_name)
        try:
            yield
        finally:
            function.__code__ = original


# fmt: off
IN_PASSES = [
    Fault("transposes merge in the wrong order", "passes.algebraic_simplifier:merge_transposes",
          "inner[axis] for axis in outer", "outer[axis] for axis in inner"),
    Fault("x + 0.0 becomes x", "passes.algebraic_simplifier:remove_neutral_operand",
          "np.array(-0.0)", "np.array(0.0)"),
    Fault("a round trip through a narrower type cancels", "passes.algebraic_simplifier:cancel_widening",
          "wide.kind == dtype.kind and wide.bits >= max(32, dtype.bits)", "wide.kind == dtype.kind"),
    Fault("merged slices forget the inner stride", "passes.algebraic_simplifier:merge_slices",
          "range(*a)", "range(*a[:2])"),
    Fault("a negative constant start is not clamped", "passes.algebraic_simplifier:dynamic_slice_at_constant_is_slice",
          "max(int(start), 0)", "int(start) % whole"),
    Fault("a transposed broadcast is permuted backwards", "passes.algebraic_simplifier:merge_into_broadcast",
          "inverse(moved) if", "moved if"),
    Fault("a short reduction drops its initial value", "passes.algebraic_simplifier:unroll_short_reduction",
          "[broadcast(initial, x.array.dims)]", "[]"),
    Fault("CSE ignores the order of operands", "passes.cse:eliminate_common_subexpressions",
          "(x.op, x.operands)", "(x.op, tuple(sorted(x.operands, key=id)))"),
    Fault("folding swaps its operands", "passes.constant_folding:_fold",
          "evaluate(*fills)", "evaluate(*fills[::-1])"),
    Fault("unrolling drops the odd steps", "passes.unroll_loops:unroll_loops",
          "trips % steps", "0"),
    Fault("a negative branch number takes the first branch", "passes.canonicalize_control_flow:_branch_number",
          "selector, 0), count - 1, last", "selector, 0), 0, last"),
    Fault("padding an empty array gives zeros", "passes.zero_sized:remove_empty_work",
          "builder.broadcast(x.operands[1], x.array.dims)", "builder.full(x, x.array, 0)"),
    Fault("a split reduction pads with zeros", "passes.split_reductions:_split_reduce",
          "cut(y, axis, parts, neutral)", "cut(y, axis, parts, 0)"),
]
IN_THE_SIMPLIFIER = [
    Fault("a mod that wraps at its last value is dropped", "indexing.simplifier:mod_without_wraparound",
          "x.range.upper // m", "(x.range.upper - 1) // m"),
    Fault("an inner mod's divisibility is tested backwards", "indexing.simplifier:drop_inner_mod",
          "atom.divisor * k % expression.divisor", "expression.divisor % (atom.divisor * k)"),
    Fault("merged quotients leave the addend unscaled", "indexing.simplifier:merge_quotients",
          "(expression.dividend - inner) * m", "(expression.dividend - inner)"),
    Fault("a division passes a mod that it does not divide", "indexing.simplifier:divide_before_mod",
          "product % m == 0", "product >= m"),
    Fault("a scaled lower bound rounds down", "indexing.constraints:simplify_constraint",
          "-(-lower // factor)", "lower // factor"),
    Fault("a quotient's upper bound loses its last block", "indexing.constraints:simplify_constraint",
          "(upper + 1) * x.divisor - 1", "upper * x.divisor"),
]
IN_SCHEDULES = [
    Fault("warp shuffles stop one level early", "codegen.team_schedule:_butterfly",
          "threads.bit_length() - 1", "threads.bit_length() - 2"),
    Fault("warps read partial totals without a barrier", "codegen.team_schedule:_combine_across_warps",
          'top.add("cuda.syncthreads()")', "pass"),
    Fault("the ragged end of a sweep is not masked", "codegen.team_schedule:TeamSchedule._sweep",
          "guard([within(position.substitute(renamed), plan.length)])", "()"),
    Fault("the earlier thread of a scan takes the later's total", "codegen.schedules:_emit_scan",
          "level & 1 == 1", "level & 1 == 0"),
    Fault("a scatter keeps updates that are out of bounds", "codegen.schedules:_emit_update",
          "if fits:", "if False:"),
    Fault("a reduction kernel forgets its initial value", "codegen.totals:Totals.start",
          "not is_idle or ", ""),
]
IN_BUFFERS = [
    Fault("an update overwrites an array that is read later", "passes.buffer_assignment:_Assigner._assign",
          " and self.last_read[old] == time", ""),
    Fault("any kernel may write over its dying input", "passes.buffer_assignment:_Assigner._can_move",
          " and self._may_overwrite(first, target)", ""),
    Fault("swapped results are copied without a temporary", "passes.buffer_assignment:_Assigner._copy_into_outputs",
          "source.home in targets", "False"),
    Fault("what a loop reads dies within its first turn", "passes.heap_simulator:lifetimes",
          "if first[buffer] < start", "if False"),
    Fault("buffers that meet in one step share bytes", "passes.heap_simulator:place",
          "lives[b].start < life.stop and life.start < lives[b].stop", "lives[b].start < life[-1] and life.start < lives[b][-1]"),
]
# fmt: on
FAULTS = {
    **dict.fromkeys(IN_PASSES, "check_pass"),
    **dict.fromkeys(IN_THE_SIMPLIFIER, "check_simplifier"),
    **dict.fromkeys(IN_SCHEDULES + IN_BUFFERS, "check_backend"),
}


def attempt(seed, trial):
    """A trial, what its check reports if anything, and the seconds of processor time it takes."""
    (fault, check), start, report = trial, time.process_time(), ""
    with fault.planted() if fault else nullcontext():
        try:
            CHECKS[check](seed=seed)
        except AssertionError as error:
            report = str(error)
    return fault, check, report, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print the shrunk programs")
    arguments = parser.parse_args()
    trials = [(None, check) for check in CHECKS] + list(FAULTS.items())
    if arguments.words:
        trials = [t for t in trials if t[0] and any(w in t[0].description for w in arguments.words)]
    start, caught, false_alarms = time.perf_counter(), [], 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XLAPY_CACHE_DIR"] = cache
        # A process for each, because the compiler memoises what a fault has made.
        with multiprocessing.Pool(arguments.jobs, maxtasksperchild=1) as pool:
            for fault, check, report, seconds in pool.imap_unordered(
                partial(attempt, arguments.seed), trials
            ):
                if fault:
                    caught.append(bool(report))
                    verdict = f"{'caught' if report else 'MISSED'}  {fault.description}"
                else:
                    false_alarms += bool(report)
                    verdict = f"{'FAILED' if report else 'passed'}  with no fault"
                print(f"{check:17}{seconds:5.1f} s  {verdict}", flush=True)
                if report and (arguments.verbose or not fault):
                    print(textwrap.indent(report, "    "), flush=True)
    print(f"caught {sum(caught)} of {len(caught)} in {time.perf_counter() - start:.0f} s")
    return int(false_alarms > 0 or caught.count(False) > MOST_MISSED)


if __name__ == "__main__":
    sys.exit(main())
