"""The command line: `xlapy run`, `xlapy explain`, `xlapy bisect` and `xlapy cache`."""

import argparse
import itertools
import json
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

import xlapy
from xlapy import trace
from xlapy.errors import ArgumentError
from xlapy.hlo.shape import AnyShape, Shape, flatten, leaves, unflatten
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


def inputs_for(parameters: Sequence[AnyShape], arguments: argparse.Namespace) -> list[Any]:
    generator = np.random.default_rng(arguments.seed)
    return [np.load(path) for path in arguments.inputs] or [
        unflatten(shape, (random_array(leaf, generator) for leaf in leaves(shape)))
        for shape in parameters
    ]


def load_options(name: str | None) -> xlapy.Options:
    """`module:name` is looked for in the current folder too."""
    if name is None:
        return xlapy.Options()
    sys.path.append("")
    try:
        options = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ArgumentError(f"cannot load the options {name}: {error}") from None
    if not isinstance(options, xlapy.Options):
        raise ArgumentError(f"{name} is not an xlapy.Options but {type(options).__name__}")
    return options


def run(arguments: argparse.Namespace) -> int:
    with trace.record() if arguments.trace else nullcontext() as recorded:
        text, options = read_module(arguments.file), load_options(arguments.options)
        executable = xlapy.compile(text, arguments.backend, options)
        if arguments.kernels:
            print(*(kernel.source for kernel in dict.fromkeys(executable.kernels)), sep="\n")
        inputs = inputs_for(executable.program.visible.parameters, arguments)
        print(executable, *map(repr, flatten(executable(*inputs))), sep="\n")
    if recorded:
        recorded.save(arguments.trace)
        print(recorded.table())
    return 0


def explain(arguments: argparse.Namespace) -> int:
    from xlapy.explain import explain

    story = explain(read_module(arguments.file), arguments.backend, load_options(arguments.options))
    if arguments.why:
        print(story.why(*(int(x) if x.isdecimal() else x for x in arguments.why)))
    if arguments.html:
        arguments.html.write_text(story.html(), encoding="utf-8")
        print(f"wrote {arguments.html}")
    if not arguments.why and not arguments.html:
        print(*story.decisions, "", story.module, sep="\n")
        for kernel in story.kernels:
            print(kernel, "", kernel.ptx() if arguments.ptx else kernel.source, sep="\n")
    return 0


def bisect(arguments: argparse.Namespace) -> int:
    try:
        from xlapy.testing import bisect
    except ModuleNotFoundError as error:
        raise ArgumentError(f"bisect needs xlapy's `testing` extra: {error}") from None

    module, options = xlapy.parse(read_module(arguments.file)), load_options(arguments.options)
    inputs = inputs_for([x.shape for x in module.entry.parameters], arguments)
    command = shlex.split(arguments.command)
    finding = bisect(module, inputs, arguments.backend, options, command, arguments.tolerance)
    if finding is None:
        print("nothing fails on this program and these inputs")
        return 0
    print(finding)
    names = (Path(f"test_bisected{f'_{n}' * bool(n)}.py") for n in itertools.count())
    path = arguments.test or next(name for name in names if not name.exists())
    path.write_text(finding.as_pytest(arguments.options), encoding="utf-8")
    print(f"\nwrote {path}")
    return 1


def show_cache(arguments: argparse.Namespace) -> int:
    if arguments.clear:
        cache.evict(down_to=0)
    sizes = [status.st_size for _, status in cache.entries()]
    print(f"{cache.directory()}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB")
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("xlapy", description="XLA's GPU compiler in pure Python.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    running = commands.add_parser("run", help="compile an HLO file and run it")
    explaining = commands.add_parser("explain", help="say what the compiler does with a file")
    bisecting = commands.add_parser("bisect", help="find the pass, rule or fusion that is wrong")
    for command, action in (running, run), (explaining, explain), (bisecting, bisect):
        command.add_argument("file", type=Path, metavar="FILE")
        command.add_argument(
            "--backend", choices=BACKENDS, default=None if action is run else "sim"
        )
        command.add_argument("--options", metavar="MODULE:NAME", help="an xlapy.Options to use")
        command.set_defaults(action=action)
    for command in running, bisecting:
        command.add_argument("inputs", nargs="*", type=Path, metavar="NPY", help="default: random")
        command.add_argument("--seed", type=int, default=0, help="of the random inputs")
    running.add_argument("--kernels", action="store_true", help="print the kernels too")
    running.add_argument("--trace", type=Path, metavar="OUT", help="time it, and write a trace")
    explaining.add_argument("--html", type=Path, metavar="OUT", help="write the report")
    explaining.add_argument("--why", nargs=2, metavar=("A", "B"), help="two names or line numbers")
    explaining.add_argument("--ptx", action="store_true", help="print kernels as PTX")
    bisecting.add_argument("--command", default="", help="judges a module, whose path is appended")
    bisecting.add_argument("--tolerance", type=float, help="default: that of the coarsest float")
    bisecting.add_argument("--test", type=Path, metavar="OUT", help="default: test_bisected.py")
    caching = commands.add_parser("cache", help="show the compile cache")
    caching.add_argument("--clear", action="store_true")
    caching.set_defaults(action=show_cache)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        return int(arguments.action(arguments))
    except (xlapy.XlapyError, OSError, ValueError, EOFError, MemoryError) as error:
        print(f"xlapy: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("xlapy: interrupted", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
