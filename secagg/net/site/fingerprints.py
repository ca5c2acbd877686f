"""A site's digests of what its update rests on, which the aggregator compares with the others'."""

from collections.abc import Iterable
from itertools import islice

from secagg.errors import MismatchError
from secagg.net.http.status import MOST_FINGERPRINTS, is_phrase
from secagg.net.site.joining import Participation
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.roles.fingerprints import Fingerprints, is_reason


def send(joined: Participation, fingerprints: Fingerprints) -> None:
    """A private round gets none, since a frozen layer may have been trained on the site's data."""
    if fingerprints and not joined.federation.configuration.privacy:
        fitting = (pair for pair in fingerprints.items() if is_phrase(pair[0]))
        joined.aggregator.routes.send_fingerprints(
            joined.number, dict(islice(fitting, MOST_FINGERPRINTS))
        )


def rejection(aggregator: RemoteAggregator, number: int) -> str | None:
    """Return the cause if the round has rejected this site's update for its fingerprints."""
    status, own = aggregator.status(), aggregator.own_name()
    reasons = [status["rejection"]] if status["round"] == number else []
    if status["ended"] >= number:
        sites = (site for record in aggregator.records(number)[:1] for site in record["sites"])
        reasons = [site["reason"] for site in sites if site["name"] == own]
    reason = next(filter(is_reason, reasons), None)
    return reason and f"round {number} has rejected this site's update, because {reason}"


def require_alike(aggregator: RemoteAggregator, number: int, remedies: Iterable[str]) -> None:
    if cause := rejection(aggregator, number):
        raise MismatchError(cause, remedies=remedies)
