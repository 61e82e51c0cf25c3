"""Arrays in a backend's memory.

An array holds a block of bytes. When a result is dropped, its block goes back to the pool of the
executable that made it, so a steady stream of calls allocates nothing.

XLA counterpart: PjRtBuffer.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import addressof, c_char
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from xlapy.errors import ArgumentError, OutOfMemoryError
from xlapy.hlo.element_type import BY_NUMPY, TOKEN, ElementType
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import Dims, Shape
from xlapy.indexing.expression import strides
from xlapy.runtime import dlpack
from xlapy.runtime.operators import BINARY, ArrayMethods, is_traced, python_operator

Bytes = npt.NDArray[np.uint8]


class Block:
    """Some bytes of one kind of memory."""

    __slots__ = ("address",)

    address: int
    kind: ClassVar[str]
    is_borrowed: ClassVar[bool] = False  # Another library's, so never to be written.
    is_read_only = False  # Whether that library forbids anyone to write it.

    def __init__(self, size: int) -> None:
        raise NotImplementedError

    @classmethod
    def holding(cls, data: Bytes) -> Self:
        """A new block with a copy of `data`."""
        raise NotImplementedError

    @classmethod
    def lending(cls, data: Bytes) -> Block:
        """A block with `data` in it, which will only be read, and only during one call."""
        return cls.holding(data)

    def read(self, size: int) -> Bytes:
        """The contents on the host, when all work on them is done. It may be a view."""
        raise NotImplementedError

    def copy(self, size: int) -> Block:
        raise NotImplementedError

    def wait(self) -> None:
        """Returns when all work on the block is done."""

    def export(self, stream: int | None) -> None:
        """Makes another library's stream wait for the work on the block."""


