"""How one elementwise instruction or constant is spelt in a kernel.

>>> import numpy as np
>>> spell_constant(np.array(0.1, np.float32))
'f32(0.1)'

The meaning of each function is in `language/arithmetic.py`.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from xlapy.hlo import ops
from xlapy.hlo.builder import constant_value
from xlapy.hlo.element_type import BY_NUMPY, F32, PRED
from xlapy.hlo.graph import Instruction

OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "and": "&", "or": "|", "xor": "^"}
PREFIXES = {"negate": "-", "not": "~", "copy": "", "real": ""}
COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
RENAMED = {"abs": "absolute", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}


def function_name(opcode: str) -> str:
    return RENAMED.get(opcode, opcode.replace("-", "_"))


def spell_constant(value: npt.NDArray[Any]) -> str:
    dtype, scalar = BY_NUMPY[value.dtype], value.reshape(())[()]
    if not dtype.is_float:
        return f"{dtype}({bool(scalar) if dtype is PRED else int(scalar)})"
    # The shortest digits are read as a double first, so they are checked to survive that.
    for number in (str(scalar if dtype.bits == 64 else np.float32(scalar)), repr(float(scalar))):
        if np.array(float(number)).astype(value.dtype).tobytes() == value.tobytes():
            return f"{dtype}({number})"
    return f"bitcast(u{dtype.bits}({int(scalar.view(f'u{value.itemsize}')):#x}), {dtype})"


def _is_never_subnormal(x: Instruction) -> bool:
    """A sum with a constant, even by FMA, is zero or at least 2^-49 times that constant."""
    values = map(constant_value, x.operands if x.op == ops.Elementwise("add") else ())
    return any(value is not None and abs(value) > 2.0**-70 for value in values)


def spell_pointwise(x: Instruction, operands: list[str]) -> str:
    listed, dtype = ", ".join(operands), x.operands[0].array.dtype
    match x.op:
        case ops.Elementwise(name) if name in OPERATORS:
            return f" {OPERATORS[name]} ".join(operands)
        case ops.Elementwise("divide") if dtype.is_float:
            return " / ".join(operands)
        case ops.Elementwise(name) if name in PREFIXES:
            return PREFIXES[name] + listed
        case ops.Elementwise("rsqrt") if dtype is F32 and _is_never_subnormal(x.operands[0]):
            return f"rsqrt_of_normal({listed})"
        case ops.Compare(direction, order):
            if order == "TOTALORDER" and dtype.is_float:
                operands = [f"total_order({operand})" for operand in operands]
            return f" {COMPARISONS[direction]} ".join(operands)
        case ops.Convert(target):
            return f"{target}({listed})"
        case ops.BitcastConvert(target):
            return f"bitcast({listed}, {target})"
        case ops.ReducePrecision(exponent_bits, mantissa_bits):
            return f"reduce_precision({listed}, {min(exponent_bits, 64)}, {min(mantissa_bits, 64)})"
    return f"{function_name(x.op.opcode)}({listed})"
