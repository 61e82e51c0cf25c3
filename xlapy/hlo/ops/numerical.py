"""Whole algorithms that HLO names in one op. Each expands into common ops before it is compiled."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from xlapy.hlo.attributes import BOOLEAN, INTEGERS, choice
from xlapy.hlo.element_type import BY_NAME, BY_NUMPY, F32, F64, U64
from xlapy.hlo.ops.base import Array, Op, attribute, declared, require
from xlapy.hlo.ops.elementwise import widen
from xlapy.hlo.shape import AnyShape, Dims, Shape, TupleShape, leaves


def _double(x: Array) -> Array:
    return widen(x).astype(np.result_type(widen(x), float))


def _require_square(a: Shape) -> None:
    require(a.rank >= 2 and a.dims[-1] == a.dims[-2], f"{a} is not a batch of square matrices")
    require(a.dtype.real_type.is_float, f"it does not accept {a.dtype}")


@dataclass(frozen=True)
class Cholesky(Op, opcode="cholesky"):
    """Reads one triangle and returns its factor there, with zeros in the other; NaN on failure."""

    lower: bool = attribute("lower", BOOLEAN, False)

    def infer(self, a: Shape) -> Shape:
        _require_square(a)
        return a.with_dims(a.dims)

    def evaluate(self, a: Array) -> Array:
        result = np.full(a.shape, np.nan, _double(a).dtype)
        for batch in np.ndindex(a.shape[:-2]):
            try:
                result[batch] = np.linalg.cholesky(_double(a[batch]), upper=not self.lower)
            except np.linalg.LinAlgError:
                continue
        return result.astype(a.dtype)


@dataclass(frozen=True)
class TriangularSolve(Op, opcode="triangular-solve"):
    """Solves `op(a) @ x = b`, or `x @ op(a) = b`, reading one triangle of `a`."""

    transpose: str = attribute("transpose_a", choice("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"))
    left_side: bool = attribute("left_side", BOOLEAN, False)
    lower: bool = attribute("lower", BOOLEAN, False)
    unit_diagonal: bool = attribute("unit_diagonal", BOOLEAN, False)

    def infer(self, a: Shape, b: Shape) -> Shape:
        _require_square(a)
        fits = a.rank == b.rank and a.dtype is b.dtype and a.dims[:-2] == b.dims[:-2]
        require(
            fits and b.dims[-2 if self.left_side else -1] == a.dims[-1], f"{a} does not fit {b}"
        )
        return b.with_dims(b.dims)

    def evaluate(self, a: Array, b: Array) -> Array:
        matrix, x = _double(a), _double(b)
        matrix = matrix.conj() if self.transpose == "ADJOINT" else matrix
        flipped = (self.transpose != "NO_TRANSPOSE") == self.left_side
        matrix, x = matrix.mT if flipped else matrix, x if self.left_side else x.mT
        size, lower = a.shape[-1], self.lower != flipped
        for row in range(size)[:: 1 if lower else -1]:
            known = slice(row) if lower else slice(row + 1, size)
            x[..., row, :] -= (matrix[..., row, known, None] * x[..., known, :]).sum(-2)
            if not self.unit_diagonal:
                x[..., row, :] /= matrix[..., row, row, None]
        return (x if self.left_side else x.mT).astype(b.dtype)


@dataclass(frozen=True)
class Fft(Op, opcode="fft"):
    """A Fourier transform over the last axes. The real forms keep half of the last spectrum."""

    kind: str = attribute("fft_type", choice("FFT", "IFFT", "RFFT", "IRFFT"))
    lengths: Dims = attribute("fft_length", INTEGERS)

    def infer(self, x: Shape) -> Shape:
        require(0 < len(self.lengths) <= x.rank, f"{x} has no {len(self.lengths)} dimensions")
        is_real = x.dtype in (F32, F64)
        accepted = is_real if self.kind == "RFFT" else x.dtype.kind == "complex"
        require(accepted, f"{self.kind} does not accept {x.dtype}")
        batch, last = x.dims[: -len(self.lengths)], self.lengths[-1]
        full, half = batch + self.lengths, (*batch, *self.lengths[:-1], last and last // 2 + 1)
        require(x.dims == (half if self.kind == "IRFFT" else full), f"fft_length does not fit {x}")
        if self.kind == "RFFT":
            return Shape(BY_NAME[f"c{2 * x.dtype.bits}"], half)
        return Shape(x.dtype.real_type if self.kind == "IRFFT" else x.dtype, full)

    def evaluate(self, x: Array) -> Array:
        result = self.infer(Shape(BY_NUMPY[x.dtype], x.shape))
        if not result.size:
            return np.zeros(result.dims, result.dtype.numpy)
        transform = getattr(np.fft, self.kind.lower() + "n")
        spectrum: Array = transform(_double(x), self.lengths, range(-len(self.lengths), 0))
        return spectrum.astype(result.dtype.numpy)


@dataclass(frozen=True)
class RngBitGenerator(Op, opcode="rng-bit-generator"):
    """Takes a key and a counter, and returns them advanced, with the bits that XLA would give.

    Its meaning is its expansion: the order of the bits has no other definition.
    """

    shape: AnyShape = declared()
    algorithm: str = attribute("algorithm", choice("rng_default", "rng_three_fry", "rng_philox"))

    def infer(self, state: Shape) -> AnyShape:
        parts = leaves(self.shape)
        valid = state.dtype is U64 and state.dims in ((2,), (3,))
        require(valid, f"its state must be u64[2] or u64[3], not {state}")
        require(len(parts) == 2 and parts[1].dtype.bits >= 8, "it returns a state and an array")
        return TupleShape((state, parts[1]))
