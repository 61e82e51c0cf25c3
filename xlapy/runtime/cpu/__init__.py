"""The `cpu` backend: cached object code, loaded by llvmlite alone, and one pool of threads."""
