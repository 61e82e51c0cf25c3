"""Data-parallel training: `mpiexec -n 4 python examples/data_parallel.py`.

Every rank holds the whole network and its own share of each batch. The gradients are summed over
the ranks, so all take the step that one process would take on the whole batch.
"""

import numpy as np

import xlapy
from xlapy import collectives

RATE = 0.2


def problem(batch=256, width=32):
    """A network, and a batch with what another network makes of it. All ranks get the same."""
    normal = np.random.default_rng(0).standard_normal
    pupil, teacher = (
        [normal((width, n), np.float32) / width**0.5 for n in (width, width, 8)] for _ in range(2)
    )
    x = normal((batch, width), np.float32)
    return pupil, x, predict(teacher, x)


def predict(weights, x):
    for w in weights[:-1]:
        x = np.tanh(x @ w)
    return x @ weights[-1]


def share_of_loss(weights, x, y):
    return ((predict(weights, x) - y) ** 2).mean() / xlapy.process_count()


def step(weights, x, y):
    loss, gradients = collectives.all_reduce(xlapy.value_and_grad(share_of_loss)(weights, x, y))
    return [w - RATE * g for w, g in zip(weights, gradients, strict=True)], loss


def own_share(x):
    return np.split(x, xlapy.process_count())[xlapy.process_index()]


def main(backend=None):
    weights, x, y = problem()
    compiled = xlapy.jit(step, backend=backend)
    for number in range(31):
        weights, loss = compiled(weights, own_share(x), own_share(y))
        if xlapy.process_index() == 0 and number % 10 == 0:
            print(f"step {number}: loss {float(loss):.5f}")
    return np.concatenate([np.ravel(w) for w in weights])


if __name__ == "__main__":
    main()
