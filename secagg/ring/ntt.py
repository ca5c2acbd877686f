"""The negacyclic number-theoretic transform (spec §1), with SEAL's roots and order of outputs.

A polynomial is transformed in place, so it stays in the first-level cache. The first eight stages
run two to a pass. The last four pair values less than 16 apart, so they shuffle two vectors' lanes.

`forward_ternary` is a faster transform for the probe directions of a robust round (spec §6).
"""

from functools import cache

import numpy as np

from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import below, reduced, times, with_quotients
from secagg.ring.params import MODULI, PRIMES, N, Residues
from secagg.ring.simd import LANES, WIDE, Vector, aligned, load, load_wide, picker, store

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
_lows, _highs = picker([0, 8, 1, 9, 4, 12, 5, 13]), picker([2, 10, 3, 11, 6, 14, 7, 15])
_PARTS = 16  # the independent parts into which the first four stages split a polynomial
Twiddles = tuple[tuple[Vector, Vector], ...]  # factors, each with its quotient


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


def _aligned(table: Residues) -> Residues:
    out = aligned(*table.shape)
    out[:] = table
    return out


def _with_quotients(twiddles: list[Residues]) -> Residues:
    return _aligned(with_quotients(np.array(twiddles), MODULI[:, None]))


@cache
def tables() -> tuple[Residues, Residues]:
    """Return the forward and the inverse twiddle factors, each as [prime, 2, twiddle]."""
    roots = [(_smallest_root(p), p) for p in PRIMES]
    forward = [_twiddles(root, p) for root, p in roots]
    backward = [_twiddles(pow(root, -1, p), p) for root, p in roots]
    return _with_quotients(forward), _with_quotients(backward)


@inline
def _butterfly(x: Vector, y: Vector, w: Vector, quotient: Vector, p: int) -> tuple[Vector, Vector]:
    """Return x ± w·y. Both are at most 2p above x, whatever y is."""
    t = times(y, w, quotient, p)
    return x + t, x + 2 * p - t


@inline
def _two_stages(a: Residues, i: int, gap: int, twiddles: Twiddles, p: int) -> None:
    """Apply two stages to four vectors that are `gap` apart. Inputs and outputs lie in [0, 8p)."""
    (w, q), (w0, q0), (w1, q1) = twiddles
    x0, x1 = below(load_wide(a, i), 4 * p), below(load_wide(a, i + gap), 4 * p)
    x0, x2 = _butterfly(x0, load_wide(a, i + 2 * gap), w, q, p)
    x1, x3 = _butterfly(x1, load_wide(a, i + 3 * gap), w, q, p)
    x0, x1 = _butterfly(x0, x1, w0, q0, p)
    x2, x3 = _butterfly(x2, x3, w1, q1, p)
    _store_four(a, i, gap, x0, x1, x2, x3)


@inline
def _undo(x: Vector, y: Vector, w: Vector, quotient: Vector, p: int) -> tuple[Vector, Vector]:
    return below(x + y, 2 * p), times(x + 2 * p - y, w, quotient, p)


