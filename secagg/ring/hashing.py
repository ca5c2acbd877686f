"""The hash of a linear round's ciphertexts: Σ conj(a)·b, with b as whole numbers (spec §4).

It is a ring-SIS hash. Nobody can find two rows of small numbers that have the same one.
"""

from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import below, fold, product, reduced, times
from secagg.ring.ntt import forward_lazy
from secagg.ring.packing import PLANE, ROWS, planes_of, row_of
from secagg.ring.params import PRIMES, N, Residues, Words
from secagg.ring.simd import LANES, load, narrow, reverse, store, widen

MOST_TERMS = 64  # products of two residues that a 64-bit total has room for
_NARROW = 31  # the bits of a number that the transform takes as it is


@inline
def _residues(words: Words, width: int, p: int, out: Residues) -> None:
    """Write one packed polynomial's numbers modulo p, each below 8p."""
    rest = max(width - PLANE, 0)
    if width <= _NARROW:
        for row in range(ROWS):
            store(out, row * LANES, narrow(row_of(words, 0, row, width)))
    elif not rest:
        for row in range(ROWS):
            store(out, row * LANES, fold(row_of(words, 0, row, width), p))
    else:
        factor, quotient = 1 << rest, (1 << rest + 32) // p
        for row in range(ROWS):
            top, bottom = planes_of(words, row, width)
            store(out, row * LANES, times(fold(top, p), factor, quotient, p) + narrow(bottom))


@kernel
def add_hash(
    words: Words, width: int, a: Residues, table: Residues, work: Residues, totals: Words
) -> None:
    """Add conj(a)·b to totals [prime, N], for the one polynomial b that is packed in `words`."""
    for k in range(len(totals)):
        p, b, factor, total = PRIMES[k], work[0], a[k], totals[k]
        _residues(words, width, p, b)
        forward_lazy(b, table[k], p)
        for i in range(0, N, LANES):
            x, y = reverse(load(factor, N - LANES - i)), below(below(load(b, i), 2 * p), p)
            store(total, i, load(total, i) + product(widen(x), widen(y)))


@inline
def reduce_into(totals: Words, out: Residues) -> None:
    for k in range(len(totals)):
        for i in range(k * N, (k + 1) * N, LANES):
            store(out, i, reduced(fold(load(totals, i), PRIMES[k]), PRIMES[k]))
