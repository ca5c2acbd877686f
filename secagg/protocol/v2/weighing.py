"""A rule's coefficients as the whole weights, up to 255, that key holders accept."""

import numpy as np
from numpy.typing import NDArray

from secagg.ckks.params import Floats

MOST_WEIGHT = 255  # a quarter of the noise's deviation, which hides one weight from another
_NEAR = 1e-6  # a ratio that is this close to a whole number is that number


def whole(coefficients: Floats, min_clients: int) -> tuple[NDArray[np.int64], float]:
    """Weights, and the scale that makes coefficients of them. `min_clients` must be positive.

    Ratios that fit are kept. Others are rounded down, so that no clipped update grows again.
    """
    capped = np.minimum(coefficients, MOST_WEIGHT * np.sort(coefficients)[-min_clients])
    ratios = capped / capped.max()
    tries = np.arange(1, MOST_WEIGHT + 1)[:, None] * np.unique(ratios)
    exact = np.flatnonzero((np.abs(tries - np.rint(tries)) <= _NEAR * tries).all(axis=1))
    largest = exact[0] + 1 if len(exact) else MOST_WEIGHT
    weights = np.floor(ratios * largest * (1 + 2 * _NEAR)).astype(np.int64)
    if abs(coefficients.sum() - 1) < 1e-9:  # a mean stays a mean
        return weights, 1 / int(weights.sum())
    return weights, float(capped.max() / largest)


def applied(coefficients: Floats, min_clients: int) -> Floats:
    """What a sum really weighs its updates by. `whole` gives the same weights for these."""
    weights, scale = whole(coefficients, min_clients)
    return weights.astype(np.float64) * scale
