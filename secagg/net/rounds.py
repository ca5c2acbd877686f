"""The aggregator's sequence of rounds, each result the next reference.

Nothing of an open round is stored but its federation file, its random seeds, its announcement,
who sits it out, whether it has closed, the key holders' answers, and the signed segments as they
came. A restart replays those through the same `Aggregator`.
"""

import math
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256

from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.records import Record, record_of
from secagg.federation.store import Store
from secagg.federation.watched import Watched
from secagg.net.board import Board
from secagg.net.changes import Changes
from secagg.net.history import History
from secagg.net.holding import CommitteeHolding, Holding, ServiceHolding
from secagg.net.journal import UPLOADS, SegmentJournal
from secagg.net.link import log
from secagg.roles import Aggregator, Job, Phase, jobs, precision
from secagg.wire.identity import Identity

# Codes by which the key holder is set up wrongly, which can be mended with nothing lost.
_MENDABLE = ("stranger", "unauthenticated", "http")
_TICK = 1.0  # seconds between looks at the federation file


@dataclass
class Round:
    number: int
    federation: Federation  # as it was when the round was announced
    job: Job
    aggregator: Aggregator
    deadline: float = math.inf  # by time.monotonic()
    excused: frozenset[bytes] = frozenset()  # the sites that have stated a degree of 0

    def is_complete(self) -> bool:
        roster, aggregator = self.federation.roster, self.aggregator
        heard = {roster[seat] for seat in (*aggregator.senders, *aggregator.rejected)}
        return len(heard | self.excused) == len(roster)


class _Interrupted(Exception):
    """The service stops, or the file has changed under a round that is not announced yet."""


