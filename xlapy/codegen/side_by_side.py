"""Several launches as one. Each kernel becomes a function, and takes a range of the blocks.

    if block < 32:
        scale(block, thread, x, out)
    elif block < 40:
        shift(block - 32, thread, y, out_1)

Launches of one kernel share its function. Like any function of the kernel language, it is run
while the kernel is compiled, so its loops are unrolled.

XLA counterpart: the kernel that HorizontalLoopFusion leads to.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xlapy.codegen.source import CUDA_IMPORTS, IMPORTS
from xlapy.codegen.writer import Names, indented
from xlapy.program import Kernel, KernelThunk, Slice

SPELLINGS = {
    "cuda.blockIdx.x": "block",
    "cuda.threadIdx.x": "thread",
    "cuda.syncthreads": "sync_block",
}


class _Function(NamedTuple):
    name: str
    lines: list[str]
    parameters: list[tuple[str, str]]  # Name and annotation.


def _as_function(kernel: Kernel, name: str) -> _Function:
    """Its helpers go inside it, where their names cannot clash with another's."""
    source = kernel.source
    for old, new in SPELLINGS.items():
        source = source.replace(old, new)
    lines, tree = source.splitlines(), ast.parse(source)
    *helpers, main = (x for x in tree.body if isinstance(x, ast.FunctionDef))
    start = lines.index("):", main.lineno)
    header = [f"def {name}(", *indented(["block,", "thread,"]), *lines[main.lineno : start + 1]]
    inner = [line for x in helpers for line in (*lines[x.lineno - 1 : x.end_lineno], "")]
    parameters = [(x.arg, ast.unparse(x.annotation or x)) for x in main.args.args]
    return _Function(name, [*header, *indented(inner), *lines[start + 1 :], "", ""], parameters)


def side_by_side(thunks: Sequence[KernelThunk]) -> KernelThunk:
    names, kernels = Names(), [thunk.kernel for thunk in thunks]
    own, threads = names("side_by_side"), max(kernel.threads for kernel in kernels)
    functions = {k: _as_function(k, names(k.name)) for k in dict.fromkeys(kernels)}
    parameters: dict[tuple[Slice, str], str] = {}
    body, first = [f"{x} = s32(cuda.{x}Idx.x)" for x in ("block", "thread")], 0
    for thunk in thunks:
        kernel, function = thunk.kernel, functions[thunk.kernel]
        arguments = ["block" + f" - {first}" * bool(first), "thread"]
        for buffer, (name, kind) in zip(thunk.buffers, function.parameters, strict=True):
            arguments.append(parameters.get((buffer, kind)) or names(name))
            parameters[buffer, kind] = arguments[-1]
        call = [f"{function.name}({', '.join(arguments)})"]
        if kernel.threads < threads:
            call = [f"if thread < {kernel.threads}:", *indented(call)]
        body += [f"{'elif' if first else 'if'} block < {first + kernel.blocks}:", *indented(call)]
        first += kernel.blocks
    read = [key for key in parameters if not key[1].startswith("Output")]
    written = [key for key in parameters if key not in read]
    lines = [
        f'"""{len(thunks)} tasks side by side: {first} blocks of {threads} threads."""',
        "",
        *CUDA_IMPORTS,
        *IMPORTS,
        *(line for function in functions.values() for line in function.lines),
        f"def {own}(",
        *indented(f"{parameters[key]}: {key[1]}," for key in read + written),
        "):",
        *indented(body),
        "",
    ]
    kernel = Kernel(own, "\n".join(lines), first, threads, sum(k.seconds for k in kernels))
    return KernelThunk(
        replace(kernel, starts_early=all(k.starts_early for k in kernels)),
        tuple(buffer for buffer, _ in read),
        tuple(buffer for buffer, _ in written),
        tuple(buffer for thunk in thunks for buffer in thunk.fresh),
        fusions=tuple(name for thunk in thunks for name in thunk.fusions),
    )
