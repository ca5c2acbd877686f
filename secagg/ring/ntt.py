"""The negacyclic number-theoretic transform (spec §1), with SEAL's roots and order of outputs.

A polynomial is transformed in place, so it stays in the first-level cache. The first eight stages
run two to a pass. The last four pair values less than 16 apart, so they shuffle two vectors' lanes.
"""

from functools import cache

import numpy as np

from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import below, times, with_quotients
from secagg.ring.params import MODULI, PRIMES, N, Residues
from secagg.ring.simd import LANES, WIDE, Vector, load, load_wide, picker, store

_HALF = N // 2
# A table holds the twiddle factors of the first nine stages, then 24 for each block of 16 values.
_BLOCKS = 512
_ROW = _BLOCKS + 3 * _HALF
# Each swap of lanes is its own inverse, and brings partners 4, 2 or 1 apart into the same lane.
_fours, _other_fours = picker([0, 1, 2, 3, 8, 9, 10, 11]), picker([4, 5, 6, 7, 12, 13, 14, 15])
_twos, _other_twos = picker([0, 1, 8, 9, 4, 5, 12, 13]), picker([2, 3, 10, 11, 6, 7, 14, 15])
_ones, _other_ones = picker([0, 8, 2, 10, 4, 12, 6, 14]), picker([1, 9, 3, 11, 5, 13, 7, 15])
_zip, _other_zip = picker([0, 8, 1, 9, 2, 10, 3, 11]), picker([4, 12, 5, 13, 6, 14, 7, 15])
_evens, _odds = picker([0, 2, 4, 6, 8, 10, 12, 14]), picker([1, 3, 5, 7, 9, 11, 13, 15])


def _powers(root: int, p: int) -> Residues:
    """Return the first N powers of `root`, in bit-reversed order."""
    powers = np.ones(1, np.int64)
    for bit in reversed(range(12)):
        powers = np.concatenate([powers, powers * pow(root, 2**bit, p) % p])
    return powers.astype(np.uint32)


