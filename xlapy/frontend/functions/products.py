"""Sums of products. Every one is an einsum, and each pair of its operands is one dot.

    np.einsum("ij,jk,k", a, b, v)    ->    dot(a, dot(b, v))

opt_einsum reads the subscripts, and chooses the order of the pairs.
"""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np
import opt_einsum

from xlapy.frontend import graphs
from xlapy.frontend.dispatch import registers
from xlapy.frontend.functions.base import (
    Value,
    axes_of,
    element_type,
    implements,
    lift,
    make,
    promote,
    store,
)
from xlapy.frontend.functions.ufuncs import UFUNCS
from xlapy.frontend.tracer import Tracer
from xlapy.hlo import ops
from xlapy.hlo.ops.contraction import DimensionLabels
from xlapy.hlo.ops.window import WindowAxis

Term = tuple[Any, str]  # A tracer, and a letter for each of its axes.


def _kept(term: Term, needed: str) -> Term:
    """Takes the diagonal for a letter that repeats, and sums over one that is not needed."""
    x, letters = term
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            first, second = letters.index(letter), letters.rindex(letter)
            rest = "".join(own for axis, own in enumerate(letters) if axis not in (first, second))
            x, letters = np.diagonal(x, 0, first, second), rest + letter
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in needed)
    return np.sum(x, axes, x.dtype), "".join(letter for letter in letters if letter in needed)


def _without_repeats(term: Term, other: Term) -> Term:
    """Drops each axis of size 1 that the other operand makes it repeat along."""
    (x, letters), sizes = term, dict(zip(other[1], other[0].shape, strict=True))
    axes = [a for a, letter in enumerate(letters) if x.shape[a] == 1 != sizes.get(letter, 1)]
    return np.squeeze(x, tuple(axes)), "".join(n for a, n in enumerate(letters) if a not in axes)


def _pair(left: Term, right: Term, result: str, dtype: Any) -> Any:
    left, right = _without_repeats(left, right), _without_repeats(right, left)
    (a, first), (b, second) = _kept(left, right[1] + result), _kept(right, left[1] + result)
    if a.dtype == bool:
        return _pair((lift(a, np.int32), first), (lift(b, np.int32), second), result, np.int32) != 0
    if set(first + second) == set(result):  # Nothing is summed.
        return lift(_spaced(a, first, result), dtype) * lift(_spaced(b, second, result), dtype)
    wanted = element_type(dtype)
    return Tracer(graphs.contract(a.instruction, first, b.instruction, second, result, wanted))


def _spaced(x: Value, letters: str, result: str) -> Any:
    ordered = x.transpose([letters.index(letter) for letter in result if letter in letters])
    return ordered[*(slice(None) if letter in letters else None for letter in result), ...]


def contraction(subscripts: str, *operands: Value, dtype: Any) -> Any:
    """Operands narrower than a float result stay so: a dot widens them as it sums."""
    shapes = [x.shape for x in operands]
    _, steps = opt_einsum.contract_path(subscripts, *shapes, shapes=True, einsum_call=True)
    is_alike = len({x.dtype for x in operands}) == 1 and element_type(operands[0].dtype).is_float
    pending = [x if is_alike and len(operands) == 2 else lift(x, dtype) for x in operands]
    for numbers, _, equation, *_ in steps:
        inputs, result = equation.split("->")
        term, *rest = zip([pending.pop(n) for n in numbers], inputs.split(","), strict=True)
        while len(rest) > 1:
            later = result + "".join(letters for _, letters in rest[1:])
            letters = "".join(n for n in dict.fromkeys(term[1] + rest[0][1]) if n in later)
            term = _pair(term, rest.pop(0), letters, dtype), letters
        pending.append(
            _pair(term, rest[0], result, dtype) if rest else _spaced(*_kept(term, result), result)
        )
    return pending[0]


@registers(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = None, out: Any = None) -> Any:
    if not isinstance(operands[0], str):
        subscripts, arrays = opt_einsum.parser.convert_interleaved_input(operands)
        operands = subscripts, *arrays
    inputs = [lift(x) for x in operands[1:]]
    dtype = dtype or np.result_type(*(x.dtype for x in inputs))
    result = contraction(operands[0], *(lift(x, dtype) for x in inputs), dtype=dtype)
    if out is not None:
        return store(result, out)
    is_view = len(inputs) == 1 and result.ndim  # NumPy's is, if it sums nothing.
    return inputs[0].twin(result.instruction) if is_view else Tracer(result.instruction)


