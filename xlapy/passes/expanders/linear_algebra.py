"""Cholesky and triangular solve by blocks, so that most of their work is matrix products.

Both finish some lines of a matrix, and subtract a product of those from the lines that follow:

    for each stage:            one product brings it up to date with the stages before
      for each panel:          a product eliminates it from the rest of its stage
        for each few lines:    a loop with a small state, which is one kernel on a GPU

Shapes are static, so the turns of a loop cannot shrink with the work that is left; only stages do.
No block is inverted, which would lose accuracy where it is ill-conditioned.

XLA counterpart: CholeskyExpander and TriangularSolveExpander.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xlapy.device import DeviceDescription
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, convert, reshape, select, slice_axis
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Instruction
from xlapy.passes.expanders.matrices import (
    adjoint,
    around_panel,
    conjugate,
    cropped,
    line,
    outer,
    padded,
    panel,
    position,
    product,
    reverse,
    spread,
    stack,
    transposed,
)
from xlapy.passes.fusion.plans import ceil_div

Pair = tuple[Instruction, Instruction]

MOST_STAGES = 4  # Each has kernels of its own to compile.
WIDEST_SUBSTITUTION = 1280  # One block of threads can hold as many unknowns.
ROWS_A_TURN, UNKNOWNS_A_TURN = 2, 4  # A matrix of up to twice as many needs no loop.


@dataclass(frozen=True)
class Blocking:
    factored: int  # The widest panel of a Cholesky factor.
    solved: int  # That of a triangular solve.
    few_sides: int  # Up to this many right-hand sides gain nothing from products.
    stage: int  # How many lines make another stage pay.


# A GPU pays for each launch, and a CPU for each multiplication.
ON_GPU, ON_CPU = Blocking(32, 128, 16, 2048), Blocking(16, 32, 2, 128)


def expand_linear_algebra(x: Instruction, device: DeviceDescription) -> Instruction | None:
    if not isinstance(x.op, ops.Cholesky | ops.TriangularSolve) or not x.array.size:
        return None
    a, *rest = (convert(y, y.array.dtype.compute_type) for y in x.operands)
    blocking = ON_GPU if device.is_gpu else ON_CPU
    if isinstance(x.op, ops.TriangularSolve):
        return convert(_triangular_solve(x.op, a, rest[0], blocking), x.array.dtype)
    upper = _cholesky(adjoint(a) if x.op.lower else a, blocking, is_gpu=device.is_gpu)
    return convert(adjoint(upper) if x.op.lower else upper, x.array.dtype)


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


def _lines(x: Instruction, usual: int) -> int:
    """How many a turn finishes. Several complex ones would take too long to plan."""
    return 1 if x.array.dtype.kind == "complex" else usual


def _panel_width(size: int, widest: int, lines: int) -> int:
    """A whole number of turns, with little padding."""
    if size <= widest:
        return size if size <= 2 * lines else _rounded_up(size, lines)
    return _rounded_up(ceil_div(size, ceil_div(size, widest)), 16)


def _stages(size: int, width: int, blocking: Blocking) -> Iterator[tuple[int, int]]:
    count = max(1, min(MOST_STAGES, ceil_div(size, blocking.stage), size // (4 * width)))
    length = _rounded_up(ceil_div(size, count), width)
    return ((start, min(start + length, size)) for start in range(0, size, length))


def _eliminate(
    name: str, step: Callable[..., Pair], axis: int, width: int, x: Instruction, *fixed: Instruction
) -> Instruction:
    """`step(i, x, *fixed)` gives panel `i` finished, and `x` with the later panels updated."""

    def turn(i: Instruction, x: Instruction, *fixed: Instruction) -> list[Instruction]:
        return [around_panel(x, *step(i, x, *fixed), axis, i), *fixed]

    if x.array.dims[axis] == width:
        return step(builder.constant(x, 0, S32), x, *fixed)[0]
    return builder.repeat(name, x.array.dims[axis] // width, turn, x, *fixed)[0]


def _gram(rows: Instruction, height: int) -> Instruction:
    """The first rows of `adjoint(rows) @ rows`."""
    return product(conjugate(cropped(rows, height)), rows, a_axis=-2)


def _cholesky(a: Instruction, blocking: Blocking, *, is_gpu: bool) -> Instruction:
    """The upper factor. What the other triangle holds never reaches it."""
    size = a.array.dims[-1]
    width = _panel_width(size, blocking.factored, rows_a_turn := _lines(a, ROWS_A_TURN))
    whole = _rounded_up(size, width)

    def step(i: Instruction, a: Instruction) -> Pair:
        rows = panel(a, -2, i, width)
        rows = _factor_in_shares(rows, i) if is_gpu else _factor_in_place(rows, i * width)
        return rows, a - _gram(rows, a.array.dims[-2])

    if size <= 2 * rows_a_turn:
        u = _factor(a, size)
    elif size <= width:
        u = _factor(a, 1) if is_gpu else _factor_in_place(a, builder.constant(a, 0, S32))
    else:
        a, strips = padded(a, whole, whole), list[Instruction]()
        for start, end in _stages(whole, width, blocking):
            strip = slice_axis(slice_axis(a, -2, start, end), -1, start, whole)
            if strips:
                above = slice_axis(builder.concatenate(strips, -2), -1, start, whole)
                strip -= _gram(above, end - start)
            strip = _eliminate("cholesky", step, -2, width, strip)
            strips.append(builder.pad_axis(strip, -1, start, 0))
        u = cropped(builder.concatenate(strips, -2), size, size)
    u = select(position("GE", u, -1, builder.iota(u, u.array.dims, -2)), u, 0)
    has_failed = builder.reduce("or", compare("NE", u, u), [-2, -1])
    return select(spread(has_failed, u, -2, -1), float("nan"), u)


def _factor_in_place(a: Instruction, first: Instruction) -> Instruction:
    """Rows whose diagonal starts at column `first`. A turn stores only one, which suits a CPU."""

    def step(
        i: Instruction, u: Instruction, a: Instruction, first: Instruction
    ) -> list[Instruction]:
        above = spread(conjugate(builder.take(u, -1, first + i)), u, -1) * u
        row = builder.take(a, -2, i) - builder.reduce("add", above, [-2])
        row = _over_root(row, builder.take(row, -1, first + i), exactly=True)
        return [builder.put(u, -2, i, row), a, first]

    zeros = builder.full(a, a.array, 0)
    return builder.repeat("factor", a.array.dims[-2], step, zeros, a, first)[0]


def _factor_in_shares(rows: Instruction, number: Instruction) -> Instruction:
    """Each share of the columns factors its own copy of the diagonal block, so none has to wait."""
    *batch, width, length = rows.array.dims
    shares = builder.move_axis(reshape(rows, (*batch, width, length // width, width)), -2, -3)
    corners = spread(panel(rows, -1, number, width), shares, -3)
    both = _factor(builder.concatenate([corners, shares], -1), _lines(rows, ROWS_A_TURN))
    done = slice_axis(both, -1, width, 2 * width)
    return reshape(builder.move_axis(done, -3, -2), rows.array.dims)


def _factor(a: Instruction, count: int) -> Instruction:
    """The factor's first rows from those of the matrix, `count` of them in a turn."""
    *_, height, length = a.array.dims
    is_square = height == length

    def step(i: Instruction, a: Instruction) -> Pair:
        strip, rows = panel(a, -2, i, count), []
        corner = panel(cropped(strip, height), -1, i, count)
        for j in range(count):
            pivot = line(line(corner, -2, j), -1, j)
            row, head = (_over_root(line(x, -2, j), pivot, is_square) for x in (strip, corner))
            corner -= outer(conjugate(head), head, corner)
            strip -= outer(conjugate(head), row, strip)
            a -= outer(conjugate(cropped(row, height)), row, a)
            rows.append(row)
        return stack(rows, -2), a

    return _eliminate("factor", step, -2, count, a)


