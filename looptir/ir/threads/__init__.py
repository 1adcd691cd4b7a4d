"""Kernels that a script writes for threads: which they are, and what they mean."""
