"""Loops in one kernel, against the interpreter, on the planner's own grids and on all others."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support import check, lowered, module_of, normal, on_compiled_backends, on_gpus, whole

import xlapy
import xlapy.explain
from xlapy.device import A100
from xlapy.errors import KernelFaultError
from xlapy.hlo import builder, ops
from xlapy.passes.fusion.accesses import trace_accesses
from xlapy.passes.fusion.plans import LoopPlan, RowPlan
from xlapy.passes.fusion.region import Region
from xlapy.passes.loops import fuse_loops
from xlapy.passes.loops.grid import Grid


def loop_kernels(executable):
    return [kernel for kernel in executable.kernels if kernel.source.startswith('"""A loop of')]


@contextlib.contextmanager
def on_grid(*numbers):
    with (
        mock.patch.object(fuse_loops, "plausible_grids", lambda *_: [Grid(*numbers)]),
        mock.patch.object(fuse_loops, "_beats_launches", lambda *_: True),
    ):
        yield {"rules": [lambda x: None]}  # With a function among the options nothing is cached.


def diffusion(u):
    def step(_, u):
        around = sum(jnp.roll(u, d, axis) for axis in (0, 1) for d in (1, -1))
        return u + 0.1 * (around - 4 * u)

    return lax.fori_loop(0, 5, step, u)


def jacobi(u, source):
    def step(_, u):
        p = jnp.pad(u, 1)
        return ((p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) + source) / 4

    return lax.fori_loop(0, 5, step, u)


def lstm(xs, h, w_x, w_h):
    def step(carry, x):
        i, f, g, o = jnp.split(x @ w_x + carry[0] @ w_h, 4, axis=-1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

    return lax.scan(step, (h, h), xs, reverse=True)


def lorenz(points):
    def step(_, p):
        x, y, z = p[..., 0], p[..., 1], p[..., 2]
        return p + 0.01 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    return lax.fori_loop(0, 6, step, points)


def conjugate_gradients(noise, b):
    matrix = (noise + noise.T) / 100 + jnp.eye(len(b))
    return jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b, tol=1e-4)[0]


def viterbi(emissions, transitions):
    def step(best, emitted):
        scores = best[:, :, None] + transitions
        return scores.max(1) + emitted, scores.argmax(1)

    return lax.scan(step, emissions[0], emissions)


def running_products(x):
    return lax.fori_loop(1, len(x), lambda i, x: x.at[i].set(jnp.tanh(x[i] * x[i - 1]) + 1), x)


def bounded_walk(steps):
    def step(x, move):
        return lax.cond(move[0] > 0, lambda: x + move, lambda: x / 2), None

    return lax.scan(step, steps[0], steps)[0]


def collatz(n):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))


PROGRAMS = {
    "periodic stencil": (diffusion, normal(64, 128)),
    "ragged stencil": (jacobi, normal(70, 90), normal(70, 90, seed=1)),
    "narrow stencil": (jacobi, *[whole(96, 64, dtype=jnp.bfloat16) * 1024] * 2),
    "lstm": (lstm, normal(5, 3, 40), normal(3, 64), normal(40, 256) / 8, normal(64, 256) / 8),
    "many points": (lorenz, normal(1001, 3)),
    "one point": (lorenz, normal(3)),
    "solver": (conjugate_gradients, normal(120, 120), normal(120)),
    "argmax": (viterbi, whole(4, 5, 12), whole(12, 12)),
    "element by element": (running_products, normal(30)),
    "branch": (bounded_walk, normal(9, 40)),
    "no turn": (collatz, np.int32(1)),
    "unknown turns": (collatz, np.int32(6)),
}


@on_gpus
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loop_that_fits_on_chip_is_one_kernel(name, backend):
    function, *arguments = PROGRAMS[name]
    executable = check(lowered(function, *arguments), *arguments, backend=backend, tolerance=2e-6)
    assert len(loop_kernels(executable)) == 1
    assert not executable.program.thunk.has_control_flow


def test_a_loop_in_one_kernel_is_explained():
    _, *arguments = PROGRAMS["lstm"]
    story = xlapy.explain.explain(lowered(lstm, *arguments))
    phases = [report for report in story.kernels if report.source.startswith('"""A loop of')]
    (loop,) = (x.op for x in story.module.entry.graph if isinstance(x.op, ops.While))
    assert 0.5 < sum(report.seconds for report in phases) / loop.grid.seconds <= 1
    first, second = (x.name for x in story.stages[0].module.instructions() if x.op.opcode == "tanh")
    assert "share the kernel" in str(story.why(first, second))


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_load_is_masked_where_it_is_unused_unless_it_serves_a_team(is_summed):
    def in_front(x):
        total = builder.broadcast(builder.reduce("add", x, [0]), [8])
        return builder.pad_axis(builder.slice_axis(total if is_summed else x, 0, 0, 1), 0, 0, 7)

    entry, tile = module_of(in_front, whole(8)).entry, {"threads": 4, "repeats": 1, "width": 2}
    plan = RowPlan(1, 8, 4, **tile) if is_summed else LoopPlan((8,), **tile)
    accesses = trace_accesses(Region.of_computation(entry), plan)
    ((x, (index,)),) = accesses.loads.items()
    assert bool(accesses.needed_where(x, index)) != is_summed


