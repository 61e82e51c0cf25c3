"""The text of a constant, which keeps every bit in both directions.

>>> from xlapy.hlo.element_type import F32
>>> value = parse_literal("{ {0.1, -0}, {inf, -nan} }", Shape(F32, (2, 2)))
>>> format_literal(value)
'{{0.1, -0}, {inf, -nan}}'

XLA counterpart: Literal::ToString and HloParserImpl::ParseLiteral.
"""

import math
import re
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from xlapy.errors import ParseError
from xlapy.hlo.element_type import BY_NUMPY, ElementType
from xlapy.hlo.shape import Shape

_SEPARATORS = str.maketrans("{}(),", "     ")


def parse_literal(text: str, shape: Shape) -> npt.NDArray[Any]:
    if "..." in text:
        raise ParseError(
            "its values were left out as {...}; print them with as_text(dialect='hlo'), "
            "as_hlo_text(print_large_constants=True) or --xla_dump_large_constants=true"
        )
    words = re.sub(r"nan\((0x\w+)\)", r"nan:\1", text).translate(_SEPARATORS).split()
    parts = 2 if shape.dtype.kind == "complex" else 1
    if len(words) != shape.size * parts:
        raise ParseError(f"it has {len(words) // parts} values, but {shape} needs {shape.size}")
    # Even an empty array has braces for each row, so the text bounds the work of printing it.
    lacks_rows = not words and math.prod(shape.dims[: shape.dims.index(0)]) > text.count("{")
    if lacks_rows or (
        words and parts == 1 and _skeleton(text) != _skeleton(_nest(["0"] * shape.size, shape.dims))
    ):
        raise ParseError(f"its braces and commas do not match {shape}")
    try:
        values = _parse_numbers(words, shape.dtype.real_type)
    except ValueError as error:
        raise ParseError(f"a value is not a valid {shape.dtype}: {error}") from None
    return values.view(shape.dtype.numpy).reshape(shape.dims)


def _skeleton(text: str) -> str:
    return re.sub(r"[^{},]+", "", text)


def _parse_numbers(words: list[str], dtype: ElementType) -> npt.NDArray[Any]:
    if not dtype.is_float:
        integers = [int({"true": "1", "false": "0"}.get(word, word)) for word in words]
        lowest, highest = dtype.limits
        for number in integers:
            if not lowest <= number <= highest:
                raise ValueError(f"{number} is out of range")
        return np.array(integers, dtype.compute_type.numpy).astype(dtype.numpy)
    with np.errstate(all="ignore"):
        values = np.array([word.partition(":")[0] for word in words], float).astype(dtype.numpy)
    bits, mantissa = values.view(f"u{values.itemsize}"), 2 ** ml_dtypes.finfo(dtype.numpy).nmant
    for position in np.flatnonzero(values != values):
        if payload := words[position].partition(":")[2]:
            if not 0 < int(payload, 16) < mantissa:
                raise ValueError(f"the NaN payload {payload} is out of range")
            bits[position] = int(bits[position]) // mantissa * mantissa + int(payload, 16)
    return values


def format_literal(value: npt.NDArray[Any]) -> str:
    dtype = BY_NUMPY[value.dtype]
    flat = np.ascontiguousarray(value).reshape(-1).view(dtype.real_type.numpy)
    if dtype.real_type.is_float:
        words = [_format_float(x) for x in flat]
    else:
        words = [str(x).lower() for x in flat.tolist()]
    if dtype.kind == "complex":
        words = [f"({a}, {b})" for a, b in zip(words[::2], words[1::2], strict=True)]
    return _nest(words, value.shape)


def _nest(words: list[str], dims: tuple[int, ...]) -> str:
    for axis in reversed(range(len(dims))):
        size, rows = dims[axis], range(math.prod(dims[:axis]))
        words = ["{" + ", ".join(words[row * size : (row + 1) * size]) + "}" for row in rows]
    return words[0]


def _format_float(x: Any) -> str:
    if x == x:
        return str(x if x.itemsize > 2 else np.float32(x)).removesuffix(".0")
    bits, width = int(x.view(f"u{x.itemsize}")), ml_dtypes.finfo(x.dtype).nmant
    payload = bits & ((1 << width) - 1)
    is_plain = x.itemsize == 1 or payload == 1 << (width - 1)
    sign = "-" if bits >> (8 * x.itemsize - 1) else ""
    return f"{sign}nan" if is_plain else f"{sign}nan({payload:#x})"
