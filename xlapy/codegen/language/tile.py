"""Tiles, buffers and the machine on which their primitives run.

Python numbers and NumPy arrays may stand wherever a tile may. They are known when the kernel is
compiled, and take the type of the tile that they meet, as Python numbers do in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from xlapy.hlo.element_type import BF16, F16, F64, PRED, S64, ElementType

Static = npt.NDArray[Any]


class Machine:
    """The primitives. Each returns the `data` of a tile; this base class only checks types.

    A primitive sees only pred, integers of 8 bits or more, f32 and f64, except where it moves
    bits. The names that `apply` takes are those of HLO where HLO has one.
    """

    warp_size = 32

    def constant(self, values: Static, dtype: ElementType) -> Any:
        """`values` already have the NumPy type of `dtype`."""

    def apply(self, name: str, *operands: Tile) -> Any:
        """An elementwise function of tiles of one shape. Division and shifts are as in C."""

    def cast(self, x: Tile, dtype: ElementType) -> Any:
        """The same number in another type. A float must fit the integer type it goes to."""

    def reinterpret(self, x: Tile, dtype: ElementType) -> Any:
        """The same bits in another type."""

    def widen(self, x: Tile) -> Any:
        """A float narrower than f32, as f32."""

    def narrow(self, x: Tile, dtype: ElementType) -> Any:
        """An f32, rounded to a narrower float."""

    def shortcut(self, name: str, dtype: ElementType, *operands: Tile) -> Any:
        """A float result by a quicker way than the general one, or `None` if there is none."""

    def permute(self, x: Tile, positions: Static) -> Any:
        """The elements of `x` at some flat positions."""

    def load(self, at: Address) -> Any:
        """Elements of a buffer. Those that the mask leaves out have arbitrary values."""

    def load_floats(self, at: Address, shifts: Static, source: ElementType, to: ElementType) -> Any:
        """Small integers, at some bits of some bytes, as 16-bit floats. `None` is no shortcut."""

    def store(self, at: Address, value: Tile) -> None:
        """Writes the elements that the mask keeps."""

    def atomic(self, at: Address, combine: Callable[..., Tile], operands: Sequence[Tile]) -> None:
        """Replaces each element by `combine(element, *operands)`, indivisibly."""

    def shared_array(self, dtype: ElementType, size: int) -> Any:
        """The `data` of a buffer that the threads of a block share."""

    def shuffle_xor(self, x: Tile, distance: Tile) -> Any:
        """The 32-bit `x` of the thread whose number differs from this one's by xor `distance`."""

    def ballot(self, x: Tile) -> Any:
        """A u32 with a bit for each thread of the warp, set if its `x` is true."""

    def rarely(self) -> None: ...

    def uniform(self, x: Tile) -> Any: ...

    def across_cluster(self, x: Tile, blocks: int) -> Any: ...

    def reduce_cluster(
        self, combine: Any, x: Tile, blocks: int, threads: int, where: Tile
    ) -> Any: ...

    def syncthreads(self) -> None: ...

    def sync_cluster(self) -> None: ...

    def mailbox(self, blocks: int) -> Any:
        """This and the two after it are described in `cluster.py`."""

    def send(self, at: Address, value: Tile, mail: Buffer, meeting: Tile, rank: Tile) -> None: ...

    def meet(self, mail: Buffer, meeting: Tile, blocks: int, size: Tile) -> None: ...

    def any_in_block(self, x: Tile) -> Any:
        """A barrier that also says whether the scalar `x` is true in any thread."""

    def copy_async(self, to: Address, source: Address) -> None:
        """This and those after it, up to `recycle`, are described in `matrices.py`."""

    def commit_copies(self) -> None: ...

    def wait_for_copies(self, unfinished: int) -> None: ...

    def box_barriers(self, count: int, boxes: int) -> Any: ...

    def copy_box(self, to: Box, barrier: Barrier, source: Buffer, corner: list[Tile]) -> None: ...

    def wait_for_boxes(self, barrier: Barrier, turn: Tile) -> None: ...

    def start_product(
        self, totals: Tile, tall: Matrix, wide: Matrix, metadata: Tile | None, fresh: bool
    ) -> Any: ...

    def start_product_of(self, totals: Tile, tall: Tile, wide: Matrix) -> Any: ...

    def warp_product(self, totals: Tile, tall: Tile, wide: Tile) -> Any: ...

    def wait_for_products(self, totals: Tile, unfinished: int) -> Any: ...

    def recycle(self, shared: Buffer, dtype: ElementType) -> Any: ...

    def release_next_kernel(self) -> None:
        """This and the two after it are described in `memory.py`."""

    def prefetch(self, buffer: Buffer, start: Tile, size: Tile) -> None: ...

    def wait_for_earlier_kernels(self) -> None: ...

    def set_condition(self, handle: Tile, value: Tile) -> None:
        """Tells a conditional node of the CUDA graph which body to run, or whether to loop."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _machine.set(self)
        try:
            yield
        finally:
            _machine.reset(token)


_machine: ContextVar[Machine] = ContextVar("machine")
machine = _machine.get


@dataclass(frozen=True)
class Buffer:
    """A flat array in memory. `Input[f32]` and `Output[f32]` annotate a kernel's parameters."""

    dtype: ElementType
    data: Any = None

    def __class_getitem__(cls, element: Any) -> Buffer:
        return cls(element.dtype)


