"""A linear round's ciphertexts, which are the top bits of b = a·s + e + m (spec §4).

Each number is a fraction of the modulus, taken modulo 1, in fixed point: `high` counts units of
2⁻⁶⁴ and wraps, and `low` counts units of 2⁻⁹⁶. By the Chinese remainder theorem, the fraction of x
is Σ y/p over the primes, where y = x·(Q/p)⁻¹ mod p.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import LOW, below, product, times, whole
from secagg.ring.ntt import inverse_lazy, tables
from secagg.ring.packing import ROWS, append_row, row_of, words_for
from secagg.ring.params import PRIMES, Floats, N, Residues, Words
from secagg.ring.randomness import Stream
from secagg.ring.samplers import STRIDE, Uniform
from secagg.ring.simd import LANES, Vector, load, popcount, rint, splat, store, to_float, widen
from secagg.ring.symmetric import Key, Multiplier

MOST_BITS = 74  # the largest width for three primes: it keeps e below 21/2¹³ of a step
TWO_PRIMES = 45  # the largest width for two primes, by the same bound
_ONE_PRIME = 20  # the largest for one, at which e adds up to 0.04 of a step
_FINER = 8  # bits by which the message's grid is finer than a step, with three primes
_GRID = 53  # with two primes, the message is a multiple of 2⁻⁵³ of the modulus
_PLANE = 56  # a coefficient's top 56 bits are packed first, and any others after them
_COIN_WORDS = 3 * N // 4  # random words a ciphertext: 48 bits a coefficient, of which e uses 42

# Indexed by the number of primes and then by the prime: (Q/p)⁻¹ mod p, and its Shoup quotient.
_COFACTORS = tuple(
    tuple(pow(math.prod(q for q in PRIMES[:n] if q != p), -1, p) for p in PRIMES) for n in range(4)
)
_QUOTIENTS = tuple(
    tuple((c << 32) // p for c, p in zip(cs, PRIMES, strict=True)) for cs in _COFACTORS
)
_RECIPROCALS = tuple(tuple(2**128 // p >> 32 * i & LOW for i in range(4)) for p in PRIMES)


@dataclass(frozen=True)
class Rounded:
    """The format that sends w = `width` bits of each coefficient. A *step* is Q/2^w."""

    width: int
    fewest_primes: int = 1

    @property
    def primes(self) -> int:
        return max(self.fewest_primes, 1 + (self.width > _ONE_PRIME) + (self.width > TWO_PRIMES))

    @property
    def rounding(self) -> float:
        """The steps of error that each client adds: half of one, e, and the message's grid."""
        return 0.505 if self.primes > 1 else 0.501 + 21 * 2**self.width / PRIMES[0]

    @property
    def words(self) -> int:
        """The size of one ciphertext, in 64-bit words."""
        return words_for(self.width)

    def key(self, residues: Residues, multiplier: Multiplier | None = None) -> Key:
        """Return the key under this format's primes, of which `residues` may have more.

        It is scaled by (Q/p)⁻¹, and by the N⁻¹ that `inverse_lazy` leaves out.
        """
        pairs = zip(_COFACTORS[self.primes], PRIMES, strict=True)
        scales = [c * pow(N, -1, p) % p for c, p in pairs]
        return Key(residues[..., : self.primes, :], multiplier, scales)

    def encrypt(
        self, key: Key, public: Uniform, coins: Stream, values: Floats, scale: float, out: Words
    ) -> None:
        """Encrypt rows of N `values` into `out`. values·scale is in steps, and within ±Q/2."""
        count = len(values)
        if values.shape[1] != N or out.size != count * self.words or key.primes != self.primes:
            raise ValueError("the ciphertexts have the wrong shape")
        noise = coins.words(count * _COIN_WORDS).view(np.uint32)
        a = key.operands(public, count)
        steps = 2.0**self.width
        grid = scale * (PRIMES[0] / steps, 2**_GRID / steps, 2.0**_FINER)[self.primes - 1]
        _encrypt(a, key.factors, tables()[1], noise, values, grid, self.width, out)

    def add(self, uploads: Iterable[Words], count: int) -> Words:
        """Return the sum of several clients' `count` ciphertexts, as [count, (high, low), N].

        Every bit string of the right length is a valid ciphertext, so only the length is checked.
        """
        totals = np.zeros((count, 1 + (self.width > _PLANE), N), np.uint64)
        for words in uploads:
            if words.size != count * self.words:
                raise ValueError("an upload has the wrong size")
            _accumulate(words, self.width, totals)
        return totals

    def decrypt(self, key: Key, public: Uniform, totals: Words) -> Floats:
        """Return Σb - a·Σs in steps, nearest zero, as [count, N] (spec §7)."""
        a, out = key.operands(public, len(totals)), np.empty((len(totals), N))
        _decrypt(a, key.factors, tables()[1], totals, self.width, out)
        return out