class HostBlock(Block):
    __slots__ = ("data",)

    kind = "host"

    def __init__(self, size: int) -> None:
        try:
            spare = np.empty(size + 64, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host is out of memory for {size:,} more bytes") from None
        start = spare.ctypes.data
        self.address = start + -start % 64  # A vector that straddles cache lines is slower.
        self.data: Bytes = spare[self.address - start :][:size]

    @classmethod
    def holding(cls, data: Bytes) -> Self:
        block = cls(data.size)
        block.data[:] = data
        return block

    @classmethod
    def lending(cls, data: Any) -> Block:
        return LentBlock(data)

    def read(self, size: int) -> Bytes:
        return self.data

    def copy(self, size: int) -> Block:
        return HostBlock.holding(self.read(size))


class LentBlock(HostBlock):
    """The memory of a dense NumPy array."""

    __slots__ = ()

    is_borrowed = True

    def __init__(self, data: Any) -> None:
        self.data = data
        try:  # This takes a third of the time, but only a writable array of a common type.
            self.address = addressof(c_char.from_buffer(data))
        except (TypeError, ValueError):
            self.address = data.ctypes.data

    @property
    def is_read_only(self) -> bool:  # type: ignore[override]
        return not self.data.flags.writeable

    def read(self, size: int) -> Bytes:
        return self.data.reshape(-1).view(np.uint8)


class Form:
    """All that must match between an array and a parameter. Equal forms are one object."""

    def __init__(self, memory: type[Block], dtype: ElementType, dims: Dims, order: Dims) -> None:
        self.memory, self.order = memory, order
        self.shape = Shape(dtype, dims)
        self.stored = self.shape.with_dims(dims[axis] for axis in order)
        self.size = self.shape.nbytes
        self.is_plain = order == tuple(range(len(dims))) and dtype.bits >= 8
        self.dims, self.dtype = dims, dtype.numpy

    def encode(self, values: npt.NDArray[Any]) -> Bytes:
        return pack(values.transpose(self.order))

    def decode(self, data: Bytes) -> npt.NDArray[Any]:
        if self.is_plain:
            return np.ndarray(self.dims, self.dtype, data)
        return unpack(data, self.stored).transpose(np.argsort(self.order))


_form: Callable[..., Form] = cache(Form)


def form_of(shape: Shape, memory: type[Block]) -> Form:
    dtype = BY_NUMPY[TOKEN.numpy] if shape.dtype is TOKEN else shape.dtype
    return _form(memory, dtype, shape.dims, shape.major_to_minor)


def as_numpy(value: Any, what: str) -> npt.NDArray[Any]:
    """Anything array-like, with the machine's byte order and a type that HLO has."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{what} is not an array: {error}") from None
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in BY_NUMPY:
        raise ArgumentError(
            f"{what} is not an array of numbers but {type(value).__name__} of {array.dtype}"
        )
    return array


def memory_of(device: Any) -> type[Block]:
    """For a device as the array API names it."""
    from xlapy.runtime.backends import get_backend  # The backends import this module.

    return get_backend(device).memory()


def put(values: npt.NDArray[Any], memory: type[Block]) -> Array:
    form = form_of(Shape(BY_NUMPY[values.dtype], values.shape), memory)
    return Array(form, memory.holding(form.encode(values)))


_IN_PLACE = {python_operator(f"i{name}"): python_operator(name) for name in BINARY}
_WRITES = operator.setitem, np.ndarray.fill, np.ndarray.sort


class Array(ArrayMethods):
    """A result, or what `device_put` returns. It never changes, unless it is donated.

    Outside of `jit` its operators and methods are NumPy's, and run on the host.
    """

    __slots__ = ("_block", "_form", "_live", "_pool", "_shared")

    def __init__(self, form: Form, block: Block, pool: deque[Block] | None = None) -> None:
        self._form, self._block, self._pool = form, block, pool
        self._live: Form | None = form  # `None` once the array is donated.
        self._shared = False  # Whether someone else holds a view of the block.

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.append(self._block)

    @property
    def shape(self) -> Dims:  # type: ignore[override]
        return self._form.dims

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._form.dtype

    @property
    def device(self) -> str:
        return "cpu" if self._form.memory is HostBlock else "cuda"

    def to_device(self, device: str, /, *, stream: None = None) -> Array:
        return self if device == self.device else put(self._values(), memory_of(device))

    def block_until_ready(self) -> Self:
        self._readable().wait()
        return self

    def _readable(self) -> Block:
        if self._live is None:
            raise ArgumentError(f"this {self._form.shape} array was donated to an earlier call")
        return self._block

    def _share(self) -> Block:
        """The block, for a view that may outlive the array: it is never reused or overwritten."""
        block, self._shared, self._pool = self._readable(), True, None
        return block

    def _values(self) -> npt.NDArray[Any]:
        """The elements on the host, to be read at once: they may be a view of a pooled block."""
        values = self._form.decode(self._readable().read(self._form.size))
        values.flags.writeable = False
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if self._form.memory is not HostBlock:
            if copy is False:
                raise ValueError("an array on a GPU cannot reach NumPy without a copy")
            return np.asarray(self._form.decode(self._readable().read(self._form.size)), dtype)
        if not copy:
            self._share()
        return np.array(self._values(), dtype, copy=copy or None)

    def _apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if function in _WRITES or (function in _IN_PLACE and self.shape):
            advice = "write `a = a + b` for `a += b`, or work on the copy `np.array(a)`"
            raise ArgumentError(f"an xlapy.Array cannot be written; {advice}")
        function = _IN_PLACE.get(function, function)
        return run_in_numpy(function, arguments, keywords, self._form.memory)

    def __iter__(self) -> Iterator[Array]:
        return (put(np.asarray(row), self._form.memory) for row in self._values().copy())

    def item(self, *index: Any) -> Any:
        return self._values().item(*index)

    def tolist(self) -> Any:
        return self._values().tolist()

    def __bool__(self) -> bool:
        return bool(self._values())

    def __int__(self) -> int:
        return int(self._values())

    def __float__(self) -> float:
        return float(self._values())

    def __complex__(self) -> complex:
        return complex(self._values())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else self._apply(np.round, self, digits)

    def __index__(self) -> int:
        return operator.index(self._values())

    def _memory(self, stream: int | None) -> dlpack.Memory:
        """Describes the memory to a library that will use it on `stream`."""
        form, block = self._form, self._share()
        block.export(stream)
        steps = dict(zip(form.order, strides(form.stored.dims), strict=True))
        in_bytes = tuple(steps[axis] * self.dtype.itemsize for axis in range(self.ndim))
        return dlpack.Memory(block.address, form.shape, in_bytes, not block.is_read_only, self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        form, own = self._form, self.__dlpack_device__()
        device = own if dl_device is None else tuple(dl_device)
        can_move = device == (dlpack.CPU, 0) and copy is not False
        if form.shape.dtype.bits < 8 or not (device == own or can_move):
            raise BufferError(f"cannot export {form.shape} from {form.memory.kind} memory as asked")
        array = self.to_device("cpu") if device != own else self
        if copy and array is self:
            array = Array(form, self._readable().copy(form.size))
        return dlpack.export(array._memory(stream), device, max_version, array is not self)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._form.memory is HostBlock:
            return dlpack.CPU, 0
        return dlpack.CUDA, self._block.gpu.number  # type: ignore[attr-defined]

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._form.memory is HostBlock or self._form.shape.dtype.bits < 8:
            raise AttributeError("only a GPU array of whole bytes has __cuda_array_interface__")
        # Stream 1 is the legacy default stream, which waits for all that xlapy has queued.
        memory = self._memory(1)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (memory.address if self.size else 0, not memory.is_writable),
            "strides": memory.strides,
            "stream": 1,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return put, (self._values(), self._form.memory)

    def __str__(self) -> str:
        return repr(self) if self._live is None else str(self._values())

    def __format__(self, specification: str) -> str:
        return format(self._values(), specification) if specification else str(self)

    def __repr__(self) -> str:
        if self._live is None:
            return f"Array(<donated>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(self._values(), separator=", ", prefix="Array(")
        return f"Array({values}, dtype={self.dtype})"


def run_in_numpy(
    function: Callable[..., Any], arguments: Any, keywords: dict[str, Any], memory: type[Block]
) -> Any:
    """Calls a function with NumPy arrays for `Array`s, and gives its results as `Array`s."""
    # NumPy would ask a tracer in an index for its values, so the other arrays become tracers too.
    key = arguments[1] if function is operator.getitem else ()
    parts = [getattr(x, "start", x) for x in (key if type(key) is tuple else [key])]
    like: Any = next((x for x in parts if is_traced(x)), None)

    def unwrapped(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(unwrapped, x))
        return np.asarray(x._values(), like=like) if type(x) is Array else x

    def wrapped(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return getattr(x, "_make", type(x))(map(wrapped, x))
        is_array = isinstance(x, np.ndarray | np.generic)
        return put(as_numpy(x, "the result"), memory) if is_array else x

    return wrapped(
        function(*unwrapped(arguments), **{n: unwrapped(x) for n, x in keywords.items()})
    )
