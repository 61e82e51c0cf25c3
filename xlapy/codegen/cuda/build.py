"""Kernel source to cubin, with no GPU, driver or context. This is the only user of numba-cuda.

Numba lowers the kernel to LTO-IR, and nvJitLink compiles that as a whole program. Given PTX it
would make relocatable code instead, in which the slow path of a division is a full call.
"""

import numpy as np

from xlapy.errors import DeviceError

# numba-cuda 0.30 registers np.row_stack, which NumPy 2.5 no longer has.
vars(np).setdefault("row_stack", np.vstack)

try:
    from cuda.bindings import nvjitlink
    from numba import cuda
    from numba.cuda.core import imputils
    from numba.cuda.typing import templates
except ImportError as error:
    raise DeviceError(f"building CUDA kernels needs xlapy's `cuda` extra: {error}") from error

from xlapy.codegen import numba_binding
from xlapy.codegen.cuda.cluster import ClusterMachine
from xlapy.codegen.llvm_machine import TARGET
from xlapy.program import Kernel

numba_binding.install("cuda", templates, imputils, ClusterMachine)


def build(kernel: Kernel, architecture: str, output: str = "cubin") -> bytes:
    """The `cubin` or `ptx` of a kernel, for an architecture such as `sm_80` or `sm_90a`."""
    digits = architecture.removeprefix("sm_").rstrip("a")
    capability = int(digits[:-1]), int(digits[-1]), *["a"] * architecture.endswith("a")
    function, signature = numba_binding.load_kernel(kernel.source, kernel.name)
    TARGET.set(architecture)
    ltoir, _ = cuda.compile(
        function,
        signature,
        device=False,
        abi="numba",
        cc=capability,
        launch_bounds=(kernel.threads, kernel.resident) if kernel.resident else kernel.threads,
        output="ltoir",
    )
    # No contraction: the passes have already chosen which products may skip their rounding.
    options = [
        f"-arch={architecture}",
        "-lto",
        "-fma=0",
        "-no-cache",
        *["-ptx"] * (output == "ptx"),
    ]
    linker = nvjitlink.create(len(options), options)

    def read(what: str) -> bytes:
        buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, ltoir, len(ltoir), kernel.name)
        nvjitlink.complete(linker)
        return read(f"linked_{output}")
    except nvjitlink.nvJitLinkError as error:
        raise DeviceError(f"cannot build {kernel.name}: {read('error_log').decode()}") from error
    finally:
        nvjitlink.destroy(linker)
