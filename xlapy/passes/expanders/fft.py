"""The Fourier transform as small matrix products, in O(n log n) work.

Cooley and Tukey's step views n = a * b points as a matrix: transform its columns, multiply by
twiddle factors, transform its rows, and read it column by column. A length with a large prime
factor becomes a convolution of a power-of-two length instead, by Bluestein's method.

XLA counterpart: none; XLA calls cuFFT or DUCC.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xlapy.errors import UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, make, reshape, slice_axis
from xlapy.hlo.element_type import BY_NAME
from xlapy.hlo.graph import Instruction
from xlapy.limits import MAX_FFT_LENGTH

RADIX = 16
LARGEST_DIRECT = 64  # A prime up to this is one matrix product.


def expand_fft(x: Instruction) -> Instruction | None:
    if not isinstance(x.op, ops.Fft):
        return None
    if not x.array.size:
        return builder.full(x, x.array, 0)
    if max(x.op.lengths) > MAX_FFT_LENGTH:
        raise UnsupportedError(f"{x.where} transforms over {MAX_FFT_LENGTH:,} points along an axis")
    (y,), kind, last = x.operands, x.op.kind, x.op.lengths[-1]
    sign = 1 if kind.startswith("I") else -1
    y = builder.convert(y, BY_NAME[f"c{2 * y.array.dtype.real_type.bits}"])
    if kind == "RFFT":
        y = slice_axis(_transform(y, sign), -1, 0, last // 2 + 1)
    for axis in range(-len(x.op.lengths), -1 if "R" in kind else 0):
        y = builder.move_axis(_transform(builder.move_axis(y, axis, -1), sign), -1, axis)
    if kind == "IRFFT":
        # The missing half mirrors this one, so it doubles the real part of all that it repeats.
        frequencies = np.arange(last // 2 + 1)
        doubled = _scaled(y, np.where((frequencies == 0) | (2 * frequencies == last), 1, 2))
        y = apply(
            "real", _transform(builder.pad_axis(doubled, -1, 0, last - frequencies.size), sign)
        )
    return y * (1 / np.prod(x.op.lengths)) if sign > 0 else y


def _scaled(x: Instruction, factors: Any) -> Instruction:
    """`x` times a constant that spans its last axes."""
    rank = x.array.rank
    return x * builder.broadcast(
        builder.constant(x, factors), x.array.dims, range(rank - factors.ndim, rank)
    )


def _roots(powers: Any, order: int, sign: int) -> Any:
    return np.exp(sign * 2j * np.pi * (powers % order) / order)


def _transform(x: Instruction, sign: int) -> Instruction:
    """The unscaled transform along the last axis."""
    *batch, n = x.array.dims
    if n == 1:
        return x
    divisors = [a for a in range(2, LARGEST_DIRECT + 1) if n % a == 0]
    if not divisors:
        return _bluestein(x, sign)
    a = max((a for a in divisors if a <= RADIX), default=divisors[0])
    matrix = builder.constant(x, _roots(np.outer(range(a), range(a)), a, sign))
    columns = reshape(x, (*batch, a, n // a))
    product = make(ops.Dot(x.array.dtype, (), (1,), (), (len(batch),)), matrix, columns)
    rows = builder.move_axis(product, 0, -2)
    if n > a:
        rows = _transform(_scaled(rows, _roots(np.outer(range(a), range(n // a)), n, sign)), sign)
    return reshape(builder.move_axis(rows, -1, -2), x.array.dims)


def _bluestein(x: Instruction, sign: int) -> Instruction:
    """Uses `j * k = (j^2 + k^2 - (k - j)^2) / 2`."""
    n = x.array.dims[-1]
    size, chirp = 1 << (2 * n - 2).bit_length(), _roots(np.arange(n) ** 2, 2 * n, sign)
    kernel = np.concatenate([chirp.conj(), np.zeros(size - 2 * n + 1), chirp.conj()[:0:-1]])
    spectrum = _transform(builder.pad_axis(_scaled(x, chirp), -1, 0, size - n), -1)
    convolved = _transform(_scaled(spectrum, np.fft.fft(kernel) / size), 1)
    return _scaled(slice_axis(convolved, -1, 0, n), chirp)
