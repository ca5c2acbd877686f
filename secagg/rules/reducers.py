"""The coordinate-wise step, which the aggregator applies to the decrypted sums (spec §7)."""

from dataclasses import dataclass

import numpy as np

from secagg.rules.gram import Floats

NAMES = ("single", "median", "trimmed", "nearest")


@dataclass(frozen=True)
class Reducer:
    name: str = "single"
    f: int = 0

    def __call__(self, rows: Floats) -> Floats:
        """Reduce values [row, coordinate] to one value for each coordinate."""
        if self.name == "single":
            return np.asarray(rows[0])
        count, ordered = len(rows), np.sort(rows, axis=0)
        median: Floats = (ordered[count // 2] + ordered[(count - 1) // 2]) / 2
        if self.name == "median":
            return median
        if self.name == "trimmed":
            return np.asarray(ordered[self.f : count - self.f].mean(axis=0))
        nearest = np.argsort(np.abs(ordered - median), axis=0, kind="stable")[: count - 2 * self.f]
        return np.asarray(np.take_along_axis(ordered, nearest, axis=0).mean(axis=0))
