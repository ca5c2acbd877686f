"""Arithmetic modulo a 29-bit prime p on vectors. No function here branches on a value."""

import numpy as np

from secagg.ring.compiler import inline
from secagg.ring.params import Residues
from secagg.ring.simd import Vector, bits_of, from_bits, minimum, mul_high, narrow

LOW = 2**32 - 1
_ROUNDER = 1.5 * 2.0**52  # floats of this size are 1 apart, so adding it rounds to an integer
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))


def with_quotients(factors: Residues, moduli: Residues) -> Residues:
    """Stack each factor w [..., n] with the ⌊w·2³²/p⌋ that `times` needs, as [..., 2, n]."""
    quotients = (factors.astype(np.uint64) << np.uint64(32)) // moduli
    return np.ascontiguousarray(np.stack([factors, quotients], axis=-2), np.uint32)


@inline
def below(x: Vector, limit: int) -> Vector:
    """Reduce x from [0, 2·limit) to [0, limit). If x - limit wraps, x is the smaller one."""
    return minimum(x, x - limit)


@inline
def times(x: Vector, factor: Vector, quotient: Vector, p: int) -> Vector:
    """Return x·factor modulo p, in [0, 2p), for any 32-bit x. This is Shoup's multiplication."""
    return x * factor - mul_high(x, quotient) * p


@inline
def product(x: Vector, y: Vector) -> Vector:
    """Return the 64-bit products of the low halves of 64-bit lanes."""
    return (x & LOW) * (y & LOW)


@inline
def fold(x: Vector, p: int) -> Vector:
    """Reduce 64-bit lanes modulo p to 32-bit lanes below 5p. This relies on 2³² < 8.01p."""
    factor = 2**32 - 8 * p  # 2³² modulo p
    high = times(narrow(x >> 32), factor, (factor << 32) // p, p)
    return high + below(below(narrow(x), 4 * p), 2 * p)


@inline
def reduced(x: Vector, p: int) -> Vector:
    """Reduce x from [0, 8p) to [0, p)."""
    return below(below(below(x, 4 * p), 2 * p), p)


@inline
def whole(x: Vector) -> Vector:
    """Round floats within ±2⁵¹ to integers, as 64-bit lanes in two's complement."""
    return bits_of(x + _ROUNDER) - _ROUNDER_BITS


@inline
def real(x: Vector) -> Vector:
    """Return 64-bit lanes below 2⁵¹ as floats. Without AVX-512, `to_float` is slower."""
    return from_bits(x + _ROUNDER_BITS) - _ROUNDER


@inline
def quotient_of(factor: Vector, p: int) -> Vector:
    """Return Shoup's quotient, at most 2 too low. `times` tolerates that if x is below p too."""
    return (factor << 3) + mul_high(factor, ((2**32 - 8 * p) << 32) // p)
