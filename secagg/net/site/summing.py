"""A site's part in a sum: it asks for one, sends its values once all have asked, and reads it."""

import logging
import os
import time
from contextlib import closing, suppress
from typing import Any

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.audit import spending
from secagg.audit.sums import description_in, read_sum
from secagg.errors import MessageError, MismatchError, RoundError, SecAggError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.net.http.status import SumStatus
from secagg.net.site.agreement import GET_THE_FILE, DisagreementError, other_parties
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.net.site.routes import AggregatorRoutes
from secagg.net.site.stating import QUIET_SECONDS
from secagg.roles import Announcement, ClientRole, Noise, agreement
from secagg.sums import limbs
from secagg.sums.description import Description, differences, label_of
from secagg.sums.entries import Entry
from secagg.sums.summand import Summand
from secagg.weights.names import some

_SAME = "run the same script at every site, and give pandas objects the same labels and axis names"


def add_up(aggregator: RemoteAggregator, summand: Summand, threads: int | None) -> Any:
    """Return the sum over all sites, in the form of this site's summand."""
    aggregator.status()  # this notices a change to the federation file
    aggregator.own_name()
    description, call = summand.description, os.urandom(16).hex()
    # A site that cannot send must raise before it asks, or the others would send in vain.
    privacy = description.configuration(aggregator.files.versions()[0]).privacy
    entry = Entry(aggregator.folder() / "sums", aggregator.identity, summand)
    if entry.earlier() is None and privacy:
        ledger = spending.ledger_of(
            aggregator.identity, aggregator.state, *aggregator.files.versions()
        )
        ledger.admit(b"", Noise.of(privacy))
    try:
        number = _take_part(aggregator, call, description, entry, threads)
    except BaseException:
        with suppress(SecAggError), closing(aggregator.link.impatient()) as link:
            AggregatorRoutes(link).withdraw_call(call)
        raise
    return _fetch(aggregator, number, summand)


def _take_part(
    aggregator: RemoteAggregator,
    call: str,
    description: Description,
    entry: Entry,
    threads: int | None,
) -> int:
    """Ask for a sum, and send to each try of it until it is done. Return its number."""
    name, quiet_until, told, tried = description.name, time.monotonic() + QUIET_SECONDS, None, None
    while (status := aggregator.routes.call_sum(call, description.to_bytes()))["state"] != "done":
        state, problem = status["state"], status["problem"]
        if state == "conflict":
            cause = f"the sites have asked for different sums: {problem}"
            raise MismatchError(cause, remedies=[_SAME])
        if state == "failed":
            cause = f"the sum {name!r} has failed: {problem}"
            raise RoundError(f"{cause}. Once that is mended, every site can ask for it again")
        if state == "open":
            announcement = _announced(aggregator, status)
            if description.clip_norm and announcement and tried not in (None, announcement.message):
                raise RoundError(
                    f"a try of the sum {name!r} has ended without a result, and another would "
                    "spend more of this site's privacy budget; to do that, ask for the sum again"
                )
            if announcement:
                tried = announcement.message
                _send(aggregator, announcement, status, description, entry, threads)
            continue
        aggregator.status()
        news = problem or (status["awaited"] and f"it waits for {some(status['awaited'])}")
        level = logging.WARNING if time.monotonic() > quiet_until else logging.INFO
        if news and (level, news) != told:
            told = level, news
            log.log(level, "the sum %r is not done: %s", name, news)
    return int(status["sum"] or 0)


def _announced(aggregator: RemoteAggregator, status: SumStatus) -> Announcement | None:
    try:
        signed = aggregator.routes.sum_announcement(int(status["sum"] or 0))
    except RoundError:  # the try has ended meanwhile
        return None
    aggregator.status()  # the site's file may have changed while it waited
    return Announcement.verified(signed, aggregator.public)


def _send(
    aggregator: RemoteAggregator,
    announcement: Announcement,
    status: SumStatus,
    description: Description,
    entry: Entry,
    threads: int | None,
) -> None:
    """Send the site's values, unless this try ends meanwhile."""
    number, routes = int(status["sum"] or 0), aggregator.routes
    try:
        federation, client = _joined(aggregator, announcement, description, number, threads)
    except DisagreementError:
        aggregator.status()  # a change to the file may have taken effect a moment ago
        if not _announced(aggregator, status):
            return
        federation, client = _joined(aggregator, announcement, description, number, threads)
    try:
        vector = entry.enter(announcement.proposal)
    except RoundError as error:
        raise RoundError(federation.named(worded(error, FILE_KEYS)), option=error.option) from None
    tensors = limbs.tensors(vector, description.limbs)
    checked, segments = client.upload(tensors, attempt=status["attempt"])
    if checked.cut:  # only a private round takes such values
        log.warning("the sum %r has NaN or a huge value, so this site adds zero", description.name)
    with suppress(RoundError):
        for segment in segments:
            try:
                routes.send_sum_segment(number, segment)
            except MessageError as error:
                if error.code in ("attempt", "wrong-round"):  # another process, or another try
                    return
                if error.code != "duplicate":  # the acknowledgement of an earlier try was lost
                    raise


def _joined(
    aggregator: RemoteAggregator,
    announcement: Announcement,
    description: Description,
    number: int,
    threads: int | None,
) -> tuple[Federation, ClientRole]:
    """Check an announced sum against the site's own description, and its own federation file."""
    proposal, errors = announcement.proposal, []
    for federation in (versions := aggregator.files.versions()):
        try:
            if cause := other_parties(proposal, federation, "your federation file"):
                raise MessageError("policy", cause, option="roster")
            files = federation, aggregator.federation
            client = ClientRole(
                aggregator.identity,
                announcement,
                description.configuration(federation),
                federation.committee,
                plan=description.digest,
                label=label_of(number),
                threads=threads,
                ledger=spending.ledger_of(aggregator.identity, aggregator.state, *files),
            )
            # The site applies the rule on repeats too, so the waivers must be its own.
            agreement.require_may_reveal(proposal, client.configuration.may_reveal)
            if federation is not versions[0]:
                aggregator.status()  # it says whether the open round keeps the earlier version
            aggregator.files.note_match(federation)
            return federation, client
        except MessageError as error:
            if error.code not in ("policy", "stranger"):
                raise
            errors.append(error)
    first = errors[0]
    raise DisagreementError(first.code, first.cause, option=first.option, remedies=[GET_THE_FILE])


def _fetch(aggregator: RemoteAggregator, number: int, summand: Summand) -> Any:
    own, record = summand.description, aggregator.audit_log().sums.record(number)
    if (theirs := description_in(record)) != own:
        asked = differences({"the sites then": theirs, aggregator.own_name(): own})
        raise MismatchError(
            f"the sum {own.name!r} is done, and is not what this site asks for: {asked}",
            remedies=["pass a new name= at every site", "ask for the same"],
        )
    proposal, result = read_sum(aggregator.routes.sum_result(number), aggregator.public, record)
    if is_past := aggregator.identity.public not in proposal.roster:  # warn once for a run of them
        tell = log.info if aggregator.has_taken_past_sum else log.warning
        text = "the sum %r is from before this site joined, and lacks its values; so may the next"
        tell(text, own.name)
    aggregator.has_taken_past_sum = is_past
    return summand.total(result)
