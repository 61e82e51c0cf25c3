"""The processor that this process runs on, as LLVM and the cost model see it."""

import os
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from xlapy import launcher
from xlapy.device import DeviceDescription, describe_cpu

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@cache
def host() -> str:
    """The triple, the processor's name and its features."""
    features = llvm.get_host_cpu_features().flatten()
    # LLVM would split a 512-bit vector on some processors that have them.
    features += ",-prefer-256-bit" * ("+avx512f" in features)
    return f"{llvm.get_process_triple()} {llvm.get_host_cpu_name()} {features}"


def cores() -> int:
    """Those that the process may use, but no more than its share among the ranks of a machine."""
    share = max(1, (os.cpu_count() or 1) // launcher.local_size())
    return min(len(os.sched_getaffinity(0)), share) if hasattr(os, "sched_getaffinity") else share


def describe(target: str) -> DeviceDescription:
    vector_bytes = 64 if "+avx512f" in target else 32 if "+avx" in target else 16
    return describe_cpu(cores(), vector_bytes, 16 if "x86" in target and vector_bytes < 64 else 32)


def target_machine(target: str, effort: int = 3) -> Any:
    triple, name, features = target.split(" ")
    return llvm.Target.from_triple(triple).create_target_machine(
        name, features, opt=effort, jit=True
    )
