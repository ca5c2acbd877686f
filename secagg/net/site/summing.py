"""A site's part in a sum: it asks for one, sends its values once all have asked, and reads it."""

import logging
import os
import threading
import time
from collections.abc import Iterable, Set
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

from secagg._util.logs import log
from secagg.audit import spending
from secagg.audit.sums import description_in, read_sum
from secagg.errors import MessageError, MismatchError, RoundError, SecAggError, UsageError
from secagg.net.site.agreement import GET_THE_FILE, DisagreementError, other_parties
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.net.site.routes import AggregatorRoutes
from secagg.net.site.stating import QUIET_SECONDS
from secagg.roles import Announcement, ClientRole, Noise, Rosters, SumMemory
from secagg.storage import earlier_sums
from secagg.sums import limbs
from secagg.sums.description import Description, checked_name, differences, label_of
from secagg.sums.entries import Entry
from secagg.sums.summand import Summand
from secagg.weights.names import some

_SAME = "run the same script at every site, and give pandas objects the same labels and axis names"


class SiteSums:
    """The sums of one connection, which makes one at a time."""

    def __init__(self, aggregator: RemoteAggregator, threads: int | None) -> None:
        self._aggregator, self._threads, self._lock = aggregator, threads, threading.Lock()
        self._sites: dict[str, frozenset[bytes]] = {}  # of each sum that it has returned, by name

    @cached_property
    def _rosters(self) -> Rosters:
        folder = self._aggregator.folder() / "sums"
        memory = SumMemory(folder / "rosters")
        earlier_sums.merge_cohorts(memory, self._aggregator.public, folder / "cohorts")
        return Rosters(memory)

    def add_up(self, summand: Summand, same_sites_as: str | None) -> Any:
        """Return the sum over all sites, in the form of this site's summand."""
        earlier = None if same_sites_as is None else checked_name(same_sites_as)
        with self._lock:
            if earlier and earlier not in self._sites:
                cause = f"this connection has not made the sum {earlier!r}; ask for that one first"
                raise UsageError(cause, option="same_sites_as")
            sites = self._sites[earlier] if earlier else None
            number = _Call(self._aggregator, summand, sites, self._rosters, self._threads).run()
            return self._fetch(number, summand)

    def _fetch(self, number: int, summand: Summand) -> Any:
        aggregator, own = self._aggregator, summand.description
        record, site = aggregator.audit_log().sums.record(number), aggregator.identity.public
        if (theirs := description_in(record)) != own:
            asked = differences({"the sites then": theirs, aggregator.own_name(): own})
            raise MismatchError(
                f"the sum {own.name!r} is done, and is not what this site asks for: {asked}",
                remedies=["pass a new name= at every site", "ask for the same"],
            )
        messages = aggregator.routes.sum_result(number)
        entry = Entry(aggregator.folder() / "sums", aggregator.identity, summand)
        proposal, result = read_sum(
            messages,
            aggregator.public,
            record,
            aggregator.witnesses,
            predates_verification=entry.predates_verification,
        )
        if not proposal.is_current:
            log.warning("the sum %r is from an earlier release, and cannot be verified", own.name)
        if site not in proposal.roster:
            is_first = all(site in sites for sites in self._sites.values())
            text = "the sum %r is from before this site joined, and lacks its values"
            text += "; so do any further sums from that time" * is_first
            log.log(logging.WARNING if is_first else logging.INFO, text, own.name)
        self._sites[own.name] = frozenset(proposal.roster)
        return summand.total(result)


