"""Fusion: which instructions share a kernel, and how that kernel's threads share the work."""
