"""Prints HLO text that parses back, here and in XLA.

It also prints a graph that is cyclic, has no root or holds a broken op, because that is when a
printer is needed most.

XLA counterpart: HloModule::ToString.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from xlapy.hlo import ops
from xlapy.hlo.attributes import COMPUTATION, COMPUTATIONS, INTEGERS
from xlapy.hlo.element_type import PRED
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.literal import format_literal
from xlapy.hlo.shape import Shape, TupleShape

Namer = Callable[[Any], str]


class UniqueNames:
    """Gives each object its own name as a legal one, with a suffix if another has taken it."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.suffixes = dict.fromkeys(["ROOT", "ENTRY", "HloModule"], 0)

    def __call__(self, named: Any) -> str:
        if named not in self.names:
            name = stem = _legal(named.name)
            while name in self.suffixes:
                self.suffixes[stem] += 1
                name = f"{stem}_{self.suffixes[stem]}"
            self.names[named], self.suffixes[name] = name, 0
        return self.names[named]


def _legal(name: object) -> str:
    return re.sub(r"^(?![A-Za-z_])|[^\w.\-]", "_", str(name), flags=re.ASCII)


def print_module(module: Module) -> str:
    header = [f"HloModule {_legal(module.name)}"]
    if module.aliases:
        aliases = (
            f"{INTEGERS.format(result)}: ({number}, {INTEGERS.format(path)}, may-alias)"
            for result, number, path in module.aliases
        )
        header.append(f"input_output_alias={{ {', '.join(aliases)} }}")
    if module.entry_layout:
        *parameters, result = module.entry_layout
        header.append(f"entry_computation_layout={{{TupleShape(tuple(parameters))}->{result}}}")
    header += (f"{key}={value}" for key, value in module.header.items())
    names = UniqueNames()
    parts = [
        "ENTRY " * (c is module.entry) + print_computation(c, names) for c in module.computations()
    ]
    return "\n\n".join([", ".join(header), *parts]) + "\n"


def print_computation(computation: Computation, computation_names: Namer | None = None) -> str:
    names, computation_names = UniqueNames(), computation_names or UniqueNames()
    lines = [computation_names(computation) + " {"]
    for x in computation.instructions():
        prefix = "ROOT " * (x is getattr(computation, "root", None))
        notes = _source(x) | x.annotations
        annotations = "".join(f", {key}={value}" for key, value in notes.items())
        lines.append(f"  {prefix}{print_instruction(x, names, computation_names)}{annotations}")
    return "\n".join([*lines, "}"])


def _source(x: Instruction) -> dict[str, str]:
    """The line of Python that a traced instruction comes from."""
    if not (x.origin and x.origin.file):
        return {}
    name, file = (re.sub(r"[^\w.<>\-]", "_", text, flags=re.ASCII) for text in x.origin[::2])
    return {"metadata": f'{{op_name="{name}" source_file="{file}" source_line={x.origin.line}}}'}


def print_instruction(x: Instruction, names: Namer, computation_names: Namer) -> str:
    start = f"{names(x)} = {x.shape}"
    try:
        match x.op:
            case ops.Parameter(number):
                inside = str(number)
            case ops.Constant():
                inside = format_literal(x.op.value)
            case _:
                inside = ", ".join(map(names, x.operands))
        return ", ".join([f"{start} {x.op.opcode}({inside})", *_attributes(x, computation_names)])
    except Exception as error:
        return f"{start} /* cannot print {type(x.op).__name__}: {error!r} */"


def _attributes(x: Instruction, names: Namer) -> list[str]:
    if isinstance(x.op, ops.Conditional) and x.operands[0].shape == Shape(PRED, ()):
        sides = zip(("true", "false"), x.op.branches, strict=True)
        return [f"{side}_computation={names(branch)}" for side, branch in sides]
    spelt = []
    for field in dataclasses.fields(x.op):
        value, codec = getattr(x.op, field.name), field.metadata.get("codec")
        if codec is not None and value != field.default:
            if codec is COMPUTATION or codec is COMPUTATIONS:
                value = names(value) if codec is COMPUTATION else map(names, value)
            spelt.append(f"{field.metadata['key']}={codec.format(value)}")
    return spelt
