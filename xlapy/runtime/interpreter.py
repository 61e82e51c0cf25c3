"""The `interpreter` backend: the NumPy oracle behind the interface of an executable."""

from xlapy.hlo import interpreter
from xlapy.hlo.graph import Module
from xlapy.hlo.ops.collective import PEERS
from xlapy.hlo.packing import pack, unpack
from xlapy.hlo.shape import TupleShape, flatten, leaves, unflatten
from xlapy.program import FIRST_ARGUMENT, Program
from xlapy.runtime.array import Block, HostBlock
from xlapy.runtime.executable import Runner
from xlapy.runtime.ranks.job import job


class InterpreterRunner(Runner):
    memory = HostBlock

    def __init__(self, program: Program, module: Module) -> None:
        self.program, self.entry = program, module.entry
        if program.team:
            with job(program.team).together(program.team, "compiles"):
                pass

    def execute(self, blocks: list[Block]) -> None:
        if (team := self.program.team) is None:
            return self._evaluate(blocks)
        with (peers := job()).together(team, "calls"):
            PEERS.set(peers)
            return self._evaluate(blocks)

    def _evaluate(self, blocks: list[Block]) -> None:
        parameters = TupleShape(tuple(x.shape for x in self.entry.parameters))
        arrays = (
            unpack(block.read(-1), shape)
            for block, shape in zip(blocks, leaves(parameters), strict=False)
        )
        results = flatten(interpreter.evaluate(self.entry, *unflatten(parameters, arrays)))
        # A result may be a view of a donated argument, so all are copied before any is written.
        for allocation, data in zip(
            self.program.results, [pack(x).copy() for x in results], strict=True
        ):
            blocks[allocation - FIRST_ARGUMENT].read(-1)[:] = data