class Rounds:
    """`run` drives the rounds on a thread of its own. Requests read `current`."""

    def __init__(
        self,
        file: Watched,
        identity: Identity,
        store: Store,
        changes: Changes,
        observe: Callable[[Record], None],
        threads: int | None,
        drop: int | None = None,
    ) -> None:
        """`drop` is the number of a stored round that is to end without a result."""
        self._file = file
        self._identity = identity
        self._store = store
        self._journal = SegmentJournal(store)
        self._changes = changes
        self._observe = observe
        self._threads = threads
        self._replaced: Federation | None = None  # whose round the start has replaced
        self._stop = threading.Event()
        self._fault: str | None = None
        self.wake = threading.Event()
        self.history = History(store, identity.public, file.latest.model)
        number = self.history.standing.ended + 1
        self._drop = drop if drop == number and store.get("open/announcement") else None
        if drop != self._drop:
            log.warning(
                "round %d is not open, so nothing is dropped; round %d is due", drop, number
            )
        self.board = Board(changes, self._tick)
        self.holding: Holding | None = None
        self.current: Round | None = None  # once it is announced, and replayed
        self.segment_limit = 0
        # Built here, so that a setting that cannot work stops the service at once.
        self.proposed = self._propose(starting=True)
        self.history.begin()

    @property
    def finished(self) -> bool:
        return self.proposed is None

    @property
    def problem(self) -> str | None:
        """What holds the round up."""
        return self._fault or self.board.problem

    def stop(self) -> None:
        for event in (self._stop, self.wake, self.board.wake):
            event.set()

    def excuse(self, number: int, site: bytes) -> None:
        """Do not wait for this site in the open round."""
        with self._store.transaction():
            this = self.current
            if this is None or this.number != number or this.aggregator.phase is not Phase.OPEN:
                raise RoundError(f"round {number} is not open")
            if site not in this.federation.roster:
                raise MessageError("stranger", "only a site can sit a round out", party=site)
            self._store.put("open/excused", sorted(excused := this.excused | {site}))
            this.excused = excused
        self.wake.set()

    def sweep(self) -> None:
        """Delete the unsealed uploads, and what a round that has ended left behind."""
        shutil.rmtree(self._store.folder / "spool", ignore_errors=True)
        if not self._store.get("open/announcement"):
            shutil.rmtree(self._store.folder / UPLOADS, ignore_errors=True)

    def _terms(self, starting: bool) -> Federation | None:
        """The open round's file, or else the latest if another round is due."""
        latest, store = self._file.read(), self._store
        is_due = self.history.standing.released < (latest.rounds or math.inf)
        if not store.get("open/announcement"):
            return latest if is_due else None
        # State from before files were stored has none.
        kept = Federation.parse(store.get_bytes("open/federation") or latest.text, latest.folder)
        # Protocol 1's sites can join again, and may have been restarted with the new file too.
        is_free = kept.key_holder and latest.key_holder and not self._journal.holds_uploads
        is_undone, self._replaced = latest == self._replaced, None
        if not (is_free and (starting or is_undone)):
            return kept
        if not is_due:
            store.delete("open/")
            return None
        if starting and kept != latest:
            self._replaced = kept
        return latest

    def _propose(self, starting: bool = False) -> Round | None:
        store, number = self._store, self.history.standing.ended + 1
        self.sweep()
        if (federation := self._terms(starting)) is None:
            self.board.serve(None)
            return None
        job = federation.job(self.history.model)
        aggregator = Aggregator.for_job(
            self._identity,
            job,
            key_holder=federation.key_holder.identity if federation.key_holder else None,
            key_holders=federation.committee.members if federation.holders else None,
            roster=federation.roster,
            label=federation.label(number),
            threads=self._threads,
            spool=store.folder / "spool",
            journal=self._journal,
        )
        terms = sha256(aggregator.proposal + federation.rule.encode()).digest()
        with store.transaction():
            if store.get("open/terms") != [terms]:
                if self._journal.holds_uploads:
                    raise UsageError(
                        f"round {number} holds uploads, and the federation file has changed its "
                        f"terms; undo that for one start, or delete {self._journal.folder} to drop "
                        "them"
                    )
                for name in ("open/announcement", "open/closed", "open/excused"):
                    store.delete(name)
                store.put("open/terms", [terms])
            store.put_bytes("open/federation", federation.text)
        self.segment_limit = max(self.segment_limit, jobs.largest_segment(job))
        self.board.serve(federation, aggregator.proposal)
        excused = frozenset(store.get("open/excused"))
        return Round(number, federation, job, aggregator, excused=excused)

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                if self.proposed is None or self.proposed.aggregator.phase is not Phase.PROPOSED:
                    self.proposed = self._propose()
                    self._changes.note()
                if self.proposed is None:
                    self._fault = None
                    self._tick()
                    self._stop.wait(_TICK)
                else:
                    self._run(self.proposed)
            except _Interrupted:
                pass
            except Exception as error:
                # The round is neither over nor lost: like a restart, the next try replays it.
                if not self._stop.is_set():
                    self._fault = _told(error)
                    log.error("%s", self._fault, exc_info=not isinstance(error, SecAggError))
                    self._stop.wait(2)

    def _tick(self) -> None:
        latest, proposed = self._file.read(), self.proposed
        self.history.notice(latest.model)
        is_outdated = self.current is None and proposed and proposed.federation != latest
        if is_outdated or latest == self._replaced or self._stop.is_set():
            raise _Interrupted

    def _run(self, this: Round) -> None:
        holding: Holding
        try:
            if this.federation.holders:
                holding = CommitteeHolding(this.federation, self.board)
            else:
                holding = ServiceHolding(this.federation, self._file, self._identity, self._stop)
            with closing(holding):
                self.holding = holding
                self._open(this, holding)
                self._end(this, self._failure(this, holding))
                holding.retire(this.aggregator)
        finally:
            self.current = self.holding = None
            this.aggregator.abort()

    def _open(self, this: Round, holding: Holding) -> None:
        aggregator, store = this.aggregator, self._store
        if announcement := store.get_bytes("open/announcement"):
            aggregator.open(announcement)
        else:
            holding.open(aggregator, self.history.model)
            store.put("open/announcement", [aggregator.announcement])
        self._journal.replay(aggregator)

    def _failure(self, this: Round, holding: Holding) -> str | None:
        """Run an open round to its end, and say why it has no result."""
        aggregator, store = this.aggregator, self._store
        if this.number == self._drop:
            return "the coordinator dropped it"
        try:
            if store.get("open/closed"):
                aggregator.close()
            this.deadline = time.monotonic() + this.federation.deadline
            self.current, self._fault = this, None
            self._changes.note()
            log.info("round %d is %s", this.number, aggregator.phase)
            if aggregator.phase is Phase.OPEN:
                self._collect(this, holding)
                aggregator.close()
                if not store.get("open/closed"):  # protocol 2 has noted more there
                    store.put("open/closed", [b"yes"])
            holding.conclude(aggregator)
        except (RoundError, MessageError) as error:
            if isinstance(error, MessageError) and error.code in _MENDABLE:
                raise
            return _told(error)
        return None

    def _collect(self, this: Round, holding: Holding) -> None:
        """Wait for every site, or for the deadline."""
        while not this.is_complete() and time.monotonic() < this.deadline:
            if not self.wake.wait(min(this.deadline - time.monotonic(), _TICK)):
                holding.watch()
            self.wake.clear()
            self._tick()

    def _end(self, this: Round, failure: str | None) -> None:
        aggregator = this.aggregator
        aggregator.abort()  # which takes back no release
        result = aggregator.result
        warning = precision.of_result(this.job, result, FILE_KEYS) if result else None
        record = record_of(this.federation, this.number, aggregator, failure, warning, this.excused)
        self.history.end(aggregator, record)
        self.current = self._fault = self._replaced = None
        self.board.serve(None)
        self._observe(record)


def _told(error: Exception) -> str:
    """An error, for the coordinator and the sites."""
    if isinstance(error, SecAggError):
        return worded(error, FILE_KEYS)
    return str(error) or repr(error)
