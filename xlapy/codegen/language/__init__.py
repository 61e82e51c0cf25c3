"""The vocabulary of generated kernels.

A value in a kernel is a *tile*: a few elements that one thread holds in registers. Tiles
broadcast like NumPy arrays and keep their HLO type, so one statement does the work of one HLO
instruction for a whole 16-byte vector, and nothing widens behind the programmer's back:

    def double(x: Input[bf16], out: Output[bf16]):
        lane = lanes(8)
        start = s32(cuda.threadIdx.x) * 8
        store(out, start, load(x, start, lane, aligned=8) * 2, lane, aligned=8)

Every function here is written once, over the few primitives of a `Machine`. Numba runs it on a
machine that builds LLVM IR, for a GPU or a CPU. The simulator runs it on one that computes.
"""

from math import inf, nan

from xlapy.codegen.language.arithmetic import *  # noqa: F403
from xlapy.codegen.language.cluster import *  # noqa: F403
from xlapy.codegen.language.conversion import *  # noqa: F403
from xlapy.codegen.language.matrices import *  # noqa: F403
from xlapy.codegen.language.memory import *  # noqa: F403
from xlapy.codegen.language.registers import *  # noqa: F403
from xlapy.codegen.language.tile import Input, Output, Pending, Preloaded, TensorMap
