"""A plain round's ciphertexts: two primes, low bits dropped, and a sum that decodes exactly.

A whole number m travels as the coefficient Δ·m. All noise, that of the dropped bits included,
stays below Δ/2, so rounding removes it. protocols/numerics.md derives the budget.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg.ckks import ntt, ring
from secagg.ckks.compiler import kernel
from secagg.ckks.engines import Engine
from secagg.ckks.modular import below, fold, product, reduced, times
from secagg.ckks.packing import ROWS, append_row, row_of, words_for
from secagg.ckks.params import PRIMES, Floats, N, Residues, Words, ciphertexts_for, padded
from secagg.ckks.simd import LANES, load, splat, store, widen

_P0, _P1 = PRIMES[:2]
_Q = _P0 * _P1
_BITS = _Q.bit_length()
_INVERSE = pow(_P0, -1, _P1)
_QUOTIENT = (_INVERSE << 32) // _P1

_LEVELS = 2**25  # steps from zero to the bound, for each client
_SIGMAS = 10  # a coefficient decodes wrongly with probability below 2⁻⁷¹
_FLOAT_SLACK = 128  # what 58-bit numbers can lose as floats, on the way in and on the way out
_STRAY = 0.45  # of a step, which is over 8.9 deviations. A tenth of all garbage lies further out
_FRESH_VARIANCE = 300**2  # a generous bound, for any key

# A wide value travels as its remainders by these, so their sums tell its sum and nothing more.
# Digits would also tell the carries.
_WIDE_MODULI = (2**26 - 1, 2**26 - 3, 2**26 - 5)
WIDE_COEFFICIENTS = len(_WIDE_MODULI)
WIDE_LIMIT = 2.0**76


def _spare_variance(clients: int, levels: int) -> int:
    """The variance that each client may add by dropping bits."""
    margin = max(_spacing(clients, levels) // 2 - _FLOAT_SLACK, 0)
    return margin**2 // (_SIGMAS**2 * clients) - _FRESH_VARIANCE


def _spacing(clients: int, levels: int) -> int:
    return _Q // (2 * (levels + clients) + 1)


def _nearest(steps: Floats) -> Floats:
    """Whole numbers, with NaN for any that noise alone cannot have left so far away."""
    whole = np.rint(steps)
    whole[np.abs(steps - whole) > _STRAY] = np.nan
    return whole


def _log4(number: int) -> int:
    return (number.bit_length() - 1) // 2


@dataclass(frozen=True)
class Compact:
    """The format for sums of whole numbers that stay within ±`levels`, rounding aside."""

    levels: int
    spacing: int
    dropped: tuple[int, int]

    @classmethod
    def for_job(cls, clients: int, headroom: int = 1) -> Self:
        """`headroom` asks for that many times finer steps, and gets them as far as they fit."""
        while _spare_variance(clients, levels := clients * headroom * _LEVELS) < N:
            headroom //= 2
        spare = _spare_variance(clients, levels)
        # Dropping d bits adds a variance of 4^d / 12. In c1, the secret key multiplies that by N
        # at most.
        first = _log4(6 * spare)
        second = _log4((12 * spare - 4**first) // N)
        return cls(levels, _spacing(clients, levels), (first, second))

    @property
    def words(self) -> int:
        """The size of one ciphertext."""
        return sum(words_for(_BITS - bits) for bits in self.dropped)

    def encode(self, values: Floats, scale: float) -> NDArray[np.int64]:
        offsets = np.empty((ciphertexts_for(len(values)), N), np.int64)
        _quantise(values, scale, self.spacing, offsets.reshape(-1))
        return offsets

    def decode(self, phases: Floats) -> Floats:
        """NaN stands for garbage, here and in `decode_wide`."""
        return _nearest(phases.reshape(-1) / self.spacing)

    @staticmethod
    def encode_wide(values: Floats, scale: float) -> NDArray[np.int64]:
        moduli = np.array(_WIDE_MODULI, float)
        remainders = np.fmod(np.rint(values * scale)[:, None], moduli)
        remainders -= np.rint(remainders / moduli) * moduli
        return np.rint(padded(remainders * (_Q / moduli))).astype(np.int64)

    @staticmethod
    def decode_wide(phases: Floats, count: int) -> Floats:
        moduli = np.array(_WIDE_MODULI, float)
        fractions = phases.reshape(-1)[: count * len(moduli)].reshape(count, -1) / _Q
        if np.isnan(nearest := _nearest(fractions * moduli)).any():
            return np.full(count, np.nan)
        remainders = np.mod(nearest, moduli).astype(np.uint32)
        return ring.lift(remainders.T[None], _WIDE_MODULI).reshape(-1)

    def encrypt(self, engine: Engine, offsets: NDArray[np.int64]) -> Words:
        """One packed ciphertext for each row of encoded `offsets`."""
        out = np.empty(len(offsets) * self.words, np.uint64)
        _finish(engine.zeros(len(offsets)), offsets, self.dropped, out)
        return out

    def add(self, uploads: Iterable[Words], count: int) -> Residues:
        """The sum of several clients' `count` packed ciphertexts, transformed for SEAL.

        Every bit string of the right length is a ciphertext, so there is nothing else to check.
        """
        totals = np.zeros((count, 2, N), np.uint64)
        for words in uploads:
            if words.size != count * self.words:
                raise ValueError("an upload has the wrong size")
            _accumulate(words, self.dropped, totals)
        out = np.empty((count, 2, 2, N), np.uint32)
        _split(totals, out)
        return ntt.forward(out)


@kernel
def _quantise(values: Floats, scale: float, spacing: int, out: NDArray[np.int64]) -> None:
    for i in range(len(values)):
        out[i] = np.int64(np.rint(values[i] * scale)) * spacing
    out[len(values) :] = 0


@kernel
def _finish(
    zeros: Residues, offsets: NDArray[np.int64], dropped: tuple[int, int], out: Words
) -> None:
    start = 0
    for row in range(len(zeros)):
        for j in range(2):
            pair, bits, held = zeros[row, j], dropped[j], splat(0)
            for r in range(ROWS):
                low, high = load(pair, r * LANES), load(pair, N + r * LANES)
                digit = below(times(high + _P1 - low, _INVERSE, _QUOTIENT, _P1), _P1)
                x = product(widen(digit), _P0) + widen(low)  # the residue modulo both primes
                if j == 0:
                    x = below(below(x + load(offsets, row * N + r * LANES) + _Q, 2 * _Q), _Q)
                if bits:  # halves go to even: a bias would add up over the clients
                    x = (x + ((1 << bits - 1) - 1) + (x >> bits & 1)) >> bits
                held = append_row(out, start, r, _BITS - bits, held, x)
            start += (_BITS - bits) * N // 64


@kernel
def _accumulate(words: Words, dropped: tuple[int, int], totals: Words) -> None:
    start = 0
    for n in range(2 * len(totals)):
        bits = dropped[n % 2]
        for r in range(ROWS):
            at = n * N + r * LANES
            x = load(totals, at) + (row_of(words, start, r, _BITS - bits) << bits)
            store(totals, at, below(x, 2 * _Q))  # stays below 2Q, as each term is below 2⁵⁸ < 2Q
        start += (_BITS - bits) * N // 64


@kernel
def _split(totals: Words, out: Residues) -> None:
    for n in range(2 * len(totals)):
        for k in range(2):
            for i in range(0, N, LANES):
                x = fold(load(totals, n * N + i), PRIMES[k])
                store(out, (2 * n + k) * N + i, reduced(x, PRIMES[k]))
