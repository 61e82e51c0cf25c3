"""A program is a module of computations, and a computation is a networkx graph of instructions.

>>> from xlapy.hlo.element_type import F32
>>> computation = Computation("square")
>>> x = computation.parameter(Shape(F32, (4,)), "x")
>>> computation.root = computation.add(Elementwise("multiply"), x, x, name="y")
>>> computation.graph.number_of_edges(), computation.root.operands
(1, (x, x))

An edge runs from an operand to its user. A `DiGraph` has neither order nor repeats, so each
instruction also keeps its operands as a tuple, and only `Computation` changes the two.

XLA counterpart: HloModule, HloComputation and HloInstruction.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import networkx as nx

from xlapy.errors import ShapeError
from xlapy.hlo.ops import (
    Call,
    Constant,
    Elementwise,
    GetTupleElement,
    Op,
    Parameter,
    Pointwise,
    Tuple,
)
from xlapy.hlo.shape import AnyShape, Dims, Shape, leaves


class Origin(NamedTuple):
    """The instruction, or the traced call, of the user's program from which another descends."""

    name: str
    line: int
    file: str = ""  # Of a traced call.

    def __str__(self) -> str:
        return f"{self.name} ({f'{self.file}:' if self.file else 'line '}{self.line})"


def _operator(opcode: str, *, reflected: bool = False) -> Callable[[Any, Any], Instruction]:
    def build(x: Instruction, y: Instruction | complex) -> Instruction:
        from xlapy.hlo.builder import apply  # The builder imports this module.

        return apply(opcode, y, x) if reflected else apply(opcode, x, y)

    return build


@dataclass(eq=False)
class Instruction:
    op: Op
    operands: tuple[Instruction, ...]
    shape: AnyShape
    name: str
    parent: Computation
    id: int  # Counts up in its computation, and breaks every tie.
    origin: Origin | None = None
    annotations: dict[str, str] = field(default_factory=dict)  # `metadata` and the like, as text.

    @property
    def array(self) -> Shape:
        """The shape of an instruction that is known not to be a tuple."""
        assert isinstance(self.shape, Shape), f"{self.name} is a tuple"
        return self.shape

    @property
    def users(self) -> list[Instruction]:
        return list(self.parent.graph.successors(self))

    def inherit(self, origin: Origin | None) -> None:
        """Gives an origin to this instruction and to those behind it, as far as they have none."""
        fresh = [self] if origin else []
        while fresh:
            if (x := fresh.pop()).origin is None:
                x.origin = origin
                fresh += x.operands

    @property
    def where(self) -> str:
        """How an error points the user to this instruction."""
        return str(self.origin or self.name)

    # For building: `x * 2 + y` adds three instructions to the computation, and a constant.
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift-left"), _operator("shift-right-logical")

    def __neg__(self) -> Instruction:
        return self.parent.add(Elementwise("negate"), self)

    def __invert__(self) -> Instruction:
        return self.parent.add(Elementwise("not"), self)

    def __repr__(self) -> str:
        return self.name


def infer_shape(op: Op, operands: Sequence[AnyShape]) -> AnyShape:
    fewest, variadic = _arity(type(op).infer)
    if len(operands) < fewest or (len(operands) > fewest and not variadic):
        raise ShapeError(f"it takes {'at least ' * variadic}{fewest} operands, not {len(operands)}")
    if not op.takes_tuples and not all(isinstance(x, Shape) for x in operands):
        raise ShapeError("it takes arrays, not tuples")
    return op.infer(*operands)


@cache
def _arity(infer: Callable[..., Any]) -> tuple[int, bool]:
    kinds = [p.kind for p in inspect.signature(infer).parameters.values()][1:]
    variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    return len(kinds) - variadic, variadic


