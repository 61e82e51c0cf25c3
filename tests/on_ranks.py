"""Checks that every rank of a job runs: `mpiexec -n 4 python on_ranks.py BACKENDS CHECK...`.

Each rank can make every rank's input from a seed, so NumPy on all of those is the oracle.
"""

import contextlib
import io
import os
import sys
import time
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, hlo, run

import xlapy
from xlapy import collectives as c

N, RANK = xlapy.process_count(), xlapy.process_index()
EVERYBODY = [list(range(N))]
GROUPINGS = [EVERYBODY, [list(range(N))[::-1]], *[[[2, 0], [1, 3]]] * (N == 4)]
RING = [(n, (n + 1) % N) for n in range(N)]


def inputs(*dims, dtype=np.float32, seed=0):
    """Small whole numbers, with a first axis for the rank."""
    return np.random.default_rng([seed, *dims]).integers(-3, 4, (N, *dims)).astype(dtype)


def spelt(lists):
    return str([list(ranks) for ranks in lists]).replace("[", "{").replace("]", "}")


def own_group(groups):
    (group,) = (group for group in groups if RANK in group)
    return group, group.index(RANK), len(group)


def permuted(xs, pairs):
    return next((xs[a] for a, b in pairs if b == RANK), np.zeros_like(xs[0]))


def same(got, expected, tolerance=0.0):
    assert_same([np.asarray(x) for x in got], expected, tolerance)


def every_collective(backend):
    xs, pairs = inputs(3, 2 * N, N), RING[: max(1, N - 1)]

    def function(x):
        moved = [
            (
                c.all_reduce(x, groups=g),
                c.all_gather(x, 1, groups=g),
                c.reduce_scatter(x, 1, groups=g),
                c.all_to_all(x, 2, 0, groups=g),
            )
            for g in GROUPINGS
        ]
        return [*sum(moved, ()), c.permute(x, pairs), c.permute(x, RING), c.replica_id()]

    expected = []
    for group, position, count in map(own_group, GROUPINGS):
        own = xs[group]
        expected += [own.sum(0), np.concatenate(own, 1), np.split(own.sum(0), count, 1)[position]]
        expected.append(np.concatenate([np.split(x, count, 2)[position] for x in own]))
    expected += [permuted(xs, pairs), permuted(xs, RING), np.int32(RANK)]
    compiled = xlapy.jit(function, backend=backend)
    for _ in range(2):
        same(compiled(xs[RANK]), expected)


def every_type_and_reduction(backend):
    cases = [
        *((t, np.add) for t in (ml_dtypes.bfloat16, np.int8, np.uint32, float, np.complex64)),
        *((t, np.multiply) for t in (np.float16, np.int64, np.complex64)),
        (np.int32, np.minimum),
        (np.float32, np.maximum),
        (np.uint8, np.bitwise_xor),
        (bool, np.bitwise_or),
    ]
    arrays = [inputs(2 * N, dtype=dtype) for dtype, _ in cases]
    arrays = [x + 1j * x[:, ::-1] if x.dtype.kind == "c" else x for x in arrays]
    arrays[-3][N - 1, 0] = arrays[-3][0, 1] = np.nan
    names = [f.__name__.removeprefix("bitwise_") for _, f in cases]
    narrow = inputs(3, dtype=ml_dtypes.int4)

    def function(xs, y):
        pairs = list(zip(xs, names, strict=True))
        results = [c.all_reduce(*p) for p in pairs] + [c.reduce_scatter(x, 0, n) for x, n in pairs]
        return [*results, c.all_gather(y), c.all_gather(xs[0][:0])]

    totals = [f.reduce(x, dtype=x.dtype) for x, (_, f) in zip(arrays, cases, strict=True)]
    expected = [*totals, *(np.split(x, N)[RANK] for x in totals), narrow.ravel(), totals[0][:0]]
    same(xlapy.jit(function, backend=backend)([x[RANK] for x in arrays], narrow[RANK]), expected)


