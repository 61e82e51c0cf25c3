"""Makes an executable, which takes and gives flat arrays, behave like the function it came from.

Most functions need only their result put back into its containers. One that has checks must raise
when they fail. One that writes to an argument must do so to the caller's array, or else refuse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xlapy.errors import ArgumentError, CheckError
from xlapy.frontend.signature import Static
from xlapy.hlo.shape import Shape
from xlapy.runtime.executable import Executable

Run = Callable[[Sequence[Any]], Any]  # Takes the leaves of the arguments.


class Write(NamedTuple):
    parameter: int
    result: int  # The one that has its final value.
    is_donated: bool
    what: str
    line: str

    def verify(self, arrays: Sequence[Any]) -> None:
        x = arrays[self.parameter]
        if not isinstance(x, np.ndarray) or not x.flags.writeable:
            if not self.is_donated:
                advice = "Write to a copy, or donate the argument and return it."
                raise ArgumentError(f"{self.what}, which cannot change.\n{self.line}\n{advice}")
            return
        others = (y for n, y in enumerate(arrays) if n != self.parameter and type(y) is np.ndarray)
        if any(np.shares_memory(x, y) for y in others):
            problem = f"{self.what}, which shares memory with another argument."
            raise ArgumentError(f"{problem}\n{self.line}\nPass a copy of one of them.")

    def apply(self, arrays: Sequence[Any], results: Sequence[Any]) -> None:
        if isinstance(x := arrays[self.parameter], np.ndarray) and x.flags.writeable:
            x[...] = results[self.result]._values()


@dataclass(frozen=True)
class Convention:
    arguments: Sequence[Any]  # For each leaf, a `Static` or a type.
    tree: Any  # Of the result.
    results: Sequence[Any]  # For each leaf, a `Static`, a type, or a function that wraps its array.
    writes: Sequence[Write] = ()
    messages: Sequence[str] = ()  # Of the checks.

    def caller(self, executable: Executable) -> Run:
        run, unflatten = executable._run, self.tree.unflatten
        is_single = isinstance(executable.program.signature.result, Shape)
        is_plain = not any(isinstance(x, Static) or callable(x) for x in self.results)
        if not is_plain or self.writes or self.messages:
            return self._taking_leaves(lambda arrays: self._call(run, arrays, is_single))
        if not is_single:
            return self._taking_leaves(lambda arrays: unflatten(run(arrays)))
        is_bare = self.tree.num_nodes == 1
        return self._taking_leaves(run if is_bare else lambda arrays: unflatten([run(arrays)]))

    def _taking_leaves(self, run: Run) -> Run:
        kept = [n for n, x in enumerate(self.arguments) if not isinstance(x, Static)]
        if len(kept) == len(self.arguments):
            return run
        return lambda leaves: run([leaves[n] for n in kept])

    def _call(self, run: Run, arrays: Sequence[Any], is_single: bool) -> Any:
        for write in self.writes:
            write.verify(arrays)
        results = [run(arrays)] if is_single else run(arrays)
        if self.messages and (fault := int(results[-1])) >= 0:
            raise CheckError(self.messages[fault])
        for write in self.writes:
            write.apply(arrays, results)
        remaining = iter(results)
        return self.tree.unflatten(
            [
                x.value if isinstance(x, Static) else (x if callable(x) else _same)(next(remaining))
                for x in self.results
            ]
        )


def _same(x: Any) -> Any:
    return x
