"""Numba's decorators, its cache, and the buffers that kernels read and write."""
