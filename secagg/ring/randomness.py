"""Secure random numbers: AES-256 in counter mode, under a fresh key from the operating system.

No stream outlives the task that made it, so a forked process never repeats its parent's numbers.
"""

import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from secagg.ring.compiler import inline, kernel
from secagg.ring.params import N, Words
from secagg.ring.simd import LANES, Vector, load, narrow, popcount, splat, store
from secagg.ring.simd import total as lane_sum

_ZEROS = memoryview(bytes(2**20))
_COINS = 21  # SEAL's error is the difference between the heads of two sets of 21 coins


class Stream:
    """Uniform 64-bit words. With a `seed` they are reproducible, from any even word `start`."""

    def __init__(self, seed: bytes | None = None, start: int = 0) -> None:
        counter = modes.CTR((start // 2).to_bytes(16, "big"))
        self._cipher = Cipher(algorithms.AES(seed or os.urandom(32)), counter).encryptor()

    def words(self, count: int) -> Words:
        out = np.empty(count + 2, np.uint64)  # update_into needs one spare block
        target = out.view(np.uint8).data
        for start in range(0, 8 * count, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: 8 * count - start], target[start:])
        return out[:count]


def words(count: int) -> Words:
    return Stream().words(count)


@inline
def _error(word: Vector) -> Vector:
    mask = 2**_COINS - 1
    return popcount(narrow(word) & mask) - popcount(narrow(word >> _COINS) & mask)


@kernel
def _sample(source: Words, out: NDArray[np.int32]) -> int:
    """Draw u, e0 and e1 from two words a coefficient. Return nonzero if the draw must be redone."""
    unusable = splat(0)
    for row in range(len(out)):
        for i in range(0, N, LANES):
            first, second = load(source, 2 * row * N + i), load(source, (2 * row + 1) * N + i)
            r = (first >> 42) | (second >> 42) << 22
            # u takes 44 bits. As 2⁴⁴ = 3k + 1, its outcomes are equally likely if r = 0 is refused.
            unusable = unusable + ((r - 1) >> 63)
            store(out, 3 * row * N + i, narrow((r + r + r) >> 44) - 1)
            store(out, (3 * row + 1) * N + i, _error(first))
            store(out, (3 * row + 2) * N + i, _error(second))
    return int(lane_sum(unusable))


def encryption_randomness(count: int) -> NDArray[np.int32]:
    """Return [count, (u, e0, e1), N] as SEAL does: u is uniform ternary, e centred binomial."""
    out = np.empty((count, 3, N), np.int32)
    while _sample(words(count * 2 * N), out):
        pass
    return out
