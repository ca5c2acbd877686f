"""Passes over a tensor's floats: from an update to its changes, and from changes to a result.

`values` and `base` have one dtype, float32 or float64. An empty `base` stands for zeros. A peak is
taken over the floats' bits, which vectorises and puts NaN above infinity.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from secagg.ring.compiler import inline, kernel
from secagg.ring.params import Floats

Reals = NDArray[Any]
_MAGNITUDE, _EXPONENT = 2**63 - 1, 2**63 - 2**52  # masks of a float64's bits
FLOAT_ERROR = 2.0**-50  # what float64 loses on the way to a mean and back, relative to the terms


@inline
def _size(x: float) -> Any:
    return np.float64(x).view(np.int64) & _MAGNITUDE


@inline
def _float(bits: Any) -> Any:
    return np.int64(bits).view(np.float64)


@inline
def _change(values: Reals, base: Reals, i: int) -> Any:
    """The same infinity in both is no change."""
    value, old = np.float64(values[i]), np.float64(base[i]) if len(base) else 0.0
    return 0.0 if value == old else value - old


@kernel
def peaks(values: Reals, base: Reals) -> tuple[float, float]:
    """Return the largest change, and the largest magnitude of a value that has changed."""
    change = magnitude = np.int64(0)
    for i in range(len(values)):
        size = _size(_change(values, base, i))
        change = max(change, size)
        magnitude = max(magnitude, _size(values[i]) if size else np.int64(0))
    return _float(change), _float(magnitude)


@kernel
def changes(values: Reals, base: Reals, limit: float, scale: float, out: Floats) -> float:
    """Write each change, cut to ±`limit` and times `scale`. Return the largest before the cut."""
    peak = np.int64(0)
    for i in range(len(values)):
        change = _change(values, base, i)
        peak = max(peak, _size(change))
        out[i] = min(max(change, -limit), limit) * scale
    return float(_float(peak))


@kernel
def add_blur(
    values: Reals,
    base: Reals,
    coins: NDArray[np.int64],
    spacing: tuple[float, float],
    limit: float,
    scale: float,
    out: Floats,
) -> None:
    """Add up to half a last place to each of the `changes` in `out` that is not zero or cut.

    `spacing` has the dtype's epsilon and its least last place. A float's last place is the distance
    to its neighbour toward zero, and a float zero has none, so no value changes its sign. The
    noise has all of float64's bits, since a sum would show a coarser grid times each sample count.
    """
    epsilon, least = spacing
    for i in range(len(values)):
        size = _size(values[i])
        place = max(_float(max(size - 1, 0) & _EXPONENT) * epsilon, least)
        is_blurred = (0 < abs(_change(values, base, i)) <= limit) & ((size != 0) | (epsilon == 0))
        noise = ((coins[i] >> 11) + 0.5) * 2.0**-53 * place * scale if is_blurred else 0.0
        out[i] = min(max(out[i] + noise, -limit * scale), limit * scale)


@kernel
def restore(
    moves: Floats, scale: float, base: Reals, noise: float, span: tuple[float, float], out: Reals
) -> float:
    """Write base + moves·scale, within `span`. Return the largest magnitude of a moved value.

    A change within `noise` of zero is none, and otherwise a value within it of zero is zero. A
    negative `noise` turns that off. An infinity in `base` stays as it is.
    """
    peak, (low, high) = np.int64(0), span
    slack = FLOAT_ERROR if noise >= 0 else 0.0
    for i in range(len(moves)):
        change, old = moves[i] * scale, np.float64(base[i]) if len(base) else 0.0
        value = old + change
        value = 0.0 if abs(value) <= noise + slack * abs(old) else min(max(value, low), high)
        stays = (abs(change) <= max(noise, 0.0)) | (abs(old) == np.inf)
        out[i] = old if stays else value
        peak = max(peak, np.int64(0) if stays else _size(value))
    return float(_float(peak))
