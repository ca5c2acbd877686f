"""Rules that read norms, and steps that transform the updates before another rule."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from secagg._util.checks import positive, whole
from secagg.errors import UsageError
from secagg.rules.base import Rule, RuleLike, Selection, as_rule, relative, weighted
from secagg.rules.coordinate import buckets
from secagg.rules.gram import Floats, Gram, lowest
from secagg.rules.reducers import Reducer


def shrink(gram: Gram, lengths: Floats, radius: float) -> Floats:
    """Return the factors that clip these lengths to `radius`, or to the noise if it is larger."""
    radius = max(radius, np.sqrt(gram.floor), 1e-100)
    return radius / np.maximum(lengths, radius)


@dataclass(frozen=True)
class NormBound(Rule):
    """The mean of the updates whose norm is within `limit` (Sun et al. 2019).

    The default limit is `factor` times the median norm, and needs most updates to be good.
    """

    limit: float | None = None
    factor: float = 2.0
    norms_only = True

    def __post_init__(self) -> None:
        positive("factor", self.factor, low=1)
        if self.limit is not None:
            positive("limit", self.limit)

    def for_statistics(self) -> Rule:
        return relative(self, limit=None)

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        square = np.array(self.limit or self.factor * np.median(gram.norms)) ** 2
        within = gram.norms**2 <= square + gram._slack(square)
        return weighted(gram, np.flatnonzero(within), gram.norms)


@dataclass(frozen=True)
class _Step(Rule):
    """A linear change to the updates, followed by the rule `then`, which defaults to the mean."""

    _: KW_ONLY
    then: RuleLike | None = None

    def __post_init__(self) -> None:
        as_rule(self.then)

    @property
    def _next(self) -> Rule:
        return as_rule(self.then)

    @property
    def _last(self) -> Rule:
        return self._next._last

    @property
    def _root(self) -> Any:
        return self._next._root

    @property
    def _reducer(self) -> Reducer:
        return self._next._reducer

    def _in_buckets(self, min_clients: int) -> bool:
        return min_clients > 1 and self._reducer != Reducer()


@dataclass(frozen=True)
class NormClip(_Step):
    """Scale down each update whose norm is over `radius` (Sun et al. 2019), then apply `then`.

    The default radius is the median norm. With `f`, the ⌊2f(n - f)/n⌋ largest norms are cut to the
    next largest (Allouah et al., "Adaptive gradient clipping", ICLR 2025). Both need n > 2f.
    """

    radius: float | None = None
    f: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.radius is not None and self.f is not None:
            raise UsageError("NormClip takes a fixed radius or f, not both")
        if self.radius is not None:
            positive("radius", self.radius)
        if self.f is not None:
            object.__setattr__(self, "f", whole("f", self.f, 0))

    @property
    def norms_only(self) -> bool:
        return self._next.norms_only

    def needs(self, min_clients: int) -> int:
        return max(self._next.needs(min_clients), 2 * (self.f or 0) + 1)

    def for_statistics(self) -> Rule:
        return relative(self, radius=None, then=self._next.for_statistics())

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        n, radius = len(gram), self.radius or float(np.median(gram.norms))
        if self.f is not None:
            radius = np.sort(gram.norms)[n - 1 - 2 * self.f * (n - self.f) // n]
        factors = shrink(gram, gram.norms, radius)
        if self._in_buckets(min_clients):
            # An update that was clipped to nothing would leave its bucket with too few.
            factors = np.maximum(factors, 1e-6)
        inner = self._next._decide(gram._scaled(factors), min_clients)
        return replace(inner, sums=inner.sums * factors)


@dataclass(frozen=True)
class NearestNeighbourMixing(_Step):
    """Replace each update by the mean of its n - f nearest, itself included, then apply `then`
    (Allouah et al., "Fixing by mixing", AISTATS 2023). It needs n > 2f.

    Before a coordinate-wise rule it mixes the buckets' means and not the updates, because the
    aggregator could solve overlapping decrypted sums for single updates.
    """

    f: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "f", whole("f", self.f, 0))

    def needs(self, min_clients: int) -> int:
        mixed = max(2 * self.f + 1, self._next.needs(1))
        if self._in_buckets(min_clients):
            return min_clients * mixed
        return max(mixed, min_clients + self.f)

    def for_statistics(self) -> Rule:
        return relative(self, then=self._next.for_statistics())

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        n, size = len(gram), min_clients if self._in_buckets(min_clients) else 1
        means = buckets(gram, np.arange(n), size)
        gram = gram._mixed(means)
        mixing = np.zeros((len(gram), len(gram)))
        for row, squares in zip(mixing, gram.squared_distances, strict=True):
            row[lowest(squares, gram._slack(squares), len(row) - self.f)] = 1 / (len(row) - self.f)
        inner = self._next._decide(gram._mixed(mixing), 1)
        scores = None if inner.scores is None else inner.scores @ (means > 0)
        if self._reducer == Reducer():
            return Selection(inner.sums @ mixing, scores)
        return Selection(means, scores, inner.inputs @ mixing)
