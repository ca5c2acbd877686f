"""A site's upload, and the check that it is the upload which the round counts."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from secagg._util.logs import log
from secagg._util.remedies import Spelling
from secagg.errors import (
    LimitWarning,
    MessageError,
    MismatchError,
    PrecisionWarning,
    RangeError,
    RoundError,
)
from secagg.net.site import site_metrics
from secagg.net.site.agreement import is_less_private
from secagg.net.site.joining import Participation
from secagg.net.site.remote_aggregator import has_sent
from secagg.roles import Checked, limits, no_metrics, precision, upload_id
from secagg.weights.parts import Part

Progress = Callable[[int, int], object] | None


@dataclass(frozen=True, repr=False)
class Submission:
    update: Any
    degree: int | None
    clip: bool
    metrics: object


def submit(joined: Participation, what: Submission, progress: Progress, spelling: Spelling) -> bool:
    """Encrypt and send an update, with any metrics. Return False if the round closed first."""
    if what.metrics is not None and joined.federation.configuration.privacy:
        raise no_metrics()
    aggregator, number = joined.aggregator, joined.number
    status, attempt = aggregator.status(), 0
    if status["ended"] < number:
        status = aggregator.settled()
    if status["round"] == number and (earlier := status["upload"]):
        if has_sent(status):
            raise RoundError(f"this site has sent its update for round {number} already")
        attempt = earlier["attempt"] + 1
    if is_less_private(joined.federation, aggregator.federation):
        log.warning("round %d lacks the privacy that the file asks for, so nothing is sent", number)
        return False
    if joined.sits_out(what.degree):
        log.info("this site's sample count is 0, so it is left out of round %d", number)
        return joined.abstain()
    checked, segments = _prepared(joined, what, attempt)
    _warn(joined, checked, joined.stated(what.degree) or 1, what.clip, spelling)
    if what.metrics is not None:  # these go first, because the last segment may close the round
        site_metrics.send(joined, what.metrics, what.degree)
    for sent, segment in enumerate(segments, 1):
        if not _send(joined, segment):
            log.warning("round %d closed before this site's update arrived", number)
            return False
        if progress:
            progress(sent, joined.client.segment_count)
    aggregator.last_sent = number
    return True


def _send(joined: Participation, segment: bytes) -> bool:
    """Send one segment. Return False if the round has closed without this upload.

    A refusal can mean only that the acknowledgement of an earlier try was lost. The receipt tells.
    """
    try:
        joined.aggregator.routes.send_segment(joined.number, segment)
        return True
    except MessageError as error:
        if error.code not in ("duplicate", "attempt"):
            raise
        own = upload_id(segment).hex()
        if error.code == "duplicate" and _receipt(joined) in (None, own):
            return True
    except RoundError:
        if (receipt := _receipt(joined)) in (None, upload_id(segment).hex()):
            return receipt is not None
    raise RoundError(
        f"another process with this site's key is sending, or has sent, an update for round "
        f"{joined.number}, so this one does not count; run one at a time"
    )


def _receipt(joined: Participation) -> str | None:
    """Return the id of the complete upload that the round has from this site, if it has one."""
    aggregator, number = joined.aggregator, joined.number
    status = aggregator.wait(lambda now: now["round"] == number or now["ended"] >= number)
    if status["round"] == number:
        return status["receipt"]
    name, [record, *_] = aggregator.own_name(joined.federation), aggregator.records(number)
    return next((site.get("receipt") for site in record["sites"] if site["name"] == name), None)


def _prepared(
    joined: Participation, what: Submission, attempt: int
) -> tuple[Checked, Iterator[bytes]]:
    """Check and encrypt the update. For a sum, an error gets the remedies that suit a sum."""
    update, degree = what.update, joined.stated(what.degree)
    trained_as = update.trained_as if isinstance(update, Part) else None
    try:
        return joined.client.upload(update, degree, what.clip, attempt, trained_as)
    except MismatchError as error:
        if not joined.federation.configuration.summed or error.aspect != "dtype":
            raise
        remedies = ["convert it to integers", "make it floats in the federation's model"]
        raise MismatchError(error.cause, tensor=error.tensor, remedies=remedies) from None
    except RangeError as error:
        if not joined.federation.configuration.summed or error.option or not error.remedies:
            raise
        remedies = ["use larger units", "give a tensor of floats its own {bound}"]
        raise RangeError(error.cause, tensor=error.tensor, remedies=remedies) from None


def _warn(
    joined: Participation, update: Checked, degree: int, clip: bool, spelling: Spelling
) -> None:
    scheme, change = joined.client.scheme, update.largest_change
    coarse = precision.of_update(scheme, scheme.expected_error(degree), change, spelling, degree)
    for warning, kind in (
        (limits.unused(joined.client.configuration, clip, spelling), LimitWarning),
        (limits.of_cut(scheme.parameters, update.cut, "the update", spelling), LimitWarning),
        (coarse, PrecisionWarning),
    ):
        if warning:
            warnings.warn(warning, kind, stacklevel=4)  # the caller of `Round.submit`
    if heavy := limits.of_norm(scheme, update.norm, "the update", spelling):
        log.warning("%s", heavy)
    if update.changes and not change:
        log.warning(
            "the update equals round %d's model; is it the one that trained?", joined.number
        )
