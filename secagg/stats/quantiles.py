"""Approximate quartiles, from counts of the records in bins around them."""

import math

import numpy as np

from secagg.stats import bins
from secagg.stats.pool import Array, Pool

QUARTILES = {"25%": 0.25, "50%": 0.5, "75%": 0.75}
_REACH = 2.5  # by Cantelli's inequality, the quartiles lie within √3 deviations of the mean
_RESOLUTION = 200  # a bin is fine enough once it has no more than one record in this many


def quartiles(
    pool: Pool, samples: list[list[Array]], sizes: Array, means: Array, deviations: Array
) -> Array:
    """Return each sample's quartiles, with NaN where too few records lie beyond one."""
    result = np.full((len(sizes), len(QUARTILES)), np.nan)
    wanted = np.outer(sizes, [min(q, 1 - q) for q in QUARTILES.values()]) >= pool.min_cell
    result[deviations == 0] = means[deviations == 0, None]
    chosen = np.flatnonzero(wanted.any(axis=1) & (deviations > 0))
    if len(chosen):
        ordered = [[np.sort(part[i]) for i in chosen] for part in samples]
        ranks = np.outer(sizes - 1, list(QUARTILES.values()))
        ranks = np.where(wanted, ranks, ranks[:, 1:2])[chosen]  # search only for what is shown
        reach = _REACH * deviations[chosen] + 2 * np.spacing(np.abs(means[chosen]))
        result[chosen] = _search(pool, ordered, ranks, sizes[chosen], means[chosen], reach)
    return np.where(wanted, result, np.nan)


def _search(
    pool: Pool, ordered: list[list[Array]], ranks: Array, sizes: Array, means: Array, reach: Array
) -> list[list[float]]:
    def pieces(sample: int, below: int, size: int) -> int:
        has_quartile = ((below <= ranks[sample] + 0.5) & (ranks[sample] + 0.5 < below + size)).any()
        is_coarse = size > max(2 * pool.min_cell, sizes[sample] / _RESOLUTION)
        return max(2, size // (2 * pool.min_cell)) if has_quartile and is_coarse else 1

    # Records beyond the reach are counted at its ends, so no count tells of an extreme value.
    lows, highs = means - reach, means + reach
    clipped = [
        [
            np.clip(values, low, np.nextafter(high, low))
            for values, low, high in zip(part, lows, highs, strict=True)
        ]
        for part in ordered
    ]
    whole = [[bins.Bin(*each)] for each in zip(lows, highs, sizes, strict=True)]
    return [
        [_locate(histogram, rank, pool.min_cell) for rank in sample]
        for histogram, sample in zip(bins.refine(pool, clipped, whole, pieces), ranks, strict=True)
    ]


def _locate(histogram: list[bins.Bin], rank: float, min_cell: int) -> float:
    """Interpolate within the rank's bin, widened until it passes the cell rule."""
    below = np.cumsum([0, *(each.size for each in histogram)])
    first = last = int(np.searchsorted(below, rank + 0.5, side="right")) - 1
    while below[last + 1] - below[first] < min_cell:
        left = histogram[first - 1].size if first else math.inf
        right = histogram[last + 1].size if last + 1 < len(histogram) else math.inf
        first, last = (first - 1, last) if left <= right else (first, last + 1)
    low, high = float(histogram[first].low), float(histogram[last].high)
    if first == last and histogram[first].is_tied:  # the roundest number is the likeliest one
        digits = -math.ceil(math.log10(high - low))
        rounded = (
            round((low + high) / 2, places) + 0.0 for places in range(digits - 1, digits + 3)
        )
        return next((each for each in rounded if low <= each < high), low)
    return float(np.interp(rank + 0.5, below[[first, last + 1]], [low, high]))
