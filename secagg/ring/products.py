"""Inner products of encrypted updates, for the query of a robust round (spec §6).

Client i sends b_i = a·s_i + x_i under its own key s_i. The inner product ⟨x, y⟩ is the constant
coefficient of Σ x·conj(y): N⁻¹ times the dot product of x's transformed values with y's in reverse
(spec §1). With u = Σ conj(a)·b, A = Σ conj(a)·a, and w = Σ conj(a)·ρ for a probe direction ρ:

    ⟨x_i, x_j⟩ = ⟨b_i, b_j⟩ - ⟨u_i, s_j⟩ - ⟨u_j, s_i⟩ + ⟨A·s_i, s_j⟩
    ⟨x_i, ρ⟩   = ⟨b_i, ρ⟩ - ⟨w, s_i⟩

The aggregator computes each first term, and u and w. Key holders compute A, and evaluate the other
terms on their shares. Results are residues [prime, ...]. A key's *rank* is its number of
polynomials. Each of a, u and w has that many too, and A is a square matrix of that size.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Self

import numpy as np

from secagg.ring import ntt, packing
from secagg.ring.compiler import inline, kernel
from secagg.ring.dots import (
    ACROSS,
    DOWN,
    Spans,
    add_all,
    add_five,
    add_projection,
    conjugate,
    rounded_up,
    spans_of,
)
from secagg.ring.modular import below, quotient_of, reduced, times
from secagg.ring.ntt import forward_lazy, forward_ternary
from secagg.ring.packing import ROWS
from secagg.ring.params import MODULI, PRIMES, N, Residues, Words
from secagg.ring.randomness import Stream
from secagg.ring.samplers import STRIDE
from secagg.ring.simd import LANES, WIDE, aligned, load, load_wide, narrow, splat, store

PROBES = 40  # an update that wraps the modulus passes each probe with probability ½ at most
COIN_WORDS = PROBES * N // 32  # the random words that the directions use for each ciphertext
MIX_BITS = 25  # of each factor in a mix of the directions, so that the mix is within ±3p
MOST_CIPHERTEXTS = 64  # in one stripe; each adds up to 2⁵⁸ to a 64-bit sum before it is reduced
_EVEN_BITS = 0x55555555
_P = MODULI.astype(np.uint64)[:, None, None]
_INVERSES_OF_N = np.array([pow(N, -1, p) for p in PRIMES], np.uint64)[:, None, None]


def _constants(dots: Words) -> Words:
    constants: Words = dots % _P * _INVERSES_OF_N % _P
    return constants


class Stripe:
    """A reusable buffer with a few consecutive ciphertexts of every client, unpacked."""

    def __init__(self, clients: int, ciphertexts: int) -> None:
        self.rows = aligned(clients, min(ciphertexts, MOST_CIPHERTEXTS), 3, STRIDE)
        self.scratch = aligned(rounded_up(clients, DOWN), STRIDE)
        self.count = 0

    def fill(self, uploads: Iterable[Words], count: int) -> None:
        """Unpack `count` ciphertexts from each client's words."""
        self.count = count
        for room, words in zip(self.rows, uploads, strict=True):
            packing.unpack_into(words, room[:count])


