"""Ops that several ranks run together, each on its own operand.

    rank 0 has [a, b]      all-reduce       all-gather      reduce-scatter    all-to-all
    rank 1 has [c, d]      [a+c, b+d]       [a, b, c, d]    [a+c], [b+d]      [a, c], [b, d]

A meaning here is NumPy on the operands of a whole group, which `PEERS` fetches. It is that of an op
as `passes/collectives/spellings.py` leaves it: with one operand, and with groups that list ranks.

XLA counterpart: HloCollectiveInstruction and HloChannelInstruction.
"""

from __future__ import annotations

import itertools
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.hlo import interpreter
from xlapy.hlo.attributes import AXIS, BOOLEAN, COMPUTATION, INTEGER
from xlapy.hlo.element_type import TOKEN, U32
from xlapy.hlo.ops.base import (
    Array,
    Op,
    attribute,
    declared,
    require,
    require_axes,
    require_signature,
)
from xlapy.hlo.ops.control import Structural
from xlapy.hlo.replica_groups import GROUPS, MAX_RANKS, Groups
from xlapy.hlo.shape import AnyShape, Shape, TupleShape, leaves, unflatten

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation


class Peers(Protocol):
    """How the interpreter reaches the other ranks. Messages on a channel keep their order."""

    rank: int

    def send(self, value: Array, target: int, channel: int | None) -> None: ...
    def receive(self, source: int, channel: int | None) -> Array: ...


PEERS = ContextVar[Peers]("peers")


def _peers() -> Peers:
    if (peers := PEERS.get(None)) is None:
        raise UnsupportedError("only a compiled program can reach the other ranks")
    return peers


@dataclass(frozen=True)
class ReplicaId(Op, opcode="replica-id"):
    def infer(self) -> Shape:
        return Shape(U32, ())

    def evaluate(self) -> Any:
        return np.uint32(_peers().rank)


@dataclass(frozen=True)
class PartitionId(ReplicaId, opcode="partition-id"):
    pass


@dataclass(frozen=True)
class Communication(Structural):
    """No pass may fold one, or fuse it."""

    shape: AnyShape = declared()
    _: KW_ONLY
    channel: int | None = attribute("channel_id", INTEGER, None)


def zeros(shape: AnyShape) -> list[Array]:
    return [np.zeros(leaf.dims, leaf.dtype.numpy) for leaf in leaves(shape)]


def require_pairs(pairs: Groups) -> None:
    are_ranks = all(len(pair) == 2 and 0 <= min(pair) <= max(pair) < MAX_RANKS for pair in pairs)
    require(are_ranks, "it needs pairs of a source and a target")
    for ends in zip(*pairs, strict=True):
        require(len(set(ends)) == len(ends), "a rank is the source, or the target, of two pairs")


def send(x: Array, pairs: Groups, channel: int | None) -> None:
    peers = _peers()
    for source, target in pairs:
        if source == peers.rank:
            peers.send(x, target, channel)


def receive(shape: AnyShape, pairs: Groups, channel: int | None) -> Array:
    """A rank that is nobody's target gets zeros."""
    peers = _peers()
    sources = [source for source, target in pairs if target == peers.rank]
    return peers.receive(sources[0], channel) if sources else zeros(shape)[0]


