"""Computes each value once.

    a = add(x, y)                a = add(x, y)
    b = add(x, y)        ->      out = multiply(a, a)
    out = multiply(a, b)

XLA counterpart: HloCSE.
"""

from xlapy.hlo.fingerprint import fingerprints
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops import Op


def eliminate_common_subexpressions(computation: Computation) -> bool:
    # Operands come before users, so one sweep merges whole duplicate chains.
    # Constants compare by their bits, which keeps 0.0 apart from -0.0.
    first: dict[tuple[Op, tuple[Instruction, ...]], Instruction] = {}
    order = computation.post_order()
    for x in order:
        twin = first.setdefault((x.op, x.operands), x)
        if twin is not x:
            computation.replace(x, twin)
    return len(first) < len(order)


def merge_identical_combiners(module: Module) -> None:
    """JAX prints a new `add` for each sum, and two reductions are equal only if they share one."""
    keys, first = fingerprints(module), dict[str, Computation]()
    for x in module.instructions():
        if all(callee.is_pointwise for callee in x.op.computations) and not x.op.takes_tuples:
            x.op = x.op.map_computations(lambda callee: first.setdefault(keys[callee], callee))
