"""The types of array elements, by their HLO names.

>>> BF16.bits, BF16.numpy, BF16.compute_type
(16, dtype(bfloat16), f32)

XLA counterpart: PrimitiveType.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["pred", "signed", "unsigned", "float", "complex", "token"]


@dataclass(frozen=True, eq=False)
class ElementType:
    name: str
    kind: Kind
    bits: int  # In device memory, where types narrower than a byte are packed.
    numpy: np.dtype[Any]

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def compute_type(self) -> ElementType:
        """The type in which arithmetic is done, before its result is rounded or wrapped."""
        if self.is_float and self.bits < 32:
            return F32
        return integer_type(self.kind, 8) if self.bits < 8 else self

    @property
    def real_type(self) -> ElementType:
        return BY_NAME[f"f{self.bits // 2}"] if self.kind == "complex" else self

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """The lowest and the highest value, which are infinite where the type allows."""
        if self.kind in ("pred", "token"):
            return False, True
        if self.is_integer:
            info = ml_dtypes.iinfo(self.numpy)
            return int(info.min), int(info.max)
        with np.errstate(all="ignore"):
            infinite = np.isinf(np.float32(np.inf).astype(self.numpy))
        highest = np.inf if infinite else float(ml_dtypes.finfo(self.numpy).max)
        return -highest, highest

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return element_type, (self.name,)  # Types compare by identity, also after pickling.


BY_NAME: dict[str, ElementType] = {}


def _define(name: str, kind: Kind, bits: int, numpy: Any) -> ElementType:
    BY_NAME[name] = ElementType(name, kind, bits, np.dtype(numpy))
    return BY_NAME[name]


PRED = _define("pred", "pred", 8, bool)
S2, S4, S8, S16, S32, S64 = (_define(f"s{2**n}", "signed", 2**n, f"int{2**n}") for n in range(1, 7))
U2, U4, U8, U16, U32, U64 = (
    _define(f"u{2**n}", "unsigned", 2**n, f"uint{2**n}") for n in range(1, 7)
)
F16, F32, F64 = (_define(f"f{bits}", "float", bits, f"float{bits}") for bits in (16, 32, 64))
BF16 = _define("bf16", "float", 16, ml_dtypes.bfloat16)
for _format in "e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz":
    _define(f"f8{_format}", "float", 8, f"float8_{_format}")
_define("f4e2m1fn", "float", 4, ml_dtypes.float4_e2m1fn)
C64, C128 = (_define(f"c{bits}", "complex", bits, f"complex{bits}") for bits in (64, 128))
TOKEN = _define("token", "token", 8, bool)  # Only orders side effects; its value means nothing.

BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values() if dtype is not TOKEN}


def element_type(name: str) -> ElementType:
    return BY_NAME[name]


def integer_type(kind: Kind, bits: int) -> ElementType:
    return BY_NAME[f"{'s' if kind == 'signed' else 'u'}{bits}"]
