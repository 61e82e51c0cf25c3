"""Trains a small transformer, written in NumPy, to reverse a sequence of digits.

    python examples/train_transformer.py

The model is written for one sequence. `vmap` makes it take a batch, `value_and_grad` differentiates
it, and `jit` compiles a whole step of Adam, with the making of its data and its dropout.
"""

import argparse

import numpy as np
from optree import tree_map

import xlapy
from xlapy import random

DIGITS, LENGTH, WIDTH, HEADS, LAYERS = 10, 8, 32, 4, 2
BATCH, RATE, DROPOUT = 64, 3e-3, 0.05


def initial_params(key):
    keys = iter(random.split(key, 3 + 4 * LAYERS))

    def matrix(rows, columns):
        return random.normal(next(keys), (rows, columns)) * rows**-0.5

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: matrix(m * WIDTH, n * WIDTH) for name, (m, n) in shapes.items()}
        for _ in range(LAYERS)
    ]
    ends = {"digits": (DIGITS, WIDTH), "places": (LENGTH, WIDTH), "head": (WIDTH, DIGITS)}
    return {"layers": layers} | {name: matrix(*shape) for name, shape in ends.items()}


def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def log_softmax(x):
    x = x - xlapy.stop_gradient(x.max(-1, keepdims=True))
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def predict(params, digits, key=None):
    """The log-probability of each digit at each place. A key turns dropout on."""
    x = params["digits"][digits] + params["places"]
    for number, layer in enumerate(params["layers"]):
        q, k, v = (normalised(x) @ layer["qkv"]).reshape(LENGTH, 3, HEADS, -1).transpose(1, 2, 0, 3)
        weights = np.exp(log_softmax(q @ k.mT * q.shape[-1] ** -0.5))
        x = x + (weights @ v).swapaxes(0, 1).reshape(x.shape) @ layer["out"]
        hidden = np.maximum(normalised(x) @ layer["up"], 0)
        if key is not None:
            is_kept = random.bernoulli(random.fold_in(key, number), 1 - DROPOUT, hidden.shape)
            hidden = hidden * is_kept / (1 - DROPOUT)
        x = x + hidden @ layer["down"]
    return log_softmax(normalised(x) @ params["head"])


def loss(params, key):
    data_key, dropout_key = random.split(key)
    digits = random.integers(data_key, 0, DIGITS, (BATCH, LENGTH))
    guesses = xlapy.vmap(predict, (None, 0, 0))(params, digits, random.split(dropout_key, BATCH))
    return -np.take_along_axis(guesses, digits[:, ::-1, None], -1).mean()


def adam_step(state, key, step):
    params, means, squares = state
    value, grads = xlapy.value_and_grad(loss)(params, random.fold_in(key, step))
    means = tree_map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
    squares = tree_map(lambda v, g: 0.99 * v + 0.01 * g * g, squares, grads)
    rate = RATE * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
    params = tree_map(lambda p, m, v: p - rate * m / (np.sqrt(v) + 1e-8), params, means, squares)
    return (params, means, squares), value


def train(steps, backend=None):
    """Yields the parameters and the loss of each step."""
    first, key = random.split(random.key(0))
    params = initial_params(first)
    state = params, tree_map(np.zeros_like, params), tree_map(np.zeros_like, params)
    update = xlapy.jit(adam_step, donate_argnames="state", backend=backend)
    for step in range(1, steps + 1):
        state, value = update(state, key, step)
        yield state[0], value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", choices=["cuda", "cpu", "interpreter"])
    options = parser.parse_args()
    for step, (params, value) in enumerate(train(options.steps, options.backend)):
        if step % 25 == 0 or step == options.steps - 1:
            digits = np.array([3, 1, 4, 1, 5, 9, 2, 6])
            guess = predict(tree_map(np.array, params), digits).argmax(-1)  # In plain NumPy.
            print(f"step {step:4}  loss {value:.4f}  {digits} -> {guess}")


if __name__ == "__main__":
    main()