def test_a_gpu_without_clusters_takes_a_block():
    u = normal(32, 64)
    (kernel,) = loop_kernels(check(lowered(diffusion, u), u, tolerance=1e-6, device=A100))
    assert kernel.blocks == 1


def test_large_state_stays_in_the_graph():
    text = lowered(diffusion, jax.ShapeDtypeStruct((1024, 1024), jnp.float32))
    assert not loop_kernels(xlapy.compile(text, "sim"))


def test_weights_are_loaded_once_and_only_halos_are_sent():
    _, *arguments = PROGRAMS["lstm"]
    (kernel,) = loop_kernels(xlapy.compile(lowered(lstm, *arguments), "sim"))
    before, turn = kernel.source.split("    while ")
    assert "load(w_h" in before and "load(w_h" not in turn
    with on_grid(1, 1, 8, 256) as options:
        u = normal(64, 128)
        (kernel,) = loop_kernels(check(lowered(diffusion, u), u, tolerance=1e-6, **options))
    assert f"meet(mail, meeting, 8, {2 * u[0].nbytes})" in kernel.source


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (", 8, 1024)", ", 8, 512)", "was sent 1024 bytes"),
        ("new_half, new_half ^ 1", "new_half, new_half", "may still use"),
        ("(rank + 7) % 8", "(rank + 6) % 8", "read before it is written"),
    ],
)
def test_the_simulator_finds_a_wrong_message(old, new, fault):
    text = lowered(diffusion, u := normal(64, 128))
    with on_grid(1, 1, 8, 256) as options:
        (kernel,) = loop_kernels(xlapy.compile(text, "sim", xlapy.Options(**options)))
        with pytest.raises(KernelFaultError, match=fault):
            check(text, u, edits={kernel.name: kernel.source.replace(old, new)}, **options)


STEPS = {
    "roll": lambda x, y, w, i: jnp.roll(x, 3, 1) + y,
    "roll rows": lambda x, y, w, i: jnp.roll(x, 1, 0) - y,
    "shift": lambda x, y, w, i: jnp.pad(x[:, 1:], ((0, 0), (0, 1)), mode="edge"),
    "reverse": lambda x, y, w, i: x[:, ::-1] ^ y,
    "product": lambda x, y, w, i: x @ w,
    "row sums": lambda x, y, w, i: y + x.sum(1, keepdims=True, dtype=x.dtype),
    "peak": lambda x, y, w, i: y - x.max(),
    "one sum": lambda x, y, w, i: (
        y + jnp.pad(x.sum(1, x.dtype)[:, None], ((0, 0), (0, len(w) - 1)))
    ),
    "scanned": lambda x, y, w, i: x + w[i],
    "gather": lambda x, y, w, i: jnp.take_along_axis(x, y.astype(int) % x.shape[1], 1),
    "update": lambda x, y, w, i: lax.dynamic_update_slice(x, y[:, :1], (0, i)),
    "set": lambda x, y, w, i: x.at[:, 3 * i - 2].add(y[:, 0]),
    "branch": lambda x, y, w, i: lax.switch(
        i, [lambda: x + y, lambda: y, lambda: x * np.arange(x.shape[1], dtype=x.dtype)]
    ),
    "swap": lambda x, y, w, i: y,
    "constant": lambda x, y, w, i: x + np.arange(x.shape[1], dtype=x.dtype) ** 2,
}


@on_gpus
@settings(max_examples=settings().max_examples * 3 // 4)
@given(data=st.data())
def test_any_grid_that_is_accepted_gives_the_right_result(backend, data):
    random = data.draw(st.randoms(use_true_random=True))
    rows, width = random.choice([1, 2, 5, 12]), random.choice([3, 16, 20, 64, 100])
    dtype, turns = random.choice([np.int32, np.int32, np.int8]), random.choice([1, 4, 5])
    steps = random.choices(list(STEPS.values()), k=random.randint(1, 3))

    def program(x, y, w):
        def turn(state, i):
            x, y = state
            for step in steps:
                x, y = step(x, y, w, i), x
            return (x, y), x

        return lax.scan(turn, (x, y), length=turns, xs=jnp.arange(turns))

    cluster, parts = random.choice([1, 4, 8]), random.choice([1, rows])
    together = random.randint(1, parts) if cluster == 1 else 1
    x, w = whole(rows, width, dtype=dtype), whole(width, width, dtype=dtype)
    with on_grid(parts, together, cluster, random.choice([32, 64, 256])) as options:
        check(lowered(program, x, x, w), x, x[:, ::-1] + 1, w, backend=backend, **options)


@on_compiled_backends
def test_invariant_work_leaves_the_body(backend):
    def program(x, w, narrow):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sort(x * jnp.exp(w) + narrow), x)

    x, narrow = normal(40), whole(40, dtype=np.int8)
    text = lowered(program, x, x, narrow)
    module = check(text, x, x, narrow, backend=backend, tolerance=1e-6).module
    (loop,) = (y for y in module.entry.graph if isinstance(y.op, ops.While))
    fused = [y.op.callee for y in loop.op.body.graph if isinstance(y.op, ops.Fusion)]
    opcodes = {y.op.opcode for computation in fused for y in computation.graph}
    assert "exponential" not in opcodes
    assert "convert" in opcodes  # Outside, it would make the loop read four times the bytes.
