"""LU with partial pivoting, by panels of columns.

A small loop factors one panel, and notes how it has ordered the rows. The whole matrix is then
touched once: a gather puts its rows in that order, and a product eliminates the panel from all.

XLA counterpart: none; JAX calls LAPACK's or cuSOLVER's `getrf`.
"""

from __future__ import annotations

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, iota, make, put, reduce, select, take
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Instruction
from xlapy.passes.expanders.matrices import (
    around_panel,
    cropped,
    outer,
    padded,
    panel,
    position,
    product,
    spread,
)

NARROW, WIDE = 8, 32  # A panel is narrow if its loop can then be one kernel on a GPU.
TALLEST_NARROW = 2048
WIDEST_WHOLE = 64  # A matrix with no more pivots than this is one panel.


def lu(a: Instruction) -> tuple[Instruction, Instruction, Instruction]:
    """Both factors in one matrix, the row that each step swapped in, and LAPACK's `info`."""
    *batch, rows, columns = a.array.dims
    steps, width = min(rows, columns), NARROW if rows <= TALLEST_NARROW else WIDE

    def eliminate(i: Instruction, a: Instruction, pivots: Instruction) -> list[Instruction]:
        a, best = _eliminate_column(a, i, i, rows)
        return [a, put(pivots, -1, i, best)]

    def eliminate_panel(i: Instruction, a: Instruction, pivots: Instruction) -> list[Instruction]:
        left, order, chosen = _factor_panel(panel(a, -1, i, width), i * width, rows, steps)
        a = _reordered(a, order)
        solve = ops.TriangularSolve("NO_TRANSPOSE", left_side=True, lower=True, unit_diagonal=True)
        top = make(solve, panel(left, -2, i, width), panel(a, -2, i, width))
        right = around_panel(a, top, a - product(left, top), -2, i)
        return [around_panel(a, left, right, -1, i), around_panel(pivots, chosen, pivots, -1, i)]

    if steps <= WIDEST_WHOLE or not a.array.size:
        pivots = iota(a, (*batch, steps), -1)
        if a.array.size:
            a, pivots = builder.repeat("lu", steps, eliminate, a, pivots)
    else:
        *sizes, whole = (n + -n % width for n in (rows, columns, steps))
        state = padded(a, *sizes), iota(a, (*batch, whole), -1)
        a, pivots = builder.repeat("lu", whole // width, eliminate_panel, *state)
        a, pivots = cropped(a, rows, columns), cropped(pivots, steps)
    return a, pivots, _first_zero(cropped(a, steps, steps))


def _first_zero(u: Instruction) -> Instruction:
    """Counts along the diagonal from one, and is 0 if there is none."""
    number, size = iota(u, u.array.dims, -1), u.array.dims[-1]
    is_zero = compare("EQ", u, 0) & position("EQ", u, -2, number)
    first = reduce("minimum", select(is_zero, number, size), [-2, -1])
    return select(compare("LT", first, size), first + 1, 0)


def _factor_panel(a: Instruction, first: Instruction, rows: int, steps: int) -> list[Instruction]:
    """Its factors, the new order of its rows, and its pivots. Padding is never a pivot."""

    def step(
        j: Instruction, a: Instruction, order: Instruction, pivots: Instruction, first: Instruction
    ) -> list[Instruction]:
        i = first + j
        a, best = _eliminate_column(
            a, i, j, select(compare("LT", i, steps), builder.constant(i, rows), 0)
        )
        return [a, _swap(order, -1, i, best), put(pivots, -1, j, best), first]

    *batch, height, width = a.array.dims
    state = a, iota(a, (*batch, height), -1), iota(a, (*batch, width), -1), first
    return builder.repeat("lu_panel", width, step, *state)[:3]


def _eliminate_column(
    a: Instruction, i: Instruction, j: Instruction, rows: Instruction | int
) -> tuple[Instruction, Instruction]:
    """Brings the best pivot of column `j` up to row `i`, and says where it was."""
    column = take(a, -1, j)
    size = apply("abs", apply("real", column)) + apply("abs", apply("imag", column))
    is_free = position("GE", size, -1, i) & position("LT", size, -1, rows)
    size = select(is_free & compare("EQ", size, size), size, -1)
    is_best = compare("EQ", size, spread(reduce("maximum", size, [-1]), size, -1))
    places = select(is_best, iota(size, size.array.dims, -1), size.array.dims[-1])
    best = apply("maximum", reduce("minimum", places, [-1]), i)
    a = _swap(a, -2, i, best)
    row = take(a, -2, i)
    pivot = take(row, -1, j)
    factors = take(a, -1, j) / spread(select(compare("EQ", pivot, 0), 1, pivot), column, -1)
    eliminated = select(position("GT", a, -1, j), a - outer(factors, row, a), a)
    below = select(position("EQ", a, -1, j), spread(factors, a, -1), eliminated)
    return select(position("GT", a, -2, i), below, a), best


def _reordered(a: Instruction, order: Instruction) -> Instruction:
    axis = a.array.rank - 2
    batch, sizes = tuple(range(axis)), (*[1] * (axis + 1), a.array.dims[-1])
    gather = ops.Gather((axis + 1,), (axis,), (axis,), axis + 1, sizes, batch, batch)
    return make(gather, a, order)


def _swap(x: Instruction, axis: int, i: Instruction, j: Instruction) -> Instruction:
    """Exchanges positions `i` and `j` of an axis, where `j` may differ from batch to batch."""
    at_j = position("EQ", x, axis, spread(j, x, *range(axis, 0)))
    old_j = reduce("add", select(at_j, x, 0), [axis]) if j.array.rank else take(x, axis, j)
    swapped = select(at_j, spread(take(x, axis, i), x, axis), x)
    return select(position("EQ", x, axis, i), spread(old_j, x, axis), swapped)


def pivots_to_permutation(pivots: Instruction, size: int) -> Instruction:
    def step(i: Instruction, pivots: Instruction, order: Instruction) -> list[Instruction]:
        return [pivots, _swap(order, -1, i, take(pivots, -1, i))]

    *batch, count = pivots.array.dims
    order = iota(pivots, (*batch, size), -1, S32)
    return builder.repeat("permute", count, step, pivots, order)[1] if count else order
