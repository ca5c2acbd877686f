"""A party's connection to the aggregator. The site API and the commands all work through it."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from secagg._util.files import PathLike
from secagg._util.logs import log
from secagg.audit.records import Record
from secagg.audit.seen import SeenRecords
from secagg.errors import MessageError, RoundError, UnreachableError, UsageError
from secagg.federation import signed
from secagg.federation.file import Federation
from secagg.net.http.link import Link
from secagg.net.http.status import Status
from secagg.net.site.agreement import FileVersions
from secagg.net.site.audit_log import AuditLog
from secagg.net.site.routes import AggregatorRoutes
from secagg.roles import Witnesses
from secagg.wire.identity import Identity, folder_of

_PENDING_SECONDS = 0.5  # between the calls of a party that only a proposed file names


def has_sent(status: Status) -> bool:
    """Return whether the open round has a whole upload from the caller."""
    upload = status.get("upload")
    return bool(upload and upload["received"] == upload["segments"])


class RemoteAggregator:
    def __init__(
        self, files: FileVersions, identity: Identity, patience: float, state: PathLike | None
    ) -> None:
        self.identity, self.patience, self.state = identity, patience, state
        self.public = files.latest.aggregator.identity  # the aggregator's; a change takes a restart
        self.files = files
        self.spoiled: RoundError | None = None  # why the site has sent noise, if it ever has
        self.has_waited_to_join = False  # for the change that adds this party to take effect
        self._seen_in_memory = SeenRecords(None)
        self.link = Link(files.latest.aggregator, identity, patience)
        self.routes = AggregatorRoutes(self.link)

    def close(self) -> None:
        self.link.close()

    @property
    def federation(self) -> Federation:
        return self.files.latest

    def folder(self) -> Path:
        """Return this party's state folder. A site must have one, but a mere reader need not."""
        return folder_of(self.identity, self.public, self.state)

    def own_name(self, federation: Federation | None = None) -> str:
        """Return this site's name, or raise if this party is no site."""
        for version in [federation] if federation else self.files.versions():
            if site := version.site_of(self.identity.public):
                return site.name
        cause = f"{self.identity!r} is not among the federation's sites"
        raise UsageError(cause, option="identity")

    @property
    def witnesses(self) -> Witnesses:
        """The sites on whose signatures this party takes what it cannot compute itself."""
        sites = {site for version in self.files.versions() for site in version.roster}
        own, federation = self.identity.public, self.federation
        return Witnesses(
            own, sites, federation.committee.colluding, federation.configuration.min_clients
        )

    def audit_log(self) -> AuditLog:
        with suppress(UsageError):  # the party has no folder
            return AuditLog(self.routes, self.public, SeenRecords(self.folder()), self.folder())
        return AuditLog(self.routes, self.public, self._seen_in_memory, None)

    def records(self, first: int) -> list[Record]:
        return self.audit_log().records(first)

    def status(self, seen: int | None = None) -> Status:
        """Fetch the status, and follow any change to the federation file."""
        status, consent = self._status_as_member(seen), self.files.consent
        if consent and consent.follow(status["file"], self.routes):
            status = self._status_as_member(None)
            consent.follow(status["file"], self.routes)
        self.files.refresh(status["round"])
        return status

    def _status_as_member(self, seen: int | None) -> Status:
        """A newcomer waits here until the change that adds it has taken effect."""
        while True:
            try:
                return self.routes.status(seen)
            except MessageError as error:
                if error.code != "pending":
                    raise
            if not self.has_waited_to_join:
                self.has_waited_to_join = True
                log.warning(
                    "this party waits until the change that adds it to the federation takes "
                    "effect; `secagg status` says who has yet to accept it"
                )
            time.sleep(_PENDING_SECONDS)

    def is_ahead(self, status: Status) -> bool:
        """Return whether this party has the coordinator's file, and the round an earlier one."""
        own, told = self.federation.fingerprint, status["file"]
        return own == told["proposed"] or (own == told["in_effect"] and bool(told["earlier_round"]))

    def coordinators_file(self) -> Federation:
        nonce = os.urandom(signed.NONCE_BYTES)
        return signed.verified_file(self.federation, nonce, self.routes.file(nonce))

    def wait(self, ready: Callable[[Status], object]) -> Status:
        """Return the first status that is `ready`. Meanwhile, log what holds the rounds up."""
        logged, status = None, self.status()
        quiet_until = time.monotonic() + self.federation.grace
        while not ready(status):
            news, level = status["problem"], logging.WARNING
            if status["phase"] == "paused":
                news = "the coordinator has paused the federation, until `secagg resume`"
            elif status["request"] == "offer" and time.monotonic() < quiet_until:
                level = logging.INFO  # the parties never start at quite the same time
            elif news and not status["request"]:
                news = f"the aggregator reports a fault: {news}"
            if news and (level, news) != logged:
                logged = level, news
                log.log(level, "%s", news)
            status = self.status(status["serial"])
        return status

    def settled(self) -> Status:
        """Return the status, once the aggregator is not between two rounds."""
        give_up = time.monotonic() + self.patience

        def ready(status: Status) -> bool:
            is_stuck = bool(status["problem"]) and time.monotonic() > give_up
            return is_stuck or status["phase"] != "waiting"

        if (status := self.wait(ready))["phase"] == "waiting":
            raise UnreachableError(f"the aggregator cannot open a round: {status['problem']}")
        return status
