"""A compiled program, ready to be called.

A call checks its arguments, takes blocks for its results from a pool, and hands the addresses to
a runner that was prepared and initialised long before. Nothing else happens, so that a small
program costs a few microseconds.

XLA counterpart: PjRtLoadedExecutable.
"""

from __future__ import annotations

import html
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.shape import AnyShape, Shape, TupleShape, leaves, unflatten
from xlapy.program import FIRST_ARGUMENT, Kernel, Program, Slice
from xlapy.runtime.array import Array, Block, Form, HostBlock, LentBlock, as_numpy, form_of
from xlapy.runtime.foreign import borrow

if TYPE_CHECKING:
    from xlapy.hlo.graph import Module
    from xlapy.passes.fusion.priority_fusion import Decision

POOLED_BLOCKS = 3  # For each result: one in use, one being made, and one to spare.


class Runner:
    """What a backend makes of a program when it initialises it."""

    memory: type[Block]
    pinned_memory: type[Block] | None = None  # Only a GPU has a second kind.

    def execute(self, blocks: list[Block]) -> None:
        """Runs, or queues, the program on the allocations from `FIRST_ARGUMENT` on."""
        self.bind(blocks)
        self.run(0)

    def bind(self, blocks: list[Block]) -> None:
        """Takes the allocations for the segments that run next."""
        raise NotImplementedError

    def run(self, segment: int) -> None:
        raise NotImplementedError

    def address(self, buffer: Slice) -> int:
        raise NotImplementedError


