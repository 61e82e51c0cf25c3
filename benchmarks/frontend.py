"""Times the front end, after checking each result.

    python benchmarks/frontend.py workloads --size gpu    NumPy and from_jax against the same HLO
    python benchmarks/frontend.py calls --size gpu        what a cached call costs
    python benchmarks/frontend.py programs                jit on the CPU against NumPy

Each time is the least of several batches, and the contenders take turns. docs/frontend.md has the
figures.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The GPU is shared.

import jax
import numpy as np
from contenders import Contender, copies, first_results, relative_error
from numpy_programs import PROGRAMS
from numpy_twins import TWINS
from run import SLOW_TO_COMPILE, tolerance
from workloads import WORKLOADS, Size

import xlapy

BACKENDS = {"gpu": "cuda", "cpu": "cpu"}
ROUNDS, BATCH_SECONDS = 7, 0.01


def race(contenders: list[Contender], rounds: int = ROUNDS) -> list[float]:
    """Microseconds a call."""
    counts = [math.ceil(BATCH_SECONDS / min(c.seconds(3), c.seconds(3))) for c in contenders]
    times = [[c.seconds(n) for c, n in zip(contenders, counts, strict=True)] for _ in range(rounds)]
    return [1e6 * min(column) for column in zip(*times, strict=True)]


def finish(result: Any) -> None:
    jax.tree.leaves(result)[-1].block_until_ready()


def three_ways(name: str, size: Size) -> tuple[list[Contender], bool]:
    """From HLO text, from NumPy and from JAX; and whether all agree."""
    workload, backend = WORKLOADS[name], BACKENDS[size]
    inputs, put = workload.make_inputs(size), partial(xlapy.device_put, backend=backend)
    # Timing rival plans would add its own noise to a comparison of the programs.
    options = xlapy.Options(tf32=workload.unit == "tf32", autotune_seconds=0)
    settings = {"backend": backend, "options": options, "donate_argnums": [0] * workload.stateful}
    executable = xlapy.compile(workload.hlo(size), backend, options)
    twin = xlapy.jit(TWINS[workload.fn], check_indices=False, **settings)  # Nor does the HLO.
    contenders = []
    for function in executable, twin, xlapy.from_jax(workload.fn, **settings):
        form = jax.tree.leaves if function is executable else list
        sets = [form(jax.tree.map(put, inputs)) for _ in copies(inputs, size)]
        compiled = executable if function is executable else function.executable(*sets[0])
        state = len(form(inputs[:1])) * workload.stateful
        contenders.append(
            Contender("", function, sets, finish, state, kernels=len(compiled.kernels))
        )
    expected, *others = (first_results(contender, workload) for contender in contenders)
    allowed = tolerance(workload, inputs, size)
    return contenders, all(relative_error(got, expected) <= allowed for got in others)


def work(names: list[str], size: Size, compiled: Any, turn: Any) -> dict[str, str]:
    try:
        ready = {name: three_ways(name, size) for name in names}
    finally:
        compiled.wait()
    rows = {}
    with turn:
        for name, (contenders, agrees) in ready.items():
            first, *times = race(contenders)
            marks = (f"{t:.1f}" + " SLOW" * (t > max(1.05 * first, first + 3)) for t in times)
            cells = " / ".join(str(c.kernels) for c in contenders), f"{first:.1f}", *marks
            rows[name] = f"| {name} | {' | '.join(cells)} |" + " WRONG" * (not agrees)
    return rows


def workloads(options: argparse.Namespace) -> bool:
    chosen = options.only or list(WORKLOADS)
    names = sorted(chosen, key=lambda name: name not in SLOW_TO_COMPILE)
    count, context = min(options.workers, len(names)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = options.size, manager.Barrier(count), manager.Lock()
        shares = [pool.submit(work, names[n::count], *shared) for n in range(count)]
        rows = {name: row for share in shares for name, row in share.result().items()}
    print("| workload | kernels | HLO | NumPy | from_jax |\n|---|--:|--:|--:|--:|")
    print(*(rows[name] for name in chosen), sep="\n")
    return not any("WRONG" in row for row in rows.values())


def calls(options: argparse.Namespace) -> bool:
    backend, x = BACKENDS[options.size], np.ones(1024, np.float32)
    array, add_one = xlapy.device_put(x, backend), xlapy.jit(lambda x: x + 1, backend=backend)
    cases = {
        "executable, Array": (add_one.executable(x), [array]),
        "jit, Array": (add_one, [array]),
        "jit, NumPy array": (add_one, [x]),
        "jit, Array and number": (xlapy.jit(np.add, backend=backend), [array, 1.0]),
        "jit, dict of an Array": (
            xlapy.jit(lambda d: {"y": d["x"] + 1}, backend=backend),
            [{"x": array}],
        ),
        "from_jax, Array": (xlapy.from_jax(lambda x: x + 1, backend=backend), [array]),
        "jax.jit": (jax.jit(lambda x: x + 1), [jax.numpy.asarray(x)]),
    }
    contenders = [Contender(name, f, [arguments], finish) for name, (f, arguments) in cases.items()]
    agrees = all(np.array_equal(jax.tree.leaves(c.run(1))[0], x + 1) for c in contenders)
    print("| call | us |\n|---|--:|")
    for name, time in zip(cases, race(contenders, 5 * ROUNDS), strict=True):
        print(f"| {name} | {time:.1f} |")
    return agrees


def programs(options: argparse.Namespace) -> bool:
    print(
        "| program | kernels | NumPy ms | jit ms | NumPy / jit | error |\n|---|--:|--:|--:|--:|--:|"
    )
    ratios, errors = [], []
    for name in options.only or PROGRAMS:
        function, inputs = PROGRAMS[name]
        arguments, compiled = list(inputs()), xlapy.jit(function, backend="cpu")
        contenders = [Contender(name, f, [arguments], lambda _: None) for f in (function, compiled)]
        expected, got = ([*map(np.array, jax.tree.leaves(c.run(1)))] for c in contenders)
        pairs = zip(got, expected, strict=True)
        errors.append(max(np.linalg.norm(a - 1.0 * b) / np.linalg.norm(b) for a, b in pairs))
        plain, ours = race(contenders)
        ratios.append(plain / ours)
        kernels = len(compiled.executable(*arguments).kernels)
        times = f"{plain / 1e3:.1f} | {ours / 1e3:.1f} | {ratios[-1]:.1f}"
        print(f"| {name} | {kernels} | {times} | {errors[-1]:.0e} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}, least {min(ratios):.1f}")
    return bool(np.max(errors) <= 1e-5)


def main() -> int:
    parts = {part.__name__: part for part in (workloads, calls, programs)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--size", choices=BACKENDS, default="cpu")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *PROGRAMS], metavar="NAME")
    parser.add_argument("--workers", type=int, default=max(1, (os.cpu_count() or 1) - 2))
    options = parser.parse_args()
    outcomes = [parts[name](options) for name in options.parts]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
