"""Programs of the kinds that people run, at awkward sizes, for which the compiler was not designed.

Each has a small size and a large one, which is made from a scale: 1, or more on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from workloads import BF16, F32, Case, Input, Tree, Workload, integers, normal, uniform, weight

UNPLANNED: dict[str, Workload] = {}


def program(inputs: Callable[[int], Tree], scales: tuple[int, int], unit: Any = "f32") -> Any:
    """`scales` are those of the large size, on a CPU and on a GPU."""

    def register(fn: Callable[..., Tree]) -> Callable[..., Tree]:
        for size, (cpu, gpu) in ("small", (1, 1)), ("large", scales):
            name, cases = f"{fn.__name__}_{size}", (Case(inputs(gpu), 0), Case(inputs(cpu), 0))
            UNPLANNED[name] = Workload(name, "program", fn, *cases, unit)
        return fn

    return register


def floats(*shape: int) -> Input:
    return normal(shape, F32)


def indices(count: int, *shape: int) -> Input:
    return integers(shape, jnp.int32, 0, count)


def rms(x: Array) -> Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def standardise(x: Array, axes: Any) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def convolve(x: Array, w: Array, groups: int = 1) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups)


def filters(size: int, given: int, made: int, dtype: Any = F32) -> Input:
    return normal((size, size, given, made), dtype, std=(size * size * given) ** -0.5)


def llama_inputs(n: int) -> Tree:
    width, dtype = 256 * min(n, 8), BF16 if n > 4 else F32
    sizes = (width, width), (width, width // 2), (width, width), (width, 11 * width // 2)
    weights = [weight(*size, dtype) for size in (*sizes, (11 * width // 4, width))]
    return normal((2, 50 * n + 27, width), dtype), *weights


@program(llama_inputs, (2, 20), "tf32")
def llama_block(x: Array, w_q: Array, w_kv: Array, w_o: Array, w_up: Array, w_down: Array) -> Array:
    def heads(y: Array) -> Array:
        return y.reshape(*y.shape[:2], -1, 64)

    def rotate(y: Array) -> Array:
        angles = jnp.arange(y.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(32) / 32)
        (a, b), cos, sin = jnp.split(y, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(y.dtype)

    k, v = map(heads, jnp.split(rms(x) @ w_kv, 2, -1))
    mixed = jax.nn.dot_product_attention(rotate(heads(rms(x) @ w_q)), rotate(k), v, is_causal=True)
    x = x + mixed.reshape(x.shape) @ w_o
    gate, up = jnp.split(rms(x) @ w_up, 2, -1)
    return x + (jax.nn.silu(gate) * up) @ w_down


def vit_inputs(n: int) -> Tree:
    sizes = (768, 384), (384, 1152), (384, 384), (384, 1536), (1536, 384)
    return floats(n, 224, 224, 3), *(weight(*size, F32) for size in sizes)


@program(vit_inputs, (3, 60), "tf32")
def vit_block(
    images: Array, w_in: Array, w_qkv: Array, w_o: Array, up: Array, down: Array
) -> Array:
    patches = images.reshape(-1, 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(-1, 196, 768)
    x = jnp.pad(patches @ w_in, ((0, 0), (1, 0), (0, 0)), constant_values=0.5)
    q, k, v = (standardise(x, -1) @ w_qkv).reshape(-1, 197, 3, 6, 64).transpose(2, 0, 3, 1, 4)
    mixed = jax.nn.softmax(q @ k.swapaxes(-1, -2) / 8) @ v
    x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ w_o
    return x + jax.nn.gelu(standardise(x, -1) @ up, approximate=False) @ down


@program(
    lambda n: (floats(n, 36, 44, 64), filters(3, 64, 96), filters(3, 160, 64)), (4, 64), "tf32"
)
def unet_block(x: Array, down: Array, up: Array) -> Array:
    def activate(y: Array) -> Array:
        return jax.nn.silu(standardise(y.reshape(*y.shape[:3], 8, -1), (1, 2, 4)).reshape(y.shape))

    low = convolve(activate(x).reshape(-1, 18, 2, 22, 2, 64).mean((2, 4)), down)
    return x + convolve(activate(jnp.concatenate([x, low.repeat(2, 1).repeat(2, 2)], -1)), up)


def mobile_inputs(n: int) -> Tree:
    return floats(n, 28, 28, 24), filters(1, 24, 144), filters(3, 1, 144), filters(1, 144, 24)


@program(mobile_inputs, (8, 200), "tf32")
def mobile_block(x: Array, widen: Array, depthwise: Array, narrow: Array) -> Array:
    y = jax.nn.relu6(convolve(jax.nn.relu6(convolve(x, widen)), depthwise, 144))
    return x + convolve(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True)), narrow)


def cnn_inputs(n: int) -> Tree:
    weights = filters(3, 3, 32), filters(3, 32, 64), weight(64, 10, F32)
    return weights, floats(4 * n, 32, 32, 3), indices(10, 4 * n)


@program(cnn_inputs, (4, 64), "tf32")
def cnn_gradients(weights: Tree, images: Array, labels: Array) -> Tree:
    def loss(weights: Tree) -> Array:
        x = jnp.tanh(standardise(convolve(images, weights[0]), (0, 1, 2)))
        x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        logits = jax.nn.softplus(convolve(x, weights[1])).mean((1, 2)) @ weights[2]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    return jax.grad(loss)(weights)


def expert_inputs(n: int) -> Tree:
    experts = normal((8, 192, 520), F32, std=0.07), normal((8, 520, 192), F32, std=0.04)
    return floats(120 * n, 192), floats(120 * n, 8), *experts


@program(expert_inputs, (6, 100), "tf32")
def mixture_of_experts(x: Array, router: Array, up: Array, down: Array) -> Array:
    gates, chosen = lax.top_k(jax.nn.softmax(router), 2)
    chosen, room = chosen.ravel(), len(x) // 3
    slots = jnp.take_along_axis(jax.nn.one_hot(chosen, 8, dtype=int).cumsum(0), chosen[:, None], 1)
    places = chosen, slots[:, 0] - 1
    sent = jnp.zeros((8, room, x.shape[1])).at[places].set(x.repeat(2, 0), mode="drop")
    answers = (jax.nn.gelu(sent @ up) @ down).at[places].get(mode="fill", fill_value=0)
    return (answers.reshape(len(x), 2, -1) * gates[..., None]).sum(1)


def graph_inputs(n: int) -> Tree:
    return floats(300 * n, 48), indices(300 * n, 2, 2100 * n), weight(48, 48, F32), floats(2, 48)


@program(graph_inputs, (20, 300), "tf32")
def graph_attention(nodes: Array, edges: Array, w: Array, probes: Array) -> Array:
    (senders, receivers), h, count = edges, nodes @ w, len(nodes)
    scores = jax.nn.leaky_relu((h @ probes[0])[senders] + (h @ probes[1])[receivers]) / 8
    weights = jnp.exp(scores - jax.ops.segment_max(scores, receivers, count)[receivers])
    weights = weights / jax.ops.segment_sum(weights, receivers, count)[receivers]
    return jax.nn.elu(jax.ops.segment_sum(weights[:, None] * h[senders], receivers, count))


@program(lambda n: (floats(n, 32003), uniform((n, 50), F32, 1e-6, 1)), (12, 96))
def top_k_sampling(logits: Array, noise: Array) -> Array:
    best, tokens = lax.top_k(logits / 0.7, 50)
    is_kept = jax.nn.softmax(best).cumsum(-1) - jax.nn.softmax(best) < 0.9
    chosen = (jnp.where(is_kept, best, -jnp.inf) - jnp.log(-jnp.log(noise))).argmax(-1)
    return jnp.take_along_axis(tokens, chosen[:, None], 1)


@program(lambda n: (floats(100, 3 * n, 2), normal((4, 4), F32, std=0.1)), (40, 1500), "tf32")
def kalman_filter(observations: Array, drift: Array) -> Array:
    move, sense = 0.8 * jnp.eye(4) + drift, jnp.eye(2, 4)

    def step(belief: Tree, seen: Array) -> tuple[Tree, Array]:
        mean, spread = move @ belief[0], move @ belief[1] @ move.T + 0.1 * jnp.eye(4)
        (a, b), (c, d) = sense @ spread @ sense.T + jnp.eye(2)
        gain = spread @ sense.T @ jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)
        mean = mean + gain @ (seen - sense @ mean)
        return (mean, spread - gain @ sense @ spread), mean

    start = jnp.zeros(4), jnp.eye(4)
    return jax.vmap(lambda ys: lax.scan(step, start, ys)[1], 1)(observations)


@program(
    lambda n: (floats(7 * n, 21), floats(330, 21), uniform((330,), F32, 0, 1)), (20, 600), "tf32"
)
def langevin_chains(start: Array, features: Array, labels: Array) -> Array:
    def log_density(w: Array) -> Array:
        logits = features @ w
        return (labels * logits - jax.nn.softplus(logits)).sum() - (w * w).sum() / 2

    def step(w: Array, key: Array) -> tuple[Array, None]:
        pull = jax.vmap(jax.grad(log_density))(w)
        return w + 2e-3 * pull + 0.063 * jax.random.normal(key, w.shape), None

    return lax.scan(step, start, jax.random.split(jax.random.key(0), 30))[0]


@program(lambda n: (floats(90 * n, 3), floats(70 * n, 3)), (6, 40), "tf32")
def optimal_transport(x: Array, y: Array) -> Array:
    cost = jnp.square(x[:, None] - y).sum(-1) / 0.5

    def step(_: Array, g: Array) -> Array:
        f = -jax.nn.logsumexp(g - cost, 1) - jnp.log(len(x))
        return -jax.nn.logsumexp(f[:, None] - cost, 0) - jnp.log(len(y))

    return lax.fori_loop(0, 20, step, jnp.zeros(len(y)))


def neighbours(image: Array, radius: int) -> list[Array]:
    padded, (rows, columns), side = jnp.pad(image, radius, "edge"), image.shape, 2 * radius + 1
    return [padded[i : i + rows, j : j + columns] for i in range(side) for j in range(side)]


@program(lambda n: (floats(135 * n, 241 * n),), (6, 16))
def bilateral_filter(image: Array) -> Array:
    weights = [jnp.exp(-jnp.square(near - image)) for near in neighbours(image, 2)]
    return sum(w * near for w, near in zip(weights, neighbours(image, 2), strict=True)) / sum(
        weights
    )


@program(lambda n: (floats(135 * n, 241 * n),), (6, 16))
def harris_corners(image: Array) -> Array:
    a, b, c, d, _, f, g, h, i = neighbours(image, 1)
    across, down = c + 2 * f + i - a - 2 * d - g, g + 2 * h + i - a - 2 * b - c
    xx, xy, yy = (sum(neighbours(p, 1)) for p in (across * across, across * down, down * down))
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@program(lambda n: (floats(135 * n, 241 * n),), (3, 8))
def median_filter(image: Array) -> Array:
    return jnp.median(jnp.stack(neighbours(image, 1), -1), -1)


@program(lambda n: (floats(135 * n, 241 * n), normal((2, 135 * n, 241 * n), F32, std=3)), (6, 16))
def image_warp(image: Array, flow: Array) -> Array:
    return jax.scipy.ndimage.map_coordinates(image, jnp.indices(image.shape) + flow, 1, "nearest")


@program(lambda n: (floats(2 * n, 16000), uniform((257, 80), F32, 0, 1)), (4, 60), "tf32")
def mel_spectrogram(sound: Array, bank: Array) -> Array:
    frames = sound[:, jnp.arange(98)[:, None] * 160 + jnp.arange(400)] * jnp.hanning(400)
    return jnp.log(jnp.abs(jnp.fft.rfft(frames, 512)) ** 2 @ bank + 1e-6)


@program(lambda n: (floats(1100 * n, 19), floats(37, 19)), (20, 500))
def k_means_step(points: Array, centres: Array) -> Array:
    nearest = jnp.square(points[:, None] - centres).sum(-1).argmin(1)
    counts = jnp.zeros(len(centres)).at[nearest].add(1)
    return jnp.zeros_like(centres).at[nearest].add(points) / jnp.maximum(counts, 1)[:, None]


@program(lambda n: (floats(75 * n, 5), floats(75 * n), floats(40, 5)), (5, 14), "tf32")
def gaussian_process(x: Array, y: Array, queries: Array) -> Array:
    def kernel(a: Array, b: Array) -> Array:
        return jnp.exp(-jnp.square(a[:, None] - b).sum(-1) / 2)

    factor = jax.scipy.linalg.cho_factor(kernel(x, x) + jnp.eye(len(x)), lower=True)
    return kernel(queries, x) @ jax.scipy.linalg.cho_solve(factor, y)


def recommender_inputs(n: int) -> Tree:
    tables = floats(13, 2003, 24), indices(2003, 50 * n, 13, 5)
    return *tables, weight(169, 200, F32), weight(200, 1, F32)


@program(recommender_inputs, (20, 400), "tf32")
def recommender(tables: Array, clicks: Array, hidden: Array, last: Array) -> Array:
    pooled = tables[jnp.arange(13)[:, None], clicks].mean(2)
    crossed = jnp.tril(pooled @ pooled.swapaxes(1, 2), -1).reshape(len(clicks), -1)
    return jax.nn.sigmoid(jax.nn.relu(crossed @ hidden) @ last)


@program(lambda n: (floats(70 * n, 120), floats(70 * n, 120)), (8, 60), "tf32")
def contrastive_gradients(a: Array, b: Array) -> Tree:
    def loss(a: Array, b: Array) -> Array:
        a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        logits = 10 * a @ b.T
        return -sum(jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1))

    return jax.grad(loss, (0, 1))(a, b)


@program(
    lambda n: (floats(n, 250, 96), uniform((n, 250, 96), F32, 0, 1), floats(n, 250, 12)), (4, 50)
)
def state_space_scan(x: Array, rates: Array, mixers: Array) -> Array:
    decay = jnp.exp(-rates[..., None] * jnp.arange(1, 13))
    pairs = decay, (rates * x)[..., None] * mixers[:, :, None]
    _, states = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), pairs, axis=1)
    return (states * mixers[:, :, None]).sum(-1)


@program(lambda n: (floats(200 * n, 63, 4), uniform((200 * n, 63), F32, 0.01, 0.1)), (30, 600))
def volume_rendering(samples: Array, steps: Array) -> Array:
    opacity = 1 - jnp.exp(-jax.nn.softplus(samples[..., 3]) * steps)
    light = jnp.cumprod(jnp.pad(1 - opacity[:, :-1], ((0, 0), (1, 0)), constant_values=1), 1)
    return ((opacity * light)[..., None] * jax.nn.sigmoid(samples[..., :3])).sum(1)


@program(lambda n: (uniform((9, 50 * n, 70 * n), F32, 0.1, 0.12),), (6, 25))
def lattice_boltzmann(cells: Array) -> Array:
    moves = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)]
    shares = jnp.array([4 / 9 / 4 ** (i * i + j * j) for i, j in moves])[:, None, None]
    directions, density = jnp.array(moves, F32)[..., None, None], cells.sum(0)
    velocity = (directions * cells[:, None]).sum(0) / density
    along, speed = (directions * velocity).sum(1), (velocity * velocity).sum(0)
    rest = shares * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * speed)
    cells = cells + 1.2 * (rest - cells)
    return jnp.stack([jnp.roll(c, move, (0, 1)) for c, move in zip(cells, moves, strict=True)])


@program(lambda n: (floats(500 * n, 101),), (20, 400))
def option_greeks(shocks: Array) -> Tree:
    def price(spot: Array, volatility: Array) -> Array:
        paths = spot * jnp.exp(jnp.cumsum(volatility * 0.1 * shocks - volatility**2 / 200, 1))
        return jax.nn.relu(paths.mean(1) - 100).mean()

    return jax.value_and_grad(price, (0, 1))(100.0, 0.2)
