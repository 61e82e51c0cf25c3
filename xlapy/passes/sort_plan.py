"""Chooses between the two sort schedules, and says what scratch memory each needs.

Merging takes any comparator, but makes a pass over memory for each doubling of the runs. A radix
sort makes a pass for each byte of the key, so it wins on long rows. It needs a comparator of the
form `key(a) < key(b)`, as those of `jnp.sort` and `jnp.argsort` are.

XLA counterpart: SortRewriter, which hands such sorts to CUB.
"""

from __future__ import annotations

from typing import NamedTuple

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import PRED, S32, integer_type
from xlapy.hlo.fingerprint import fingerprint
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.shape import Shape
from xlapy.passes.expanders.sorting import total_order
from xlapy.passes.fusion.plans import ceil_div

DIGITS = 256
TILE = 4096  # Elements that one block ranks.
LENGTH_PER_KEY_BIT = 2048  # A row is long from this many elements for each bit of its key.


class RadixPlan(NamedTuple):
    operand: int  # The one that is compared.
    key: Computation  # From one of its elements to an unsigned integer.
    counts: Shape  # For each row and digit, a count for each tile.


def plan_radix_sort(x: Instruction, device: DeviceDescription) -> RadixPlan | None:
    assert isinstance(x.op, ops.Sort)
    comparator, shape = x.op.comparator, x.operands[0].array
    root, used = comparator.root, set(comparator.post_order()).intersection(comparator.parameters)
    if not device.is_gpu or not isinstance(op := root.op, ops.Compare) or len(used) != 2:
        return None
    dtype, (left, right) = (
        root.operands[0].array.dtype,
        sorted(map(comparator.parameters.index, used)),
    )
    is_ordered = op.direction in ("LT", "GT") and (dtype.is_integer or op.order == "TOTALORDER")
    is_long = shape.dims[-1] >= LENGTH_PER_KEY_BIT * max(32, dtype.bits) and shape.size < 2**29
    if not is_ordered or not is_long or dtype is PRED or left % 2 or right != left + 1:
        return None
    keys = [
        _key(comparator, side, n, op.direction)
        for side, n in zip(root.operands, (left, right), strict=True)
    ]
    if (
        keys[0] is None
        or keys[1] is None
        or fingerprint(Module("", keys[0])) != fingerprint(Module("", keys[1]))
    ):
        return None
    rows, tiles = shape.size // shape.dims[-1], ceil_div(shape.dims[-1], TILE)
    return RadixPlan(left // 2, keys[0], Shape(S32, (rows * DIGITS, tiles)))


def _key(
    comparator: Computation, side: Instruction, number: int, direction: str
) -> Computation | None:
    """One side of the comparison as a function of one parameter, if it needs no other."""
    parameter, key = comparator.parameters[number], Computation("key")
    copies = {parameter: key.parameter(parameter.shape)}
    for x in comparator.post_order([side], skip=[parameter]):
        if isinstance(x.op, ops.Parameter):
            return None
        copies[x] = key.add(x.op, *(copies[y] for y in x.operands))
    ordered = total_order(copies[side])
    bits = ordered.array.dtype.bits
    unsigned = builder.bitcast(ordered, integer_type("unsigned", bits)) ^ (1 << bits - 1)
    key.root = unsigned if direction == "LT" else ~unsigned
    return key


def scratch_sizes(x: Instruction, device: DeviceDescription) -> list[int]:
    """A second place for each operand, then a radix sort's counts and their running sums."""
    radix = plan_radix_sort(x, device)
    return [y.array.nbytes for y in x.operands] + ([radix.counts.nbytes] * 2 if radix else [])
