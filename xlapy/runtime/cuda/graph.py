"""Records a program's thunks as one CUDA graph, which a call launches with one driver call.

Kernels that share no bytes are parallel branches of the graph. Loops and conditionals are
conditional nodes, so the host never waits for a predicate. A program with collectives or callbacks
has a graph for each segment between them.

Temporaries and constants never move. Arguments and results may, and then only the nodes that use
them are updated.

XLA counterpart: CommandBufferThunk.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xlapy import trace
from xlapy.program import (
    FIRST_ARGUMENT,
    SET_BRANCH,
    SET_LOOP_CONDITION,
    TEMPORARIES,
    ConditionalThunk,
    Kernel,
    KernelThunk,
    Program,
    Slice,
    WhileThunk,
)
from xlapy.runtime.array import Block
from xlapy.runtime.cuda.driver import CudaBlock, check, cu, gpu
from xlapy.runtime.cuda.node import Node
from xlapy.runtime.cuda.pinned import PinnedBlock
from xlapy.runtime.cuda.profiler import Profiler
from xlapy.runtime.dependencies import Dependencies
from xlapy.runtime.executable import Runner

KERNELS_A_TURN = 128

_timing = trace.listeners["kernel"]


_launch, _update, _set_context = (
    cu.cuGraphLaunch,
    cu.cuGraphExecKernelNodeSetParams,
    cu.cuCtxSetCurrent,
)


class CudaRunner(Runner):
    memory = CudaBlock
    pinned_memory = PinnedBlock

    def __init__(self, program: Program, cubins: Mapping[Kernel, bytes]) -> None:
        self.gpu, self.segments = gpu().activate(), program.segments
        self.context, self.stream = self.gpu.context, self.gpu.stream
        self.owned = (
            CudaBlock.holding(np.frombuffer(program.constants, np.uint8)),
            CudaBlock(program.temporary_bytes - program.pinned_bytes),
        )
        self.device_bytes = program.temporary_bytes - program.pinned_bytes
        self.pinned_block = PinnedBlock(program.pinned_bytes) if program.pinned_bytes else None
        self.cleanups: list[tuple[Any, Any]] = []
        weakref.finalize(self, _release, self.gpu, self.cleanups).atexit = False
        self.functions = {kernel: self._load(kernel, cubin) for kernel, cubin in cubins.items()}
        # For each allocation that can move, the kernel arguments that point into it.
        self.uses: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        self.addresses: list[int] = []
        self.executables: list[Any] = []
        for segment in self.segments:
            self._begin(check(cu.cuGraphCreate(0)), [])
            self.cleanups.append((cu.cuGraphDestroy, self.graph))
            segment.initialize(self)
            self.executables.append(check(cu.cuGraphInstantiate(self.graph, 0)))
            self.cleanups.append((cu.cuGraphExecDestroy, self.executables[-1]))
            check(cu.cuGraphUpload(self.executables[-1], self.stream))

    def _load(self, kernel: Kernel, cubin: bytes) -> Any:
        module = check(cu.cuModuleLoadData(cubin))
        self.cleanups.append((cu.cuModuleUnload, module))
        # Numba mangles the name, but a module holds one kernel. The driver would load it lazily.
        (function,) = check(cu.cuModuleEnumerateFunctions(1, module))
        check(cu.cuFuncLoad(function))
        if kernel.cluster > 1:
            large = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            check(cu.cuFuncSetAttribute(function, large, 1))
        return function

    def _begin(self, graph: Any, after: list[Any]) -> None:
        """Starts a stretch of kernels, all of which come after some nodes."""
        self.graph, self.after = graph, after
        self.order, self.nodes = Dependencies(), list[Any]()

    def _ends(self) -> list[Any]:
        """The nodes to wait for, to wait for everything."""
        return [self.nodes[number] for number in sorted(self.order.last)] or self.after

    def launch(self, thunk: KernelThunk) -> None:
        after = [self.nodes[number] for number in self.order.add(thunk.inputs, thunk.outputs)]
        self.nodes.append(
            self._add_kernel(thunk.kernel, after or self.after, thunk.buffers, *thunk.scalars)
        )

    def address(self, buffer: Slice) -> int:
        if (
            self.pinned_block
            and buffer.allocation == TEMPORARIES
            and buffer.offset >= self.device_bytes
        ):
            return self.pinned_block.address + buffer.offset - self.device_bytes
        if buffer.allocation < FIRST_ARGUMENT:
            return self.owned[buffer.allocation].address + buffer.offset
        return self.addresses[buffer.allocation - FIRST_ARGUMENT] + buffer.offset

    def _steer(self, kernel: Kernel, value: Slice, handle: Any) -> None:
        self._begin(self.graph, [self._add_kernel(kernel, self._ends(), (value,), int(handle))])

    def _add_kernel(
        self, kernel: Kernel, after: list[Any], buffers: tuple[Slice, ...], *scalars: int
    ) -> Any:
        node = Node(kernel, self.functions[kernel], len(buffers), scalars)
        node.segment = len(self.executables)
        for position, buffer in enumerate(buffers):
            if buffer.allocation >= FIRST_ARGUMENT:
                self.uses[buffer.allocation - FIRST_ARGUMENT].append((node, position))
            else:
                node.point(position, self.address(buffer))
        is_early = kernel.starts_early and after is not self.after
        before = [] if is_early else after
        node.handle = check(
            cu.cuGraphAddKernelNode(self.graph, before, len(before), node.parameters)
        )
        if is_early:
            edge, count = cu.CUgraphEdgeData(), len(after)
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            check(
                cu.cuGraphAddDependencies(
                    self.graph, after, [node.handle] * count, [edge] * count, count
                )
            )
        return node.handle

    def loop(self, thunk: WhileThunk) -> None:
        # A turn of a conditional node costs as much as four kernels, so it holds several bodies.
        bodies, trips = 1, thunk.trip_count
        if trips is not None and not thunk.body.has_control_flow:
            bodies = max(1, KERNELS_A_TURN // max(1, len(thunk.body.thunks)))
            for _ in range(trips % bodies):
                thunk.body.initialize(self)
            if trips < bodies:
                return
        handle = check(cu.cuGraphConditionalHandleCreate(self.graph, self.context, 0, 0))

        def test() -> None:
            thunk.condition.initialize(self)
            self._steer(SET_LOOP_CONDITION, thunk.predicate, handle)

        test()
        for _ in self._bodies(handle, "WHILE", 1):
            for _ in range(bodies):
                thunk.body.initialize(self)
            test()

    def branch(self, thunk: ConditionalThunk) -> None:
        handle = check(cu.cuGraphConditionalHandleCreate(self.graph, self.context, 0, 0))
        self._steer(SET_BRANCH, thunk.index, handle)
        for number in self._bodies(handle, "SWITCH", len(thunk.branches)):
            thunk.branches[number].initialize(self)

    def _bodies(self, handle: Any, kind: str, count: int) -> Iterator[int]:
        """Adds a conditional node, and records into each of its bodies in turn."""
        parameters = cu.CUgraphNodeParams()
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        parameters.conditional.handle, parameters.conditional.ctx = handle, self.context
        parameters.conditional.type = getattr(
            cu.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}"
        )
        parameters.conditional.size = count
        outer, after = self.graph, self._ends()
        node = check(cu.cuGraphAddNode(outer, after, None, len(after), parameters))
        for number in range(count):
            self._begin(parameters.conditional.phGraph_out[number], [])
            yield number
        self._begin(outer, [node])

    def bind(self, blocks: list[Block]) -> None:
        _set_context(self.context)
        addresses = [block.address for block in blocks]
        if addresses != self.addresses:
            self._move(addresses)

    def run(self, segment: int) -> None:
        if _timing:
            self.segments[segment].execute(Profiler(self.functions, self.address))
            return
        outcome = _launch(self.executables[segment], self.stream)
        if outcome[0]:
            check(outcome)

    def _move(self, addresses: list[int]) -> None:
        # Until the update is complete, no address can be trusted to be the recorded one.
        recorded, self.addresses = self.addresses or [0] * len(addresses), []
        stale = set()
        for allocation, address in enumerate(addresses):
            if address != recorded[allocation]:
                for node, position in self.uses[allocation]:
                    node.point(position, address)
                    stale.add(node)
        for node in stale:
            outcome = _update(self.executables[node.segment], node.handle, node.parameters)
            if outcome[0]:
                check(outcome)
        self.addresses = addresses


def _release(device: Any, cleanups: list[tuple[Any, Any]]) -> None:
    cu.cuStreamSynchronize(device.activate().stream)  # A queued launch still needs its code.
    for release, handle in reversed(cleanups):
        release(handle)
