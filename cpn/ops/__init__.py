"""Geometric operations on arrays, and numba kernels."""
