"""Matches each send with its receive, and each done with its start.

XLA counterpart: the channel checks of HloVerifier, and GetP2PConfigForSendRecv.
"""

import re
from collections import defaultdict
from dataclasses import replace

from xlapy.errors import ShapeError, UnsupportedError
from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import require
from xlapy.hlo.ops.collective import PointToPoint, Recv, Send, carried, require_pairs
from xlapy.hlo.replica_groups import GROUPS, Groups
from xlapy.hlo.shape import Shape

PAIRS = "_xla_send_recv_source_target_pairs"


def match_channels(found: list[Instruction]) -> None:
    """Gives each send, receive and done its pairs. A done takes those of its start."""
    starts: dict[tuple[int, Groups], set[tuple[type, Shape]]] = defaultdict(set)
    for x in sorted(found, key=lambda x: not isinstance(x.op, Send | Recv)):
        op = x.op
        assert isinstance(op, PointToPoint)
        channel, where = op.channel or 0, f"{x.where}: {op.opcode}"
        shape = carried(x.shape if isinstance(op, Send | Recv) else x.operands[0].shape)
        if op.is_host_transfer or shape.dtype.kind == "complex":
            raise UnsupportedError(f"{where} takes neither complex numbers nor the host as a peer")
        if isinstance(op, Send | Recv):
            pairs = op.pairs or _declared_pairs(x, where)
            starts[channel, pairs].add((type(op), shape))
        elif isinstance((start := _source(x.operands[0])).op, Send | Recv):
            channel, pairs = start.op.channel or 0, start.op.pairs
        else:
            known = [pairs for own, pairs in starts if own == channel]
            require(len(known) == 1, f"{where} needs a channel_id that only its start has")
            (pairs,) = known
        x.op = replace(op, channel=channel, pairs=pairs)
    for (channel, _), ends in starts.items():
        kinds, shapes = map(set, zip(*ends, strict=True))
        problem = f"channel {channel} needs a send and a recv, with one shape and the same pairs"
        require(len(kinds) == 2 and len(shapes) == 1, problem)


def _source(x: Instruction) -> Instruction:
    """Looks through `after`."""
    while isinstance(x.op, ops.GetTupleElement):
        (barrier,) = x.operands
        is_after = isinstance(barrier.op, ops.OptimizationBarrier)
        if not is_after or not isinstance(barrier.operands[0].op, ops.Tuple):
            break
        x = barrier.operands[0].operands[x.op.index]
    return x


def _declared_pairs(x: Instruction, where: str) -> Groups:
    text = x.annotations.get("frontend_attributes", "")
    found = re.search(rf'{PAIRS}\s*=\s*"?(\{{(\s*\{{[^{{}}]*\}}\s*,?)*\s*\}})', text)
    try:
        pairs: Groups = GROUPS.parse(found[1] if found else "")
        require_pairs(pairs)
    except (ValueError, ShapeError):
        example = f"frontend_attributes={{{PAIRS}={{{{0,1}}}}}}"
        raise ShapeError(f"{where} needs pairs of distinct ends, as in {example}") from None
    return pairs


def with_pairs(x: Instruction, pairs: Groups) -> Instruction:
    """Sets the pairs of a send, a receive or a done, and writes them where the text has them."""
    assert isinstance(x.op, PointToPoint)
    x.op = replace(x.op, pairs=pairs)
    x.annotations["frontend_attributes"] = f"{{{PAIRS}={GROUPS.format(pairs)}}}"
    return x
