"""A hash of what a program computes, the same in every process.

Names and metadata do not count, nor do dead instructions, unless there are side effects among them.
Every bit of every constant does.

>>> import xlapy
>>> def of(value): return fingerprint(xlapy.parse(f"ENTRY e {{ c = f32[] constant({value}) }}"))
>>> of("1") == of("1.0"), of("0") == of("-0")
(True, False)

XLA counterpart: HloModule::GetFingerprint128, which omits most constants.
"""

import hashlib
from collections.abc import Mapping

from xlapy.hlo.graph import Computation, Module
from xlapy.hlo.ops import Constant
from xlapy.hlo.printer import print_instruction


def fingerprint(module: Module) -> str:
    header = module.aliases, module.entry_layout, sorted(module.header.items())
    return hashlib.sha256(repr((fingerprints(module)[module.entry], header)).encode()).hexdigest()


def fingerprints(module: Module) -> dict[Computation, str]:
    known: dict[Computation, str] = {}
    acting = module.holding(lambda op: op.has_effect)
    for computation in module.computations():
        known[computation] = _fingerprint(computation, known, computation in acting)
    return known


def _fingerprint(computation: Computation, callees: Mapping[Computation, str], acts: bool) -> str:
    kept = [*computation.parameters, *(computation.graph if acts else ()), computation.root]
    order = computation.post_order(kept)
    names = {x: str(position) for position, x in enumerate(order)}
    digest = hashlib.sha256(names[computation.root].encode())
    for x in order:
        if isinstance(x.op, Constant):
            digest.update(f"\n{x.shape} constant ".encode() + x.op.data)
        else:
            line = print_instruction(x, names.__getitem__, callees.__getitem__)
            digest.update(f"\n{line} {x.annotations.get('frontend_attributes')}".encode())
    return digest.hexdigest()
