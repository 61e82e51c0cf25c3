"""The primitives of the kernel language on NumPy, for many threads in lockstep.

The data of a tile has the tile's own axes, then one for the threads. Narrow floats are converted
by ml_dtypes and maths functions are the interpreter's, so what is simulated is the kernel's
indexing, masking and synchronisation, not the last bit of its `exp`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from xlapy.codegen.language.tile import COMPARISONS, Address, Input, Machine, Shared, Static, Tile
from xlapy.errors import KernelFaultError
from xlapy.hlo.element_type import ElementType
from xlapy.hlo.ops.conversion import Convert
from xlapy.hlo.ops.elementwise import Elementwise
from xlapy.hlo.ops.reduction import turns
from xlapy.program import Kernel
from xlapy.runtime.simulator.memory import Integers, Memory, Threads

WARP = 32


def _unsigned(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}")).view(x.dtype)


def _fma(a: Any, b: Any, c: Any) -> Any:
    wide = np.float64 if a.dtype == np.float32 else np.longdouble
    return (a.astype(wide) * b + c).astype(a.dtype)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in COMPARISONS
} | {
    "select": np.where,
    "unsigned-divide": _unsigned(np.floor_divide),
    "unsigned-remainder": _unsigned(np.remainder),
    "shift-left": np.left_shift,
    "shift-right": np.right_shift,
    "copy-sign": np.copysign,
    "fma": _fma,
    "power-of-two": np.exp2,
}


class Lockstep(Machine):
    """Some consecutive blocks of a launch."""

    def __init__(self, kernel: Kernel, blocks: range, barriers: Integers) -> None:
        self.kernel, self.blocks, self.barriers = kernel, blocks, barriers
        self.ids = np.arange(blocks.start * kernel.threads, blocks.stop * kernel.threads)
        self.mask = np.ones(self.ids.size, bool)  # The threads that run the current statement.
        self.line, self.has_waited = 0, np.full(self.ids.size, not kernel.starts_early)

    def fault(self, thread: int, problem: str) -> NoReturn:
        block, thread = divmod(thread, self.kernel.threads)
        statement = self.kernel.source.splitlines()[self.line - 1].strip()
        place = f"{self.kernel.name}, line {self.line}, block {block}, thread {thread}"
        raise KernelFaultError(f"{place}: {problem}\n    {statement}")

    @contextmanager
    def only(self, threads: Any) -> Iterator[None]:
        """For work that some threads do whichever of them run the current statement."""
        outer, self.mask = self.mask, threads
        yield
        self.mask = outer

    def constant(self, values: Static, dtype: ElementType) -> Any:
        return values.astype(_register_type(dtype))[..., None]

    def apply(self, name: str, *operands: Tile) -> Any:
        return (_PRIMITIVES.get(name) or Elementwise(name).evaluate)(*(x.data for x in operands))

    def cast(self, x: Tile, dtype: ElementType) -> Any:
        return x.data.astype(dtype.numpy)

    def reinterpret(self, x: Tile, dtype: ElementType) -> Any:
        return x.data.view(_register_type(dtype))

    def widen(self, x: Tile) -> Any:
        return x.data.astype(np.float32)

    def narrow(self, x: Tile, dtype: ElementType) -> Any:
        return Convert(dtype).evaluate(x.data)

    def permute(self, x: Tile, positions: Static) -> Any:
        return x.data.reshape(x.size, -1)[positions]

    def _locate(self, at: Address) -> tuple[Any, Integers, Threads, Any]:
        """Which elements of the tile take part, their places, their threads, and the array."""
        memory: Memory = at.buffer.data
        shape, array = (*at.shape, self.ids.size), memory.data.view(at.buffer.dtype.numpy)
        wanted = np.broadcast_to(self.mask if at.mask is None else self.mask & at.mask.data, shape)
        starts = np.broadcast_to(at.start.data, shape)[wanted].astype(np.int64)
        places = starts + np.broadcast_to(at.lanes[..., None], shape)[wanted]
        who = Threads(
            np.broadcast_to(self.ids, shape)[wanted], self.kernel.threads, self.barriers, self.fault
        )
        if not isinstance(at.buffer, Input | Shared) and not self.has_waited.all():
            is_early = ~self.has_waited[who.ids - self.ids[0]]
            who.forbid(is_early, f"an earlier kernel may still use {memory.name}[{{}}]", places)
        size = array.size // (len(self.blocks) if isinstance(at.buffer, Shared) else 1)
        who.forbid((places < 0) | (places >= size), f"{memory.name}[{{}}] is out of bounds", places)
        who.forbid(
            starts % at.aligned != 0, f"the start {{}} is not a multiple of {at.aligned}", starts
        )
        if isinstance(at.buffer, Shared):
            places += (who.blocks - self.blocks.start) * size
        return wanted, places, who, array

    def load(self, at: Address) -> Any:
        wanted, places, who, array = self._locate(at)
        at.buffer.data.check_read(places, who)
        # What is masked off is junk on a GPU. All ones is NaN as a float, so that a leak shows.
        values = np.full((*wanted.shape, array.itemsize), 255, np.uint8).view(array.dtype)[..., 0]
        values[wanted] = array[places]
        return values

    def store(self, at: Address, value: Tile) -> None:
        wanted, places, who, array = self._locate(at)
        at.buffer.data.check_write(places, who)
        array[places] = np.broadcast_to(value.data, wanted.shape)[wanted]

    def atomic(self, at: Address, combine: Callable[..., Tile], operands: Sequence[Tile]) -> None:
        wanted, places, who, array = self._locate(at)
        at.buffer.data.check_write(places, who, atomic=True)
        updates = [np.broadcast_to(x.data, wanted.shape)[wanted] for x in operands]
        for batch in turns(places):
            tiles = (
                Tile(x.dtype, (), update[batch])
                for x, update in zip(operands, updates, strict=True)
            )
            array[places[batch]] = combine(
                Tile(at.buffer.dtype, (), array[places[batch]]), *tiles
            ).data

    def shared_array(self, dtype: ElementType, size: int) -> Any:
        elements = -(-size * min(dtype.bits, 8) // 8) * len(self.blocks)
        return Memory(
            "shared", np.empty(elements * dtype.numpy.itemsize, np.uint8), np.zeros(elements, bool)
        )

    def _require_together(self, group: int, problem: str) -> Any:
        """Which groups of threads are here. It is a fault if only a part of one is."""
        present = self.mask.reshape(-1, group)
        partial = np.repeat(present.any(1) & ~present.all(1), group) & self.mask
        if partial.any():
            self.fault(int(self.ids[partial.argmax()]), problem)
        return present.all(1)

    def shuffle_xor(self, x: Tile, distance: Tile) -> Any:
        self._require_together(WARP, "a shuffle in which a part of the warp takes no part")
        partners = np.arange(self.ids.size) ^ distance.data % WARP
        return np.broadcast_to(x.data, (*x.shape, self.ids.size))[..., partners]

    def ballot(self, x: Tile) -> Any:
        self._require_together(WARP, "a vote in which a part of the warp takes no part")
        flags = np.broadcast_to(x.data, (*x.shape, self.ids.size))
        return np.repeat(np.packbits(flags, -1, "little").view(np.uint32), WARP, -1)

    def uniform(self, x: Tile) -> Any:
        warps = np.broadcast_to(x.data, self.ids.shape).reshape(-1, WARP)
        differs = (warps != warps[:, :1]).ravel() & self.mask
        if differs.any():
            self.fault(int(self.ids[differs.argmax()]), "the threads of a warp disagree")
        return x.data

    def across_cluster(self, x: Tile, blocks: int) -> Any:
        self._require_together(blocks * self.kernel.threads, "a part of the cluster never arrives")
        self.syncthreads()
        block, thread = np.divmod(np.arange(self.ids.size), self.kernel.threads)
        partner = block // blocks * blocks + thread % blocks
        return np.broadcast_to(x.data, self.ids.shape)[partner * self.kernel.threads]

    def reduce_cluster(self, combine: Any, x: Tile, blocks: int, threads: int, where: Tile) -> Any:
        self._require_together(blocks * threads, "a part of the cluster never arrives")
        self.syncthreads()
        data, own = np.broadcast_to(x.data, (*x.shape, self.ids.size)), np.arange(self.ids.size)
        first = own - own // threads % blocks * threads
        every = (Tile(x.dtype, x.shape, data[..., first + n * threads]) for n in range(blocks))
        return np.where(where.data, reduce(combine, every).data, np.nan)

    def any_in_block(self, x: Tile) -> Any:
        self.syncthreads()
        flags = np.broadcast_to(x.data, self.ids.shape).reshape(len(self.blocks), -1)
        return np.repeat(flags.any(1), self.kernel.threads)

    def wait_for_earlier_kernels(self) -> None:
        self.has_waited |= self.mask

    def syncthreads(self) -> None:
        arrived = self._require_together(
            self.kernel.threads, "divergent barrier: a part of the block never arrives"
        )
        self.barriers[self.blocks.start : self.blocks.stop] += arrived


def _register_type(dtype: ElementType) -> Any:
    return dtype.numpy if dtype.is_float else dtype.compute_type.numpy
