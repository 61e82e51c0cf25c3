"""Copies a computation, and notes for each step how a cotangent goes back through it.

    y = sine(x)           x̄ += ȳ * cosine(x)
    z = multiply(y, w)    ȳ += z̄ * w;  w̄ += z̄ * y

A cotangent of `None` is a zero that is never built. What the way back needs is read from the copy,
so nothing is saved by hand: it is only another user of an instruction. The exception is a loop,
which stacks the part of each step's state that its gradient reads, and then runs backwards.

JAX counterpart: ad.linearize and ad.backward_pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xlapy.frontend import graphs
from xlapy.frontend.autodiff.rules import Cotangents, accumulate, equivalent, pull_back
from xlapy.frontend.context import refusal
from xlapy.frontend.effects import refuse_effects, silenced
from xlapy.frontend.graphs import Arrays
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.collective import Send
from xlapy.hlo.shape import Shape

Pullback = Callable[[Cotangents], Cotangents]  # From those of the results to those of the operands.

_STEPWISE = "floor", "ceil", "round-nearest-even", "round-nearest-afz", "sign"


@dataclass(eq=False)
class Variable:
    value: Instruction
    is_active: bool  # Whether it depends smoothly on an argument that is differentiated.
    cotangent: Instruction | None = None

    def add(self, cotangent: Instruction | None) -> None:
        if cotangent is not None and self.is_active:
            self.cotangent = accumulate(self.cotangent, cotangent) if self.cotangent else cotangent


def _is_smooth(x: Instruction, result: Shape) -> bool:
    is_flat = graphs.is_detached(x) or isinstance(x.op, ops.BitcastConvert)
    is_flat |= x.op.opcode in _STEPWISE and result.dtype.is_float
    return result.dtype.real_type.is_float and not is_flat


def linearize(
    target: Computation,
    computation: Computation,
    arguments: Sequence[Instruction],
    active: Sequence[bool],
) -> tuple[Arrays, Pullback]:
    """The results of `computation`, built in `target`, and their pullback, to be called once."""
    tape: list[tuple[Instruction, list[Variable], list[Variable], Pullback]] = []

    def record(x: Instruction, operands: list[Variable]) -> list[Variable]:
        values, given = [y.value for y in operands], [y.is_active for y in operands]
        flags = graphs.dependence(x, given, _is_smooth)
        if not any(flags):
            return [Variable(y, False) for y in graphs.emit(target, x, values)]
        with target.originating(x.origin):
            arrays, back = _step(target, x, values, flags if isinstance(x.op, ops.While) else given)
        tape.append((x, operands, results := list(map(Variable, arrays, flags)), back))
        return results

    def pullback(cotangents: Cotangents) -> Cotangents:
        for result, cotangent in zip(outputs, cotangents, strict=True):
            result.add(cotangent)
        for x, operands, results, back in reversed(tape):
            if any(found := [y.cotangent for y in results]):
                with target.originating(x.origin):
                    for operand, cotangent in zip(operands, back(found), strict=False):
                        operand.add(cotangent)
        return [x.cotangent for x in inputs]

    inputs = list(map(Variable, arguments, active))
    outputs = graphs.replay(computation, inputs, record)
    return [x.value for x in outputs], pullback


def dense(cotangents: Cotangents, likes: Sequence[Instruction]) -> Arrays:
    return [x or graphs.zeros(like, like.array) for x, like in zip(cotangents, likes, strict=True)]


def _step(
    target: Computation, x: Instruction, operands: Arrays, active: list[bool]
) -> tuple[Arrays, Pullback]:
    if isinstance(x.op, ops.While):
        return _loop(x, x.op, operands, active)
    if isinstance(x.op, Send):
        raise refusal(f"grad cannot follow the send in {x.where}.", "Use a collective-permute.")
    results = graphs.emit(target, x, operands)
    if isinstance(x.op, ops.OptimizationBarrier | ops.AddDependency):
        return results, lambda cotangents: cotangents
    if isinstance(x.op, ops.Conditional):
        return results, partial(_conditional, x, operands, active)
    copy = results[0] if isinstance(x.shape, Shape) else results[0].operands[0]
    return (
        results,
        lambda cotangents: pull_back(copy, cotangents) or _expanded(copy, active, cotangents),
    )


def _expanded(x: Instruction, active: list[bool], cotangents: Cotangents) -> Cotangents:
    """An op without a rule is differentiated as the simpler ops that mean the same."""

    def expand(*operands: Instruction) -> Instruction:
        if (same := equivalent(builder.make(x.op, *operands))) is None:
            advice = "Wrap its operands in xlapy.stop_gradient if no gradient should pass."
            raise refusal(f"grad has no rule for this {x.op.opcode}, from {x.where}.", advice)
        return same

    simpler = builder.build(x.op.opcode, [y.shape for y in x.operands], expand)
    return linearize(x.parent, simpler, x.operands, active)[1](cotangents)


def _conditional(
    x: Instruction, operands: Arrays, active: list[bool], cotangents: Cotangents
) -> Cotangents:
    """The branch that was taken runs again, forwards and then backwards."""
    seeds = [y for y in cotangents if y]
    live = [n for n, flag in enumerate(active) if flag]

    def backward(
        branch: Computation, own: list[int], target: Computation, *values: Instruction
    ) -> Arrays:
        _, pullback = linearize(target, branch, values[: len(own)], [active[n] for n in own])
        given = iter(values[len(own) :])
        found = dict(zip(own, pullback([y and next(given) for y in cotangents]), strict=True))
        return [found.get(n) or graphs.zeros(values[-1], operands[n].array) for n in live]

    shares = graphs.by_branch(x, list(range(len(operands))))
    branches = [
        (partial(backward, silenced(c), own), [operands[n] for n in own] + seeds)
        for c, own in shares
    ]
    results = graphs.switch(operands[0], branches)
    for branch in results[0].operands[0].op.computations if results else ():
        refuse_effects(branch, "a branch whose gradient needs its result")
    return _placed(results, active)


def _placed(values: Sequence[Instruction], flags: Sequence[bool]) -> Cotangents:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def _chosen(values: Sequence[Instruction], flags: Sequence[bool]) -> Arrays:
    return [x for x, flag in zip(values, flags, strict=True) if flag]


def _loop(
    x: Instruction, op: ops.While, state: Arrays, active: list[bool]
) -> tuple[Arrays, Pullback]:
    def flat(computation: Computation, *values: Instruction) -> Arrays:
        return graphs.inline(values[0].parent, computation, values)

    results = graphs.loop(
        lambda *values: flat(op.condition, *values)[0], partial(flat, op.body), state
    )
    count = graphs.steps_of(results)

    def refuse(_: Cotangents) -> Cotangents:
        raise refusal(
            f"grad cannot go back through {x.where}, whose number of steps depends on data.",
            "Use scan with the most steps that it may need, and cond to skip the rest.",
        )

    if count is None:
        return results, refuse
    if not count:
        return state, lambda cotangents: cotangents
    step = builder.build("step", [y.shape for y in state], partial(flat, op.body))
    return CountedLoop(step, count, active).forward(state)


class CountedLoop:
    """Runs `step` on flat arrays `count` times, keeping what the way back reads."""

    def __init__(self, step: Computation, count: int, active: list[bool]) -> None:
        self.step, self.count, self.active = step, count, active
        shapes = [x.shape for x in (*step.parameters, *_chosen(step.parameters, active))]
        self.back = builder.build("step_back", shapes, self._step_back)
        refuse_effects(self.back, "a loop whose gradient needs its result")
        read = set(self.back.post_order())
        self.is_read = [x in read for x in self.back.parameters[: len(active)]]
        self.strides = list(map(_stride, step.parameters, step.root.operands))
        self.is_stacked = [r and s is None for r, s in zip(self.is_read, self.strides, strict=True)]

    def _step_back(self, *values: Instruction) -> Arrays:
        state, cotangents = values[: len(self.active)], values[len(self.active) :]
        _, pullback = linearize(state[0].parent, silenced(self.step), state, self.active)
        return _chosen(dense(pullback(_placed(cotangents, self.active)), state), self.active)

    def forward(self, start: Arrays) -> tuple[Arrays, Pullback]:
        def turn(i: Instruction, *values: Instruction) -> Arrays:
            state, stacks = values[: len(start)], values[len(start) :]
            kept = zip(stacks, _chosen(state, self.is_stacked), strict=True)
            return graphs.inline(i.parent, self.step, state) + [
                builder.put(s, 0, i, y) for s, y in kept
            ]

        empty = (
            graphs.zeros(y, y.array.with_dims((self.count, *y.array.dims)))
            for y in _chosen(start, self.is_stacked)
        )
        values = builder.repeat("forward", self.count, turn, *start, *empty)
        saved = [
            stack or y
            for stack, y in zip(_placed(values[len(start) :], self.is_stacked), start, strict=True)
        ]
        return values[: len(start)], partial(self._backward, start, _chosen(saved, self.is_read))

    def _backward(self, start: Arrays, saved: Arrays, cotangents: Cotangents) -> Cotangents:
        def turn(done: Instruction, *values: Instruction) -> Arrays:
            sources, i = values[: len(saved)], self.count - 1 - done
            pairs = zip(_placed(sources, self.is_read), self.strides, start, strict=True)
            state = [
                _at_step(y, stride, i) if y else graphs.zeros(i, like.array)
                for y, stride, like in pairs
            ]
            return [*sources, *graphs.inline(i.parent, self.back, [*state, *values[len(saved) :]])]

        seeds = _chosen(dense(cotangents, start), self.active)
        return _placed(
            builder.repeat("backward", self.count, turn, *saved, *seeds)[len(saved) :], self.active
        )


def _stride(old: Instruction, new: Instruction) -> int | None:
    """By how much a step changes a counter, or 0 for what it leaves alone. These need no stack."""
    if new is old:
        return 0
    if new.op.opcode == "add" and new.operands[0] is old and old.array.dtype.is_integer:
        stride = builder.constant_value(new.operands[1])
        return None if stride is None else int(stride)
    return None


def _at_step(saved: Instruction, stride: int | None, i: Instruction) -> Instruction:
    if stride is None:
        return builder.take(saved, 0, i)
    return saved + builder.convert(i, saved.array.dtype) * stride if stride else saved
