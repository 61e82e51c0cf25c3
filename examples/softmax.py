"""Compiles a softmax, shows why it is one CUDA kernel, and runs it, with or without a GPU."""

from pathlib import Path

import numpy as np

import xlapy

text = Path(__file__).with_name("softmax.hlo").read_text()
simulated, native = xlapy.compile(text, backend="sim"), xlapy.compile(text)

print("Fusion decisions:", *simulated.decisions, sep="\n  ")
for kernel in simulated.kernels:
    print(f"\n{kernel.source}")

x = np.random.default_rng(0).standard_normal((64, 2048), np.float32)
weights = np.exp(x - x.max(axis=1, keepdims=True))
for executable in simulated, native:
    result = np.asarray(executable(x))
    np.testing.assert_allclose(result, weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)
    print(f"{executable}\n  row 0 begins {result[0, :3]}, and all agrees with NumPy")
