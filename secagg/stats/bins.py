"""Histograms that start coarse, and whose bins are split only where more detail is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from secagg.stats.pool import Array, Pool

MOST_PIECES = 32
_MOST_STEPS = 30
_TIED = 1000  # how much narrower a bin must get, and stay whole, for its values to count as equal


@dataclass(frozen=True)
class Bin:
    """The records from `low` up to, but without, `high`."""

    low: float
    high: float
    size: int
    narrowed: float = 1  # by how much, while no site had two different values in it

    @property
    def is_tied(self) -> bool:
        return self.narrowed >= _TIED or np.nextafter(self.low, np.inf) >= self.high

    def edges(self, pieces: int) -> Array:
        """Cut the bin evenly, or by ratios if it spans orders of magnitude."""
        pieces = MOST_PIECES if self.narrowed > 1 else min(pieces, MOST_PIECES)
        if not (0 < 16 * self.low < self.high or self.low < 16 * self.high < 0):
            return np.unique(np.linspace(self.low, self.high, pieces + 1))
        # Powers of two, because every site must get the same edges to the last bit.
        first, last = np.frexp([self.low, self.high])[1]
        exponents = np.linspace(first, last, pieces + 1)[1:-1].astype(int)
        inner = np.clip(np.ldexp(np.sign(self.low), exponents), self.low, self.high)
        return np.unique([self.low, *inner, self.high])


def histogram(ordered: Array, edges: Array) -> Array:
    return np.diff(np.searchsorted(ordered, edges))


def occupied(edges: Array, counts: Array, narrowed: float = 1) -> list[Bin]:
    return [Bin(edges[i], edges[i + 1], int(counts[i]), narrowed) for i in np.flatnonzero(counts)]


def refine(
    pool: Pool,
    samples: Sequence[Sequence[Array]],
    histograms: list[list[Bin]],
    pieces: Callable[[int, int, int], int],
) -> list[list[Bin]]:
    """Split bins until `pieces(sample, records below the bin, records in it)` is 1 for each.

    `samples` has a list of sorted arrays for each part. Each step is one sum of counts.
    """
    for _ in range(_MOST_STEPS):
        cuts = {}
        for sample, bins in enumerate(histograms):
            below = 0
            for each in bins:
                if not each.is_tied and (count := pieces(sample, below, each.size)) > 1:
                    cuts[sample, each] = each.edges(count)
                below += each.size
        if not cuts:
            break
        total = pool.add(
            "histogram",
            (
                np.concatenate([_count(part[s], edges) for (s, _), edges in cuts.items()])
                for part in samples
            ),
        )
        split = {}
        ends = np.cumsum([len(edges) for edges in cuts.values()])
        for (key, edges), counted in zip(cuts.items(), np.split(total, ends[:-1]), strict=True):
            is_whole = counted[-1] == 0 and np.count_nonzero(counted) == 1
            narrowed = key[1].narrowed * (len(edges) - 1) if is_whole else 1
            split[key] = occupied(edges, counted[:-1], narrowed)
        histograms = [
            [piece for each in bins for piece in split.get((sample, each), [each])]
            for sample, bins in enumerate(histograms)
        ]
    return histograms


def _count(ordered: Array, edges: Array) -> Array:
    """Return the counts between the edges, and then 1 if the values there are not all equal."""
    at = np.searchsorted(ordered, edges)
    return np.append(np.diff(at), int(at[0] < at[-1] and ordered[at[0]] != ordered[at[-1] - 1]))
