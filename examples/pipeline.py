"""A pipeline: `mpiexec -n 4 python examples/pipeline.py`.

Every rank holds some layers in a row, a stage. In each turn of a loop the first stage takes a new
microbatch, every stage works on the one that it has, and each hands its result to the next.
"""

import numpy as np

import xlapy
from xlapy import collectives

LAYERS, MICROBATCHES = 4, 8


def stage(layers, x):
    for w in layers:
        x = np.tanh(x @ w)
    return x


def pipeline(own_layers, microbatches):
    rank, last = collectives.replica_id(), xlapy.process_count() - 1

    def turn(received, fresh):
        y = stage(own_layers, np.where(rank == 0, fresh, received))
        return collectives.permute(y, [(n, n + 1) for n in range(last)]), y

    # A microbatch needs `last` more turns to come out at the end.
    padded = np.pad(microbatches, ((0, last), (0, 0), (0, 0)))
    _, outputs = xlapy.scan(turn, np.zeros_like(microbatches[0]), padded)
    return collectives.all_reduce(np.where(rank == last, outputs[last:], 0))


def main(backend=None):
    normal = np.random.default_rng(0).standard_normal
    layers, x = normal((LAYERS, 32, 32), np.float32) / 4, normal((MICROBATCHES, 4, 32), np.float32)
    rank, ranks = xlapy.process_index(), xlapy.process_count()
    compiled = xlapy.jit(pipeline, backend=backend, options=xlapy.Options(pipeline_parallelism=1))
    y = np.asarray(compiled(np.split(layers, ranks)[rank], x))
    np.testing.assert_allclose(y, stage(layers, x), atol=1e-5)
    if rank == 0:
        print(f"{MICROBATCHES} microbatches through {ranks} stages agree with NumPy")
    return y


if __name__ == "__main__":
    main()
