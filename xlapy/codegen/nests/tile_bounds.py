"""Decides, when a kernel runs, which tiles of keys its masks leave nothing of, or all of.

Looking at every element of a mask would cost nearly as much as the scores. So this is interval
arithmetic: a value that varies with the row alone, or the key alone, has its true extremes taken
over the tile, and each op above it gives bounds from its operands' bounds.

    rows 128..255, keys 256..383:    row >= key  lies in  [false, false]    the tile is skipped

That covers causal and window masks, padding, lengths and segment numbers without knowing any of
them. What the rules cannot bound may be anything, which is always safe.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.scalar_ops import COMPARISONS
from xlapy.codegen.writer import Scope
from xlapy.hlo import ops
from xlapy.hlo.element_type import PRED
from xlapy.hlo.ops.movement import Rearrangement
from xlapy.indexing import Expression, constant, simplify
from xlapy.passes.fusion.nests.masks import Masks, is_planar
from xlapy.passes.fusion.nests.plan import PlannedNest
from xlapy.passes.fusion.reads import Lane, Read

SKIPPED, PARTIAL, WHOLE = range(3)
MIRRORED = {"GT": "LT", "GE": "LE"}

Bounds = tuple[str, str]  # As s64. False is 0 and true is 1.


class TileBounds:
    """Emits into `scope`, where a warp looks at the tile `plan.step`."""

    def __init__(self, emitter: Emitter, planned: PlannedNest, scope: Scope) -> None:
        self.emitter, self.planned, self.scope, self.nest = emitter, planned, scope, planned.nest
        self.known: dict[Read, Bounds] = {}

    def classify(self, masks: Masks) -> str:
        skipped, whole = [], []
        for condition, keeps in dict.fromkeys(masks.selects.values()):
            lower, upper = self.bounds(condition)
            skipped.append(f"({upper} == 0)" if keeps else f"({lower} == 1)")
            whole.append(f"({lower} == 1)" if keeps else f"({upper} == 0)")
        for shift, least in masks.shifts.items():
            skipped.append(f"({self._extremes(shift, 'f32')[0]} > {least!r})")
        kept = f"select({' & '.join(whole)}, s32({WHOLE}), {PARTIAL})"
        return f"select({' & '.join(skipped)}, {SKIPPED}, {kept})"

    def _let(self, scope: Scope, read: Read, text: str) -> Bounds:
        names = [self.emitter.code.names(f"{end}_{read.operand.name}") for end in ("least", "most")]
        scope.add(f"{', '.join(names)} = {text}")
        return names[0], names[1]

    def _extremes(self, read: Read, dtype: str) -> Bounds:
        """Of a value that varies along one side of the tile at most."""
        planned, plan, emitter = self.planned, self.planned.plan, self.emitter
        is_keys = self.nest.has_keys(read)

        def spread(name: str, first: Expression, size: int) -> Expression:
            warp = min(32, plan.threads)
            return simplify(first + Lane(name, size // warp, 0) * warp + plan.thread % warp)

        row = constant(0) if is_keys else spread("tile_row", plan.first_row, plan.rows)
        key = spread("tile_key", plan.step * plan.keys, plan.keys) if is_keys else constant(0)
        (value,) = emitter.run(emitter.values([planned.at(read, row, key)]))
        inside = planned.inside(row, key)
        where = f", {emitter.addressing.condition(inside)}" if inside else ""
        scope = self.scope if is_keys else emitter.code.top
        return self._let(scope, read, f"warp_extremes({dtype}({value}){where})")

    def bounds(self, read: Read) -> Bounds:
        if read not in self.known:
            self.known[read] = self._bounds(read)
        return self.known[read]

    def _bounds(self, read: Read) -> Bounds:
        x, operands = read.operand, self.nest.operands(read)
        dtype = x.array.dtype
        least, most = (0, 1) if dtype is PRED else dtype.limits
        if not is_planar(self.nest, read):
            lower, upper = self._extremes(read, "s32" if _fits_s32(read) else "s64")
            return f"s64({lower})", f"s64({upper})"
        if operands and isinstance(x.op, Rearrangement):
            return self.bounds(operands[0])
        name = x.op.direction if isinstance(x.op, ops.Compare) else x.op.opcode
        is_known = name in _RULES or name in MIRRORED
        are_bits = name in ("and", "or", "not") and dtype is not PRED
        if not operands or not is_known or are_bits or not all(map(_is_bounded, operands)):
            return f"s64({least})", f"s64({most})"
        if name in MIRRORED:
            name, operands = MIRRORED[name], operands[::-1]
        lower, upper = _RULES[name](*map(self.bounds, operands))
        if name in COMPARISONS:
            return self._let(self.scope, read, f"s64({lower}), s64({upper})")
        if name in ("add", "subtract", "abs", "convert"):  # These may wrap round.
            return self._let(self.scope, read, f"unless_wrapped({lower}, {upper}, {least}, {most})")
        return self._let(self.scope, read, f"{lower}, {upper}")


def _fits_s32(read: Read) -> bool:
    dtype = read.operand.array.dtype
    return dtype is PRED or dtype.limits[1] < 2**31


def _is_bounded(read: Read) -> bool:
    """Whether s64 holds a value, with room for a sum."""
    dtype = read.operand.array.dtype
    return dtype is PRED or (dtype.is_integer and dtype.bits <= 32)


def _overlap(a: Bounds, b: Bounds) -> str:
    return f"({a[0]} <= {b[1]}) & ({b[0]} <= {a[1]})"


def _coincide(a: Bounds, b: Bounds) -> str:
    return f"({a[1]} <= {b[0]}) & ({b[1]} <= {a[0]})"


def _each(function: str, a: Bounds, b: Bounds) -> Bounds:
    return f"{function}({a[0]}, {b[0]})", f"{function}({a[1]}, {b[1]})"


def _select(c: Bounds, a: Bounds, b: Bounds) -> Bounds:
    lower, upper = (
        f"select({c[0]} == 1, {a[n]}, select({c[1]} == 0, {b[n]}, {function}({a[n]}, {b[n]})))"
        for n, function in enumerate(("minimum", "maximum"))
    )
    return lower, upper


_RULES: dict[str, Callable[..., Bounds]] = {
    "LT": lambda a, b: (f"{a[1]} < {b[0]}", f"{a[0]} < {b[1]}"),
    "LE": lambda a, b: (f"{a[1]} <= {b[0]}", f"{a[0]} <= {b[1]}"),
    "EQ": lambda a, b: (_coincide(a, b), _overlap(a, b)),
    "NE": lambda a, b: (f"~({_overlap(a, b)})", f"~({_coincide(a, b)})"),
    "and": partial(_each, "minimum"),
    "or": partial(_each, "maximum"),
    "minimum": partial(_each, "minimum"),
    "maximum": partial(_each, "maximum"),
    "not": lambda a: (f"1 - {a[1]}", f"1 - {a[0]}"),
    "add": partial(_each, "add"),
    "subtract": lambda a, b: (f"{a[0]} - {b[1]}", f"{a[1]} - {b[0]}"),
    "abs": lambda a: (f"maximum(maximum({a[0]}, -{a[1]}), 0)", f"maximum(-{a[0]}, {a[1]})"),
    "convert": lambda a: a,
    "select": _select,
}
