"""What the compiler does for a CPU alone, at sizes that fill no vector or patch evenly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, check, lowered, normal, run, whole

from xlapy.codegen.addressing import Addressing
from xlapy.codegen.writer import Writer
from xlapy.hlo.element_type import S32, S64
from xlapy.indexing import variable
from xlapy.passes.fusion.reads import Lane


def test_an_index_that_differs_between_lanes_is_narrow_only_while_it_fits():
    addressing = Addressing(Writer(), S64)
    addressing.lane_type, lane, row = S32, Lane("lane", 8, 0), Lane("row", 4, 1)
    near, far = (variable("block", size) * 8 + lane for size in (2**28, 2**28 + 1))

    assert addressing.spell(near) == "s32(block) * 8 + lane"
    assert addressing.spell(far) == "block * 8 + lane"
    assert addressing.type_of(near // 3 * 4) is S64
    assert addressing.access("load", "x", near // 3 + row * 2**29, ()).startswith("load(x, s64(")


@pytest.mark.parametrize("rows", [33, 35])
def test_a_product_whose_last_patch_lacks_rows(rows):
    a, b = whole(2, rows, 19), whole(19, 40)
    assert_same(run(lowered(jnp.matmul, a, b), a, b, backend="cpu"), [a @ b])


def test_the_gradient_of_a_convolution_by_its_kernel():
    def gradient(x, w, y):
        layout = "NHWC", "HWIO", "NHWC"
        convolve = lambda w: jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, layout)  # noqa: E731
        return jax.vjp(convolve, w)[1](y)[0]

    arguments = whole(9, 6, 5, 10), whole(3, 2, 10, 32), whole(9, 3, 5, 32)
    got = run(lowered(gradient, *arguments), *arguments, backend="cpu")
    assert_same(got, [gradient(*arguments)])


def test_top_k_in_levels_keeps_the_earliest_of_equal_keys():
    x = whole(3, 701, low=-40, high=41)
    positions = np.argsort(-x, kind="stable")[:, :11].astype(np.int32)
    got = run(lowered(lambda x: jax.lax.top_k(x, 11), x), x, backend="cpu")
    assert_same(got, [np.take_along_axis(x, positions, 1), positions])


def test_deep_scores_that_two_products_read_are_stored():
    def both(a, b):
        weights = jnp.exp(a @ b.T / 100)
        return weights @ b, weights.T @ a

    a, b = normal(50, 100), normal(45, 100)
    executable = check(lowered(both, a, b), a, b, backend="cpu", tolerance=1e-5)
    assert not any(kernel.name.startswith("nested") for kernel in executable.kernels)