@dataclass(frozen=True)
class Collective(Communication):
    groups: Groups = attribute("replica_groups", GROUPS, ())  # None at all means one of everybody.

    hints = ("constrain_layout",)
    # Whether its operand, and its result, hold one part for each member along `axis`.
    parts: ClassVar[tuple[bool, bool]] = False, False

    def infer(self, x: AnyShape, *rest: AnyShape) -> AnyShape:
        operands, results = leaves(TupleShape((x, *rest))), leaves(self.shape)
        require(operands == [x, *rest], "it takes arrays, not tuples")
        require(len(operands) == len(results), "it needs one result for each operand")
        self.require_groups()
        for operand, result in zip(operands, results, strict=True):
            self.require_fit(operand, result)
        return self.shape

    def require_groups(self) -> None:
        ranks = list(itertools.chain(*self.groups))
        are_all = sorted(ranks) == list(range(len(ranks))) and all(self.groups)
        require(are_all, "its groups must list each rank once, from 0")

    def require_fit(self, x: Shape, result: Shape) -> None:
        require(x == result, f"it cannot make {result} of {x}")

    def evaluate(self, x: Array) -> Any:
        peers = _peers()
        (group,) = (group for group in self.groups if peers.rank in group)
        for member in group:
            peers.send(x, member, None)
        return self.combine([peers.receive(n, None) for n in group], group.index(peers.rank))

    def combine(self, operands: list[Array], position: int) -> Array:
        """The result at one position of a group, from the operands of all its members."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Reducing(Collective):
    is_global: bool = attribute("use_global_device_ids", BOOLEAN, False)
    combiner: Computation = attribute("to_apply", COMPUTATION)

    def total(self, operands: list[Array]) -> Array:
        return reduce(lambda a, b: interpreter.evaluate_each(self.combiner, a, b)[0], operands)

    def require_combiner(self, x: Shape) -> None:
        require_signature(self.combiner, [x.with_dims(())] * 2, x.with_dims(()))


def _require_part(part: Shape, whole: Shape, axis: int) -> None:
    require_axes([axis], min(part.rank, whole.rank))
    count = whole.dims[axis] // max(1, part.dims[axis])
    dims = (size * count if n == axis else size for n, size in enumerate(part.dims))
    require(part.with_dims(dims) == whole, f"{part} is not an equal part of {whole}")


@dataclass(frozen=True, kw_only=True)
class AllReduce(Reducing, opcode="all-reduce"):
    def require_fit(self, x: Shape, result: Shape) -> None:
        super().require_fit(x, result)
        self.require_combiner(x)

    def combine(self, operands: list[Array], position: int) -> Array:
        return self.total(operands)


@dataclass(frozen=True, kw_only=True)
class ReduceScatter(Reducing, opcode="reduce-scatter"):
    axis: int = attribute("dimensions", AXIS)

    parts = True, False

    def require_fit(self, x: Shape, result: Shape) -> None:
        _require_part(result, x, self.axis)
        self.require_combiner(x)

    def combine(self, operands: list[Array], position: int) -> Array:
        return np.split(self.total(operands), len(operands), self.axis)[position]


@dataclass(frozen=True, kw_only=True)
class AllGather(Collective, opcode="all-gather"):
    is_global: bool = attribute("use_global_device_ids", BOOLEAN, False)
    axis: int = attribute("dimensions", AXIS)

    parts = False, True

    def require_fit(self, x: Shape, result: Shape) -> None:
        _require_part(x, result, self.axis)

    def combine(self, operands: list[Array], position: int) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True, kw_only=True)
class AllToAll(Collective, opcode="all-to-all"):
    axis: int | None = attribute("dimensions", AXIS, None)  # Without one, each operand is a part.

    parts = True, True

    def require_fit(self, x: Shape, result: Shape) -> None:
        super().require_fit(x, result)
        require_axes([] if self.axis is None else [self.axis], x.rank)

    def combine(self, operands: list[Array], position: int) -> Array:
        assert self.axis is not None
        parts = [np.split(x, len(operands), self.axis)[position] for x in operands]
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class CollectivePermute(Collective, opcode="collective-permute"):
    """Its groups are pairs of a source and a target."""

    groups: Groups = attribute("source_target_pairs", GROUPS, None)

    def require_groups(self) -> None:
        require(self.groups is not None, "it needs the attribute source_target_pairs")
        require_pairs(self.groups)

    def evaluate(self, x: Array) -> Any:
        send(x, self.groups, None)
        return receive(self.shape, self.groups, None)


class Start(Communication):
    """Begins a collective, whose result only its `Done` may read.

    It gives its operands and then that result, save that an all-reduce gives only the result.
    """

    @property
    def synchronous(self) -> Collective:
        kind, shape = type(self).__bases__[1], self.shape
        return kind(**vars(self) | {"shape": shape if kind is AllReduce else _result(shape)})  # type: ignore[no-any-return]

    def infer(self, x: AnyShape, *rest: AnyShape) -> AnyShape:
        self.synchronous.infer(x, *rest)
        if isinstance(self.shape, TupleShape) and not isinstance(self, AllReduce):
            require(leaves(self.shape.elements[0]) == [x, *rest], "it must hand on its operands")
        return self.shape

    def evaluate(self, x: Array) -> Any:
        result = self.synchronous.evaluate(x)
        return result if isinstance(self, AllReduce) else unflatten(self.shape, iter([x, result]))


def _result(started: AnyShape) -> AnyShape:
    elements = started.elements if isinstance(started, TupleShape) else ()
    require(len(elements) > 1, f"{started} is not a tuple of the operands and a result")
    return elements[1]


@dataclass(frozen=True)
class Done(Communication):
    hints = ("calls", "async_execution_thread")

    def infer(self, started: AnyShape) -> AnyShape:
        return started if self.opcode == "all-reduce-done" else _result(started)

    def evaluate(self, started: Any) -> Any:
        return started if self.opcode == "all-reduce-done" else started[1]


@dataclass(frozen=True, kw_only=True)
class AsyncStart(Communication, opcode="async-start"):
    """The long spelling of a start, which calls a computation that holds the op."""

    callee: Computation = attribute("calls", COMPUTATION)

    hints = ("async_execution_thread",)

    def infer(self, *operands: AnyShape) -> AnyShape:
        require_signature(self.callee, operands, _result(self.shape))
        return self.shape


class AsyncDone(Done, opcode="async-done"):
    pass


HALVES: dict[type[Op], tuple[type, type]] = {
    kind: (
        type(f"{kind.__name__}Start", (Start, kind), {}, opcode=f"{kind._opcode}-start"),
        type(f"{kind.__name__}Done", (Done,), {}, opcode=f"{kind._opcode}-done"),
    )
    for kind in (AllReduce, ReduceScatter, AllGather, AllToAll, CollectivePermute)
}


@dataclass(frozen=True)
class PointToPoint(Communication):
    """A send or a receive, or the end of one. Each rank takes its part in the pairs, if any."""

    # The text gives them among the frontend attributes of the start.
    pairs: Groups = ()
    is_host_transfer: bool = attribute("is_host_transfer", BOOLEAN, False)

    @property
    def has_effect(self) -> bool:
        return True


_TOKEN = Shape(TOKEN, ())


def under_way(x: AnyShape) -> TupleShape:
    """What a send or a receive of an array gives to its end."""
    require(isinstance(x, Shape), "it works on arrays, not tuples")
    return TupleShape((x, Shape(U32, ()), _TOKEN))


def carried(started: AnyShape) -> Shape:
    """The inverse of `under_way`."""
    arrays = leaves(started)
    require(arrays and started == under_way(arrays[0]), f"{started} is not (array, u32[], token[])")
    return arrays[0]


class Send(PointToPoint, opcode="send"):
    def infer(self, x: AnyShape, token: AnyShape) -> AnyShape:
        return under_way(x)

    def evaluate(self, x: Array, token: Array) -> Any:
        send(x, self.pairs, self.channel)
        return x, *zeros(self.shape)[1:]


class Recv(PointToPoint, opcode="recv"):
    def infer(self, token: AnyShape) -> AnyShape:
        return under_way(carried(self.shape))

    def evaluate(self, token: Array) -> Any:
        return tuple(zeros(self.shape))


class SendDone(PointToPoint, opcode="send-done"):
    def infer(self, started: AnyShape) -> AnyShape:
        carried(started)
        return _TOKEN

    def evaluate(self, started: Any) -> Any:
        return started[2]


class RecvDone(PointToPoint, opcode="recv-done"):
    def infer(self, started: AnyShape) -> AnyShape:
        return TupleShape((carried(started), _TOKEN))

    def evaluate(self, started: Any) -> Any:
        return receive(leaves(self.shape)[0], self.pairs, self.channel), started[2]