@inline
def _multiply(a: Residues, factors: Residues, table: Residues) -> None:
    """Replace one polynomial a [prime, STRIDE] by the y values of a·s, each below 2p."""
    for k in range(len(a)):
        y, p, s = a[k], PRIMES[k], factors[k]
        for i in range(0, N, LANES):
            store(y, i, times(load(y, i), load(s, i), load(s, N + i), p))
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
    first, rest = min(width, _PLANE), max(width - _PLANE, 0)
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
    factors: Residues,
    table: Residues,
    coins: Residues,
    values: Floats,
    grid: float,
    width: int,
    out: Words,
) -> None:
    for n in range(len(a)):
        ys, own, target = a[n], coins[2 * _COIN_WORDS * n :], out[n * width * N // 64 :]
        _multiply(ys, factors, table)
        if len(ys) == 1:
            _add_noise(ys, own, 1)
            _round_single(ys, values[n], grid, width, target)
        elif len(ys) == 2:
            _add_noise(ys, own, 2)
            _round_narrow(ys, values[n], grid, width, target)
        else:
            _add_noise(ys, own, 3)
            _round_wide(ys, values[n], grid, width, target)


@kernel
def _accumulate(words: Words, width: int, totals: Words) -> None:
    first, rest = min(width, _PLANE), max(width - _PLANE, 0)
    for n in range(len(totals)):
        start, total = n * width * N // 64, totals[n]
        for row in range(ROWS):
            at = row * LANES
            store(total, at, load(total, at) + (row_of(words, start, row, first) << 64 - first))
        for row in range(ROWS if rest else 0):
            at, bits = N + row * LANES, row_of(words, start + first * N // 64, row, rest)
            store(total, at, load(total, at) + (bits << 40 - rest))


@inline
def _subtract(ys: Residues, total: Words, width: int, primes: int, out: Floats) -> None:
    unit = 2.0 ** (width - 64)
    for at in range(0, N, LANES):
        high, low = _fraction(ys, at, primes)
        low = (load(total, N + at) if len(total) > 1 else splat(0)) + 2**32 - low
        high = load(total, at) - high + (low >> 32) + (2**63 - 1)  # the offset makes it unsigned
        # Convert in three pieces, so that a small negative number loses no digits.
        x = (to_float(high >> 32) - 2.0**31) * 2.0**32 + to_float(high & LOW)
        store(out, at, (x + to_float(low & LOW) * 2.0**-32) * unit)


@kernel
def _decrypt(
    a: Residues, factors: Residues, table: Residues, totals: Words, width: int, out: Floats
) -> None:
    for n in range(len(a)):
        _multiply(a[n], factors, table)
        if a.shape[1] == 1:
            _subtract(a[n], totals[n], width, 1, out[n])
        elif a.shape[1] == 2:
            _subtract(a[n], totals[n], width, 2, out[n])
        else:
            _subtract(a[n], totals[n], width, 3, out[n])
