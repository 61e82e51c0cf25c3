"""Draws the temporary buffers: launches go across, and addresses in the arena go down."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from xlapy.program import TEMPORARIES, Program, Slice

WIDTH, HEIGHT = 640, 420


@dataclass
class Life:
    buffer: Slice
    writer: str
    first: int
    last: int


def lives(program: Program) -> list[Life]:
    """From the launch that fills each temporary to the last that touches it."""
    found, current = list[Life](), dict[Slice, Life]()
    for time, thunk in enumerate(program.thunk.launches()):
        for buffer in (b for b in thunk.buffers if b.allocation == TEMPORARIES):
            if buffer in thunk.fresh or buffer not in current:
                current[buffer] = Life(buffer, thunk.name, time, time)
                found.append(current[buffer])
            current[buffer].last = time
    return found


def timeline(program: Program, classes: Mapping[str, str]) -> str:
    if not program.temporary_bytes:
        return "<p>Every kernel writes straight to a result, so there are no temporaries.</p>"
    count = len(list(program.thunk.launches()))
    across, down, shapes = WIDTH / max(1, count), HEIGHT / program.temporary_bytes, []
    for life in lives(program):
        x, width = life.first * across, (life.last - life.first + 1) * across
        y, height = life.buffer.offset * down, max(life.buffer.size * down, 1.5)
        name, launches = escape(life.writer), f"launches {life.first + 1} to {life.last + 1}"
        shapes.append(
            f'<g class="buffer {classes.get(life.writer, "")}">'
            f"<title>{name}: {life.buffer.size:,} bytes, {launches}</title>"
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"/>'
            + f'<text x="{x + 4:.1f}" y="{y + 13:.1f}">{name}</text>'
            * (height > 16 and width > 6.5 * len(name))
            + "</g>"
        )
    caption = f"{count} launches across, {program.temporary_bytes:,} bytes down. Hover for sizes."
    return (
        f'<p>{caption}</p><svg class="arena" viewBox="0 0 {WIDTH} {HEIGHT}">{"".join(shapes)}</svg>'
    )
