"""The aggregator's sequence of rounds, each result the next reference.

Nothing of an open round is stored but its federation file, its random seeds, its announcement,
who sits it out, whether it has closed, the key holders' answers and words, and the signed segments
and metrics as they came. A restart replays those through the same `AggregatorRole`.
"""

import math
import shutil
import threading
import time
from collections.abc import Callable
from hashlib import sha256

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.audit.records import FAILED, Attestations, Draft, Record, RecordedMetrics, draft_of
from secagg.errors import MessageError, RoundError, SecAggError, UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.changes import Changes
from secagg.net.server.history import History, Successor
from secagg.net.server.metrics import RoundMetrics
from secagg.net.server.orders import Orders
from secagg.net.server.request_queue import RequestQueue
from secagg.net.server.round import WORDS, Round, rolled_back
from secagg.roles import AggregatorRole, Phase
from secagg.storage import migrations
from secagg.storage.segments import UPLOADS, SegmentJournal
from secagg.storage.store import Store
from secagg.wire.identity import Identity

_TICK = 1.0  # seconds between looks at the federation file


class _Interrupted(Exception):
    """The service stops, or a round that is not announced yet is no longer the one that is due."""


class _RolledBack(Exception):
    """The coordinator has ordered a rollback, which ends the open round."""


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
        self._stop = threading.Event()
        self._fault: str | None = None
        self.wake = threading.Event()
        self.orders = Orders(store, self.rouse)
        self.history = History(store, identity, file.latest)
        if migrations.is_protocol_1(store.get_bytes("open/announcement")):
            reason = "it was open under protocol 1 when the aggregator was upgraded"
            record = draft_of(file.latest, self.history.checkpoint.ended + 1, FAILED, reason)
            self.history.end(record, {}, None, file.latest.keep_models)
        number = self.history.checkpoint.ended + 1
        self._drop = drop if drop == number and store.get("open/announcement") else None
        if drop != self._drop:
            log.warning(
                "round %d is not open, so nothing is dropped; round %d is due", drop, number
            )
        self.requests = RequestQueue(changes, self._tick)
        self.current: Round | None = None  # once it is announced, and replayed
        self.segment_limit = 0
        # Built here, so that a setting that cannot work stops the service at once.
        self.proposed = self._propose()
        self.history.begin()

    @property
    def rest(self) -> str | None:
        """Why no round of training is open or due: "paused" or "finished"."""
        if (this := self.proposed) and not this.is_evaluation:
            return None
        if self.orders.is_paused and not this:  # an evaluation ends first
            return "paused"
        return None if self._is_due or self._rollback is not None else "finished"

    @property
    def _rollback(self) -> int | None:
        return self.history.checkpoint.rollback

    @property
    def _is_due(self) -> bool:
        return self.history.checkpoint.released < (self._file.latest.rounds or math.inf)

    @property
    def problem(self) -> str | None:
        """What holds the round up."""
        return self._fault or self.requests.problem

    def stop(self) -> None:
        self._stop.set()
        self.rouse()

    def rouse(self) -> None:
        self.wake.set()
        self.requests.wake.set()
        self._changes.note()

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

    def keep_word(self, holder: bytes, word: bytes) -> None:
        """While that key holder's answer is due. A restart does not ask for an answer again."""
        if this := self.current:
            self._store.set_part(WORDS, this.federation.committee.members.index(holder), word)

    def sweep(self) -> None:
        """Delete the unsealed uploads, and what a round that has ended left behind."""
        shutil.rmtree(self._store.folder / "spool", ignore_errors=True)
        if not self._store.get("open/announcement"):
            shutil.rmtree(self._store.folder / UPLOADS, ignore_errors=True)

    def _is_wanted(self, *, is_evaluation: bool) -> bool:
        """Whether such a round is to open now."""
        orders = self.orders
        if orders.is_paused or self._rollback is not None or is_evaluation == self._is_due:
            return False
        is_news = orders.wants_evaluation and self.history.checkpoint.evaluated is None
        return not is_evaluation or is_news

    def _terms(self) -> Federation | None:
        """The open round's file, or else the latest if another round is due."""
        latest, store = self._file.read(), self._store
        is_due = self._is_due
        if not store.get("open/announcement"):
            return latest if self._is_wanted(is_evaluation=not is_due) else None
        return Federation.parse(store.get_bytes("open/federation"), latest.folder)

    def _propose(self) -> Round | None:
        store, number = self._store, self.history.checkpoint.ended + 1
        self.sweep()
        if (federation := self._terms()) is None:
            self.requests.serve(None)
            return None
        is_announced = bool(store.get("open/announcement"))
        is_evaluation = bool(store.get("open/evaluation")) if is_announced else not self._is_due
        scheme = federation.scheme(self.history.model)
        aggregator = AggregatorRole(
            self._identity,
            federation.configuration_for(self.history.model.layout),
            scheme,
            federation.committee,
            federation.roster,
            label=federation.label(number, is_evaluation=is_evaluation).to_bytes(),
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
            store.put("open/evaluation", [b"yes"] * is_evaluation)
        self.segment_limit = max(self.segment_limit, *scheme.segment_bytes(federation.committee))
        self.requests.serve(federation, aggregator.proposal)
        excused = frozenset(store.get("open/excused"))
        return Round(number, federation, scheme, aggregator, is_evaluation, excused=excused)

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                self.wake.clear()
                if self.proposed is None or self.proposed.aggregator.phase is not Phase.PROPOSED:
                    self.proposed = self._propose()
                    self._changes.note()
                if self.proposed is not None:
                    self._run(self.proposed)
                elif self._rollback is not None:
                    self._roll_back(None)
                else:
                    self._fault = None
                    self._tick()
                    self.wake.wait(_TICK)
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
        if self._stop.is_set():
            raise _Interrupted
        if self.current:
            # A round that has its result goes on record first.
            if self._rollback is not None and self.current.aggregator.result is None:
                raise _RolledBack
        elif proposed and not (
            proposed.federation == latest and self._is_wanted(is_evaluation=proposed.is_evaluation)
        ):
            raise _Interrupted

    def _run(self, this: Round) -> None:
        try:
            self._open(this)
            self._conclude(this)
        finally:
            self.current = None
            this.aggregator.abort()

    def _open(self, this: Round) -> None:
        aggregator, store = this.aggregator, self._store
        if announcement := store.get_bytes("open/announcement"):
            aggregator.reopen(announcement)
        else:
            self.requests.open(
                aggregator, this.federation.committee.to_open(aggregator.parameters.mode)
            )
            with store.transaction():
                store.put("open/announcement", [aggregator.announcement])
                store.put_json("open/since", time.time())
        self._journal.replay(aggregator)
        is_open = not store.get("open/closed")
        this.metrics = RoundMetrics(aggregator.metrics_collector(), store, is_open=is_open)

    def _conclude(self, this: Round) -> None:
        """Run an open round to its end, and record that."""
        failure, metrics = None, RecordedMetrics()
        try:
            if this.number == self._drop:
                raise RoundError("the coordinator dropped it")
            self._close(this)
            if not this.is_evaluation:
                self.requests.conclude(this.aggregator, this.federation.deadline)
            if this.metrics:
                result, least = this.aggregator.result, this.scheme.parameters.min_clients
                metrics = this.metrics.fields(
                    self.requests, result.selected if result else this.senders, least
                )
        except _RolledBack:
            this.aggregator.abort()
            return self._roll_back(this)
        except (RoundError, MessageError) as error:
            failure = _told(error)
        this.aggregator.abort()  # which takes back no release
        record, successor = this.ending(self._store, self.history, failure, metrics)
        self._end(record, this.evidence(self._store), successor)

    def _close(self, this: Round) -> None:
        aggregator, store = this.aggregator, self._store
        if (is_closed := store.get("open/closed")) and not this.is_evaluation:
            aggregator.close()
        this.deadline = time.monotonic() + this.federation.deadline
        self.current, self._fault = this, None
        self._changes.note()
        log.info(
            "round %d is %s", this.number, "evaluating" if this.is_evaluation else aggregator.phase
        )
        if not is_closed:
            try:
                self._collect(this)
            finally:  # also for a rollback: a late slip would be stored as the next round's
                if this.metrics:
                    this.metrics.close()
            if not this.is_evaluation:
                aggregator.close()
            if not store.get("open/closed"):  # the role has noted more there
                store.put("open/closed", [b"yes"])

    def _collect(self, this: Round) -> None:
        """Wait for every site, or for the deadline. An evaluation holds up no training."""
        while not this.is_complete() and time.monotonic() < this.deadline:
            if this.is_evaluation and self._is_due:
                return
            self.wake.wait(min(this.deadline - time.monotonic(), _TICK))
            self.wake.clear()
            self._tick()

    def _roll_back(self, this: Round | None) -> None:
        to, number = self._rollback, self.history.checkpoint.ended + 1
        assert to is not None
        record = rolled_back(this, self._store, self._file.latest, number, to)
        self._end(record, {}, self.history.restored(to))

    def _end(self, draft: Draft, evidence: Attestations, successor: Successor | None) -> None:
        record = self.history.end(draft, evidence, successor, self._file.latest.keep_models)
        self.orders.end_evaluation()
        self.current = self._fault = None
        self.requests.serve(None)
        self._observe(record)
        self.proposed = None
        self._changes.note()


def _told(error: Exception) -> str:
    """An error, for the coordinator and the sites."""
    if isinstance(error, SecAggError):
        return worded(error, FILE_KEYS)
    return str(error) or repr(error)
