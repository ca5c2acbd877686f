"""The ring's constants (spec §1). Stored formats and the kernels' overflow bounds depend on them.

A polynomial is held as *residues*: its N coefficients, or transformed values, modulo each prime.
"""

import math

import numpy as np
from numpy.typing import NDArray

N = 4096
# These are SEAL's choices for 29, 29, 29 and 19 bits. Each is 1 modulo 2N, as the transform needs,
# and the kernels rely on 8p < 2³² < 8.01p for the first three. A round uses two or three of those.
# Only a `Cipher`'s keys add the special prime. That makes 106 bits, which is the most that the
# 2024 community guidelines allow at this N for 128-bit security.
PRIMES = (536641537, 536690689, 536813569)
SPECIAL_PRIME = 417793
PRIME_BITS = 29
Q = math.prod(PRIMES)

# The standard deviation of the noise u·e + e0 + e1·s in a fresh `Cipher` ciphertext, which is
# √(2 · ⅔N · 10.5). The `seal` engine leaves less, but a ciphertext does not tell its engine.
NOISE = 240.0

BATCH = 32  # how many polynomials a loop handles at a time, which bounds its temporary memory

Residues = NDArray[np.uint32]  # [..., prime, N]; a ciphertext is [polynomial, prime, N]
Words = NDArray[np.uint64]
Whole = NDArray[np.int64]
Floats = NDArray[np.float64]

MODULI: Residues = np.array(PRIMES, np.uint32)


def ciphertexts_for(coefficients: int) -> int:
    return -(-coefficients // N)


def padded(values: Floats, rows: int = 0) -> Floats:
    """Return the values as at least `rows` rows of N coefficients, padded with zeros."""
    if missing := max(rows, ciphertexts_for(values.size)) * N - values.size:
        values = np.concatenate([values.reshape(-1), np.zeros(missing)])
    return values.reshape(-1, N)
