"""Numba kernels for the ring Z_Q[X]/(X^N + 1). They know nothing of tensors, messages or roles."""
