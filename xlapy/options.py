"""Everything that a caller can change about a compilation, as one frozen value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from xlapy.device import DeviceDescription
from xlapy.errors import ArgumentError

T = TypeVar("T")
Pairs = Mapping[str, T] | tuple[tuple[str, T], ...]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Part of the cache key. See docs/interface.md."""

    # Lets f32 products use TF32.
    tf32: bool = False
    # Applies a scatter's updates in a fixed order, not with atomics.
    deterministic: bool = False
    # Takes and returns arrays in the entry's declared layouts, not row-major.
    entry_layouts: bool = False
    # About how long `compile` may spend timing rival plans on the GPU. 0 leaves all to the model.
    autotune_seconds: float = 10
    # At level 1, a collective-permute in a loop becomes a send and a receive, which overlap it.
    pipeline_parallelism: int = 0
    # Names of passes and of algebraic rules to leave out.
    disable: tuple[str, ...] = ()
    # What to plan for, if not the processor that the backend runs on.
    device: DeviceDescription | None = None
    # `(KernelWork, DeviceDescription) -> seconds`, in place of `fusion.cost_model.estimate`.
    cost_model: Callable[[Any, DeviceDescription], float] | None = None
    # `Computation -> instructions`: the producers that start in the fusion queue.
    worklist: Callable[[Any], Iterable[Any]] | None = None
    # Stops fusion after this many steps, for bisecting.
    fusion_fuel: int | None = None
    # For the name of a pass: a function `Module -> Module` to run after it.
    passes: Pairs[Callable[[Any], Any]] = ()
    # Functions `Instruction -> Instruction | None` that join the algebraic simplifier.
    rules: Sequence[Callable[[Any], Any]] = ()
    # For the target of a custom call: a function that builds it from its operands.
    custom_calls: Pairs[Callable[..., Any]] = ()
    # For the name of a kernel: the source to run in place of the generated one.
    edits: Pairs[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.pipeline_parallelism, int) or self.pipeline_parallelism not in (
            0,
            1,
        ):
            raise ArgumentError(
                f"pipeline_parallelism is 0 or 1, not {self.pipeline_parallelism!r}"
            )
        if isinstance(self.disable, str):
            raise ArgumentError(f"disable takes a sequence of names: ({self.disable!r},)")
        object.__setattr__(self, "disable", tuple(sorted(self.disable)))
        try:
            object.__setattr__(self, "rules", tuple(self.rules))
            for name in "passes", "custom_calls", "edits":
                object.__setattr__(self, name, tuple(dict(getattr(self, name)).items()))
        except (TypeError, ValueError):
            raise ArgumentError(
                "rules takes a list; passes, custom_calls and edits take dicts"
            ) from None

    @property
    def holds_code(self) -> bool:
        """Whether a result depends on a caller's function, which no cache key can cover."""
        return any((self.cost_model, self.worklist, self.passes, self.rules, self.custom_calls))
