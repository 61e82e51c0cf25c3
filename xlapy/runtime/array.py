"""Arrays in a backend's memory.

An array holds a block of bytes. When a result is dropped, its block goes back to the pool of the
executable that made it, so a steady stream of calls allocates nothing.

XLA counterpart: PjRtBuffer.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt

from xlapy.errors import ArgumentError
from xlapy.hlo.element_type import BY_NUMPY, TOKEN, ElementType
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import Dims, Shape
from xlapy.indexing.expression import strides
from xlapy.runtime import dlpack

Bytes = npt.NDArray[np.uint8]


class Block:
    """Some bytes of one kind of memory."""

    __slots__ = ("address",)

    address: int
    kind: ClassVar[str]

    def __init__(self, size: int) -> None:
        raise NotImplementedError

    @classmethod
    def holding(cls, data: Bytes) -> Self:
        """A new block with a copy of `data`."""
        raise NotImplementedError

    @classmethod
    def lending(cls, data: Bytes) -> Self:
        """A block with `data` in it, which will only be read, and only during one call."""
        return cls.holding(data)

    def read(self, size: int) -> Bytes:
        """The contents on the host, when all work on them is done. It may be a view."""
        raise NotImplementedError

    def copy(self, size: int) -> Self:
        return self.holding(self.read(size))

    def wait(self) -> None:
        """Returns when all work on the block is done."""

    def export(self, stream: int | None) -> None:
        """Makes another library's stream wait for the work on the block."""


class HostBlock(Block):
    __slots__ = ("data",)

    kind = "host"

    def __init__(self, size: int) -> None:
        spare = np.empty(size + 64, np.uint8)
        start = spare.ctypes.data
        self.address = start + -start % 64  # A vector that straddles cache lines is slower.
        self.data: Bytes = spare[self.address - start :][:size]

    @classmethod
    def holding(cls, data: Bytes) -> Self:
        block = cls(data.size)
        block.data[:] = data
        return block

    @classmethod
    def lending(cls, data: Any) -> Self:
        block = cls.__new__(cls)
        block.data, block.address = data, data.ctypes.data
        return block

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

    def encode(self, values: npt.NDArray[Any]) -> Bytes:
        return pack(values.transpose(self.order))

    def decode(self, data: Bytes) -> npt.NDArray[Any]:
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


def put(values: npt.NDArray[Any], memory: type[Block]) -> Array:
    form = form_of(Shape(BY_NUMPY[values.dtype], values.shape), memory)
    return Array(form, memory.holding(form.encode(values)))


class Array:
    """A result, or what `device_put` returns. It never changes, unless it is donated."""

    __slots__ = ("_block", "_form", "_live", "_pool", "_shared")

    def __init__(self, form: Form, block: Block, pool: deque[Block] | None = None) -> None:
        self._form, self._block, self._pool = form, block, pool
        self._live: Form | None = form  # `None` once the array is donated.
        self._shared = False  # Whether someone else holds a view of the block.

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.append(self._block)

    @property
    def shape(self) -> Dims:
        return self._form.shape.dims

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._form.shape.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._form.shape.size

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        is_host = self._form.memory is HostBlock
        if copy is False and not is_host:
            raise ValueError("an array on a GPU cannot reach NumPy without a copy")
        block = self._share() if is_host and not copy else self._readable()
        values = self._form.decode(block.read(self._form.size))
        values.flags.writeable = not is_host
        return np.array(values, dtype, copy=(copy and is_host) or None)

    def _interface(self, stream: int | None) -> dict[str, Any]:
        """Describes the memory to a library that will use it on `stream`."""
        form, block = self._form, self._share()
        block.export(stream)
        steps = dict(zip(form.order, strides(form.stored.dims), strict=True))
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (block.address, False),
            "strides": tuple(steps[axis] * self.dtype.itemsize for axis in range(self.ndim)),
        }

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        form, device = self._form, self.__dlpack_device__()
        if form.shape.dtype.bits < 8 or dl_device not in (None, device):
            raise BufferError(f"cannot export {form.shape} from {form.memory.kind} memory as asked")
        array = Array(form, self._readable().copy(form.size)) if copy else self
        return dlpack.capsule(
            array._interface(stream), array, form.shape.dtype, device[0], max_version
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU if self._form.memory is HostBlock else dlpack.CUDA, 0

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._form.memory is HostBlock or self._form.shape.dtype.bits < 8:
            raise AttributeError("only a GPU array of whole bytes has __cuda_array_interface__")
        # Stream 1 is the legacy default stream, which waits for all that xlapy has queued.
        return self._interface(1) | {"stream": 1} | ({} if self.size else {"data": (0, False)})

    def __repr__(self) -> str:
        if self._live is None:
            return f"Array(<donated>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(np.array(self), separator=", ", prefix="Array(")
        return f"Array({values}, dtype={self.dtype})"
