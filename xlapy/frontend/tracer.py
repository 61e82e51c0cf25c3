"""A tracer stands for an array while a function is traced, and NumPy hands every call to it.

Instructions never change, but NumPy's arrays do. So a tracer holds the instruction of its *present*
value, and a write replaces that. A view holds its base and two functions, which read it from the
base and write it back:

    row = x[1]      row is a view: (x, read a slice, update that slice)
    row += 1        x now holds dynamic-update-slice(x, add(slice(x), 1), 1, 0)

Whether NumPy's `reshape` gives a view can depend on strides, which a tracer lacks. Then the two
arrays are *twins*: after a write to one, using the other is an error, and no write is lost.

JAX counterpart: core.Tracer, which is immutable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from xlapy.errors import TraceError
from xlapy.frontend import tracing
from xlapy.frontend.context import Line, is_tracing, refusal, user_line
from xlapy.frontend.dispatch import dispatch
from xlapy.frontend.rebinding import only_rebinds
from xlapy.hlo.graph import Instruction
from xlapy.hlo.shape import Dims
from xlapy.runtime.operators import ArrayMethods

Read = Callable[[Instruction], Instruction]
Write = Callable[[Instruction, Instruction], Instruction]  # The base, after its view takes a value.

_STATIC = "or name the argument that it comes from in jit's static_argnames."
WRITABLE = "An array can take traced values if np.zeros_like(x) or np.zeros(n, like=x) made it."


class View(NamedTuple):
    base: Tracer
    read: Read
    write: Write | None


class MissingAttributeError(TraceError, AttributeError):
    """`hasattr` must still work."""


class Tracer(ArrayMethods):
    def __init__(self, instruction: Instruction, *, is_weak: bool = False) -> None:
        self._instruction = instruction
        self.shape: Dims = instruction.array.dims
        self.dtype = instruction.array.dtype.numpy
        self.is_weak = is_weak  # It stands for a Python number, which has no width of its own.
        self.is_scalar = not self.shape  # NumPy's scalars never change: `+=` makes a new one.
        self.is_row_major = False  # True only where NumPy's array would certainly be.
        self.is_writable = True
        self.written_at: Line | None = None
        self._view: View | None = None
        self._owner, self._version = self, 0  # The owner counts its writes, and views keep up.
        self._twins, self._twin_written_at = [self], list[Line]()

    @property
    def instruction(self) -> Instruction:
        """The present value, in the innermost trace."""
        if self._owner._twin_written_at:
            raise refusal(
                f"in NumPy the strides would decide whether {self} has changed with this write:\n"
                f"{self._owner._twin_written_at[0]}\nand it is used here:",
                "Write to the array itself and not to a reshaped one, or call .copy() first.",
            )
        if self._view is None or self._version == self._owner._version:
            return tracing.adopt(self._instruction)
        fresh = self._view.read(self._view.base.instruction)
        if fresh.parent is self._instruction.parent:  # An inner trace's value must not outlive it.
            self._instruction, self._version = fresh, self._owner._version
        return fresh

    def assign(self, value: Instruction) -> None:
        """Writes all elements."""
        if self.is_scalar or not self.is_writable:
            kind = "a scalar" if self.is_scalar else "read-only"
            raise refusal(f"cannot write to {self}, which is {kind}.", "Write to a copy of it.")
        if self._view and self._view.write:
            return self._view.base.assign(self._view.write(self._view.base.instruction, value))
        if (
            self.instruction is not self._instruction
            or value.parent is not self._instruction.parent
        ):
            raise refusal(
                f"cannot write to {self}, which belongs to an enclosing function.",
                "Pass it in and return its new value, as a part of the loop's state for example.",
            )
        self._instruction, self._version, self.written_at = value, self._version + 1, user_line()
        for twin in self._twins:
            twin._twin_written_at += [self.written_at] * (twin is not self)
        self._twins = [self]

    def view_by(self, read: Read, write: Write | None = None) -> Tracer:
        result = Tracer(read(self.instruction))
        result._view, result._owner = View(self, read, write), self._owner
        result._version, result.is_scalar = self._owner._version, False
        result.is_writable = self.is_writable and write is not None
        return Tracer(result._instruction) if self.is_scalar else result

    def twin(self, value: Instruction) -> Tracer:
        """What NumPy would make either a view of this array or a copy."""
        result = Tracer(value)
        result._twins, result.is_writable = self._owner._twins, self.is_writable
        result._twins.append(result)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(getattr(type(x), "takes_over_ufuncs", False) for x in inputs):
            return NotImplemented
        if only_rebinds(inputs, keywords.get("out")):
            keywords["out"] = (dispatch(np.array, inputs[:1], {}),)
        return dispatch(getattr(np.ufunc, method), (ufunc, *inputs), keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return dispatch(function, arguments, keywords)

    def _apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return dispatch(function, arguments, keywords)

    device = None  # To the array API, the default: wherever the function is compiled for.

    def to_device(self, device: Any, /, *, stream: None = None) -> Tracer:
        return self

    def __iter__(self) -> Iterator[Tracer]:
        return (self[position] for position in range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise MissingAttributeError(refusal(f"xlapy cannot trace the .{name} of an array."))

    def _refuse(self, use: str, advice: str) -> NoReturn:
        source = self._instruction
        if not is_tracing():
            raise tracing.leaked(source)
        made = f"{self} from {source.where if source.origin else f'the argument {source.name}'}"
        error = refusal(f"{use} needs the value of {made}, which is unknown while tracing.", advice)
        tracing.current().refused = user_line(), error
        raise error

    def __bool__(self) -> NoReturn:
        advice = f"Use np.where, xlapy.cond or xlapy.while_loop, {_STATIC}"
        self._refuse("Python's if, while, and, or, not, min or max", advice)

    def __index__(self) -> NoReturn:
        advice = f"Shapes and Python's loops must not depend on data. Use xlapy.scan, {_STATIC}"
        self._refuse("a size, a range or an index of a list", advice)

    def item(self, *_: Any) -> NoReturn:
        advice = f"Use .astype, and the functions of numpy for those of math, {_STATIC}"
        self._refuse("a Python number", f"{advice}\n{WRITABLE}")

    __int__ = __float__ = __complex__ = tolist = item

    def __round__(self, digits: int | None = None) -> Any:
        return self.item() if digits is None else self._apply(np.round, self, digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        joining = "Give np.array and np.asarray like=x, or use np.stack or .astype."
        indexing = "To index a constant by them, use np.asarray(table, like=x)[x]."
        self._refuse("a NumPy array", f"{joining}\n{WRITABLE}\n{indexing}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype") and name in self.__dict__:
            raise refusal(f"cannot set the {name} of {self}.", "Use reshape, astype or view.")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"traced {self._instruction.shape}"
