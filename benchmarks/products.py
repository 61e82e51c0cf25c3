"""A seeded sweep of 40 matrix products, and the convolutions of a ResNet-50."""

from __future__ import annotations

import random
from functools import partial

import jax
import jax.numpy as jnp
from workloads import BF16, F32, Case, Input, Workload, integers, normal

ROWS = 1, 3, 8, 16, 48, 100, 256, 777, 1024, 2048, 4096, 8192
WIDTHS = 64, 250, 512, 768, 1000, 1024, 1537, 2048, 3072, 4096, 5120
# The type of the operands, that of the result, and the hardware's unit.
KINDS = {
    "bf16": (BF16, BF16, "bf16"),
    "f16": (jnp.float16, jnp.float16, "bf16"),
    "tf32": (F32, F32, "tf32"),
    "f32": (F32, F32, "f32"),
    "s8": (jnp.int8, jnp.int32, "bf16"),
    "f8": (jnp.float8_e4m3fn, BF16, "bf16"),
}
# The side of the image, its features, those of the result, the side of the window, and its stride.
LAYERS = (
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 64, 256, 1, 1),
    (56, 128, 128, 3, 2),
    (28, 128, 128, 3, 1),
    (14, 256, 256, 3, 1),
    (14, 1024, 256, 1, 1),
    (7, 512, 512, 3, 1),
)


def product(kind: str, draw: random.Random) -> Workload:
    sizes = {"m": draw.choice(ROWS), "n": draw.choice(WIDTHS), "k": draw.choice(WIDTHS)}
    sizes["b"] = draw.choice([1, 1, 4, 16]) if sizes["m"] <= 1024 else 1
    batch = "b" * (sizes["b"] > 1)
    left, right = batch + draw.choice(["mk", "mk", "km"]), batch + draw.choice(["kn", "nk"])
    dtype, result, unit = KINDS[kind]

    def operand(axes: str) -> Input:
        shape = tuple(sizes[axis] for axis in axes)
        return integers(shape, dtype, -128, 128) if kind == "s8" else normal(shape, dtype)

    def multiply(x: jax.Array, y: jax.Array) -> jax.Array:
        precision = "highest" if kind == "f32" else None
        spelling = f"{left},{right}->{batch}mn"
        return jnp.einsum(spelling, x, y, precision=precision, preferred_element_type=result)

    name = f"{kind}_{left}_{right}_" + "x".join(str(sizes[axis]) for axis in batch + "mnk")
    case = Case(
        (operand(left), operand(right)), 2 * sizes["b"] * sizes["m"] * sizes["n"] * sizes["k"]
    )
    return Workload(name, "matrix", multiply, case, case, unit)


def convolution(side: int, inputs: int, outputs: int, window: int, stride: int) -> Workload:
    def case(batch: int) -> Case:
        x, w = (
            normal((batch, side, side, inputs), BF16),
            normal((window, window, inputs, outputs), BF16),
        )
        return Case((x, w), 2 * batch * (side // stride * window) ** 2 * inputs * outputs)

    convolve = partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    name = f"conv{window}_{side}x{inputs}x{outputs}_stride{stride}"
    return Workload(name, "matrix", lambda x, w: convolve(x, w), case(64), case(1), "bf16")


_DRAW = random.Random(0)
_SUITE = [product(kind, _DRAW) for kind in [*KINDS, "bf16", "bf16"] for _ in range(5)]
PRODUCTS = {w.name: w for w in (*_SUITE, *(convolution(*layer) for layer in LAYERS))}