def _twiddles(root: int, p: int) -> Residues:
    powers = _powers(root, p)
    last = [powers[m : 2 * m].repeat(_HALF // m).reshape(-1, LANES) for m in (512, 1024, 2048)]
    return np.concatenate([powers[:_BLOCKS], np.hstack(last).reshape(-1)])


def _smallest_root(p: int) -> int:
    candidates = (pow(g, (p - 1) // (2 * N), p) for g in range(2, p))
    root = next(r for r in candidates if pow(r, N, p) == p - 1)
    odd_powers = _powers(root, p)[-_HALF:]  # with their negatives, all the primitive roots
    return min(int(odd_powers.min()), p - int(odd_powers.max()))


@cache
def tables() -> tuple[Residues, Residues]:
    """Return the forward and the inverse twiddle factors, each as [prime, 2, twiddle]."""
    roots = [(_smallest_root(p), p) for p in PRIMES]
    forward = np.array([_twiddles(root, p) for root, p in roots])
    backward = np.array([_twiddles(pow(root, -1, p), p) for root, p in roots])
    return with_quotients(forward, MODULI[:, None]), with_quotients(backward, MODULI[:, None])


@inline
def _butterfly(x: Vector, y: Vector, w: Vector, quotient: Vector, p: int) -> tuple[Vector, Vector]:
    x, t = below(x, 2 * p), times(y, w, quotient, p)
    return x + t, x + 2 * p - t


@inline
def _undo(x: Vector, y: Vector, w: Vector, quotient: Vector, p: int) -> tuple[Vector, Vector]:
    return below(x + y, 2 * p), times(x + 2 * p - y, w, quotient, p)


@kernel
def forward_lazy(a: Residues, table: Residues, p: int) -> None:
    """Transform one polynomial in place. Inputs and outputs lie in [0, 4p)."""
    for m in (1, 4, 16, 64):
        gap = N // (4 * m)
        for k in range(m, 2 * m):
            w, w0, w1 = table[0, k], table[0, 2 * k], table[0, 2 * k + 1]
            q, q0, q1 = table[1, k], table[1, 2 * k], table[1, 2 * k + 1]
            for i in range(4 * gap * (k - m), 4 * gap * (k - m) + gap, WIDE):
                x0, x2 = _butterfly(load_wide(a, i), load_wide(a, i + 2 * gap), w, q, p)
                x1, x3 = _butterfly(load_wide(a, i + gap), load_wide(a, i + 3 * gap), w, q, p)
                x0, x1 = _butterfly(x0, x1, w0, q0, p)
                x2, x3 = _butterfly(x2, x3, w1, q1, p)
                _store_four(a, i, gap, x0, x1, x2, x3)
    for k in range(N // 16):
        at = _BLOCKS + 24 * k
        x, y = load(a, 16 * k), load(a, 16 * k + 8)
        x, y = _butterfly(x, y, table[0, 256 + k], table[1, 256 + k], p)
        x, y = _fours(x, y), _other_fours(x, y)
        x, y = _butterfly(x, y, load(table, at), load(table, _ROW + at), p)
        store(a, 16 * k, x)
        store(a, 16 * k + 8, y)
    for k in range(N // 16):  # a separate loop, since one long dependency chain would stall
        at, x, y = _BLOCKS + 24 * k + 8, load(a, 16 * k), load(a, 16 * k + 8)
        x, y = _twos(x, y), _other_twos(x, y)
        x, y = _butterfly(x, y, load(table, at), load(table, _ROW + at), p)
        at += 8
        x, y = _ones(x, y), _other_ones(x, y)
        x, y = _butterfly(x, y, load(table, at), load(table, _ROW + at), p)
        store(a, 16 * k, _zip(x, y))
        store(a, 16 * k + 8, _other_zip(x, y))


@kernel
def inverse_lazy(a: Residues, table: Residues, p: int) -> None:
    """Replace one polynomial by N times its inverse transform. Inputs and outputs are below 2p."""
    for k in range(N // 16):
        at, x, y = _BLOCKS + 24 * k + 16, load(a, 16 * k), load(a, 16 * k + 8)
        x, y = _undo(_evens(x, y), _odds(x, y), load(table, at), load(table, _ROW + at), p)
        at -= 8
        x, y = _undo(_ones(x, y), _other_ones(x, y), load(table, at), load(table, _ROW + at), p)
        store(a, 16 * k, x)
        store(a, 16 * k + 8, y)
    for k in range(N // 16):
        at, x, y = _BLOCKS + 24 * k, load(a, 16 * k), load(a, 16 * k + 8)
        x, y = _undo(_twos(x, y), _other_twos(x, y), load(table, at), load(table, _ROW + at), p)
        x, y = _undo(_fours(x, y), _other_fours(x, y), table[0, 256 + k], table[1, 256 + k], p)
        store(a, 16 * k, x)
        store(a, 16 * k + 8, y)
    for m in (64, 16, 4, 1):
        gap = N // (4 * m)
        for k in range(m, 2 * m):
            w, w0, w1 = table[0, k], table[0, 2 * k], table[0, 2 * k + 1]
            q, q0, q1 = table[1, k], table[1, 2 * k], table[1, 2 * k + 1]
            for i in range(4 * gap * (k - m), 4 * gap * (k - m) + gap, WIDE):
                x0, x1 = _undo(load_wide(a, i), load_wide(a, i + gap), w0, q0, p)
                x2, x3 = _undo(load_wide(a, i + 2 * gap), load_wide(a, i + 3 * gap), w1, q1, p)
                x0, x2 = _undo(x0, x2, w, q, p)
                x1, x3 = _undo(x1, x3, w, q, p)
                _store_four(a, i, gap, x0, x1, x2, x3)


@inline
def _store_four(
    a: Residues, i: int, gap: int, x0: Vector, x1: Vector, x2: Vector, x3: Vector
) -> None:
    store(a, i, x0)
    store(a, i + gap, x1)
    store(a, i + 2 * gap, x2)
    store(a, i + 3 * gap, x3)


@inline
def inverse_of_n(p: int) -> int:
    return p - (p - 1) // N


@kernel
def _transform(polynomials: Residues, table: Residues, backwards: bool) -> None:
    for row in range(len(polynomials)):
        for k in range(polynomials.shape[1]):
            a, p = polynomials[row, k], PRIMES[k]
            if backwards:
                inverse_lazy(a, table[k], p)
                factor = inverse_of_n(p)
            else:
                forward_lazy(a, table[k], p)
                factor = 1
            quotient = (factor << 32) // p
            for i in range(0, N, LANES):
                store(a, i, below(times(load(a, i), factor, quotient, p), p))


def _transformed(polynomials: Residues, backwards: bool) -> Residues:
    result = np.array(polynomials, np.uint32, order="C")
    _transform(result.reshape(-1, result.shape[-2], N), tables()[backwards], backwards)
    return result


def forward(polynomials: Residues) -> Residues:
    """Return the transforms of coefficients [..., prime, N], over the first two or three primes."""
    return _transformed(polynomials, False)


def inverse(polynomials: Residues) -> Residues:
    return _transformed(polynomials, True)
