"""Masks: tensors of the reference that noise would spoil, such as attention's −inf and 0."""

import numpy as np

from secagg.weights.dtypes import Array
from secagg.weights.ranges import peak_of

_HUGE = 2.0**13  # no trained weight is this large, and a mask's −1e4 is


def is_mask(values: Array) -> bool:
    """Whether it has huge values, or is made of both zeros and ones."""
    low, high = float(values.min()), float(values.max())
    if (low, high) == (0, 1):
        return bool(((values == 0) | (values == 1)).all())
    return max(high, -low) >= _HUGE


def difference(values: Array, reference: Array) -> Array:
    """It takes the place of `reference`. An infinity that both have is no change."""
    try:
        with np.errstate(invalid="raise", over="ignore"):
            np.subtract(values, reference, out=reference)
    except FloatingPointError:  # NumPy has finished, with NaN for ∞ − ∞
        reference[np.isnan(reference) & np.isinf(values)] = 0
    return reference


def finite_peak(values: Array) -> float:
    peak = peak_of(values)
    return finite_peak(values[np.isfinite(values)]) if np.isinf(peak) else peak
