"""`jit`: traces a function once for each signature, and afterwards only looks it up and calls it.

>>> @jit
... def centre(x):
...     return x - x.mean()
>>> centre(np.float32([1, 2, 6]))
Array([-2., -1.,  3.], dtype=float32)

A call takes the shortest path that it can. Plain arrays by position need one dictionary lookup.
Containers, keywords and settings are first taken apart by the latest `Outline`, or else flattened.
Other libraries' arrays must also be borrowed.

JAX counterpart: jax.jit.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xlapy import compiler
from xlapy.errors import ArgumentError
from xlapy.frontend import trees
from xlapy.frontend.calling import Convention, Run, Write
from xlapy.frontend.context import TRACES, is_tracing, refusal
from xlapy.frontend.outline import Outline
from xlapy.frontend.signature import Static, abstract, prepared, quick_key
from xlapy.options import Options
from xlapy.runtime.executable import Executable
from xlapy.runtime.operators import is_traced

if TYPE_CHECKING:
    from xlapy.hlo.graph import Module

_NOT_AN_ARRAY = "; name a setting in static_argnames, or register a container's class as a pytree"


class Chosen(NamedTuple):
    """Some of a function's parameters, whether they are passed by position or by name."""

    numbers: frozenset[int]
    names: frozenset[str]

    @staticmethod
    def of(parameters: Sequence[inspect.Parameter], numbers: Any, names: Any) -> Chosen:
        numbers = {numbers} if isinstance(numbers, int) else set(numbers)
        names = {names} if isinstance(names, str) else set(names)
        kinds, known = {p.kind for p in parameters}, [p.name for p in parameters]
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        most = np.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(positional)
        unknown = [n for n in numbers if not isinstance(n, int) or not 0 <= n < most]
        unknown += [
            n for n in names if n not in known and inspect.Parameter.VAR_KEYWORD not in kinds
        ]
        if unknown:
            raise ArgumentError(f"the function has no parameter {unknown[0]!r}, only {known}")
        pairs = [(n, name) for n, name in enumerate(positional) if n in numbers or name in names]
        return Chosen(
            frozenset(numbers | {n for n, _ in pairs}),
            frozenset(names | {name for _, name in pairs}),
        )

    def map(self, function: Callable[[Any, bool], Any], arguments: Any, keywords: Any) -> Any:
        """Applies `function(argument, is_chosen)` to each."""
        return (
            tuple([function(x, number in self.numbers) for number, x in enumerate(arguments)]),
            {name: function(x, name in self.names) for name, x in keywords.items()},
        )


class Call(NamedTuple):
    """The signature of a call."""

    tree: Any  # Of the positional arguments and the keywords.
    leaves: tuple[Any, ...]  # Each is `Static`, or the type of an array.

    @property
    def types(self) -> list[Any]:
        return [x for x in self.leaves if not isinstance(x, Static)]

    def filled(self, arrays: Iterable[Any]) -> Any:
        """The positional arguments and the keywords."""
        remaining = iter(arrays)
        leaves = [x.value if isinstance(x, Static) else next(remaining) for x in self.leaves]
        return self.tree.unflatten(leaves)


