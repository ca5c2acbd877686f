"""A linear round's ciphertexts, which are the top bits of b = a·s + e + m (spec §4).

Each number is a fraction of the modulus, taken modulo 1, in fixed point: `high` counts units of
2⁻⁶⁴ and wraps, and `low` counts units of 2⁻⁹⁶. By the Chinese remainder theorem, the fraction of x
is Σ y/p over the primes, where y = x·(Q/p)⁻¹ mod p.

Encryption and decryption also give the *hash* Σ conj(a)·b, with b read as whole numbers. The
hashes of several clients add up to the hash of their sum, which is why a sum is not reduced.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secagg.ring.compiler import inline, kernel
from secagg.ring.hashing import MOST_TERMS, add_hash, reduce_into
from secagg.ring.modular import LOW, below, product, real, times, whole
from secagg.ring.ntt import inverse_lazy, tables
from secagg.ring.packing import PLANE, ROWS, append_row, planes_of, words_for
from secagg.ring.params import PRIME_BITS, PRIMES, Floats, N, Residues, Words
from secagg.ring.randomness import Stream
from secagg.ring.samplers import STRIDE, Uniform
from secagg.ring.simd import LANES, Vector, load, popcount, rint, splat, store, widen
from secagg.ring.symmetric import Key, Multiplier

# The largest widths for one, two and three primes. They keep e below 0.04 of a step for one prime,
# and below 21/2¹³ for more.
_WIDEST = 20, 45, 74
_HASH_MARGIN = 4  # bits by which a sum stays below the modulus, so that its hash binds it
_FINER = 8  # bits by which the message's grid is finer than a step, with three primes
_GRID = 53  # with two primes, the message is a multiple of 2⁻⁵³ of the modulus
_COIN_WORDS = 3 * N // 4  # random words a ciphertext: 48 bits a coefficient, of which e uses 42

# Indexed by the number of primes and then by the prime: (Q/p)⁻¹ mod p, and its Shoup quotient.
_COFACTORS = tuple(
    tuple(pow(math.prod(q for q in PRIMES[:n] if q != p), -1, p) for p in PRIMES) for n in range(4)
)
_QUOTIENTS = tuple(
    tuple((c << 32) // p for c, p in zip(cs, PRIMES, strict=True)) for cs in _COFACTORS
)
_RECIPROCALS = tuple(tuple(2**128 // p >> 32 * i & LOW for i in range(4)) for p in PRIMES)


def _carries(clients: int) -> int:
    return (clients - 1).bit_length()


def widest(primes: int, clients: int) -> int:
    """Return the largest width that so many primes can serve, for a roster of this size."""
    return min(_WIDEST[primes - 1], PRIME_BITS * primes - _HASH_MARGIN - _carries(clients))


@dataclass(frozen=True)
class Rounded:
    """The format that sends w = `width` bits of each coefficient. A *step* is Q/2^w."""

    width: int
    clients: int  # on the roster, which is the most that a sum can have
    fewest_primes: int = 1

    @cached_property
    def primes(self) -> int:
        needed = 1 + sum(self.width > widest(primes, self.clients) for primes in (1, 2))
        return max(self.fewest_primes, needed)

    @property
    def sum_width(self) -> int:
        """The bits of each coefficient of a sum."""
        return self.width + _carries(self.clients)

    @property
    def rounding(self) -> float:
        """The steps of error that each client adds: half of one, e, and the message's grid."""
        return 0.505 if self.primes > 1 else 0.501 + 21 * 2**self.width / PRIMES[0]

    @property
    def words(self) -> int:
        """The size of one ciphertext, in 64-bit words."""
        return words_for(self.width)

    @property
    def sum_words(self) -> int:
        return words_for(self.sum_width)

    def key(self, residues: Residues, multiplier: Multiplier | None = None) -> Key:
        """Return the key under this format's primes, of which `residues` may have more.

        It is scaled by (Q/p)⁻¹, and by the N⁻¹ that `inverse_lazy` leaves out.
        """
        pairs = zip(_COFACTORS[self.primes], PRIMES, strict=True)
        scales = [c * pow(N, -1, p) % p for c, p in pairs]
        return Key(residues[..., : self.primes, :], multiplier, scales)

    def encrypt(
        self, key: Key, public: Uniform, coins: Stream, values: Floats, scale: float, out: Words
    ) -> Residues:
        """Encrypt rows of N `values` into `out`, and return the ciphertexts' hash [prime, N].

        values·scale is in steps, and within ±Q/2.
        """
        count = len(values)
        if values.shape[1] != N or out.size != count * self.words:
            raise ValueError("the ciphertexts have the wrong shape")
        noise = coins.words(count * _COIN_WORDS).view(np.uint32)
        steps, hashed = 2.0**self.width, np.empty((self.primes, N), np.uint32)
        grid = scale * (PRIMES[0] / steps, 2**_GRID / steps, 2.0**_FINER)[self.primes - 1]
        _encrypt(*self._operands(key, public, count), noise, values, grid, self.width, out, hashed)
        return hashed

    def add(self, uploads: Iterable[Words], count: int) -> Words:
        """Return the sum of several clients' `count` ciphertexts, packed at `sum_width` bits.

        Every bit string of the right length is a valid ciphertext, so only the length is checked.
        """
        lower = max(self.sum_width - PLANE, 0)
        totals = np.zeros((count, 1 + (lower > 0), N), np.uint64)
        for number, words in enumerate(uploads):
            if words.size != count * self.words or number >= self.clients:
                raise ValueError("an upload has the wrong size, or there are too many")
            _accumulate(words, self.width, lower, totals)
        _pack_totals(totals, self.sum_width, out := np.empty(count * self.sum_words, np.uint64))
        return out

    def decrypt(self, key: Key, public: Uniform, sums: Words) -> tuple[Floats, Residues]:
        """Return Σb - a·Σs in steps, nearest zero, as [count, N], and the hash of Σb (spec §7)."""
        count, rest = divmod(sums.size, self.sum_words)
        if rest:
            raise ValueError("the sum has the wrong size")
        out, hashed = np.empty((count, N)), np.empty((self.primes, N), np.uint32)
        _decrypt(*self._operands(key, public, count), sums, self.width, self.sum_width, out, hashed)
        return out, hashed

    def _operands(
        self, key: Key, public: Uniform, count: int
    ) -> tuple[Residues, Residues, Residues, tuple[Residues, Residues]]:
        if key.primes != self.primes or count > MOST_TERMS:
            raise ValueError("the key has other primes, or there are too many ciphertexts")
        a = public.take(count)
        return a, key.operands_of(a), key.factors, tables()


