"""Copies between a GPU's memory and pinned host memory, which is how programs offload arrays.

XLA counterpart: the copy-start and copy-done that HostOffloader makes of MoveToHost.
"""

from dataclasses import dataclass

from xlapy.hlo.ops.base import Array
from xlapy.hlo.ops.control import CustomCall

TO_HOST, TO_DEVICE = "MoveToHost", "MoveToDevice"


@dataclass(frozen=True)
class Transfer(CustomCall):
    """Nothing fuses across it, so its result really exists, in the memory that its target names."""

    @property
    def is_to_host(self) -> bool:
        return self.target == TO_HOST

    def evaluate(self, x: Array) -> Array:
        return x
