"""A tensor-parallel MLP: `mpiexec -n 4 python examples/tensor_parallel.py`.

Every rank holds some of the hidden units: columns of the first matrix, and rows of the second. One
all-reduce adds up what they make of the input.
"""

import numpy as np

import xlapy
from xlapy import collectives


def mlp(x, up, down):
    return np.maximum(x @ up, 0) @ down


def parallel_mlp(x, own_columns, own_rows):
    return collectives.all_reduce(mlp(x, own_columns, own_rows))


def main(backend=None):
    normal = np.random.default_rng(0).standard_normal
    x, up, down = (normal(dims, np.float32) / 8 for dims in ((16, 64), (64, 256), (256, 64)))
    rank, ranks = xlapy.process_index(), xlapy.process_count()
    shards = np.split(up, ranks, axis=1)[rank], np.split(down, ranks, axis=0)[rank]
    y = np.asarray(xlapy.jit(parallel_mlp, backend=backend)(x, *shards))
    np.testing.assert_allclose(y, mlp(x, up, down), atol=1e-5)
    if rank == 0:
        print(f"{ranks} ranks, with {len(shards[1])} hidden units each, agree with NumPy")
    return y


if __name__ == "__main__":
    main()
