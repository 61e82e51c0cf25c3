"""Hypothesis strategies for whole programs, whose results are exact in any order of summing."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np
from hypothesis import strategies as st

from xlapy.hlo import ops
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.graph import Alias, Computation, Instruction, Module
from xlapy.hlo.shape import Dims, Shape
from xlapy.passes.dce import eliminate_dead_code
from xlapy.testing.growth import MAX_ELEMENTS, SIZES, TYPES, Growth

Program = tuple[Module, list[Any]]

# fmt: off
MOVEMENT = ["transpose", "reshape", "broadcast", "slice", "pad", "concatenate", "reverse", "binary",
            "convert"]
REDUCTIONS = ["normalise", "binary", "reduce", "transpose", "dot", "argmax", "pool", "cumulative",
              "reshape", "convolution"]
# fmt: on
INDEXED = ["gather", "scatter", "update", "dynamic_slice", "sort", "select", "binary"]
FLAT = [*MOVEMENT, *REDUCTIONS, *INDEXED]
CONTROL = ["loop", "conditional", "call", "update", "binary", "reverse", "scatter"]
# The kind "random_bits" is in no family, since it takes seconds to compile.
EXPANDED = ["top_k", "unpool", "map", "bits", "fourier", "solve", "cholesky", "scan"]
FAMILIES = {
    "movement": MOVEMENT,
    "reductions": REDUCTIONS,
    "indexed": INDEXED,
    "control": CONTROL,
    "all": FLAT + CONTROL + EXPANDED,
}
SWEEPS = ["reduce", "reduce", "normalise", "argmax", "cumulative"]


def _is_small(sizes: Dims) -> bool:
    return math.prod(sizes) <= MAX_ELEMENTS // 4


element_types = st.sampled_from(TYPES)
dims = st.lists(st.sampled_from(SIZES), max_size=3).map(tuple).filter(_is_small)
# One seed for all choices, since Hypothesis favours short programs and the start of each list.
generators = st.integers(0, 2**64).map(Random)


@st.composite
def programs(
    draw: st.DrawFn,
    kinds: Sequence[str] = FAMILIES["all"],
    types: st.SearchStrategy[ElementType] = element_types,
    steps: int = 7,
) -> Program:
    """A module, which may donate some arguments, and its arguments. Hypothesis can shrink it."""
    shape = Shape(draw(types), draw(dims))
    return _grown(
        draw(st.randoms(use_true_random=False)), shape, kinds, draw(st.integers(1, steps))
    )


def focused_programs() -> st.SearchStrategy[Program]:
    """Each has only a few kinds of op, which therefore meet each other. Some have a long axis.

    A rule for a transpose of a broadcast would hardly ever fire among thirty kinds. Hypothesis
    cannot shrink these programs, but `shrink` can.
    """
    return generators.map(focused_program)


def focused_program(random: Random) -> Program:
    dtype, steps = random.choice(TYPES), random.randint(2, 7)
    if random.random() < 0.12:  # Long enough for many warps, or to be split among blocks.
        length = random.randrange(500, random.choice([5000, 70_000]))
        sizes = random.sample([length, random.randint(1, 3)], 2)
        return _grown(random, Shape(dtype, tuple(sizes)), SWEEPS, min(steps, 3))
    sizes = random.choices(
        random.choice([SIZES[:4], SIZES]), k=random.choice([0, 1, 2, 2, 3, 3, 3])
    )
    while not _is_small(tuple(sizes)):
        sizes.pop()
    families = random.choices(list(FAMILIES.values()), k=random.randint(1, 2))
    kinds = [random.choice(random.choice(families)) for _ in range(random.randint(2, 4))]
    return _grown(random, Shape(dtype, tuple(sizes)), kinds, steps)


def _grown(random: Random, shape: Shape, kinds: Sequence[str], steps: int) -> Program:
    entry = Computation("main")
    growth = Growth(random, [entry.parameter(shape)], kinds, is_entry=True)
    growth.grow(steps)
    results = growth.results()
    module, aliases = finished("random", entry, results), {}
    for position, result in enumerate(results):
        fitting = [n for n, x in enumerate(entry.parameters) if x.shape == result.shape]
        if fitting and random.randint(0, 1):
            number = random.choice(fitting)
            aliases[number] = Alias((position,), number, ())
    module.aliases = tuple(aliases.values())
    # Values of one sign show a zero that has strayed into a maximum or a minimum.
    signs = (-4, 8), (-4, 8), (-8, 0), (1, 8)
    generator = np.random.default_rng(random.randint(0, 9))
    return module, [
        generator.integers(*random.choice(signs), x.array.dims).astype(x.array.dtype.numpy)
        for x in entry.parameters
    ]


def finished(name: str, entry: Computation, results: Sequence[Instruction]) -> Module:
    entry.root = entry.add(ops.Tuple(), *results)
    for computation in (module := Module(name, entry)).computations():
        eliminate_dead_code(computation)
    return module
