"""Loops in one kernel: which loops, on what grid of threads, and where their arrays live."""
