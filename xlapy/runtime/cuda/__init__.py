"""The `cuda` backend: cubins recorded in one CUDA graph, through cuda.bindings alone."""
