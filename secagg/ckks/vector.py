"""A vector encrypted under a `Cipher`. Its arithmetic raises before a value can overflow."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Protocol, Self

import numpy as np

from secagg._util.binary import Bytes, Reader, pack, raw
from secagg.errors import RangeError
from secagg.ring import arithmetic, packing
from secagg.ring.params import MODULI, Residues

FRESH_BITS = 50  # a value at the cipher's bound is encoded as a coefficient of this many bits
MAX_GAIN = 2**35  # so that coefficients stay within 2⁸⁵, which is a quarter of the modulus
_RATIO_ERROR = Fraction(1, 2**25)  # the relative error of a ratio of units; below float32's
_UNITS = (1e-200, 1e200)


class Encrypted(Protocol):
    """The interface that `Weights` needs of an encrypted vector. Operations return a new vector."""

    @property
    def key_id(self) -> bytes: ...

    @property
    def cipher(self) -> Any:
        """A cipher that can encrypt under the same key, or None if the vector has none."""

    def with_cipher(self, cipher: Any) -> Self: ...

    def scaled(self, factor: float) -> Self: ...

    def plus(self, other: Self) -> Self: ...

    def chunks(self) -> list[Bytes]: ...


def _small_ratio(ratio: Fraction) -> Fraction:
    """Return the first convergent of the ratio's continued fraction that is close enough."""
    p, q, previous_p, previous_q, rest = 1, 0, 0, 1, ratio
    while True:
        term = math.floor(rest)
        p, q, previous_p, previous_q = term * p + previous_p, term * q + previous_q, p, q
        if abs(Fraction(p, q) - ratio) <= ratio * _RATIO_ERROR:
            return Fraction(p, q)
        rest = 1 / (rest - term)


def _spent() -> RangeError:
    return RangeError(
        "the modulus is spent: after so many sums of differently scaled terms, the result could "
        "overflow; use whole-number weights and divide once, or decrypt and encrypt again"
    )


@dataclass(frozen=True, eq=False, repr=False)
class Vector:
    """Ciphertexts whose coefficients, times `unit`, are the values.

    Each coefficient is a sum of fresh ones with integer multipliers, whose magnitudes add up to
    `gain`. So `gain` bounds both the coefficient's size and its noise, and it depends on no secret.
    """

    key_id: bytes
    ciphertexts: Residues
    unit: float
    gain: int = 1
    cipher: Any = None  # the cipher's public part, if it is known

    def __post_init__(self) -> None:
        if self.gain > MAX_GAIN or not _UNITS[0] <= abs(self.unit) <= _UNITS[1]:
            raise _spent()

    def with_cipher(self, cipher: Any) -> Self:
        return replace(self, cipher=cipher.public())

    def scaled(self, factor: float) -> Self:
        if factor == 0 or self.gain == 0:
            return replace(self, ciphertexts=np.zeros_like(self.ciphertexts), gain=0)
        return replace(self, unit=self.unit * factor)

    def plus(self, other: Self) -> Self:
        if self.gain == 0 or other.gain == 0:
            return self if self.gain else other
        fine, coarse = sorted((self, other), key=lambda vector: abs(vector.unit))
        ratio = Fraction(coarse.unit) / Fraction(fine.unit)
        near = _small_ratio(abs(ratio))
        a, b = near.denominator, near.numerator
        gain = a * fine.gain + b * coarse.gain
        total = arithmetic.combine(fine.ciphertexts, coarse.ciphertexts, a, b if ratio > 0 else -b)
        cipher = self.cipher or other.cipher
        return replace(self, ciphertexts=total, unit=fine.unit / a, gain=gain, cipher=cipher)

    def chunks(self) -> list[Bytes]:
        return [
            pack("32sdQ", self.key_id, self.unit, self.gain),
            raw(packing.pack(self.ciphertexts)),
        ]

    @classmethod
    def read(cls, reader: Reader, count: int) -> Self:
        key_id, unit, gain = reader.unpack("32sdQ")
        try:
            return cls(key_id, packing.read(reader, count, MODULI), unit, gain)
        except RangeError:
            raise reader.malformed("its scale is out of range") from None
