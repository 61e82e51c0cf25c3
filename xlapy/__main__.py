"""The command line: `xlapy run FILE`, `xlapy explain FILE` and `xlapy cache`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import xlapy
from xlapy.hlo.shape import Shape, flatten, leaves, unflatten
from xlapy.runtime import cache
from xlapy.runtime.backends import BACKENDS


def random_array(shape: Shape, generator: np.random.Generator) -> Any:
    """Normal floats, or integers small enough to be of use as indices."""
    if shape.dtype.real_type.is_float:
        return generator.standard_normal(shape.dims, np.float32).astype(shape.dtype.numpy)
    return generator.integers(0, min(8, shape.dtype.limits[1] + 1), shape.dims).astype(
        shape.dtype.numpy
    )


def read_module(path: Path) -> str:
    # json.detect_encoding goes by the byte-order mark, which is all that HLO files vary in.
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


def print_kernels(executable: xlapy.Executable) -> None:
    for kernel in dict.fromkeys(executable.kernels):
        print(kernel.source)


def run(arguments: argparse.Namespace) -> None:
    executable = xlapy.compile(read_module(arguments.file), arguments.backend)
    if arguments.kernels:
        print_kernels(executable)
    generator, shapes = np.random.default_rng(arguments.seed), executable.program.visible.parameters
    inputs = [np.load(path) for path in arguments.inputs] or [
        unflatten(shape, (random_array(leaf, generator) for leaf in leaves(shape)))
        for shape in shapes
    ]
    print(executable, *flatten(executable(*inputs)), sep="\n")


def explain(arguments: argparse.Namespace) -> None:
    executable = xlapy.compile(read_module(arguments.file), arguments.backend)
    print(*executable.decisions, "", executable.module, sep="\n")
    print_kernels(executable)


def show_cache(arguments: argparse.Namespace) -> None:
    if arguments.clear:
        cache.evict(down_to=0)
    sizes = [status.st_size for _, status in cache.entries()]
    print(f"{cache.directory()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("xlapy", description="XLA's GPU compiler in pure Python.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    running = commands.add_parser("run", help="compile an HLO file and run it")
    explaining = commands.add_parser(
        "explain", help="print the fusion decisions, module and kernels"
    )
    for command, action, backend in (running, run, None), (explaining, explain, "sim"):
        command.add_argument("file", type=Path, metavar="FILE")
        command.add_argument("--backend", choices=BACKENDS, default=backend)
        command.set_defaults(action=action)
    running.add_argument(
        "inputs", nargs="*", type=Path, metavar="NPY", help="default: random inputs"
    )
    running.add_argument("--seed", type=int, default=0, help="of the random inputs")
    running.add_argument("--kernels", action="store_true", help="print the kernels too")
    caching = commands.add_parser("cache", help="show the compile cache")
    caching.add_argument("--clear", action="store_true")
    caching.set_defaults(action=show_cache)
    arguments = parser.parse_args(argv)
    try:
        arguments.action(arguments)
    except (xlapy.XlapyError, OSError, ValueError, EOFError) as error:
        print(f"xlapy: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
