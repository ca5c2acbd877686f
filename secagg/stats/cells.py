"""The cell rule: which counts are too small, and how small cells are merged or hidden."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from secagg.errors import UsageError
from secagg.stats.pool import Array, Pool

_RESIDUES = 17  # a prime, so that usual codes such as 0 and 1, or 10 and 20, fall apart


def small(counts: ArrayLike, min_cell: int) -> Array:
    """Return which cells break the rule. An empty cell describes nobody, so it passes."""
    counts = np.asarray(counts)
    return (counts > 0) & (counts < min_cell)


def refusal(cell: str, min_cell: int, *remedies: str) -> UsageError:
    return UsageError(
        f"{cell} has fewer than {min_cell} records over all sites",
        option="min_cell",
        remedies=[*remedies, "agree on a lower {min_cell}"],
    )


def merge(counts: Array, min_cell: int, least: float = 1) -> Array:
    """Merge neighbouring rows into as many runs as can be, and return the start of each run.

    No column of a run is small, and a run has `least` records. If even all the rows together
    fail that, they make one run. An empty row stays apart only if nothing needs merging.
    """
    if least <= 1 and not small(counts, min_cell).any():
        return np.arange(len(counts))
    below = np.cumsum(np.vstack([np.zeros_like(counts[0]), counts]), axis=0)
    runs = np.r_[0, np.full(len(counts), -np.inf)]  # the most runs that the first i rows make
    start = np.zeros(len(below), int)
    for end in range(1, len(below)):
        cells = below[end] - below[:end]
        fits = ~small(cells, min_cell).any(axis=1) & (cells.sum(axis=1) >= least)
        options = np.where(fits, runs[:end] + 1, -np.inf)
        start[end], runs[end] = options.argmax(), options.max()
    starts = [start[-1]]
    while starts[-1]:
        starts.append(start[starts[-1]])
    return np.array(starts[::-1])


def suppress(counts: Array, min_cell: int) -> Array:
    """Replace small counts with NaN, and further ones until the total does not give them away."""
    hidden = small(counts, min_cell)
    for index in np.argsort(counts, kind="stable"):
        lost = set(counts[hidden].tolist())
        # Cells that are all 1, or all just below the limit, would follow from their sum too.
        if small(counts[hidden].sum(), min_cell) or lost in ({1}, {min_cell - 1}):
            hidden[index] |= counts[index] > 0
    return np.where(hidden, np.nan, counts)


def variety(values: Array) -> list[int]:
    """Return how many values differ from the commonest one, and whether there are three kinds."""
    counts = np.unique(values, return_counts=True)[1]
    return [len(values) - counts.max(initial=0), int(len(counts) > 2)]


def residues(values: Array) -> Array:
    """Sort numbers into a few classes. Python's hash of a number is the same in every process."""
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([hash(value) % _RESIDUES for value in distinct.tolist()], int)[inverse]


def indicators(
    pool: Pool, samples: Sequence[Sequence[Array]], varieties: Array
) -> tuple[Array, list[Array | None]]:
    """Find the samples of numbers that act as indicators, however they are coded.

    The moments of a sample that has two values, or that is constant but for a few records, are
    those of the cells that its values mark. `samples` has a list for each part, and `varieties`
    has each sample's pooled `variety`. Return which samples mark a small cell, and the two
    `residues` of each that has two values.
    """
    marks = np.zeros(len(varieties), bool)
    pairs: list[Array | None] = [None] * len(varieties)
    suspects = [i for i, (odd, many) in enumerate(varieties) if odd < pool.min_cell or not many]
    if not suspects or pool.min_cell == 1:
        return marks, pairs
    counts = pool.add(
        "indicators",
        (
            [np.bincount(residues(part[i]), minlength=_RESIDUES) for i in suspects]
            for part in samples
        ),
    )
    for index, classes in zip(suspects, counts, strict=True):
        odd, many = varieties[index]
        odd = max(odd, classes.sum() - classes.max())  # each is a lower bound
        if np.count_nonzero(classes) == 2 and not many:
            pairs[index] = np.flatnonzero(classes)
        is_lopsided = pairs[index] is not None or classes.max() >= pool.min_cell
        marks[index] = is_lopsided and small(odd, pool.min_cell)
    return marks, pairs
