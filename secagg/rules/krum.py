"""Krum and Multi-Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, NeurIPS 2017)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secagg._util.checks import whole
from secagg.errors import UsageError
from secagg.rules.base import Rule, Selection, weighted
from secagg.rules.gram import Floats, Gram, lowest


def krum_scores(gram: Gram, among: NDArray[np.intp], f: int) -> tuple[Floats, Floats]:
    """Return each update's sum of its n - f - 2 least squared distances, and that sum's slack."""
    squares = np.sort(gram.squared_distances[np.ix_(among, among)], axis=1)
    nearest = squares[:, 1 : 1 + max(1, len(among) - f - 2)]
    return nearest.sum(axis=1), gram._slack(nearest).sum(axis=1)


@dataclass(frozen=True)
class Tolerant(Rule):
    """A rule that is told the number `f` of bad updates to tolerate."""

    f: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "f", whole("f", self.f, 0, 2**16))


@dataclass(frozen=True)
class MultiKrum(Tolerant):
    """The mean of the `m` updates with the best Krum scores, where `m` is n - f by default. To
    tolerate `f` bad updates among n, it needs n ≥ 2f + 3."""

    m: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.m is not None:
            object.__setattr__(self, "m", whole("m", self.m, 1))

    def needs(self, min_clients: int) -> int:
        if self.m is not None and self.m < min_clients:
            raise UsageError(
                f"{self!r} releases the mean of {self.m} updates, and min_clients is {min_clients}",
                option="min_clients",
                remedies=["raise m", "lower {min_clients}"],
            )
        return max(2 * self.f + 3, (self.m or min_clients) + self.f)

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        scores, slack = krum_scores(gram, np.arange(len(gram)), self.f)
        return weighted(gram, lowest(scores, slack, self.m or len(gram) - self.f), scores)


@dataclass(frozen=True)
class Krum(Tolerant):
    """The one update whose n - f - 2 nearest neighbours are closest. The result reveals that
    update, so the rule needs `min_clients=1`. To tolerate `f` bad updates, it needs n ≥ 2f + 3."""

    def needs(self, min_clients: int) -> int:
        if min_clients > 1:
            raise UsageError(
                "Krum releases one client's update in clear, so it needs min_clients=1",
                option="min_clients",
                remedies=[
                    "lower {min_clients} to accept that",
                    "choose Multi-Krum or the geometric median",
                ],
            )
        return 2 * self.f + 3

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        return MultiKrum(self.f, 1)._select(gram, min_clients)
