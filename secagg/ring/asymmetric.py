"""Public-key encryption for `Cipher`. The ciphertext of m is (u·pk0 + e0 + m, u·pk1 + e1).

SEAL computes the same, and then divides by the special prime. Rounds do not use this module.
"""

import numpy as np
from numpy.typing import NDArray

from secagg.ring import randomness
from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import reduced, times, with_quotients
from secagg.ring.ntt import forward_lazy, tables
from secagg.ring.params import MODULI, PRIMES, N, Residues
from secagg.ring.simd import LANES, load, store


@inline
def _transform_small(small: NDArray[np.int32], out: Residues, table: Residues, p: int) -> None:
    for i in range(0, N, LANES):
        store(out, i, load(small, i) + p)
    forward_lazy(out, table, p)


@kernel
def _encrypt(
    small: NDArray[np.int32], messages: Residues, key: Residues, table: Residues, out: Residues
) -> None:
    u = np.empty(N, np.uint32)
    for row in range(len(out)):
        for k in range(3):
            p, message = PRIMES[k], messages[row, k]
            _transform_small(small[row, 0], u, table[k], p)
            for j in range(2):
                c, error, factors = out[row, j, k], small[row, 1 + j], key[j, k]
                for i in range(0, N, LANES):
                    e = load(error, i) + p
                    store(c, i, e if j else e + load(message, i))
                forward_lazy(c, table[k], p)
                for i in range(0, N, LANES):
                    mask = times(load(u, i), load(factors, i), load(factors, N + i), p)
                    store(c, i, reduced(load(c, i) + mask, p))


class Encryptor:
    def __init__(self, public_key: Residues) -> None:
        """Take a transformed public key of the shape [2, 3 or more primes, N]."""
        self._key = with_quotients(public_key[:, :3], MODULI[:, None])

    def encrypt(self, messages: Residues) -> Residues:
        """Encrypt coefficients [row, 3 primes, N] to transformed ciphertexts [row, 2, 3, N]."""
        out = np.empty((len(messages), 2, 3, N), np.uint32)
        small = randomness.encryption_randomness(len(messages))
        _encrypt(small, messages, self._key, tables()[0], out)
        return out
