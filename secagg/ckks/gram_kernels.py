"""The inner loops of `gram`, one prime at a time.

They work on a row of eight values from every ciphertext of a block, together with the mirror row
that conj pairs it with. That tile stays in cache while every pair and probe is taken from it. An
accumulator takes at most 64 products below 2⁵⁸, so it cannot overflow.
"""

import numpy as np
from numpy.typing import NDArray

from secagg.ckks.compiler import inline, kernel
from secagg.ckks.modular import LOW, fold, product, reduced
from secagg.ckks.ntt import forward_lazy
from secagg.ckks.packing import RESIDUE_WORDS, ROWS, row_of
from secagg.ckks.params import PRIME_BITS, PRIMES, N, Residues, Words
from secagg.ckks.simd import LANES, Vector, load, prefetch, reverse, splat, store, total, widen

CIPHERTEXT_WORDS = 6 * RESIDUE_WORDS
PROBES = 40  # an update that wraps passes each with probability ½ at most
STRIDE = N + 16  # of probe polynomials: a power of two would put them all in one cache set
Pairs = NDArray[np.int64]
Totals = tuple[Residues, Words]  # polynomials [row, term, lane], and heads [product, (low, high)]


@inline
def _unpack(packed: Words, k: int, row: int, half: Words, mirrored: bool) -> None:
    """Copy one row of every c0 and c1 to half[client, ciphertext]."""
    for n in range(half.size // LANES):
        start = (3 * n + k) * RESIDUE_WORDS
        # The processor cannot follow a thousand streams by itself.
        prefetch(packed, start + ((row * PRIME_BITS >> 6) + (-1 if mirrored else 2)) * LANES)
        value = row_of(packed, start, row, PRIME_BITS)
        store(half, n * LANES, reverse(value) if mirrored else value)


@inline
def _add(sums: Residues, at: int, folded: Vector, p: int) -> None:
    store(sums, at, reduced(folded + load(sums, at), p))


@inline
def _add_head(heads: Words, n: int, terms: Vector) -> None:
    heads[n, 0] += total(terms & LOW)
    heads[n, 1] += total(terms >> 32)


@inline
def _pairs(near: Words, far: Words, pairs: Pairs, row: int, totals: Totals, p: int) -> None:
    count, (sums, heads) = near.shape[1], totals
    for n in range(len(pairs)):
        head = linear = square = linear_far = square_far = splat(0)
        for c in range(count):
            x, y = (pairs[n, 0] * count + c) * 2 * LANES, (pairs[n, 1] * count + c) * 2 * LANES
            x0, x1 = load(near, x), load(near, x + LANES)
            y0, y1 = load(far, y), load(far, y + LANES)
            head, linear = head + product(x0, y0), linear + product(x1, y0)
            linear_far, square = linear_far + product(x0, y1), square + product(x1, y1)
            x0, x1 = load(far, x), load(far, x + LANES)
            y0, y1 = load(near, y), load(near, y + LANES)
            head, linear_far = head + product(x0, y0), linear_far + product(x1, y0)
            linear, square_far = linear + product(x0, y1), square_far + product(x1, y1)
        _add_head(heads, n, head)
        at, mirror = (row * len(pairs) + n) * 2, ((ROWS - 1 - row) * len(pairs) + n) * 2
        _add(sums, at * LANES, fold(linear, p), p)
        _add(sums, (at + 1) * LANES, fold(square, p), p)
        _add(sums, mirror * LANES, reverse(fold(linear_far, p)), p)
        _add(sums, (mirror + 1) * LANES, reverse(fold(square_far, p)), p)


@inline
def _probes(
    half: Words, directions: Residues, row: int, tile: Words, totals: Totals, p: int
) -> None:
    """The directions stand for their own conjugates, which are distributed alike."""
    count, (sums, heads), mirrored = half.shape[1], totals, row >= ROWS // 2
    for n in range(PROBES * count):
        prefetch(directions, n * STRIDE + (row + (-2 if mirrored else 2)) * LANES)
        r = reduced(load(directions, n * STRIDE + row * LANES), p)
        store(tile, n * LANES, widen(reverse(r) if mirrored else r))
    for n in range(0, len(heads), 2):
        head = linear = next_head = next_linear = splat(0)
        for c in range(count):
            x, y = (n // PROBES * count + c) * 2 * LANES, (n % PROBES * count + c) * LANES
            x0, x1 = load(half, x), load(half, x + LANES)
            r, next_r = load(tile, y), load(tile, y + count * LANES)
            head, linear = head + product(x0, r), linear + product(x1, r)
            next_head = next_head + product(x0, next_r)
            next_linear = next_linear + product(x1, next_r)
        _add_head(heads, n, head)
        _add_head(heads, n + 1, next_head)
        at, first, second = (row * len(heads) + n) * LANES, fold(linear, p), fold(next_linear, p)
        _add(sums, at, reverse(first) if mirrored else first, p)
        _add(sums, at + LANES, reverse(second) if mirrored else second, p)


@kernel
def add_rows(
    packed: Words,
    k: int,
    rows: tuple[int, int],
    pairs: Pairs,
    paired: Totals,
    directions: Residues,
    probed: Totals,
) -> None:
    """Add these rows of the first half, and their mirror images. Either total may be empty."""
    count, p = packed.shape[1] // CIPHERTEXT_WORDS, PRIMES[k]
    near = np.empty((len(packed), count, 2, LANES), np.uint64)
    far, tile = np.empty_like(near), np.empty((PROBES, count, LANES), np.uint64)
    for row in range(rows[0], rows[1]):
        _unpack(packed, k, row, near, False)
        _unpack(packed, k, ROWS - 1 - row, far, True)
        _pairs(near, far, pairs, row, paired, p)
        if len(probed[1]):
            _probes(near, directions, row, tile, probed, p)
            _probes(far, directions, ROWS - 1 - row, tile, probed, p)


@kernel
def draw_directions(coins: Residues, table: Residues, k: int, out: Residues) -> None:
    """Transformed polynomials whose coefficients are one coin less another: -1, 0, 0 or 1."""
    p = PRIMES[k]
    for n in range(len(out)):
        a = out[n]
        for row in range(ROWS):
            bits = load(coins, n * (N // 16) + (row >> 4) * LANES) >> 2 * (row & 15)
            store(a, row * LANES, (bits & 1) - (bits >> 1 & 1) + p)
        forward_lazy(a, table, p)


@kernel
def untile(sums: Residues, first: int, out: Residues) -> None:
    for k in range(3):
        for block in range(0, ROWS, 8):
            for n in range(len(out)):
                for row in range(block, block + 8):
                    x = load(sums, ((k * ROWS + row) * sums.shape[2] + first + n) * LANES)
                    store(out, (3 * n + k) * N + row * LANES, reduced(x, PRIMES[k]))


@kernel
def dots(polynomials: Residues, factors: Residues, out: Words) -> None:
    count, terms = polynomials.shape[:2]
    for n in range(count):
        for j in range(3 * terms):
            p, at = PRIMES[j % 3], (3 * terms * n + j) * N
            for block in range(0, N, 64 * LANES):
                lanes = splat(0)
                for i in range(block, block + 64 * LANES, LANES):
                    x, y = load(polynomials, at + i), load(factors, j * N + i)
                    lanes = lanes + product(widen(x), widen(y))
                out[n, j % 3] += total(widen(fold(lanes, p)))
