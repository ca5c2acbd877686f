"""The one parameter set. Every stored format and every kernel's overflow argument depends on it."""

import math

import numpy as np
from numpy.typing import NDArray

N = 4096
# SEAL's choice for 29, 29, 29 and 19 bits. 106 bits in all is the most that the 2024 community
# guidelines allow at this N for 128-bit security.
PRIMES = (536641537, 536690689, 536813569)
SPECIAL_PRIME = 417793
PRIME_BITS = 29
Q = math.prod(PRIMES)

# The deviation of a fresh ciphertext's noise u·e + e0 + e1·s, which is √(2 · ⅔N · 10.5).
# The `seal` engine divides most of it away, but a server cannot know a client's engine.
NOISE = 240.0

# Ciphertexts in a block. 2 · 32 products of residues are the most that fit in 64 bits.
BATCH = 32

Residues = NDArray[np.uint32]  # [..., prime, N]; a ciphertext is [polynomial, prime, N]
Words = NDArray[np.uint64]
Floats = NDArray[np.float64]

MODULI: Residues = np.array(PRIMES, np.uint32)


def ciphertexts_for(coefficients: int) -> int:
    return -(-coefficients // N)


def padded(values: Floats, rows: int = 0) -> Floats:
    """Values as `rows` or more rows of N coefficients, with zeros after the last."""
    if missing := max(rows, ciphertexts_for(values.size)) * N - values.size:
        values = np.concatenate([values.reshape(-1), np.zeros(missing)])
    return values.reshape(-1, N)
