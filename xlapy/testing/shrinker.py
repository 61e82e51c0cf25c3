"""Makes a failing program small, while it still fails in the same way.

It tries an instruction as the root, a parameter, an operand or a constant in place of an
instruction, a callee by itself, and smaller sizes. A new parameter is given the value that the
interpreter found there.

XLA counterpart: hlo_bisect.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from xlapy.compiler import parse
from xlapy.errors import XlapyError
from xlapy.hlo import builder, ops
from xlapy.hlo.graph import Alias, Computation, Instruction, Module
from xlapy.hlo.shape import Shape, flatten, leaves, unflatten
from xlapy.testing.case import Case

LONG = 256  # Such an axis is cut first, since it slows every other try.


def shrink(case: Case, fails: Callable[[Case], object], seconds: float = 60) -> Case:
    """The smallest case that is found, in about that time, for which `fails` is true."""
    deadline = time.monotonic() + seconds
    while True:
        timely = takewhile(lambda _: time.monotonic() < deadline, _candidates(case))
        smaller = (own for own in timely if own.size < case.size and fails(own))
        if (found := next(smaller, None)) is None:
            return case
        case = found


def _results(module: Module) -> list[Instruction]:
    root = module.entry.root
    return list(root.operands) if isinstance(root.op, ops.Tuple) else [root]


def _candidates(case: Case) -> Iterator[Case]:
    order, results = case.module.entry.post_order(), _results(case.module)
    if not results:
        return
    every = _rebuilt(case, [*order, order[-1]]).expected()  # At least two, so it is a tuple.
    values = dict(zip(order, every, strict=False))
    computed = [x for x in order if x.operands and not isinstance(x.op, ops.Tuple)]
    yield Case(Module(case.module.name, case.module.entry), case.arguments)  # Nothing donated.
    yield _rebuilt(case, results)
    sizes = sorted({n for x in flatten(tuple(case.arguments)) for n in x.shape}, reverse=True)
    for size in (n for n in sizes if n > LONG):
        yield from _resized(case, size, [size // 16, size // 2])
    # Cutting in the middle first makes a long program take few tries.
    for _, x in sorted(enumerate(computed, 1), key=lambda item: -(item[0] & -item[0])):
        yield _rebuilt(case, [x])
        if isinstance(x.shape, Shape):
            yield _rebuilt(case, results, {x: values[x]})
    for n in range(len(results)) if len(results) > 1 else ():
        yield _rebuilt(case, results[:n] + results[n + 1 :])
    for x in computed:
        yield from (_rebuilt(case, results, {x: y}) for y in x.operands if y.shape == x.shape)
        yield from _callees(case, x, [values[y] for y in x.operands])
        if isinstance(x.shape, Shape) and x.shape.size:
            yield _rebuilt(case, results, {x: ops.Constant.of(np.array(values[x].flat[0]))})
    for size in (n for n in sizes if 1 < n <= LONG):
        yield from _resized(case, size, sorted({1, 2, size // 2, size - size // 4 - 1} - {size}))


def _callees(case: Case, x: Instruction, operands: list[Any]) -> Iterator[Case]:
    """A callee, a loop's first turn or a branch, as a program of its own."""
    match x.op:
        case ops.Call(callee) | ops.While(_, callee):
            yield Case(Module(case.module.name, callee), operands)
        case ops.Conditional(branches):
            for branch, operand in zip(branches, operands[1:], strict=True):
                yield Case(Module(case.module.name, branch), [operand])


def _rebuilt(
    case: Case, results: Sequence[Instruction], changes: dict[Instruction, Any] | None = None
) -> Case:
    """What `results` need. A change is an operand, a constant to fill with, or an argument."""
    old, new, arguments = case.module.entry, Computation("main"), list[Any]()
    given = dict(zip(old.parameters, case.arguments, strict=True)) | (changes or {})
    cut = {x for x, value in given.items() if not isinstance(value, Instruction)}
    copies: dict[Instruction, Instruction] = {}

    def copy_of(x: Instruction) -> Instruction:
        if x not in copies and isinstance(given[x], ops.Constant):
            copies[x] = builder.broadcast(new.add(given[x]), x.array.dims)
        elif x not in copies:
            copies[x] = new.parameter(x.shape, x.name if x.origin else None)
            copies[x].origin = x.origin
            arguments.append(given[x])
        return copies[x]

    for x in old.post_order(results, skip=cut):
        copies[x] = copy_of(given[x]) if x in given else new.add_copy(x, *map(copy_of, x.operands))
    new.root = builder.one_or_tuple(list(map(copy_of, results)))
    for x in list(new.graph):
        new.remove_if_unused(x)
    aliases = {
        new.parameters.index(copies[donated]): (results.index(result),) * (len(results) > 1)
        for donated, result in _donations(case.module)
        if result in results and copies.get(donated) in new.parameters
    }
    kept = {path: Alias(path, number, ()) for number, path in aliases.items()}
    return Case(Module(case.module.name, new, tuple(kept.values())), arguments)


def _donations(module: Module) -> Iterator[tuple[Instruction, Instruction]]:
    """The parameters that are donated whole, each with the result that takes its place."""
    results = _results(module)
    for path, number, _ in module.aliases:
        donated, position = module.entry.parameters[number], path[0] if path else 0
        if position < len(results) and results[position].shape == donated.shape:
            yield donated, results[position]


def _resized(case: Case, size: int, smaller: Sequence[int]) -> Iterator[Case]:
    """A size is changed wherever the text has it. Many such modules do not verify."""
    text = str(case.module)
    for new in smaller:
        with suppress(XlapyError):
            module = parse(re.sub(rf"(?<=[\[,:]){size}(?=[\],:])", str(new), text))
            for copy, original in zip(module.instructions(), case.instructions, strict=True):
                copy.origin = original.origin  # A finding points at the user's lines.
            for is_tail in False, True:
                pairs = zip(case.arguments, module.entry.parameters, strict=True)
                yield Case(module, [_cropped(value, x, is_tail) for value, x in pairs])


def _cropped(value: Any, parameter: Instruction, is_tail: bool) -> Any:
    def crop(x: Any, shape: Shape) -> Any:
        return np.array(x[*(slice(-n, None) if is_tail and n else slice(n) for n in shape.dims)])

    return unflatten(parameter.shape, map(crop, flatten(value), leaves(parameter.shape)))