class Executable:
    def __init__(
        self,
        backend: str,
        program: Program,
        runner: Runner,
        optimise: Callable[[], tuple[Module, list[Decision]]],
    ) -> None:
        self.backend, self.program = backend, program
        self._optimise, self._execute, self._lock = optimise, runner.execute, threading.RLock()
        signature = program.signature
        parameters, results = leaves(TupleShape(signature.parameters)), leaves(signature.result)
        self._forms = [form_of(shape, runner.memory) for shape in parameters]
        self._takes_tuples = any(isinstance(shape, TupleShape) for shape in signature.parameters)
        # For each array of the result: its form, its place among a call's blocks, and its pool.
        places = [allocation - FIRST_ARGUMENT for allocation in program.results]
        pinned = runner.pinned_memory or runner.memory
        memories = [
            pinned if n in program.pinned_results else runner.memory for n in program.results
        ]
        self._results = [
            (form_of(shape, memory), place, deque[Block](maxlen=POOLED_BLOCKS))
            for shape, memory, place in zip(results, memories, places, strict=True)
        ]
        self._fresh = [result for result in self._results if result[1] >= len(parameters)]
        self._donated = [place for place in places if place < len(parameters)]
        self._nesting = _nesting(signature.result)

    @property
    def kernels(self) -> list[Kernel]:
        """One entry for each launch. The body of a loop counts once."""
        return list(self.program.thunk.prepare())

    @property
    def module(self) -> Module:
        """The module after all passes."""
        return self._optimised[0]

    @property
    def decisions(self) -> list[Decision]:
        """Every fusion that was made, in order, and then every one that was refused."""
        return self._optimised[1]

    @cached_property
    def _optimised(self) -> tuple[Module, list[Decision]]:
        return self._optimise()  # The passes are deterministic, so the cache need not hold this.

    def __call__(self, *arguments: Any) -> Any:
        if self._takes_tuples or len(arguments) != len(self._forms):
            arguments = tuple(self._flatten(arguments))
        return self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> Any:
        # Plain loops, because a comprehension costs a tenth of a small program's time.
        blocks: list[Block] = []
        for x, form in zip(arguments, self._forms):  # noqa: B905
            is_ready = type(x) is Array and x._live is form
            blocks.append(x._block if is_ready else self._convert(x, form, len(blocks)))
        if self._donated:
            self._take_over(arguments, blocks)
        with self._lock:
            for form, _, pool in self._fresh:
                blocks.append(pool.pop() if pool else form.memory(form.size))
            for place in self._donated:  # A callback may raise when they are half overwritten.
                if type(x := arguments[place]) is Array:
                    x._live = x._pool = None
            self._execute(blocks)
        if self._nesting is None:
            form, place, pool = self._results[0]
            return Array(form, blocks[place], pool)
        return self._nesting([Array(form, blocks[n], pool) for form, n, pool in self._results])

    def _flatten(self, arguments: tuple[Any, ...]) -> Iterator[Any]:
        parameters = self.program.visible.parameters
        if len(arguments) != len(parameters):
            wanted = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
            listed = repr(TupleShape(parameters[:8]))[:-1] + ", ..." * (len(parameters) > 8) + ")"
            raise ArgumentError(
                f"the program takes {wanted} {listed}, but was given {len(arguments)}"
            )
        for number, (shape, argument) in enumerate(zip(parameters, arguments, strict=True)):
            yield from self._arrays_in(argument, shape, number)

    def _arrays_in(self, argument: Any, shape: AnyShape, number: int) -> Iterator[Any]:
        if isinstance(shape, Shape):
            yield argument
        elif isinstance(argument, tuple | list) and len(argument) == len(shape.elements):
            for item, element in zip(argument, shape.elements, strict=True):
                yield from self._arrays_in(item, element, number)
        else:
            raise ArgumentError(f"{self._describe(number)} needs a tuple like {shape}")

    def _describe(self, number: int) -> str:
        return f"argument {number} ({self.program.visible.names[number]})"

    def _name_of(self, position: int) -> str:
        parameters = self.program.visible.parameters
        return self._describe(
            [n for n, shape in enumerate(parameters) for _ in leaves(shape)][position]
        )

    def _convert(self, x: Any, form: Form, position: int) -> Block:
        """The block for an argument that is not already an `Array` of the right form."""
        if type(x) is not np.ndarray or x.dtype is not form.dtype or x.shape != form.dims:
            x = self._checked(x, form, position)
            if type(x) is Array:
                if x._live is form:
                    return x._block
                x = x._values()
        flags = x.flags
        if form.is_plain and form.memory is HostBlock and flags.c_contiguous and flags.aligned:
            return LentBlock(x)
        return form.memory.lending(form.encode(np.require(x, requirements="A")))

    def _checked(self, x: Any, form: Form, position: int) -> Any:
        shape = form.shape
        if type(x) is Array and x._live is None:
            raise ArgumentError(f"{self._name_of(position)} was donated to an earlier call")
        try:
            values = _python_number(x, shape) if type(x) in (int, float, complex) else borrow(x)
        except ArgumentError as error:
            raise ArgumentError(f"{self._name_of(position)} must be {shape}, but {error}") from None
        if values.dtype != form.dtype or values.shape != form.dims:
            given = Shape(BY_NUMPY[values.dtype], values.shape)
            raise ArgumentError(f"{self._name_of(position)} must be {shape}, but it is {given}")
        return values

    def _take_over(self, arguments: Sequence[Any], blocks: list[Block]) -> None:
        """Makes sure that nobody else can see the blocks that the program will overwrite."""
        repeats = len(set(blocks)) < len(blocks)
        for place in self._donated:
            x, block = arguments[place], blocks[place]
            is_shared = type(x) is Array and x._block is block and x._shared
            if is_shared or block.is_borrowed or (repeats and blocks.count(block) > 1):
                blocks[place] = block.copy(self._forms[place].size)

    def __repr__(self) -> str:
        signature = self.program.visible
        types = f"{TupleShape(signature.parameters)} -> {signature.result}"
        count = len(self.kernels)
        return f"<Executable {types}: {count} kernel{'s' * (count != 1)} on {self.backend}>"

    def _repr_html_(self) -> str:
        return f"<p><code>{html.escape(repr(self))}</code></p>{self.module._repr_svg_()}"


def _nesting(result: AnyShape) -> Callable[[list[Array]], Any] | None:
    """What puts the arrays of a result into its tuples, if it has any."""
    if isinstance(result, Shape):
        return None
    is_flat = all(isinstance(element, Shape) for element in result.elements)
    return tuple if is_flat else lambda arrays: unflatten(result, iter(arrays))


def _python_number(x: complex, shape: Shape) -> Any:
    """A Python number has no width of its own, so it takes that of a parameter of its kind."""
    dtype = shape.dtype
    if dtype.kind == "complex" or (dtype.is_float and type(x) is not complex):
        return np.array(x, dtype.numpy)
    if dtype.is_integer and type(x) is int and dtype.limits[0] <= x <= dtype.limits[1]:
        return np.array(x, dtype.numpy)
    return as_numpy(x, "it")
