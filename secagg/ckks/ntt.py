"""The negacyclic number-theoretic transform, with SEAL's roots and SEAL's order of outputs.

The stages have constant geometry (Pease): each reads i and i + N/2 and writes 2i and 2i + 1. So
all twelve run eight lanes wide on a single polynomial, which stays in the first-level cache.
"""

from functools import cache

import numpy as np

from secagg.ckks.modular import below, times, with_quotients
from secagg.ckks.params import MODULI, PRIMES, N, Residues
from secagg.ckks.simd import LANES, evens, inline, kernel, load, odds, store, zip_high, zip_low

_STAGES = 12
_HALF = N // 2
# Stage s cycles through 2^s twiddles. The first three are repeated to fill a vector.
_ROW = N + 2 * LANES


def _twiddles(root: int, p: int) -> Residues:
    powers = np.ones(1, np.int64)
    for bit in reversed(range(_STAGES)):  # gives the powers in bit-reversed order
        powers = np.concatenate([powers, powers * pow(root, 2**bit, p) % p])
    stages = [np.resize(powers[2**s : 2 ** (s + 1)], max(2**s, LANES)) for s in range(_STAGES)]
    return np.concatenate(stages).astype(np.uint32)


def _smallest_root(p: int) -> int:
    candidates = (pow(g, (p - 1) // (2 * N), p) for g in range(2, p))
    root = next(r for r in candidates if pow(r, N, p) == p - 1)
    odd_powers = _twiddles(root, p)[-_HALF:]  # with their negatives, all the primitive roots
    return min(int(odd_powers.min()), p - int(odd_powers.max()))


@cache
def tables() -> tuple[Residues, Residues]:
    """Forward and inverse twiddles, as [prime, 2, twiddle]."""
    roots = [(_smallest_root(p), p) for p in PRIMES]
    forward = np.array([_twiddles(root, p) for root, p in roots])
    backward = np.array([_twiddles(pow(root, -1, p), p) for root, p in roots])
    return with_quotients(forward, MODULI[:, None]), with_quotients(backward, MODULI[:, None])


@inline
def _cycle(stage: int) -> tuple[int, int]:
    """Where a stage's twiddles start, and the mask that cycles through them."""
    if stage < 3:
        return stage * LANES, LANES - 1
    return (1 << stage) + 2 * LANES, (1 << stage) - 1


@inline
def _forward_stage(a: Residues, b: Residues, table: Residues, stage: int, p: int) -> None:
    start, mask = _cycle(stage)
    for i in range(0, _HALF, LANES):
        at = start + (i & mask)
        x = below(load(a, i), 2 * p)
        t = times(load(a, i + _HALF), load(table, at), load(table, at + _ROW), p)
        upper, lower = x + t, x - t + 2 * p
        store(b, 2 * i, zip_low(upper, lower))
        store(b, 2 * i + LANES, zip_high(upper, lower))


@inline
def _inverse_stage(a: Residues, b: Residues, table: Residues, stage: int, p: int) -> None:
    start, mask = _cycle(stage)
    for i in range(0, _HALF, LANES):
        at = start + (i & mask)
        first, second = load(a, 2 * i), load(a, 2 * i + LANES)
        x, y = evens(first, second), odds(first, second)
        store(b, i, below(x + y, 2 * p))
        store(b, i + _HALF, times(x - y + 2 * p, load(table, at), load(table, at + _ROW), p))


@kernel
def forward_lazy(a: Residues, scratch: Residues, table: Residues, p: int) -> None:
    """Transform one polynomial in place. Values come and stay in [0, 4p)."""
    for stage in range(0, _STAGES, 2):
        _forward_stage(a, scratch, table, stage, p)
        _forward_stage(scratch, a, table, stage + 1, p)


@kernel
def inverse_lazy(a: Residues, scratch: Residues, table: Residues, p: int) -> None:
    """N times the inverse of one polynomial, in place. Values come and stay in [0, 2p)."""
    for stage in range(_STAGES - 1, 0, -2):
        _inverse_stage(a, scratch, table, stage, p)
        _inverse_stage(scratch, a, table, stage - 1, p)


@inline
def inverse_of_n(p: int) -> int:
    return p - (p - 1) // N


@kernel
def _transform(polynomials: Residues, table: Residues, backwards: bool) -> None:
    scratch = np.empty(N, np.uint32)
    for row in range(len(polynomials)):
        for k in range(polynomials.shape[1]):
            a, p = polynomials[row, k], PRIMES[k]
            if backwards:
                inverse_lazy(a, scratch, table[k], p)
                factor = inverse_of_n(p)
            else:
                forward_lazy(a, scratch, table[k], p)
                factor = 1
            quotient = (factor << 32) // p
            for i in range(0, N, LANES):
                store(a, i, below(times(load(a, i), factor, quotient, p), p))


def _transformed(polynomials: Residues, backwards: bool) -> Residues:
    result = np.array(polynomials, np.uint32, order="C")
    _transform(result.reshape(-1, result.shape[-2], N), tables()[backwards], backwards)
    return result


def forward(polynomials: Residues) -> Residues:
    """The transforms of coefficients [..., prime, N], for the first two primes or all three."""
    return _transformed(polynomials, False)


def inverse(polynomials: Residues) -> Residues:
    return _transformed(polynomials, True)
