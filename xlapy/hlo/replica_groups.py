"""Which ranks take part in a collective together, in XLA's three spellings.

>>> GROUPS.parse("{{0,2},{1,3}}")
((0, 2), (1, 3))
>>> _ == GROUPS.parse("[2,2]<=[2,2]T(1,0)") == GROUPS.parse("mesh['a'=2,'b'=2] {'a'}")
True

XLA counterpart: CollectiveDeviceList, IotaReplicaGroupList and MeshAxesReplicaGroupList.
"""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from xlapy.hlo.attributes import INTEGERS, Codec
from xlapy.hlo.shape import Dims

Groups = tuple[Dims, ...]

MAX_RANKS = 1 << 20


def _iota(dims: Sequence[int], order: Sequence[int], width: int) -> Groups:
    if math.prod(dims) > MAX_RANKS:
        raise ValueError("too many ranks")
    ranks = np.arange(math.prod(dims)).reshape(dims).transpose(order)
    return tuple(map(tuple, ranks.reshape(-1, width).tolist()))


def along(mesh: Mapping[str, int], axes: Sequence[str]) -> Groups:
    """The ranks of a mesh that differ only along some of its axes, of which the first is major."""
    names = list(mesh)
    order = [*(name for name in names if name not in axes), *axes]
    width = math.prod(mesh.get(axis, 1) for axis in axes)
    return _iota(list(mesh.values()), list(map(names.index, order)), width)


def _numbers(text: str) -> Dims:
    return INTEGERS.parse(f"{{{text}}}")  # type: ignore[no-any-return]


def _parse(text: str) -> Groups:
    text = re.sub(r"\s", "", text)
    if found := re.fullmatch(r"\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        dims = _numbers(found[2])
        return _iota(dims, _numbers(found[3]) if found[3] else range(len(dims)), int(found[1]))
    if found := re.fullmatch(r"mesh\[((?:'\w+'=\d+,?)+)\]\{((?:'\w+',?)*)\}", text):
        mesh = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", found[1])}
        return along(mesh, re.findall(r"\w+", found[2]))
    if not re.fullmatch(r"\{(\{\d+(,\d+)*\},?)*\}", text):
        raise ValueError(text)
    return tuple(map(_numbers, re.findall(r"\{([\d,]+)\}", text)))


GROUPS = Codec(_parse, lambda groups: "{" + ",".join(map(INTEGERS.format, groups)) + "}")
