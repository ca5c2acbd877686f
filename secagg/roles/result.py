"""`Result`: what a round gives, and what became of each update."""

from dataclasses import dataclass

import numpy as np

from secagg.ckks.params import Floats
from secagg.weights.weights import Weights


@dataclass(frozen=True, eq=False)
class Group:
    """One group of a robust round. Each array has an entry for every client.

    A client without a valid update has NaN for its norm and score. A score is the rule's own, or
    else the distance from the result, or NaN if the rule measured no distances.
    """

    norms: Floats
    coefficients: Floats
    scores: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    weights: Weights
    coefficients: Floats  # each update's share of the parameters
    rejected: dict[int, str]  # invalid updates; one that is outvoted is only not selected
    # No parameter is further than this from the exact result of the rule's choices. Noise may
    # decide a near-tie, which Bulyan can meet in each coordinate.
    error_bound: float
    upload_bytes: int  # of one client's upload
    groups: dict[str, Group]  # "parameters" and "statistics"; none in a plain round

    @property
    def selected(self) -> list[int]:
        """The updates that contributed to the parameters."""
        return [int(index) for index in np.flatnonzero(self.coefficients)]

    def __repr__(self) -> str:
        return (
            f"<Result of {len(self.selected)} of {len(self.coefficients)} updates, "
            f"{len(self.rejected)} rejected, error bound {self.error_bound:.2g}>"
        )

    def _outcome(self, client: int) -> str:
        if client in self.rejected:
            return f"rejected: {self.rejected[client]}"
        if self.coefficients[client]:
            return "selected"
        sent = self.groups and np.isfinite(self.groups["parameters"].norms[client])
        return "outvoted" if sent else "absent"

    def __str__(self) -> str:
        columns = [] if self.groups else [("coefficient", self.coefficients)]
        for group in self.groups.values():
            columns += [("norm", group.norms), ("coefficient", group.coefficients)]
            columns += [("score", group.scores)]
        lines = [repr(self)[1:-1]]
        if self.groups:
            lines.append(" " * 6 + "".join(f"  {f' {name} ':-^37}" for name in self.groups))
        lines.append("client" + "".join(f"{title:>13}" for title, _ in columns) + "  outcome")
        for client in range(len(self.coefficients)):
            cells = ("-" if np.isnan(x[client]) else f"{x[client]:.4g}" for _, x in columns)
            row = "".join(f"{cell:>13}" for cell in cells)
            lines.append(f"{client:>6}{row}  {self._outcome(client)}")
        return "\n".join(lines)
