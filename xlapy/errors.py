"""The errors that xlapy raises. Bad input always gives an `XlapyError`."""


class XlapyError(Exception):
    """The base of every error that bad input causes."""


class ParseError(XlapyError):
    """Text is not HLO, or not an indexing map."""


class ShapeError(XlapyError):
    """An instruction does not fit its operands, or a graph is not well formed."""


class UnsupportedError(XlapyError):
    """The program is valid, but xlapy cannot compile it."""


class ArgumentError(XlapyError):
    """A function or an executable was called with the wrong arguments."""


class TraceError(XlapyError):
    """A Python function does what cannot be compiled. The message names its line."""


class CheckError(XlapyError):
    """A compiled function met values for which NumPy would raise, such as an index out of range."""


class DeviceError(XlapyError):
    """The GPU or its toolkit is missing, or its driver reported a failure."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The host or the GPU has no room for an array. Later calls still work."""


class RankError(XlapyError):
    """The ranks of a job do not run one program: there are too few, or one differs or has left."""


class KernelFaultError(XlapyError):
    """The simulator saw a kernel do something whose result a GPU leaves undefined."""
