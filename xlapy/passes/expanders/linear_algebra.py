"""Cholesky, triangular solve and LU as loops of n steps, each parallel over a whole matrix.

Shapes are static, so a step cannot shrink with the work that is left: it masks by `iota` instead.

XLA counterpart: CholeskyExpander and TriangularSolveExpander, without their blocking.
"""

from __future__ import annotations

from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, compare, convert, iota, put, reduce, select, take
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Instruction
from xlapy.hlo.ops.base import others


def expand_linear_algebra(x: Instruction) -> Instruction | None:
    if not isinstance(x.op, ops.Cholesky | ops.TriangularSolve) or not x.array.size:
        return None
    wide = [convert(y, y.array.dtype.compute_type) for y in x.operands]
    if isinstance(x.op, ops.TriangularSolve):
        return convert(_triangular_solve(x.op, *wide), x.array.dtype)
    upper = _cholesky(_adjoint(wide[0]) if x.op.lower else wide[0])
    return convert(_adjoint(upper) if x.op.lower else upper, x.array.dtype)


def _transposed(a: Instruction) -> Instruction:
    return builder.move_axis(a, -1, -2)


def _conjugate(a: Instruction) -> Instruction:
    is_complex = a.array.dtype.kind == "complex"
    return apply("complex", apply("real", a), -apply("imag", a)) if is_complex else a


def _adjoint(a: Instruction) -> Instruction:
    return _conjugate(_transposed(a))


def _spread(x: Instruction, like: Instruction, *new_axes: int) -> Instruction:
    """`x` repeated along some last axes of `like`."""
    rank = like.array.rank
    return builder.broadcast(x, like.array.dims, others((axis % rank for axis in new_axes), rank))


def _position(direction: str, like: Instruction, axis: int, i: Instruction) -> Instruction:
    return compare(direction, iota(like, like.array.dims, axis), i)


def _cholesky(a: Instruction) -> Instruction:
    """The upper factor, a row at a time. Rows that are still to come hold zeros."""

    def step(i: Instruction, a: Instruction, u: Instruction) -> list[Instruction]:
        row = take(a, -2, i) - reduce("add", _spread(_conjugate(take(u, -1, i)), u, -1) * u, [-2])
        pivot = apply("real", take(row, -1, i))
        root = convert(
            apply("sqrt", select(compare("GT", pivot, 0), pivot, float("nan"))), a.array.dtype
        )
        return [
            a,
            put(u, -2, i, select(_position("GE", row, -1, i), row / _spread(root, row, -1), 0)),
        ]

    u = builder.repeat("cholesky", a.array.dims[-1], step, a, builder.full(a, a.array, 0))[1]
    return select(_spread(reduce("or", compare("NE", u, u), [-2, -1]), u, -2, -1), float("nan"), u)


def _triangular_solve(op: ops.TriangularSolve, a: Instruction, b: Instruction) -> Instruction:
    # Every case is `a @ x = b` after some transposing.
    flipped = (op.transpose != "NO_TRANSPOSE") == op.left_side
    a = _conjugate(a) if op.transpose == "ADJOINT" else a
    a, b = _transposed(a) if flipped else a, b if op.left_side else _transposed(b)
    size, lower = a.array.dims[-1], op.lower != flipped

    def step(n: Instruction, a: Instruction, x: Instruction) -> list[Instruction]:
        i = n if lower else size - 1 - n
        row = take(a, -2, i)
        known = select(_position("LT" if lower else "GT", x, -2, i), _spread(row, x, -1) * x, 0)
        rest = take(x, -2, i) - reduce("add", known, [-2])
        return [
            a,
            put(x, -2, i, rest if op.unit_diagonal else rest / _spread(take(row, -1, i), rest, -1)),
        ]

    x = builder.repeat("triangular_solve", size, step, a, b)[1]
    return x if op.left_side else _transposed(x)


def _swap(x: Instruction, axis: int, i: Instruction, j: Instruction) -> Instruction:
    """Exchanges positions `i` and `j` of an axis, where `j` differs from batch to batch."""
    at_j = compare("EQ", iota(x, x.array.dims, axis), _spread(j, x, *range(axis, 0)))
    old_j = reduce("add", select(at_j, x, 0), [axis])
    return select(
        _position("EQ", x, axis, i),
        _spread(old_j, x, axis),
        select(at_j, _spread(take(x, axis, i), x, axis), x),
    )


def lu(a: Instruction) -> tuple[Instruction, Instruction, Instruction]:
    """Both factors in one matrix, the row that each step swapped in, and LAPACK's `info`."""
    *batch, rows, columns = a.array.dims

    def step(
        i: Instruction, a: Instruction, pivots: Instruction, info: Instruction
    ) -> list[Instruction]:
        column = take(a, -1, i)
        size = apply("abs", apply("real", column)) + apply("abs", apply("imag", column))
        size = select(_position("GE", size, -1, i) & compare("EQ", size, size), size, -1)
        is_best = compare("EQ", size, _spread(reduce("maximum", size, [-1]), size, -1))
        best = apply(
            "maximum",
            reduce("minimum", select(is_best, iota(size, size.array.dims, -1), rows), [-1]),
            i,
        )
        a = _swap(a, -2, i, best)
        row = take(a, -2, i)
        is_zero = compare("EQ", take(row, -1, i), 0)
        factors = take(a, -1, i) / _spread(select(is_zero, 1, take(row, -1, i)), column, -1)
        eliminated = select(
            _position("GT", a, -1, i), a - _spread(factors, a, -1) * _spread(row, a, -2), a
        )
        below = select(_position("EQ", a, -1, i), _spread(factors, a, -1), eliminated)
        info = select(is_zero & compare("EQ", info, 0), i + 1, info)
        return [select(_position("GT", a, -2, i), below, a), put(pivots, -1, i, best), info]

    pivots = iota(a, (*batch, min(rows, columns)), -1)
    state = a, pivots, builder.full(a, pivots.array.with_dims(batch), 0)
    a, pivots, info = (
        builder.repeat("lu", min(rows, columns), step, *state) if a.array.size else state
    )
    return a, pivots, info


def pivots_to_permutation(pivots: Instruction, size: int) -> Instruction:
    def step(i: Instruction, pivots: Instruction, order: Instruction) -> list[Instruction]:
        return [pivots, _swap(order, -1, i, take(pivots, -1, i))]

    *batch, count = pivots.array.dims
    order = iota(pivots, (*batch, size), -1, S32)
    return builder.repeat("permute", count, step, pivots, order)[1] if count else order
