"""Inner products of encrypted vectors, with no relinearisation or Galois key.

⟨x, y⟩ is the constant coefficient of Σ x·conj(y), where conj maps X to 1/X and so reverses SEAL's
order of transformed values. Under encryption that is

    head + const(linear · s) + const(square · s · conj(s))

with head = const(Σ x0·conj(y0)), linear = Σ x1·conj(y0) + y1·conj(x0) and square = Σ x1·conj(y1).
The aggregator makes those three, and the key holder supplies s. A probe is an inner product with a
plain vector, which has no square.
"""

import itertools
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg._pool import each, mapped
from secagg.ckks import ntt, randomness, ring
from secagg.ckks.engines import Engine
from secagg.ckks.modular import fold, product, reduced
from secagg.ckks.ntt import forward_lazy
from secagg.ckks.packing import RESIDUE_WORDS, ROWS, row_of
from secagg.ckks.params import BATCH, MODULI, PRIME_BITS, PRIMES, Floats, N, Residues, Words
from secagg.ckks.simd import (
    LANES,
    Vector,
    inline,
    kernel,
    load,
    reverse,
    splat,
    store,
    total,
    widen,
)

CIPHERTEXT_WORDS = 6 * RESIDUE_WORDS
PROBES = 40  # an update that wraps passes each with probability ½ at most
Pairs = NDArray[np.int64]
_PRIMES = np.array(PRIMES)
_INVERSES_OF_N = np.array([pow(N, -1, p) for p in PRIMES])
_STRIDE = N + 16  # of probe polynomials: a power of two would put them all in one cache set


@inline
def _unpack_row(packed: Words, k: int, row: int, tile: Words, slot: int, mirrored: bool) -> None:
    """Copy one row of every c0 and c1 to slots `slot` and `slot + 1` of tile[client, c]."""
    clients, count, slots, _ = tile.shape
    for n in range(clients * count):
        for j in range(2):
            value = row_of(packed, (6 * n + 3 * j + k) * RESIDUE_WORDS, row, PRIME_BITS)
            store(tile, (n * slots + slot + j) * LANES, reverse(value) if mirrored else value)


@inline
def _add(sums: Residues, at: int, terms: Vector, p: int) -> None:
    store(sums, at, fold(terms + widen(load(sums, at)), p))


@kernel
def _pair_rows(
    packed: Words, pairs: Pairs, k: int, start: int, stop: int, sums: Residues, heads: Words
) -> None:
    """Rows [start, stop) of the first half and their mirror images, which conj pairs them with.

    An accumulator takes 64 products below 2⁵⁸ - 2²⁹ and one word below 2³², so it cannot overflow.
    """
    count, p = packed.shape[1] // CIPHERTEXT_WORDS, PRIMES[k]
    tile = np.empty((len(packed), count, 4, LANES), np.uint64)
    for row in range(start, stop):
        mirror = ROWS - 1 - row
        _unpack_row(packed, k, row, tile, 0, False)
        _unpack_row(packed, k, mirror, tile, 2, True)
        for n in range(len(pairs)):
            head = linear = square = linear_m = square_m = splat(0)
            for c in range(count):
                x, y = (pairs[n, 0] * count + c) * 4 * LANES, (pairs[n, 1] * count + c) * 4 * LANES
                x0, x1 = load(tile, x), load(tile, x + LANES)
                y0, y1 = load(tile, y + 2 * LANES), load(tile, y + 3 * LANES)
                head = head + product(x0, y0)
                linear = linear + product(x1, y0)
                linear_m = linear_m + product(x0, y1)
                square = square + product(x1, y1)
                x0, x1 = load(tile, x + 2 * LANES), load(tile, x + 3 * LANES)
                y0, y1 = load(tile, y), load(tile, y + LANES)
                head = head + product(x0, y0)
                linear_m = linear_m + product(x1, y0)
                linear = linear + product(x0, y1)
                square_m = square_m + product(x1, y1)
            heads[n] += total(widen(fold(head, p)))
            at, at_m = (row * len(pairs) + n) * 2 * LANES, (mirror * len(pairs) + n) * 2 * LANES
            _add(sums, at, linear, p)
            _add(sums, at + LANES, square, p)
            _add(sums, at_m, reverse(linear_m), p)
            _add(sums, at_m + LANES, reverse(square_m), p)


