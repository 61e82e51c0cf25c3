"""The parameters of a kernel's launch: its sizes, addresses and tensor maps."""

import ctypes
from collections.abc import Sequence
from typing import Any

from xlapy.program import ALIGNMENT, Kernel, TensorMap
from xlapy.runtime.cuda.driver import check, cu


class Node:
    """A launch, with the memory from which the driver reads its arguments."""

    def __init__(self, kernel: Kernel, function: Any, buffers: int, scalars: Sequence[int]) -> None:
        arguments = [0] * buffers + [*scalars]
        self.arguments = (ctypes.c_uint64 * len(arguments))(*arguments)
        first = ctypes.addressof(self.arguments)
        self.tensor_maps = [(n, _encode(form), form) for n, form in kernel.tensor_maps]
        pointers = [*range(first, first + 8 * len(arguments), 8)]
        pointers += [encoded.getPtr() for _, encoded, _ in self.tensor_maps]
        self.pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self.parameters = parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = function, ctypes.addressof(self.pointers)
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = kernel.blocks, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = kernel.threads, 1, 1
        self.handle: Any = None
        self.segment = 0  # Whose graph it is in.

    def point(self, position: int, address: int) -> None:
        self.arguments[position] = address
        for source, encoded, form in self.tensor_maps:
            if source == position:
                check(
                    cu.cuTensorMapReplaceAddress(
                        encoded, address + form.offset * form.element_bytes
                    )
                )


def _encode(form: TensorMap) -> Any:
    """The driver's form of a tensor map, whose address is still to be set."""
    word = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * form.element_bytes}"
    return check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, word),
            len(form.dims),
            ALIGNMENT,
            [cu.cuuint64_t(size) for size in form.dims],
            [cu.cuuint64_t(stride * form.element_bytes) for stride in form.strides[1:]],
            [cu.cuuint32_t(size) for size in form.box],
            [cu.cuuint32_t(1) for _ in form.box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