class Jitted:
    """A function that compiles itself. Inside a trace it is only the function."""

    _flatten = staticmethod(trees.flatten)
    _prepare = staticmethod(prepared)

    def __init__(
        self,
        function: Any,
        *,
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
        donate_argnums: int | Iterable[int] = (),
        donate_argnames: str | Iterable[str] = (),
        check_indices: bool = True,
        backend: str | None = None,
        options: Options | None = None,
    ) -> None:
        self._function = as_callable(function)
        functools.update_wrapper(self, self._function, updated=())
        self._name = getattr(self._function, "__name__", "function")
        self._parameters = _parameters_of(self._function)
        self._static = Chosen.of(self._parameters, static_argnums, static_argnames)
        self._donated = Chosen.of(self._parameters, donate_argnums, donate_argnames)
        self._checks, self._backend, self._options = check_indices, backend, options
        # What a transformation of this function keeps. It does not donate.
        self.settings: dict[str, Any] = {
            "static_argnums": self._static.numbers,
            "static_argnames": self._static.names,
            "check_indices": check_indices,
            "backend": backend,
            "options": options,
        }
        self._has_static, self._lock = any(self._static), threading.RLock()
        self._compiled: dict[Call, tuple[Executable, Run]] = {}
        self._by_quick_key: dict[Any, Run] = {}
        self._flat: dict[Any, Run] = {}
        self._outline: Outline | None = None

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if TRACES and is_tracing():
            return self._inline(arguments, keywords)
        if self._flat and not keywords and (run := self._flat.get(quick_key(arguments))):
            return run(arguments)
        leaves = outline.leaves(arguments, keywords) if (outline := self._outline) else None
        if outline and leaves and (run := outline.runs.get(quick_key(leaves))):
            return run(leaves)
        is_plain = not (keywords or self._has_static)  # Then there is less to flatten.
        leaves, tree = self._flatten(arguments) if is_plain else self._leaves(arguments, keywords)
        if run := self._by_quick_key.get((is_plain, tree, quick_key(leaves))):
            return run(leaves)
        ready, marks = self._prepared(leaves, arguments, keywords), self._marks(leaves)
        key = is_plain, tree, quick_key(ready), *marks
        if key not in self._by_quick_key:
            run = self._by_quick_key[key] = self._compile(self._signature(arguments, keywords))[1]
            is_flat = len(ready) == len(arguments) and all(map(operator.is_, ready, arguments))
            if is_plain and is_flat:
                self._flat[quick_key(ready)] = run
            elif not marks:
                self._learn_outline(arguments, keywords, quick_key(ready), run)
        return self._by_quick_key[key](ready)

    def lower(self, /, *arguments: Any, **keywords: Any) -> Module:
        """The module that a call with such arguments compiles, before any pass."""
        source, _ = self._lower(self._signature(arguments, keywords))
        return compiler.parse(source) if isinstance(source, str) else source

    def executable(self, /, *arguments: Any, **keywords: Any) -> Executable:
        """What a call with such arguments runs, compiled now if it has not been."""
        return self._compile(self._signature(arguments, keywords))[0]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name, like a function, if it has taken over its function's name."""
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        if functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), home) is self:
            return name
        settings = dict(self.settings)
        settings["donate_argnums"], settings["donate_argnames"] = self._donated
        return functools.partial(type(self), **settings), (self._function,)

    def __repr__(self) -> str:
        return f"<jit of {self._name}>"

    def _inline(self, arguments: Any, keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def _learn_outline(self, arguments: Any, keywords: Any, key: Any, run: Run) -> None:
        marked, named = self._static.map(_static_if, arguments, keywords)
        outline = Outline.of(marked, named, self._flatten)
        # The keys differ if a leaf had to be converted, or is a container of another kind.
        if quick_key(outline.leaves(arguments, keywords) or ()) == key:
            self._outline = outline = known if (known := self._outline) == outline else outline
            outline.runs[key] = run

    def _leaves(self, arguments: Any, keywords: Any) -> tuple[list[Any], Any]:
        if self._has_static:
            return self._flatten(self._static.map(_static_if, arguments, keywords))
        return self._flatten((arguments, keywords))

    def _prepared(self, leaves: list[Any], arguments: Any, keywords: Any) -> list[Any]:
        """The leaves in forms that an executable takes."""
        ready = []
        try:
            for x in leaves:
                ready.append(self._prepare(x))
        except ArgumentError as error:
            name = self._names(self._leaves(arguments, keywords)[1])[len(ready)]
            advice = "" if hasattr(x, "shape") else _NOT_AN_ARRAY
            raise ArgumentError(f"cannot pass {name} to {self._name}: {error}{advice}") from None
        return ready

    def _marks(self, leaves: list[Any]) -> list[Any]:
        """What the signature holds that preparing the leaves loses."""
        return []

    def _type_of(self, leaf: Any, ready: Any) -> Any:
        return abstract(ready)

    def _signature(self, arguments: Any, keywords: Any) -> Call:
        leaves, tree = self._leaves(arguments, keywords)
        pairs = zip(leaves, self._prepared(leaves, arguments, keywords), strict=True)
        return Call(
            tree, tuple(y if isinstance(y, Static) else self._type_of(x, y) for x, y in pairs)
        )

    def _compile(self, call: Call) -> tuple[Executable, Run]:
        with self._lock:
            if call not in self._compiled:
                source, convention = self._lower(call)
                executable = compiler.compile(source, self._backend, self._options)
                self._compiled[call] = executable, convention.caller(executable)
            return self._compiled[call]

    def _lower(self, call: Call) -> tuple[Module | str, Convention]:
        from xlapy.frontend.modules import as_module
        from xlapy.frontend.staging import stage

        names, donated = self._array_names(call), self._donated_arrays(call)
        staged = stage(
            lambda *tracers: self._traced(call.filled(tracers)),
            call.types,
            self._name,
            names=names,
            checks=self._checks,
        )
        module, finals = as_module(staged, donated)
        writes = [
            Write(n, result, n in donated, f"{self._name} writes to {names[n]}", str(line))
            for (n, result), (_, line) in zip(finals.items(), staged.written.values(), strict=True)
        ]
        messages = staged.messages if staged.can_fail else []
        return module, Convention(call.leaves, staged.tree, staged.results, writes, messages)

    def _traced(self, given: Any) -> Any:
        """The function gets copies of its arguments' containers, so what it puts there is lost."""
        old, tree = self._flatten(given)
        before = dict(zip(self._paths(tree), old, strict=True))
        result = self._function(*given[0], **given[1])
        (leaves, tree), returned = self._flatten(given), set(map(id, self._flatten(result)[0]))
        for x, path, name in zip(leaves, self._paths(tree), self._names(tree), strict=True):
            if is_traced(x) and x is not before.get(path) and id(x) not in returned:
                raise refusal(
                    f"{self._name} sets {name}, which its caller would not see.",
                    "Return it, write into the array with [...] =, or copy the container first.",
                )
        return result

    def _paths(self, tree: Any) -> list[tuple[Any, ...]]:
        return list(tree.paths())

    def _names(self, tree: Any) -> list[str]:
        """Such as `params.w` or `layers.0`, for each leaf."""
        own = [p.name for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

        def name(is_keyword: int, first: Any, *rest: Any) -> str:
            start = first if is_keyword else own[first] if first < len(own) else f"argument{first}"
            return ".".join(map(str, (start, *rest)))

        return [name(*path) for path in self._paths(tree)]

    def _array_names(self, call: Call) -> list[str]:
        pairs = zip(self._names(call.tree), call.leaves, strict=True)
        return [name for name, x in pairs if not isinstance(x, Static)]

    def _donated_arrays(self, call: Call) -> list[int]:
        pairs = zip(self._paths(call.tree), call.leaves, strict=True)
        paths = [path for path, x in pairs if not isinstance(x, Static)]
        return [n for n, (kind, first, *_) in enumerate(paths) if first in self._donated[kind]]


def _static_if(x: Any, is_static: bool) -> Any:
    return Static(x) if is_static else x


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions do not say.
        return _parameters_of(lambda *arguments, **keywords: None)


def as_callable(function: Any) -> Callable[..., Any]:
    if callable(function):
        return function  # type: ignore[no-any-return]
    from xlapy.frontend.modules import as_function

    return as_function(function)


def jit(function: Any = None, **settings: Any) -> Any:
    """Compiles a function of NumPy arrays, or a `Module`. See `Jitted` for the settings."""
    return functools.partial(jit, **settings) if function is None else Jitted(function, **settings)


def from_jax(function: Any = None, **settings: Any) -> Any:
    """Compiles a JAX function. It takes the settings of `jit`, and is called like `jax.jit(f)`."""
    if function is None:
        return functools.partial(from_jax, **settings)
    if not callable(function):
        raise ArgumentError(f"from_jax takes a function, not {type(function).__name__}")
    try:
        from xlapy.frontend.jax_bridge import FromJax
    except ModuleNotFoundError as error:
        raise ArgumentError(f"from_jax needs xlapy's `jax` extra: {error}") from None
    return FromJax(function, **settings)
