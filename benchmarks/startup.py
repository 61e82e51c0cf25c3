"""Times new processes to their first `gpt2_decode` result, and compiling as the layers grow.

    python benchmarks/startup.py --size gpu

A start includes Python's own, the imports, reading the weights and putting them on the device.
JAX has its persistent cache. Memory is read from /proc, so this needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

WARM_STARTS = 3
LAYERS = 8, 80


def start_xlapy(folder: Path, size: str) -> dict[str, float]:
    import numpy as np

    import xlapy

    stamps, backend = {"imported": time.time()}, "cuda" if size == "gpu" else "cpu"
    arrays = [xlapy.device_put(x, backend) for x in pickle.loads((folder / "arrays").read_bytes())]
    stamps["loaded"] = time.time()
    np.asarray(xlapy.compile((folder / "decode.hlo").read_text(), backend)(*arrays)[-1])
    return stamps | {"result": time.time()}


def start_jax(folder: Path, size: str) -> dict[str, float]:
    import jax
    import numpy as np
    from workloads import WORKLOADS

    jax.config.update("jax_platforms", "cuda" if size == "gpu" else "cpu")
    jax.config.update("jax_compilation_cache_dir", str(folder / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    stamps, workload = {"imported": time.time()}, WORKLOADS["gpt2_decode"]
    arrays = jax.block_until_ready(jax.device_put(pickle.loads((folder / "arrays").read_bytes())))
    stamps["loaded"] = time.time()
    arguments = jax.tree.structure(workload.abstract_inputs(size)).unflatten(arrays)
    np.asarray(workload.jit()(*arguments)[-1])
    return stamps | {"result": time.time()}


def peak_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def compile_layers(folder: Path, layers: str) -> dict[str, float]:
    """The imports count for neither time nor memory, or they would flatter the ratios."""
    import xlapy.lowering

    text, memory = (folder / f"{layers}.hlo").read_text(), peak_megabytes()
    start = time.process_time()  # `sim` builds nothing, so one core does all the work.
    xlapy.compile(text, "sim")
    return {"seconds": time.process_time() - start, "megabytes": peak_megabytes() - memory}


def in_new_process(function: str, folder: Path, argument: object) -> dict[str, float]:
    call = f"s.{function}(s.Path({str(folder)!r}), {str(argument)!r})"
    settings = {"XLAPY_CACHE_DIR": str(folder / "xlapy"), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import startup as s; print(s.json.dumps({call}))"],
        env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(path)},
    )
    return json.loads(printed.splitlines()[-1])


def prepare(folder: Path, size: str) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")  # The GPU is left to the processes that are timed.
    from workloads import BF16, WORKLOADS, decode_case

    workload = WORKLOADS["gpt2_decode"]
    (folder / "arrays").write_bytes(pickle.dumps(jax.tree.leaves(workload.make_inputs(size))))
    (folder / "decode.hlo").write_text(workload.hlo(size))
    for layers in LAYERS:
        deeper = replace(workload, gpu=decode_case(layers, 768, 50257, 1024, BF16))
        (folder / f"{layers}.hlo").write_text(deeper.hlo("gpu"))


def report_starts(folder: Path, size: str) -> None:
    print("| Seconds from process start | Imported | Weights loaded | First result |")
    print("|---|--:|--:|--:|")
    for name in "xlapy", "JAX":
        for cache, count in ("cold", 1), ("warm", WARM_STARTS):
            runs = []
            for _ in range(count):
                start, stamps = time.time(), in_new_process(f"start_{name.lower()}", folder, size)
                runs.append([stamp - start for stamp in stamps.values()])
            cells = (f"{statistics.median(column):.2f}" for column in zip(*runs, strict=True))
            print(f"| {name}, {cache} | {' | '.join(cells)} |", flush=True)


def report_scaling(folder: Path) -> None:
    few, many = rows = [in_new_process("compile_layers", folder, layers) for layers in LAYERS]
    rows.append({key: many[key] / few[key] for key in few})
    print("\n| Layers, for `sim` | CPU seconds | MB |\n|---|--:|--:|")
    for label, row in zip((*LAYERS, "Ratio"), rows, strict=True):
        print(f"| {label} | {row['seconds']:.1f} | {row['megabytes']:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=("gpu", "cpu"), default="cpu")
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), size)
        report_starts(folder, size)
        report_scaling(folder)


if __name__ == "__main__":
    main()
