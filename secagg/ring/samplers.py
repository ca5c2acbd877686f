"""A round's samplers: uniform polynomials (spec §1), and a fast rounded Gaussian (spec §4)."""

import math

import numpy as np

from secagg.ring.compiler import inline, kernel
from secagg.ring.params import PRIME_BITS, PRIMES, Floats, N, Residues, Words
from secagg.ring.randomness import Stream
from secagg.ring.simd import (
    LANES,
    Vector,
    bits_of,
    from_bits,
    load,
    rint,
    sqrt,
    store,
    to_float,
    total,
    widen,
)

# A uniform polynomial is drawn with 32 spare values, and uses 1.75 of them on average. It keeps
# that length in memory, because a power of two would map all polynomials to one cache set.
STRIDE = N + 32
_MASK = 2**PRIME_BITS - 1
_RUN = 128  # how many values are checked at a time for one that is not below its prime

_LOG = tuple(2 / (2 * i + 1) for i in reversed(range(10)))  # ln m = 2·atanh((m - 1)/(m + 1))
_SINE = tuple((-1) ** i / math.factorial(2 * i + 1) for i in reversed(range(8)))
_COSINE = tuple((-1) ** i / math.factorial(2 * i) for i in reversed(range(9)))
_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))
_LN2 = math.log(2)


@kernel
def _reject(polynomials: Residues) -> None:
    primes = polynomials.shape[1]
    for n in range(len(polynomials) * primes):
        a, p, spare = polynomials[n // primes, n % primes], PRIMES[n % primes], N
        for start in range(0, N, _RUN):
            over = load(a, start) & 0
            for i in range(start, start + _RUN, LANES):
                x = load(a, i) & _MASK
                store(a, i, x)
                over = over | (x + (_MASK + 1 - p))
            if total(widen(over >> PRIME_BITS)):
                for i in range(start, start + _RUN):
                    while a[i] >= p:  # the spares run out with probability 2⁻⁹⁸
                        a[i] = a[spare] & _MASK if spare < STRIDE else 0
                        spare += 1


class Uniform:
    """The endless sequence U(seed, primes) of uniform polynomials, starting at number `first`."""

    def __init__(self, seed: bytes, primes: int, first: int = 0) -> None:
        self._primes = primes
        self._stream = Stream(seed, first * primes * STRIDE // 2)

    def take(self, count: int) -> Residues:
        """Return the next polynomials as [count, prime, STRIDE]. Ignore the values after N."""
        words = self._stream.words(count * self._primes * STRIDE // 2)
        polynomials = words.view(np.uint32).reshape(count, self._primes, STRIDE)
        _reject(polynomials)
        return polynomials


def uniform(seed: bytes, count: int, primes: int) -> Residues:
    """Return the first `count` polynomials of U(seed, primes), as [count, prime, N]."""
    return np.ascontiguousarray(Uniform(seed, primes).take(count)[..., :N])


@inline
def _series(x: Vector, terms: tuple[float, ...]) -> Vector:
    y = x * terms[0] + terms[1]
    for i in range(2, len(terms)):
        y = y * x + terms[i]
    return y


@kernel
def _normal(words: Words, deviation: float, out: Floats) -> None:
    """Apply the Box-Muller method. Series replace log, sin and cos, whose library code branches."""
    half = len(out) // 2
    for i in range(0, half, LANES):
        bits = bits_of(to_float((load(words, i) >> 11) + 1))
        exponent = (bits - _ROOT_HALF) >> 52
        m = from_bits(bits - (exponent << 52))  # within a factor of √2 of 1
        z = (m - 1.0) / (m + 1.0)
        store(out, i, (to_float(exponent) - 53.0) * _LN2 + z * _series(z * z, _LOG))
    for i in range(0, half, LANES):
        radius = sqrt(load(out, i) * -2.0) * deviation
        quarter = (to_float(load(words, half + i) >> 11) * 2.0**-53 - 0.5) * (math.pi / 2)
        square = quarter * quarter
        sine, cosine = quarter * _series(square, _SINE), _series(square, _COSINE)
        for _ in range(2):
            sine, cosine = sine * cosine * 2.0, (cosine - sine) * (cosine + sine)
        store(out, i, rint(radius * cosine))
        store(out, half + i, rint(radius * sine))


def normal(stream: Stream, count: int, deviation: float) -> Floats:
    """Return rounded normal samples. The 53-bit uniforms cut the tails at 8.57 deviations."""
    out = np.empty(count + -count % (2 * LANES))
    _normal(stream.words(len(out)), float(deviation), out)
    return out[:count]
