"""The merge sort schedule: a stable sort of each row, with any comparator.

A pass merges neighbouring runs, so that their length doubles. Each thread writes the same few
places of the output in every pass. It finds where they come from by a binary search along the
"merge path", and then merges by itself:

    left  1 4 6 9       outputs 4 to 7 begin after 2 left elements (1, 4)
    right 2 3 7 8       and 2 right ones (2, 3), and are 6 7 8 9

On a GPU, a first kernel makes all the passes that fit in shared memory. Each later pass is one
launch of a second kernel, back and forth between the result and a scratch buffer.

XLA counterpart: the sort emitter, which is a bitonic network.
"""

from __future__ import annotations

from typing import NamedTuple

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.source import index_type_for, wrap_task
from xlapy.codegen.writer import Names, indented
from xlapy.device import DeviceDescription
from xlapy.hlo import ops
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.plans import ceil_div
from xlapy.program import Kernel

SHARED_BYTES = 48 << 10
LONGEST_IN_BLOCK = 4096
PER_GPU_THREAD = 9  # Odd, so that the threads of a warp write to different banks.
PER_CPU_THREAD = 2048
CLOCKS_PER_ELEMENT = 12


class Pass(NamedTuple):
    kernel: Kernel  # Takes each source, then each target, then the scalars.
    scalars: tuple[int, ...]


def emit_merge_sort(x: Instruction, device: DeviceDescription) -> list[Pass]:
    """The launches that sort along the last axis. Each reads what the one before wrote."""
    sort, passes, run = _Sort(x, device), [], 1
    if device.is_gpu:
        run = LONGEST_IN_BLOCK
        while run * sum(2 * dtype.numpy.itemsize for dtype in sort.types) > SHARED_BYTES:
            run //= 2
        passes.append(Pass(sort.block_kernel(run), ()))
    merge = sort.merge_kernel()
    return passes + [
        Pass(merge, (run << n,)) for n in range((ceil_div(sort.length, run) - 1).bit_length())
    ]


