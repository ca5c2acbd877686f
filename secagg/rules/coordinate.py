"""Coordinate-wise rules. They see the decrypted means of random disjoint buckets, each of at least
b = `min_clients` updates, and ignore sample counts. Buckets of one give the textbook rules."""

from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from secagg.rules.base import Selection
from secagg.rules.gram import Floats, Gram, lowest
from secagg.rules.krum import Tolerant, krum_scores
from secagg.rules.reducers import Reducer


def buckets(gram: Gram, members: NDArray[np.intp], size: int) -> Floats:
    """Return one row of coefficients for the mean of each random bucket of `members`."""
    order = members.tolist()
    if size > 1:
        order.sort(key=lambda member: sha256(gram._seed + b"%d" % member).digest())
    rows = np.zeros((len(order) // size, len(gram)))
    for row, bucket in zip(rows, np.array_split(order, len(rows)), strict=True):
        row[bucket] = 1 / len(bucket)
    return rows


@dataclass(frozen=True)
class _Bucketed(Tolerant):
    norms_only = True

    def needs(self, min_clients: int) -> int:
        return min_clients * (2 * self.f + 1)

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        return Selection(buckets(gram, np.arange(len(gram)), min_clients))


@dataclass(frozen=True)
class CoordinateMedian(_Bucketed):
    """Each coordinate's median, over the means of random buckets of b = `min_clients` updates (Yin,
    Chen, Ramchandran and Bartlett, ICML 2018). To tolerate `f` bad updates it needs n ≥ b(2f +
    1)."""

    @property
    def _reducer(self) -> Reducer:
        return Reducer("median", self.f)


@dataclass(frozen=True)
class TrimmedMean(_Bucketed):
    """Each coordinate's mean without its `f` lowest and `f` highest values, over the means of
    random buckets of b = `min_clients` updates (Yin et al., ICML 2018). It needs n ≥ b(2f + 1)."""

    @property
    def _reducer(self) -> Reducer:
        return Reducer("trimmed", self.f)


@dataclass(frozen=True)
class Bulyan(Tolerant):
    """Choose n - 2f updates by repeated Krum, and put them in buckets of b = `min_clients`. Then
    average all but the 2f bucket means furthest from each coordinate's median (El Mhamdi, Guerraoui
    and Rouault, ICML 2018). It needs n ≥ max(4f + 3, 2f + b(2f + 1))."""

    @property
    def _reducer(self) -> Reducer:
        return Reducer("nearest", self.f)

    def needs(self, min_clients: int) -> int:
        return max(4 * self.f + 3, 2 * self.f + min_clients * (2 * self.f + 1))

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        everyone = left = np.arange(len(gram))
        while len(left) > 2 * self.f:
            left = np.delete(left, lowest(*krum_scores(gram, left, self.f), 1))
        rows = buckets(gram, np.setdiff1d(everyone, left), min_clients)
        return Selection(rows, krum_scores(gram, everyone, self.f)[0])
