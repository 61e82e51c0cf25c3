"""Loops that the workloads lack: integrators, recurrent cells, solvers and stencils."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from workloads import F32, Case, Input, Tree, Workload, normal, uniform


def runge_kutta(slope: Callable[[Array], Array], state: Array, steps: int, dt: float) -> Array:
    def step(_: Array, y: Array) -> Array:
        a = slope(y)
        b = slope(y + dt / 2 * a)
        c = slope(y + dt / 2 * b)
        return y + dt / 6 * (a + 2 * b + 2 * c + slope(y + dt * c))

    return lax.fori_loop(0, steps, step, state)


def lorenz(points: Array) -> Array:
    """For a short time, so that rounding does not grow into chaos."""

    def slope(p: Array) -> Array:
        x, y, z = p[..., 0], p[..., 1], p[..., 2]
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    return runge_kutta(slope, points, 500, 1e-3)


def pendulum_chain(state: Array) -> Array:
    def slope(y: Array) -> Array:
        angle, speed = y
        pull = jnp.roll(angle, 1) + jnp.roll(angle, -1) - 2 * angle
        return jnp.stack([speed, pull - jnp.sin(angle)])

    return runge_kutta(slope, state, 500, 1e-2)


def gru(xs: Array, h: Array, w_x: Array, w_h: Array, bias: Array) -> Array:
    def step(h: Array, x: Array) -> tuple[Array, Array]:
        (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ w_x + bias, 3, -1), jnp.split(h @ w_h, 3, -1)
        keep = jax.nn.sigmoid(xz + hz)
        h = keep * h + (1 - keep) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        return h, h

    return lax.scan(step, h, xs)[1]


def conjugate_gradients(noise: Array, b: Array) -> Array:
    """It stops by itself, after about forty steps."""
    matrix = (noise + noise.T) / (2 * len(b)) ** 0.5 + 2.05 * jnp.eye(len(b))
    return jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b, tol=1e-6, maxiter=200)[0]


def jacobi(u: Array, source: Array) -> Array:
    def step(_: Array, u: Array) -> Array:
        p = jnp.pad(u, 1)
        return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] + source) / 4

    return lax.fori_loop(0, 200, step, u)


def sinkhorn(cost: Array) -> Array:
    kernel = jnp.exp(-4 * cost)

    def step(_: Array, v: Array) -> Array:
        return 1 / (kernel.T @ (1 / (kernel @ v)))

    return lax.fori_loop(0, 100, step, jnp.ones(cost.shape[1]))


def forward_algorithm(emissions: Array, transitions: Array) -> Array:
    """The likelihood of sequences under a hidden Markov model."""

    def step(alpha: Array, emitted: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(alpha[:, :, None] + transitions, 1) + emitted, None

    return lax.scan(step, emissions[0], emissions[1:])[0]


def moving_average(xs: Array) -> Array:
    return lax.scan(lambda mean, x: (0.9 * mean + 0.1 * x,) * 2, xs[0], xs)[1]


def recurrent(steps: int, batch: int, inputs: int, width: int) -> tuple[Input, ...]:
    weights = (normal((n, 3 * width), F32, std=n**-0.5) for n in (inputs, width))
    return matrix(steps, batch, inputs), matrix(batch, width), *weights, matrix(3 * width)


def matrix(*shape: int) -> Input:
    return normal(shape, F32)


def loop(name: str, fn: Callable[..., Tree], *inputs: Input, **more: Any) -> Workload:
    return Workload(name, "loop", fn, Case(inputs, 0), Case(inputs, 0), **more)


_SUITE = (
    loop("lorenz_one", lorenz, matrix(3)),
    loop("lorenz_many", lorenz, matrix(10_000, 3)),
    loop("pendulum_chain", pendulum_chain, matrix(2, 1000)),
    loop("gru_small", gru, *recurrent(300, 8, 40, 96), unit="tf32"),
    loop("gru_large", gru, *recurrent(200, 64, 256, 512), unit="tf32"),
    loop("conjugate_gradients_small", conjugate_gradients, matrix(200, 200), matrix(200)),
    loop("conjugate_gradients_large", conjugate_gradients, matrix(2048, 2048), matrix(2048)),
    loop("jacobi_small", jacobi, matrix(100, 100), matrix(100, 100)),
    loop("jacobi_1024", jacobi, matrix(1024, 1024), matrix(1024, 1024)),
    loop("sinkhorn", sinkhorn, uniform((300, 200), F32, 0, 1)),
    loop("forward_algorithm", forward_algorithm, matrix(500, 32, 24), matrix(24, 24)),
    loop("moving_average", moving_average, matrix(2000, 5000)),
)

LOOPS = {workload.name: workload for workload in _SUITE}