class _Sort:
    def __init__(self, x: Instruction, device: DeviceDescription) -> None:
        assert isinstance(x.op, ops.Sort)
        self.device, self.types = device, [y.array.dtype for y in x.operands]
        self.size, self.length = x.operands[0].array.size, x.operands[0].array.dims[-1]
        self.index = index_type_for(4 * self.size + LONGEST_IN_BLOCK, device)
        self.emitter = Emitter({}, self.index, Names())
        self.precedes = self.emitter.function(x.op.comparator, "precedes")
        self.sources, self.targets, self.tiles = (
            [f"{role}_{n}" for n in range(len(self.types))] for role in ("source", "target", "tile")
        )

    def merge(
        self, sources: list[str], targets: list[str], each: int, offsets: tuple[str, str]
    ) -> list[str]:
        """One pass for one thread, over `count` elements in rows of `length`."""
        read, write = offsets

        def right_goes_first(left: str, right: str) -> str:
            loads = (f"load({x}, {read}{side})" for x in sources for side in (right, left))
            return f"{self.precedes}({', '.join(loads)})"

        moves = [
            f"store({y}, {write}position, load({x}, {read}chosen))"
            for x, y in zip(sources, targets, strict=True)
        ]
        return [
            "position = minimum(start, count)",
            "row_end = minimum(position - position % length + length, count)",
            "pair = position - (position % length & 2 * run - 1)",
            "middle = minimum(pair + run, row_end)",
            "end = minimum(middle + run, row_end)",
            "",
            "# How far the merge has got in the left run when it reaches this position.",
            "left = maximum(pair, position - (end - middle))",
            "high = minimum(position, middle)",
            "while left < high:",
            "    probe = left + high >> 1",
            f"    is_past = {right_goes_first('probe', 'middle + position - 1 - probe')}",
            "    left = select(is_past, left, probe + 1)",
            "    high = select(is_past, probe, high)",
            "right = middle + position - left",
            "",
            f"while position < minimum(start + {each}, count):",
            "    if position == end:  # On to the next two runs.",
            "        row_end = select(position == row_end, row_end + length, row_end)",
            "        middle = minimum(position + run, row_end)",
            "        end = minimum(middle + run, row_end)",
            "        left = position",
            "        right = middle",
            "    rival = minimum(right, end - 1)",
            f"    is_ahead = {right_goes_first('minimum(left, rival)', 'rival')}",
            "    is_right = (left == middle) | (right < end) & is_ahead",
            "    chosen = select(is_right, rival, left)",
            *indented(moves),
            "    left = select(is_right, left, left + 1)",
            "    right = select(is_right, right + 1, right)",
            "    position = position + 1",
        ]

    def merge_kernel(self) -> Kernel:
        each, threads = (PER_GPU_THREAD, 128) if self.device.is_gpu else (PER_CPU_THREAD, 1)
        worker = f"(block * {threads} + thread)" if self.device.is_gpu else "block"
        task = [
            f"count, length = {self.index}({self.size}), {self.index}({self.length})",
            f"start = {worker} * {each}",
            *self.merge(self.sources, self.targets, each, ("", "")),
        ]
        return self.kernel(
            "merge_runs", task, ceil_div(self.size, each * threads), threads, ["run: int,"]
        )

    def block_kernel(self, capacity: int) -> Kernel:
        rows, length, index = self.size // self.length, self.length, self.index
        if length > capacity:  # A block takes a part of a row.
            parts = ceil_div(length, capacity)
            blocks, held = rows * parts, capacity
            task = [f"base = block // {parts} * {length} + block % {parts} * {held}"]
            task += [
                f"count = minimum({held}, {length} - block % {parts} * {held})",
                "length = count",
            ]
        else:  # A block takes whole rows.
            held = min(rows, max(1, min(capacity, 1024) // length)) * length
            blocks = ceil_div(self.size, held)
            task = [
                f"base = block * {held}",
                f"count = minimum({held}, {self.size} - base)",
                f"length = {index}({length})",
            ]
        each = PER_GPU_THREAD if blocks >= self.device.processors else ceil_div(held, 1024) | 1
        threads, levels = ceil_div(held, 32 * each) * 32, (min(length, capacity) - 1).bit_length()
        task += [
            f"{tile} = shared_array({dtype}, {2 * held})"
            for tile, dtype in zip(self.tiles, self.types, strict=True)
        ]
        task += [f"lane = lanes({each}) * {threads}", "inside = thread + lane < count"]
        for tile, source in zip(self.tiles, self.sources, strict=True):
            value = f"load({source}, base + thread, lane, where=inside)"
            task += [f"store({tile}, thread, {value}, lane, where=inside)"]
        halves = [f"read, write = level % 2 * {held}, (level + 1) % 2 * {held}", "run = 1 << level"]
        merge = self.merge(self.tiles, self.tiles, each, ("read + ", "write + "))
        task += [f"start = thread * {each}", "cuda.syncthreads()", f"for level in range({levels}):"]
        task += indented([*halves, *merge, "cuda.syncthreads()"])
        for tile, target in zip(self.tiles, self.targets, strict=True):
            value = f"load({tile}, thread + {levels % 2 * held}, lane, where=inside)"
            task += [f"store({target}, base + thread, {value}, lane, where=inside)"]
        return self.kernel("sort_in_blocks", task, blocks, threads, [])

    def kernel(
        self, name: str, task: list[str], blocks: int, threads: int, scalars: list[str]
    ) -> Kernel:
        sides = ("Input", self.sources), ("Output", self.targets)
        buffers = [
            f"{x}: {kind}[{dtype}],"
            for kind, side in sides
            for x, dtype in zip(side, self.types, strict=True)
        ]
        seconds = (
            self.size * CLOCKS_PER_ELEMENT / self.device.clock / self.device.processors / threads
        )
        kernel = Kernel(name, "", blocks, threads, seconds + self.device.launch_cost)
        return wrap_task(
            kernel,
            f"Merge sort schedule, rows of {self.length}",
            buffers + scalars,
            task,
            self.emitter,
            self.device,
        )
