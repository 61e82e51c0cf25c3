"""The 2:4 sparse dot as a composite `call`, whose body is the dense equivalent in plain HLO.

So any compiler can run it. xlapy knows the call by that body and not by its name, which means that
the body is always the truth.

XLA counterpart: CompositeRewriter.
"""

import numpy as np

from xlapy.errors import ArgumentError
from xlapy.hlo import builder, ops
from xlapy.hlo.element_type import U16
from xlapy.hlo.fingerprint import fingerprints
from xlapy.hlo.graph import Computation, Instruction, Module
from xlapy.hlo.ops.base import Array
from xlapy.hlo.ops.sparse import Densify
from xlapy.hlo.shape import Shape

ATTRIBUTES = '{composite.attributes="{}",composite.name="xlapy.sparse_dot",composite.version="1"}'


def densified(values: Instruction, metadata: Instruction) -> Instruction:
    """`Densify` in plain ops. Each row is seen as words of four groups of four."""
    dense = Densify.of(values.array).infer(values.shape, metadata.shape)
    assert isinstance(dense, Shape)
    dims, rank = (*metadata.array.dims, 4, 4), metadata.array.rank
    group, position = (builder.iota(values, dims, axis, U16) for axis in (-2, -1))
    bits = builder.broadcast(metadata, dims, range(rank)) >> group * 4
    pairs, result = builder.reshape(values, (*dims[:-1], 2)), builder.full(values, dense, 0)
    result = builder.reshape(result, dims)
    for member in 1, 0:
        value = builder.reshape(builder.slice_axis(pairs, -1, member, member + 1), dims[:-1])
        is_here = builder.compare("EQ", bits >> 2 * member & 3, position)
        result = builder.select(is_here, builder.broadcast(value, dims, range(rank + 1)), result)
    return builder.reshape(result, dense.dims)


def _product(lhs: Instruction, rhs: Instruction) -> Instruction:
    op = ops.Dot(rhs.array.dtype, lhs_contracting=(lhs.array.rank - 1,), rhs_contracting=(0,))
    return builder.make(op, lhs, rhs)


def _body(*operands: Instruction) -> Computation:
    return builder.build(
        "sparse_dot",
        [x.shape for x in operands],
        lambda values, metadata, rhs: _product(densified(values, metadata), rhs),
    )


def sparse_dot(values: Instruction, metadata: Instruction, rhs: Instruction) -> Instruction:
    """The product of a pruned matrix and a dense one."""
    call = builder.make(ops.Call(_body(values, metadata, rhs)), values, metadata, rhs)
    call.annotations |= {"is_composite": "true", "frontend_attributes": ATTRIBUTES}
    return call


def prune(dense: Array) -> tuple[Array, Array]:
    """The values and metadata that keep the two largest of each four along the last axis."""
    if dense.ndim == 0 or dense.shape[-1] % 16:
        raise ArgumentError(
            f"rows must have a multiple of 16 elements, not the shape {dense.shape}"
        )
    groups, rows = dense.reshape(-1, 4), dense.shape[:-1]
    kept = np.sort(np.argsort(-np.abs(groups.astype(float)), kind="stable")[:, :2])
    words = (kept.reshape(-1, 8) << np.arange(0, 16, 2)).sum(1).astype(np.uint16)
    values = np.take_along_axis(groups, kept, 1)
    return values.reshape(*rows, dense.shape[-1] // 2), words.reshape(*rows, dense.shape[-1] // 16)


def recognise_sparse_dot(x: Instruction) -> Instruction | None:
    if not isinstance(x.op, ops.Call) or not _has_sparse_signature(x):
        return None
    given, known = (fingerprints(Module("", c))[c] for c in (x.op.callee, _body(*x.operands)))
    values, metadata, rhs = x.operands
    if given != known:
        return None
    return _product(builder.make(Densify.of(values.array), values, metadata), rhs)


def _has_sparse_signature(x: Instruction) -> bool:
    match [y.shape for y in x.operands]:
        case [Shape(dims=(*rows, half)), metadata, Shape(dims=(length, *_))]:
            return length == 2 * half > 0 == half % 8 and metadata == Shape(U16, (*rows, half // 8))
    return False
