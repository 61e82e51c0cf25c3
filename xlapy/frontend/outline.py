"""Takes arguments apart quickly, if they are nested as those of an earlier call were.

>>> from xlapy.frontend.trees import flatten
>>> outline = Outline.of(({"w": 1.0, "b": [2.0]},), {}, flatten)
>>> outline.leaves(({"w": 3.0, "b": [4.0]},), {}), outline.leaves(({"w": 3.0},), {})
([3.0, 4.0], None)

Flattening asks of every leaf whether it is a container, and builds a tree that must then be hashed.
An outline visits only the containers that it expects, and copies out their contents in bulk.

JAX counterpart: PyTreeDef.flatten_up_to, which ignores the order of a dict.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xlapy.frontend.calling import Run
from xlapy.frontend.signature import Static, is_always_static


@dataclass(slots=True)
class Outline:
    """Nodes are numbered breadth first, from the tuple of arguments and the dict of keywords."""

    containers: list[tuple[int, Any, Any]]  # Each with its keys, or else its length.
    statics: list[tuple[int, type]]
    order: list[int]  # Of the leaves.
    runs: dict[Any, Run] = field(default_factory=dict, compare=False)  # By their quick key.

    @staticmethod
    def of(arguments: Any, keywords: Any, flatten: Callable[[Any], Any]) -> Outline:
        """It takes any container but a tuple, a list or a dict for a leaf."""
        nodes, containers, statics = [arguments, keywords], [], []
        for number, x in enumerate(nodes):
            if (kind := type(x)) in (tuple, list, dict):
                containers.append((number, kind, [*x] if kind is dict else len(x)))
                nodes += x.values() if kind is dict else x
            elif x is None or kind is Static or is_always_static(x):
                statics.append((number, type(x.value) if kind is Static else kind))
        # The same containers, with each leaf's number in its place, give the order.
        numbered: list[Any] = [None if x is None else number for number, x in enumerate(nodes)]
        for number, kind, keys in reversed(containers):
            items = [numbered.pop() for _ in nodes[number]][::-1]
            numbered[number] = dict(zip(keys, items, strict=True)) if kind is dict else kind(items)
        return Outline(containers, statics, flatten(numbered)[0])

    def leaves(self, arguments: Any, keywords: Any) -> list[Any] | None:
        nodes = [arguments, keywords]
        for number, kind, expected in self.containers:
            x = nodes[number]
            if type(x) is not kind or ([*x] if kind is dict else len(x)) != expected:
                return None
            nodes += x.values() if kind is dict else x
        for number, kind in self.statics:
            if type(nodes[number]) is not kind:
                return None
            nodes[number] = Static(nodes[number])
        return [nodes[number] for number in self.order]
