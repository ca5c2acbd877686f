"""A rule's coefficients as the whole weights, up to 255, that key holders accept."""

import numpy as np
from numpy.typing import NDArray

from secagg.ring.params import Floats
from secagg.protocol.choice import is_far, usual_norm

MOST_WEIGHT = 255  # a quarter of the noise's deviation, which hides one weight from another
_NEAR = 1e-6  # a ratio that is this close to a whole number is that number
Flags = NDArray[np.bool_] | bool


def _rounded(ratios: Floats, largest: int, nearest: Flags) -> NDArray[np.int64]:
    return np.floor(ratios * largest * (1 + 2 * _NEAR) + nearest / 2).astype(np.int64)


def _capped(coefficients: Floats, min_clients: int) -> Floats:
    """So that `min_clients` of them keep a positive weight."""
    capped: Floats = np.minimum(coefficients, MOST_WEIGHT * np.sort(coefficients)[-min_clients])
    return capped


def _is_mean(coefficients: Floats) -> bool:
    return bool(abs(coefficients.sum() - 1) < 1e-9)


def whole(
    coefficients: Floats, min_clients: int, nearest: Flags = False
) -> tuple[NDArray[np.int64], float]:
    """Weights, and the scale that makes coefficients of them. `min_clients` must be positive.

    Ratios that fit are kept. Others are rounded down, except where `nearest`.
    """
    capped = _capped(coefficients, min_clients)
    ratios = capped / capped.max()
    tries = np.arange(1, MOST_WEIGHT + 1)[:, None] * np.unique(ratios)
    exact = np.flatnonzero((np.abs(tries - np.rint(tries)) <= _NEAR * tries).all(axis=1))
    largest = exact[0] + 1 if len(exact) else MOST_WEIGHT
    weights = _rounded(ratios, int(largest), nearest)
    if _is_mean(coefficients):  # it stays one
        return weights, 1 / int(weights.sum())
    return weights, float(capped.max() / largest)


def applied(coefficients: Floats, norms: Floats, min_clients: int) -> Floats:
    """What a sum really weighs updates of these norms by. `whole` gives the same weights for these.

    A rule may stretch a tiny update, whose weight would round everyone else's to zero. So where
    rounding could move the sum far, the largest coefficients are capped as moves it least.
    """
    members = np.flatnonzero(coefficients)
    wanted, sizes = coefficients[members], norms[members]
    is_mean = _is_mean(wanted)
    nearest = is_mean & (sizes <= usual_norm(norms))  # no clipped update or outlier may grow again
    weights, scale = whole(wanted, min_clients, nearest)
    if is_far(weights.astype(np.float64) * scale, wanted, sizes):
        caps = np.unique(_capped(wanted, min_clients))[::-1, None]
        tries = _rounded(np.minimum(wanted, caps) / caps, MOST_WEIGHT, nearest)
        scales = 1 / tries.sum(axis=1, keepdims=True) if is_mean else caps / MOST_WEIGHT
        best = np.argmin(np.abs(tries * scales - wanted) @ sizes)
        weights, scale = tries[best], scales[best, 0]
    out = np.zeros(len(coefficients))
    out[members] = weights * scale
    return out
