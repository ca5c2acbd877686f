"""Lets a sum take float64's whole range, although a round's fixed point ends at 2^72.

A value travels as its digits in base 2^172, which are called limbs. The sums of limbs reveal the
carries between them. But a value from 1e-14 to 4e21 lies wholly in the middle limb, so for such
values they reveal the sum and nothing more.
"""

from collections.abc import Mapping

import numpy as np

from secagg.roles import SMALL_SUM
from secagg.weights.dtypes import Array

MOST_SPLIT = 2**16  # values. A larger sum has only the middle limb, or it would be slow to send
LARGEST = 2.0**72  # what the middle limb holds
SMALLEST = 1e-20  # below this, the middle limb alone is less precise than float64
# The fixed point has 120 bits after the point, but a round takes its last few for zero.
_FRACTION, _WIDTH = 100, 172
_LIMBS = 13  # for 2^-1074 to 2^1024


def count_for(size: int) -> int:
    return _LIMBS if size <= MOST_SPLIT else 1


def _shifts(count: int) -> list[int]:
    """Return each limb's power of two, highest first. The middle limb's is 0."""
    return [_WIDTH * (count // 2 - limb) for limb in range(count)]


def tensors(values: Array, count: int) -> dict[str, Array]:
    """Return what a site sends: `count` limbs of each value, in tensors that need no range."""
    rows, rest = np.empty((count, len(values))), values.copy()
    for row, shift in zip(rows[:-1], _shifts(count), strict=False):
        row[:] = np.ldexp(np.trunc(np.ldexp(rest, _FRACTION - shift)), -_FRACTION)
        rest -= np.ldexp(row, shift)
    rows[-1] = np.ldexp(rest, -_shifts(count)[-1])
    pieces = np.split(rows.ravel(), range(SMALL_SUM, rows.size, SMALL_SUM))
    return {f"values.{number:03}": piece for number, piece in enumerate(pieces)}


def joined(sums: Mapping[str, Array], count: int) -> Array:
    """Undo `tensors`. A total that is beyond float64's range is not finite."""
    rows = np.concatenate([sums[name] for name in sorted(sums)]).reshape(count, -1)
    total = np.zeros(rows.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for row, shift in zip(rows, _shifts(count), strict=True):
            total += np.ldexp(row, shift)
    return total
