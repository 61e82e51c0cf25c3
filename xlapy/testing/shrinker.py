"""Makes a failing program small, while it still fails in the same way.

It tries an instruction as the root, an operand in place of its user, a parameter in place of what
computes it, and smaller sizes. Each cut keeps the values that the interpreter gave.

XLA counterpart: hlo_bisect.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from xlapy.compiler import parse
from xlapy.errors import XlapyError
from xlapy.hlo import interpreter, ops
from xlapy.hlo.element_type import BY_NUMPY
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.shape import Shape, flatten, leaves
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.passes.fusion.reads import swept_dims


@dataclass(frozen=True)
class Case:
    """A module with one argument for each parameter."""

    module: Module
    arguments: list[Any]

    def expected(self) -> Any:
        """The interpreter's result."""
        module = self.module.copy()
        expand_meaningless_ops(module)
        return interpreter.evaluate(module.entry, *self.arguments)

    @property
    def has_sums(self) -> bool:
        """Whether some op combines many elements, in an order that a compiler may choose."""
        kinds = ops.Contraction, ops.Fft, ops.TriangularSolve, ops.Cholesky
        return any(x.op.computations or isinstance(x.op, kinds) for x in self.module.instructions())

    @property
    def longest_sum(self) -> int:
        sweeps = (
            x
            for x in self.module.instructions()
            if isinstance(x.op, ops.Reduction | ops.Contraction)
        )
        return max((math.prod(swept_dims(x)) for x in sweeps), default=1)

    @property
    def size(self) -> tuple[int, int, int]:
        instructions = self.module.instructions()
        elements = sum(leaf.size for x in instructions for leaf in leaves(x.shape))
        return sum(bool(x.operands) for x in instructions), len(instructions), elements

    def __str__(self) -> str:
        names = (x.name for x in self.module.entry.parameters)
        listed = (f"{name} = {value!r}" for name, value in zip(names, self.arguments, strict=True))
        return "\n".join([str(self.module), *listed])

    def as_python(self) -> str:
        """The arguments as an expression that gives the same bits."""

        def spelt(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({''.join(f'{spelt(item)}, ' for item in value)})"
            numbers = value.astype(BY_NUMPY[value.dtype].compute_type.numpy).ravel().tolist()
            return f"np.array({numbers}, {value.dtype.name!r}).reshape({value.shape})".replace(
                "nanj", "nan * 1j"
            ).replace("infj", "inf * 1j")

        return f"[{', '.join(map(spelt, self.arguments))}]"


def shrink(case: Case, fails: Callable[[Case], object]) -> Case:
    """The smallest case that is found for which `fails` is true."""
    while True:
        smaller = (own for own in _candidates(case) if own.size < case.size and fails(own))
        if (found := next(smaller, None)) is None:
            return case
        case = found


def _candidates(case: Case) -> Iterator[Case]:
    order = case.module.entry.post_order()
    values = dict(zip(order, _rebuilt(case, None, {}, order).expected(), strict=True))
    root, computed = order[-1], [x for x in order if x.operands]
    # Cutting in the middle first makes a long program take few tries.
    halving = sorted(range(len(computed)), key=lambda n: -((n + 1) & -(n + 1)))
    yield _rebuilt(case, root, {})
    for x in (computed[n] for n in halving):
        yield _rebuilt(case, x, {})
        if x is not root:
            yield _rebuilt(case, root, {x: values[x]})
    for x in computed:
        yield from (_rebuilt(case, root, {x: y}) for y in x.operands if y.shape == x.shape)
        if isinstance(x.op, ops.Call):
            yield Case(Module(case.module.name, x.op.callee), [values[y] for y in x.operands])
    yield from _resized(case)


def _rebuilt(
    case: Case,
    root: Instruction | None,
    changes: dict[Instruction, Any],
    every: list[Instruction] | None = None,
) -> Case:
    """What `root` needs, or a tuple of `every` instruction. A change is an operand or a value."""
    old, new, arguments = case.module.entry, Computation("main"), list[Any]()
    given = dict(zip(old.parameters, case.arguments, strict=True)) | changes
    cut = [x for x, value in changes.items() if not isinstance(value, Instruction)]
    copies: dict[Instruction, Instruction] = {}

    def copy_of(x: Instruction) -> Instruction:
        if x not in copies:
            copies[x] = new.parameter(x.shape, x.name)
            arguments.append(given[x])
        return copies[x]

    for x in old.post_order(every or [root or old.root], skip=[*cut, *old.parameters]):
        copies[x] = (
            copy_of(changes[x]) if x in changes else new.add_copy(x, *map(copy_of, x.operands))
        )
    new.root = copy_of(root) if root else new.add(ops.Tuple(), *map(copy_of, every or ()))
    for x in list(new.graph):
        new.remove_if_unused(x)
    return Case(Module(case.module.name, new), arguments)


def _resized(case: Case) -> Iterator[Case]:
    """One size is made smaller wherever the text has it. Most such modules do not verify."""
    if not all(isinstance(x.shape, Shape) for x in case.module.entry.parameters):
        return
    text = str(case.module)
    for size in sorted(
        {n for x in flatten(tuple(case.arguments)) for n in x.shape if n > 1}, reverse=True
    ):
        for smaller in dict.fromkeys((1, 2, size // 2, size - 1)):
            with suppress(XlapyError):
                module = parse(re.sub(rf"(?<=[\[,:]){size}(?=[\],:])", str(smaller), text))
                shapes = [x.array.dims for x in module.entry.parameters]
                for end in 0, -1:
                    cuts = (
                        [slice(-n, None) if end and n else slice(n) for n in dims]
                        for dims in shapes
                    )
                    parts = [np.array(x[*cut]) for x, cut in zip(case.arguments, cuts, strict=True)]
                    yield Case(module, parts)
