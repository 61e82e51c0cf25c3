"""Times a step of examples/data_parallel.py on one rank and on several, with one thread each.

    python benchmarks/ranks.py [--ranks 2] [--batch 8192] [--width 256]

The batch is the same in both, so the ratio is the speed-up. It needs an idle core for each rank.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS, STEPS = 5, 40


def time_steps(batch, width):
    """As one rank. Prints the median seconds of a step."""
    from mpi4py import MPI

    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[MPI.COMM_WORLD.rank]])
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import data_parallel

    import xlapy

    weights, *data = data_parallel.problem(batch, width)
    shares = [xlapy.device_put(data_parallel.own_share(x), "cpu") for x in data]
    step, seconds = xlapy.jit(data_parallel.step, backend="cpu"), []
    for _ in range(STEPS):
        start = time.perf_counter()
        weights, _ = step(weights, *shares)
        seconds.append(time.perf_counter() - start)
    if xlapy.process_index() == 0:
        print(statistics.median(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("ranks", 2), ("batch", 8192), ("width", 256):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return time_steps(arguments.batch, arguments.width)
    mpiexec, times = Path(sys.executable).with_name("mpiexec"), {1: [], arguments.ranks: []}
    for _ in range(ROUNDS):  # In turns, so that a change in the machine's speed hits both alike.
        for ranks, found in times.items():
            command = [mpiexec, "-n", str(ranks), sys.executable, *sys.argv, "--as-rank"]
            found.append(float(subprocess.check_output(command)))
    medians = {ranks: statistics.median(found) for ranks, found in times.items()}
    for ranks, seconds in medians.items():
        print(f"{ranks} ranks: {seconds * 1e3:.2f} ms a step, {medians[1] / seconds:.2f}x")
    return None


if __name__ == "__main__":
    main()
