"""The aggregator's series of rounds, in which each result is the next round's reference.

`Rounds` has one method for each `State`. The method returns an `Event`, or raises one while it
waits, and the table in states.py then gives the next state.
"""

import math
import threading
from collections.abc import Callable

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.audit.records import (
    FAILED,
    FILE_CHANGED,
    REPLACED,
    ROLLED_BACK,
    UNATTENDED,
    Attestations,
    Draft,
    Record,
    draft_of,
    is_replaced,
)
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.changes import Changes
from secagg.net.server.attendance import Attendance
from secagg.net.server.history import History, Successor
from secagg.net.server.open_round import OpenRound
from secagg.net.server.orders import Orders
from secagg.net.server.request_queue import RequestQueue
from secagg.net.server.round import Round
from secagg.net.server.states import TRANSITIONS, Event, State
from secagg.roles import Phase
from secagg.segments import DEFAULT_SIZE
from secagg.storage import migrations
from secagg.storage.journals import DamagedError
from secagg.storage.store import Store
from secagg.wire.identity import Identity

_TICK = 1.0  # seconds between looks at the federation file
_DOING = {Phase.STATING: "takes statements", Phase.OPEN: "takes uploads"}


def _log_failure(record: Record) -> None:
    log.warning("round %d failed: %s", record["round"], record["reason"])


class _Interruption(Exception):
    def __init__(self, event: Event) -> None:
        self.event = event


