"""From Python functions to modules: tracing NumPy code, transforming graphs, and lowering JAX."""
