"""The kernel IR: a tree of loops whose leaves are lines of Python, and its printer.

>>> from xlapy.passes.fusion.reads import Step
>>> code = Writer()
>>> with code.loop(Step("k", 4), code.top) as body:
...     x = code.let(body, "x.1", "k * 2")
...     y = code.let(code.top, "y", "f32(1)", "Needs no k, so it goes before the loop.")
>>> print("\\n".join(code.top.render()))
y = f32(1)  # Needs no k, so it goes before the loop.
for k in range(4):
    x_1 = k * 2

A loop joins its parent only when it is finished. So a statement may be added to any enclosing
scope at any time, and each value lives in the outermost scope where its index is known.
"""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from xlapy.codegen import language
from xlapy.indexing import Expression, Variable
from xlapy.passes.fusion.reads import Step, innermost_step

_OWN_WORDS = "cuda block thread task first last row lane warp level"
_OWN_WORDS += " group half pair down along term key_group tile_key"
_OWN_WORDS += " own_block own_thread cluster rank mail meeting new_half old_half distance"
RESERVED = frozenset([*keyword.kwlist, *vars(builtins), *vars(language), *_OWN_WORDS.split()])


def identifier(hint: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:48]
    if not re.fullmatch(r"[A-Za-z]\w*", stem) or re.fullmatch(r"(k|step)\d*", stem):
        stem = f"v{stem}"
    return stem + "s" * stem.endswith(("_row", "_lane"))  # Such names are those of lanes.


class Names:
    """Turns any text into a fresh identifier. This is the only way that user text enters code."""

    def __init__(self) -> None:
        self.taken = dict.fromkeys(RESERVED, 0)

    def __call__(self, hint: str) -> str:
        name = stem = identifier(hint)
        while name in self.taken:
            self.taken[stem] += 1
            name = f"{stem}_{self.taken[stem]}"
        self.taken[name] = 0
        return name


@dataclass(eq=False)
class Scope:
    header: str = ""
    lines: list[str | Scope] = field(default_factory=list)
    values: dict[Hashable, list[str]] = field(default_factory=dict)  # What it has computed.

    def add(self, line: str, comment: str = "") -> None:
        self.lines.append(f"{line}  # {comment}" if comment else line)

    def comment(self, text: str) -> None:
        self.lines += ["", f"# {text}"]

    def render(self) -> Iterator[str]:
        for line in self.lines:
            if isinstance(line, str):
                yield line
            else:
                yield line.header
                yield from indented(line.render())


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


class Writer:
    def __init__(self, names: Names | None = None) -> None:
        self.top, self.names = Scope(), names or Names()
        self.loops: dict[Variable, Scope] = {}
        self.preamble = Scope()  # What runs before a wait for other kernels, or before a loop.

    @contextmanager
    def ahead(self) -> Iterator[Scope]:
        """Makes the preamble the outermost scope."""
        top, self.top = self.top, self.preamble
        yield self.preamble
        self.top = top

    def let(self, scope: Scope, hint: str, text: str, comment: str = "") -> str:
        name = self.names(hint)
        scope.add(f"{name} = {text}", comment)
        return name

    def scope_of(self, expressions: Iterable[Expression]) -> Scope:
        step = innermost_step(expressions)
        return self.loops[step] if step else self.top

    @contextmanager
    def loop(self, step: Expression, parent: Scope) -> Iterator[Scope]:
        """The body of a loop over `step`, or `parent` itself if there is only one step."""
        if not isinstance(step, Step) or step.range.size == 1:
            yield parent
            return
        with self.block(f"for {step.name} in range({step.range.size}):", step, parent) as body:
            yield body

    @contextmanager
    def block(self, header: str, step: Step, parent: Scope) -> Iterator[Scope]:
        """The body of any statement inside which `step` has a value."""
        body = Scope(header)
        outer, self.loops = self.loops, {**self.loops, step: body}
        yield body
        self.loops = outer
        parent.lines.append(body)
