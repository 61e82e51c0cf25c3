"""The ops, a file a family. Each keeps its shape rule, meaning and indexing maps together."""

from xlapy.hlo.ops.base import OPS, Op
from xlapy.hlo.ops.callback import Callback
from xlapy.hlo.ops.collective import Collective, Communication, ReplicaId
from xlapy.hlo.ops.contraction import Contraction, Convolution, Dot
from xlapy.hlo.ops.control import (
    AddDependency,
    AfterAll,
    Call,
    Conditional,
    CustomCall,
    Fusion,
    GetTupleElement,
    Map,
    OptimizationBarrier,
    Scan,
    Tuple,
    Unsupported,
    While,
)
from xlapy.hlo.ops.conversion import BitcastConvert, Convert, ReducePrecision
from xlapy.hlo.ops.dynamic import (
    DynamicSlice,
    DynamicUpdateSlice,
    Gather,
    GetDimensionSize,
    Scatter,
    SetDimensionSize,
)
from xlapy.hlo.ops.elementwise import Clamp, Compare, Elementwise, Pointwise, Select
from xlapy.hlo.ops.movement import (
    Bitcast,
    Broadcast,
    Concatenate,
    Pad,
    Reshape,
    Reverse,
    Slice,
    Transpose,
)
from xlapy.hlo.ops.numerical import Cholesky, Fft, RngBitGenerator, TriangularSolve
from xlapy.hlo.ops.reduction import Reduce, ReduceWindow, Reduction, SelectAndScatter
from xlapy.hlo.ops.sorting import Sort, TopK
from xlapy.hlo.ops.source import Constant, Iota, Parameter

__all__ = [
    "OPS",
    "AddDependency",
    "AfterAll",
    "Bitcast",
    "BitcastConvert",
    "Broadcast",
    "Call",
    "Callback",
    "Cholesky",
    "Clamp",
    "Collective",
    "Communication",
    "Compare",
    "Concatenate",
    "Conditional",
    "Constant",
    "Contraction",
    "Convert",
    "Convolution",
    "CustomCall",
    "Dot",
    "DynamicSlice",
    "DynamicUpdateSlice",
    "Elementwise",
    "Fft",
    "Fusion",
    "Gather",
    "GetDimensionSize",
    "GetTupleElement",
    "Iota",
    "Map",
    "Op",
    "OptimizationBarrier",
    "Pad",
    "Parameter",
    "Pointwise",
    "Reduce",
    "ReducePrecision",
    "ReduceWindow",
    "Reduction",
    "ReplicaId",
    "Reshape",
    "Reverse",
    "RngBitGenerator",
    "Scan",
    "Scatter",
    "Select",
    "SelectAndScatter",
    "SetDimensionSize",
    "Slice",
    "Sort",
    "TopK",
    "Transpose",
    "TriangularSolve",
    "Tuple",
    "Unsupported",
    "While",
]  # fmt: skip
