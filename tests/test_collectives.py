"""The passes on collectives. Threads stand in for ranks here, and test_ranks.py has real ones."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, hlo, whole

import xlapy
from xlapy import XlapyError, collectives
from xlapy.device import H100, describe_cpu
from xlapy.hlo import interpreter, ops
from xlapy.hlo.ops.collective import PEERS
from xlapy.hlo.shape import flatten
from xlapy.lowering import Lowering
from xlapy.passes.collectives.reduce_scatter import OffsetAnalysis
from xlapy.program import DoneThunk, KernelThunk, StartThunk, WhileThunk, on_host

RANKS = 4
RING = [(0, 1), (1, 2), (2, 3), (3, 0)]


@pytest.fixture(autouse=True)
def four_ranks(monkeypatch):
    monkeypatch.setattr(xlapy.launcher, "size", lambda: RANKS)


def on_threads(module, arguments):
    mail = defaultdict(SimpleQueue)

    def run(rank):
        def send(value, target, channel):
            mail.setdefault((rank, target, channel), SimpleQueue()).put(value)

        def receive(source, channel):
            return mail.setdefault((source, rank, channel), SimpleQueue()).get(timeout=30)

        PEERS.set(SimpleNamespace(rank=rank, send=send, receive=receive))
        return flatten(interpreter.evaluate(module.entry, *(x[rank] for x in arguments)))

    with ThreadPoolExecutor(RANKS) as pool:
        return [x for results in pool.map(run, range(RANKS)) for x in results]


def lower(program, *arguments, device=H100, **options):
    """The program of a rank. The passes must keep every rank's result, and print valid HLO."""
    is_text = isinstance(program, str)
    module = (
        xlapy.parse(program) if is_text else xlapy.jit(program).lower(*(x[0] for x in arguments))
    )
    lowering = Lowering(module, device, xlapy.Options(**options))
    optimised, _ = lowering.optimised
    compiled = lowering.emit(optimised)
    assert_same(on_threads(optimised, arguments), on_threads(lowering.module, arguments), 1e-6)
    assert str(xlapy.parse(str(optimised))).count("-start(") == str(optimised).count("-start(")
    return compiled, optimised


def kinds(program):
    return [x.exchange.kind for x in on_host(program.thunk) if isinstance(x, StartThunk)]


STEPS = {
    "sum": lambda x, y: collectives.all_reduce(x),
    "pairs": lambda x, y: collectives.all_reduce(x, "maximum", groups=[[3, 0], [1, 2]]),
    "own": lambda x, y: collectives.all_reduce(x)[collectives.replica_id()] + y,
    "gather": lambda x, y: collectives.all_gather(collectives.reduce_scatter(x, 1), 0).reshape(4, 4),
    "swap": lambda x, y: collectives.all_to_all(x, 1, 1),
    "ring": lambda x, y: collectives.permute(x, RING),
    "loop": lambda x, y: xlapy.scan(lambda z, _: (collectives.permute(z, RING[:2]) + y, None), x, length=2)[0],
    "mix": lambda x, y: x.T - y,
}  # fmt: skip


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), *[st.integers(0, 9)] * 2), max_size=5))
def test_the_passes_keep_all_results_and_one_order_on_any_device(steps):
    def function(*values):
        for name, a, b in steps:
            values += (STEPS[name](values[a % len(values)], values[b % len(values)]),)
        return values

    arguments = whole(RANKS, 4, 4), whole(RANKS, 4, 4, low=0)
    fused, _ = lower(function, *arguments, pipeline_parallelism=1)
    module = xlapy.jit(function).lower(*(x[0] for x in arguments))
    options = xlapy.Options(pipeline_parallelism=1, fusion_fuel=0)
    lowering = Lowering(module, describe_cpu(2, 32, 16), options)
    assert lowering.emit(lowering.optimised[0]).team == fused.team