class _Call:
    """One call of `site.sum`. With `sites`, it sends only to a sum of exactly those."""

    def __init__(
        self,
        aggregator: RemoteAggregator,
        summand: Summand,
        sites: Set[bytes] | None,
        rosters: Rosters,
        threads: int | None,
    ) -> None:
        self._aggregator, self._sites, self._threads = aggregator, sites, threads
        self._description, self._id = summand.description, os.urandom(16).hex()
        self._rosters = rosters
        self._entry = Entry(aggregator.folder() / "sums", aggregator.identity, summand)
        self._tried: bytes | None = None  # the last announcement to which it has sent

    def run(self) -> int:
        """Return the sum's number, once it is done."""
        aggregator = self._aggregator
        aggregator.status()  # this notices a change to the federation file
        aggregator.own_name()
        # A site that cannot send must raise before it asks, or the others would send in vain.
        privacy = self._description.configuration((files := aggregator.files.versions())[0]).privacy
        if self._entry.earlier() is None and privacy:
            ledger = spending.ledger_of(aggregator.identity, aggregator.state, *files)
            ledger.admit(b"", Noise.of(privacy))
        try:
            return self._take_part()
        except BaseException:
            with suppress(SecAggError), closing(aggregator.link.impatient()) as link:
                AggregatorRoutes(link).withdraw_call(self._id)
            raise

    def _take_part(self) -> int:
        """Ask for the sum, and send to each try of it until it is done."""
        aggregator, name, asked = (
            self._aggregator,
            self._description.name,
            self._description.to_bytes(),
        )
        quiet_until, told = time.monotonic() + QUIET_SECONDS, None
        while (status := aggregator.routes.call_sum(self._id, asked))["state"] != "done":
            state, problem = status["state"], status["problem"]
            if state == "conflict":
                cause = f"the sites have asked for different sums: {problem}"
                raise MismatchError(cause, remedies=[_SAME])
            if state == "failed":
                cause = f"the sum {name!r} has failed: {problem}"
                raise RoundError(f"{cause}. Once that is mended, every site can ask for it again")
            if state == "open":
                self._send(int(status["sum"] or 0), status["attempt"])
                continue
            in_effect = aggregator.status()["file"]["in_effect"]
            for version in aggregator.files.versions():
                if version.fingerprint == in_effect:
                    self._require_sites(version.roster)
            news = problem or (status["awaited"] and f"it waits for {some(status['awaited'])}")
            level = logging.WARNING if time.monotonic() > quiet_until else logging.INFO
            if news and (level, news) != told:
                told = level, news
                log.log(level, "the sum %r is not done: %s", name, news)
        return int(status["sum"] or 0)

    def _require_sites(self, roster: Iterable[bytes]) -> None:
        if self._sites not in (None, set(roster)):
            raise RoundError(
                f"a site has joined or left before the sum {self._description.name!r}, so it would "
                "not fit the earlier sums of its analysis; nothing is sent",
                remedies=["begin the analysis again, with a new name= at every site"],
            )

    def _announced(self, number: int) -> Announcement | None:
        try:
            signed = self._aggregator.routes.sum_announcement(number)
        except RoundError:  # the try has ended meanwhile
            return None
        self._aggregator.status()  # the site's file may have changed while it waited
        return Announcement.verified(signed, self._aggregator.public)

    def _send(self, number: int, attempt: int) -> None:
        """Send the site's values, unless this try ends meanwhile."""
        aggregator, description = self._aggregator, self._description
        if not (announcement := self._announced(number)):
            return
        if description.clip_norm and self._tried not in (None, announcement.message):
            raise RoundError(
                f"a try of the sum {description.name!r} has ended without a result, and another "
                "would spend more of this site's privacy budget; to do that, ask for the sum again"
            )
        self._require_sites(announcement.proposal.roster)
        asked = announcement, description, number
        join = partial(_joined, aggregator, *asked, self._rosters, self._threads)
        try:
            client = join()
        except DisagreementError:  # a change to the file may have taken effect a moment ago
            if not self._announced(number):
                return
            client = join()
        vector = self._entry.enter()
        self._tried = announcement.message
        checked, segments = client.upload(limbs.tensors(vector, description.limbs), attempt=attempt)
        if checked.cut:  # only a private round takes such values
            text = "the sum %r has NaN or a huge value, so this site adds zero"
            log.warning(text, description.name)
        with suppress(RoundError):
            for segment in segments:
                try:
                    aggregator.routes.send_sum_segment(number, segment)
                except MessageError as error:
                    if error.code in ("attempt", "wrong-round"):  # another process, or another try
                        return
                    if error.code != "duplicate":  # an earlier acknowledgement was lost
                        raise


def _joined(
    aggregator: RemoteAggregator,
    announcement: Announcement,
    description: Description,
    number: int,
    rosters: Rosters,
    threads: int | None,
) -> ClientRole:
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
                rosters=rosters,
            )
        except MessageError as error:
            if error.code not in ("policy", "stranger"):
                raise
            errors.append(error)
        except RoundError as error:
            raise RoundError(federation.named(str(error)), option=error.option) from None
        else:
            if federation is not versions[0]:
                aggregator.status()  # it says whether the open round keeps the earlier version
            aggregator.files.note_match(federation)
            return client
    first = errors[0]
    raise DisagreementError(first.code, first.cause, option=first.option, remedies=[GET_THE_FILE])