class Input(Buffer):
    """A buffer that nothing writes while the kernel runs."""


class Preloaded(Input):
    """An input whose loads must stay where they are, ahead of a wait or a loop."""


class Pending(Buffer):
    """An input that an earlier kernel may write until `wait_for_earlier_kernels` returns."""


class Output(Buffer):
    """A buffer that the kernel writes, and reads if it updates it in place."""


class Shared(Buffer):
    """A buffer of which each block has its own."""


class TensorMap(Buffer):
    """An input, as the copy engine sees it. The runtime makes it from `Kernel.tensor_maps`."""


class Box(NamedTuple):
    """The shared memory that one copy fills."""

    buffer: Buffer
    start: Tile
    size: int


class Barrier(NamedTuple):
    buffer: Buffer
    number: Tile


@dataclass(frozen=True)
class Address:
    """The elements `buffer[start + lanes]` where `mask` holds. `aligned` divides `start`."""

    buffer: Buffer
    start: Tile
    lanes: Static
    aligned: int
    mask: Tile | None
    streaming: bool = False  # A hint that the elements will not be touched again.

    @property
    def shape(self) -> tuple[int, ...]:
        mask = () if self.mask is None else self.mask.shape
        return np.broadcast_shapes(self.start.shape, self.lanes.shape, mask)


@dataclass(frozen=True)
class Matrix:
    """An operand of the tensor cores, in shared memory."""

    buffer: Buffer
    start: Tile
    rows: int
    is_transposed: bool

    @property
    def following(self) -> Matrix:
        """The slab after this one."""
        return replace(self, start=self.start + self.rows * 1024 // self.buffer.dtype.bits)


def _operator(name: str, reflected: bool = False) -> Callable[[Tile, Any], Tile]:
    return lambda x, y: elementwise(name, y, x) if reflected else elementwise(name, x, y)


def _index_operator(name: str) -> Callable[[Tile, Any], Tile]:
    """Indices are never negative, and an unsigned division by a constant is the cheaper one."""

    def divide(x: Tile, y: Any) -> Tile:
        return elementwise(f"unsigned-{name}", x, y)

    return divide


@dataclass(frozen=True, eq=False)
class Tile:
    dtype: ElementType
    shape: tuple[int, ...]
    data: Any = None
    weak: bool = False  # A plain Numba number, such as a loop counter: it yields like a literal.

    __array_ufunc__ = None  # Makes `array + tile` call `__radd__`.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __mod__ = _index_operator("divide"), _index_operator("remainder")
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shift-left"), _operator("shift-left", True)
    __rshift__, __rrshift__ = _operator("shift-right"), _operator("shift-right", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))

    def __eq__(self, other: Any) -> Tile:  # type: ignore[override]
        return elementwise("eq", self, other)

    def __ne__(self, other: Any) -> Tile:  # type: ignore[override]
        return elementwise("ne", self, other)

    def __neg__(self) -> Tile:
        return elementwise("negate", self)

    def __invert__(self) -> Tile:
        return self ^ (True if self.dtype is PRED else -1)

    def __bool__(self) -> bool:
        raise TypeError("a tile has no value until the kernel runs; use select")


