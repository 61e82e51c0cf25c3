"""What a kernel's machine code depends on: its source, without comments or the choice of names.

>>> identity("def f(x):  # Twice.\\n y = x + x") == identity("def g(a):\\n b = a + a")
True
>>> identity("def f(x, y): x - y") == identity("def f(y, x): x - y")
False

XLA counterpart: KernelReuseCache.
"""

import ast
import hashlib
from functools import lru_cache


@lru_cache(maxsize=1 << 10)
def identity(source: str) -> str:
    tree = ast.parse(source)
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    functions = [x for x in tree.body if isinstance(x, ast.FunctionDef)]
    numbers = {function.name: f"function {n}" for n, function in enumerate(functions)}
    keywords = {x.arg for x in ast.walk(tree) if isinstance(x, ast.keyword)}
    for function in functions:
        parameters = function.args.args
        uses = [x for line in function.body for x in ast.walk(line) if isinstance(x, ast.Name)]
        own = [x.arg for x in parameters] + [x.id for x in uses if isinstance(x.ctx, ast.Store)]
        names = numbers | {name: str(n) for n, name in enumerate(dict.fromkeys(own))}
        for parameter in parameters:  # A keyword argument ties a parameter to its name.
            parameter.arg = names[parameter.arg] + parameter.arg * (parameter.arg in keywords)
        for x in uses:
            x.id = names.get(x.id, x.id)
        function.name = numbers[function.name]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()
