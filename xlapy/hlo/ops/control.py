"""Ops that give a program its structure: tuples, calls, loops, branches and fusions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from xlapy.errors import ShapeError
from xlapy.hlo import interpreter
from xlapy.hlo.attributes import (
    AXIS,
    BOOLEAN,
    COMPUTATION,
    COMPUTATIONS,
    INTEGER,
    STRING,
    VERBATIM,
    choice,
)
from xlapy.hlo.element_type import PRED, S32, TOKEN
from xlapy.hlo.ops.base import (
    Array,
    Op,
    attribute,
    declared,
    require,
    require_axes,
    require_signature,
)
from xlapy.hlo.shape import AnyShape, Shape, TupleShape, flatten, leaves, one_or_tuple

if TYPE_CHECKING:
    from xlapy.hlo.graph import Computation


class Structural(Op):
    takes_tuples = True


@dataclass(frozen=True)
class Tuple(Structural, opcode="tuple"):
    def infer(self, *elements: AnyShape) -> TupleShape:
        return TupleShape(elements)

    def evaluate(self, *elements: Any) -> tuple[Any, ...]:
        return elements


@dataclass(frozen=True)
class GetTupleElement(Structural, opcode="get-tuple-element"):
    index: int = attribute("index", INTEGER)

    def infer(self, x: AnyShape) -> AnyShape:
        elements = x.elements if isinstance(x, TupleShape) else ()
        if not 0 <= self.index < len(elements):  # A message for each element would be quadratic.
            raise ShapeError(f"{x} has no element {self.index}")
        return elements[self.index]

    def evaluate(self, x: tuple[Any, ...]) -> Any:
        return x[self.index]


@dataclass(frozen=True)
class Call(Structural, opcode="call"):
    callee: Computation = attribute("to_apply", COMPUTATION)

    hints = ("is_composite",)

    def infer(self, *operands: AnyShape) -> AnyShape:
        require_signature(self.callee, operands)
        return self.callee.root.shape

    def evaluate(self, *operands: Any) -> Any:
        return interpreter.evaluate(self.callee, *operands)


@dataclass(frozen=True)
class Fusion(Call, opcode="fusion"):
    """A call that runs as one kernel. The fusion pass leaves its plan here for the emitter."""

    callee: Computation = attribute("calls", COMPUTATION)
    kind: str = attribute("kind", choice("kLoop", "kInput", "kOutput", "kCustom"))
    plan: Any = field(default=None, compare=False)

    hints = ("output_to_operand_aliasing",)


@dataclass(frozen=True)
class While(Structural, opcode="while"):
    condition: Computation = attribute("condition", COMPUTATION)
    body: Computation = attribute("body", COMPUTATION)
    trip_count: int | None = field(default=None, compare=False)  # Left here by a pass.
    grid: Any = field(default=None, compare=False)  # Likewise, if one kernel runs the whole loop.

    def infer(self, state: AnyShape) -> AnyShape:
        require_signature(self.condition, [state], Shape(PRED, ()))
        require_signature(self.body, [state], state)
        return state

    def evaluate(self, state: Any) -> Any:
        while interpreter.evaluate(self.condition, state):
            state = interpreter.evaluate(self.body, state)
        return state


@dataclass(frozen=True)
class Conditional(Structural, opcode="conditional"):
    """Runs one branch on its own operand. True is branch 0; an index out of range is the last."""

    branches: tuple[Computation, ...] = attribute("branch_computations", COMPUTATIONS)

    def infer(self, selector: AnyShape, *operands: AnyShape) -> AnyShape:
        count = len(self.branches)
        valid = selector == Shape(S32, ()) or (selector == Shape(PRED, ()) and count == 2)
        require(valid, f"its selector must be s32[], or pred[] for two branches, not {selector}")
        require(len(operands) == count > 0, "it needs one operand for each branch")
        for branch, operand in zip(self.branches, operands, strict=True):
            require_signature(branch, [operand], self.branches[0].root.shape)
        return self.branches[0].root.shape

    def evaluate(self, selector: Array, *operands: Any) -> Any:
        index = int(not selector) if selector.dtype == bool else int(selector)
        index = index if 0 <= index < len(operands) else -1
        return interpreter.evaluate(self.branches[index], operands[index])


@dataclass(frozen=True)
class Map(Op, opcode="map"):
    """Applies a scalar computation at every index."""

    callee: Computation = attribute("to_apply", COMPUTATION)

    hints = ("dimensions",)

    def infer(self, x: Shape, *rest: Shape) -> Shape:
        require(all(y.dims == x.dims for y in rest), "its operands differ in size")
        scalar = (*leaves(self.callee.root.shape), x)[0].with_dims(())
        require_signature(self.callee, [y.with_dims(()) for y in (x, *rest)], scalar)
        return scalar.with_dims(x.dims)

    def evaluate(self, *operands: Array) -> Array:
        return interpreter.evaluate_each(self.callee, *operands)[0]


@dataclass(frozen=True)
class Scan(Op, opcode="scan"):
    """It and its body, for one slice, take inputs then carries, and give outputs then carries."""

    axis: int = attribute("dimensions", AXIS)
    carries: int = attribute("num_carries", INTEGER)
    body: Computation = attribute("to_apply", COMPUTATION)
    is_reverse: bool = attribute("is_reverse", BOOLEAN, False)

    hints = ("is_associative",)

    def split(self, items: Any) -> tuple[list[Any], list[Any]]:
        cut = len(items) - self.carries
        return list(items[:cut]), list(items[cut:])

    def infer(self, *operands: Shape) -> AnyShape:
        require(0 <= self.carries < len(operands), "it needs at least one input")
        (inputs, carries), axis = self.split(operands), self.axis
        for x in inputs:
            require_axes([axis], x.rank)
            require(x.dims[axis] == inputs[0].dims[axis], "its inputs differ in length")
        slices = [x.with_dims(x.dims[:axis] + x.dims[axis + 1 :]) for x in inputs]
        require_signature(self.body, slices + carries)
        outputs, returned = self.split(leaves(self.body.root.shape))
        require(returned == carries, f"its body must return the carries {carries}")
        length = inputs[0].dims[axis]
        stacked = [y.with_dims((*y.dims[:axis], length, *y.dims[axis:])) for y in outputs]
        return one_or_tuple(stacked + carries)

    def evaluate(self, *operands: Array) -> Any:
        inputs, carries = self.split(operands)
        length = inputs[0].shape[self.axis]
        shapes, _ = self.split(leaves(self.body.root.shape))
        stacks = [np.empty((length, *y.dims), y.dtype.numpy) for y in shapes]
        for step in range(length)[:: -1 if self.is_reverse else 1]:
            slices = [np.asarray(x.take(step, self.axis)) for x in inputs]
            outputs, carries = self.split(
                flatten(interpreter.evaluate(self.body, *slices, *carries))
            )
            for stack, output in zip(stacks, outputs, strict=True):
                stack[step] = output
        results = (*(np.moveaxis(stack, 0, self.axis) for stack in stacks), *carries)
        return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class OptimizationBarrier(Structural, opcode="opt-barrier"):
    def infer(self, x: AnyShape) -> AnyShape:
        return x

    def evaluate(self, x: Any) -> Any:
        return x


@dataclass(frozen=True)
class AfterAll(Op, opcode="after-all"):
    def infer(self, *tokens: Shape) -> Shape:
        return Shape(TOKEN, ())

    def evaluate(self, *tokens: Array) -> Array:
        return np.zeros((), bool)


@dataclass(frozen=True)
class AddDependency(Structural, opcode="add-dependency"):
    def infer(self, x: AnyShape, token: AnyShape) -> AnyShape:
        return x

    def evaluate(self, x: Any, token: Array) -> Any:
        return x


@dataclass(frozen=True)
class CustomCall(Structural, opcode="custom-call"):
    """A call out of HLO. A pass replaces each target that xlapy knows by ordinary ops."""

    shape: AnyShape = declared()
    target: str = attribute("custom_call_target", STRING)
    config: str = attribute("backend_config", VERBATIM, "")
    called: tuple[Computation, ...] = attribute("called_computations", COMPUTATIONS, ())
    api_version: str = attribute("api_version", VERBATIM, "")
    has_side_effect: bool = attribute("custom_call_has_side_effect", BOOLEAN, False)

    hints = (
        "operand_layout_constraints",
        "output_to_operand_aliasing",
        "schedule",
    )

    def infer(self, *operands: AnyShape) -> AnyShape:
        return self.shape


@dataclass(frozen=True)
class Unsupported(Structural):
    """Stands in for a valid op that xlapy cannot run, until all such ops are reported together."""

    name: str
    shape: AnyShape

    @property
    def opcode(self) -> str:
        return self.name

    def infer(self, *operands: AnyShape) -> AnyShape:
        return self.shape