def test_small_independent_collectives_are_combined():
    def function(x, y):
        sums, gathered = collectives.all_reduce([x, y, x * 2]), collectives.all_gather([x, y], -1)
        return collectives.all_reduce(sums[0] + 1), sums, gathered

    arguments = whole(RANKS, 2, 3), whole(RANKS, 5)
    assert sorted(kinds(lower(function, *arguments)[0])) == ["all-gather", *["all-reduce"] * 2]
    assert len(kinds(lower(function, *arguments, disable=["combine_collectives"])[0])) == 6
    large = whole(RANKS, 200_000), whole(RANKS, 100_000)
    assert len(kinds(lower(lambda *xs: collectives.all_reduce(xs), *large)[0])) == 2


OFFSETS = {  # For a slice of 2 out of 8.
    "two = u32[] constant(2); at = u32[] multiply(id, two)": True,
    """table = s32[4] constant({0, 2, 4, 9}); one = s32[1] dynamic-slice(table, id), dynamic_slice_sizes={1}
    c = s32[1] copy(one); n = s32[] reshape(c); wide = s64[] convert(n); low = s64[] constant(0)
    high = s64[] constant(99); at = s64[] clamp(low, wide, high)""": True,
    "at = u32[] copy(id)": False,
    "t = s32[4] constant({0, 4, 2, 6}); o = s32[1] dynamic-slice(t, id), dynamic_slice_sizes={1}; at = s32[] reshape(o)": False,
    "o = f32[1] slice(x), slice={[0:1]}; n = f32[] reshape(o); at = s32[] convert(n)": False,
}


def sliced_sums(offset, count=1):
    body = f"x = f32[8] parameter(0); id = u32[] replica-id(); {offset}; x0 = f32[8] copy(x)"
    for n in range(count):
        body += f"""
        sum{n} = f32[8] all-reduce(x{n}), to_apply=add_f32
        own{n} = f32[2] dynamic-slice(sum{n}, at), dynamic_slice_sizes={{2}}
        x{n + 1} = f32[8] concatenate(own{n}, own{n}, own{n}, own{n}), dimensions={{0}}"""
    return hlo(body)


@pytest.mark.parametrize(("offset", "is_own"), OFFSETS.items(), ids=range(len(OFFSETS)))
def test_only_a_slice_of_the_ranks_own_part_makes_a_reduce_scatter(offset, is_own):
    program, _ = lower(sliced_sums(offset), whole(RANKS, 8))
    assert kinds(program) == ["reduce-scatter" if is_own else "all-reduce"]


def test_an_offset_that_layers_share_is_evaluated_once():
    counts = []
    for layers in 1, 5:
        with mock.patch.object(
            OffsetAnalysis, "_evaluate", autospec=True, side_effect=OffsetAnalysis._evaluate
        ) as spy:
            program, _ = lower(sliced_sums(list(OFFSETS)[1], layers), whole(RANKS, 8))
        assert kinds(program) == ["reduce-scatter"] * layers
        counts.append(spy.call_count)
    assert counts[0] == counts[1]


def outline(thunks):
    def word(x):
        if isinstance(x, StartThunk):
            return x.exchange.kind
        return (
            "done" if isinstance(x, DoneThunk) else "kernel" if isinstance(x, KernelThunk) else ""
        )

    return " ".join(map(word, thunks))


def test_kernels_run_while_a_collective_is_under_way():
    def function(x, y):
        later = np.sort(y) + collectives.all_gather(np.sort(x))[:6]
        return later, np.cumsum(x), collectives.all_reduce(y)

    program, _ = lower(function, whole(RANKS, 6), whole(RANKS, 6, low=0))
    between = outline(program.thunk.thunks).replace("all-gather", "all-reduce").split("all-reduce")
    assert [part.split()[0] for part in between[1:]] == ["kernel", "kernel"]


def test_a_pipeline_receives_before_it_computes_and_never_waits_for_its_send():
    def function(x):
        return xlapy.scan(lambda y, _: (collectives.permute(y @ x, RING[:3]), None), x, length=3)[0]

    assert kinds(lower(function, whole(RANKS, 4, 4))[0]) == ["collective-permute"]
    program, module = lower(function, whole(RANKS, 4, 4), pipeline_parallelism=1)
    (loop,) = (x for x in program.thunk.thunks if isinstance(x, WhileThunk))
    assert loop.trip_count == 3
    order = outline(loop.body.thunks)
    assert order.startswith("recv kernel") and order.count("done") == 1
    assert order.index("send") < order.index("done")
    assert [x.op.has_effect for x in module.instructions()].count(True) == 4


