"""The report: the source, every pass, the fusion queue, the buffers and the kernels on one page.

All text goes through `escape`. An element that shows a value has the class `o<number>` of that
value's origin, so a click can light the same value up in every pane.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Iterator
from html import escape
from importlib import resources
from typing import TYPE_CHECKING

from xlapy.codegen.writer import identifier
from xlapy.explain.drawing import draw
from xlapy.explain.kernel import KernelReport, quantity
from xlapy.explain.timeline import timeline
from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.printer import print_instruction
from xlapy.passes.pipeline import kernel_computations

if TYPE_CHECKING:
    from xlapy.explain.explanation import Explanation

LONGEST_LINE = 240
MOST_DRAWN = 80  # In a larger module, only what a pass changed is drawn.


def report(story: Explanation) -> str:
    page, files = _Page(story), resources.files(__package__)
    parts = {
        "title": escape(story.stages[0].module.name),
        "summary": escape(page.summary()),
        "passes": "".join(page.passes()),
        "queue": "".join(page.queue()),
        "buffers": timeline(
            story.program, {k.name: page.tags(k.region.outputs) for k in story.kernels}
        ),
        "kernels": "".join(map(page.kernel, story.kernels)),
        "source": "".join(page.source()),
        "style": files.joinpath("report.css").read_text(),
        "script": files.joinpath("report.js").read_text(),
    }
    # One pass, so that no part is searched for the names of the others.
    return re.sub(
        r"\{\{(\w+)\}\}", lambda m: parts[m[1]], files.joinpath("report.html").read_text()
    )


def kernel_table(story: Explanation) -> str:
    heads = "Kernel", "Instructions", "Blocks", "Memory", "Arithmetic", "Predicted µs", "Bound by"
    rows = (
        (
            k.name,
            len(k.instructions),
            k.kernel.blocks,
            quantity(k.bytes, "B"),
            quantity(k.flops, "FLOP"),
            f"{k.seconds * 1e6:.1f}",
            k.bound,
        )
        for k in story.kernels
    )
    cells = (
        "".join(f"<{tag}>{escape(str(x))}</{tag}>" for x in row)
        for tag, own in (("th", [heads]), ("td", rows))
        for row in own
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _line(text: str, classes: str = "") -> str:
    cut = text if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]}…"
    return f'<div class="line {classes}">{escape(cut) or " "}</div>'


def _summary(title: str, note: str = "", classes: str = "") -> str:
    return f'<summary class="{classes}">{escape(title)} <span>{escape(note)}</span></summary>'


def _printed(module: Module) -> dict[Instruction, str]:
    """The instructions outside combiners and fusions."""
    shown = (x for computation in kernel_computations(module) for x in computation.post_order())
    return {x: print_instruction(x, lambda y: y.name, lambda c: c.name) for x in shown}


class _Page:
    def __init__(self, story: Explanation) -> None:
        self.story, self.places = story, dict[tuple[str, int], int]()

    def tags(self, instructions: Iterable[Instruction]) -> str:
        """The classes of the places in the source that some instructions come from."""
        every = (
            y
            for x in instructions
            for y in ([x] if not isinstance(x.op, ops.Fusion) else x.op.callee.graph)
        )
        origins = (
            x.origin
            for x in every
            if x.origin
            and not (isinstance(x.op, ops.Parameter) and x.parent.name.startswith("fused_"))
        )
        numbers = (self.places.setdefault((o.file, o.line), len(self.places)) for o in origins)
        return " ".join(f"o{number}" for number in dict.fromkeys(numbers))

    def summary(self) -> str:
        story, launches = self.story, list(self.story.program.thunk.prepare())
        time = f"{sum(kernel.seconds for kernel in launches) * 1e6:.1f} µs predicted"
        memory = f"{story.program.temporary_bytes / 2**20:.1f} MiB of temporaries"
        return f"{story.device.name} · {len(launches)} launches · {time} · {memory}"

    def source(self) -> Iterator[str]:
        """Call it last, when every place has its number."""
        files = {file: linecache.getlines(file) for file, _ in self.places if file}
        if self.story.text is not None:
            files = {"": self.story.text.split("\n")}
        for file, lines in files.items():
            used = [line for own, line in self.places if own == file]
            first, last = (max(min(used) - 3, 1), max(used) + 2) if file else (1, len(lines))
            yield f"<h3>{escape(file)}</h3>" * bool(file)
            for number, text in list(enumerate(lines, 1))[first - 1 : last]:
                place = self.places.get((file, number))
                yield _line(f"{number:4} {text.rstrip()}", "" if place is None else f"o{place}")
        if not files:
            yield from (
                _line(text, self.tags([x]))
                for x, text in _printed(self.story.stages[0].module).items()
            )

    def passes(self) -> Iterator[str]:
        before: dict[Instruction, str] = {}
        for name, module in self.story.stages:
            after = _printed(module)
            old, new = set(before.values()), set(after.values())
            added = [x for x, text in after.items() if text not in old and before]
            removed = [x for x, text in before.items() if text not in new]
            if before and not added and not removed:
                yield f'<div class="idle">{escape(name)} <span>no change</span></div>'
                continue
            count = (
                f"+{len(added)} -{len(removed)} → " * bool(before) + f"{len(after)} instructions"
            )
            is_last = name == "priority_fusion"
            yield f"<details{' open' * is_last}>{_summary(name, count)}"
            yield self._drawing(module, list(after), added, is_whole=is_last)
            yield from (
                _line(f"- {before[x]}", f"removed {self.tags([x])}")
                for x in removed[: 1000 * (not is_last)]
            )
            for x, text in after.items():
                is_new = bool(before) and text not in old
                yield _line(f"{'+' if is_new else ' '} {text}", "added " * is_new + self.tags([x]))
            yield "</details>"
            before = after

    def _drawing(
        self, module: Module, every: list[Instruction], added: list[Instruction], *, is_whole: bool
    ) -> str:
        near = {*added, *(y for x in added for y in (*x.operands, *x.users))}
        only = None if is_whole or len(every) <= MOST_DRAWN else near
        if only is not None and not 0 < len(only) <= MOST_DRAWN:
            return ""
        marked = set() if is_whole else set(added)
        svg = draw(module, only, lambda x: "new " * (x in marked) + self.tags([x]))
        return f'<div class="drawing">{svg}</div>'

    def queue(self) -> Iterator[str]:
        """The steps that were taken, in their order, and then those that were refused."""
        by_name = {x.name: x for _, module in self.story.stages for x in module.instructions()}
        decisions = sorted(self.story.decisions, key=lambda decision: not decision.fused)
        for number, made in enumerate(decisions, 1):
            tags = self.tags(by_name[n] for n in (made.producer, *made.consumers) if n in by_name)
            after = "no plan" if made.fused_seconds is None else f"{made.fused_seconds * 1e6:.1f}"
            pair = f"{made.producer} → {', '.join(made.consumers)}"
            cells = (
                number if made.fused else "refused",
                pair,
                f"{made.unfused_seconds * 1e6:.1f}",
                after,
                made.reason,
            )
            row = "".join(f"<td>{escape(str(cell))}</td>" for cell in cells)
            yield f'<tr class="{"taken" if made.fused else "refused"} {tags}">{row}</tr>'

    def kernel(self, kernel: KernelReport) -> str:
        # Fusions that differ only in their names share the source that the first of them gave.
        first = next(other for other in self.story.kernels if other.kernel is kernel.kernel)
        pairs = zip(
            *(k.fusion.op.computations[0].post_order() for k in (first, kernel)), strict=True
        )
        names = {identifier(a.name): self._own_tags(b) for a, b in pairs}
        code = "".join(
            _line(text, names.get(_assigned(text, names), ""))
            for text in kernel.source.splitlines()
        )
        facts = "".join(map(_line, kernel.describe().splitlines()))
        note = f"{kernel.seconds * 1e6:.1f} µs, bound by {kernel.bound}"
        summary = _summary(kernel.name, note, self.tags([kernel.fusion]))
        inner = f"<details>{_summary('plan, roofline and indexing maps')}{facts}</details>"
        return (
            f"<details{' open' * (len(self.story.kernels) == 1)}>{summary}{inner}{code}</details>"
        )

    def _own_tags(self, x: Instruction) -> str:
        place = x.origin and self.places.setdefault(
            (x.origin.file, x.origin.line), len(self.places)
        )
        return "" if place is None else f"o{place}"


def _assigned(line: str, names: dict[str, str]) -> str:
    """The instruction whose variable a line of a kernel sets. A variable may have suffixes."""
    found = re.match(r"\s*(?:store\(out_)?(\w+)(?: =|:|,)", line)
    name = found[1] if found else ""
    while name not in names and (shorter := re.sub(r"_(\d+|tile)$", "", name)) != name:
        name = shorter
    return name
