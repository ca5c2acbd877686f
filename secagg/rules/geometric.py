"""Rules that weigh every update by its distance or its angle."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from secagg._util.checks import positive, whole
from secagg.errors import UsageError
from secagg.rules.base import MAX_TOTAL, Rule, Selection, relative
from secagg.rules.gram import Gram
from secagg.rules.steps import NormClip, shrink


@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point with the least sum of distances (Pillutla, Kakade and Harchaoui, IEEE TSP 2022).

    Try this rule first. It needs no `f`, only that good updates have over half of the samples, and
    are `min_clients` or more.
    """

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        shares = np.where(np.isfinite(gram.norms), gram.shares, 0)
        coefficients = shares / shares.sum()
        for _ in range(500):  # Weiszfeld's iteration
            distances = gram.distances_to(coefficients)
            # Without this floor, the median can collapse onto one update and so reveal it.
            floor = max(float(np.median(distances[shares > 0])) / 100, 1e-100)
            pull = shares / np.maximum(distances, floor)
            previous, coefficients = coefficients, pull / pull.sum()
            if np.abs(coefficients - previous).max() < 1e-10:
                break
        return Selection(coefficients[None])


@dataclass(frozen=True)
class CentredClipping(Rule):
    """Start at the reference, and `iterations` times move by the mean of the updates' differences
    from that point, each clipped to `radius` (Karimireddy, He and Jaggi, ICML 2021). The default
    radius is the median norm. Fewer than half of the updates may be bad."""

    radius: float | None = None
    iterations: int = 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "iterations", whole("iterations", self.iterations, 1))
        if self.radius is not None:
            positive("radius", self.radius)

    def for_statistics(self) -> Rule:
        return relative(self, radius=None)

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        radius = self.radius or float(np.median(gram.norms))
        coefficients = np.zeros(len(gram))
        for _ in range(self.iterations):
            step = gram.shares * shrink(gram, gram.distances_to(coefficients), radius)
            coefficients = coefficients * max(0, 1 - step.sum()) + step
        return Selection(coefficients[None])


@dataclass(frozen=True, eq=False)
class FLTrust(Rule):
    """Weigh each update by its cosine with a public `root` update, and scale it to the root's norm
    (Cao, Fang, Liu and Gong, NDSS 2021). Sample counts are ignored.

    `root` has the form of a client's update. Any number of updates may be bad, as long as
    `min_clients` of them have a positive cosine.
    """

    root: Any = field(repr=False)
    norms_only = True

    def __post_init__(self) -> None:
        if self.root is None:
            raise UsageError("FLTrust needs a root update, trained on data that the server trusts")

    @property
    def _root(self) -> Any:
        return self.root

    def for_statistics(self) -> Rule:
        return NormClip()  # statistics follow no gradient, so their angles say little

    def _select(self, gram: Gram, min_clients: int) -> Selection:
        if gram.root is None:
            raise UsageError("FLTrust needs a Gram matrix with a root update")
        root_norm = np.sqrt(max(gram.root[-1], 0))
        measurable = np.isfinite(gram.norms) & (np.minimum(gram.norms, root_norm) ** 2 > gram.floor)
        norms = np.where(measurable, np.hypot(gram.norms, gram._unseen), 1)
        aligned = np.where(measurable, np.maximum(gram.root[:-1], 0), 0)
        trust = aligned / (norms * root_norm + 1e-300)
        # Without the cap, one tiny update could push the total over its limit and fail the round.
        stretch = np.minimum(root_norm / norms, MAX_TOTAL)
        return Selection((trust * stretch / (trust.sum() or 1))[None], trust)
