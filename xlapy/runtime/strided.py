"""Makes a dense copy of a strided array on its own device, with a program that xlapy compiles.

    x[::2, ::-1]    ->    gather(words, row * 2 * width - column + width - 1)

There is one program for each shape and strides, wherever the array starts.

PyTorch counterpart: Tensor.contiguous.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from xlapy.hlo.element_type import integer_type
from xlapy.hlo.shape import Dims, Shape
from xlapy.options import Options
from xlapy.program import ALIGNMENT
from xlapy.runtime.array import Array, Block, form_of
from xlapy.runtime.dlpack import Memory


def dense_copy(memory: Memory, backend: str, block_at: Callable[[int], Block]) -> Array:
    """`block_at` gives the device's memory from an address on."""
    assert memory.strides is not None
    size = memory.shape.dtype.bits // 8
    word = math.gcd(8, size, memory.address, *memory.strides)  # The widest that is aligned.
    dims, steps = (*memory.shape.dims, size // word), (*(n // word for n in memory.strides), 1)
    executable, lowest = _gatherer(backend, word, dims, steps)
    # A kernel's operand must be aligned, so it starts a little early.
    early = (first := memory.address + lowest * word) % ALIGNMENT
    copy = executable(Array(executable._forms[0], block_at(first - early)), early // word)
    return Array(form_of(memory.shape, copy._form.memory), copy._share())


@lru_cache(maxsize=64)
def _gatherer(backend: str, word: int, dims: Dims, steps: Dims) -> tuple[Any, int]:
    """The program, and the position of the lowest word from that of the first."""
    from xlapy.compiler import compile  # It imports this module.

    reaches = [(size - 1) * step for size, step in zip(dims, steps, strict=True)]
    lowest, span = sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
    dtype, count = integer_type("unsigned", 8 * word), math.prod(dims)
    index = Shape(integer_type("signed", 32 if max(span, count) < 2**31 else 64), (count,))

    def filled(name: str, value: int) -> str:
        scalar = f"{name}.0 = {index.dtype}[] constant({value})"
        return f"{scalar} {name} = {index} broadcast({name}.0), dimensions={{}}"

    lines, axes = [filled("position0", -lowest)], [a for a, size in enumerate(dims) if size > 1]
    for n, axis in enumerate(axes):
        lines += [
            f"grid{n} = {index.with_dims(dims[a] for a in axes)} iota(), iota_dimension={n}",
            f"index{n} = {index} reshape(grid{n})",
            filled(f"step{n}", steps[axis]),
            f"offset{n} = {index} multiply(index{n}, step{n})",
            f"position{n + 1} = {index} add(position{n}, offset{n})",
        ]
    text = f"""ENTRY dense_copy {{
      memory = {dtype}[{span + ALIGNMENT // word}] parameter(0)
      early = s32[] parameter(1)
      words = {dtype}[{span}] dynamic-slice(memory, early), dynamic_slice_sizes={{{span}}}
      {" ".join(lines)}
      dense = {dtype}[{count}] gather(words, position{len(axes)}), offset_dims={{}},
        collapsed_slice_dims={{0}}, start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1}}
    }}"""
    return compile(text, backend, Options(autotune_seconds=0)), lowest
