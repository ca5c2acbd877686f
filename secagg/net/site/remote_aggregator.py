"""A party's connection to the aggregator. The site API and the commands all work through it."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from secagg._util.files import PathLike
from secagg._util.logs import log
from secagg.audit.records import Record
from secagg.audit.seen import SeenRecords
from secagg.errors import RoundError, UnreachableError, UsageError
from secagg.federation.file import Federation
from secagg.net.http.link import Link
from secagg.net.http.status import Status
from secagg.net.site.agreement import FileVersions
from secagg.net.site.audit_log import AuditLog
from secagg.net.site.routes import AggregatorRoutes
from secagg.wire.identity import Identity, folder_of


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
        if site := (federation or self.federation).site_of(self.identity.public):
            return site.name
        cause = f"{self.identity!r} is not among the federation's sites"
        raise UsageError(cause, option="identity")

    def audit_log(self) -> AuditLog:
        with suppress(UsageError):  # the party has no folder
            return AuditLog(self.routes, self.public, SeenRecords(self.folder()), self.folder())
        return AuditLog(self.routes, self.public, self._seen_in_memory, None)

    def records(self, first: int) -> list[Record]:
        return self.audit_log().records(first)

    def status(self, seen: int | None = None) -> Status:
        """Fetch the status, and notice any change to the federation file."""
        status = self.routes.status(seen)
        self.files.refresh(status["round"])
        return status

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
