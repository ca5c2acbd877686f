"""A robust round's ciphertexts b = a·s + e + m: transformed, over three primes (spec §4)."""

from collections.abc import Iterable

import numpy as np

from secagg.ring import ntt
from secagg.ring.compiler import kernel
from secagg.ring.dots import add_projection
from secagg.ring.modular import below, fold, product, reduced, times
from secagg.ring.ntt import forward_lazy
from secagg.ring.packing import RESIDUE_WORDS, ROWS, append_row, row_of
from secagg.ring.params import PRIME_BITS, PRIMES, N, Residues, Whole, Words
from secagg.ring.samplers import Uniform
from secagg.ring.simd import LANES, load, splat, store, widen
from secagg.ring.symmetric import Key

WORDS = 3 * RESIDUE_WORDS  # the size of one ciphertext
SUM_PRIMES = 2  # a weighted sum of valid updates is below 2⁵⁵, so two primes hold it
PHASE_BITS = 58  # with the sign, of any number that two primes can stand for
_BOTH = PRIMES[0] * PRIMES[1]
_INVERSE = pow(PRIMES[0], -1, PRIMES[1])


@kernel
def _encrypt(
    a: Residues,
    g: Residues,
    operands: Residues,
    factors: Residues,
    table: Residues,
    phases: Whole,
    out: Words,
    hashed: Words,
) -> None:
    b, rank = np.empty(N, np.uint32), len(hashed) - 1
    for n in range(len(operands)):
        for k in range(3):
            p, s, operand = PRIMES[k], factors[k], operands[n, k]
            for i in range(0, N, LANES):
                store(b, i, fold(load(phases, n * N + i) + (p << 32), p))
            forward_lazy(b, table[k], p)
            for i in range(0, N, LANES):
                mask = times(load(operand, i), load(s, i), load(s, N + i), p)
                store(b, i, reduced(load(b, i) + mask, p))
            held, start = splat(0), (3 * n + k) * RESIDUE_WORDS
            for row in range(ROWS):  # a separate loop, since one long dependency chain would stall
                held = append_row(out, start, row, PRIME_BITS, held, widen(load(b, row * LANES)))
            for r in range(rank):
                add_projection(a[n * rank + r, k], b, hashed[r, k])
            add_projection(g[n, k], b, hashed[rank, k])


def encrypt(
    key: Key, public: Uniform, g: Uniform, phases: Whole, out: Words, hashed: Words
) -> None:
    """Encrypt rows of N `phases` into `out`. A phase is e + m, an integer within ±2⁶⁰.

    This also adds the ciphertexts' hash to `hashed` [rank + 1, prime, N], which has room for 64
    ciphertexts. Its rows are u = Σ conj(a)·b, and then Σ conj(g)·b.
    """
    fits = out.size == len(phases) * WORDS and hashed.shape == (key.rank + 1, 3, N)
    if phases.shape[1] != N or phases.dtype != np.int64 or not fits or key.primes != 3:
        raise ValueError("the ciphertexts have the wrong shape")
    a, table = public.take(len(phases) * key.rank), ntt.tables()[0]
    _encrypt(a, g.take(len(phases)), key.operands_of(a), key.factors, table, phases, out, hashed)


@kernel
def _add_multiple(words: Words, weight: int, totals: Words) -> None:
    for n in range(len(totals)):
        for k in range(SUM_PRIMES):
            total = totals[n, k]
            for row in range(ROWS):
                x = row_of(words, (3 * n + k) * RESIDUE_WORDS, row, PRIME_BITS)
                store(total, row * LANES, load(total, row * LANES) + product(x, weight))


def add(uploads: Iterable[Words], count: int, weights: Iterable[int]) -> Words:
    """Return Σ weight·b as [count, 2 primes, N], not reduced. Any 29 bits are a valid residue."""
    totals = np.zeros((count, SUM_PRIMES, N), np.uint64)
    for words, weight in zip(uploads, weights, strict=True):
        if words.size != count * WORDS:
            raise ValueError("an upload has the wrong size")
        _add_multiple(words, weight, totals)
    return totals


@kernel
def _subtract(totals: Words, a: Residues, factors: Residues, out: Residues) -> None:
    """Write Σb - a·s, still transformed and reduced modulo each prime, to `out`."""
    for n in range(len(totals)):
        for k in range(SUM_PRIMES):
            p, s, total, operand, target = PRIMES[k], factors[k], totals[n, k], a[n, k], out[n, k]
            for i in range(0, N, LANES):
                mask = below(times(load(operand, i), load(s, i), load(s, N + i), p), p)
                store(target, i, reduced(fold(load(total, i), p) + p - mask, p))


@kernel
def _lift(residues: Residues, out: Whole) -> None:
    """Write the integers nearest zero that have these residues [count, 2 primes, N]."""
    p, q = PRIMES[:SUM_PRIMES]
    for n in range(len(out)):
        for i in range(0, N, LANES):
            first, second = load(residues[n], i), load(residues[n], N + i)
            digit = below(times(second + q - first, _INVERSE, (_INVERSE << 32) // q, q), q)
            x = widen(first) + product(widen(digit), p)
            store(out[n], i, x - (splat(_BOTH // 2) - x >> 63) * _BOTH)


def decrypt(key: Key, public: Uniform, totals: Words) -> Whole:
    """Return Σ weight·(e + m) as [count, N], given the three-prime key Σ weight·s (spec §7)."""
    residues, out = np.empty(totals.shape, np.uint32), np.empty((len(totals), N), np.int64)
    _subtract(totals, key.operands(public, len(totals)), key.factors, residues)
    _lift(ntt.inverse(residues), out)
    return out
