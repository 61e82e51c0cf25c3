"""Moves the callee of each call that is tagged as a compilation unit into a module of its own.

    y = call(x), to_apply=layer, frontend_attributes={compilation_unit="layer"}
    ->    y = custom-call(x), custom_call_target="xlapy.unit", unit=0

The caller keeps only the unit's signature, so neither changes when the other is edited. Nothing
is fused across the boundary.

XLA counterpart: ModuleSplitter.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from xlapy.hlo import ops
from xlapy.hlo.fingerprint import fingerprints
from xlapy.hlo.graph import Alias, Computation, Instruction, Module
from xlapy.hlo.ops.collective import ReplicaId
from xlapy.hlo.ops.transfer import Transfer
from xlapy.hlo.ops.unit import UnitCall
from xlapy.hlo.shape import Shape, TupleShape, leaf_range, leaves
from xlapy.passes.call_inliner import check_inlined_size
from xlapy.passes.dataflow import runs_on_host

_TAG = re.compile(r'[{,]\s*compilation_unit\s*=\s*"((?:[^"\\]|\\.)*)"')


@dataclass(eq=False)
class Unit:
    module: Module
    callees: list[Unit] = field(default_factory=list)  # By the numbers in its `UnitCall`s.


def tag(name: str) -> dict[str, str]:
    """The annotations of a call of the unit `name`."""
    plain = re.sub(r"[^\w.]", "_", name, flags=re.ASCII)
    return {"frontend_attributes": f'{{compilation_unit="{plain}"}}'}


def unit_name(x: Instruction) -> str | None:
    """The tag means nothing on any other op than a call."""
    found = type(x.op) is ops.Call and _TAG.search(x.annotations.get("frontend_attributes", ""))
    return found[1] if found else None


def split_units(module: Module) -> list[Unit]:
    """Each distinct unit, callees first, and last what is left of `module`."""
    every = module.instructions()
    # Ranks and the host follow one order of events, which only the whole program has.
    is_whole = any(runs_on_host(x.op) or isinstance(x.op, ReplicaId) for x in every)
    if is_whole or all(unit_name(x) is None for x in every):
        return [Unit(module)]
    check_inlined_size(module)  # Linking repeats a unit's launches for each call.
    splitter = _Splitter(module)
    rest = splitter.unit(module, None)
    return [*splitter.units.values(), rest]


class _Splitter:
    def __init__(self, module: Module) -> None:
        self.fingerprints, self.units = fingerprints(module), dict[str, Unit]()

    def unit(self, module: Module, name: str | None) -> Unit:
        numbers: dict[Unit, int] = {}

        @cache
        def split(computation: Computation) -> Computation:
            twin = computation.copy()  # A combiner may call it too, and must have it all.
            for x in twin.post_order():
                # JAX also tags the calls within a unit, with the name of that unit.
                if (own := unit_name(x)) not in (None, name) and _can_stand_alone(x):
                    callee = self._callee(x.op.computations[0], str(own))
                    x.op = _call_of(callee.module, numbers.setdefault(callee, len(numbers)), x)
                elif type(x.op) in (ops.Call, ops.While, ops.Conditional):
                    x.op = x.op.map_computations(split)
            return twin

        return Unit(replace(module, entry=split(module.entry)), list(numbers))

    def _callee(self, computation: Computation, name: str) -> Unit:
        key = self.fingerprints[computation]
        if key not in self.units:
            self.units[key] = self.unit(Module(name, computation, _aliases(computation)), name)
        return self.units[key]


def _can_stand_alone(x: Instruction) -> bool:
    """Only plain arrays in device memory can cross the boundary."""
    shapes = leaves(TupleShape((x.shape, *(y.shape for y in x.operands))))
    inside = Module("", x.op.computations[0]).instructions()
    is_plain = all(shape.dtype.kind not in ("complex", "token") for shape in shapes)
    return is_plain and not any(isinstance(y.op, Transfer) for y in inside)


def _aliases(computation: Computation) -> tuple[Alias, ...]:
    """A result that only updates a parameter is made in its place."""
    root, aliases = computation.root, dict[int, Alias]()
    is_tuple = isinstance(root.op, ops.Tuple)
    for position, result in enumerate(root.operands if is_tuple else [root]):
        x = result
        while isinstance(x.op, ops.DynamicUpdateSlice | ops.Scatter) and isinstance(x.shape, Shape):
            x = x.operands[0]
        if isinstance(x.op, ops.Parameter):
            aliases.setdefault(x.op.number, Alias((position,) * is_tuple, x.op.number, ()))
    return tuple(aliases.values())


def _call_of(callee: Module, number: int, x: Instruction) -> UnitCall:
    operands = TupleShape(tuple(y.shape for y in x.operands))
    in_place = (n for alias in callee.aliases for n in leaf_range(x.shape, alias.result_path))
    updated = (n for alias in callee.aliases for n in leaf_range(operands, (alias.parameter,)))
    return UnitCall(
        x.shape, "xlapy.unit", number=number, in_place=tuple(in_place), updated=tuple(updated)
    )


def join_units(module: Module, callees: Sequence[Module]) -> Module:
    """Makes the calls in `module` ordinary ones again."""
    for x in module.instructions() if callees else ():
        if isinstance(x.op, UnitCall):
            x.op = ops.Call(callees[x.op.number].entry)
    return module
