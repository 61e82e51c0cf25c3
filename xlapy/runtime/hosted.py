"""Runs a program that has collectives or callbacks: its segments, and the host's thunks between.

    segment 0 | all-reduce-start | segment 1 | all-reduce-done | segment 2 | callback

A loop or a branch that holds a host thunk is run from here too. Any other stays in its segment.

Nothing slow happens once ranks depend on each other. Each loads its kernels alone. Then they meet,
get their communicators and buffers, and meet again. So none can still be compiling or loading while
another waits in a collective, where a GPU's load would never finish.

XLA counterpart: GpuExecutable::ExecuteThunks, with its RendezvousAfterInitialization.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from xlapy import trace
from xlapy.errors import ArgumentError, RankError
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import flatten
from xlapy.program import (
    RANK,
    CallbackThunk,
    ConditionalThunk,
    DoneThunk,
    HostThunk,
    Program,
    SequentialThunk,
    Slice,
    StartThunk,
    WhileThunk,
)
from xlapy.runtime.array import Block
from xlapy.runtime.executable import Runner
from xlapy.runtime.ranks.job import Clique, job
from xlapy.runtime.ranks.lanes import Port, Requests, Route, route_of

Action = Callable[[], None]

_timing = trace.listeners["kernel"]


class HostedRunner(Runner):
    def __init__(self, program: Program, load: Callable[[Program], Runner], port: Port) -> None:
        self.port, self.team, self.is_running = port, program.team, False
        if self.team:
            self.job = job(self.team)
            rank = self.job.rank.to_bytes(RANK.size, "little")
            program = replace(program, constants=rank + program.constants[RANK.size :])
        self.device = load(program)
        self.memory, self.pinned_memory = self.device.memory, self.device.pinned_memory
        self.requests, self.numbers = Requests(), itertools.count()
        self.unread: set[Clique] = (
            set()
        )  # The channels on which this rank has yet to end a receive.
        self.action = self._sequence(program.thunk)
        if self.team:
            self.team = self.team._replace(fingerprint=self.team.fingerprint + self.memory.kind)
            with self.job.together(self.team, "compiles"):
                port.grant(self.job, self.requests)
                self.job.meet(self.team, "is ready")

    def execute(self, blocks: list[Block]) -> None:
        if self.is_running:
            raise ArgumentError("a callback cannot call the program that has called it")
        self.is_running = True
        try:
            self.device.bind(blocks)
            if not self.team:
                return self.action()
            with self.job.together(self.team, "calls"):
                self.unread.clear()
                self.action()
                for clique in self.requests.sizes:
                    self.port.lanes[clique].wait()  # The last sends.
        finally:
            self.is_running = False
        return None

    def _sequence(self, thunk: SequentialThunk) -> Action:
        parts = list(thunk.parts())
        actions = list(map(self._prepare, parts, [*parts[1:], None]))

        def run() -> None:
            for action in actions:
                action()

        return run

    def _prepare(self, thunk: object, following: object) -> Action:
        match thunk:
            case WhileThunk(condition, _, body):
                self.port.reserve([thunk.predicate.size])
                return partial(self._loop, thunk, self._sequence(condition), self._sequence(body))
            case ConditionalThunk(index, branches):
                self.port.reserve([index.size])
                actions = list(map(self._sequence, branches))
                return lambda: actions[self._read_scalar(index)]()
            case CallbackThunk(_, _, _, inputs, outputs):
                for buffers in inputs, outputs:
                    self.port.reserve([buffer.size for buffer in buffers])
                return _traced(thunk, partial(self._call, thunk))
            case StartThunk():
                is_overlapped = bool(
                    thunk.exchange.channel is not None or not isinstance(following, DoneThunk)
                )
                return _traced(
                    thunk, partial(self._start, thunk, self._route(thunk), is_overlapped)
                )
            case DoneThunk():
                return _traced(thunk, partial(self._finish, thunk, self._route(thunk)))
        return partial(self.device.run, next(self.numbers))

    def _route(self, thunk: StartThunk | DoneThunk) -> Route | None:
        exchange = thunk.exchange
        if route := route_of(exchange, self.job.rank, self.job.size):
            both = [exchange.sent.nbytes, exchange.received.nbytes]
            self.requests.symmetric(route.clique, both if exchange.channel is None else both[0])
        return route

    def _read_scalar(self, buffer: Slice) -> int:
        (data,) = self.port.fetch([(self.device.address(buffer), buffer.size)])
        return int.from_bytes(data.tobytes(), "little")

    def _loop(self, thunk: WhileThunk, condition: Action, body: Action) -> None:
        """With a trip count, the host need not wait for the device to know whether to go on."""
        for _ in range(thunk.trip_count or 0):
            body()
        while thunk.trip_count is None:
            condition()
            if not self._read_scalar(thunk.predicate):
                return
            body()

    def _call(self, thunk: CallbackThunk) -> None:
        address = self.device.address
        contents = self.port.fetch([(address(buffer), buffer.size) for buffer in thunk.inputs])
        results = flatten(thunk.function(*map(unpack, contents, thunk.shapes)))
        self.port.store(list(map(address, thunk.outputs)), list(map(pack, results)))

    def _start(self, thunk: StartThunk, route: Route | None, is_overlapped: bool) -> None:
        exchange = thunk.exchange
        if route is None or (exchange.kind == "recv" and route.target is not None):
            return  # A rank's send to itself does the receiving too.
        if exchange.channel is not None and route.source is not None:
            if route.clique in self.unread:
                raise RankError(f"{thunk.name}: a channel carries one array at a time")
            self.unread.add(route.clique)
        lane = self.port.lanes[route.clique]
        lane.wait()  # An earlier send may still need the buffer.
        if exchange.kind != "recv":
            source = self.device.address(thunk.source)
            self.port.copy(lane.buffers[0].address, source, exchange.sent.nbytes)
        lane.issue(exchange, route, is_overlapped)

    def _finish(self, thunk: DoneThunk, route: Route | None) -> None:
        target, size = self.device.address(thunk.target), thunk.target.size
        if route is None:
            return self.port.zero(target, size)
        if thunk.exchange.channel is not None:
            if route.clique not in self.unread:
                raise RankError(f"{thunk.name}: a receive ends before it has begun")
            self.unread.remove(route.clique)
        lane = self.port.lanes[route.clique]
        lane.wait()
        if thunk.exchange.kind == "collective-permute" and route.source is None:
            return self.port.zero(target, size)
        return self.port.copy(target, lane.buffers[-1].address, size)


def _traced(thunk: HostThunk, action: Action) -> Action:
    def run() -> None:
        if not _timing:
            return action()
        with trace.span(thunk.name, "kernel"):
            return action()

    return run
