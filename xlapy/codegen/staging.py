"""Moves slabs into shared memory, each in the best way that its indexing map allows.

A ring has a slot for each step in flight. Boxes announce themselves on their slot's barrier, and
vectors arrive in the groups in which they were committed. A prologue such as dequantisation comes
from the elemental emitter, and is computed on its way.
"""

from __future__ import annotations

from collections.abc import Sequence

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.writer import Scope
from xlapy.hlo.element_type import ElementType
from xlapy.indexing import Expression
from xlapy.indexing.expression import add_terms
from xlapy.passes.fusion.reads import Read, locate, split_lanes
from xlapy.passes.fusion.slabs import VECTORS, Boxes, Slab, Staged


def operand_value(emitter: Emitter, read: Read, dtype: ElementType) -> str:
    """Elements of an operand as tensor cores take them: in their type, and padded with zeros."""
    (value,) = emitter.run(emitter.values([read]))
    if read.operand.array.dtype is not dtype:
        value = f"{dtype}({value})"
    if read.where:
        value = f"select({emitter.addressing.condition(read.where)}, {value}, 0)"
    return value


def warp_number(emitter: Emitter) -> str:
    return emitter.addressing.once(
        "warp", emitter.code.top, "own_warp", lambda: "uniform(thread // 32)"
    )


def swizzled(emitter: Emitter, shared: str, slab: Slab, place: Expression) -> tuple[str, str]:
    """The start and lanes of some places in a slab. Only the start needs the swizzle."""
    lanes = add_terms(
        (atom, factor)
        for atom, factor in split_lanes(place).lanes.terms
        if factor == 1 or factor % (8 * slab.depth) == 0
    )
    start, spell = place - lanes + slab.start, emitter.addressing.spell
    scope = emitter.code.scope_of([start])
    name = emitter.addressing.once(
        ("swizzled", start),
        scope,
        f"{slab.name}_place",
        lambda: f"swizzle({shared}, {spell(start)})",
    )
    return name, spell(lanes)


def copy_vectors(emitter: Emitter, shared: str, place: str, places: str, read: Read) -> str:
    (x, index, where), addressing = read, emitter.addressing
    start, lanes, aligned = split_lanes(locate(index, x.array.dims)[0])
    source = emitter.buffers[x], addressing.named(start, "start"), addressing.spell(lanes)
    arguments = [shared, place, places, *source, str(aligned)]
    arguments += [f"where={addressing.condition(where)}"] if where else []
    return f"copy_async({', '.join(arguments)})"


class Ring:
    """`slots` places in the array `shared`, each for the slabs of one step."""

    def __init__(self, emitter: Emitter, shared: str, staged: Sequence[Staged], slots: int) -> None:
        self.emitter, self.shared, self.staged, self.slots = emitter, shared, staged, slots
        self.code, self.addressing = emitter.code, emitter.addressing
        self.slot_elements = staged[-1].slab.end - staged[0].slab.start
        self.by_threads = [operand for operand in staged if not operand.boxes]
        self.arrivals = ""
        if boxes := sum(len(operand.boxes.corners) for operand in staged if operand.boxes):
            self.arrivals = self.code.let(
                self.code.top, "arrivals", f"box_barriers({slots}, {boxes})"
            )

    def slot(self, scope: Scope, step: str) -> str:
        """Where the slabs of a step begin."""
        return self.code.let(scope, "slot", f"s32({step}) % {self.slots} * {self.slot_elements}")

    def stage(self, scope: Scope, step: str) -> None:
        """Begins to fill the slot of a step. Slabs are taken where their own variables say."""
        slot, first_warp, stores = (
            self.slot(scope, step),
            Scope(f"if {warp_number(self.emitter)} == 0:"),
            [],
        )
        for operand in self.staged:
            if operand.boxes:
                self._copy_boxes(first_warp, operand.slab, operand.boxes, slot, step)
        scope.lines += [first_warp] * bool(first_warp.lines)
        # Copies go first and stores last, so that all the loads are in flight together.
        for operand in sorted(self.by_threads, key=lambda operand: not operand.source):
            start, lanes = swizzled(
                self.emitter, self.shared, operand.slab, operand.slab.share.place
            )
            place = f"{slot} + {start}"
            if operand.source:
                scope.add(
                    copy_vectors(self.emitter, self.shared, place, lanes, operand.source),
                    f"{operand.read.operand.shape}",
                )
                continue
            value = operand_value(self.emitter, operand.read, operand.slab.dtype)
            vector = operand.slab.depth // VECTORS
            stores.append(f"store({self.shared}, {place}, {value}, {lanes}, aligned={vector})")
        scope.lines += stores

    def commit(self, scope: Scope) -> None:
        """Ends a step's copies, even if there were none, so that waiting can count steps."""
        if self.by_threads:
            scope.add("commit_copies()")

    def wait(self, scope: Scope, step: str, later_steps: int) -> None:
        """After this and a barrier, the slabs of a step are there."""
        if self.by_threads:
            scope.add(f"wait_for_copies({later_steps})")
        if self.arrivals:
            turn = f"s32({step}) % {self.slots}, s32({step}) // {self.slots}"
            scope.add(f"wait_for_boxes({self.arrivals}, {turn})")

    def _copy_boxes(self, scope: Scope, slab: Slab, boxes: Boxes, slot: str, step: str) -> None:
        name = self.emitter.tensor_map(boxes.source, boxes.tensor_map)
        size = (slab.end - slab.start) // len(boxes.corners)
        for number, corner in enumerate(boxes.corners):
            at = ", ".join(map(self.addressing.spell, corner))
            place = f"{slot} + {slab.start + number * size}"
            barrier = f"{self.arrivals}, s32({step}) % {self.slots}"
            scope.add(f"copy_box({self.shared}, {place}, {size}, {barrier}, {name}, {at})")