class Computation:
    root: Instruction

    def __init__(self, name: str) -> None:
        self.name = name
        self.graph: nx.DiGraph[Instruction] = nx.DiGraph()
        self.parameters: list[Instruction] = []
        self.origin: Origin | None = None  # While it is set, new instructions get it.
        self._ids = itertools.count()

    def add(self, op: Op, *operands: Instruction, name: str | None = None) -> Instruction:
        """A new instruction, whose shape is inferred and whose operands are checked."""
        shape, number = infer_shape(op, [x.shape for x in operands]), next(self._ids)
        instruction = Instruction(
            op, operands, shape, name or f"{op.opcode}.{number}", self, number, self.origin
        )
        self.graph.add_node(instruction)
        self.graph.add_edges_from((operand, instruction) for operand in operands)
        return instruction

    @contextmanager
    def originating(self, origin: Origin | None) -> Iterator[None]:
        outer, self.origin = self.origin, origin or self.origin
        try:
            yield
        finally:
            self.origin = outer

    def parameter(self, shape: AnyShape, name: str | None = None) -> Instruction:
        self.parameters.append(self.add(Parameter(len(self.parameters), shape), name=name))
        return self.parameters[-1]

    def add_copy(
        self, of: Instruction, *operands: Instruction, op: Op | None = None
    ) -> Instruction:
        """An instruction like `of`, with its name and origin, on other operands."""
        copy = self.add(op or of.op, *operands, name=of.name)
        copy.origin, copy.annotations = of.origin or self.origin, dict(of.annotations)
        return copy

    def inline(self, callee: Computation, arguments: Iterable[Instruction]) -> Instruction:
        """Copies the instructions of `callee` here, and returns the copy of its root."""
        copies = dict(zip(callee.parameters, arguments, strict=True))
        for x in callee.post_order():
            if x not in copies:
                copies[x] = self.add_copy(x, *(copies[operand] for operand in x.operands))
        return copies[callee.root]

    def set_operands(self, instruction: Instruction, operands: Iterable[Instruction]) -> None:
        old, instruction.operands = instruction.operands, tuple(operands)
        self.graph.remove_edges_from((x, instruction) for x in set(old) - set(instruction.operands))
        self.graph.add_edges_from((operand, instruction) for operand in instruction.operands)

    def replace(self, old: Instruction, new: Instruction) -> None:
        """Makes the users of `old` use `new`. What is new in `new` inherits the origin of `old`."""
        if old.shape != new.shape:
            raise ShapeError(f"cannot replace {old}, {old.shape}, by {new}, {new.shape}")
        new.inherit(old.origin)
        for user in old.users:
            if user is not new:
                user.operands = tuple([new if x is old else x for x in user.operands])
                self.graph.remove_edge(old, user)
                self.graph.add_edge(new, user)
        if self.root is old:
            self.root = new
        self.remove_if_unused(old)

    def remove_if_unused(self, instruction: Instruction) -> None:
        """Removes an instruction that nothing reads, and then its operands likewise."""
        candidates = [instruction]
        while candidates:
            x = candidates.pop()
            is_unused = x in self.graph and not self.graph.succ[x]
            if is_unused and x is not self.root and not isinstance(x.op, Parameter):
                self.graph.remove_node(x)
                candidates += x.operands

    def post_order(
        self, roots: Iterable[Instruction] | None = None, skip: Container[Instruction] = ()
    ) -> list[Instruction]:
        """What the root needs, operands first and in their order. The search stops at `skip`."""
        # networkx's search would follow the edges, which have no order.
        order: list[Instruction] = []
        seen: set[Instruction] = set()
        stack: list[tuple[Instruction | None, Iterator[Instruction]]]
        stack = [(None, iter([self.root] if roots is None else roots))]
        while stack:
            for operand in stack[-1][1]:
                if operand not in seen and operand not in skip:
                    seen.add(operand)
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                if (finished := stack.pop()[0]) is not None:
                    order.append(finished)
        return order

    def instructions(self) -> list[Instruction]:
        """Every instruction, dead ones too, operands first and otherwise oldest first."""
        return self.post_order(self.graph)

    def renumber(self) -> None:
        """Makes ids follow dependence again, which rewrites break: an operand's is the lower."""
        for x in self.instructions():
            x.id = next(self._ids)

    @property
    def callees(self) -> list[Computation]:
        return list(dict.fromkeys(c for x in self.instructions() for c in x.op.computations))

    @property
    def is_pointwise(self) -> bool:
        """Whether this computation on scalars also works, index by index, on whole arrays."""
        allowed = Pointwise, Parameter, Constant, Tuple, GetTupleElement, Call
        return all(
            isinstance(x.op, allowed) and not any(leaf.rank for leaf in leaves(x.shape))
            for x in self.graph
        ) and all(callee.is_pointwise for callee in self.callees)

    def copy(self, callees: Callable[[Computation], Computation] = lambda c: c) -> Computation:
        twin, copies = Computation(self.name), dict[Instruction, Instruction]()
        for x in self.instructions():
            op = x.op.map_computations(callees)
            copies[x] = twin.add_copy(x, *(copies[operand] for operand in x.operands), op=op)
            copies[x].shape = x.shape
        twin.parameters, twin.root = [copies[x] for x in self.parameters], copies[self.root]
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        """Flat, since pickle would otherwise recurse along the longest chain."""
        place = {x: number for number, x in enumerate(self.instructions())}
        rows = [
            (x.op, [place[y] for y in x.operands], x.shape, x.name, x.origin, x.annotations)
            for x in place
        ]
        return self.name, rows, [place[x] for x in (self.root, *self.parameters)]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (name, rows, ends), made = state, list[Instruction]()
        Computation.__init__(self, name)
        for op, operands, *notes in rows:
            made.append(x := self.add(op, *map(made.__getitem__, operands)))
            x.shape, x.name, x.origin, x.annotations = notes
        self.root, *self.parameters = map(made.__getitem__, ends)

    def __repr__(self) -> str:
        return self.name


