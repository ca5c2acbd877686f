"""Weighted sums of packed three-prime ciphertexts."""

from collections.abc import Iterable

import numpy as np

from secagg.ckks.compiler import kernel
from secagg.ckks.modular import below, times, with_quotients
from secagg.ckks.packing import RESIDUE_WORDS, ROWS, row_of
from secagg.ckks.params import MODULI, PRIME_BITS, PRIMES, N, Residues, Words
from secagg.ckks.simd import LANES, load, narrow, store


@kernel
def _add_multiple(words: Words, factors: Residues, totals: Residues) -> None:
    for n in range(totals.size // N):
        k = n % 3
        p, factor, quotient = PRIMES[k], factors[0, k], factors[1, k]
        for row in range(ROWS):
            x = narrow(row_of(words, n * RESIDUE_WORDS, row, PRIME_BITS))
            at = n * N + row * LANES
            store(totals, at, below(load(totals, at) + below(times(x, factor, quotient, p), p), p))


def weighted_sum(uploads: Iterable[Words], multipliers: Iterable[int], count: int) -> Residues:
    """Σ multiplier · upload, for uploads of `count` ciphertexts. Any 29 bits serve as a residue."""
    totals = np.zeros((count, 2, 3, N), np.uint32)
    for words, multiplier in zip(uploads, multipliers, strict=True):
        if words.size != 6 * count * RESIDUE_WORDS:
            raise ValueError("an upload has the wrong size")
        factors = np.array([multiplier % p for p in PRIMES], np.uint32)
        _add_multiple(words, with_quotients(factors, MODULI), totals)
    return totals
