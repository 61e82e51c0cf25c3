"""Host memory that the GPU can address, for arrays that a program offloads."""

import sys
from typing import Any

from xlapy.program import ALIGNMENT
from xlapy.runtime.cuda.driver import CudaBlock, check, cu, gpu


class PinnedBlock(CudaBlock):
    __slots__ = ()

    def __init__(self, size: int) -> None:
        self.address, self.is_exported, self.gpu = 0, False, gpu().activate()
        self.address = int(check(cu.cuMemHostAlloc(size + ALIGNMENT, cu.CU_MEMHOSTALLOC_DEVICEMAP)))

    def __del__(self, cu: Any = cu, is_finalizing: Any = sys.is_finalizing) -> None:
        if self.address and not is_finalizing():
            cu.cuCtxSetCurrent(self.gpu.context)
            cu.cuCtxSynchronize()  # This memory is not freed in the order of a stream.
            cu.cuMemFreeHost(self.address)