def _over_root(row: Instruction, pivot: Instruction, exactly: bool) -> Instruction:
    """NaN if the pivot is not positive. A GPU repeats this for every element, so it multiplies."""
    pivot = select(compare("GT", apply("real", pivot), 0), apply("real", pivot), float("nan"))
    root = convert(apply("sqrt" if exactly else "rsqrt", pivot), row.array.dtype)
    return apply("divide" if exactly else "multiply", row, spread(root, row, -1))


def _triangular_solve(
    op: ops.TriangularSolve, a: Instruction, b: Instruction, blocking: Blocking
) -> Instruction:
    # Every case is `x @ u = b` for an upper triangle, after some transposing and reversing.
    flipped = (op.transpose == "NO_TRANSPOSE") == op.left_side
    a = conjugate(a) if op.transpose == "ADJOINT" else a
    a, b = transposed(a) if flipped else a, transposed(b) if op.left_side else b
    if op.lower == flipped:
        x = _solve(a, b, op.unit_diagonal, blocking)
    else:
        x = reverse(_solve(reverse(a, -2, -1), reverse(b, -1), op.unit_diagonal, blocking), -1)
    return transposed(x) if op.left_side else x


def _solve(u: Instruction, b: Instruction, unit_diagonal: bool, blocking: Blocking) -> Instruction:
    *_, sides, size = b.array.dims
    widest = WIDEST_SUBSTITUTION if sides <= blocking.few_sides else blocking.solved
    width = _panel_width(size, widest, _lines(b, UNKNOWNS_A_TURN))
    whole = _rounded_up(size, width)

    def step(i: Instruction, x: Instruction, u: Instruction) -> Pair:
        rows = panel(u, -2, i, width)
        found = _substitute(panel(rows, -1, i, width), panel(x, -1, i, width), unit_diagonal)
        return found, x - product(found, rows)

    u, b, parts = padded(u, whole, whole), padded(b, whole), list[Instruction]()
    for start, end in _stages(whole, width, blocking):
        columns, rest = (slice_axis(y, -1, start, end) for y in (u, b))
        if parts:
            rest -= product(builder.concatenate(parts, -1), slice_axis(columns, -2, 0, start))
        corner = slice_axis(columns, -2, start, end)
        parts.append(_eliminate("triangular_solve", step, -1, width, rest, corner))
    return cropped(builder.concatenate(parts, -1), size)


def _substitute(u: Instruction, b: Instruction, unit_diagonal: bool) -> Instruction:
    size, lines = b.array.dims[-1], _lines(b, UNKNOWNS_A_TURN)
    count = size if size <= 2 * lines else lines

    def step(i: Instruction, x: Instruction, u: Instruction) -> Pair:
        strip, own = panel(u, -2, i, count), panel(x, -1, i, count)
        corner, unknowns = panel(strip, -1, i, count), []
        for j in range(count):
            head, found = line(corner, -2, j), line(own, -1, j)
            found = found if unit_diagonal else found / spread(line(head, -1, j), found, -1)
            own -= outer(found, head, own)
            x -= outer(found, line(strip, -2, j), x)
            unknowns.append(found)
        return stack(unknowns, -1), x

    return _eliminate("substitute", step, -1, count, b, u)