@kernel
def forward_lazy(a: Residues, table: Residues, p: int) -> None:
    """Transform one polynomial in place. Inputs lie in [0, 8p), and outputs in [0, 4p)."""
    for m in (1, 4, 16, 64):
        gap = N // (4 * m)
        for k in range(m, 2 * m):
            w, w0, w1 = table[0, k], table[0, 2 * k], table[0, 2 * k + 1]
            q, q0, q1 = table[1, k], table[1, 2 * k], table[1, 2 * k + 1]
            for i in range(4 * gap * (k - m), 4 * gap * (k - m) + gap, WIDE):
                _two_stages(a, i, gap, ((w, q), (w0, q0), (w1, q1)), p)
    for k in range(N // 16):
        at = _BLOCKS + 24 * k
        x, y = load(a, 16 * k), load(a, 16 * k + 8)
        x, y = _butterfly(below(x, 4 * p), y, table[0, 256 + k], table[1, 256 + k], p)
        x, y = _fours(x, y), _other_fours(x, y)
        x, y = _butterfly(x, y, load(table, at), load(table, _ROW + at), p)
        store(a, 16 * k, x)
        store(a, 16 * k + 8, y)
    for k in range(N // 16):  # a separate loop, since one long dependency chain would stall
        at, x, y = _BLOCKS + 24 * k + 8, load(a, 16 * k), load(a, 16 * k + 8)
        x, y = below(_twos(x, y), 4 * p), _other_twos(x, y)
        x, y = _butterfly(x, y, load(table, at), load(table, _ROW + at), p)
        at += 8
        x, y = below(below(_ones(x, y), 4 * p), 2 * p), _other_ones(x, y)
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


@cache
def ternary_tables() -> tuple[Residues, Residues]:
    """Return the sums [prime, quarter, byte, part] and twiddles [prime, 2, N] of `forward_ternary`.

    Four stages leave 16 *parts*: the remainders modulo X²⁵⁶ − z, for 16 values of z. Coefficient j
    of a part is Σ z^m·ρ[256m + j] over m < 16. A byte holds four of those ρ, which is a quarter.
    The twiddle factors of the other stages are in their usual order, with one lane for each part.
    """
    pairs = np.arange(256)[:, None] >> 2 * np.arange(4)
    digits = (pairs & 1) - (pairs >> 1 & 1)
    sums, twiddles = [], []
    for p in PRIMES:
        powers = _powers(_smallest_root(p), p)
        z = [[pow(int(w), 2 * m, p) for w in powers[_PARTS : 2 * _PARTS]] for m in range(16)]
        sums.append(digits @ np.reshape(z, (4, 4, _PARTS)) % p)
        stages = [powers[_PARTS << n : _PARTS << n + 1].reshape(_PARTS, -1).T for n in range(8)]
        twiddles.append(np.concatenate([powers[:_PARTS], *stages], axis=None))
    return _aligned(np.array(sums)), _with_quotients(twiddles)


@inline
def _twiddle(table: Residues, at: int) -> tuple[Vector, Vector]:
    return load_wide(table, at), load_wide(table, N + at)


@inline
def _pass(work: Residues, table: Residues, p: int, m: int) -> None:
    """Apply two stages to all parts at once. Each part has m groups before, and 4m after."""
    gap = N // (4 * m)
    for k in range(m, 2 * m):
        for lane in range(0, _PARTS, WIDE):
            first, second = _PARTS * k + lane, _PARTS * 2 * k + lane
            w = _twiddle(table, first), _twiddle(table, second), _twiddle(table, second + _PARTS)
            for i in range(0, gap, _PARTS):
                _two_stages(work, 4 * gap * (k - m) + lane + i, gap, w, p)


@inline
def _four_rows(work: Residues, at: int, p: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Reduce four rows of `work`, and transpose the 4 × 4 values in each half of their lanes."""
    x0, x1 = reduced(load(work, at), p), reduced(load(work, at + _PARTS), p)
    x2, x3 = reduced(load(work, at + 2 * _PARTS), p), reduced(load(work, at + 3 * _PARTS), p)
    x0, x1, x2, x3 = _lows(x0, x2), _highs(x0, x2), _lows(x1, x3), _highs(x1, x3)
    return _lows(x0, x2), _highs(x0, x2), _lows(x1, x3), _highs(x1, x3)


@inline
def _transpose(work: Residues, at: int, out: Residues, to: int, p: int) -> None:
    """Reduce 8 × 8 values of `work`, and write each of their lanes to its part of `out`."""
    upper, lower = _four_rows(work, at, p), _four_rows(work, at + 4 * _PARTS, p)
    for n in range(4):
        store(out, to + n * (N // _PARTS), _fours(upper[n], lower[n]))
        store(out, to + (n + 4) * (N // _PARTS), _other_fours(upper[n], lower[n]))


@kernel
def forward_ternary(
    coins: Residues, sums: Residues, table: Residues, p: int, work: Residues, out: Residues
) -> None:
    """Write the transform of a polynomial ρ with coefficients −1, 0 and 1 to `out`, below p.

    ρ[256m + j] is bit 2m of coins[j] less bit 2m + 1. Four lookups replace the first four stages.
    They give each part its own lane of `work`, so that the other stages need no shuffles.
    """
    for j in range(N // _PARTS):
        word = coins[j]
        first, second = word & 255, 256 + (word >> 8 & 255)
        third, fourth = 512 + (word >> 16 & 255), 768 + (word >> 24)
        for lane in range(0, _PARTS, WIDE):
            x = load_wide(sums, _PARTS * first + lane) + load_wide(sums, _PARTS * second + lane)
            y = load_wide(sums, _PARTS * third + lane) + load_wide(sums, _PARTS * fourth + lane)
            store(work, _PARTS * j + lane, x + y)
    _pass(work, table, p, 1)
    _pass(work, table, p, 4)
    _pass(work, table, p, 16)
    _pass(work, table, p, 64)
    for lane in range(0, _PARTS, LANES):
        for j in range(0, N // _PARTS, LANES):
            _transpose(work, _PARTS * j + lane, out, N // _PARTS * lane + j, p)