@inline
def _multiply(operand: Residues, factors: Residues, table: Residues, ys: Residues) -> None:
    """Write the y values of one polynomial a·s to ys [prime, STRIDE], each below 2p."""
    for k in range(len(ys)):
        x, y, p, s = operand[k], ys[k], PRIMES[k], factors[k]
        for i in range(0, N, LANES):
            store(y, i, times(load(x, i), load(s, i), load(s, N + i), p))
        inverse_lazy(y, table[k], p)


@inline
def _fraction(ys: Residues, at: int, primes: int) -> tuple[Vector, Vector]:
    """Return Σ y/p as (high, low), at most 2⁻⁹⁴ too low. For fewer primes, 2⁻⁶² and `low` is 0."""
    high = low = splat(0)
    for k in range(primes):
        y, digits = widen(load(ys, k * STRIDE + at)), _RECIPROCALS[k]
        high = high + product(y, digits[2]) + (product(y, digits[3]) << 32)
        low = low + product(y, digits[1])
        if primes == 3:
            low = low + (product(y, digits[0]) >> 32)
    return high + (low >> 32), low & (LOW if primes == 3 else 0)


@inline
def _add_noise(ys: Residues, coins: Residues, primes: int) -> None:
    """Add e exactly, before any rounding, so that the ciphertext depends only on a·s + e.

    The heads of 21 coins minus those of another 21 are distributed as the heads of 42, minus 21.
    """
    for i in range(0, N // 2, LANES):
        shared = load(coins, N + i)
        for at, rest in ((i, shared), (N // 2 + i, shared >> 16)):
            heads = popcount(load(coins, at)) + popcount(rest & 1023)
            for k in range(primes):
                p, c = PRIMES[k], _COFACTORS[primes][k]
                y = load(ys, k * STRIDE + at) + times(heads, c, _QUOTIENTS[primes][k], p)
                y = y + (p - 21 * c % p)
                store(ys, k * STRIDE + at, below(below(below(y, 4 * p), 2 * p), p))


@inline
def _round_single(ys: Residues, values: Floats, grid: float, width: int, out: Words) -> None:
    """Add the message as a whole number modulo p, and round only then.

    A step has 511 or 512 residues at 20 bits. A finer message would shift that pattern, which
    shows in a few million coefficients.
    """
    held, half, digits = splat(0), 1 << 63 - width, _RECIPROCALS[0]
    for row in range(ROWS):
        y = widen(load(ys, row * LANES)) + whole(load(values, row * LANES) * grid) + PRIMES[0]
        high = product(y, digits[2]) + (product(y, digits[3]) << 32) + (product(y, digits[1]) >> 32)
        held = append_row(out, 0, row, width, held, high + half >> 64 - width)


@inline
def _round_narrow(ys: Residues, values: Floats, grid: float, width: int, out: Words) -> None:
    held, half = splat(0), 1 << 63 - width
    for row in range(ROWS):
        high, _ = _fraction(ys, row * LANES, 2)
        # The message may be too large for `whole`, so it is converted as a half and a remainder.
        m = load(values, row * LANES) * grid
        upper = rint(m * 0.5)
        message = (whole(upper) << 1) + whole(m - upper * 2.0)
        high = high + (message << 64 - _GRID) + half
        held = append_row(out, 0, row, width, held, high >> 64 - width)


@inline
def _round_wide(ys: Residues, values: Floats, grid: float, width: int, out: Words) -> None:
    first, rest = min(width, PLANE), max(width - PLANE, 0)
    held = others = splat(0)
    unit = 2.0 ** (48 - _FINER - width)
    half = (1 << 63 - width, 0) if width < 64 else (0, 1 << 95 - width)
    for row in range(ROWS):
        high, low = _fraction(ys, row * LANES, 3)
        m = rint(load(values, row * LANES) * grid) * unit  # in units of 2⁻⁴⁸
        low = low + whole((m - rint(m)) * 2.0**48) + (half[1] + 2**48)
        high = high + (whole(m) << 16) + (low >> 32) + (half[0] - 2**16)
        held = append_row(out, 0, row, first, held, high >> 64 - first)
        if rest:
            bits = ((high & 255) << 32 | low & LOW) >> 40 - rest
            others = append_row(out, first * N // 64, row, rest, others, bits)


@kernel
def _encrypt(
    a: Residues,
    operands: Residues,
    factors: Residues,
    both_tables: tuple[Residues, Residues],
    coins: Residues,
    values: Floats,
    grid: float,
    width: int,
    out: Words,
    hashed: Residues,
) -> None:
    ys, totals = np.empty(a.shape[1:], np.uint32), np.zeros(hashed.shape, np.uint64)
    for n in range(len(a)):
        own, target = coins[2 * _COIN_WORDS * n :], out[n * width * N // 64 :]
        _multiply(operands[n], factors, both_tables[1], ys)
        if len(ys) == 1:
            _add_noise(ys, own, 1)
            _round_single(ys, values[n], grid, width, target)
        elif len(ys) == 2:
            _add_noise(ys, own, 2)
            _round_narrow(ys, values[n], grid, width, target)
        else:
            _add_noise(ys, own, 3)
            _round_wide(ys, values[n], grid, width, target)
        add_hash(target, width, a[n], both_tables[0], ys, totals)
    reduce_into(totals, hashed)


@kernel
def _accumulate(words: Words, width: int, lower: int, totals: Words) -> None:
    """Add each number's `lower` bits to the second row of its total, and the rest to the first."""
    rest = max(width - PLANE, 0)
    for n in range(len(totals)):
        own, total = words[n * width * N // 64 :], totals[n]
        for row in range(ROWS):
            at, (top, bottom) = row * LANES, planes_of(own, row, width)
            store(total, at, load(total, at) + (top >> lower - rest))
            if lower:
                bits = (top << rest | bottom) & ((1 << lower) - 1)
                store(total, N + at, load(total, N + at) + bits)


@kernel
def _pack_totals(totals: Words, width: int, out: Words) -> None:
    first, rest = min(width, PLANE), max(width - PLANE, 0)
    for n in range(len(totals)):
        total, start = totals[n], n * width * N // 64
        held = others = splat(0)
        for row in range(ROWS):
            top = load(total, row * LANES)
            if rest:
                bottom = load(total, N + row * LANES)
                top, bits = top + (bottom >> rest), bottom & ((1 << rest) - 1)
                others = append_row(out, start + first * N // 64, row, rest, others, bits)
            held = append_row(out, start, row, first, held, top)


@inline
def _subtract(
    ys: Residues, sums: Words, width: int, sum_width: int, primes: int, out: Floats
) -> None:
    """The shifts take each sum modulo 2^w, and make it a fraction."""
    unit, rest = 2.0 ** (width - 64), max(sum_width - PLANE, 0)
    for row in range(ROWS):
        top, bottom = planes_of(sums, row, sum_width)
        high, low = _fraction(ys, row * LANES, primes)
        upper, lower = top << rest + 64 - width, splat(2**32)
        if primes == 3 and width > 64:
            upper, lower = upper + (bottom >> width - 64), lower + (bottom << 96 - width & LOW)
        elif primes == 3:
            upper = upper + (bottom << 64 - width)
        low = lower - low
        high = upper - high + (low >> 32) + (2**63 - 1)  # the offset makes it unsigned
        # Convert in three pieces, so that a small negative number loses no digits.
        x = (real(high >> 32) - 2.0**31) * 2.0**32 + real(high & LOW)
        store(out, row * LANES, (x + real(low & LOW) * 2.0**-32) * unit)


@kernel
def _decrypt(
    a: Residues,
    operands: Residues,
    factors: Residues,
    both_tables: tuple[Residues, Residues],
    sums: Words,
    width: int,
    sum_width: int,
    out: Floats,
    hashed: Residues,
) -> None:
    ys, totals = np.empty(a.shape[1:], np.uint32), np.zeros(hashed.shape, np.uint64)
    for n in range(len(a)):
        own = sums[n * sum_width * N // 64 :]
        _multiply(operands[n], factors, both_tables[1], ys)
        for k in range(len(ys)):  # an engine may leave y or y + p, whose fractions differ a little
            for i in range(k * STRIDE, k * STRIDE + N, LANES):
                store(ys, i, below(load(ys, i), PRIMES[k]))
        if len(ys) == 1:
            _subtract(ys, own, width, sum_width, 1, out[n])
        elif len(ys) == 2:
            _subtract(ys, own, width, sum_width, 2, out[n])
        else:
            _subtract(ys, own, width, sum_width, 3, out[n])
        add_hash(own, sum_width, a[n], both_tables[0], ys, totals)
    reduce_into(totals, hashed)
