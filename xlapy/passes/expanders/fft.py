"""The Fourier transform as small matrix products, in O(n log n) work.

Cooley and Tukey's step views n = a * b points as a matrix: transform its columns, multiply by
twiddle factors, transform its rows, and read it column by column. The batch goes last, and the real
and imaginary parts lie along an axis, so each step is one real product with long rows:

    256 points    ->    dot(f32[32,32], f32[32,16*batch]);  dot(f32[16,32,32], f32[16,32,batch])

The second product has a matrix for each row, which holds its twiddle factors. A real signal is
taken as a complex one of half the length. A large prime length becomes a convolution of a
power-of-two length, by Bluestein's method.

XLA counterpart: none; XLA calls cuFFT or DUCC.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xlapy.device import H100, DeviceDescription
from xlapy.errors import UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import apply, move_axis, reshape, slice_axis
from xlapy.hlo.element_type import BY_NAME
from xlapy.hlo.graph import Instruction
from xlapy.limits import MAX_FFT_LENGTH
from xlapy.passes.expanders.matrices import (
    conjugate,
    line,
    position,
    product,
    reverse,
    stack,
)

# A GPU pays for each pass through memory, and a CPU for each multiplication.
GPU_RADIX, CPU_RADIX = 32, 4
LARGEST_DIRECT = 128  # A prime up to this is one matrix product.
LARGEST_TABLE = 1 << 19  # Elements, in the matrices of one step.


def expand_fft(x: Instruction, device: DeviceDescription = H100) -> Instruction | None:
    if not isinstance(x.op, ops.Fft):
        return None
    if not x.array.size:
        return builder.full(x, x.array, 0)
    if max(x.op.lengths) > MAX_FFT_LENGTH:
        raise UnsupportedError(f"{x.where} transforms over {MAX_FFT_LENGTH:,} points along an axis")
    (y,), kind, lengths = x.operands, x.op.kind, x.op.lengths
    is_inverse, radix = kind.startswith("I"), GPU_RADIX if device.is_gpu else CPU_RADIX
    # The real step is along the last axis. It is first going forwards, and last coming back.
    for axis in range(-len(lengths), 0)[:: 1 if is_inverse else -1]:
        n, y = lengths[axis], move_axis(y, axis, 0)
        batch = y.array.dims[1:]
        y = reshape(y, (y.array.dims[0], math.prod(batch)))
        if axis == -1 and "R" in kind:
            y = _to_real(y, n, radix) if is_inverse else _from_real(y, radix)
        else:
            y = _transform(y, 1 if is_inverse else -1, radix)
        y = move_axis(reshape(y, (y.array.dims[0], *batch)), 0, axis)
    return y * (1 / math.prod(lengths)) if is_inverse else y


def _roots(powers: Any, order: int, sign: int) -> Any:
    """Roots of unity, of which 1, i, -1 and -i are exact."""
    roots = np.exp(sign * 2j * np.pi * (powers % order) / order)
    return np.where(4 * powers % order, roots, roots.round())


def _scaled(x: Instruction, factors: Any) -> Instruction:
    """`x` times a constant that spans its first axes."""
    return x * builder.broadcast(builder.constant(x, factors), x.array.dims, range(factors.ndim))


def _parts(z: Instruction) -> Instruction:
    return stack([apply("real", z), apply("imag", z)], 0)


def _complex(parts: Instruction) -> Instruction:
    return apply("complex", line(parts, 1, 0), line(parts, 1, 1))


def _transform(z: Instruction, sign: int, radix: int) -> Instruction:
    """The unscaled transform of each column."""
    return _complex(_transform_parts(_parts(z), sign, radix))


def _untangled(z: Instruction, n: int, sign: int, scale: float) -> Instruction:
    """Between the spectrum of `n` real points and that of their pairs, in either direction."""
    turned = sign * 1j * _roots(np.arange(n // 2 + 1), n, sign)
    mirrored = conjugate(reverse(z, 0))
    return _scaled(z, scale * (1 + turned)) + _scaled(mirrored, scale * (1 - turned))


def _from_real(x: Instruction, radix: int) -> Instruction:
    n, batch = x.array.dims
    if n % 2:
        z = builder.convert(x, BY_NAME[f"c{2 * x.array.dtype.bits}"])
        return slice_axis(_transform(z, -1, radix), 0, 0, n // 2 + 1)
    z = _complex(_transform_parts(move_axis(reshape(x, (n // 2, 2, batch)), 1, 0), -1, radix))
    return _untangled(builder.concatenate([z, slice_axis(z, 0, 0, 1)], 0), n, -1, 0.5)


def _to_real(z: Instruction, n: int, radix: int) -> Instruction:
    # A frequency that is its own mirror image has no imaginary part.
    is_paired = position("GT", z, 0, 0) & position("LT", z, 0, (n + 1) // 2)
    z = apply("complex", apply("real", z), builder.select(is_paired, apply("imag", z), 0))
    if n % 2:  # The missing half would double the real part of all that it mirrors.
        doubled = _scaled(z, np.where(np.arange(n // 2 + 1), 2, 1))
        return apply("real", _transform(builder.pad_axis(doubled, 0, 0, n // 2), 1, radix))
    pairs = _transform_parts(_parts(slice_axis(_untangled(z, n, 1, 1), 0, 0, n // 2)), 1, radix)
    return reshape(pairs, (n, z.array.dims[1]))


def _transform_parts(x: Instruction, sign: int, radix: int) -> Instruction:
    """From `[2, n, batch]` to `[n, 2, batch]`, the orders in which a product takes and gives."""
    _, n, batch = x.array.dims
    divisors = [b for b in range(2, math.isqrt(n) + 1) if n % b == 0]
    if n == 1:
        return move_axis(x, 0, 1)
    if n <= radix or (n <= LARGEST_DIRECT and not divisors):
        matrix = _real_matrix(x, _roots(np.outer(range(n), range(n)), n, sign))
        return reshape(product(matrix, reshape(x, (2 * n, batch))), (n, 2, batch))
    if not divisors:
        return move_axis(_parts(_bluestein(_complex(move_axis(x, 0, 1)), sign, radix)), 0, 1)
    steps = math.ceil(math.log2(n) / math.log2(radix))
    b = min(divisors, key=lambda b: abs(math.log(b) - math.log(n) / steps))
    has_table = b <= GPU_RADIX and 4 * n * b <= min(LARGEST_TABLE, 4 * x.array.size)
    b = b if has_table else divisors[-1]
    a = n // b
    rows = _transform_parts(reshape(x, (2, a, b * batch)), sign, radix)
    if has_table:
        frequencies = np.arange(n).reshape(b, a).T
        matrices = _real_matrix(x, _roots(frequencies[..., None] * np.arange(b), n, sign))
        rows = reshape(product(matrices, reshape(rows, (a, 2 * b, batch))), (a, b, 2, batch))
        return reshape(move_axis(rows, 0, 1), (n, 2, batch))
    twiddles = _roots(np.outer(range(a), range(b)), n, sign)
    columns = move_axis(_scaled(reshape(_complex(rows), (a, b, batch)), twiddles), 0, 1)
    columns = _transform_parts(_parts(reshape(columns, (b, a * batch))), sign, radix)
    return reshape(move_axis(reshape(columns, (b, 2, a, batch)), 1, 2), (n, 2, batch))


def _real_matrix(beside: Instruction, m: Any) -> Instruction:
    """It takes all real parts and then all imaginary ones, and gives each result's two in turn."""
    rows = np.concatenate([m.real, -m.imag, m.imag, m.real], -1)
    return builder.constant(beside, rows.reshape(*m.shape[:-2], 2 * m.shape[-2], -1))


def _bluestein(z: Instruction, sign: int, radix: int) -> Instruction:
    """Uses `j * k = (j^2 + k^2 - (k - j)^2) / 2`."""
    n = z.array.dims[0]
    size, chirp = 1 << (2 * n - 2).bit_length(), _roots(np.arange(n) ** 2, 2 * n, sign)
    kernel = np.concatenate([chirp.conj(), np.zeros(size - 2 * n + 1), chirp.conj()[:0:-1]])
    spectrum = _transform(builder.pad_axis(_scaled(z, chirp), 0, 0, size - n), -1, radix)
    convolved = _transform(_scaled(spectrum, np.fft.fft(kernel) / size), 1, radix)
    return _scaled(slice_axis(convolved, 0, 0, n), chirp)
