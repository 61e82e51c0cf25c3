"""The largest programs that xlapy takes. Each limit is checked before the work that it bounds."""

MAX_CHARACTERS = 2**31
MAX_INSTRUCTIONS = 1_000_000
MAX_NESTING = 64
MAX_RANK = 32
MAX_ELEMENTS = 2**48
MAX_FFT_LENGTH = 2**26  # Its roots of unity are a constant of the program.
