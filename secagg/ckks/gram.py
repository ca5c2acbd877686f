"""Inner products of encrypted vectors, with no relinearisation or Galois key.

⟨x, y⟩ is the constant coefficient of Σ x·conj(y), where conj maps X to 1/X and so reverses SEAL's
order of transformed values. Under encryption that is

    head + const(linear · s) + const(square · s · conj(s))

with head = const(Σ x0·conj(y0)), linear = Σ x1·conj(y0) + y1·conj(x0) and square = Σ x1·conj(y1).
The aggregator makes those three, and the key holder supplies s. A probe is an inner product with a
plaintext vector, which has no square.
"""

import itertools
from functools import partial
from typing import Self

import numpy as np

from secagg._util.pool import each, mapped
from secagg.ckks import gram_kernels, ntt, randomness, ring
from secagg.ckks.engines import Engine
from secagg.ckks.gram_kernels import CIPHERTEXT_WORDS, PROBES, STRIDE, Pairs
from secagg.ckks.packing import ROWS
from secagg.ckks.params import BATCH, MODULI, PRIMES, Floats, N, Residues, Words
from secagg.ckks.simd import LANES

_PRIMES = np.array(PRIMES)
_INVERSES_OF_N = np.array([pow(N, -1, p) for p in PRIMES])


def _shares(rows: int, threads: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(rows * i // threads for i in range(threads + 1)))


class Products:
    """Encrypted inner products, each a head and `terms` polynomials, added up over blocks."""

    def __init__(self, count: int, terms: int) -> None:
        self.count, self.terms = count, terms
        self._heads = np.zeros((count, 3), np.int64)  # N times the constants
        self._sums = np.zeros((3, ROWS, count * terms, LANES), np.uint32)  # below 2p
        self.nbytes = self._sums.nbytes

    def _add_heads(self, k: int, heads: Words) -> None:
        low, high = heads.view(np.int64).T % PRIMES[k]
        self._heads[:, k] = (self._heads[:, k] + low + (high << 32)) % PRIMES[k]

    def merge(self, other: Self) -> None:
        for k, p in enumerate(MODULI):
            self._sums[k] += other._sums[k]
            self._sums[k] %= p
        self._heads = (self._heads + other._heads) % _PRIMES

    def blind(self, engine: Engine, threads: int) -> None:
        """Add an encryption of zero to each, once: with the key, `linear` shows the updates."""

        def work(start: int) -> None:
            stop = min(start + BATCH, self.count)
            zeros = engine.encrypt(np.zeros((stop - start, 3, N), np.uint32))
            self._heads[start:stop] += zeros[:, 0].sum(axis=-1, dtype=np.int64)
            masks = zeros[:, 1].reshape(-1, 3, ROWS, LANES).transpose(1, 2, 0, 3)
            self._sums[:, :, start * self.terms : stop * self.terms : self.terms] += masks

        each(work, range(0, self.count, BATCH), threads)

    def add_noise(self, deviation: float) -> None:
        noise = randomness.gaussian(self.count, deviation).astype(np.int64)
        self._heads += noise[:, None] % _PRIMES * N

    def take(self, start: int, stop: int) -> tuple[Residues, Residues]:
        """Heads [product, prime] and polynomials [product, term, prime, N]."""
        heads = (self._heads[start:stop] % _PRIMES * _INVERSES_OF_N % _PRIMES).astype(np.uint32)
        polynomials = np.empty((len(heads) * self.terms, 3, N), np.uint32)
        gram_kernels.untile(self._sums, start * self.terms, polynomials)
        return heads, polynomials.reshape(len(heads), self.terms, 3, N)


def add_block(
    packed: Words, pairs: Pairs, paired: Products, probed: Products, threads: int
) -> None:
    """Add one block, packed[client], to the products of `pairs`, and to each client's products
    with a fresh block of each random direction. Either may have a count of zero."""
    count, extra = divmod(packed.shape[1], CIPHERTEXT_WORDS)
    clients = max(int(pairs.max(initial=0)) + 1, -(-probed.count // PROBES))
    if extra or count > BATCH or len(packed) < clients or len(pairs) != paired.count:
        raise ValueError("the block has the wrong shape")
    drawn = count * PROBES if probed.count else 0
    coins = randomness.words(drawn * N // 32).view(np.uint32).reshape(drawn, N // 16)
    directions = np.empty((drawn, STRIDE), np.uint32)

    def draw(k: int, share: tuple[int, int]) -> None:
        rows = slice(*share)
        gram_kernels.draw_directions(coins[rows], ntt.tables()[0][k], k, directions[rows])

    def work(k: int, rows: tuple[int, int]) -> tuple[Words, Words]:
        first, second = ((t._sums[k], np.zeros((t.count, 2), np.uint64)) for t in (paired, probed))
        gram_kernels.add_rows(packed, k, rows, pairs, first, directions, second)
        return first[1], second[1]

    for k in range(3):
        each(partial(draw, k), _shares(drawn, threads), threads)
        for heads in mapped(partial(work, k), _shares(ROWS // 2, threads), threads):
            paired._add_heads(k, heads[0])
            probed._add_heads(k, heads[1])


def decryption_factors(secret: Residues) -> Residues:
    """s and s·conj(s), which are as secret as the key."""
    s = secret[:3].astype(np.uint64)
    return np.stack([s, s * s[:, ::-1] % MODULI[:, None]]).astype(np.uint32)


def decrypt_products(heads: Residues, polynomials: Residues, factors: Residues) -> Floats:
    """The key holder's side. These are raw: each is a linear equation in the key."""
    dots = np.zeros((len(heads), 3), np.uint64)
    gram_kernels.dots(polynomials, factors, dots)
    residues = (dots.view(np.int64) % _PRIMES * _INVERSES_OF_N + heads) % _PRIMES
    return ring.lift(residues.T.astype(np.uint32)[None]).reshape(-1)