class Sums:
    """The aggregator's running sums over the stripes of one group of tensors."""

    def __init__(self, clients: int, all_pairs: bool, rank: int = 1) -> None:
        self._clients = clients
        self._rank = rank
        self._spans = spans_of(clients, above=False, below=all_pairs)
        rows = rounded_up(clients, DOWN)
        self._pairs = np.zeros((3, rows, rounded_up(clients, ACROSS)), np.uint64)
        self._directions = np.zeros((3, rows, PROBES + ACROSS), np.uint64)  # probes, then the root
        # `_make_room` allocates these two: each u and w, and the last row of each client's hash.
        self._polynomials = self._last_rows = np.zeros((3, rank, 0, N), np.uint32)

    def add_pairs(self, stripe: Stripe) -> None:
        """Add the stripe's part of ⟨b_i, b_j⟩. This needs no secret, so an executor may run it."""
        _add_pairs(stripe.rows, stripe.count, self._spans, stripe.scratch, self._pairs)
        self._pairs %= _P

    def add_directions(
        self, stripe: Stripe, a: Residues, g: Residues, coins: Stream, root: Residues
    ) -> None:
        """Add the stripe's part of ⟨b_i, ρ⟩, u, w and the hashes.

        `a` is [ciphertext, rank, prime, STRIDE], and `g` is [ciphertext, prime, STRIDE]. `root` is
        a transformed public update [ciphertext, prime, N], or is empty.
        """
        fits = a.shape[:2] == (stripe.count, self._rank) and len(g) == len(a)
        if not fits or len(root) not in (0, len(a)):
            raise ValueError("the stripe has the wrong shape")
        self._make_room()
        drawn = coins.words(len(a) * COIN_WORDS).view(np.uint32).reshape(len(a), PROBES, -1)
        tables, sums = ntt.ternary_tables(), (self._directions, self._polynomials, self._last_rows)
        _add_directions(stripe.rows, a, g, drawn, root, tables, stripe.scratch, *sums)
        self._directions %= _P

    def _make_room(self) -> None:
        if not self._polynomials.size:
            count = self._clients + PROBES + 1
            self._polynomials = aligned(3, self._rank, count, N)
            self._last_rows = aligned(3, 1, self._clients, N)

    def merged(self, other: Self) -> Self:
        """Add the other sums to these in place, and return these."""
        self._pairs = (self._pairs + other._pairs) % _P
        self._directions = (self._directions + other._directions) % _P
        if other._polynomials.size:
            self._make_room()
            self._polynomials += other._polynomials
            self._polynomials %= MODULI[:, None, None, None]
            self._last_rows += other._last_rows
            self._last_rows %= MODULI[:, None, None, None]
        return self

    def pairs(self) -> Words:
        """Return ⟨b_i, b_j⟩ as [prime, i, j], valid for j = i, and with `all_pairs` for j < i."""
        return _constants(self._pairs[:, : self._clients, : self._clients])

    def directions(self, rooted: bool) -> Words:
        """Return ⟨b_i, ρ⟩ as [prime, i, direction]."""
        return _constants(self._directions[:, : self._clients, : PROBES + rooted])

    def polynomials(self, rooted: bool) -> Residues:
        """Return each u and each w, as [rank, polynomial, prime, N]."""
        self._polynomials %= MODULI[:, None, None, None]
        return self._polynomials[:, :, : self._clients + PROBES + rooted].transpose(1, 2, 0, 3)

    def hash_of(self, client: int) -> Residues:
        """Return a client's hash, as [rank + 1, prime, N]."""
        rows = [self._polynomials[:, :, client], self._last_rows[:, :, client]]
        hashed: Residues = np.concatenate(rows, axis=1).transpose(1, 0, 2) % MODULI[:, None]
        return hashed


@kernel
def _add_pairs(rows: Residues, count: int, spans: Spans, left: Residues, out: Words) -> None:
    five = np.zeros((ACROSS, STRIDE), np.uint32)
    for c in range(count):
        for k in range(3):
            for i in range(len(rows)):
                conjugate(rows[i, c, k], left[i])
            for n in range(len(spans)):
                for j in range(min(ACROSS, len(rows) - ACROSS * n)):
                    source, target = rows[ACROSS * n + j, c, k], five[j]
                    for i in range(0, N, LANES):
                        store(target, i, load(source, i))
                add_five(left, spans[n, 0], spans[n, 1], five, PRIMES[k], out[k], ACROSS * n)


@inline
def _project(row: Residues, factors: Residues, totals: Residues, at: int, p: int) -> None:
    """Add conj(a)·row to each totals[rank, at], which stays below 2p."""
    for r in range(len(factors)):
        own, total = factors[r], totals[r, at]
        for i in range(0, N, WIDE):
            term = times(load_wide(row, i), load_wide(own, i), load_wide(own, STRIDE + i), p)
            store(total, i, below(load_wide(total, i) + term, 2 * p))


