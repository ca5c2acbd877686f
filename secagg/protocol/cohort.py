"""When a sum hides the updates in it: how many there are, and how even their weights (spec §5).

The key holders enforce these rules. They assume that the reader is itself one of the clients, since
nobody can tell whether the aggregator is.
"""

from collections.abc import Collection

import numpy as np

from secagg.errors import RoundError
from secagg.protocol.committee import Committee
from secagg.ring.params import Floats

FEWEST = 3  # clients in a sum: the reader, and two that hide each other from it
UNEVENNESS = 2  # the largest robust weight, over the min_clients-th largest
_DOMINANCE = 20  # the p% rule of statistical disclosure control, with p = 5


def default_min_clients(
    committee: Committee, roster: Collection[bytes], *, needs_all: bool, has_buckets: bool
) -> int:
    """Return the `min_clients` of a party whose user has set none.

    Colluding key holders that are also clients know their own updates, so a sum then needs two more
    clients. A sum of statistics `needs_all`, since the same ones may well be summed again.
    """
    insiders = 0 if set(committee.members).isdisjoint(roster) else committee.colluding
    share = len(roster) if needs_all else 0 if has_buckets else len(roster) // 2 + 1
    return max(FEWEST, insiders + 2, share)


def is_dominated(degrees: Collection[int], min_clients: int) -> bool:
    """Return whether a mean with these sample counts is nearly its largest client's update.

    The next largest count may be the reader's own, so it hides nothing. A user who has set
    `min_clients` below three has chosen not to count on that.
    """
    ordered = sorted(degrees, reverse=True)
    return _DOMINANCE * sum(ordered[min(min_clients, FEWEST) - 1 :]) < ordered[0]


def hides(degrees: Collection[int], min_clients: int, allow_dominance: bool) -> bool:
    """Return whether a mean with these sample counts has enough clients, and none dominates it."""
    is_enough = len(degrees) >= min_clients
    return is_enough and (allow_dominance or not is_dominated(degrees, min_clients))


def is_even(weights: Collection[int], min_clients: int) -> bool:
    """Return whether `min_clients` of a robust sum's weights are at least half the largest."""
    largest = max(weights, default=0)
    return sum(UNEVENNESS * weight >= largest > 0 for weight in weights) >= min_clients


def require_cohort(degrees: Floats, min_clients: int, allow_dominance: bool) -> None:
    """Raise unless a linear sum hides its clients. `degrees` is 0 for one that is not in it."""
    if (count := np.count_nonzero(degrees)) < min_clients:
        raise RoundError(
            f"the sum would have {count} of the updates, and min_clients is {min_clients}",
            option="min_clients",
            remedies=["add clients", "lower {min_clients}"],
        )
    if not hides([int(degree) for degree in degrees if degree], min_clients, allow_dominance):
        raise RoundError(
            f"client {(largest := int(degrees.argmax()))} has so many more samples than the others "
            "that the mean would be nearly its update",
            option="allow_dominance",
            party=largest,
            remedies=[
                "give that client a lower sample count",
                "add clients",
                "set {allow_dominance} if all parties accept that",
            ],
        )
