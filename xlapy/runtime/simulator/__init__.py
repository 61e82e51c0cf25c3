"""The `sim` backend: runs the source of CUDA kernels on NumPy, and checks what a GPU would not."""
