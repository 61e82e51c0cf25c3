"""Teaches Numba the kernel language.

Numba keeps the loops, branches and variables of a kernel. For a call or an operator it asks two
questions, and both are answered by running the language's own Python function: its type, on a
machine that does nothing, and its code, on a machine that builds LLVM IR.

What is known at compile time (an integer literal, `lanes`, a function) lives in its Numba type.
"""

from __future__ import annotations

import inspect
import linecache
import operator
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import types
from numba.core.datamodel import PrimitiveModel, register_default
from numba.core.errors import TypingError
from numba.core.typing.templates import Signature

from xlapy.codegen.language.tile import Buffer, Input, Machine, TensorMap, Tile
from xlapy.codegen.llvm_machine import I1, I8, READ_ONLY, TENSOR_MAP, LlvmMachine, tile_type
from xlapy.hlo.element_type import BY_NUMPY, U8, ElementType

_OPERATOR_NAMES = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift eq ne lt le gt ge"
OPERATORS = [getattr(operator, name) for name in _OPERATOR_NAMES.split()]


class LanguageType(types.Type):  # type: ignore[misc]
    """The Numba type of a value of the language: all that is known of it at compile time."""

    def __init__(self, name: str, key: Any, llvm: Any) -> None:
        self._key, self.llvm = key, llvm
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self._key

    def wrap(self, data: Any) -> Any:
        """The value that the language's functions see."""
        raise NotImplementedError


class TileType(LanguageType):
    def __init__(self, dtype: ElementType, shape: tuple[int, ...], weak: bool) -> None:
        super().__init__(f"{dtype}{list(shape)}", (dtype, shape, weak), tile_type(dtype, shape))

    def wrap(self, data: Any) -> Tile:
        dtype, shape, weak = self.key
        return Tile(dtype, shape, data, weak)


class BufferType(LanguageType):
    def __init__(self, kind: type[Buffer], dtype: ElementType) -> None:
        pointee = {Input: READ_ONLY, TensorMap: TENSOR_MAP}.get(kind, I8)
        super().__init__(f"{kind.__name__}_{dtype}", (kind, dtype), pointee.as_pointer())

    def wrap(self, data: Any) -> Any:
        kind, dtype = self.key
        return kind(dtype, data)


class StaticType(LanguageType):
    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__("lanes", (value.dtype, value.shape, value.tobytes()), I1)

    def wrap(self, data: Any) -> Any:
        return self.value


class CallableType(LanguageType, types.Callable):  # type: ignore[misc]
    """A function of the language. At a call it also holds the names of the keyword arguments."""

    def __init__(self, function: Callable[..., Any], keywords: tuple[str, ...] = ()) -> None:
        super().__init__(getattr(function, "__name__", str(function)), (function, keywords), I1)

    def wrap(self, data: Any) -> Any:
        return self.key[0]

    def get_call_type(self, context: Any, args: tuple[Any, ...], kws: Any) -> Any:
        keywords = dict(kws)
        call, every = CallableType(self.key[0], tuple(keywords)), (*args, *keywords.values())
        names = [*(f"_{position}" for position in range(len(args))), *keywords]
        return Signature(_result_type(call, every), every, call, _spelling(tuple(names)))

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return CallableType

    def run(self, arguments: list[Any]) -> Any:
        function, keywords = self.key
        split = len(arguments) - len(keywords)
        return function(*arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))


@lru_cache(maxsize=256)
def _spelling(names: tuple[str, ...]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in names])


def _wrap(kind: Any, data: Any, builder: Any = None) -> Any:
    if isinstance(kind, LanguageType):
        return kind.wrap(data)
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        parts = [builder and builder.extract_value(data, i) for i in range(len(kind))]
        return tuple(_wrap(*pair, builder) for pair in zip(kind, parts, strict=True))
    return Tile(BY_NUMPY[np.dtype(str(kind))], (), data, weak=True)