@kernel
def _directions(coins: Residues, table: Residues, k: int, out: Residues) -> None:
    """Transformed polynomials whose coefficients are one coin less another: -1, 0, 0 or 1."""
    p, scratch = PRIMES[k], np.empty(N, np.uint32)
    for n in range(len(out)):
        a = out[n]
        for row in range(ROWS):
            bits = load(coins, n * (N // 16) + (row >> 4) * LANES) >> 2 * (row & 15)
            store(a, row * LANES, (bits & 1) - (bits >> 1 & 1) + p)
        forward_lazy(a, scratch, table, p)
        for i in range(0, N, LANES):
            store(a, i, reduced(load(a, i), p))


@kernel
def _probe_rows(
    packed: Words, directions: Residues, k: int, start: int, stop: int, sums: Residues, heads: Words
) -> None:
    """The directions stand for their own conjugates, which are distributed alike."""
    clients, count, p = len(packed), packed.shape[1] // CIPHERTEXT_WORDS, PRIMES[k]
    tile = np.empty((clients, count, 2, LANES), np.uint64)
    probes = np.empty((PROBES, count, LANES), np.uint64)
    for row in range(start, stop):
        _unpack_row(packed, k, row, tile, 0, False)
        for n in range(PROBES * count):
            store(probes, n * LANES, widen(load(directions, n * _STRIDE + row * LANES)))
        for j in range(0, PROBES, 2):
            for i in range(clients):
                head = linear = head_2 = linear_2 = splat(0)
                for c in range(count):
                    x, y = (i * count + c) * 2 * LANES, (j * count + c) * LANES
                    x0, x1 = load(tile, x), load(tile, x + LANES)
                    r, r_2 = load(probes, y), load(probes, y + count * LANES)
                    head, linear = head + product(x0, r), linear + product(x1, r)
                    head_2, linear_2 = head_2 + product(x0, r_2), linear_2 + product(x1, r_2)
                n = i * PROBES + j
                heads[n] += total(widen(fold(head, p)))
                heads[n + 1] += total(widen(fold(head_2, p)))
                _add(sums, (row * clients * PROBES + n) * LANES, linear, p)
                _add(sums, (row * clients * PROBES + n + 1) * LANES, linear_2, p)


@kernel
def _untile(sums: Residues, first: int, out: Residues) -> None:
    for k in range(3):
        for block in range(0, ROWS, 8):
            for n in range(len(out)):
                for row in range(block, block + 8):
                    x = load(sums, ((k * ROWS + row) * sums.shape[2] + first + n) * LANES)
                    store(out, (3 * n + k) * N + row * LANES, reduced(x, PRIMES[k]))


def _shares(rows: int, threads: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(rows * i // threads for i in range(threads + 1)))


def _require_batch(packed: Words, clients: int) -> int:
    count, extra = divmod(packed.shape[1], CIPHERTEXT_WORDS)
    if extra or count > BATCH or len(packed) < clients:
        raise ValueError("the batch has the wrong shape")
    return int(count)


class Products:
    """Encrypted inner products, each a head and `terms` polynomials, added up over segments."""

    def __init__(self, count: int, terms: int) -> None:
        self.count, self.terms = count, terms
        self._heads = np.zeros((count, 3), np.int64)  # N times the constants
        self._sums = np.zeros((3, ROWS, count * terms, LANES), np.uint32)  # below 6p
        self.nbytes = self._sums.nbytes

    def _add_heads(self, k: int, heads: Words) -> None:
        self._heads[:, k] = (self._heads[:, k] + heads.view(np.int64)) % PRIMES[k]

    def add_pairs(self, packed: Words, pairs: Pairs, threads: int) -> None:
        """Add one segment, packed[client], to the products of these pairs of clients."""
        _require_batch(packed, int(pairs.max()) + 1)

        def work(task: tuple[int, tuple[int, int]]) -> tuple[int, Words]:
            k, rows = task
            heads = np.zeros(self.count, np.uint64)
            _pair_rows(packed, pairs[: self.count], k, *rows, self._sums[k], heads)
            return k, heads

        tasks = itertools.product(range(3), _shares(ROWS // 2, threads))
        for k, heads in mapped(work, tasks, threads):
            self._add_heads(k, heads)

    def add_probes(self, packed: Words, threads: int) -> None:
        """Add each client's products with a fresh segment of each of the random directions."""
        clients = self.count // PROBES
        count = _require_batch(packed, clients) * PROBES
        coins = randomness.words(count * N // 32).view(np.uint32).reshape(count, -1)
        directions = np.empty((count, _STRIDE), np.uint32)
        for k, table in enumerate(ntt.tables()[0]):

            def draw(share: tuple[int, int], k: int = k, table: Residues = table) -> None:
                _directions(coins[slice(*share)], table, k, directions[slice(*share)])

            def work(rows: tuple[int, int], k: int = k) -> Words:
                heads = np.zeros(self.count, np.uint64)
                _probe_rows(packed[:clients], directions, k, *rows, self._sums[k], heads)
                return heads

            each(draw, _shares(count, threads), threads)
            for heads in mapped(work, _shares(ROWS, threads), threads):
                self._add_heads(k, heads)

    def merge(self, other: Self) -> None:
        for k, p in enumerate(MODULI):
            self._sums[k] %= p
            self._sums[k] += other._sums[k] % p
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
        _untile(self._sums, start * self.terms, polynomials)
        return heads, polynomials.reshape(len(heads), self.terms, 3, N)


@kernel
def _dots(polynomials: Residues, factors: Residues, out: Words) -> None:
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


def opening_factors(secret: Residues) -> Residues:
    """s and s·conj(s), which are as secret as the key."""
    s = secret[:3].astype(np.uint64)
    return np.stack([s, s * s[:, ::-1] % MODULI[:, None]]).astype(np.uint32)


def open_products(heads: Residues, polynomials: Residues, factors: Residues) -> Floats:
    """The key holder's side. These are raw: each is a linear equation in the key."""
    dots = np.zeros((len(heads), 3), np.uint64)
    _dots(polynomials, factors, dots)
    residues = (dots.view(np.int64) % _PRIMES * _INVERSES_OF_N + heads) % _PRIMES
    return ring.lift(residues.T.astype(np.uint32)[None]).reshape(-1)
