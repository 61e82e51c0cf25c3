"""Removes divisions from index expressions, using only the ranges of their parts.

>>> from xlapy.indexing import variable
>>> i = variable("i", 100)
>>> simplify(i // 8 * 8 + i % 8)
i

Each rule is an identity on the integers, which the tests check by enumeration. A rule may assume
that the parts of its expression are simplified and that its divisor is positive.

XLA counterpart: AffineExprSimplifier in indexing_map.cc.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

from xlapy.indexing.expression import (
    Division,
    Expression,
    FloorDiv,
    Mod,
    Sum,
    add_terms,
    constant,
)

Rule = Callable[[Expression], Expression | None]


@lru_cache(maxsize=1 << 16)
def simplify(expression: Expression) -> Expression:
    """An equal expression to which no rule applies."""
    match expression:
        case Sum():
            terms = ((simplify(atom), factor) for atom, factor in expression.terms)
            expression = add_terms(terms, expression.constant)
        case Division(dividend, divisor):
            expression = type(expression)(simplify(dividend), divisor)
            if divisor < 0:
                return expression
    for rule in RULES:
        rewritten = rule(expression)
        if rewritten is not None and rewritten is not expression:
            return simplify(rewritten)
    return expression


def split_multiples(x: Expression, m: int) -> tuple[Expression, Expression]:
    """`a` and `b` with `x = a * m + b`, where `b` keeps the terms that `m` does not divide."""
    a = add_terms([(atom, k // m) for atom, k in x.terms if k % m == 0], x.constant // m)
    return a, x - a * m


def split_digits(x: Expression, m: int) -> Iterator[tuple[Expression, int, Expression]]:
    """Ways to write `x = a * g + b` with `0 <= b < g`, for factors `g` of `m`."""
    # Terms are sorted by falling coefficient, so the multiples of a useful g come first.
    factors = itertools.accumulate((k for _, k in x.terms), math.gcd, initial=m)
    for g in dict.fromkeys(factors):
        if g > 1:
            a, b = split_multiples(x, g)
            carry = b.range.lower // g
            if carry == b.range.upper // g:
                yield a + carry, g, b - carry * g


def point_is_constant(expression: Expression) -> Expression | None:
    """An expression that can take one value is that value."""
    lower, upper = expression.range
    return constant(lower) if lower == upper else None


def multiples_leave_division(expression: Expression) -> Expression | None:
    """`(a * m + b) floordiv m = a + b floordiv m`, and `(a * m + b) mod m = b mod m`."""
    match expression:
        case FloorDiv(x, m):
            a, b = split_multiples(x, m)
            return a + b // m
        case Mod(x, m):
            return split_multiples(x, m)[1] % m
    return None


def mod_without_wraparound(expression: Expression) -> Expression | None:
    """`x mod m = x - k * m` if all of `x` lies between `k * m` and the next multiple."""
    match expression:
        case Mod(x, m) if x.range.lower // m == x.range.upper // m:
            return x - x.range.lower // m * m
    return None


def low_digit_leaves_division(expression: Expression) -> Expression | None:
    """If `0 <= b < g`, then `b` cannot carry into `(a * g + b) floordiv (g * n)`."""
    if isinstance(expression, Division):
        for a, g, b in split_digits(expression.dividend, expression.divisor):
            n = expression.divisor // g
            return a // n if isinstance(expression, FloorDiv) else a % n * g + b
    return None


def divide_before_mod(expression: Expression) -> Expression | None:
    """`(x mod (m * n)) floordiv m = (x floordiv m) mod n`."""
    match expression:
        case FloorDiv(Mod(x, product), m) if product > 0 and product % m == 0:
            return x // m % (product // m)
    return None


def merge_quotients(expression: Expression) -> Expression | None:
    """`(x floordiv m + y) floordiv n = (x + y * m) floordiv (m * n)`."""
    if isinstance(expression, FloorDiv):
        match [term for term in expression.dividend.terms if isinstance(term[0], FloorDiv)]:
            case [(FloorDiv(x, m) as inner, 1)] if m > 0:
                return (x + (expression.dividend - inner) * m) // (m * expression.divisor)
    return None


def drop_inner_mod(expression: Expression) -> Expression | None:
    """`((x mod n) * k + y) mod m = (x * k + y) mod m` if `m` divides `n * k`."""
    if isinstance(expression, Mod):
        for atom, k in expression.dividend.terms:
            if isinstance(atom, Mod) and atom.divisor * k % expression.divisor == 0:
                return (expression.dividend + (atom.dividend - atom) * k) % expression.divisor
    return None


def _without_quotient(x: Expression, low: Mod, k: int) -> Expression | None:
    """`x` with `low * k` and the matching multiple of its quotient replaced by the dividend."""
    # The quotient is simplified first, or it would not match its twin in the sum.
    quotient = simplify(low.dividend // low.divisor)
    rest = x - (quotient * low.divisor + low) * k
    # Unless the quotient cancels, this would only spell the remainder another way.
    if any(atom.divisions for atom in dict(quotient.terms).keys() & dict(rest.terms)):
        return None
    whole = rest + low.dividend * k
    return whole if whole.divisions < x.divisions else None


def recombine_quotient_and_remainder(expression: Expression) -> Expression | None:
    """`(x floordiv m) * m + x mod m = x`."""
    for low, k in expression.terms if isinstance(expression, Sum) else ():
        if isinstance(low, Mod) and (whole := _without_quotient(expression, low, k)):
            return whole
    return None


def recombine_digits(expression: Expression) -> Expression | None:
    """`((x floordiv m) mod n) * m + x mod m = x mod (m * n)`."""
    remainders = [(a, k) for a, k in expression.terms if isinstance(a, Mod) and a.divisor > 0]
    for (low, k), (high, factor) in itertools.permutations(remainders, 2):
        if factor == k * low.divisor:
            both = simplify(high.dividend * low.divisor + low)
            if low in dict(both.terms):
                continue
            whole = simplify(both % (low.divisor * high.divisor))
            if whole.divisions < high.divisions + low.divisions:
                return expression + (whole - high * low.divisor - low) * k
    return None


def subtracted_quotient_becomes_mod(expression: Expression) -> Expression | None:
    """`x - (x floordiv m) * m = x mod m`, whose range is tight."""
    for atom, k in expression.terms:
        if isinstance(atom, FloorDiv) and k < 0 < atom.divisor and k % atom.divisor == 0:
            x, m = atom.dividend, atom.divisor
            candidate = expression + (x % m + atom * m - x) * (-k // m)
            if len(candidate.terms) <= len(expression.terms):
                return candidate if candidate.divisions <= expression.divisions else None
    return None


RULES: tuple[Rule, ...] = (
    point_is_constant,
    multiples_leave_division,
    mod_without_wraparound,
    low_digit_leaves_division,
    divide_before_mod,
    merge_quotients,
    drop_inner_mod,
    recombine_quotient_and_remainder,
    recombine_digits,
    subtracted_quotient_becomes_mod,
)
