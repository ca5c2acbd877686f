"""Turns a rule's coefficients into the whole weights that key holders accept (spec §7)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from secagg.protocol.cohort import UNEVENNESS
from secagg.ring.params import Floats

MOST_WEIGHT = 255  # a quarter of the deviation of e, so that e hides one weight from another
_TOP = 254  # a rounded sum's largest weight. It is even, so that half of it is not rounded down
FAR = 0.02  # of a sum's terms. A round warns if whole weights move the sum by more
_NEAR = 1e-6  # a ratio that is this close to a whole number is that number
Flags = NDArray[np.bool_] | bool


class Weighing(NamedTuple):
    """One sum of a robust round: whole weights W, and the scale that makes them coefficients."""

    weights: NDArray[np.int64]
    scale: float

    @property
    def coefficients(self) -> Floats:
        return self.weights.astype(np.float64) * self.scale


def usual_norm(norms: Floats) -> float:
    """Return the norm above which an update counts as an outlier."""
    return 2 * float(np.median(norms))


def is_far(applied: Floats, wanted: Floats, norms: Floats) -> bool:
    """Return whether `applied` coefficients may move a sum far from the `wanted` one."""
    return bool(np.any(np.abs(applied - wanted) @ norms > FAR * (wanted @ norms)))


def _rounded(ratios: Floats, largest: int, nearest: Flags) -> NDArray[np.int64]:
    return np.floor(ratios * largest * (1 + 2 * _NEAR) + nearest / 2).astype(np.int64)


def capped(coefficients: Floats, min_clients: int) -> Floats:
    """Cap the largest coefficients, as [S5] asks."""
    cut: Floats = np.minimum(coefficients, UNEVENNESS * np.sort(coefficients)[-min_clients])
    return cut


def evened(coefficients: Floats, norms: Floats, outliers: Flags, min_clients: int) -> Floats | None:
    """Cap the largest coefficients, and raise the others until they make up for that.

    An outlier's is never raised, so if too few others count, this returns None. A mean stays a
    mean. Any other sum gets back its total, or the length of its terms if that comes first.
    """
    if np.array_equal(capped(coefficients, min_clients), coefficients):
        return coefficients
    is_mean = _is_mean(coefficients)

    def raised(exponent: float) -> tuple[Floats, float]:
        row = capped(coefficients * np.where(outliers, 1, 2.0**exponent), min_clients)
        length = 0 if is_mean else (row @ norms) / (coefficients @ norms or 1)
        return row, max(float(row.sum() / coefficients.sum()), float(length))

    low, high = 0.0, 48.0  # the coefficients are multiples of 2^-40, and at most 64
    if raised(high)[1] < 1:
        return None
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if raised(middle)[1] < 1 else (low, middle)
    return raised(high)[0]


def _is_mean(coefficients: Floats) -> bool:
    return bool(abs(coefficients.sum() - 1) < 1e-9)


def whole(coefficients: Floats, min_clients: int, nearest: Flags = False) -> Weighing:
    """Return whole weights, and the scale that turns them back into coefficients.

    At least `min_clients` coefficients must be positive. Their ratios are kept exactly if small
    whole numbers have them. Otherwise they are rounded down, or to the nearest where `nearest`.
    """
    even = capped(coefficients, min_clients)
    ratios = even / even.max()
    tries = np.arange(1, MOST_WEIGHT + 1)[:, None] * np.unique(ratios)
    exact = np.flatnonzero((np.abs(tries - np.rint(tries)) <= _NEAR * tries).all(axis=1))
    largest = exact[0] + 1 if len(exact) else _TOP
    weights = _rounded(ratios, int(largest), nearest)
    if _is_mean(coefficients):  # a mean stays a mean
        return Weighing(weights, 1 / int(weights.sum()))
    return Weighing(weights, float(even.max() / largest))


def applied(coefficients: Floats, norms: Floats, min_clients: int) -> Floats:
    """Return the coefficients that a sum really applies, which `whole` represents exactly.

    A rule may stretch a tiny update so much that all other weights would round to zero. So if
    rounding could move the sum far, this caps the largest coefficients where it moves the least.
    """
    members = np.flatnonzero(coefficients)
    wanted, sizes = coefficients[members], norms[members]
    is_mean = _is_mean(wanted)
    nearest = is_mean & (sizes <= usual_norm(norms))  # no clipped update or outlier may grow again
    weights, scale = whole(wanted, min_clients, nearest)
    if is_far(weights.astype(np.float64) * scale, wanted, sizes):
        caps = np.unique(capped(wanted, min_clients))[::-1, None]
        tries = _rounded(np.minimum(wanted, caps) / caps, _TOP, nearest)
        scales = 1 / tries.sum(axis=1, keepdims=True) if is_mean else caps / _TOP
        best = np.argmin(np.abs(tries * scales - wanted) @ sizes)
        weights, scale = tries[best], scales[best, 0]
    out = np.zeros(len(coefficients))
    out[members] = weights * scale
    return out