def starts_and_dones(backend):
    xs, ys = inputs(N), inputs(N, seed=1)
    before = f"scatter {{ p = f32[{N}] parameter(0) r = f32[1] reduce-scatter(p), dimensions={{0}}, to_apply=add_f32 }}"
    text = hlo(
        f"""x = f32[{N}] parameter(0); y = f32[{N}] parameter(1)
        a0 = (f32[{N}], f32[{N}]) all-reduce-start(x, y), replica_groups=[1,{N}]<=[{N}], to_apply=add_f32
        b0 = (f32[{N}], f32[{N * N}]) all-gather-start(x), dimensions={{0}}
        c0 = (f32[{N}], f32[{N}], u32[], u32[]) collective-permute-start(y), source_target_pairs={spelt(RING)}
        d0 = ((f32[{N}]), f32[1]) async-start(x), calls=scatter
        e0 = ((f32[{N}]), f32[{N}]) all-to-all-start(y), dimensions={{0}}
        f0 = ((f32[{N}]), f32[1]) reduce-scatter-start(y), dimensions={{0}}, to_apply=max_f32
        a = (f32[{N}], f32[{N}]) all-reduce-done(a0); b = f32[{N * N}] all-gather-done(b0)
        c = f32[{N}] collective-permute-done(c0); d = f32[1] async-done(d0)
        e = f32[{N}] all-to-all-done(e0); f = f32[1] reduce-scatter-done(f0)
        i = u32[] partition-id()
        r = ((f32[{N}], f32[{N}]), f32[{N * N}], f32[{N}], f32[1], f32[{N}], f32[1], u32[]) tuple(a, b, c, d, e, f, i)""",
        before=before,
    )
    own = slice(RANK, RANK + 1)
    expected = [xs.sum(0), ys.sum(0), xs.ravel(), permuted(ys, RING), xs.sum(0)[own], ys[:, RANK]]
    expected += [ys.max(0)[own], np.uint32(RANK)]
    same(run(text, xs[RANK], ys[RANK], backend=backend), expected)


