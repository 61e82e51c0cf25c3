"""Predicted against measured time, for every distinct kernel of the workloads. Needs a GPU.

    python benchmarks/cost_model.py --json kernels.json

A kernel is timed by itself, as a graph of several launches one after another, on the program's
own arrays. Launches do not overlap, and plans are the model's own choice.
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
from xlapy.program import SequentialThunk
from xlapy.runtime.backends import get_backend
from xlapy.runtime.build import build_kernels

LAUNCHES = 20

Row = dict[str, Any]


def measure(name: str, turn: Any) -> list[Row]:
    workload, backend = WORKLOADS[name], get_backend("cuda")
    options = xlapy.Options(tf32=workload.unit == "tf32", disable=["overlap", "horizontal_fusion"])
    story = xlapy.explain.explain(workload.hlo("gpu"), "cuda", options)
    program, works = story.program, {report.kernel: report.work for report in story.kernels}
    thunks = {thunk.kernel: thunk for thunk in program.thunk.launches()}
    cubins = build_kernels(backend.prepare(program), backend)
    arrays = jax.tree.leaves(workload.make_inputs("gpu"))
    blocks = [xlapy.device_put(x, "cuda")._block for x in arrays]
    sizes = {s.allocation: s.size for thunk in program.thunk.launches() for s in thunk.buffers}
    blocks += [backend.memory()(sizes[n]) for n in range(len(blocks) + 2, program.allocations)]
    rows = []
    with turn:
        for kernel, thunk in thunks.items():
            # The whole program goes first, so that the temporaries hold what they should.
            runner, once = (
                backend.initialize(replace(program, thunk=SequentialThunk(steps)), cubins)
                for steps in (program.thunk.thunks + (thunk,) * n for n in (LAUNCHES, 0))
            )
            a, b = (backend.time(r, blocks, partial(r.execute, blocks)) for r in (runner, once))
            row = {"workload": name, "kernel": kernel.name, "predicted": kernel.seconds}
            work = {"work": asdict(works[kernel])} if kernel in works else {}
            rows.append(row | {"measured": (a - b) / LAUNCHES} | work)
    return rows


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
