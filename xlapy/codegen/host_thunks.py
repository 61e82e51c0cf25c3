"""The thunks of the steps that the host runs: collectives, sends, receives and callbacks.

XLA counterpart: ThunkEmitter::EmitCollectiveThunk and EmitCustomCall.
"""

import hashlib
import textwrap
from collections.abc import Iterator

from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.callback import Callback
from xlapy.hlo.ops.collective import Done, Recv, RecvDone, Reducing, Send, Start
from xlapy.hlo.ops.reduction import simple_combiner
from xlapy.hlo.shape import TupleShape, leaves
from xlapy.program import (
    CallbackThunk,
    DoneThunk,
    Exchange,
    HostThunk,
    SequentialThunk,
    Slice,
    StartThunk,
    Team,
    on_host,
)


def team_of(module: Module, thunk: SequentialThunk | None) -> Team | None:
    """Options can change what one module exchanges, so the fingerprint covers both."""
    if not module.ranks:
        return None
    exchanges = thunk and [x.exchange for x in on_host(thunk) if isinstance(x, StartThunk)]
    digest = hashlib.sha256(repr((fingerprint(module), exchanges)).encode())
    parameters = TupleShape(tuple(x.shape for x in module.entry.parameters))
    name = textwrap.shorten(f"{module.name}{parameters}", 120, placeholder=" ...)")
    return Team(module.ranks, name, digest.hexdigest())


def host_thunks(x: Instruction, inputs: list[Slice], outputs: list[Slice]) -> Iterator[HostThunk]:
    """A token needs none. Nor does the end of a send, which has left from a copy."""
    match x.op:
        case Callback():
            shapes = tuple(y.array.with_dims(y.array.dims) for y in x.operands)
            yield CallbackThunk(x.name, x.op.evaluate, shapes, tuple(inputs), tuple(outputs))
        case Start() | Send() | Recv():
            yield StartThunk(x.name, _exchange(x), inputs[0])
        case Done():
            yield DoneThunk(x.name, _exchange(x.operands[0]), outputs[0])
        case RecvDone():
            yield DoneThunk(x.name, _exchange(x), outputs[0])


def _exchange(x: Instruction) -> Exchange:
    if isinstance(x.op, Send | Recv | RecvDone):
        shape, kind = leaves(x.shape)[0], x.op.opcode.removesuffix("-done")
        return Exchange(kind, x.op.pairs, shape, shape, channel=x.op.channel or 0)
    assert isinstance(x.op, Start)
    op = x.op.synchronous
    reduction = simple_combiner(op.combiner) if isinstance(op, Reducing) else None
    return Exchange(op.opcode, op.groups, x.operands[0].array, leaves(op.shape)[0], reduction)
