"""A site's statement, and its wait for the round's ranges.

Whether a site goes on must not depend on its update, or an aggregator could search for the update's
levels with ranges that are too small. The one exception is a site that has stated another update
before a restart. It knows that from its own marks, and never on the aggregator's word.
"""

import time
from collections.abc import Callable, Iterator
from copy import copy
from typing import NamedTuple

from secagg._util.logs import log
from secagg.errors import MessageError, RoundError
from secagg.net.http.status import BEFORE_RANGES, Status
from secagg.net.site.joining import Participation
from secagg.roles import ClientRole, model_digest, upload_id
from secagg.roles.client import TrainedAs
from secagg.storage.journals import StatedUpdates
from secagg.weights import Weights
from secagg.weights.names import some

Waiting = Callable[[str], object]
LATE = "If this site often needs that long, ask the coordinator to raise the deadline"
QUIET_SECONDS = 5.0  # a shorter wait is logged as information, and not as a warning


class Stated(NamedTuple):
    """What a site needs for its upload."""

    client: ClientRole
    ranges: bytes
    is_same: bool  # False if the ranges may count another update of this site's than the present


def another_process(joined: Participation) -> RoundError:
    return RoundError(
        f"another process with this site's key is sending, or has sent, an update for round "
        f"{joined.number}, so this one does not count; run one at a time"
    )


def state(
    joined: Participation,
    status: Status,
    update: Weights,
    degree: int | None,
    clip: bool,
    trained_as: TrainedAs,
    waiting: Waiting | None,
) -> Stated | None:
    """State the update if the round still takes that, and wait for the ranges.

    Return None if the round goes on without this site, or has ended.
    """
    aggregator, client = joined.aggregator, joined.client
    if not client.has_statements:
        return Stated(client, b"", is_same=True)
    earlier = status["statement"] if status["round"] == joined.number else None
    attempt = earlier["attempt"] + 1 if earlier else 0
    # A role takes it that its statement counts, which only the receipt can show. So a copy states.
    segments = copy(client).statement(update, degree, clip, attempt, trained_as)
    round_id = client.announcement.opening.round_id
    stated = StatedUpdates(aggregator.folder(), aggregator.identity, round_id)
    own, before = stated.mark(model_digest(update) + f"{degree}".encode()), stated.marks()
    is_repeat, sent = before == {own}, None
    is_due = not (is_repeat and earlier and earlier["receipt"])
    if is_due and (status["round"], status["phase"]) == (joined.number, "stating"):
        stated.add(own)
        sent, is_whole = _send(joined, segments)
        before = set() if is_whole else before  # it has replaced any earlier one
    status = _wait(joined, waiting)
    counted = status["statement"] if status["round"] == joined.number else None
    if not (counted and counted["receipt"]) or status["rejection"]:
        return None
    is_counted = sent == counted["receipt"]
    if not (is_counted or before):
        raise another_process(joined)
    try:
        ranges = aggregator.routes.ranges(joined.number)
    except RoundError:
        return None
    return Stated(copy(client), ranges, is_same=is_counted or is_repeat)


def _send(joined: Participation, segments: Iterator[bytes]) -> tuple[str | None, bool]:
    """Return the statement's id, and whether the round has acknowledged all of it."""
    sent = None
    for segment in segments:
        sent = upload_id(segment).hex()
        try:
            joined.aggregator.routes.send_segment(joined.number, segment)
        except RoundError:  # the statements have closed, perhaps with this one
            return sent, False
        except MessageError as error:
            if error.code == "attempt":
                raise another_process(joined) from None
            if error.code != "duplicate":  # the acknowledgement of an earlier try was lost
                raise
    return sent, True


def _wait(joined: Participation, waiting: Waiting | None) -> Status:
    """Wait until the round has its ranges, or has ended. Meanwhile, say for whom it waits."""
    number, quiet_until = joined.number, time.monotonic() + QUIET_SECONDS
    told: tuple[list[str], bool] | None = None

    def ready(status: Status) -> bool:
        nonlocal told
        if status["round"] != number:
            return status["ended"] >= number
        is_long = waiting is None and time.monotonic() > quiet_until
        awaited = status["awaited"] if status["phase"] == "stating" else []
        if awaited and told != (awaited, is_long):
            told, left = (awaited, is_long), status["seconds_left"]
            text = f"round {number} waits for {some(awaited)}, for at most {left:,} more seconds"
            (waiting or (log.warning if is_long else log.info))(text)
        return status["phase"] not in BEFORE_RANGES

    return joined.aggregator.wait(ready)


def say_why_left_out(joined: Participation) -> None:
    status, why = joined.status(), "the round has ended"
    if status["round"] == joined.number:
        why = status["rejection"] or "the round has set its ranges without it"
    elif status["ended"] >= joined.number and (own := joined.own_record())["outcome"] == "rejected":
        why = own["reason"] or why
    elif failure := joined.failure():
        return log.warning("round %d has failed: %s", joined.number, failure)
    if why.startswith("the round has") and not joined.seconds_left:
        why += f". {LATE}"
    log.warning("round %d goes on without this site's update: %s", joined.number, why)


def withdraw(joined: Participation) -> bool:
    """Tell the round not to wait for an update that does not fit its ranges. Return False."""
    log.warning(
        "round %d has set its ranges for the update that this site stated earlier. This one does "
        "not fit them, or has another sample count, so the site sits the round out",
        joined.number,
    )
    joined.abstain()
    return False
