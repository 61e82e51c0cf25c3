"""The elemental emitter: code for "this instruction at this index", whatever is fused below it.

A schedule asks for an output at its thread's index. Data movement only changes the index, an
input becomes a load, and anything else becomes one statement for the thread's whole tile. Values
are memoised on (instruction, index), so what two paths read at one index is computed once.

XLA counterpart: ElementalIrEmitter and the computation partitioner of the MLIR emitters.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, nullcontext

from xlapy.codegen.addressing import Addressing
from xlapy.codegen.scalar_ops import function_name, spell_constant, spell_pointwise
from xlapy.codegen.totals import Totals
from xlapy.codegen.writer import Names, Scope, Writer, indented
from xlapy.errors import UnsupportedError
from xlapy.hlo import ops
from xlapy.hlo.element_type import BF16, F16, ElementType
from xlapy.hlo.graph import Computation, Instruction
from xlapy.hlo.ops.reduction import simple_combiner
from xlapy.hlo.ops.sparse import Densify
from xlapy.indexing import Index
from xlapy.passes.contract_multiply_add import is_contracted
from xlapy.passes.fusion.reads import (
    CHOOSING,
    SWEEPING,
    Loaded,
    Read,
    is_fixed,
    is_fusible,
    locate,
    reads,
    serial_sweep,
)
from xlapy.program import TensorMap

# A generator yields the reads that it needs and is sent their values, so nothing recurses.
Emission = Generator[Read, list[str], list[str]]


class Emitter:
    def __init__(
        self, buffers: Mapping[Instruction, str], index_type: ElementType, names: Names
    ) -> None:
        self.buffers, self.code = buffers, Writer(names)
        self.addressing = Addressing(self.code, index_type)
        self.functions: dict[Computation, tuple[str, list[str]]] = {}  # Name and definition.
        # For the instructions that a schedule computes in its own way, what emits them.
        self.overrides: dict[Instruction, Callable[[Instruction, Index, Scope], Emission]] = {}
        self.tensor_maps: dict[tuple[str, TensorMap], str] = {}  # The parameter for each.
        self.early: set[Instruction] = set()  # Inputs that may be loaded in the preamble.

    def tensor_map(self, x: Instruction, description: TensorMap) -> str:
        if (key := (self.buffers[x], description)) not in self.tensor_maps:
            self.tensor_maps[key] = self.code.names(f"{self.buffers[x]}_map")
        return self.tensor_maps[key]

    def run(self, emission: Emission) -> list[str]:
        stack: list[tuple[Emission, Scope | None, object]] = [(emission, None, None)]
        sent: list[str] | None = None
        while True:
            try:
                x, index, _ = stack[-1][0].send(sent)  # type: ignore[arg-type]
            except StopIteration as finished:
                _, scope, key = stack.pop()
                sent = list(finished.value)
                if scope is None:
                    return sent
                scope.values[key] = sent
            else:
                scope = self.code.scope_of(index)
                if (sent := scope.values.get((x, index))) is None:
                    emit = self.overrides.get(x, self.emit)
                    stack.append((emit(x, index, scope), scope, (x, index)))

    def values(self, wanted: Iterable[Read]) -> Emission:
        found = []
        for read in wanted:
            found += yield read
        return found

    def load_starts(self, loaded: Iterable[tuple[Loaded, Read]]) -> Emission:
        """Gives each runtime variable its value. Returns tests that no clamping was needed."""
        tests = []
        for variable, source in loaded:
            (raw,), scope = (yield source), self.code.scope_of([variable])
            upper = min(variable.range.upper, source.operand.array.dtype.limits[1])
            clamped = f"{self.addressing.type_of(variable)}(clamp(0, {raw}, {upper}))"
            self.addressing.once(variable, scope, "offset", lambda text=clamped: text)  # type: ignore[misc]
            tests += [f"({raw} >= 0)", f"({raw} <= {upper})"]
        return tests

    def emit(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        def let(text: str) -> list[str]:
            return [self.code.let(scope, x.name, text, f"{x.shape} {x.op.opcode}")]

        match x.op:
            case ops.Parameter():
                return [self._load(x, index, scope)]
            case ops.Convert(dtype) if self._is_unpacked(x.operands[0], dtype):
                return [self._load(x.operands[0], index, scope, dtype)]
            case ops.Constant():
                return [spell_constant(x.op.value)]
            case ops.Iota(shape, axis):
                return let(f"{shape.dtype}({self.addressing.spell(index[axis])})")
            case ops.GetTupleElement(position):
                return [(yield Read(x.operands[0], index))[position]]
        if isinstance(x.op, SWEEPING):
            return (yield from self._sweep_alone(x, index, scope))
        operands, loaded = reads(x, index)
        yield from self.load_starts(loaded)
        if any(map(is_contracted, x.operands)):
            return let((yield from self._multiply_add(x, index))[0])
        values = yield from self.values(operands)
        if isinstance(x.op, ops.Pointwise):
            return let(spell_pointwise(x, values))
        if isinstance(x.op, Densify):
            return let(f"densify({', '.join(values)}, {self.addressing.spell(index[-1])})")
        if isinstance(x.op, CHOOSING):
            while len(values) > 1:
                condition = self.addressing.condition(operands[len(values) - 2].where)
                values[-2:] = let(f"select({condition}, {values[-2]}, {values[-1]})")
        return values

    def _load(self, x: Instruction, index: Index, scope: Scope, *to: ElementType) -> str:
        buffer, is_early = self.buffers[x], x in self.early and is_fixed(index)
        with self.code.ahead() if is_early else nullcontext(scope) as chosen:
            function, at = "load_as" if to else "load", locate(index, x.array.dims)
            text = self.addressing.access(function, buffer, *at, *map(str, to))
            return self.code.let(chosen, f"{buffer}_tile", text)

    def _is_unpacked(self, x: Instruction, dtype: ElementType) -> bool:
        """Whether a conversion takes small integers straight from memory to 16-bit floats."""
        is_small = x.array.dtype.is_integer and x.array.dtype.bits <= 8
        is_loaded = isinstance(x.op, ops.Parameter) and x not in self.overrides
        return is_loaded and is_small and dtype in (BF16, F16)

    def _multiply_add(self, x: Instruction, index: Index) -> Emission:
        side = int(not is_contracted(x.operands[0]))
        wanted = (*x.operands[side].operands, x.operands[1 - side])
        a, b, c = yield from self.values(Read(y, index) for y in wanted)
        minus = "-" * (x.op.opcode == "subtract")
        return [f"fma({minus}{a}, {b}, {c})" if side else f"fma({a}, {b}, {minus}{c})"]

    def _sweep_alone(self, x: Instruction, index: Index, scope: Scope) -> Emission:
        """A reduction as a loop that each thread runs by itself."""
        totals, swept = Totals(self, x, index, scope), serial_sweep(x, index)
        yield from totals.start(index)
        with ExitStack() as loops:
            body = scope
            for step in swept:
                body = loops.enter_context(self.code.loop(step, body))
            yield from totals.accumulate(swept, (), body)
        return totals.finish()

    def function(self, computation: Computation, hint: str = "combine") -> str:
        """The name of a function on tiles that does what a computation on scalars does."""
        if opcode := simple_combiner(computation):
            return function_name(opcode)
        if computation.root is computation.parameters[-1] and len(computation.parameters) == 2:
            return "overwrite"
        if computation not in self.functions:
            self.functions[computation] = self._define(computation, hint)
        return self.functions[computation][0]

    def _define(self, computation: Computation, hint: str) -> tuple[str, list[str]]:
        root, inner = computation.root, Emitter({}, self.addressing.index_type, self.code.names)
        results = root.operands if isinstance(root.op, ops.Tuple) else (root,)
        for x in computation.post_order(results):
            is_scalar = isinstance(x.op, ops.Parameter | ops.Constant) and x.array.size == 1
            if not is_scalar and not is_fusible(x):
                raise UnsupportedError(
                    f"{x.op.opcode} in the scalar computation {computation.name}"
                )
        name, parameters = self.code.names(hint), []
        for x in computation.parameters:
            parameters.append(self.code.names(x.name))
            inner.code.top.values[x, ()] = parameters[-1:]
        returned = inner.run(inner.values(Read(x, ()) for x in results))
        self.functions |= inner.functions
        body = [*inner.code.top.render(), f"return {', '.join(returned)}"]
        return name, [f"def {name}({', '.join(parameters)}):", *indented(body)]
