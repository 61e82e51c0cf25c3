"""A test case is a module with its arguments. The interpreter says what it should give."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from xlapy.hlo import interpreter, ops
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.elementwise import widen
from xlapy.hlo.shape import leaves
from xlapy.passes.expanders import expand_meaningless_ops
from xlapy.passes.fusion.reads import swept_dims


@dataclass(frozen=True)
class Case:
    """A module, which must no longer change, with one argument for each parameter."""

    module: Module
    arguments: list[Any]

    def expected(self) -> Any:
        """The interpreter's result."""
        return self._expected

    @cached_property
    def _expected(self) -> Any:
        module = self.module
        if self.find(ops.CustomCall, ops.RngBitGenerator, ops.Unsupported):
            expand_meaningless_ops(module := module.copy())
        return interpreter.evaluate(module.entry, *self.arguments)

    @cached_property
    def instructions(self) -> list[Instruction]:
        return self.module.instructions()

    def find(self, *kinds: type[ops.Op]) -> list[Instruction]:
        return [x for x in self.instructions if isinstance(x.op, kinds)]

    @property
    def has_sums(self) -> bool:
        """Whether some op combines many elements, in an order that a compiler may choose."""
        algorithms = ops.Fft, ops.TriangularSolve, ops.Cholesky, ops.SelectAndScatter
        return bool(self.find(ops.Reduction, ops.Contraction, ops.Scatter, *algorithms))

    @property
    def longest_sum(self) -> int:
        sweeps = self.find(ops.Reduction, ops.Contraction)
        return max((math.prod(swept_dims(x)) for x in sweeps), default=1)

    @property
    def size(self) -> tuple[int, int, int]:
        """What shrinking lowers: the instructions that compute, all of them, and their elements."""
        computing = (x for x in self.instructions if not isinstance(x.op, ops.Broadcast))
        elements = sum(leaf.size for x in self.instructions for leaf in leaves(x.shape))
        count = len(self.instructions) + len(self.module.aliases)
        return sum(bool(x.operands) for x in computing), count, elements

    def __str__(self) -> str:
        names = (x.name for x in self.module.entry.parameters)
        with np.printoptions(threshold=64, linewidth=100):
            listed = [f"{name} = {x!r}" for name, x in zip(names, self.arguments, strict=True)]
        return "\n".join([str(self.module), *listed])

    def as_python(self) -> str:
        """The arguments as an expression, which needs `np`, `inf` and `nan`."""
        return f"[{', '.join(map(_spelt, self.arguments))}]"


def _spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({''.join(f'{_spelt(item)}, ' for item in value)})"
    numbers = widen(value).ravel().tolist()
    # The text of a complex number loses the sign of a zero, and cannot hold an infinity.
    texts = (f"complex({n.real}, {n.imag})" if isinstance(n, complex) else str(n) for n in numbers)
    return f"np.array([{', '.join(texts)}], {value.dtype.name!r}).reshape({value.shape})"
