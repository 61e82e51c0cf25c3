"""From a planned fusion to the source of a Numba kernel, and from that source to machine code."""
