"""The custom calls that ordinary single-device programs bring, as plain HLO.

XLA counterpart: ShardingRemover, and the handlers that jaxlib registers for LAPACK and cuSOLVER.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from xlapy.errors import ShapeError, UnsupportedError
from xlapy.hlo import builder, ops
from xlapy.hlo.builder import compare, make, select
from xlapy.hlo.element_type import S32
from xlapy.hlo.graph import Instruction, Module
from xlapy.hlo.ops.callback import JAX_TARGETS, TARGET
from xlapy.hlo.ops.transfer import TO_DEVICE, TO_HOST, Transfer
from xlapy.hlo.shape import Shape, leaves
from xlapy.passes.expanders import lu
from xlapy.passes.sparse_dot import densified

Expansion = Callable[[Instruction, str], Instruction]  # Takes the call and its `backend_config`.


def _setting(config: str, name: str) -> str:
    """A value in `{uplo = 76 : ui8, lower = true}`. LAPACK's letters are written as their codes."""
    if (found := re.search(rf"\b{name} = (\d{{1,3}}|true|false)\b", config)) is None:
        raise ShapeError(f"its backend_config has no {name}")
    return chr(int(found[1])) if found[1].isdigit() else found[1]


def _unchanged(x: Instruction, config: str) -> Instruction:
    """Outside of `shard_map` every rank holds whole arrays, so sharding means nothing."""
    if x.op.target.startswith("SPMD") and x.shape != x.operands[0].shape:  # type: ignore[attr-defined]
        raise ShapeError("this is GSPMD's shard_map, so export with jax_use_shardy_partitioner")
    return x.operands[0] if x.shape == x.operands[0].shape else make(ops.Tuple(), *x.operands)


def _is_pinned(x: Instruction) -> bool:
    attributes = x.annotations.get("frontend_attributes", "")
    return '"pinned_host"' in attributes or getattr(x.op, "target", "") == TO_HOST


def _transferred(y: Instruction, target: str) -> Instruction:
    # Other arrays are replaced by parts of themselves later on, and stay on the device.
    shape = y.shape
    if (
        not isinstance(shape, Shape)
        or not shape.size
        or shape.dynamic
        or shape.dtype.kind == "complex"
    ):
        return y
    return make(Transfer(Shape(shape.dtype, shape.dims), target), y)


def _place(x: Instruction, config: str) -> Instruction:
    """What has just been computed is on the device already."""
    if _is_pinned(x):
        return _transferred(x.operands[0], TO_HOST)
    (y,) = x.operands
    return y if isinstance(y.op, ops.Pointwise | ops.Contraction) else _transferred(y, TO_DEVICE)


def _allocate(x: Instruction, config: str) -> Instruction:
    """Any contents will do, and zeros fuse into whatever fills them."""
    arrays = (builder.full(x, shape, 0) for shape in leaves(x.shape))
    placed = (_transferred(y, TO_HOST) if _is_pinned(x) else y for y in arrays)
    return builder.unflatten(x.parent, x.shape, placed)


def _top_k(x: Instruction, config: str) -> Instruction:
    return make(ops.TopK(leaves(x.shape)[0].dims[-1]), *x.operands)


def _cholesky(x: Instruction, config: str) -> Instruction:
    (a,) = x.operands
    lower = (
        _setting(config, "lower") == "true"
        if "lower" in config
        else _setting(config, "uplo") == "L"
    )
    factor = make(ops.Cholesky(lower), a)
    failed = builder.reduce("or", compare("NE", factor, factor), [-2, -1])
    # LAPACK leaves the other triangle as it was.
    rows, columns = (builder.iota(a, a.array.dims, axis) for axis in (-2, -1))
    merged = select(compare("GE" if lower else "LE", rows, columns), factor, a)
    return make(ops.Tuple(), merged, builder.convert(failed, S32))


def _triangular_solve(x: Instruction, config: str) -> Instruction:
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[_setting(config, "trans_x")]
    flags = (
        _setting(config, name) == letter
        for name, letter in (("side", "L"), ("uplo", "L"), ("diag", "U"))
    )
    a, b, *scale = x.operands
    return make(ops.TriangularSolve(transpose, *flags), a, b * scale[0] if scale else b)


def _lu(x: Instruction, config: str) -> Instruction:
    factors, pivots, first_zero = lu.lu(*x.operands)
    return make(ops.Tuple(), factors, pivots + 1, first_zero)  # LAPACK counts from one.


def _permutation(x: Instruction, config: str) -> Instruction:
    return lu.pivots_to_permutation(x.operands[0], x.array.dims[-1])


TARGETS: dict[str, Expansion] = {
    r"Sharding|SPMD(FullToShard|ShardToFull)Shape|xla\.sdy\.\w+|LayoutConstraint": _unchanged,
    r"annotate_device_placement|MoveToHost|MoveToDevice": _place,
    r"AllocateBuffer": _allocate,
    r"TopK": _top_k,
    r"xlapy\.densify": lambda x, _: densified(*x.operands),
    r"(lapack_[sdcz]|cusolver_)potrf_ffi": _cholesky,
    r"lapack_[sdcz]trsm_ffi": _triangular_solve,
    r"(lapack_[sdcz]|cusolver_)getrf_ffi": _lu,
    r"cu_lu_pivots_to_permutation": _permutation,
}


def _expansion(op: ops.CustomCall) -> Expansion | None:
    return next(
        (expand for pattern, expand in TARGETS.items() if re.fullmatch(pattern, op.target)), None
    )


def expand_own_call(
    x: Instruction, targets: Mapping[str, Callable[..., Instruction]]
) -> Instruction | None:
    """A custom call that the user defines, in terms of other ops."""
    if not isinstance(x.op, ops.CustomCall) or x.op.target not in targets:
        return None
    expanded = targets[x.op.target](*x.operands)
    if not isinstance(expanded, Instruction) or expanded.shape != x.shape:
        given = expanded.shape if isinstance(expanded, Instruction) else type(expanded).__name__
        raise ShapeError(f"{x.where}: the function for {x.op.target} gives {given}, not {x.shape}")
    return expanded


def refuse_unsupported(module: Module) -> None:
    """Lists every op and every custom-call target that cannot run, in one error."""
    found = []
    for x in module.instructions():
        if isinstance(x.op, ops.Unsupported):
            found.append(f"{x.op.name} in {x.where}")
        elif type(x.op) is ops.CustomCall and _expansion(x.op) is None:
            advice = ", so use the module from before optimization" * x.op.target.startswith("__")
            if JAX_TARGETS.fullmatch(x.op.target) or x.op.target == TARGET:
                advice = ", whose function no text holds, so use from_jax, jit or with_callbacks"
            found.append(f"custom-call target {x.op.target!r} in {x.where}{advice}")
    if found:
        raise UnsupportedError(f"unsupported: {'; '.join(found)}")


def expand_custom_call(x: Instruction) -> Instruction | None:
    if type(x.op) is not ops.CustomCall or (expansion := _expansion(x.op)) is None:
        return None
    try:
        expanded = expansion(x, x.op.config)
        if expanded.shape != x.shape:
            raise ShapeError(f"it gives {expanded.shape}, not {x.shape}")
    except (ShapeError, TypeError, ValueError, LookupError, AssertionError) as error:
        operands = [y.shape for y in x.operands]
        raise ShapeError(f"{x.where}: {x.op.target} does not take {operands}: {error}") from None
    return expanded