class Alias(NamedTuple):
    """A result that may take over the memory of a donated argument. Paths lead into tuples."""

    result_path: Dims
    parameter: int
    parameter_path: Dims


@dataclass(eq=False)
class Module:
    name: str
    entry: Computation
    aliases: tuple[Alias, ...] = ()
    # The parameter shapes, then the result's, where the header declares their layouts.
    entry_layout: tuple[AnyShape, ...] | None = None
    header: Mapping[str, str] = field(default_factory=dict)  # What it says of devices, as text.
    ranks: int = 0  # How many run it together. A pass leaves this here, if any op needs it.

    def computations(self) -> list[Computation]:
        """Those that the entry needs, callees first and the entry last."""
        calls: nx.DiGraph[Computation] = nx.DiGraph()
        pending = [self.entry]
        calls.add_node(self.entry)
        while pending:
            caller = pending.pop()
            callees = caller.callees
            pending += [callee for callee in callees if callee not in calls]
            calls.add_edges_from((caller, callee) for callee in callees)
        return list(nx.dfs_postorder_nodes(calls, self.entry))

    def instructions(self) -> list[Instruction]:
        return [x for computation in self.computations() for x in computation.instructions()]

    def holding(self, is_wanted: Callable[[Op], bool]) -> set[Computation]:
        """The computations that hold such an op, or call one that does."""
        found: set[Computation] = set()
        for computation in self.computations():
            is_caller = found and not found.isdisjoint(computation.callees)
            if is_caller or any(is_wanted(x.op) for x in computation.graph):
                found.add(computation)
        return found

    def copy(self) -> Module:
        copies: dict[Computation, Computation] = {}
        for computation in self.computations():
            copies[computation] = computation.copy(copies.__getitem__)
        return replace(self, entry=copies[self.entry])

    def __str__(self) -> str:
        from xlapy.hlo.printer import print_module  # The printer imports this module.

        return print_module(self)

    def __repr__(self) -> str:
        return f"<Module {self.name}>"

    def _repr_svg_(self) -> str:
        from xlapy.explain.drawing import draw  # Only a notebook asks for this.

        return draw(self)
