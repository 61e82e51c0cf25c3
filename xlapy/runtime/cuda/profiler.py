"""Runs a program's thunks from the host, one at a time, and records each kernel's device time."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from xlapy import trace
from xlapy.program import Kernel, KernelThunk, Slice
from xlapy.runtime.cuda.driver import check, cu, gpu
from xlapy.runtime.cuda.node import Node
from xlapy.runtime.cuda.timing import device_seconds


class Profiler:
    def __init__(self, functions: Mapping[Kernel, Any], address: Callable[[Slice], int]) -> None:
        self.functions, self.address, self.stream = functions, address, gpu().stream

    def launch(self, thunk: KernelThunk) -> None:
        kernel, start = thunk.kernel, time.perf_counter()
        node = Node(kernel, self.functions[kernel], len(thunk.buffers), thunk.scalars)
        for position, buffer in enumerate(thunk.buffers):
            node.point(position, self.address(buffer))
        sizes, arguments = (kernel.blocks, 1, 1, kernel.threads, 1, 1), node.parameters.kernelParams
        seconds = device_seconds(
            lambda: check(
                cu.cuLaunchKernel(self.functions[kernel], *sizes, 0, self.stream, arguments, 0)
            )
        )
        trace.add(thunk.name, "kernel", start, seconds)

    def read_scalar(self, buffer: Slice) -> int:
        data = np.empty(buffer.size, np.uint8)
        check(cu.cuMemcpyDtoHAsync(data.ctypes.data, self.address(buffer), data.size, self.stream))
        check(cu.cuStreamSynchronize(self.stream))
        return int.from_bytes(data.tobytes(), "little")
