"""Arithmetic modulo a 29-bit prime on eight lanes at once. None of it branches on a value."""

import numpy as np

from secagg.ring.compiler import inline
from secagg.ring.params import Residues
from secagg.ring.simd import Vector, bits_of, minimum, mul_high, narrow

LOW = 2**32 - 1
_ROUNDER = 1.5 * 2.0**52  # next to it, floats are the whole numbers
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))


def with_quotients(factors: Residues, moduli: Residues) -> Residues:
    """Factors [..., n] as [..., 2, n], each with the ⌊w·2³²/p⌋ that `times` needs."""
    quotients = (factors.astype(np.uint64) << np.uint64(32)) // moduli
    return np.ascontiguousarray(np.stack([factors, quotients], axis=-2), np.uint32)


@inline
def below(x: Vector, limit: int) -> Vector:
    """From [0, 2·limit) to [0, limit). A difference that wraps is the larger of the two."""
    return minimum(x, x - limit)


@inline
def times(x: Vector, factor: Vector, quotient: Vector, p: int) -> Vector:
    """Shoup's product of any 32-bit x and a fixed factor, in [0, 2p)."""
    return x * factor - mul_high(x, quotient) * p


@inline
def product(x: Vector, y: Vector) -> Vector:
    """The full product of the low halves of 64-bit lanes."""
    return (x & LOW) * (y & LOW)


@inline
def fold(x: Vector, p: int) -> Vector:
    """From 64-bit lanes to 32-bit ones below 5p. The low half is below 2³² < 8.01p."""
    factor = 2**32 - 8 * p  # 2³² modulo p
    high = times(narrow(x >> 32), factor, (factor << 32) // p, p)
    return high + below(below(narrow(x), 4 * p), 2 * p)


@inline
def reduced(x: Vector, p: int) -> Vector:
    """From [0, 8p) to [0, p)."""
    return below(below(below(x, 4 * p), 2 * p), p)


@inline
def whole(x: Vector) -> Vector:
    """Floats within ±2⁵¹, rounded, as 64-bit lanes in two's complement."""
    return bits_of(x + _ROUNDER) - _ROUNDER_BITS


@inline
def quotient_of(factor: Vector, p: int) -> Vector:
    """Shoup's quotient, at most 2 too low. That serves `times` if both sides are residues."""
    return (factor << 3) + mul_high(factor, ((2**32 - 8 * p) << 32) // p)
