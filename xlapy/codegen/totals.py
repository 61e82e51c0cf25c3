"""The running totals of a reduction or a contraction, for whichever schedule sweeps it.

A sum, product or extremum starts from its identity, runs in at least f32 and takes the program's
initial value once, at the end. Any other combiner starts from the initial value, which HLO
requires to be its identity.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from xlapy.codegen.scalar_ops import spell_constant
from xlapy.codegen.writer import Scope
from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.element_type import F64, ElementType
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.reduction import halves, identity_element, simple_combiner
from xlapy.hlo.shape import leaves
from xlapy.indexing import Index
from xlapy.passes.contract_multiply_add import is_contracted
from xlapy.passes.fusion.reads import Guard, Read, lanes_of, reads

if TYPE_CHECKING:
    from xlapy.codegen.elemental import Emission, Emitter


class Totals:
    def __init__(self, emitter: Emitter, x: Instruction, index: Index, scope: Scope) -> None:
        self.emitter, self.x, self.index, self.scope = emitter, x, index, scope
        self.result_types = [shape.dtype for shape in leaves(x.shape)]
        self.types, self.names = self.result_types, list[str]()
        self.initials: list[str] = []
        self.neutrals: list[str] = []
        self.folds_initial = False  # Whether the initial value is still to be taken in.
        self.opcode = simple_combiner(x.op.combiner) if isinstance(x.op, ops.Reduction) else "add"
        self.combine = emitter.function(x.op.combiner) if isinstance(x.op, ops.Reduction) else "add"
        if self.opcode is not None:
            self.types = [_accumulator_type(x, self.types[0])]

    def start(self, tile: Index | None) -> Emission:
        """Declares totals with the lanes of `tile`. Without one, the first terms are the totals."""
        initials = halves(self.x.operands)[1] if isinstance(self.x.op, ops.Reduction) else []
        self.neutrals = self.initials = yield from self.emitter.values(
            Read(y, ()) for y in initials
        )
        identity = identity_element(self.opcode, self.types[0])
        if identity is not None:
            self.neutrals = [spell_constant(identity)]
            self.initials = [self.converted(self.initials[0], initials[0])] if initials else []
        if tile is not None:
            lanes = lanes_of(tile)
            over = self.emitter.addressing.spell(lanes)
            self._declare([f"broadcast({x}, {over})" if lanes.terms else x for x in self.neutrals])
        if identity is None:
            self.folds_initial = tile is None
        elif initials:
            # Adding +0 turns a total of -0 into +0, as a start from +0 would have.
            is_idle = np.array_equal(constant_value(initials[0]), identity)
            self.folds_initial = not is_idle or (tile is None and self.opcode == "add")
        return []

    def _declare(self, values: list[str]) -> None:
        comment = f"{self.x.shape} {self.x.op.opcode}"
        self.names = [self.emitter.code.let(self.scope, self.x.name, x, comment) for x in values]

    def converted(self, value: str, source: Instruction) -> str:
        is_widened = self.opcode is not None and source.array.dtype is not self.types[0]
        return f"{self.types[0]}({value})" if is_widened else value

    def accumulate(self, swept: Index, inside: Guard, body: Scope) -> Emission:
        """Takes in the terms at one point of the range, where `inside` holds."""
        is_product = isinstance(self.x.op, ops.Contraction)
        wanted, terms = (
            reads(self.x, self.index, swept).operands[: len(self.types) + is_product],
            [],
        )
        if self.names and not is_product and is_contracted(wanted[0].operand):
            wanted, is_product = reads(*wanted[0][:2]).operands, True
        for number, read in enumerate(wanted):
            term = self.converted((yield read)[0], read.operand)
            neutral = self.neutrals[0 if is_product else number]
            padding = neutral if is_product else self.initials[number]
            for where, fill in (read.where, padding), (inside, neutral):
                if where:
                    term = f"select({self.emitter.addressing.condition(where)}, {term}, {fill})"
            terms.append(term)
        if not self.names:
            self._declare([" * ".join(terms)] if is_product else terms)
        elif is_product and self.types[0].is_float:
            body.add(f"{self.names[0]} = fma({', '.join(terms)}, {self.names[0]})")
        else:
            self.merge(body, [" * ".join(terms)] if is_product else terms)
        return []

    def merge(self, scope: Scope, others: list[str]) -> None:
        totals = ", ".join(self.names)
        scope.add(f"{totals} = {self.combine}({totals}, {', '.join(others)})")

    def reduce_lanes(self, tiles: list[str], over: str) -> None:
        """Makes the totals those of `tiles` along some lanes. A new shape needs new names."""
        packed = tiles[0] if len(tiles) == 1 else f"({', '.join(tiles)})"
        self.names = [self.emitter.code.names(self.x.name) for _ in tiles]
        self.scope.add(f"{', '.join(self.names)} = reduce_lanes({self.combine}, {packed}, {over})")

    def finish(self) -> list[str]:
        if self.folds_initial:
            self.merge(self.scope, self.initials)
        if self.types != self.result_types:
            self._declare([f"{self.result_types[0]}({self.names[0]})"])
        return self.names


def _accumulator_type(x: Instruction, result: ElementType) -> ElementType:
    if result.is_float and any(y.array.dtype is F64 for y in x.operands):
        return F64
    return result.compute_type if result.is_float else result
