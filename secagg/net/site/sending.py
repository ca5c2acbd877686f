"""A site's upload, and the check that it is the upload which the round counts."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from secagg._util.logs import log
from secagg._util.remedies import Spelling
from secagg.errors import LimitWarning, MessageError, RangeError, RoundError
from secagg.net.site import fingerprints, site_metrics, stating
from secagg.net.site.agreement import is_less_private
from secagg.net.site.joining import Participation
from secagg.net.site.remote_aggregator import has_sent
from secagg.net.site.stating import Stated, Waiting, another_process
from secagg.roles import Checked, limits, no_metrics, upload_id
from secagg.roles.fingerprints import Fingerprints
from secagg.weights.borrowed import borrowed
from secagg.weights.parts import Part

Progress = Callable[[int, int], object] | None


@dataclass(frozen=True, repr=False)
class Submission:
    update: Any
    degree: int | None
    clip: bool
    metrics: object
    fingerprints: Fingerprints
    remedies: Sequence[str]  # for a rejection because of those


def submit(
    joined: Participation,
    what: Submission,
    progress: Progress,
    spelling: Spelling,
    waiting: Waiting | None = None,
) -> bool:
    """State an update if the round asks for that, and upload it with any metrics.

    Return False if the round goes on without it. `waiting` is told for whom the site waits. If
    another round has taken this one's place, `joined` becomes that one.
    """
    if what.metrics is not None and joined.federation.configuration.privacy:
        raise no_metrics()
    while (is_taken := _submit_once(joined, what, progress, spelling, waiting)) is None:
        if not joined.move_on():
            if what.fingerprints:
                fingerprints.require_alike(joined.aggregator, joined.number, what.remedies)
            stating.say_why_left_out(joined)
            return False
    return is_taken


def _submit_once(
    joined: Participation,
    what: Submission,
    progress: Progress,
    spelling: Spelling,
    waiting: Waiting | None,
) -> bool | None:
    """Return None if the round takes no upload from this site, before any of one has left."""
    aggregator, number = joined.aggregator, joined.number
    status, attempt = aggregator.status(), 0
    if status["ended"] < number:
        status = aggregator.settled()
    if status["ended"] >= number and not joined.own_record().get("receipt"):
        return None
    if status["round"] == number and (earlier := status["upload"]):
        if has_sent(status):
            raise RoundError(f"this site has sent its update for round {number} already")
        attempt = earlier["attempt"] + 1
    if _lacks_privacy(joined):
        return False
    if joined.sits_out(what.degree):
        log.info("this site's sample count is 0, so it is left out of round %d", number)
        return joined.abstain()
    trained_as = what.update.trained_as if isinstance(what.update, Part) else None
    update, degree = borrowed(what.update), joined.stated(what.degree)
    fingerprints.send(joined, what.fingerprints)
    stated = stating.state(joined, status, update, degree, what.clip, trained_as, waiting)
    if stated is None or not (stated.ranges or _reserve(joined)):
        return None
    if _lacks_privacy(joined):
        return False
    options = what.clip, attempt, trained_as
    try:
        checked, segments = stated.client.upload(
            update, degree, *options, ranges=stated.ranges, is_stated=stated.is_same
        )
    except (RangeError, RoundError):
        if stated.is_same:
            raise
        return stating.withdraw(joined)
    _warn(joined, checked, what.clip, spelling)
    if what.metrics is not None:  # these go first, because the last segment may close the round
        site_metrics.send(joined, what.metrics, what.degree)
    try:
        return _upload(joined, stated, segments, progress)
    finally:
        aggregator.spoiled = aggregator.spoiled or stated.client.spoiled


def _reserve(joined: Participation) -> bool:
    """Keep the round from giving way, as ranges do. Return False if it has ended without the site.

    An upload that has begun never goes to another round, so the site must know this beforehand.
    """
    try:
        joined.aggregator.routes.reserve(joined.number)
    except RoundError:
        return _receipt(joined) is not None
    return True


def _lacks_privacy(joined: Participation) -> bool:
    if lacks := is_less_private(joined.federation, joined.aggregator.federation):
        text = "round %d lacks the privacy that the file asks for, so nothing is sent"
        log.warning(text, joined.number)
    return lacks


def _upload(
    joined: Participation, stated: Stated, segments: Iterator[bytes], progress: Progress
) -> bool:
    joined.has_uploaded = True
    for sent, segment in enumerate(segments, 1):
        try:
            is_taken = _send(joined, segment)
        except MessageError as error:
            if stated.is_same or error.code != "degree":
                raise
            return stating.withdraw(joined)
        if not is_taken:
            log.warning("round %d closed before this site's update arrived", joined.number)
            return False
        if progress:
            progress(sent, stated.client.segment_count)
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
    raise another_process(joined)


def _receipt(joined: Participation) -> str | None:
    """Return the id of the complete upload that the round has from this site, if it has one."""
    if (status := joined.status())["round"] == joined.number:
        return status["receipt"]
    return joined.own_record().get("receipt")


def _warn(joined: Participation, update: Checked, clip: bool, spelling: Spelling) -> None:
    client = joined.client
    for warning in (
        limits.unused(client.configuration, clip, spelling),
        limits.of_cut(client.parameters, update.cut, "the update", spelling),
    ):
        if warning:
            warnings.warn(warning, LimitWarning, stacklevel=5)  # the caller of `Round.submit`
    if heavy := limits.of_norm(client.scheme, update.norm, "the update", spelling):
        log.warning("%s", heavy)
    if update.changes and not any(update.changes.values()):
        log.warning(
            "the update equals round %d's model; is it the one that trained?", joined.number
        )
