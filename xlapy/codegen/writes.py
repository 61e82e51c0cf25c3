"""The end of every schedule: computes the outputs at a thread's indices, and stores them."""

from collections.abc import Mapping, Sequence

from xlapy.codegen.elemental import Emitter
from xlapy.codegen.writer import Scope
from xlapy.hlo.graph import Instruction
from xlapy.passes.fusion.accesses import Write

Outputs = Mapping[Instruction, str]  # The buffer of each output.


def emit_writes(
    emitter: Emitter, writes: Sequence[Write], outputs: Outputs, scope: Scope, team: int = 1
) -> None:
    """`team` threads compute each value, and one of them stores it."""
    # Every load comes before the first store, since an output may overwrite an input.
    values = emitter.run(emitter.values(write.values[0] for write in writes))
    if team > 1 and any(outputs[w.outputs[0]] in emitter.buffers.values() for w in writes):
        scope.add("cuda.syncthreads()", "The whole team has read what is overwritten.")
    for write, value in zip(writes, values, strict=True):
        (x,), offset = write.outputs, write.offset
        scope.add(emitter.addressing.access("store", outputs[x], offset, write.where, value))
