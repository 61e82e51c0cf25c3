"""Cuts HLO text into words, brackets and shapes, and knows the line of each.

>>> scanner = Scanner("f32[2,<=3]{0,1} /* a comment */ parameter(0)")
>>> scanner.shape(), scanner.name(), scanner.value()
(f32[2,<=3]{0,1}, 'parameter', '(0)')

XLA counterpart: HloLexer.
"""

import itertools
import math
import re
from typing import NoReturn

from xlapy.errors import ParseError
from xlapy.hlo.element_type import BY_NAME
from xlapy.hlo.shape import AnyShape, Shape, TupleShape
from xlapy.limits import MAX_CHARACTERS, MAX_ELEMENTS, MAX_INSTRUCTIONS, MAX_NESTING, MAX_RANK

_STRING = r'"(?:[^"\\]|\\.)*+"'
_COMMENT = r"//[^\n]*|/\*.*?\*/"
_SPACE = re.compile(rf"(?:[\s\ufeff]++|{_COMMENT})*+", re.DOTALL)
_NAME = re.compile(r"%?([A-Za-z_][\w.\-]*)", re.ASCII)
_ARRAY = re.compile(r"([a-z]\w*)\[([^\[\]\n]*)\](?:\{([\d, ]*)(?::[^{}]*)?\})?", re.ASCII)
_ASIDE = rf'{_STRING}|{_COMMENT}|(?:"|/\*).*'  # One that is never closed takes all the rest.
_PIECE = re.compile(rf'{_ASIDE}|[^"/()\[\]{{}}]+|.', re.DOTALL)
_DEFINITION = re.compile(rf"{_ASIDE}|(=)\s*+(?:\(|\w++\[)", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|[^\s,()\[\]{{}}/\"]+", re.DOTALL)


def abridged(message: str) -> str:
    """A message may quote the text, or a shape, and those can be of any length."""
    return message if len(message) < 600 else f"{message[:400]} ... {message[-150:]}"


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        advice = "pass large constants as arguments"
        raise ParseError(f"the text has over {MAX_CHARACTERS:,} characters; {advice}")
    if text.count("=") > MAX_INSTRUCTIONS:
        definitions = (found for found in _DEFINITION.finditer(text) if found[1])
        if next(itertools.islice(definitions, MAX_INSTRUCTIONS, None), None):
            raise ParseError(f"the text has over {MAX_INSTRUCTIONS:,} instructions")


class Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.position = text.replace("\r\n", "\n").replace("\r", "\n"), 0
        self.context = ""  # What is being read, for errors.
        self._line, self._counted = 1, 0
        self._advance(0)

    @property
    def line(self) -> int:
        if self.position < self._counted:
            self._line, self._counted = 1, 0
        self._line += self.text.count("\n", self._counted, self.position)
        self._counted = self.position
        return self._line

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def fail(self, message: str, line: int | None = None) -> NoReturn:
        raise ParseError(f"line {line or self.line}: {abridged(message)}")

    def expected(self, wanted: str) -> NoReturn:
        if self.at_end:
            last_line = self.text.rstrip().count("\n") + 1
            self.fail(f"the text ends inside {self.context or 'the module'}", last_line)
        found = self.text[self.position : self.position + 30].splitlines()[0]
        self.fail(f"expected {wanted}, found {found!r}")

    def _advance(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        self.position = space.end() if space else position

    def peek(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.position)

    def match(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self._advance(found.end())
        return found

    def accept(self, symbol: str) -> bool:
        if found := self.text.startswith(symbol, self.position):
            self._advance(self.position + len(symbol))
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            self.expected(repr(symbol))

    def name(self) -> str:
        found = self.match(_NAME) or self.expected("a name")
        if self.position == found.end() and not self.peek(r"[=,(){}:]|\Z"):
            self.fail(f"{self.text[self.position]!r} cannot be part of a name")
        return found[1]

    def value(self) -> str:
        """A word, a string or a group in brackets, as text without its comments."""
        if not self.peek(r"[(\[{]"):
            return (self.match(_WORD) or self.expected("a value"))[0]
        depth, pieces = 0, []
        for found in _PIECE.finditer(self.text, self.position):
            piece = found[0]
            pieces.append(" " if piece.startswith(("//", "/*")) else piece)
            depth += (piece in "([{") - (piece in ")]}")
            if depth == 0:
                self._advance(found.end())
                return "".join(pieces)
        self.position = len(self.text)
        self.expected("a closing bracket")

    @property
    def at_shape(self) -> bool:
        return bool(self.peek(r"\(|\w+\["))

    def shape(self, depth: int = 0) -> AnyShape:
        if not self.accept("("):
            return self._array_shape()
        if depth == MAX_NESTING:
            self.fail(f"tuples are nested too deeply (more than {MAX_NESTING} levels)")
        elements: list[AnyShape] = []
        while not self.accept(")"):
            if elements:
                self.expect(",")
            elements.append(self.shape(depth + 1))
        return TupleShape(tuple(elements))

    def _array_shape(self) -> Shape:
        found = self.peek(_ARRAY) or self.expected("a shape")
        if found[1] not in BY_NAME:
            self.fail(f"unknown element type {found[1]!r}")
        sizes = [size.strip() for size in found[2].split(",")] if found[2].strip() else []
        if sizes and found[1] == "token":
            self.fail("a token has no dimensions")
        if "?" in sizes:
            self.fail("'?' is a dynamic dimension; shapes must be static, or bounded as in [<=8]")
        if len(sizes) > MAX_RANK:
            self.fail(f"a rank of {len(sizes)} is too high (the limit is {MAX_RANK})")
        if not all(re.fullmatch(r"(<=)?[0-9]{1,30}", size) for size in sizes):
            self.expected("a shape")
        dims = tuple(int(size.removeprefix("<=")) for size in sizes)
        if (count := math.prod(size for size in dims if size)) > MAX_ELEMENTS:
            self.fail(f"{count} elements are too many for one array (the limit is 2^48)")
        layout = tuple(int(axis[:9]) for axis in re.findall(r"\d+", found[3] or "")) or None
        if layout and sorted(layout) != list(range(len(dims))):
            self.fail(f"the layout of {found[0]} does not list each dimension once")
        self._advance(found.end())
        dynamic = tuple(axis for axis, size in enumerate(sizes) if size.startswith("<="))
        return Shape(BY_NAME[found[1]], dims, layout, dynamic)
