"""What is particular to CUDA: its primitives, and the build from source to cubin."""