class Rounds:
    """`run` drives the rounds on a thread of its own, while HTTP requests use `current`."""

    def __init__(
        self,
        file: Watched,
        identity: Identity,
        store: Store,
        observe: Callable[[Record], None],
        threads: int | None,
        drop: int | None = None,
    ) -> None:
        """`observe` gets each new record. `drop` is an open round that must end with no result."""
        self._file, self._identity, self.stored = file, identity, OpenRound(store)
        self._threads = threads
        self._stop, self.wake, self.changes = threading.Event(), threading.Event(), Changes()
        self._fault: str | None = None
        self._is_last_try = False  # whether the open round is replayed only in order to end it
        self.orders = Orders(store, self.rouse)
        self.history = History(store, identity, file.latest)
        self.requests = RequestQueue(self.changes, self._tick)
        self.attendance = Attendance()
        self.proposed: Round | None = None
        self.current: Round | None = None  # the same round, once it is announced and replayed
        self.segment_limit = DEFAULT_SIZE  # it grows to the largest segment of any round
        self._observe: Callable[[Record], None] = _log_failure  # until the service is set up
        if reason := migrations.why_open_round_is_lost(store, identity.public):
            self._give_up(reason)
        self._drop = drop if drop == self._number and self.stored.is_announced else None
        if drop != self._drop:
            text = "round %d is not open, so nothing is dropped; round %d is due"
            log.warning(text, drop, self._number)
        # Planning here makes a configuration that cannot work stop the service at once.
        self.state = State.PLANNING
        self.state = TRANSITIONS[self.state, self._plan()]
        self._observe = observe

    @property
    def rest(self) -> str | None:
        """Why no round of training is open or due: "paused" or "finished"."""
        if (this := self.proposed) and not this.is_evaluation:
            return None
        if self.orders.is_paused and not this:  # an evaluation ends first
            return "paused"
        return None if self._is_due or self._rollback is not None else "finished"

    @property
    def problem(self) -> str | None:
        """What holds the round up."""
        return self._fault or self.requests.problem

    @property
    def _number(self) -> int:
        return self.history.checkpoint.ended + 1

    @property
    def _how_to_drop(self) -> str:
        return f". If that lasts, restart the aggregator with --drop-round {self._number}"

    @property
    def _rollback(self) -> int | None:
        return self.history.checkpoint.rollback

    @property
    def _is_due(self) -> bool:
        """Whether the federation file asks for more results than there are."""
        checkpoint = self.history.checkpoint
        return checkpoint.trains and checkpoint.released < (self._file.latest.rounds or math.inf)

    def stop(self) -> None:
        self._stop.set()
        self.rouse()

    def rouse(self) -> None:
        """End every wait, so that a new order is noticed at once."""
        self.wake.set()
        self.requests.wake.set()
        self.changes.note()

    def run(self) -> None:
        while self.state is not State.STOPPED:
            self.state = TRANSITIONS[self.state, self._work()]
            if self.state in (State.PLANNING, State.RECOVERING, State.STOPPED):
                self.current = None
                if self.proposed:  # the store keeps what a replay needs
                    self.proposed.abort()

    def _work(self) -> Event:
        """Do the current state's work, and return the event that has ended it."""
        between_rounds = {
            State.PLANNING: self._plan,
            State.IDLE: self._idle,
            State.ROLLING_BACK: self._roll_back,
            State.RECOVERING: self._recover,
        }
        in_round = {
            State.ANNOUNCING: self._announce,
            State.OPENING: self._open,
            State.STATING: self._collect,
            State.RANGING: self._set_ranges,
            State.COLLECTING: self._collect,
            State.DECRYPTING: self._decrypt,
            State.AVERAGING: self._average,
            State.RECORDING: self._record,
        }
        this = self.proposed
        try:
            if this and self.state in in_round:
                return in_round[self.state](this)
            return between_rounds[self.state]()
        except _Interruption as interruption:
            return interruption.event
        except Exception as error:
            is_ours = isinstance(error, SecAggError)
            text = worded(error, FILE_KEYS) if isinstance(error, SecAggError) else str(error)
            can_fail = (self.state, Event.FAILED) in TRANSITIONS
            if this and can_fail and isinstance(error, RoundError | MessageError):
                this.failure = this.federation.named(text)
                return Event.FAILED
            if not self._stop.is_set():
                self._fault = text or repr(error)
                if self.state in in_round and self.state is not State.ANNOUNCING:
                    self._fault += self._how_to_drop
                log.error("%s", self._fault, exc_info=not is_ours)
            return Event.FAULT

    def _tick(self) -> None:
        """Raise if something outside ends the current state. Every wait calls this."""
        latest, this = self._file.read(), self.proposed
        self.history.notice(latest.model)
        if self._stop.is_set():
            raise _Interruption(Event.STOP)
        if this and (self.state, Event.WITHDRAWN) in TRANSITIONS:
            if this.federation != latest or not self._is_wanted(this.is_evaluation):
                raise _Interruption(Event.WITHDRAWN)
        elif self.current and self._rollback is not None and self.current.aggregator.result is None:
            raise _Interruption(Event.ROLLBACK)  # a result that is in goes on record first
        elif this and (self.state, Event.REPLACED) in TRANSITIONS:
            reason = self._why_replaced(this)
            if reason and this.give_way(reason):
                raise _Interruption(Event.REPLACED)

    def _why_replaced(self, this: Round) -> str | None:
        if self.is_outdated(this):
            return FILE_CHANGED
        if this.has_lapsed(self._is_wanted(this.is_evaluation)):
            return UNATTENDED
        return REPLACED if self._gives_way(this) else None

    def is_outdated(self, this: Round) -> bool:
        """Return whether the round is to give way to one under the version now in effect."""
        if this.federation.fingerprint == self._file.latest.fingerprint or this.is_evaluation:
            return False
        return not this.has_received and self._is_wanted(is_evaluation=False)

    def _gives_way(self, this: Round) -> bool:
        """Return whether the next round should take this one's place, to have more key holders.

        A site accepts one announcement under a number, so new offers need a new round. Until the
        uploads begin, the sites still have their updates, and take them to that round.
        """
        role = this.aggregator
        if role.ranges or role.uploads or this.is_evaluation:
            return False
        if this.federation != self._file.latest or not self._is_wanted(is_evaluation=False):
            return False
        return self.requests.is_worth_reopening(this.holders, this.holders_needed)

    def _is_wanted(self, is_evaluation: bool) -> bool:
        """Return whether an evaluation, or else a round of training, should open."""
        if self.orders.is_paused or self._rollback is not None or is_evaluation == self._is_due:
            return False
        is_asked_for = self.orders.wants_evaluation and self.history.checkpoint.evaluated is None
        return not is_evaluation or (is_asked_for and self.history.checkpoint.trains)

    def _plan(self) -> Event:
        self.wake.clear()
        self._tick()
        if not (is_open := self.stored.is_announced):
            self.proposed = None  # a withdrawn round's role has buffers of the model's size
        is_to_end = is_open and (self._drop == self._number or self._rollback is not None)
        was_last_try, self._is_last_try = self._is_last_try, is_to_end
        if is_to_end and was_last_try:  # its replay has met a fault since the order
            self._give_up("the aggregator could not go on with it, and the coordinator ended it")
            return self._propose()
        try:
            return self._propose()
        except SecAggError as error:
            if not (is_open or isinstance(error, DamagedError)):
                raise
            if isinstance(error, StorageError) and not is_to_end:  # a disk can be mended
                raise StorageError(worded(error, FILE_KEYS) + self._how_to_drop) from error
            self._give_up(f"the aggregator cannot resume it: {error.cause}")
        return self._propose()

    def _give_up(self, reason: str) -> None:
        """End the open round as failed, without reading anything that is stored of it."""
        self._end(draft_of(self._file.latest, self._number, FAILED, reason), {}, None)

    def _propose(self) -> Event:
        self.stored.sweep()
        self.history.take_first(latest := self._file.latest)
        stored = self.stored.announced(latest.folder)
        federation, is_evaluation = stored or (latest, not self._is_due)
        if not (stored or self._is_wanted(is_evaluation)):
            self.history.begin()
            self.requests.serve(None)
            return Event.DONE if self._rollback is None else Event.ROLLBACK
        self.proposed = this = Round(
            self._identity,
            federation,
            self.stored,
            self.history,
            self.attendance,
            is_evaluation,
            self._threads,
        )
        self.history.begin()
        sizes = this.aggregator.scheme.segment_bytes(federation.committee)
        self.segment_limit = max(self.segment_limit, *sizes)
        self.requests.serve(federation, this.aggregator.proposal)
        return Event.RESUMED if stored else Event.PROPOSED

    def _idle(self) -> Event:
        self._fault = None
        self.wake.wait(_TICK)
        return Event.DONE

    def _announce(self, this: Round) -> Event:
        self.requests.open(this.aggregator, this.holders_needed)
        this.store_announcement()
        return Event.DONE

    def _open(self, this: Round) -> Event:
        is_closed = this.replay()
        if this.number == self._drop:
            raise RoundError("the coordinator dropped it")
        this.allow_time()
        if is_closed:
            this.close()
        self.current, self._fault = this, None
        self._publish(this)
        events = {Phase.STATING: Event.UNSTATED, Phase.RANGING: Event.STATED}
        return Event.CLOSED if is_closed else events.get(this.phase, Event.DONE)

    def _publish(self, this: Round) -> None:
        self.changes.note()
        doing = "evaluates the last model" if this.is_evaluation else _DOING.get(this.phase)
        log.info("round %d %s", this.number, doing or "goes on with the key holders")

    def _set_ranges(self, this: Round) -> Event:
        self.requests.conclude(this.aggregator, this.federation.deadline)
        this.allow_time()
        self._publish(this)
        return Event.DONE

    def _collect(self, this: Round) -> Event:
        """Wait for the sites' statements or uploads. An evaluation gives way to more training."""
        while True:
            this.removed = set(this.federation.roster) - set(self._file.latest.roster)
            awaited = [] if this.is_evaluation and self._is_due else this.awaited
            if awaited:
                self.wake.wait(min(*map(this.seconds_left, awaited), _TICK))
                self.wake.clear()
                self._tick()
            elif this.try_to_close():
                return Event.DONE

    def _decrypt(self, this: Round) -> Event:
        if not this.is_evaluation:
            self.requests.conclude(this.aggregator, this.federation.deadline)
        return Event.DONE

    def _average(self, this: Round) -> Event:
        result, least = this.aggregator.result, this.aggregator.parameters.min_clients
        this.metrics.average(self.requests, result.selected if result else this.senders, least)
        return Event.DONE

    def _record(self, this: Round) -> Event:
        this.abort()
        draft, successor = this.ending()
        return self._end(draft, this.attestations(), successor)

    def _roll_back(self) -> Event:
        """Restore a past model. That ends the open round, or else takes the next number."""
        to = self._rollback
        assert to is not None
        model = f"round {to}'s model" if to else "the first model"
        reason = f"the coordinator went back to {model}"
        draft = draft_of(self._file.latest, self._number, ROLLED_BACK, reason)
        if this := self.proposed:
            this.abort()
            draft = this.draft(ROLLED_BACK, reason)
        return self._end(draft | {"restored": to}, {}, self.history.restored(to))

    def _end(self, draft: Draft, attestations: Attestations, successor: Successor | None) -> Event:
        record = self.history.end(draft, attestations, successor, self._file.latest.keep_models)
        self.orders.end_evaluation()
        missed, holders = (this.missed, this.holders) if (this := self.proposed) else ((), ())
        self.attendance.end_round(missed, set(filter(self.requests.silence, holders)))
        if not is_replaced(record):
            self.requests.forget_invitations()
        self.current = self._fault = None
        self._is_last_try = False
        self.requests.serve(None)
        self._observe(record)
        self.proposed = None
        self.changes.note()
        return Event.DONE

    def _recover(self) -> Event:
        self._stop.wait(2)
        return Event.DONE
