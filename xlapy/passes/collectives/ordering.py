"""Chains instructions by a token, so that their order is plain data flow which every pass keeps.

    a = print(x)              a = print(after(token, x));  token = after(a, token)
    b = print(x)      ->      b = print(after(token, x));  token = after(b, token)
    ROOT y                    ROOT after(token, y)

`after` is an optimisation barrier, which costs nothing when the program runs. A loop carries the
token in its state, and a call is inlined.

XLA counterpart: the tokens that JAX threads through ordered effects, and control dependencies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from xlapy.errors import UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.callback import Callback
from xlapy.hlo.ops.collective import Communication, PointToPoint

Order = Callable[[Computation], Iterable[Instruction]]
Special = Callable[[Instruction, list[Instruction]], Instruction | None]


def after(earlier: Instruction, x: Instruction) -> Instruction:
    """The value of `x`, which cannot be read before `earlier` has run."""
    both = builder.make(ops.OptimizationBarrier(), builder.make(ops.Tuple(), earlier, x))
    return builder.make(ops.GetTupleElement(1), both)


def transcribe(
    old: Computation,
    new: Computation,
    arguments: Sequence[Instruction],
    special: Special,
    order: Order = Computation.instructions,
) -> Instruction:
    """Like `inline`, but with unread instructions too, and `special` may make any in its way."""
    values = dict(zip(old.parameters, arguments, strict=True))
    for x in order(old):
        if x not in values:
            operands = [values[y] for y in x.operands]
            with new.originating(x.origin):
                if (made := special(x, operands)) is None:
                    made = new.add_copy(x, *operands)
                    made.shape = x.shape  # With its layout.
            values[x] = made
    return values[old.root]


def twin_of(old: Computation) -> Computation:
    """A computation with the same parameters, and nothing else yet."""
    new = Computation(old.name)
    new.parameters = [new.add_copy(x) for x in old.parameters]
    return new


def order_effects(module: Module) -> None:
    """In the order of the text. Collectives keep their places among sends, which they may await."""
    if module.holding(_has_effect):
        kinds = Communication if module.holding(lambda op: isinstance(op, PointToPoint)) else ()
        chain(module, lambda op: op.has_effect or isinstance(op, kinds), Computation.instructions)


def inline_effects(
    old: Computation, arguments: Sequence[Instruction], token: Instruction
) -> tuple[Instruction, Instruction]:
    """Inlines `old` so that its effects follow a token. Returns its root, and the next token."""
    holders = Module(old.name, old).holding(_has_effect)
    return _Chain(_has_effect, holders, Computation.instructions).copy(old, arguments, token)


def _has_effect(op: ops.Op) -> bool:
    return op.has_effect


def chain(module: Module, is_link: Callable[[ops.Op], bool], order: Order) -> None:
    if holders := module.holding(is_link):
        module.entry = _Chain(is_link, holders, order).closed(module.entry)


class _Chain:
    def __init__(
        self, is_link: Callable[[ops.Op], bool], holders: set[Computation], order: Order
    ) -> None:
        self.is_link, self.holders, self.order = is_link, holders, order

    def closed(self, old: Computation) -> Computation:
        """The computation with a chain of its own, which ends in its root."""
        if old not in self.holders:
            return old
        new = twin_of(old)
        root, token = self.copy(old, new.parameters, new.add(ops.Constant.of(False)))
        new.root = after(token, root)
        return new

    def copy(
        self, old: Computation, arguments: Sequence[Instruction], token: Instruction
    ) -> tuple[Instruction, Instruction]:
        """Inlines `old` beside the token. Returns its root, and the token after its last link."""

        def link(x: Instruction, operands: list[Instruction]) -> Instruction | None:
            nonlocal token
            holds_links = not self.holders.isdisjoint(x.op.computations)
            if holds_links and isinstance(x.op, ops.Call):
                result, token = self.copy(x.op.callee, operands, token)
            elif holds_links and isinstance(x.op, ops.While):
                result, token = self.loop(x, x.op, operands[0], token)
            elif holds_links or self.is_link(x.op):
                result = self.step(x, operands, token)
                token = after(result, token)
            else:
                return None
            return result

        root = transcribe(old, token.parent, arguments, link, self.order)
        return root, token

    def step(self, x: Instruction, operands: list[Instruction], token: Instruction) -> Instruction:
        op = x.op
        if isinstance(op, Callback) and not operands:
            op, operands = replace(op, function=partial(_without_first, op.function)), [token]
        elif not self.is_link(op) and not isinstance(op, ops.Conditional):
            raise UnsupportedError(f"{x.where}: a {op.opcode} cannot hold collectives or callbacks")
        first = after(token, operands[0])
        return token.parent.add_copy(x, first, *operands[1:], op=op.map_computations(self.closed))

    def loop(
        self, x: Instruction, op: ops.While, state: Instruction, token: Instruction
    ) -> tuple[Instruction, Instruction]:
        def unpacked(carried: Instruction) -> tuple[Instruction, Instruction]:
            *arrays, token = builder.elements(carried)
            return builder.unflatten(carried.parent, x.shape, arrays), token

        def condition(carried: Instruction) -> Instruction:
            state, token = unpacked(carried)
            holds, last = self.copy(op.condition, [state], token)
            return holds if last is token else after(last, holds)

        def body(carried: Instruction) -> list[Instruction]:
            state, token = unpacked(carried)
            state, token = self.copy(op.body, [state], token)
            return [*builder.flatten(state), token]

        start = builder.make(ops.Tuple(), *builder.flatten(state), token)
        threaded = ops.While(
            builder.build(op.condition.name, [start.shape], condition),
            builder.build(op.body.name, [start.shape], body),
        )
        return unpacked(token.parent.add_copy(x, start, op=threaded))


def _without_first(function: Callable[[], Sequence[object]], _: object) -> Sequence[object]:
    return function()
