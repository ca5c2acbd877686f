"""Numbers in fixed point, which travel as their remainders by several moduli (spec §4).

The sums of the remainders reveal the sum and nothing more, whereas sums of digits would also reveal
the carries.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from secagg.encoding.linear import FixedPoint
from secagg.protocol.sizes import log2_up
from secagg.ring import arithmetic, randomness
from secagg.ring.params import Floats

MODULUS_BITS = 26
_MODULI = tuple(2**MODULUS_BITS - gap for gap in (1, 3, 5, 9, 11, 15, 17, 21, 23, 27))  # coprime


@cache
def _powers() -> NDArray[np.int64]:
    return np.array([[pow(2, shift, modulus) for modulus in _MODULI] for shift in range(256)])


def _parts(numbers: Floats) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return m and s, such that each of these whole numbers is m·2^s."""
    shifts = np.maximum(np.frexp(numbers)[1] - 53, 0)
    return np.ldexp(numbers, -shifts).astype(np.int64), shifts


def _random_bits(count: int, bits: NDArray[np.int32] | int) -> NDArray[np.int64]:
    return (randomness.words(count) >> np.uint64(1)).view(np.int64) >> 63 - bits


class Remainders:
    def __init__(self, point: FixedPoint, total: int) -> None:
        """The moduli hold a sum with this `total` of sample counts, a sign, and a bit to spare."""
        self._fraction, bits = point.fraction, point.whole + point.fraction + log2_up(total) + 2
        self.spread = -(-bits // MODULUS_BITS)
        self._moduli = np.array(_MODULI[: self.spread])

    def of(self, values: Floats, degree: int, dithers: bool) -> Floats:
        """Return degree·values' remainders, nearest zero, as fractions of the moduli.

        A term is a multiple of its sample count and of its value's last bit, and an exact sum would
        show whose it is by that. So a client that `dithers` fills in the numbers between.
        """
        mantissas, shifts = _parts(np.rint(values * 2.0**self._fraction))
        moduli, powers = self._moduli, _powers()[:, : self.spread]
        terms = mantissas[:, None] % moduli * (degree % moduli)
        low = np.zeros_like(terms)
        if dithers:
            is_sent = (values != 0)[:, None]
            above = _random_bits(len(values), 63) % degree - degree // 2
            terms += is_sent * above[:, None]
            for at in range(0, int(shifts.max(initial=0)), 63):
                bits = _random_bits(len(values), np.clip(shifts - at, 0, 63))
                low += bits[:, None] % moduli * powers[at]
        fractions: Floats = (terms % moduli * powers[shifts] + low) % moduli / moduli
        fractions -= np.rint(fractions)
        return fractions

    def sums(self, fractions: Floats, noise: float) -> Floats | None:
        """Rebuild sums from fractions that are off by up to `noise`. Return None for garbage."""
        remainders = fractions.reshape(-1, self.spread) * self._moduli
        nearest = np.rint(remainders)
        if np.abs(remainders - nearest).max() > noise * 2**MODULUS_BITS + 2.0**-12:  # [D2]
            return None
        # A lift is off by a few last places, which would turn 7 into 6.999999999999999. So what it
        # has left over is lifted too.
        whole = nearest.astype(np.int64)
        rough = self._lifted(whole)
        mantissas, shifts = _parts(rough)
        rest = whole - mantissas[:, None] % self._moduli * _powers()[shifts, : self.spread]
        return (rough + self._lifted(rest)) * 2.0**-self._fraction

    def _lifted(self, remainders: NDArray[np.int64]) -> Floats:
        rows = (remainders % self._moduli).astype(np.uint32).T[None]
        return arithmetic.lift(rows, _MODULI).reshape(-1)