def _with_core(subscripts: str, dtype: Any, a: Value, b: Value) -> Any:
    """Unlike the other axes, the one that is summed does not broadcast."""
    left, right = subscripts.split("->")[0].replace("...", "").split(",")
    if a.ndim < len(left) or b.ndim < len(right):
        raise ValueError("an operand has too few dimensions")
    sizes = a.shape[left.index("k") - len(left)], b.shape[right.index("k") - len(right)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the axes that are summed have sizes {sizes[0]} and {sizes[1]}")
    return contraction(subscripts, a, b, dtype=dtype)


def _matmul(dtype: Any, a: Value, b: Value) -> Any:
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return _with_core(f"...{rows}k,...k{columns}->...{rows}{columns}", dtype, a, b)


def _vecdot(dtype: Any, a: Value, b: Value, axis: int = -1) -> Any:
    a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    return _with_core("...k,...k->...", dtype, a.conj(), b)


UFUNCS[np.matmul], UFUNCS[np.vecdot] = _matmul, _vecdot
UFUNCS[np.matvec] = lambda dtype, a, b: _with_core("...ik,...k->...i", dtype, a, b)
UFUNCS[np.vecmat] = lambda dtype, a, b: _with_core("...k,...kj->...j", dtype, a.conj(), b)


def _strongly_promoted(*values: Value) -> list[Any]:
    return promote(*(Tracer(lift(x).instruction) for x in values))


@implements(np.tensordot)
def tensordot(a: Value, b: Value, axes: Any = 2) -> Any:
    a, b = _strongly_promoted(a, b)
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = (
        list(string.ascii_letters[: a.ndim]),
        list(string.ascii_letters[a.ndim :][: b.ndim]),
    )
    for first, second in zip(axes_of(a, summed[0]), axes_of(b, summed[1]), strict=True):
        if a.shape[first] != b.shape[second]:
            raise ValueError(
                f"axes that are summed have sizes {a.shape[first]} and {b.shape[second]}"
            )
        right[second] = left[first]
    result = "".join(letter for letter in left + right if (letter in left) != (letter in right))
    return _pair((a, "".join(left)), (b, "".join(right)), result, a.dtype)


@implements(np.dot)
def dot(a: Value, b: Value) -> Any:
    return tensordot(a, b, (-1, -min(np.ndim(b), 2)) if np.ndim(a) and np.ndim(b) else 0)


implements(np.inner)(lambda a, b: tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0))
implements(np.vdot)(lambda a, b: dot(lift(a).conj().reshape(-1), lift(b).reshape(-1)))
implements(np.outer, np.linalg.outer)(lambda a, b: tensordot(np.ravel(a), np.ravel(b), 0))
implements(np.linalg.matmul)(np.matmul)
implements(np.linalg.vecdot)(np.vecdot)
implements(np.linalg.tensordot)(tensordot)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: list[Value]) -> Any:
    terms = [string.ascii_letters[n : n + 2] for n in range(len(arrays))]
    terms[0], terms[-1] = terms[0][2 - np.ndim(arrays[0]) :], terms[-1][: np.ndim(arrays[-1])]
    return einsum(",".join(terms) + "->" + terms[0][:-1] + terms[-1][1:], *arrays)


@implements(np.kron)
def kron(a: Value, b: Value) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (np.array(x, ndmin=rank, like=lift(x)) for x in (a, b))
    product = np.expand_dims(a, [*range(1, 2 * rank, 2)]) * np.expand_dims(
        b, [*range(0, 2 * rank, 2)]
    )
    return product.reshape([math.prod(pair) for pair in zip(a.shape, b.shape, strict=True)])


@implements(np.cross, np.linalg.cross)
def cross(a: Value, b: Value, *, axis: int = -1) -> Any:
    (a0, a1, a2), (b0, b1, b2) = (np.moveaxis(lift(x), axis, 0) for x in (a, b))
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


@implements(np.trace)
def trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.convolve)
def convolve(a: Value, v: Value, mode: str = "full") -> Any:
    a, v = (np.atleast_1d(x) for x in _strongly_promoted(a, v))
    signal, taps = (a, v) if len(a) >= len(v) else (v, a)
    if not len(taps) or mode not in ("full", "same", "valid"):
        raise ValueError("it takes arrays that are not empty, and the mode full, same or valid")
    reach = len(taps) - 1
    low, high = {"full": (reach, reach), "same": (len(taps) // 2, reach // 2), "valid": (0, 0)}[
        mode
    ]
    summed = np.dtype(np.int32) if a.dtype == bool else a.dtype
    labels, window = DimensionLabels(*[(0, 1, 2)] * 3), WindowAxis(len(taps), low=low, high=high)
    op = ops.Convolution(element_type(summed), labels, (window,))
    result = make(op, *(lift(x, summed)[None, :, None] for x in (signal, taps[::-1])))
    return lift(result.reshape(-1), a.dtype)


@implements(np.correlate)
def correlate(a: Value, v: Value, mode: str = "valid") -> Any:
    a, v = lift(a), lift(v).conj()
    return convolve(a, v[::-1], mode) if len(a) >= len(v) else convolve(v, a[::-1], mode)[::-1]
