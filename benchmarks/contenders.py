"""One workload, made ready to be called on xlapy, XLA or torch.compile, and timed the same way."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from workloads import Size, Tree, Workload, tree_bytes

import xlapy

BATCHES = 9
BATCH_SECONDS = 0.025
ROTATED_BYTES = 150e6  # Three times the L2 cache of an H100.
MAX_COPIES = 12


@dataclass
class Contender:
    """Calls a function back to back, on argument sets that take turns."""

    name: str
    call: Callable[..., Tree]
    sets: list[list[Tree]]
    finish: Callable[[Tree], object]
    state: int = 0  # How many leading results become the leading arguments of the next call.
    calls: int = 0
    kernels: int | None = None
    temporary_bytes: int | None = None

    def run(self, count: int) -> Tree:
        call, sets, state, result = self.call, self.sets, self.state, None
        for number in range(self.calls, self.calls + count):
            arguments = sets[number % len(sets)]
            result = None  # Lets the next call reuse the result's memory.
            result = call(*arguments)
            if state:
                arguments[:state] = result[:state]
        self.finish(result)
        self.calls += count
        return result

    def seconds(self, count: int) -> float:
        start = time.perf_counter()
        self.run(count)
        return (time.perf_counter() - start) / count

    def microseconds(self) -> float:
        """Wall time a call: the median of some batches, each with one wait at its end."""
        self.run(3 * len(self.sets))
        count = 2
        while (each := self.seconds(count)) * count < BATCH_SECONDS / 4:
            count *= 4
        count = math.ceil(BATCH_SECONDS / each)
        return 1e6 * statistics.median(self.seconds(count) for _ in range(BATCHES))


def copies(inputs: Tree, size: Size) -> range:
    """Enough input sets to outgrow the cache, unless they are too small ever to do so."""
    needed = math.ceil(ROTATED_BYTES / tree_bytes(inputs))
    return range(needed if size == "gpu" and needed <= MAX_COPIES else 1)


def on_xlapy(workload: Workload, inputs: Tree, size: Size) -> Contender:
    backend = "cuda" if size == "gpu" else "cpu"
    options = xlapy.Options(tf32=workload.unit == "tf32")  # Where the peers use it too.
    executable = xlapy.compile(workload.hlo(size), backend, options)
    arrays = jax.tree.leaves(inputs)
    sets = [[xlapy.device_put(x, backend) for x in arrays] for _ in copies(inputs, size)]
    state = len(jax.tree.leaves(inputs[0])) * workload.stateful

    def finish(result: Tree) -> None:
        (result[-1] if isinstance(result, tuple) else result).block_until_ready()

    counts = len(executable.kernels), executable.program.temporary_bytes
    return Contender("xlapy", executable, sets, finish, state, 0, *counts)


def on_xla(workload: Workload, inputs: Tree, size: Size) -> Contender:
    sets = [list(jax.tree.map(jax.numpy.array, inputs)) for _ in copies(inputs, size)]
    function = workload.jit()
    contender = Contender("xla", function, sets, jax.block_until_ready, int(workload.stateful))
    memory = function.lower(*sets[0]).compile().memory_analysis()
    return replace(contender, temporary_bytes=memory.temp_size_in_bytes)


def on_torch(workload: Workload, inputs: Tree, size: Size, mode: str) -> Contender:
    import torch
    from torch_twins import TWINS

    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")  # TF32, as in JAX.
    torch._dynamo.config.recompile_limit = 64  # Several workloads share one function.
    device, twin, sets = "cuda" if size == "gpu" else "cpu", TWINS[workload.name], []

    def tensor(array: np.ndarray) -> torch.Tensor:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
        native = {"int4": np.int8, "int32": np.int64}.get(array.dtype.name, array.dtype)
        return torch.from_numpy(array.astype(native)).to(device)

    for _ in copies(inputs, size):
        arguments = jax.tree.map(tensor, inputs)
        sets.append(list(twin.repack(*arguments) if twin.repack else arguments))
    for x in jax.tree.leaves(sets):  # Or each replay of a CUDA graph would copy every input.
        torch._dynamo.mark_static_address(x, guard=False)
    wait = torch.cuda.synchronize if size == "gpu" else torch.cpu.synchronize
    return Contender(f"torch {mode}", twin.build(mode), sets, lambda _: wait())


def first_results(contender: Contender, workload: Workload) -> list[np.ndarray]:
    """Every array of the first call's result, on the host."""
    result = contender.run(1)
    if not contender.name.startswith("torch"):
        return [np.array(x) for x in jax.tree.leaves(result)]
    tensors = jax.tree.leaves((contender.sets[0][0], result) if workload.stateful else result)
    return [x.float().cpu().numpy() for x in tensors]


def results_in_float64(workload: Workload, inputs: Tree) -> list[np.ndarray]:
    wide = jax.tree.map(lambda x: x.astype(float) if "float" in x.dtype.name else x, inputs)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):  # It needs much memory.
        return [np.array(x) for x in jax.tree.leaves(workload.jit()(*wide))]


def relative_error(got: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst `|got - expected| / |expected|` among the arrays; NaN if any has one."""
    errors = [0.0]
    for a, b in zip(got, expected, strict=True):
        wide = b.astype(np.float32).ravel()
        difference = np.linalg.norm(a.astype(np.float32).ravel() - wide)
        errors.append(difference and difference / np.linalg.norm(wide))
    return float(np.max(errors))
