"""Nested containers of arrays: tuples, lists, dicts, and classes registered with optree.

>>> leaves, tree = flatten({"w": 1, "b": (2, None)})
>>> leaves, tree.unflatten([3, 4])
([1, 2], {'w': 3, 'b': (4, None)})

JAX counterpart: jax.tree.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import optree

NAMESPACE = "xlapy"

# A function can see the order of a dict, so that order must be a part of its signature. The mode
# is entered for good, and only in our own namespace.
_KEEP_ORDER = optree.dict_insertion_ordered(True, namespace=NAMESPACE)
_KEEP_ORDER.__enter__()

Tree = optree.PyTreeSpec
flatten: Callable[[Any], tuple[list[Any], Tree]] = partial(optree.tree_flatten, namespace=NAMESPACE)
map_leaves: Callable[..., Any] = partial(optree.tree_map, namespace=NAMESPACE)
