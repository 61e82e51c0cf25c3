"""Lets the stages of a pipeline work on one microbatch while its neighbours are on their way.

A permute in a loop makes each stage wait, in every turn, until what it sent has been taken.

    y = stage(x)                      r = recv()                  the next microbatch may arrive,
    x = collective-permute(y)   ->    y = stage(x)                and the last one leave, meanwhile
                                      send-done(send(y))
                                      x = recv-done(r)

The receive needs nothing, so it is posted first. A send leaves from a symmetric buffer, so its
done waits for nothing: only the next send does, one microbatch later. Each pair of ranks has a lane
of its own, so a ring cannot deadlock, and need not be cut into a forward and a backward edge.

XLA counterpart: CollectivePermuteDecomposer, and the P2P pipeliner.
"""

import itertools

from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops import collective
from xlapy.hlo.ops.collective import CollectivePermute, PointToPoint, under_way
from xlapy.hlo.shape import AnyShape, TupleShape
from xlapy.passes.collectives.channels import with_pairs
from xlapy.passes.collectives.legalize import collectives_of
from xlapy.passes.collectives.ordering import after


def decompose_permutes(module: Module) -> None:
    found = [x.op for x in module.instructions()] if module.ranks else []
    bodies = {op.body for op in found if isinstance(op, ops.While)}
    taken = [op.channel or 0 for op in found if isinstance(op, PointToPoint)]
    channels = itertools.count(max(taken, default=0) + 1)
    for x, op in collectives_of(module):
        if isinstance(op, CollectivePermute) and op.groups and x.parent in bodies:
            x.parent.replace(x, _decomposed(x, op, next(channels)))


def _decomposed(x: Instruction, op: CollectivePermute, channel: int) -> Instruction:
    def add(kind: type[PointToPoint], shape: AnyShape, *operands: Instruction) -> Instruction:
        return with_pairs(x.parent.add(kind(shape, channel=channel), *operands), op.groups)

    token = x.parent.add(ops.AfterAll())
    receiving = add(collective.Recv, under_way(x.shape), token)
    sending = add(collective.Send, under_way(x.shape), x.operands[0], after(receiving, token))
    sent = add(collective.SendDone, token.shape, sending)
    received = add(collective.RecvDone, TupleShape((x.shape, token.shape)), after(sent, receiving))
    return builder.elements(received)[0]
