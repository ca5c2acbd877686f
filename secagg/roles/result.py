"""`Result`: what a round gives, and what became of each update."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from secagg.encoding.robust import GROUP_NAMES
from secagg.protocol import accounting
from secagg.protocol.choice import Findings
from secagg.ring.params import Floats
from secagg.weights.flat import Flat
from secagg.weights.weights import Weights, weights_over

Outcome = Literal["selected", "outvoted", "rejected", "absent", "sent"]


def outcome_of(*, rejected: bool, sent: bool, coefficient: float | None) -> Outcome:
    """Return what became of one update. `coefficient` is None if the round has no result."""
    if rejected:
        return "rejected"
    if not sent:
        return "absent"
    if coefficient is None:
        return "sent"
    return "selected" if coefficient else "outvoted"


@dataclass(frozen=True)
class Progress:
    """How far one client's upload has come."""

    attempt: int
    received: int
    segments: int
    series: bytes = field(default=b"", compare=False, repr=False)  # tells one upload from another

    @property
    def complete(self) -> bool:
        return self.received == self.segments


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
    """What a round gives, and what became of each update. It prints as a table.

    Attributes:
        weights: The aggregate.
        coefficients: Each update's share of the parameters.
        rejected: The updates that are invalid or have a sample count of 0, with the reasons. An
            update that a robust rule has outvoted is not among them.
        error_bound: No parameter is further than this from the exact result of the rule's choices.
            Noise may decide a near-tie, which Bulyan can meet in each coordinate. It takes the
            clients' values to have the result's dtype, and at most twice the largest in its tensor.
            Others have a larger last place, and so may add a larger blur or rounding.
        upload_bytes: The size of one client's upload, with its statement.
        groups: In a robust round, "parameters" and any "statistics", each with every update's
            `norms`, `coefficients` and `scores`.
        epsilon: The ε of this one round if it is private, and else None. The exact result then has
            the clipping and the noise in it.
    """

    # Users' pickles hold these up to `groups`, so a later one needs a default.
    weights: Weights
    coefficients: Floats
    rejected: dict[int, str]
    error_bound: float
    upload_bytes: int
    groups: dict[str, Group]
    epsilon: float | None = None

    @property
    def selected(self) -> list[int]:
        """The updates that contributed to the parameters."""
        return [int(index) for index in np.flatnonzero(self.coefficients)]

    @property
    def outcomes(self) -> list[Outcome]:
        """For each client, "selected", "outvoted", "rejected" or "absent"."""
        if self.groups:  # whoever sent to a robust round was measured
            sent = np.isfinite(self.groups["parameters"].norms)
        else:  # whoever sent to a linear one has a share
            sent = self.coefficients > 0
        return [
            outcome_of(rejected=client in self.rejected, sent=sent[client], coefficient=coefficient)
            for client, coefficient in enumerate(self.coefficients)
        ]

    def __repr__(self) -> str:
        privacy = "" if self.epsilon is None else f", epsilon {accounting.shown(self.epsilon)}"
        return (
            f"<Result of {len(self.selected)} of {len(self.coefficients)} updates, "
            f"{len(self.rejected)} rejected, error bound {self.error_bound:.2g}{privacy}>"
        )

    def __str__(self) -> str:
        columns = [] if self.groups else [("coefficient", self.coefficients)]
        for group in self.groups.values():
            columns += [("norm", group.norms), ("coefficient", group.coefficients)]
            columns += [("score", group.scores)]
        lines = [repr(self)[1:-1]]
        if self.groups:
            lines.append(" " * 6 + "".join(f"  {f' {name} ':-^37}" for name in self.groups))
        lines.append("client" + "".join(f"{title:>13}" for title, _ in columns) + "  outcome")
        for client, outcome in enumerate(explained_outcomes(self)):
            cells = ("-" if np.isnan(x[client]) else f"{x[client]:.4g}" for _, x in columns)
            row = "".join(f"{cell:>13}" for cell in cells)
            lines.append(f"{client:>6}{row}  {outcome}")
        return "\n".join(lines)


def explained_outcomes(result: Result) -> list[str]:
    """Return each client's outcome, with the reason for a rejection."""
    return [
        f"{outcome}: {result.rejected[client]}" if client in result.rejected else outcome
        for client, outcome in enumerate(result.outcomes)
    ]


def result_of(
    values: Flat, error_bound: float, findings: Findings, upload_bytes: int, epsilon: float | None
) -> Result:
    groups = {
        name: Group(choice.norms, choice.selection.coefficients, choice.scores)
        for name, choice in zip(GROUP_NAMES, findings.choices, strict=False)
    }
    weights, rejected = weights_over(values), dict(findings.rejected)
    return Result(
        weights, findings.coefficients, rejected, error_bound, upload_bytes, groups, epsilon
    )
