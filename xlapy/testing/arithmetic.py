"""Random elementwise programs on the values where algebra and floating point part ways.

`x + 0`, `x * 0` and `x - x` are all easy to simplify and all wrong to, so constants are mostly 0
and 1, operands repeat, and arguments are full of NaN, infinities and zeros of both signs.
"""

from __future__ import annotations

from collections.abc import Collection
from random import Random
from typing import Any

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import BF16, F16, F32, F64, PRED, S8, S32, U8, U32, ElementType
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.elementwise import FUNCTIONS
from xlapy.hlo.shape import Shape
from xlapy.testing.programs import Program, finished, generators

TYPES = F32, F32, F32, F32, S32, S32, BF16, F16, F64, S8, U8, U32, PRED
COMMON = "add", "subtract", "multiply", "divide", "negate", "maximum", "minimum"
# Every backend gives the interpreter's bits for these. The others promise only a few ulp.
EXACT = (
    *COMMON,
    *("abs", "sign", "remainder", "floor", "ceil", "round-nearest-even", "round-nearest-afz"),
    *(name for name, function in FUNCTIONS.items() if "float" not in function.kinds),
)


def awkward_values(dtype: ElementType) -> Any:
    """Where arithmetic goes wrong: both zeros, NaN, infinities, and the ends of the range."""
    if not dtype.is_float:
        least, most = (0, 1) if dtype is PRED else dtype.limits
        usual = (n for n in (0, 1, 2, 3, 7, 31, 32, 100, -1, -2, -7) if least <= n <= most)
        return np.array([*usual, least, most], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = np.array(
        [0, 1, 2, 0.5, 0.1, 2.5, 3, 1000, info.smallest_normal, info.max, np.inf], float
    )
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype.numpy)


def arithmetic_programs(
    steps: int = 8, functions: Collection[str] = tuple(FUNCTIONS)
) -> st.SearchStrategy[Program]:
    """Elementwise ops of every kind on awkward values. Each step is a result."""
    return generators.map(lambda random: arithmetic_program(random, steps, functions))


def arithmetic_program(
    random: Random, steps: int = 8, functions: Collection[str] = tuple(FUNCTIONS)
) -> Program:
    entry, shape = Computation("main"), Shape(random.choice(TYPES), (128,))
    values, awkward = [entry.parameter(shape) for _ in range(2)], awkward_values(shape.dtype)

    def operand() -> Instruction:
        if random.random() < 0.25:
            likely = awkward[: random.choice([2, 2, 3, len(awkward)])]
            return builder.full(values[0], shape, random.choice(list(likely)))
        return values[-1] if random.random() < 0.4 else random.choice(values)

    names = [n for n in functions if shape.dtype.kind in FUNCTIONS[n].kinds and n != "complex"]
    # A program keeps to a few ops, so that they meet each other as rules expect.
    menus = [names, [name for name in names if name in COMMON], ["compare", "clamp", "convert"]]
    chosen = [random.choice(random.choice(list(filter(None, menus)))) for _ in range(3)]
    for _ in range(steps):
        name, x, y = random.choice(chosen), operand(), operand()
        if name == "compare":
            test = builder.compare(random.choice(["LT", "LE", "GT", "GE", "EQ", "NE"]), x, y)
            made = random.choice(
                [test, builder.select(test, x, y), builder.select(test, y, operand())]
            )
        elif name == "clamp":
            made = builder.make(ops.Clamp(), operand(), x, y)
        elif name == "convert":
            made = builder.convert(x, random.choice(TYPES))
        else:
            made = builder.apply(name, *(x, y)[: FUNCTIONS[name].arity])
        values.append(builder.convert(made, shape.dtype))
    arguments = [np.array(random.choices(awkward, k=shape.size), awkward.dtype) for _ in range(2)]
    return finished("arithmetic", entry, values[2:]), arguments
