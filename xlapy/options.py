"""Everything that a caller can change about a compilation, as one frozen value."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xlapy.device import DeviceDescription
from xlapy.errors import ArgumentError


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

    def __post_init__(self) -> None:
        if isinstance(self.disable, str):
            raise ArgumentError(f"disable takes a sequence of names: ({self.disable!r},)")
        object.__setattr__(self, "disable", tuple(sorted(self.disable)))

    @property
    def holds_code(self) -> bool:
        """Whether a result depends on a caller's function, which no cache key can cover."""
        return self.cost_model is not None or self.worklist is not None
