"""Every pass and every backend against the interpreter, and the interpreter against XLA."""

from unittest import mock

import networkx as nx
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from support import assert_same, check, on_compiled_backends, on_gpus, prefer_dots, run, run_on_xla

import xlapy
from xlapy.device import A100, H100, describe_cpu
from xlapy.hlo import interpreter
from xlapy.hlo.element_type import F32, S32
from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.verifier import verify
from xlapy.passes import pack_dots, prepare_operands
from xlapy.passes.fusion.planner import Planner
from xlapy.passes.pipeline import Pipeline
from xlapy.program import SequentialThunk
from xlapy.runtime.dependencies import Dependencies
from xlapy.testing.programs import FAMILIES, FLAT, programs


@on_compiled_backends
@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_kernels_agree_with_the_interpreter(backend, family, data):
    module, arguments = data.draw(programs(FAMILIES[family]))
    note(str(module))
    check(module, *arguments, backend=backend)


@on_compiled_backends
@given(programs(), st.randoms(use_true_random=False))
def test_results_do_not_depend_on_the_cost_model(backend, program, random):
    """A model that prices at random reaches the fusions and plans that a sane one never would."""
    module, arguments = program
    note(str(module))
    salt = random.random()

    def erratic(work, device):
        is_bearable = work.flops < 20_000 and work.flops * work.blocks * work.threads < 1e8
        return 1e-6 * (1 + hash((work, salt)) % 100 / 100) if is_bearable else work.flops

    check(module, *arguments, backend=backend, cost_model=erratic)


@on_gpus
@settings(max_examples=settings().max_examples // 2)
@given(programs(FAMILIES["control"]))
def test_loops_that_stay_in_the_graph_agree_too(backend, program):
    module, arguments = program
    note(str(module))
    check(module, *arguments, backend=backend, disable=["fuse_loops"])


@given(programs(), st.integers(0, 6))
def test_results_do_not_depend_on_where_fusion_stops(program, fuel):
    """Small programs mostly become one kernel, which would leave buffer assignment idle."""
    module, arguments = program
    note(str(module))
    check(module, *arguments, fusion_fuel=fuel)


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@given(
    programs(["dot", "convolution", "convolution", "broadcast", "transpose"], steps=3),
    st.booleans(),
)
def test_small_products_survive_what_is_done_to_large_ones(backend, program, tf32):
    module, arguments = program
    note(str(module))
    with (
        mock.patch.multiple(prepare_operands, FEWEST_TERMS=0, FEWEST_USES=2, PANEL=3),
        mock.patch.multiple(pack_dots, FEWEST_ROWS=1, FEWEST_ROWS_IN_ORDER=1),
    ):
        check(module, *arguments, backend=backend, tf32=tf32, cost_model=prefer_dots)


@given(programs(FLAT), st.randoms(use_true_random=False))
def test_kernels_may_run_in_any_order_that_keeps_their_dependencies(program, random):
    module, arguments = program
    note(str(module))
    run_in_order = SequentialThunk.execute

    def run_shuffled(self, host):
        order, graph = Dependencies(), nx.empty_graph(len(self.thunks), nx.DiGraph)
        for number, thunk in enumerate(self.thunks):
            graph.add_edges_from((n, number) for n in order.add(thunk.inputs, thunk.outputs))
        assert order.last == {n for n in graph if not graph.succ[n]}
        luck = [random.random() * 4 - n for n in graph]
        numbers = nx.lexicographical_topological_sort(graph, luck.__getitem__)
        run_in_order(SequentialThunk([self.thunks[n] for n in numbers]), host)

    with mock.patch.object(SequentialThunk, "execute", run_shuffled):
        check(module, *arguments, fusion_fuel=2)


@pytest.mark.parametrize("device", [H100, A100, describe_cpu(8, 64, 32)], ids=lambda d: d.name)
@given(programs())
def test_each_pass_keeps_the_value_and_leaves_a_valid_module(device, program):
    module, arguments = program
    note(str(module))
    expected = interpreter.evaluate(module.entry, *arguments)
    for step in Pipeline(Planner(device, xlapy.Options())).passes:
        note(f"after {step.name}")
        step.run(module)
        verify(module)
        assert_same(interpreter.evaluate(module.entry, *arguments), expected)
    assert all(x.op.opcode != "call" for x in module.instructions())


@given(programs())
def test_printing_then_parsing_gives_the_same_module(program):
    module, _ = program
    for original in module, xlapy.compile(module, "sim").module:
        parsed = xlapy.parse(str(original))
        assert str(parsed) == str(original)
        assert fingerprint(parsed) == fingerprint(original)


@given(programs())
def test_xla_parses_the_optimised_module(program):
    from jaxlib import _hlo

    module = xlapy.compile(program[0], "sim").module
    text = _hlo.hlo_module_from_text(str(module)).to_string()
    assert text.count(" fusion(") == sum(x.op.opcode == "fusion" for x in module.instructions())


@pytest.mark.parametrize(
    "kinds",
    [
        ["gather", "binary"],
        ["convolution"],
        ["conditional", "loop"],
        ["pool", "dot", "pad", "sort"],
    ],
    ids=lambda kinds: kinds[0],
)
@given(data=st.data())
def test_the_interpreter_agrees_with_xla(kinds, data):
    module, arguments = data.draw(programs(kinds, st.sampled_from([F32, S32]), steps=2))
    module.aliases = ()
    # XLA fails on a scatter into a scalar.
    assume(not any(x.op.opcode == "scatter" and not x.shape.rank for x in module.instructions()))
    note(str(module))
    assert_same(run(module, *arguments, backend="interpreter"), run_on_xla(str(module), *arguments))
