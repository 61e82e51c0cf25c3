"""The simulator finds the faults that are planted in a correct kernel."""

from dataclasses import replace

import numpy as np
import pytest

from xlapy.errors import KernelFaultError
from xlapy.program import Kernel
from xlapy.runtime.simulator.launch import simulate

ROW_SUM = Kernel(
    "row_sum",
    """
def row_sum(x: Input[f32], out: Output[f32]):
    lane = lanes(4)
    block = s32(cuda.blockIdx.x)
    thread = s32(cuda.threadIdx.x)
    inside = thread < 250
    tile = load(x, block * 1000 + thread * 4, lane, aligned=4, where=inside)
    total = reduce_lanes(add, select(inside, tile, 0), lane)
    for level in range(5):
        total = total + shfl_xor(total, 1 << level)
    partials = shared_array(f32, 8)
    if thread % 32 == 0:
        store(partials, thread // 32, total)
    cuda.syncthreads()
    if thread == 0:
        store(out, block, reduce_lanes(add, load(partials, 0, lanes(8)), lanes(8)))
""",
    blocks=200,  # More than run at once.
    threads=256,
)
X = np.random.default_rng(0).integers(-9, 9, (200, 1000)).astype(np.float32)


def launch(old="", new=""):
    assert old in ROW_SUM.source
    out, kernel = (
        np.empty(200, np.float32),
        replace(ROW_SUM, source=ROW_SUM.source.replace(old, new)),
    )
    simulate(kernel, [X.reshape(-1).view(np.uint8), out.view(np.uint8)], [False, True])
    return out


def test_the_correct_kernel_passes():
    np.testing.assert_array_equal(launch(), X.sum(1))


def test_a_masked_lane_that_leaks_gives_nan():
    assert np.isnan(launch("select(inside, tile, 0)", "tile")).all()


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (", where=inside", "", r"line 7, block 199, thread 250: x\[200000\] is out of bounds"),
        ("thread * 4,", "thread * 4 - 4,", r"block 0, thread 0: x\[-4\] is out of bounds"),
        ("shared_array(f32, 8)", "shared_array(f32, 7)", r"shared\[7\] is out of bounds"),
        ("block * 1000", "block * 999", "not a multiple of 4"),
        ("    cuda.syncthreads()\n", "", "race with another thread on shared"),
        ("thread % 32 == 0", "thread % 16 == 0", "race with another thread on shared"),
        (
            "store(out, block,",
            "store(out, block % 150,",
            r"block 150.*race with another thread on out\[0\]",
        ),
        (
            "    if thread == 0:",
            "    store(partials, 0, total, where=thread == 9)\n    if thread == 0:",
            "race",
        ),
        (
            "    cuda.syncthreads()",
            "    if thread < 128:\n        cuda.syncthreads()",
            "divergent barrier",
        ),
        (
            "    partials =",
            "    if thread > 99:\n        return\n    partials =",
            "divergent barrier",
        ),
        (
            "        total = total +",
            "        if thread < 8:\n            total = total +",
            "part of the warp",
        ),
        ("thread % 32 == 0", "thread % 64 == 0", "is read before it is written"),
        ("if thread == 0", "if (thread == 0) & (block != 7)", r"out\[7\] is never written"),
        ("store(out,", "store(x,", "is an input, but is written"),
    ],
)
def test_a_planted_fault_is_reported(old, new, report):
    with pytest.raises(KernelFaultError, match=report):
        launch(old, new)
