"""Steps through kernels on the simulator, and keeps every thread's variables at each statement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xlapy.codegen.language.tile import Tile
from xlapy.errors import ArgumentError
from xlapy.runtime.executable import Executable
from xlapy.runtime.simulator.launch import watcher
from xlapy.runtime.simulator.machine import Lockstep

MOST_STATEMENTS = 10_000


@dataclass(frozen=True)
class Statement:
    """One that has just run, for some blocks at once."""

    kernel: str
    line: int
    text: str
    blocks: range
    threads: int
    variables: Mapping[str, Tile | int] = field(repr=False)

    def __getitem__(self, name: str) -> Any:
        """A variable as an array whose axes are the block, the thread, and the tile's own."""
        if name not in self.variables:
            raise ArgumentError(
                f"no {name!r} at line {self.line}, only {', '.join(self.variables)}"
            )
        tile, count = self.variables[name], len(self.blocks) * self.threads
        if isinstance(tile, int):  # The counter of a loop that all threads run together.
            return np.full((len(self.blocks), self.threads), tile)
        data = np.moveaxis(np.broadcast_to(tile.data, (*tile.shape, count)), -1, 0)
        return data.reshape(len(self.blocks), self.threads, *tile.shape)

    def __repr__(self) -> str:
        return f"{self.kernel}:{self.line}  {self.text}"


def step_through(executable: Executable, *arguments: Any) -> list[Statement]:
    """Calls an executable of the `sim` backend, and returns its first 10,000 statements."""
    if not isinstance(executable, Executable):
        raise ArgumentError(
            f"expected an Executable, not {type(executable).__name__};"
            " a jitted function gives one with .executable(*arguments)"
        )
    if executable.backend != "sim":
        raise ArgumentError(
            f"only the sim backend can be stepped through, not {executable.backend}"
        )
    statements: list[Statement] = []

    def watch(machine: Lockstep, line: int, names: Mapping[str, Any]) -> None:
        if len(statements) < MOST_STATEMENTS:
            kernel = machine.kernel
            tiles = {name: x for name, x in names.items() if isinstance(x, Tile | int)}
            text = kernel.source.splitlines()[line - 1].strip()
            statements.append(
                Statement(kernel.name, line, text, machine.blocks, kernel.threads, tiles)
            )

    token = watcher.set(watch)
    try:
        executable(*arguments)
    finally:
        watcher.reset(token)
    return statements
