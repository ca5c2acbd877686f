"""Masks: constant tensors that noise would spoil, such as an attention mask of −inf and 0."""

import numpy as np

from secagg.weights.dtypes import Array
from secagg.weights.ranges import peak_of

_HUGE = 2.0**13  # above any trained weight, and below the 1e4 that many masks use


def is_mask(values: Array) -> bool:
    """Return whether the tensor has huge values, or consists of both zeros and ones."""
    low, high = float(values.min()), float(values.max())
    if (low, high) == (0, 1):
        return bool(((values == 0) | (values == 1)).all())
    return max(high, -low) >= _HUGE


def difference(values: Array, reference: Array) -> Array:
    """Overwrite `reference` with values - reference. The same infinity in both gives 0."""
    try:
        with np.errstate(invalid="raise", over="ignore"):
            np.subtract(values, reference, out=reference)
    except FloatingPointError:  # NumPy raises only after it has finished, with NaN for ∞ − ∞
        reference[np.isnan(reference) & np.isinf(values)] = 0
    return reference


def finite_peak(values: Array) -> float:
    peak = peak_of(values)
    return finite_peak(values[np.isfinite(values)]) if np.isinf(peak) else peak
