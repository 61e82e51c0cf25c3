"""What stands for a compilation unit in its caller, while the two are compiled apart."""

from dataclasses import dataclass

from xlapy.hlo.attributes import INTEGER, INTEGERS
from xlapy.hlo.ops.base import attribute
from xlapy.hlo.ops.control import CustomCall
from xlapy.hlo.shape import Dims


@dataclass(frozen=True)
class UnitCall(CustomCall):
    number: int = attribute("unit", INTEGER, -1)  # Among the units that its module calls.
    # These arrays of its result are made in the place of these arrays of its operands.
    in_place: Dims = attribute("in_place", INTEGERS, ())
    updated: Dims = attribute("updated", INTEGERS, ())
