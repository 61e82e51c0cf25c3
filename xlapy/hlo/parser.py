"""Reads the HLO text that JAX and XLA print, and checks each instruction as it goes.

>>> module = parse('''
... HloModule double
... ENTRY main {
...   x = f32[4] parameter(0)
...   ROOT y = f32[5] add(x, x)
... }''')
Traceback (most recent call last):
xlapy.errors.ShapeError: line 5: y is declared as f32[5], but add gives f32[4]

The parser knows no op by name, save those with a special syntax: each op's fields say how its
attributes are spelt.

XLA counterpart: HloParser.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
from typing import Any

from xlapy.errors import ParseError, ShapeError, XlapyError
from xlapy.hlo import ops
from xlapy.hlo.attributes import COMPUTATION, COMPUTATIONS, INTEGERS
from xlapy.hlo.builder import compare, select
from xlapy.hlo.graph import Alias, Computation, Instruction, Module, Origin
from xlapy.hlo.literal import parse_literal
from xlapy.hlo.scanner import Scanner, abridged, check_size
from xlapy.hlo.shape import AnyShape, Shape, TupleShape
from xlapy.hlo.verifier import verify_signature
from xlapy.limits import MAX_NESTING

KEPT_ANNOTATIONS = ("metadata", "frontend_attributes")
KEPT_HEADER = ("replica_count", "num_partitions", "frontend_attributes")
IGNORED_ANNOTATIONS = ("sharding", "backend_config", "control-predecessors", "statistics", "origin")

# Valid HLO that xlapy cannot run. It is read, so that all of it can be reported at once.
UNSUPPORTED_OPCODES = re.compile(
    r"(collective-broadcast|async-|batch-norm-|ragged-|copy-)[a-z\-]*|"
    r"infeed|outfeed|domain|rng|rng-get-and-update-state|dynamic-reshape|"
    r"stochastic-convert|scaled-dot"
)


def parse(text: str) -> Module:
    """The verified module that `text` describes. It may hold `Unsupported` ops."""
    if not isinstance(text, str):
        raise ParseError(f"expected HLO text, not {type(text).__name__}")
    check_size(text)
    scanner = Scanner(text)
    if scanner.peek(r"module\s*(@|attributes\b|\{\s*func\.)|#\w+ = |func\.func\b"):
        text = _from_stablehlo(text[scanner.position :], scanner.line)
    return _Parser(text).module()


def _from_stablehlo(text: str, line: int) -> str:
    try:
        from jaxlib import _jax
    except ImportError:
        advice = "print HLO with as_text(dialect='hlo'), or install xlapy's `jax` extra"
        raise ParseError(f"line {line}: this is StableHLO, not HLO; {advice}") from None
    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(text)
    except RuntimeError as error:
        raise ParseError(f"jaxlib cannot read this StableHLO: {error}") from None
    return str(computation.as_hlo_text(print_large_constants=True))


class _Parser:
    def __init__(self, text: str) -> None:
        self.scanner = Scanner(text)
        self.computations: dict[str, Computation] = {}
        self.depths: dict[Computation, int] = {}

    def module(self) -> Module:
        scanner, name, header, entry = self.scanner, "module", {}, None
        self.refuse_other_languages()
        header_line = scanner.line
        if scanner.match(r"HloModule\b"):
            name, header = scanner.name(), self.attributes()
        # Tables of source locations: a title, then numbered rows.
        while scanner.match(r"(FileNames|FunctionNames|FileLocations|StackFrames)\s*\n"):
            while scanner.match(r"\d+"):
                scanner.value()
        while not scanner.at_end or not self.computations:
            if scanner.peek(r"HloModule\b"):
                scanner.fail("a second HloModule starts here; give one module at a time")
            if (is_entry := scanner.match(r"ENTRY\b")) and entry:
                scanner.fail("a second ENTRY computation starts here")
            computation = self.computation()
            entry = computation if is_entry else entry
        try:
            layout = _entry_layout(header.get("entry_computation_layout"))
            aliases = _aliases(header.get("input_output_alias", ""))
            kept = {key: header[key] for key in KEPT_HEADER if key in header}
            module = Module(name, entry or computation, aliases, layout, kept)
            verify_signature(module)
        except (XlapyError, ValueError) as error:
            scanner.fail(f"in the header: {str(error).removeprefix('line 1: ')}", header_line)
        return module

    def refuse_other_languages(self) -> None:
        scanner = self.scanner
        if scanner.at_end:
            raise ParseError("the input is empty")
        if scanner.peek(r"""b?['"]"""):
            scanner.fail(
                "this is not HLO but the repr of a string, with literal \\n; print it first"
            )

    def attributes(self) -> dict[str, str]:
        found = {}
        while self.scanner.accept(","):
            key = self.scanner.name()
            self.scanner.expect("=")
            if key in found:
                self.scanner.fail(f"the attribute {key} is given twice")
            found[key] = self.scanner.value()
            while key == "replica_groups" and self.scanner.peek(r"<=|T?[(\[{]"):
                found[key] += self.scanner.value()  # As in `[2,2]<=[2,2]T(1,0)`.
        return found

    def computation(self) -> Computation:
        scanner, line = self.scanner, self.scanner.line
        computation, root = Computation(scanner.name()), None
        if computation.name in self.computations:
            scanner.fail(f"the computation {computation.name} is already defined", line)
        if scanner.peek(r"\("):  # The long form repeats the signature.
            scanner.value()
            scanner.expect("->")
            scanner.shape()
        scanner.expect("{")
        defined: dict[str, Instruction] = {}
        while not defined or not scanner.accept("}"):
            if (is_root := scanner.match(r"ROOT\s")) and root:
                scanner.fail(f"{computation.name} has a second ROOT")
            instruction = self.instruction(computation, defined)
            defined[instruction.name] = instruction
            root = instruction if is_root else root
            scanner.context = f"the computation {computation.name}"
        self.attributes()
        computation.root = root or instruction
        self.number_parameters(computation)
        self.depths[computation] = 1 + max(
            map(self.depths.__getitem__, computation.callees), default=0
        )
        if self.depths[computation] > MAX_NESTING:
            scanner.fail(f"calls are nested too deeply (more than {MAX_NESTING} levels)", line)
        self.computations[computation.name] = computation
        return computation

    def number_parameters(self, computation: Computation) -> None:
        numbered = [(x.op.number, x) for x in computation.graph if isinstance(x.op, ops.Parameter)]
        for expected, (number, x) in enumerate(sorted(numbered, key=lambda pair: pair[0])):
            if number != expected:
                problem = f"without a parameter {expected}" if number > expected else "twice"
                self.scanner.fail(
                    f"there is a parameter {number} {problem}", x.origin and x.origin.line
                )
            computation.parameters.append(x)

    def instruction(self, computation: Computation, defined: dict[str, Instruction]) -> Instruction:
        scanner, line = self.scanner, self.scanner.line
        name = scanner.name()
        if (earlier := defined.get(name)) and earlier.origin:
            scanner.fail(f"{name} is already defined on line {earlier.origin.line}", line)
        scanner.context = f"the instruction {name}"
        scanner.expect("=")
        shape, opcode = scanner.shape(), scanner.name()
        scanner.context = f"the operands of {name}"
        if not scanner.peek(r"\("):
            scanner.expected("'('")
        has_literal = opcode in ("parameter", "constant")
        literal = scanner.value()[1:-1].strip() if has_literal else ""
        operands = [] if has_literal else self.operands(defined)
        scanner.context = f"the attributes of {name}"
        attributes = self.attributes()
        try:
            if opcode == "constant":
                instruction = _constant(computation, shape, literal)
            else:
                if opcode == "compare" and "order" in attributes:
                    operands = _respell_order(attributes, operands)
                op = self.op(opcode, shape, literal, operands, attributes)
                instruction = computation.add(op, *operands, name=name)
        except XlapyError as error:
            raise type(error)(abridged(f"line {line}: {name} = {opcode}: {error}")) from None
        if instruction.shape != shape:
            given = f"{opcode} gives {instruction.shape}"
            raise ShapeError(abridged(f"line {line}: {name} is declared as {shape}, but {given}"))
        instruction.name, instruction.shape = name, shape
        instruction.inherit(Origin(name, line))
        instruction.annotations = {k: attributes[k] for k in KEPT_ANNOTATIONS if k in attributes}
        return instruction

    def operands(self, defined: dict[str, Instruction]) -> list[Instruction]:
        scanner, operands = self.scanner, list[Instruction]()
        scanner.expect("(")
        while not scanner.accept(")"):
            if operands:
                scanner.expect(",")
            line = scanner.line
            shape = scanner.shape() if scanner.at_shape else None
            if (name := scanner.name()) not in defined:
                if scanner.at_end:
                    scanner.expected("')'")
                later = re.compile(rf"(?<![\w.\-]){re.escape(name)} = ").search(
                    scanner.text, scanner.position
                )
                scanner.fail(f"{name} is {'used before it is' if later else 'not'} defined", line)
            if shape not in (None, defined[name].shape):
                scanner.fail(f"{name} is {defined[name].shape}, not {shape}", line)
            operands.append(defined[name])
        return operands

    def op(
        self,
        opcode: str,
        shape: AnyShape,
        literal: str,
        operands: list[Instruction],
        attributes: dict[str, str],
    ) -> ops.Op:
        if opcode not in ops.OPS:
            if UNSUPPORTED_OPCODES.fullmatch(opcode):
                return ops.Unsupported(opcode, shape)
            similar = [known for known in ops.OPS if known.startswith(opcode)]
            similar = similar or difflib.get_close_matches(opcode, ops.OPS)
            raise ParseError(
                "unknown opcode" + (f"; did you mean {similar[0]}?" if similar else "")
            )
        kind, remaining = ops.OPS[opcode], dict(attributes)
        fields: dict[str, Any] = {"name": opcode} if kind is ops.Elementwise else {}
        if kind is ops.Parameter:
            if not re.fullmatch(r"[0-9]{1,9}", literal):
                raise ParseError(f"{literal!r} is not a parameter number")
            fields = {"number": int(literal), "shape": shape}
        if kind is ops.Conditional and "true_computation" in remaining:
            branches = (remaining.pop(f"{side}_computation", "") for side in ("true", "false"))
            remaining["branch_computations"] = "{" + ",".join(branches) + "}"
        for field in dataclasses.fields(kind):
            if "key" not in field.metadata:
                fields |= _implied(field, shape, operands)
            elif (key := field.metadata["key"]) in remaining:
                fields[field.name] = self.attribute(
                    key, remaining.pop(key), field.metadata["codec"]
                )
            elif field.default is dataclasses.MISSING:
                raise ParseError(f"it needs the attribute {key}")
        for key in remaining:
            if key not in (*kind.hints, *KEPT_ANNOTATIONS, *IGNORED_ANNOTATIONS):
                raise ParseError(f"unknown attribute {key}")
        return kind(**fields)

    def attribute(self, key: str, text: str, codec: Any) -> Any:
        try:
            value = codec.parse(text)
            if codec is COMPUTATIONS:
                return tuple(self.computations[name] for name in value)
            return self.computations[value] if codec is COMPUTATION else value
        except KeyError as error:
            raise ParseError(f"no computation {error.args[0]} is defined before it") from None
        except ValueError:
            raise ParseError(f"cannot read {key}={text[:60]}") from None


def _respell_order(attributes: dict[str, str], operands: list[Instruction]) -> list[Instruction]:
    """Newer versions of XLA write `order=` on a compare. All versions read `type=`."""
    order = attributes.pop("order")
    if order not in ("PARTIAL", "TOTAL", "WEAK"):
        raise ParseError(f"cannot read order={order[:60]}")
    attributes |= {"type": "TOTALORDER"} if order != "PARTIAL" else {}
    if order != "WEAK" or not all(
        isinstance(x.shape, Shape) and x.shape.dtype.is_float for x in operands
    ):
        return operands
    # The weak order is the total one, with both zeros equal and all NaNs equal and last.
    return [
        select(compare("NE", x, x), math.nan, select(compare("EQ", x, 0), 0, x)) for x in operands
    ]


def _implied(
    field: dataclasses.Field[Any], shape: AnyShape, operands: list[Instruction]
) -> dict[str, Any]:
    """The value of a field that the text gives through shapes, not through an attribute."""
    if not field.metadata:
        return {}
    if field.metadata["of_operand"] and operands:
        shape = operands[0].shape
    if field.type != "AnyShape" and not isinstance(shape, Shape):
        raise ShapeError("it works on arrays, not tuples")
    part = field.metadata["declared"]
    return {field.name: getattr(shape, part) if part else shape}


def _constant(computation: Computation, shape: AnyShape, literal: str) -> Instruction:
    if isinstance(shape, Shape):
        return computation.add(ops.Constant.of(parse_literal(literal, shape)))
    scanner, parts = Scanner(literal), []
    scanner.expect("(")
    for element in shape.elements:
        parts.append(_constant(computation, element, scanner.value()))
        scanner.accept(",")
    scanner.expect(")")
    return computation.add(ops.Tuple(), *parts)


def _entry_layout(text: str | None) -> tuple[AnyShape, ...] | None:
    if text is None:
        return None
    scanner = Scanner(text[1:-1])
    parameters = scanner.shape()
    scanner.expect("->")
    if not isinstance(parameters, TupleShape):
        raise ParseError("entry_computation_layout must list the parameters in brackets")
    return *parameters.elements, scanner.shape()


def _aliases(text: str) -> tuple[Alias, ...]:
    found = re.findall(r"(\{[\d, ]*\})\s*:\s*\(?(\d+)\s*(?:,\s*(\{[\d, ]*\})\s*[,)])?", text)
    return tuple(Alias(INTEGERS.parse(a), int(n), INTEGERS.parse(b or "{}")) for a, n, b in found)