def test_xla_reads_the_starts_and_dones():
    from jaxlib import _hlo

    def function(x):
        return [step(x, x) for step in STEPS.values()]

    _, module = lower(function, whole(RANKS, 4, 4), pipeline_parallelism=1)
    opcodes = {x.op.opcode for x in module.instructions() if isinstance(x.op, ops.Communication)}
    assert len(opcodes) == 14
    printed = _hlo.hlo_module_from_text(str(module)).to_string()
    assert all(f" {opcode}(" in printed for opcode in opcodes)


SEND = "t = token[] after-all(); y = (f32[4], u32[], token[]) send(x, t), channel_id=1"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = f32[4] all-reduce(x), replica_groups={{0,1},{1,2}}, to_apply=add_f32", "each rank once"),
        ("y = f32[4] all-reduce(x), replica_groups={0,1}, to_apply=add_f32", "cannot read"),
        ("y = f32[4] all-reduce(x), replica_groups=[3,3]<=[4], to_apply=add_f32", "cannot read"),
        ("y = f32[4] all-reduce(x), to_apply=add", r"add takes \[s32"),
        ("y = f32[6] all-gather(x), dimensions={0}", "not an equal part"),
        ("y = f32[8] all-gather(x), dimensions={1}", "below the rank"),
        ("y = f32[8] all-gather(x), replica_groups={{0,1,2,3}}, dimensions={0}", "groups of 2"),
        ("y = f32[4] all-to-all(x), replica_groups={{0,1,2}}, dimensions={0}", "3 equal parts"),
        ("y = f32[4] all-to-all(x), replica_groups={{0,1,2},{3}}, dimensions={0}", "one size"),
        ("y = f32[4] collective-permute(x), source_target_pairs={{0,1},{2,1}}", "two pairs"),
        ("y = f32[4] collective-permute(x)", "source_target_pairs"),
        ("y = f32[4] all-gather-done(x)", "not a tuple"),
        ("y = f32[4] all-reduce(x), replica_groups={{0,1}}, to_apply=add_f32; z = f32[4] collective-permute(y), source_target_pairs={{0,2}}", "2 ranks"),
        (SEND, "_xla_send_recv_source_target_pairs"),
        (SEND + ", frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}", "a send and a recv"),
        (SEND + ", is_host_transfer=true", "host"),
    ],
)  # fmt: skip
def test_a_bad_collective_names_its_cause(body, message):
    with pytest.raises(XlapyError, match=message):
        lower(hlo(f"x = f32[4] parameter(0); {body}"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: collectives.all_reduce(x, "sum"), "the reductions are"),
        (lambda x: collectives.all_reduce(x, groups=[[0, 1]]), "each of 4 ranks"),
        (lambda x: collectives.all_reduce(x, groups=[0, 1, 2, 3]), "lists of ranks"),
        (lambda x: collectives.all_gather(x, groups=[[0], [1, 2, 3]]), "one size"),
        (lambda x: collectives.all_gather(x, 1), "out of bounds"),
        (collectives.reduce_scatter, "4 equal parts"),
        (lambda x: collectives.permute(x, [(0, 4)]), "a job of 4"),
    ],
)
def test_a_bad_call_names_its_cause(function, message):
    with pytest.raises(XlapyError, match=message):
        lower(function, whole(RANKS, 6))


def test_a_module_for_several_ranks_says_how_to_start_it(monkeypatch):
    monkeypatch.undo()
    text = hlo("x = f32[1] parameter(0); y = f32[2] all-gather(x), dimensions={0}")
    with pytest.raises(XlapyError, match=r"is for 2 ranks, but the job has 1.*mpiexec -n 2"):
        xlapy.compile(text, "sim")