def replicas_and_partitions(backend):
    """Two replicas of N / 2 partitions. What an op's numbers mean depends on its attributes."""
    xs = inputs(2)
    text = hlo(
        """x = f32[2] parameter(0); r = u32[] replica-id(); p = u32[] partition-id()
        a = f32[2] all-reduce(x), replica_groups={{0,1}}, to_apply=add_f32
        b = f32[2] all-reduce(x), channel_id=1, replica_groups={{0},{1}}, to_apply=add_f32
        c = f32[2] collective-permute(x), source_target_pairs={{0,1}}
        d = f32[2] collective-permute(x), channel_id=2, source_target_pairs={{0,0}}
        t = (u32[], u32[], f32[2], f32[2], f32[2], f32[2]) tuple(r, p, a, b, c, d)""",
        f", replica_count=2, num_partitions={N // 2}",
    )
    grid, (replica, partition) = xs.reshape(2, -1, 2), divmod(RANK, N // 2)
    expected = [np.uint32(replica), np.uint32(partition), grid[:, partition].sum(0)]
    expected += [grid[replica].sum(0), grid[0, partition] * replica, xs[RANK] * (not partition)]
    same(run(text, xs[RANK], backend=backend), expected)


def sends_and_receives(backend):
    """Round a ring, with more than MPI sends eagerly, in a loop whose result nothing reads first."""
    xs, chain = inputs(1 << 15, dtype=np.int32), RING[:-1]
    shape = f"s32[{xs.shape[1]}]"

    def exchange(pairs, channel):
        pairs = f"frontend_attributes={{_xla_send_recv_source_target_pairs={spelt(pairs)}}}"
        return f"""t = token[] after-all()
        s = ({shape}, u32[], token[]) send(x, t), channel_id={channel}, {pairs}
        r = ({shape}, u32[], token[]) recv(t), channel_id={channel}, {pairs}
        got = ({shape}, token[]) recv-done(r), channel_id={channel}
        sent = token[] send-done(s), channel_id={channel}
        y = {shape} get-tuple-element(got), index=0
        """

    state = f"p = (s32[], {shape}) parameter(0) i = s32[] get-tuple-element(p), index=0"
    before = f"""
    test {{ {state} n = s32[] constant(3) c = pred[] compare(i, n), direction=LT }}
    turn {{ {state} x = {shape} get-tuple-element(p), index=1 {exchange(RING, 1)}
      one = s32[] constant(1) j = s32[] add(i, one) q = (s32[], {shape}) tuple(j, y) }}"""
    text = hlo(
        f"""x = {shape} parameter(0); zero = s32[] constant(0); p = (s32[], {shape}) tuple(zero, x)
        w = (s32[], {shape}) while(p), condition=test, body=turn; {exchange(chain, 2)}
        both = ((s32[], {shape}), {shape}) tuple(w, y)""",
        before=before,
    )
    expected = [np.int32(3), xs[(RANK - 3) % N], permuted(xs, chain)]
    same(run(text, xs[RANK], backend=backend), expected)


def loops_and_branches(backend):
    xs = inputs(4)

    def function(x):
        def step(carry, i):
            moved = c.permute(carry, RING) + 1
            return xlapy.cond(i % 2 == 0, c.all_reduce, np.negative, moved), carry[0]

        def goes_on(y):
            return c.all_reduce(y.max(), "maximum") < 50

        last, firsts = xlapy.scan(step, x, np.arange(18) // 9)
        return last, firsts, xlapy.while_loop(goes_on, lambda y: y + c.all_reduce(abs(y) + 1), x)

    state, firsts, grown = xs, [], xs
    for i in np.arange(18) // 9:
        firsts.append(state[RANK, 0])
        state = np.roll(state, 1, 0) + 1
        state = -state if i else np.broadcast_to(state.sum(0), state.shape)
    while grown.max() < 50:
        grown = grown + (abs(grown) + 1).sum(0)
    for level in 0, 1:
        options = xlapy.Options(pipeline_parallelism=level)
        got = xlapy.jit(function, backend=backend, options=options)(xs[RANK])
        same(got, [state[RANK], np.stack(firsts), grown[RANK]], 1e-6)


def gradients_and_batches(backend):
    """The oracle is a central difference of the sum of all ranks' losses, in plain NumPy."""
    xs = np.random.default_rng(0).standard_normal((N, N, N))
    weights = inputs(7, dtype=float) + 0.5

    def loss(x, w):
        parts = [c.all_reduce(x), c.all_reduce(x, "maximum"), c.all_reduce(x, "multiply")]
        parts += [c.all_gather(x, 1), c.reduce_scatter(x, 1), c.all_to_all(x, 1, 0)[0]]
        turned, _ = xlapy.scan(lambda y, _: (np.sin(c.permute(y, RING)), None), x, length=2)
        return sum(w[n] * np.sin(y).sum() for n, y in enumerate([*parts, turned]))

    def total(xs):
        whole, turned = xs.sum(0), np.sin(np.sin(np.roll(xs, 2, 0)))
        parts = (
            [whole, xs.max(0), xs.prod(0), xs, whole[:, r], xs[0, 0, r], turned[r]]
            for r in range(N)
        )
        return np.sum(weights * [[np.sin(y).sum() for y in own] for own in parts])

    expected = np.empty((N, N))
    for index in np.ndindex(N, N):
        step = np.zeros_like(xs)
        step[RANK, *index] = 1e-6
        expected[index] = (total(xs + step) - total(xs - step)) / 2e-6
    gradient = xlapy.grad(loss)
    batched = xlapy.vmap(lambda x: (c.all_gather(x), c.reduce_scatter(x), c.permute(x, RING)))
    got = xlapy.jit(lambda x, w: (gradient(x, w), *batched(x)), backend=backend)(
        xs[RANK], weights[RANK]
    )
    mapped = [np.concatenate(xs, 1), xs.sum(0)[:, RANK : RANK + 1], permuted(xs, RING)]
    same(got, [expected, *mapped], 1e-6)


def an_own_slice_of_a_sum(backend):
    xs = inputs(N, 6)
    function = xlapy.jit(lambda x: c.all_reduce(x)[c.replica_id()], backend=backend)
    same([function(xs[RANK])], [xs.sum(0)[RANK]])
    is_scattered = "reduce-scatter" in str(function.executable(xs[RANK]).module)
    assert is_scattered == (backend != "interpreter" and N > 1)


def callbacks_between_collectives(backend):
    xs, seen = inputs(2), []

    def function(x):
        def step(y, i):
            xlapy.io_callback(lambda i, y: seen.append((int(i), y.tolist())), None, i, y)
            return c.all_reduce(xlapy.pure_callback(lambda y: y + RANK, y, y)), None

        return xlapy.scan(step, x, np.arange(2))[0]

    once = xs.sum(0) + sum(range(N))
    same([xlapy.jit(function, backend=backend)(xs[RANK])], [N * once + sum(range(N))])
    assert seen == [(0, xs[RANK].tolist()), (1, once.tolist())]


def nccl_is_called(backend):
    """With one rank a copy would give the same results, so this counts the calls, too."""
    from xlapy.runtime.cuda import nccl as lanes

    def turn(y, _):
        moved = c.all_to_all(c.permute(c.reduce_scatter(c.all_gather(y + 1)), RING))
        return c.all_reduce(moved) + np.cumsum(y) * 0, None

    x, calls = inputs(1 << 16)[0], mock.Mock(wraps=lanes.nccl, DataType=lanes.nccl.DataType)
    calls.RedOp = lanes.nccl.RedOp
    function = xlapy.jit(lambda x: xlapy.scan(turn, x, length=20)[0], backend=backend)
    function.executable(x)
    with mock.patch.object(lanes, "nccl", calls):
        same([function(x)], [x + 20])
    names = "all_gather", "reduce_scatter", "all_reduce", "send", "recv"
    assert [getattr(calls, name).call_count for name in names] == [20, 20, 20, 40, 40]


def a_slow_rank(backend):
    """The last rank takes long to compile. Nobody may leave `compile` before it has finished."""
    from mpi4py import MPI

    finished = []

    def dawdle(module):
        time.sleep(0.5 * (RANK == N - 1))
        finished.append(time.time())

    text = hlo("x = f32[2] parameter(0); y = f32[2] all-reduce(x), to_apply=add_f32")
    executable = xlapy.compile(text, backend, xlapy.Options(passes={"simplify": dawdle}))
    returned = time.time()
    assert returned > max(MPI.COMM_WORLD.allgather(max(finished, default=0)))
    same([executable(inputs(2)[RANK])], [inputs(2).sum(0)])


def strays_are_named_and_forgiven(backend):
    def compiled(size):
        body = f"x = f32[{size}] parameter(0); y = f32[{size}] all-reduce(x), to_apply=add_f32"
        return xlapy.compile(hlo(body), backend), inputs(size)[RANK]

    with pytest.raises(xlapy.XlapyError, match=r"0 compiles test\(f32\[2\]\).*1 compiles.*\[3\]"):
        compiled(2 + (RANK == 1))
    both = compiled(2), compiled(3)
    executable, x = both[RANK == 1]
    with pytest.raises(xlapy.XlapyError, match=r"different programs: rank 0 calls.*rank 1 calls"):
        executable(x)
    with pytest.raises(xlapy.XlapyError, match=r"rank 0 compiles.*rank 1 calls"):
        executable(x) if RANK else compiled(2)
    with pytest.raises(xlapy.XlapyError, match=f"is for 3 ranks, but the job has {N}"):
        xlapy.compile(
            hlo("x = f32[1] parameter(0); y = f32[3] all-gather(x), dimensions={0}"), backend
        )
    same([both[0][0](both[0][1])], [inputs(2).sum(0)])


def jax_exports(backend):
    os.environ |= {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={N}",
        "JAX_PLATFORMS": "cpu",
    }
    import jax
    import jax.numpy as jnp
    from jax import lax
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("a", "b"))

    def mapped(in_specs, out_specs):
        return jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    @mapped((P("a", "b"), P("b")), P("a", "b"))
    def everything(x, w):
        return (
            lax.psum(x @ w, "b") + lax.axis_index("b") + 2 * lax.axis_index("a"),
            lax.all_gather(x, ("b", "a"), axis=1, tiled=True),
            lax.psum_scatter(x, "b", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "b", 1, 0, tiled=True),
            lax.fori_loop(0, 3, lambda _, y: lax.ppermute(y, "b", [(0, 1)]) + x, x),
            lax.pmax(x, ("a", "b")),
        )

    @mapped((P(("b", "a")), P()), P())
    def loss(x, w):
        return lax.pmean(jnp.tanh(x @ w).sum(), ("a", "b"))

    def surrounded(x, w):
        """Whole-array code before, between and after, and a loop round a shard_map."""
        value, gradient = jax.value_and_grad(loss, 1)(x, w)
        shift = mapped(P(None, "b"), P(None, "b"))(lambda y: lax.ppermute(y, "b", [(0, 1), (1, 0)]))
        return value, gradient, lax.scan(lambda y, _: (shift(y) * 2, None), x + 1, length=3)[0]

    def shard(x):
        (own,) = (s.data for s in x.addressable_shards if s.device == mesh.devices.flat[RANK])
        return np.asarray(own)

    def put(x, *spec):
        return jax.device_put(x, NamedSharding(mesh, P(*spec)))

    x, w = inputs(4, 8)[0] / 4, inputs(8, 2)[0] / 4
    shards = put(x, "a", "b"), put(w, "b")
    lowered = jax.jit(everything).lower(x, w)
    expected = list(map(shard, jax.jit(everything)(x, w)))
    for text in lowered.as_text(dialect="hlo"), lowered.as_text(), lowered.compile().as_text():
        same(run(text, *map(shard, shards), backend=backend), expected)
    same(xlapy.from_jax(surrounded, backend=backend)(x, w), jax.jit(surrounded)(x, w), 1e-6)
    whole = NamedSharding(mesh, P())
    outer = jax.jit(surrounded, out_shardings=(whole, NamedSharding(mesh, P("b")), whole))
    text = outer.lower(*shards).as_text(dialect="hlo")
    same(run(text, *map(shard, shards), backend=backend), map(shard, outer(*shards)), 1e-6)

    @mapped(P(("a", "b")), P())
    def talkative(x):
        jax.debug.print("rank {} has {}", lax.axis_index(("a", "b")), x.sum())
        return lax.psum(jax.pure_callback(np.flip, x, x), ("a", "b"))

    with contextlib.redirect_stdout(printed := io.StringIO()):
        got = xlapy.from_jax(talkative, backend=backend)(x)
    assert printed.getvalue() == f"rank {RANK} has {np.split(x, N)[RANK].sum()}\n"
    same([got], [sum(map(np.flip, np.split(x, N)))])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        for backend in sys.argv[1].split(","):
            globals()[name](backend)
            print(f"{name} passes on {backend}\n", end="", flush=True)
