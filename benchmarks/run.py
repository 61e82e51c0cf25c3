"""Times xlapy beside XLA and torch.compile in one run, after checking each result against XLA's.

    python benchmarks/run.py --size gpu
    python benchmarks/run.py --size cpu --peers xla --only softmax_4k rope

Worker processes compile their share of the workloads at once. When all are done, they take turns
to time. docs/performance.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU is shared.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import contenders
import jax
import numpy as np
from attention import ATTENTION
from loops import LOOPS
from operations import OPERATIONS
from products import PRODUCTS
from unplanned import UNPLANNED
from workloads import WORKLOADS, Size, Workload

SUITES = {
    "workloads": WORKLOADS,
    "operations": OPERATIONS,
    "products": PRODUCTS,
    "attention": ATTENTION,
    "loops": LOOPS,
    "unplanned": UNPLANNED,
}
EVERYTHING = WORKLOADS | OPERATIONS | PRODUCTS | ATTENTION | LOOPS | UNPLANNED
TORCH_MODES = "default", "reduce-overhead"
SLOW_TO_COMPILE = "adam", "gpt2_decode", "gpt2_block_train", "lstm_scan", "heat_loop"

Row = dict[str, Any]


def tolerance(workload: Workload, inputs: Any, size: Size) -> float:
    """Compilers round bf16 and TF32 at different places, and a deep program compounds that."""
    is_rough = any(
        "float" in x.dtype.name and x.dtype.itemsize < 4 for x in jax.tree.leaves(inputs)
    )
    if is_rough or (size == "gpu" and workload.unit == "tf32"):
        return 2e-2 if workload.group == "program" else 1e-2
    return 1e-4


def prepare(name: str, size: Size, peers: list[str]) -> tuple[Row, list[contenders.Contender]]:
    workload = EVERYTHING[name]
    inputs = workload.make_inputs(size)
    xla, ours = (
        contenders.on_xla(workload, inputs, size),
        contenders.on_xlapy(workload, inputs, size),
    )
    modes = (
        TORCH_MODES[: 2 if size == "gpu" else 1] if "torch" in peers and name in WORKLOADS else ()
    )
    others = [ours, *(contenders.on_torch(workload, inputs, size, mode) for mode in modes)]
    if name in ATTENTION:
        expected = contenders.results_in_float64(workload, inputs)
    else:
        expected = contenders.first_results(xla, workload)
    errors = {
        c.name: contenders.relative_error(contenders.first_results(c, workload), expected)
        for c in others
    }
    for contender in others:
        contender.run(3 * len(contender.sets))  # torch.compile records its graphs only now.
    agrees = all(error <= tolerance(workload, inputs, size) for error in errors.values())
    row = {"workload": name, "kernels": ours.kernels, "errors": errors, "agrees": agrees}
    row["temporary_bytes"] = {c.name: c.temporary_bytes for c in (ours, xla)}
    return row, [xla, *others]


def work(names: list[str], size: Size, peers: list[str], compiled: Any, turn: Any) -> list[Row]:
    ready = []
    for name in names:
        print(f"preparing {name}", file=sys.stderr)
        try:
            ready.append(prepare(name, size, peers))
        except Exception as error:  # One failure must not lose the other rows.
            traceback.print_exc()
            ready.append(({"workload": name, "agrees": False, "failed": repr(error)[:200]}, []))
    compiled.wait()
    with turn:
        for row, timed in ready:
            passes = [{c.name: c.microseconds() for c in timed} for _ in range(2)]
            row["us"] = {c.name: min(one[c.name] for one in passes) for c in timed}
            print(row, file=sys.stderr)
    return [row for row, _ in ready]


def ceilings() -> dict[str, float]:
    """Bytes a second of a copy, and operations a second of each kind of matrix product."""

    def seconds(function: Any, x: Any) -> float:
        return (
            contenders.Contender("", jax.jit(function), [[x]], jax.block_until_ready).microseconds()
            / 1e6
        )

    x = jax.numpy.array(np.random.default_rng(0).standard_normal((4096, 4096), np.float32))
    large = jax.numpy.tile(x, (16, 1))
    rates = {"bytes": 2 * large.nbytes / seconds(jax.numpy.copy, large)}
    for unit, y, precision in (
        ("bf16", x.astype("bfloat16"), None),
        ("tf32", x, None),
        ("f32", x, "highest"),
    ):
        rates[unit] = (
            2 * 4096**3 / seconds(lambda a, p=precision: jax.numpy.dot(a, a, precision=p), y)
        )
    return rates


def print_table(rows: list[Row]) -> None:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.1f}" if value < 1000 else f"{value:,.0f}"

    print(
        "| workload | kernels | xlapy | XLA | torch.compile | floor | best peer / xlapy | error |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for row in rows:
        if not (times := row["us"]):
            print(f"| {row['workload']} | FAILED: {row['failed']} |")
            continue
        torch = min((t for name, t in times.items() if name.startswith("torch")), default=None)
        ratios.append(min(times["xla"], torch or np.inf) / times["xlapy"])
        cells = map(figure, (times["xlapy"], times["xla"], torch, row.get("floor")))
        error = f"{row['errors']['xlapy']:.0e}" + f" WRONG {row['errors']}" * (not row["agrees"])
        line = row["workload"], str(row["kernels"]), *cells, f"{ratios[-1]:.2f}", error
        print(f"| {' | '.join(line)} |")
    mean = statistics.geometric_mean(ratios or [1])
    print(f"\nMicroseconds a call. Geometric mean of the ratios: {mean:.2f}")
    for row in rows:
        if (used := row.get("temporary_bytes")) and used["xlapy"] > used["xla"]:
            print(f"{row['workload']} has more temporary bytes than in XLA: {used}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--peers", nargs="+", choices=("xla", "torch"), default=["xla", "torch"])
    parser.add_argument("--suite", choices=SUITES, default="workloads")
    parser.add_argument("--only", nargs="+", choices=EVERYTHING, metavar="WORKLOAD")
    parser.add_argument("--workers", type=int, default=max(1, (os.cpu_count() or 1) - 2))
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    chosen = options.only or list(SUITES[options.suite])
    names = sorted(chosen, key=lambda name: name not in SLOW_TO_COMPILE)
    count, context = min(options.workers, len(names)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = options.size, options.peers, manager.Barrier(count), manager.Lock()
        shares = [pool.submit(work, names[n::count], *shared) for n in range(count)]
        rows = sorted(
            (row for share in shares for row in share.result()),
            key=lambda r: chosen.index(r["workload"]),
        )
    if options.size == "gpu" and options.suite == "workloads":
        rates = ceilings()
        print(
            jax.devices()[0].device_kind,
            {name: f"{rate:.3g}" for name, rate in rates.items()},
            "\n",
        )
        for row in rows:
            workload = EVERYTHING[row["workload"]]
            bounds = (
                workload.min_bytes("gpu") / rates["bytes"],
                workload.flops("gpu") / rates[workload.unit],
            )
            row["floor"] = 1e6 * max(bounds)
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return 0 if all(row["agrees"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
