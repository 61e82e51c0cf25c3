"""Predicted against measured time, for every distinct kernel of the workloads. Needs a GPU.

    python benchmarks/cost_model.py --json kernels.json

A kernel's time is what it adds to a graph, on the program's own arrays. The model takes all data
to come from device memory, so another kernel first empties L2. Launches do not overlap.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"  # It only writes the programs.

import jax
from workloads import WORKLOADS

import xlapy.explain
from xlapy.program import FIRST_ARGUMENT, KernelThunk, SequentialThunk
from xlapy.runtime.backends import get_backend
from xlapy.runtime.build import build_kernels
from xlapy.runtime.workers import Workers

LAUNCHES = 20
FLUSH = """or { a = u32[] parameter(0) b = u32[] parameter(1) c = u32[] or(a, b) }
ENTRY flush { x = u32[6144,4096] parameter(0) zero = u32[] constant(0)
  y = u32[6144] reduce(x, zero), dimensions={1}, to_apply=or }"""

Row = dict[str, Any]


def measure(name: str, turn: Any) -> list[Row]:
    workload, backend = WORKLOADS[name], get_backend("cuda")
    options = xlapy.Options(tf32=workload.unit == "tf32", disable=["overlap", "horizontal_fusion"])
    story = xlapy.explain.explain(workload.hlo("gpu"), "cuda", options)
    program, works = story.program, {report.kernel: report.work for report in story.kernels}
    thunks = {thunk.kernel: thunk for thunk in program.thunk.launches()}
    (flush,) = xlapy.explain.explain(f"HloModule flush {FLUSH}", "cuda").program.thunk.launches()
    source, target = (
        s._replace(allocation=s.allocation + program.allocations - FIRST_ARGUMENT)
        for s in flush.buffers
    )
    # It claims to write everything, so that nothing runs beside it.
    every = dict.fromkeys(s for thunk in program.thunk.launches() for s in thunk.outputs)
    flush = replace(flush, inputs=(source,), outputs=(target, *every))
    with Workers(backend) as workers:
        cubins = build_kernels([*backend.prepare(program), flush.kernel], workers)
    arrays = jax.tree.leaves(workload.make_inputs("gpu"))
    sizes = {s.allocation: s.size for t in (*program.thunk.launches(), flush) for s in t.buffers}
    rest = range(FIRST_ARGUMENT + len(arrays), target.allocation + 1)
    with turn:
        blocks = [xlapy.device_put(x, "cuda")._block for x in arrays]
        blocks += [backend.memory()(sizes[n]) for n in rest]

        def seconds(*repeated: KernelThunk) -> float:
            # The whole program goes first, so that the temporaries hold what they should.
            steps = SequentialThunk(program.thunk.thunks + repeated * LAUNCHES)
            runner = backend.initialize(replace(program, thunk=steps), cubins)
            return backend.time(runner, blocks, partial(runner.execute, blocks)) / LAUNCHES

        without = seconds(flush)
        return [
            {"workload": name, "kernel": kernel.name, "predicted": kernel.seconds}
            | {"measured": seconds(flush, thunk) - without, "work": asdict(works[kernel])}
            for kernel, thunk in thunks.items()
            if kernel in works
        ]


def print_table(rows: list[Row]) -> None:
    print("| Kernels | Count | Median error | Predicted / measured: least | Median | Most |")
    print("|---|--:|--:|--:|--:|--:|")
    groups = {"all": rows}
    for row in sorted(rows, key=lambda row: row["kernel"]):
        groups.setdefault(row["kernel"].partition("_")[0], []).append(row)
    for name, own in groups.items():
        ratios = [row["predicted"] / row["measured"] for row in own]
        error = statistics.median(abs(ratio - 1) for ratio in ratios)
        spread = " | ".join(f"{f(ratios):.2f}" for f in (min, statistics.median, max))
        print(f"| {name} | {len(own)} | {error:.0%} | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="also write each kernel's row to this file")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(mp_context=context) as pool:
        shares = pool.map(partial(measure, turn=manager.Lock()), WORKLOADS)
        rows = [row for share in shares for row in share]
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
