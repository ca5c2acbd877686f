"""Arithmetic in the polynomial ring, as Numba kernels. It knows nothing of tensors or rounds."""