Value = Tile | Static | float
SHORTCUTS = ("add", "subtract", "multiply", "tanh")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def as_tile(x: Value, dtype: ElementType | None = None) -> Tile:
    """`x` as a tile. What has no type of its own takes `dtype`, or the widest of its kind."""
    if isinstance(x, Tile):
        if not x.weak or dtype is None:
            return x
        return narrow(cast(x, dtype.compute_type), dtype)
    values = np.asarray(x)
    dtype = dtype or {"b": PRED, "f": F64}.get(values.dtype.kind, S64)
    with np.errstate(all="ignore"):
        return Tile(dtype, values.shape, machine().constant(values.astype(dtype.numpy), dtype))


def unify(*operands: Value, widened: bool = False) -> tuple[list[Tile], ElementType, bool]:
    """Tiles of one type, that type before any widening, and whether all were weak."""
    typed = {x.dtype for x in operands if isinstance(x, Tile) and not x.weak}
    if len(typed) > 1:
        raise TypeError(f"cannot mix {' and '.join(sorted(map(str, typed)))} without a conversion")
    dtype = next(iter(typed), None) or as_tile(operands[0]).dtype
    if widened:
        return [widen(as_tile(x, dtype.compute_type)) for x in operands], dtype, not typed
    return [as_tile(x, dtype) for x in operands], dtype, not typed


def elementwise(name: str, *operands: Value) -> Tile:
    """A primitive on operands of any type. Narrow types are widened for it and rounded after it."""
    typed = [x for x in operands if isinstance(x, Tile) and x.dtype in (BF16, F16)]
    if len(typed) == len(operands) and name in SHORTCUTS:
        x, *rest = broadcast_together(*unify(*typed)[0])
        if (data := machine().shortcut(name, x.dtype, x, *rest)) is not None:
            return Tile(x.dtype, x.shape, data)
    tiles, dtype, weak = unify(*operands, widened=True)
    if dtype is PRED:
        name = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}.get(name, name)
    tiles = broadcast_together(*tiles)
    data = machine().apply(name, *tiles)
    if name in COMPARISONS:
        return Tile(PRED, tiles[0].shape, data)
    return narrow(Tile(tiles[0].dtype, tiles[0].shape, data, weak), dtype)


def cast(x: Tile, dtype: ElementType) -> Tile:
    return Tile(dtype, x.shape, x.data if x.dtype is dtype else machine().cast(x, dtype))


def reinterpret(x: Tile, dtype: ElementType) -> Tile:
    return x if x.dtype is dtype else Tile(dtype, x.shape, machine().reinterpret(x, dtype))


def widen(x: Tile) -> Tile:
    """`x` in the type that its arithmetic is done in."""
    wide = x.dtype.compute_type
    if wide is x.dtype:
        return x
    # A register holds a narrow integer already extended to a byte.
    return Tile(wide, x.shape, machine().widen(x) if wide.is_float else x.data)


def narrow(x: Tile, dtype: ElementType) -> Tile:
    """The inverse of `widen`, which rounds a float and wraps an integer."""
    if x.dtype is dtype:
        return x
    if dtype.is_float:
        return Tile(dtype, x.shape, machine().narrow(x, dtype))
    spare = 8 - dtype.bits
    return Tile(dtype, x.shape, (x << spare >> spare).data)


def positions(shape: tuple[int, ...]) -> Static:
    """The flat position of each element of a tile."""
    return np.arange(math.prod(shape)).reshape(shape)


def permute(x: Tile, chosen: Static) -> Tile:
    chosen = np.asarray(chosen)
    if np.array_equal(chosen, positions(x.shape)):
        return x
    return Tile(x.dtype, chosen.shape, machine().permute(x, chosen), x.weak)


def broadcast_to(x: Tile, shape: tuple[int, ...]) -> Tile:
    return x if x.shape == shape else permute(x, np.broadcast_to(positions(x.shape), shape))


def broadcast_together(*tiles: Tile) -> list[Tile]:
    shape = np.broadcast_shapes(*(x.shape for x in tiles))
    return [broadcast_to(x, shape) for x in tiles]
