"""A site's upload, and whether it is the one that the round counts."""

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
from secagg.net.site.remote_aggregator import RemoteAggregator, Seat, has_sent
from secagg.roles import Checked, limits, no_metrics, precision, upload_id

Progress = Callable[[int, int], object] | None


@dataclass(frozen=True, repr=False)
class Submission:
    update: Any
    degree: int | None
    clip: bool
    metrics: object  # None for none


def submit(
    aggregator: RemoteAggregator,
    seat: Seat,
    what: Submission,
    progress: Progress,
    spelling: Spelling,
) -> bool:
    """Returns False if the round closed first."""
    if what.metrics is not None and seat.federation.configuration.privacy:
        raise no_metrics()
    client, number = seat.client, seat.number
    status, attempt = aggregator.status(), 0
    if status["ended"] < number:
        status = aggregator.settled()
    if status["round"] == number and status.get("upload"):
        if has_sent(status):
            raise RoundError(f"this site has sent its update for round {number} already")
        attempt = status["upload"]["attempt"] + 1
    if is_less_private(seat.federation, aggregator.federation):
        log.warning("round %d lacks the privacy that the file now asks, so nothing is sent", number)
        return False
    if seat.sits_out(what.degree):
        log.info("this site's degree is 0, so it is left out of round %d", number)
        return site_metrics.sit_out(aggregator, number)
    checked, segments = _prepared(seat, what, attempt)
    _warn(seat, checked, seat.stated(what.degree) or 1, what.clip, spelling)
    if what.metrics is not None:  # first, because the last segment may close the round
        site_metrics.send(aggregator, seat, what.metrics, what.degree)
    for sent, segment in enumerate(segments, 1):
        try:
            aggregator.link.call("POST", f"/v1/rounds/{number}/uploads", segment)
        except MessageError as error:
            if error.code not in ("duplicate", "attempt"):
                raise
            # A duplicate may say only that an acknowledgement was lost.
            own = upload_id(segment).hex()
            if error.code == "attempt" or _receipt(aggregator, seat, own) not in (None, own):
                raise _beaten(number) from None
        except RoundError:
            own = upload_id(segment).hex()
            if (receipt := _receipt(aggregator, seat, own)) is None:
                log.warning("round %d closed before this site's update arrived", number)
                return False
            if receipt != own:
                raise _beaten(number) from None
        if progress:
            progress(sent, client.segment_count)
    aggregator.sent = number
    return True


def _prepared(seat: Seat, what: Submission, attempt: int) -> tuple[Checked, Iterator[bytes]]:
    try:
        return seat.client.upload(what.update, seat.stated(what.degree), what.clip, attempt)
    except MismatchError as error:
        if not seat.federation.configuration.summed or error.aspect != "dtype":
            raise
        remedies = ["convert it to integers", "make it floats in the federation's model"]
        raise MismatchError(error.cause, tensor=error.tensor, remedies=remedies) from None
    except RangeError as error:
        if not seat.federation.configuration.summed or error.option or not error.remedies:
            raise
        remedies = ["use larger units", "give a tensor of floats its own {bound}"]
        raise RangeError(error.cause, tensor=error.tensor, remedies=remedies) from None


def _warn(seat: Seat, update: Checked, degree: int, clip: bool, spelling: Spelling) -> None:
    scheme, change = seat.client.scheme, update.largest_change
    coarse = precision.of_update(scheme, scheme.expected_error(degree), change, spelling, degree)
    for warning, kind in (
        (limits.unused(seat.client.configuration, clip, spelling), LimitWarning),
        (limits.of_cut(scheme.parameters, update.cut, "the update", spelling), LimitWarning),
        (coarse, PrecisionWarning),
    ):
        if warning:
            warnings.warn(warning, kind, stacklevel=4)  # the caller of `Round.submit`
    if heavy := limits.of_norm(scheme, update.norm, "the update", spelling):
        log.warning("%s", heavy)
    if update.changes and not change:
        log.warning("the update equals round %d's model; is it the one that trained?", seat.number)


def _beaten(number: int) -> RoundError:
    return RoundError(
        f"another process with this site's key is sending, or has sent, an update for round "
        f"{number}, so this one does not count; run one at a time"
    )


def _receipt(aggregator: RemoteAggregator, seat: Seat, own: str) -> Any:
    """Which whole upload the round has from this site, if any. Earlier releases say only that
    there is one, which is then taken to be its `own`."""
    status = aggregator.wait(lambda now: now["round"] == seat.number or now["ended"] >= seat.number)
    if status["round"] == seat.number:
        return status.get("receipt", own if has_sent(status) else None)
    name, [record, *_] = aggregator.own_name(seat.federation), aggregator.records(seat.number)
    [site] = (site for site in record["sites"] if site["name"] == name)
    return site.get("receipt", None if site["outcome"] == "absent" else own)
