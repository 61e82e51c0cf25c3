"""How the values of attributes are spelt, in both directions.

>>> PADDING.parse("1_4_1x0_-2")
((1, 4, 1), (0, -2, 0))
>>> PADDING.format(((1, 4, 1), (0, -2, 0)))
'1_4_1x0_-2_0'

XLA counterpart: HloParserImpl::ParseAttributes and HloInstruction::PrintExtraAttributes.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Codec(NamedTuple):
    parse: Callable[[str], Any]  # Raises ValueError.
    format: Callable[[Any], str]


def _matching(pattern: str, text: str) -> re.Match[str]:
    if (match := re.fullmatch(pattern, text, re.DOTALL | re.ASCII)) is None:
        raise ValueError(text)
    return match


def items(text: str) -> list[str]:
    """The parts of `{a, b, c}`."""
    inside = _matching(r"\{(.*)\}", text)[1].strip()
    return [item.strip() for item in inside.split(",")] if inside else []


def _list_of(item: Codec, separator: str = ",") -> Codec:
    return Codec(
        lambda text: tuple(map(item.parse, items(text))),
        lambda values: "{" + separator.join(map(item.format, values)) + "}",
    )


def choice(*words: str) -> Codec:
    return Codec(lambda text: _matching("|".join(words), text)[0], str)


def _parse_range(text: str) -> tuple[int, int, int]:
    start, limit, stride = _matching(r"\[\s*(-?\d+):(-?\d+)(?::(-?\d+))?\s*\]", text).groups("1")
    return int(start), int(limit), int(stride)


def _parse_padding(text: str) -> tuple[tuple[int, ...], ...]:
    axes = (_matching(r"(-?\d+)_(-?\d+)(?:_(-?\d+))?", axis) for axis in text.split("x") if text)
    return tuple(tuple(map(int, axis.groups("0"))) for axis in axes)


INTEGER = Codec(int, str)
INTEGERS = _list_of(INTEGER)
AXIS = Codec(lambda text: int(_matching(r"\{\s*(\d+)\s*\}", text)[1]), lambda axis: f"{{{axis}}}")
BOOLEAN = Codec(
    lambda text: choice("true", "false").parse(text) == "true", lambda b: str(b).lower()
)
VERBATIM = Codec(str, str)
STRING = Codec(lambda text: _matching(r'"(.*)"', text)[1], lambda text: f'"{text}"')
RANGES = _list_of(
    Codec(_parse_range, lambda r: f"[{r[0]}:{r[1]}]" if r[2] == 1 else "[{}:{}:{}]".format(*r)),
    ", ",
)
PADDING = Codec(_parse_padding, lambda axes: "x".join("_".join(map(str, axis)) for axis in axes))

# These two deal in names. The parser and the printer swap them for computations.
COMPUTATION = Codec(lambda text: _matching(r"%?([\w.\-]+)", text)[1], str)
COMPUTATIONS = _list_of(COMPUTATION, ", ")