@inline
def _prepare(a: Residues, factors: Residues, p: int) -> None:
    """Write conj(a) and its quotients, as `_project` takes them."""
    conjugate(a, factors[0])
    for i in range(0, N, LANES):
        store(factors, STRIDE + i, quotient_of(load(factors, i), p))


@inline
def _regroup(coins: Residues, out: Residues) -> None:
    """Bring one direction's coins from the order of spec §6 into that of `forward_ternary`."""
    for half in range(2):
        for t in range(16):
            word = load(coins, 0) & 0
            for m in range(16):
                word = word | (load(coins, (2 * m + half) * LANES) >> 2 * t & 3) << 2 * m
            # Two heads become two tails. Both mean 0, and fewer sums then need to stay cached.
            both = word & word >> 1 & _EVEN_BITS
            store(out, (16 * half + t) * LANES, word - both * 3)


@kernel
def _add_directions(
    rows: Residues,
    a: Residues,
    g: Residues,
    coins: Residues,
    root: Residues,
    tables: tuple[Residues, Residues],
    left: Residues,
    out: Words,
    polynomials: Residues,
    last_rows: Residues,
) -> None:
    clients, rank = len(rows), a.shape[1]
    five, factors = np.zeros((ACROSS, STRIDE), np.uint32), np.empty((rank, 2, STRIDE), np.uint32)
    work, regrouped = np.empty(N, np.uint32), np.empty_like(coins)
    last_factors = np.empty((1, 2, STRIDE), np.uint32)
    for c in range(len(a)):
        for j in range(PROBES):
            _regroup(coins[c, j], regrouped[c, j])
    for k in range(3):
        p, totals, sums, table = PRIMES[k], polynomials[k], tables[0][k], tables[1][k]
        for c in range(len(a)):
            for r in range(rank):
                _prepare(a[c, r, k], factors[r], p)
            _prepare(g[c, k], last_factors[0], p)
            for i in range(clients):
                conjugate(rows[i, c, k], left[i])
                _project(rows[i, c, k], factors, totals, i, p)
                _project(rows[i, c, k], last_factors, last_rows[k], i, p)
            for first in range(0, PROBES, ACROSS):
                for j in range(ACROSS):
                    forward_ternary(regrouped[c, first + j], sums, table, p, work, five[j])
                    _project(five[j], factors, totals, clients + first + j, p)
                add_five(left, 0, clients, five, p, out[k], first)
            if len(root):
                five[0, :N] = root[c, k]
                _project(five[0], factors, totals, clients + PROBES, p)
                add_five(left, 0, clients, five, p, out[k], PROBES)


