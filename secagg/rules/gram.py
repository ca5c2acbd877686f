"""`Gram`: everything that a rule may know about the updates."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from secagg.errors import UsageError

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Gram:
    """The inner products between n updates, each taken as its difference from the reference."""

    matrix: Floats  # n × n; NaN off the diagonal for a rule that asks for norms only
    shares: Floats  # each update's fraction of all samples; they add up to 1
    norms_only: bool = False
    root: Floats | None = None  # each update's product with the root update, then the root's own
    floor: float = 0.0  # a squared distance D is known to within floor + blur·√D
    blur: float = 0.0
    _seed: bytes = field(default_factory=lambda: os.urandom(32), repr=False)  # draws the buckets
    # The noise's norm, which `norms` leaves out. A dishonest client may send values in its place.
    _unseen: Floats | float = field(default=0.0, repr=False)

    @classmethod
    def of(cls, vectors: ArrayLike) -> Self:
        """Return the Gram matrix of plaintext row vectors, for trying out a rule."""
        rows = np.asarray(vectors, float)
        with np.errstate(invalid="ignore", over="ignore"):
            return cls(rows @ rows.T, np.full(len(rows), 1 / len(rows)))

    def __len__(self) -> int:
        return len(self.matrix)

    @cached_property
    def norms(self) -> Floats:
        """Each update's norm. A norm that is NaN is given as infinity."""
        return np.sqrt(_floored(np.diag(self.matrix), 0))

    @cached_property
    def squared_distances(self) -> Floats:
        """The n × n squared distances: at least `floor` off the diagonal, and infinite for NaN."""
        if self.norms_only:
            raise UsageError("a rule that reads distances must have norms_only = False")
        own = np.diag(self.matrix)
        with np.errstate(invalid="ignore", over="ignore"):
            squares = _floored(own[:, None] + own - 2 * self.matrix, self.floor)
        np.fill_diagonal(squares, 0)
        return squares

    def distances_to(self, coefficients: Floats) -> Floats:
        """Return each update's distance from the linear combination with these coefficients."""
        used = np.flatnonzero(coefficients)
        with np.errstate(invalid="ignore", over="ignore"):
            products = self.matrix[:, used] @ coefficients[used]
            squares = np.diag(self.matrix) - 2 * products + products[used] @ coefficients[used]
        return np.sqrt(_floored(squares, self.floor))

    def _slack(self, squares: Floats) -> Floats:
        """Return how far noise may have moved these squares. Smaller differences count as ties."""
        finite = np.where(np.isfinite(squares), squares, 0)
        return self.floor + self.blur * np.sqrt(finite) + 1e-12 * finite

    def _scaled(self, factors: Floats) -> Self:
        root = None if self.root is None else self.root * np.append(factors, 1)
        matrix = self.matrix * np.outer(factors, factors)
        return replace(self, matrix=matrix, root=root, _unseen=self._unseen * factors)

    def _mixed(self, rows: Floats) -> Self:
        """Return the Gram matrix of these linear combinations of the updates."""
        root = None if self.root is None else np.append(rows @ self.root[:-1], self.root[-1])
        shares = self.shares if len(rows) == len(self) else np.full(len(rows), 1 / len(rows))
        matrix, unseen = rows @ self.matrix @ rows.T, (rows * self._unseen).sum(axis=1)
        return replace(self, matrix=matrix, shares=shares, root=root, _unseen=unseen)


def _floored(squares: Floats, floor: float) -> Floats:
    return np.where(np.isfinite(squares), np.maximum(squares, floor), np.inf)


def lowest(scores: Floats, slack: Floats, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` lowest scores. Ties within `slack` go to lower indices."""
    edge = np.argsort(scores, kind="stable")[count - 1]
    rank = np.ones(len(scores))
    rank[scores < scores[edge] - slack[edge]] = 0
    rank[scores > scores[edge] + slack[edge]] = 2
    return np.argsort(rank, kind="stable")[:count]
