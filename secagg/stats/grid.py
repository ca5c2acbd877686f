"""The grid of a survival curve: the caller's times, thinned until no interval is small.

The sites count the records that leave follow-up in each half of the grid, and then in the halves
of each piece that has enough of them. These counts have neither groups nor outcomes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from secagg.errors import UsageError
from secagg.stats.pool import Array, Pool

MOST_TIMES = 1000


def checked(grid: Any) -> Array:
    try:
        times = np.array(grid if len(grid) <= MOST_TIMES else [])
    except (TypeError, ValueError):
        times = np.empty(0)
    if times.ndim == 1 and len(times) and times.dtype.kind in "iuf":
        times = times.astype(float)
        if np.isfinite(times).all() and times[0] >= 0 and (np.diff(times) > 0).all():
            return times
    raise UsageError(
        f"grid must list 1 to {MOST_TIMES:,} increasing times, such as range(30, 361, 30)",
        option="grid",
    )


def thinned(
    pool: Pool, grid: Array, times: Sequence[Array], died: Sequence[Array], rows: int, events: int
) -> Array:
    """Return times of the grid between which no record leaves, or at least `min_cell` do.

    `times` and `died` have an array for each part, and `rows` and `events` are pooled.
    """
    if pool.min_cell == 1:
        return grid
    # Those who are followed to the end are no cover for one who leaves shortly before it.
    exits = [
        np.sort(np.searchsorted(grid, time[event | (time < grid[-1])]))
        for time, event in zip(times, died, strict=True)
    ]
    total = int(pool.add("exits", ([len(each)] for each in exits))[0])
    # A record that is censored in a merged interval counts as at risk until its end. So a small
    # piece joins the later ones, which prolongs only its own few records.
    ends, sizes, waiting = [], [], 0
    for end, size in _pieces(pool, len(grid), exits, total):
        waiting += size
        if waiting == 0 or waiting >= pool.min_cell:
            ends.append(end)
            sizes.append(waiting)
            waiting = 0
    if waiting:
        # The last few records have to join an earlier interval. If that could dilute them with
        # a crowd of censored records, follow-up ends before them.
        last = np.flatnonzero(sizes)[-1]
        is_crowded = min(sizes[last], total - events) > max(
            3 * pool.min_cell, waiting + rows - total
        )
        ends = [*ends[:last], ends[last] if is_crowded else len(grid) - 1]
    return grid[ends]


def _pieces(pool: Pool, times: int, exits: Sequence[Array], total: int) -> list[tuple[int, int]]:
    """Halve the grid's pieces while they have enough records. Return their ends and sizes."""
    below = {0: 0, times: total}  # the records in the first so many intervals
    while True:
        edges, sizes = np.array(sorted(below)), np.diff(sorted(below.values()))
        is_split = (np.diff(edges) > 1) & (sizes >= 2 * pool.min_cell)
        middles = (edges[:-1] + edges[1:])[is_split] // 2
        if not len(middles):
            break
        counts = pool.add("exits", (np.searchsorted(each, middles) for each in exits))
        below.update(zip(middles.tolist(), counts.tolist(), strict=True))
    return [
        (end, size)
        for low, high, size in zip(edges[:-1], edges[1:], sizes.tolist(), strict=True)
        for end in range(high - 1 if size else low, high)  # an empty piece keeps all its times
    ]
