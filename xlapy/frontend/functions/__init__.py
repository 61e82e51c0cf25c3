"""NumPy's functions on tracers, a file a family. Importing this package fills the table."""

from xlapy.frontend.functions import (  # noqa: F401
    calculus,
    creation,
    digits,
    elementwise,
    indexing,
    joining,
    linear_algebra,
    ordering,
    products,
    reductions,
    selection,
    ufuncs,
    views,
)
