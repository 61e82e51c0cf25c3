"""A loop as one kernel: the tasks of its body in turn, between barriers.

    load the invariant operands and the state
    while goes_on:
        phase; phase; store and send what others read; barrier; phase ...
    store the state

Each phase is an ordinary schedule. Only its loads and stores are replaced, by the registers and
shared arrays that `passes/loops/residence.py` has chosen.

XLA counterpart: none.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from xlapy.codegen.elemental import Emission, Emitter
from xlapy.codegen.schedules import emit_task
from xlapy.codegen.source import fitting_index_type, parameter_line, wrap_task
from xlapy.codegen.writer import Names, Scope
from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.graph import Instruction
from xlapy.indexing import Constraint, Expression, Index, simplify, variable, within
from xlapy.passes.fusion.accesses import Accesses, Write
from xlapy.passes.fusion.plans import Plan, ceil_div
from xlapy.passes.fusion.reads import Guard, Step, guard, lanes_of, locate
from xlapy.passes.loop_state import position
from xlapy.passes.loops.residence import Home, Residence, Source
from xlapy.program import Kernel

NEW, OLD = variable("new_half", 2), variable("old_half", 2)


def emit_device_loop(x: Instruction, device: DeviceDescription) -> Kernel:
    """Its parameters are the state, less the stacks, and then all that the loop changes."""
    return fitting_index_type(lambda index_type: _DeviceLoop(x, index_type).kernel(device), device)


class _DeviceLoop:
    def __init__(self, x: Instruction, index_type: ElementType) -> None:
        op = x.op
        assert isinstance(op, ops.While)
        self.residence = residence = Residence(op.body, op.grid)
        self.grid, self.names, self.index_type = residence.grid, Names(), index_type
        self.name, self.state = self.names(x.name), op.body.root.operands
        self.trips, start = op.trip_count or 1, x.operands[0]
        given = start.operands if isinstance(start.op, ops.Tuple) else self.state
        self.inputs = {
            n: self.names(y.name) for n, y in enumerate(given) if n not in residence.stacks.values()
        }
        self.outputs = {
            n: self.names(f"out_{given[n].name}")
            for n, y in enumerate(self.state)
            if position(y) != n
        }
        self.shared = {home: self.names(f"{home.name}_shared") for home in residence.shared}
        self.carried = {
            home: [self.names(f"last_{home.name}") for _ in home.writes]
            for home in residence.homes.values()
            if home.position is not None
        }
        self.values: dict[Home, list[str]] = {}  # What this turn has made, for each write.
        self.file = Emitter({}, index_type, self.names)  # It collects the helper functions.
        self.before, self.turn = Scope(), Scope()

    def kernel(self, device: DeviceDescription) -> Kernel:
        grid, residence, before, turn = self.grid, self.residence, self.before, self.turn
        before.add("own_block, own_thread, new_half = block, thread, s32(0)")
        before.add(f"cluster, rank = block // {grid.cluster}, block % {grid.cluster}")
        self._fill_shared()
        before.comment("Each phase loads what it keeps in registers.")
        turn.add("old_half, new_half = new_half, new_half ^ 1")
        for number in range(len(residence.phases) + 1):
            if number in residence.barriers:
                self._barrier(number)
            if number < len(residence.phases):
                self._phase(number)
        turn.comment("Pass the state on.")
        for home, registers in self.carried.items():
            turn.add(f"{', '.join(registers)} = {', '.join(self.values[home])}")
        after = Scope()
        after.comment("Store the final state.")
        for home, registers in self.carried.items():
            assert home.position is not None
            with self._as_in(home.plan, after) as own:
                for write, register in zip(home.writes, registers, strict=True):
                    where, buffer = self._once_only(home.plan, write), self.outputs[home.position]
                    own.code.top.add(
                        own.addressing.access("store", buffer, write.offset, where, register)
                    )
        after.lines += ["sync_cluster()"] * self._has_meetings
        (goes_on,) = next(r for h, r in self.carried.items() if h.position == len(self.state) - 1)
        turn.header = f"while {goes_on}:"
        task = list(Scope("", [*before.lines, "", turn, *after.lines]).render())
        parameters = [
            parameter_line(buffer, kind, self.state[n])
            for kind, buffers in (("Preloaded", self.inputs), ("Output", self.outputs))
            for n, buffer in buffers.items()
        ]
        kernel = Kernel(self.name, "", grid.blocks, grid.threads, self.trips * grid.seconds)
        kernel = replace(kernel, resident=1, cluster=grid.cluster)
        title = f"A loop of {len(residence.phases)} phases"
        return wrap_task(kernel, title, parameters, task, self.file, device)

    @property
    def _has_meetings(self) -> bool:
        return any(map(self.residence.is_meeting, self.residence.barriers))

    @contextmanager
    def _as_in(self, plan: Plan, scope: Scope, early: Scope | None = None) -> Iterator[Emitter]:
        """An emitter whose `block`, `thread` and lanes are those of a phase."""
        emitter = Emitter({}, self.index_type, self.names)
        emitter.functions = self.file.functions
        yield emitter
        block = emitter.addressing.spell(self.residence.block_of(plan))
        thread = "own_thread" + f" % {plan.threads}" * (plan.threads < self.grid.threads)
        code, header = emitter.code, emitter.addressing.lane_definitions()
        header += [f"block = {block}"] * (plan.blocks > 1) + [f"thread = {thread}"] * (
            plan.threads > 1
        )
        for target, lines in (early, code.preamble.lines), (scope, code.top.lines):
            if target and lines:
                target.lines += [*header, *lines]

    def _once_a_block(self, plan: Plan, write: Write) -> Guard:
        """Leaves out the threads that only repeat a phase."""
        own = variable("own_thread", self.grid.threads)
        return guard([*write.where, within(own, plan.threads)])

    def _once_only(self, plan: Plan, write: Write) -> Guard:
        """Leaves out the blocks that repeat it, too."""
        copy = variable("own_block", self.grid.blocks) % (self.grid.blocks // plan.blocks)
        return guard([*self._once_a_block(plan, write), within(copy, 1)])

    def _place(self, home: Home, plan: Plan, offset: Expression, half: Expression) -> Expression:
        return self.residence.place(home, plan, offset) + half * home.half

    def _fill_shared(self) -> None:
        grid, before = self.grid, self.before
        code, access = self.file.code, self.file.addressing.access
        for home, shared in self.shared.items():
            before.add(f"{shared} = shared_array({home.stored_type}, {2 * home.half})")
            if home.position is None or not any(is_old for _, is_old in home.readers):
                continue
            step = Step("step", ceil_div(home.part, grid.threads))
            place = simplify(step * grid.threads + variable("thread", grid.threads))
            offset = simplify(self.residence.first(home) + place)
            where = guard([within(place, home.part), within(offset, home.shape.size)])
            with code.loop(step, code.top) as body:
                value = access("load", self.inputs[home.position], offset, where)
                body.add(access("store", shared, place, where, f"{home.stored_type}({value})"))
        before.lines += code.top.lines
        if self._has_meetings:
            before.add(f"mail, meeting = mailbox({grid.cluster}), s32(0)")
        elif code.top.lines:
            before.add("cuda.syncthreads()")

    def _phase(self, number: int) -> None:
        phase = self.residence.phases[number]
        accesses, plan = phase.accesses, phase.accesses.plan
        made = [home for home in self.residence.homes.values() if home.phase == number]
        self.turn.comment(f"Phase {phase.fusion.name}.")
        with self._as_in(plan, self.turn, self.before) as emitter:
            code, addressing = emitter.code, emitter.addressing
            buffers = self.outputs | self.inputs
            emitter.buffers = {x: buffers[n] for x, n in phase.positions.items()}
            emitter.early = set(phase.positions)
            for x, source in phase.sources.items():
                emitter.overrides[x] = partial(self._on_chip, emitter, accesses, source)
            stores = [replace(w, where=self._once_only(plan, w)) for w in accesses.writes]
            stack = self.residence.stacks.get(phase.fusion)
            outputs = {} if stack is None else {accesses.region.outputs[0]: self.outputs[stack]}
            emit_task(emitter, replace(accesses, writes=stores if outputs else []), outputs)
            for home in made:
                self.values[home] = [self._result(emitter, home, write) for write in home.writes]
                for write, register in zip(home.writes, self.carried.get(home, ()), strict=False):
                    assert home.position is not None
                    with code.ahead() as scope:
                        at = locate(write.index, home.shape.dims)
                        first = addressing.access("load", self.inputs[home.position], *at)
                        scope.add(f"{register} = {_whole(emitter, first, write.index)}")

    @staticmethod
    def _result(emitter: Emitter, home: Home, write: Write) -> str:
        (value,) = emitter.run(emitter.values(write.values))
        return emitter.code.let(
            emitter.code.top, f"new_{home.name}", _whole(emitter, value, write.index)
        )

    def _on_chip(
        self,
        emitter: Emitter,
        accesses: Accesses,
        source: Source,
        x: Instruction,
        index: Index,
        scope: Scope,
    ) -> Emission:
        yield from ()
        home, is_old = source
        if (number := home.register(index, x.array)) is not None:
            return [(self.carried if is_old else self.values)[home][number]]
        offset, where = locate(index, x.array.dims)[0], accesses.needed_where(x, index)
        place = self._place(home, accesses.plan, offset, OLD if is_old else NEW)
        text = emitter.addressing.access("load", self.shared[home], place, where)
        text = text if home.stored_type is x.array.dtype else f"{x.array.dtype}({text})"
        return [emitter.code.let(scope, f"{home.name}_tile", text)]

    def _barrier(self, number: int) -> None:
        homes, turn, blocks = self.residence.barriers[number], self.turn, self.grid.cluster
        turn.comment("Hand over what other threads will read.")
        for home in homes:
            with self._as_in(home.plan, turn) as emitter:
                self._hand_over(emitter, home)
        if not self.residence.is_meeting(number):
            turn.add("cuda.syncthreads()")
            return
        sizes = np.zeros(blocks, int)
        for home in homes:
            sizes += sum(send.elements for send in home.sends) * home.stored_type.bits // 8
        usual = int(np.median(sizes))
        odd = [
            f" + s32(rank == {n}) * {size - usual}" for n, size in enumerate(sizes) if size != usual
        ]
        turn.add(f"meeting = meet(mail, meeting, {blocks}, {usual}{''.join(odd)})")

    def _hand_over(self, emitter: Emitter, home: Home) -> None:
        top, access, shared = emitter.code.top, emitter.addressing.access, self.shared[home]
        for number, (write, value) in enumerate(zip(home.writes, self.values[home], strict=True)):
            place = self._place(home, home.plan, write.offset, NEW)
            where = self._once_a_block(home.plan, write)
            value = (
                value if home.stored_type is home.shape.dtype else f"{home.stored_type}({value})"
            )
            own = (send for send in home.sends if send.write == number)
            for threads, sends in itertools.groupby(own, lambda send: send.threads):
                sending = guard([*where, Constraint(home.plan.thread, threads)])
                distances, scope = [send.distance for send in sends], top
                if (count := len(distances)) > 2 and distances[-1] - distances[0] == count - 1:
                    scope = Scope(f"for distance in range({distances[0]}, {distances[-1] + 1}):")
                for distance in distances if scope is top else ["distance"]:
                    to = f"(rank + {distance}) % {self.grid.cluster}"
                    scope.add(access("send", shared, place, sending, "mail", "meeting", to, value))
                top.lines += [scope] * (scope is not top)
            top.add(access("store", shared, place, where, value))


def _whole(emitter: Emitter, value: str, index: Index) -> str:
    """With all the lanes of its index, since a variable must keep its type from turn to turn."""
    lanes = lanes_of(index)
    return f"broadcast({value}, {emitter.addressing.spell(lanes)})" if lanes.terms else value