def _type_of(value: Any) -> Any:
    match value:
        case None:
            return types.none
        case Tile():
            return TileType(value.dtype, value.shape, value.weak)
        case Buffer():
            return BufferType(type(value), value.dtype)
        case tuple():
            return types.BaseTuple.from_types([_type_of(item) for item in value])
    return StaticType(np.asarray(value))


def _unwrap(context: Any, builder: Any, value: Any) -> Any:
    match value:
        case None:
            return context.get_dummy_value()
        case Tile() | Buffer():
            return value.data
        case tuple():
            parts = [_unwrap(context, builder, item) for item in value]
            return context.make_tuple(builder, _type_of(value), parts)
    return I1(0)


@lru_cache(maxsize=1 << 12)
def _result_type(call: CallableType, arguments: tuple[Any, ...]) -> Any:
    try:
        with Machine().active():
            return _type_of(call.run([_wrap(kind, None) for kind in arguments]))
    except (TypeError, ValueError) as error:
        raise TypingError(f"{call}{arguments}: {error}") from error


_MACHINES: dict[str, type[LlvmMachine]] = {}


def install(
    target: str, templates: ModuleType, lowering: ModuleType, machine: type[LlvmMachine]
) -> None:
    """Registers the language with one of Numba's targets, given that target's two registries."""
    _MACHINES[target] = machine

    def lower_call(context: Any, builder: Any, call: CallableType, kinds: Any, values: Any) -> Any:
        # numba-cuda also takes over what is registered for the CPU, so ask what is being built.
        building = "cuda" if builder.module.triple.startswith("nvptx") else "cpu"
        with _MACHINES[building](builder).active():
            arguments = [_wrap(*pair, builder) for pair in zip(kinds, values, strict=True)]
            return _unwrap(context, builder, call.run(arguments))

    @lowering.lower_builtin(CallableType, CallableType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return lower_call(context, builder, signature.args[0], signature.args[1:], values[1:])

    def install_operator(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
        call = CallableType(function)

        def generic(template: Any, args: tuple[Any, ...], kws: Any) -> Any:
            if any(isinstance(kind, LanguageType) for kind in args):
                result = types.boolean if function is bool else _result_type(call, args)
                return templates.signature(result, *args)
            return None

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if function is bool:
                return values[0]
            return lower_call(context, builder, call, signature.args, values)

        members = {"generic": generic, "prefer_literal": True, "metadata": {"target": target}}
        templates.infer_global(function)(
            type("TileOperator", (templates.AbstractTemplate,), members)
        )
        for pattern in patterns:
            lowering.lower_builtin(function, *pattern)(lower)

    ours, number = LanguageType, types.Any
    for function in OPERATORS:
        install_operator(function, (ours, ours), (ours, number), (number, ours))
    for function in operator.neg, operator.invert, bool:
        install_operator(function, (ours,))
    lowering.lower_constant(CallableType)(lambda context, builder, kind, value: I1(0))


class _Bound:
    """What a kernel's global name means to Numba."""

    def __init__(self, kind: CallableType) -> None:
        self._numba_type_ = kind


def load_kernel(source: str, name: str) -> tuple[FunctionType, tuple[Any, ...]]:
    """The function `name` of a kernel's source, ready for Numba, and its argument types."""
    filename = f"<kernel {name}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope: dict[str, Any] = {"__name__": "kernel"}
    exec(compile(source, filename, "exec", dont_inherit=True), scope)
    kernel = scope[name]
    bound = {key: _Bound(CallableType(x)) if callable(x) else x for key, x in scope.items()}
    bare = {int: types.int64, TensorMap: BufferType(TensorMap, U8)}
    kinds = [bare.get(x) or _type_of(x) for x in kernel.__annotations__.values()]
    return FunctionType(kernel.__code__, bound), tuple(kinds)


for _kind in TileType, BufferType, StaticType, CallableType:
    register_default(_kind)(lambda manager, kind: PrimitiveModel(manager, kind, kind.llvm))
