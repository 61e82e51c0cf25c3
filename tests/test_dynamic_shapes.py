"""One executable serves every size up to a bound, and padding never reaches a result."""

import numpy as np
import pytest
from support import assert_same, hlo, on_all_backends, run, whole

import xlapy
from xlapy.errors import ArgumentError

CALLEES = """
less { a = f32[] parameter(0) b = f32[] parameter(1) c = pred[] compare(a, b), direction=LT }
more { s = (s32[], f32[<=6,2]) parameter(0) i = s32[] get-tuple-element(s), index=0
       n = s32[] constant(2) c = pred[] compare(i, n), direction=LT }
turn { s = (s32[], f32[<=6,2]) parameter(0) i = s32[] get-tuple-element(s), index=0
       x = f32[<=6,2] get-tuple-element(s), index=1 n = s32[] constant(1) j = s32[] add(i, n)
       r = f32[<=6,2] reverse(x), dimensions={0} y = f32[<=6,2] add(x, r) t = (s32[], f32[<=6,2]) tuple(j, y) }
flip { x = f32[<=6,2] parameter(0) r = f32[<=6,2] reverse(x), dimensions={0} }
"""
# The padding is poisoned: `x` is cut from an array whose rest is NaN.
START = (
    "whole = f32[6,2] parameter(0); n = s32[] parameter(1); zero = f32[] constant(0); one = s32[] constant(1);"
    "x = f32[<=6,2] set-dimension-size(whole, n), dimensions={0};"
)
CASES = {
    "y = f32[<=6,2] multiply(x, x)": lambda x: x * x,
    "y = s32[] get-dimension-size(x), dimensions={0}": lambda x: np.int32(len(x)),
    "y = f32[2] reduce(x, zero), dimensions={0}, to_apply=add_f32": lambda x: x.sum(0),
    "y = f32[2,2] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}": lambda x: x.T @ x,
    "y = f32[<=6,<=6] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}": lambda x: (
        x @ x.T
    ),
    "y = f32[<=12] reshape(x)": np.ravel,
    "t = f32[2,<=6] transpose(x), dimensions={1,0}; y = f32[<=12] reshape(t)": lambda x: (
        x.T.ravel()
    ),
    "y = f32[3,<=6,2] broadcast(x), dimensions={1,2}": lambda x: np.stack([x] * 3),
    "y = f32[<=12,2] concatenate(x, x), dimensions={0}": lambda x: np.concatenate([x, x]),
    "y = f32[<=3,2] slice(x), slice={[1:6:2], [0:2]}": lambda x: x[1::2],
    "y = f32[<=9,2] pad(x, zero), padding=1_2x0_0": lambda x: np.pad(x, ((1, 2), (0, 0))),
    "y = f32[<=6,2] sort(x), dimensions={0}, to_apply=less": lambda x: np.sort(x, 0),
    "y = f32[<=5,2] reduce-window(x, zero), window={size=2x1}, to_apply=add_f32": lambda x: (
        x[1:] + x[:-1]
    ),
    "p = pred[] constant(true); y = f32[<=6,2] conditional(p, x, x), true_computation=flip, false_computation=flip": np.flipud,
    "s = (s32[], f32[<=6,2]) tuple(one, x); w = (s32[], f32[<=6,2]) while(s), condition=more, body=turn;"
    "y = f32[<=6,2] get-tuple-element(w), index=1": lambda x: x + x[::-1],
    "i = s32[2] constant({0, 9}); y = f32[2,2] gather(x, i), offset_dims={1}, collapsed_slice_dims={0},"
    " start_index_map={0}, index_vector_dim=1, slice_sizes={1,2}": lambda x: x[[0, -1]],
    "i = s32[] constant(9); y = f32[1,2] dynamic-slice(x, i, i), dynamic_slice_sizes={1,2}": lambda x: (
        x[-1:]
    ),
    "z = f32[7,2] broadcast(zero), dimensions={}; y = f32[7,2] dynamic-update-slice(z, x, one, one)": lambda x: (
        np.pad(x, ((1, 6 - len(x)), (0, 0)))
    ),
}


@on_all_backends
@pytest.mark.parametrize("body", CASES, ids=range(len(CASES)))
def test_padding_never_reaches_a_result(backend, body):
    executable = xlapy.compile(hlo(START + body, before=CALLEES), backend)
    for size in range("_sizes" in body, 7):  # An empty array has no window to read.
        padded = whole(6, 2)
        padded[size:] = np.nan
        assert_same([np.asarray(executable(padded, size))], [CASES[body](padded[:size])])


@on_all_backends
def test_arguments_have_their_own_size_up_to_the_bound(backend):
    text = hlo("x = f32[<=8] parameter(0); e = f32[<=8] negate(x); z = f32[] constant(0);"
               "s = f32[] reduce(e, z), dimensions={0}, to_apply=add_f32; t = (f32[<=8], f32[]) tuple(e, s)")  # fmt: skip
    for size in 0, 3, 8:
        x = whole(size)
        assert_same(run(text, x, backend=backend), [-x, -x.sum()])
    with pytest.raises(ArgumentError, match=r"argument 0 \(x\).*f32\[<=8\].*f32\[9\]"):
        run(text, whole(9), backend=backend)


@on_all_backends
@pytest.mark.parametrize("size", [7, -1])
def test_setting_a_size_outside_the_bound_is_an_error(backend, size):
    text = hlo(START + "y = f32[2] reduce(x, zero), dimensions={0}, to_apply=add_f32")
    with pytest.raises(ArgumentError, match="over its bound"):
        run(text, whole(6, 2), size, backend=backend)