@inline
def _mix(coins: Residues, factors: Residues, pairs: Residues, out: Residues) -> None:
    """Write the coefficients of Σ factor·ρ to `out`. The coins are in the order of spec §6."""
    offset = np.uint32(factors.sum())
    for word in range(ROWS // 16):
        for j in range(PROBES):  # each pair of bits becomes its coefficient plus 1
            bits = load(coins, j * N // 16 + word * LANES)
            store(pairs, j * LANES, (bits & _EVEN_BITS) + _EVEN_BITS - (bits >> 1 & _EVEN_BITS))
        for row in range(0, 16, 4):
            s0 = s1 = s2 = s3 = (load(pairs, 0) & 0) - offset
            for j in range(PROBES):
                x, factor = load(pairs, j * LANES) >> 2 * row, factors[j]
                s0, s1 = s0 + (x & 3) * factor, s1 + (x >> 2 & 3) * factor
                s2, s3 = s2 + (x >> 4 & 3) * factor, s3 + (x >> 6 & 3) * factor
            for n, total in enumerate((s0, s1, s2, s3)):
                store(out, (16 * word + row + n) * LANES, total)


@kernel
def _add_public_terms(
    a: Residues, coins: Residues, factors: Residues, table: Residues, totals: Words
) -> None:
    rank, mix, row = a.shape[1], np.empty(N, np.uint32), np.empty(N, np.uint32)
    pairs = np.empty(PROBES * LANES, np.uint32)
    for c in range(len(a)):
        _mix(coins[c], factors, pairs, mix)
        for k in range(3):
            p = PRIMES[k]
            for i in range(0, N, LANES):
                store(row, i, below(load(mix, i) + 3 * p, 4 * p))
            forward_lazy(row, table[k], p)
            for i in range(0, N, LANES):
                store(row, i, reduced(load(row, i), p))
            for x in range(rank):
                for y in range(rank):
                    add_projection(a[c, x, k], a[c, y, k], totals[x, y, k])
                add_projection(a[c, x, k], row, totals[x, rank, k])


def public_terms(runs: Iterable[Residues], coins: Stream, factors: Residues) -> Words:
    """Return one segment's part of A, and then of Σ conj(a)·(Σ factor·ρ) as a last column.

    The `runs` are the segment's a, as [ciphertext, rank, prime, STRIDE]. The result is
    [rank, rank + 1, prime, N].
    """
    rest = iter(runs)
    first = next(rest)
    rank = first.shape[1]
    totals = np.zeros((rank, rank + 1, 3, N), np.uint64)
    for a in chain([first], rest):
        drawn = coins.words(len(a) * COIN_WORDS).view(np.uint32).reshape(len(a), -1)
        _add_public_terms(a, drawn, factors, ntt.tables()[0], totals)
    return totals % _P[:, 0]


@kernel
def _halved_terms(shares: Residues, polynomials: Residues, k: int, out: Residues) -> None:
    """Write z_j = A·s_j/2 - u_j, so that a pair's three terms are ⟨s_i, z_j⟩ + ⟨s_j, z_i⟩."""
    p, rank = PRIMES[k], shares.shape[1]
    for j in range(len(shares)):
        u, z = polynomials[rank + j, k], out[j]
        for i in range(0, N, LANES):
            store(z, i, below(narrow(splat(p)) - load(u, i), p))
        for r in range(rank):
            s, square = shares[j, r, k], polynomials[r, k]
            for i in range(0, N, LANES):
                factor = load(square, i)
                x = below(times(load(s, i), factor, quotient_of(factor, p), p), p)
                store(z, i, below(load(z, i) + ((x + (x & 1) * p) >> 1), p))


def on_shares(
    shares: Residues, polynomials: Residues, others: Residues, all_pairs: bool
) -> tuple[Words, Words]:
    """Evaluate a key holder's terms on its shares [client, rank, prime, N].

    `polynomials` (A, each u and each w) and `others` are [rank, polynomial, prime, N]. Return each
    pair's last three terms as [prime, i, j], and each share's inner products with every w and then
    with `others`, as [prime, i, polynomial].
    """
    n, rank = shares.shape[:2]
    public = np.concatenate([polynomials[:, rank + n :], others], axis=1)
    count = public.shape[1]
    left, terms, right = (
        np.zeros((rounded_up(rows, multiple), STRIDE), np.uint32)
        for rows, multiple in ((n, DOWN), (n, ACROSS), (count, ACROSS))
    )
    square = spans_of(n, above=all_pairs, below=all_pairs)
    everyone = np.tile(np.array([0, n], np.int64), (len(right) // ACROSS, 1))
    halves, linear = (np.zeros((3, len(left), len(each)), np.uint64) for each in (terms, right))
    for r, k in np.ndindex(rank, 3):
        left[:n, :N], right[:count, :N] = shares[:, r, k, ::-1], public[r, :, k]
        _halved_terms(shares, polynomials[r], k, terms)
        add_all(left, terms, square, PRIMES[k], halves[k])
        add_all(left, right, everyone, PRIMES[k], linear[k])
    half = _constants(halves[:, :n, :n])
    return (half + half.transpose(0, 2, 1)) % _P, _constants(linear[:, :n, :count])
