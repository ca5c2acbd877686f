"""Two makers of ciphertexts, with one format.

What they return is secret until a message is added to it.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from secagg.ckks import ntt, randomness, ring, seal
from secagg.ckks.compiler import inline, kernel
from secagg.ckks.keys import PublicKey
from secagg.ckks.modular import below, reduced, times, with_quotients
from secagg.ckks.ntt import forward_lazy, inverse_lazy
from secagg.ckks.params import MODULI, PRIMES, N, Residues
from secagg.ckks.simd import LANES, load, store
from secagg.ckks.workers import Workers
from secagg.errors import UsageError

DEFAULT_ENGINE = "native"
_WORTH_A_WORKER = 128  # ciphertexts, which take about as long as a worker takes to start


class Engine(Protocol):
    """Made from a public key, and the threads and ciphertexts that the job will have."""

    def encrypt(self, messages: Residues) -> Residues:
        """Coefficients [row, 3 primes, N] as transformed ciphertexts [row, 2, 3 primes, N]."""

    def zeros(self, count: int) -> Residues:
        """Encryptions of zero as coefficients [count, 2, 2 primes, N], for a plain round."""


class SealEngine:
    """Microsoft SEAL's `encrypt_zero`."""

    def __init__(self, key: PublicKey, threads: int = 1, ciphertexts: int = 0) -> None:
        self._encryptor = seal.encryptor(key.residues)
        workers = min(threads, ciphertexts // _WORTH_A_WORKER)
        self._workers = Workers(key.residues, workers if workers > 1 else 0)

    def _zeros(self, count: int, primes: int) -> Residues:
        zeros = self._workers.encrypt_zeros(count, primes)
        return seal.encrypt_zeros(self._encryptor, count, primes) if zeros is None else zeros

    def encrypt(self, messages: Residues) -> Residues:
        out = self._zeros(len(messages), 3)
        out[:, 0] = ring.combine(out[:, 0], ntt.forward(messages))
        return out

    def zeros(self, count: int) -> Residues:
        return ntt.inverse(self._zeros(count, 2))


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


@kernel
def _zeros(
    small: NDArray[np.int32], key: Residues, forward: Residues, backward: Residues, out: Residues
) -> None:
    u = np.empty(N, np.uint32)
    for row in range(len(out)):
        for k in range(2):
            p = PRIMES[k]
            _transform_small(small[row, 0], u, forward[k], p)
            for j in range(2):
                c, error, factors = out[row, j, k], small[row, 1 + j], key[j, k]
                for i in range(0, N, LANES):
                    store(c, i, times(load(u, i), load(factors, i), load(factors, N + i), p))
                inverse_lazy(c, backward[k], p)
                for i in range(0, N, LANES):
                    store(c, i, below(below(load(c, i) + load(error, i) + p, 2 * p), p))


class NativeEngine:
    """(u·pk0 + e0, u·pk1 + e1): SEAL's function before its division by the special prime."""

    def __init__(self, key: PublicKey, threads: int = 1, ciphertexts: int = 0) -> None:
        residues, moduli = key.residues[:, :3], MODULI[:, None]
        self._key = with_quotients(residues, moduli)
        # The lazy inverse transform leaves a factor of N, which this copy cancels.
        scale = np.array([[pow(N, -1, p)] for p in PRIMES])
        self._scaled_key = with_quotients(residues * scale % moduli, moduli)

    def encrypt(self, messages: Residues) -> Residues:
        out = np.empty((len(messages), 2, 3, N), np.uint32)
        small = randomness.encryption_randomness(len(messages))
        _encrypt(small, messages, self._key, ntt.tables()[0], out)
        return out

    def zeros(self, count: int) -> Residues:
        out = np.empty((count, 2, 2, N), np.uint32)
        _zeros(randomness.encryption_randomness(count), self._scaled_key, *ntt.tables(), out)
        return out


def engine_class(name: str) -> type[SealEngine | NativeEngine]:
    if name not in ("seal", "native"):
        raise UsageError(f"engine must be 'seal' or 'native', not {name!r}", option="engine")
    return SealEngine if name == "seal" else NativeEngine
