"""The aggregator's requests to the key holders, which call in to fetch and answer them.

Nothing here is stored. After a restart the round asks again, and the key holders answer the same.
"""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, field
from hashlib import sha256

from secagg._util.logs import log
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.file import Federation
from secagg.net.http.changes import Changes
from secagg.net.http.status import Duty, TaskKind, TaskStatus
from secagg.roles import AggregatorRole, Means, MetricsExchange, Phase, hand_in

SILENCE = 10.0  # seconds of silence after which the health check names an idle key holder
_MOST_PARTS = 256
_TICK = 0.5
_SHORT_SECONDS = 2.0  # a running key holder makes its offer within this time
_HOW_TO_SERVE = (
    "A key holder serves while secagg.connect is open, or with `secagg serve key-holder`"
)


@dataclass
class _Task:
    """One request to a panel: for offers, for answers, or for the sums of metrics."""

    kind: TaskKind
    panel: list[bytes]
    request: Callable[[bytes], Iterable[bytes]]
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    began: float = field(default_factory=time.monotonic)
    fetched: dict[bytes, float] = field(default_factory=dict)
    parts: dict[bytes, dict[int, bytes]] = field(default_factory=dict)
    answers: dict[bytes, list[bytes]] = field(default_factory=dict)
    faults: dict[bytes, str] = field(default_factory=dict)
    given_up: set[bytes] = field(default_factory=set)  # those that another try cannot help
    is_stuck: bool = False  # whether the round cannot do without those that are missing
    damage: str | None = None  # why the aggregator could not read what a request is made of
    needed: int = 0  # how many offers the round needs

    @property
    def missing(self) -> list[bytes]:
        return [holder for holder in self.panel if holder not in self.answers]

    @property
    def pending(self) -> list[bytes]:
        return [holder for holder in self.missing if holder not in self.given_up]


class RequestQueue:
    """The rounds' thread calls `serve`, `open`, `conclude` and `evaluate`. Routes call the rest."""

    def __init__(self, changes: Changes, tick: Callable[[], None]) -> None:
        """`tick` is called while the round waits, and may raise to end the wait."""
        self._changes, self._tick = changes, tick
        self._lock, self.wake = threading.Lock(), threading.Event()
        self._names: dict[bytes, str] = {}
        self._grace = 0.0
        self.proposal: str | None = None  # the digest of the round's proposal
        self._task: _Task | None = None
        self._started = self._opened = time.monotonic()
        self._gathering: float | None = None  # since when key holders have been starting up
        self._seen: dict[bytes, float] = {}
        self._refused: dict[bytes, str] = {}  # why each made no offer for this round
        self._invited: set[bytes] = set()  # those that have had their chance to make an offer

    def serve(self, federation: Federation | None, proposal: bytes = b"") -> None:
        """Name the one round whose keys are needed. Key holders delete any other's."""
        holders = federation.holders if federation else ()
        self._names = {holder.identity: holder.name for holder in holders}
        self._refused = {}
        self._grace = federation.grace if federation else 0.0
        self.proposal = sha256(proposal).hexdigest() if holders else None
        self._changes.note()

    def open(self, aggregator: AggregatorRole, needed: int) -> None:
        """Wait for the offers of `needed` key holders, and for a while for the others'."""

        def accept(answers: Mapping[bytes, list[bytes]]) -> None:
            aggregator.open([offer for offer, *_ in answers.values()])

        task = _Task("offer", list(self._names), lambda _: [aggregator.proposal], needed=needed)
        short_since, asked = 0.0, task.began
        for now in self._waiting(task):
            if len(task.answers) < needed:
                short_since = short_since or now
                task.began = now
                if now > short_since + _SHORT_SECONDS:
                    self._gathering = now  # the others may be a moment behind the last one needed
                    was_stuck, task.is_stuck = task.is_stuck, True
                    if not was_stuck and (problem := self.problem):
                        log.info("%s", problem)
                continue
            task.is_stuck = False
            if not self._expects(task, now) and self._handed_in(task, accept) is None:
                self._refused, self._opened = task.faults, now
                self._invited |= self._callers(asked) - task.answers.keys()
                return

    def is_worth_reopening(self, announced: Set[bytes], needed: int) -> bool:
        """Return whether a round has no key holder to spare, and a new one would have more.

        Until `forget_invitations`, each key holder is the cause of that only once. So one that
        calls, and makes no offer in time, cannot keep the rounds from their end.
        """
        left = sum(not self.silence(holder) for holder in announced)
        unasked = self._callers(self._opened) - announced - self._invited
        new = {holder for holder in unasked if not self.silence(holder)}
        if not (new and left <= needed <= left + len(new)):
            return False
        self._invited |= new
        self._gathering = time.monotonic()
        return True

    def _callers(self, since: float) -> set[bytes]:
        return {holder for holder in self._names if self._seen.get(holder, since) > since}

    def forget_invitations(self) -> None:
        self._invited = set()

    def conclude(self, aggregator: AggregatorRole, deadline: float) -> None:
        """Run the exchanges that lead to the round's ranges, or to its result.

        Each waits up to `deadline` seconds for a key holder that it needs.
        """
        while aggregator.phase not in (Phase.OPEN, Phase.RELEASED):
            task = _Task("answer", aggregator.panel, aggregator.request)
            tried, error = -1, None
            for now in self._waiting(task):
                if self._expects(task, now):
                    continue
                if tried != len(task.answers):
                    tried = len(task.answers)
                    if (error := self._handed_in(task, aggregator.accept)) is None:
                        break
                    task.is_stuck = True
                if error and aggregator.phase is Phase.FAILED:
                    raise copy(error)
                if error and (not task.pending or now > task.began + deadline):
                    raise RoundError(f"{error.cause}: {self._listed(task)}")

    def evaluate(self, exchange_of: Callable[[list[bytes]], MetricsExchange]) -> Means:
        """Return the metrics' means. If a key holder misses its grace period, try another panel."""
        holders, missed = sorted(self._names, key=lambda h: -self._seen.get(h, 0)), list[str]()
        means: list[Means] = []

        def accept(answers: Mapping[bytes, list[bytes]]) -> None:
            means.append(exchange.means(answers))

        while not means:
            try:
                exchange = exchange_of(holders)
            except RoundError as error:
                raise RoundError(f"{error.cause}, and lack {', '.join(missed)}") from None
            task = _Task("metrics", list(exchange.panel), exchange.request)
            with closing(self._waiting(task)) as waiting:
                next(now for now in waiting if not self._expects(task, now))
                if self._handed_in(task, accept):
                    missed.append(self._listed(task))
            holders = [holder for holder in holders if holder not in task.missing]
        return means[0]

    def _waiting(self, task: _Task) -> Generator[float, None, None]:
        """Publish a task, and yield the time whenever an answer may have arrived."""
        self._task = task
        self._changes.note()
        try:
            while True:
                self.wake.clear()
                self._tick()
                if task.damage:  # no key holder is at fault, so waiting cannot help
                    raise StorageError(task.damage)
                yield time.monotonic()
                self.wake.wait(min(_TICK, self._grace))
        finally:
            if self._task is task:
                self._task = None

    def _expects(self, task: _Task, now: float) -> bool:
        """Return whether any key holder that has not answered is still within its grace period.

        It has one to fetch a request, and another to answer, unless it has been silent that long.
        """
        since = self._gathering = self._gathering or now
        heard = {holder: max(self._seen.get(holder, since), since) for holder in task.pending}
        return any(
            now < min(last, task.fetched.get(holder, task.began)) + self._grace
            for holder, last in heard.items()
        )

    def _handed_in(
        self, task: _Task, accept: Callable[[Mapping[bytes, list[bytes]]], None]
    ) -> RoundError | None:
        """Give the answers to the role. Return the error if they are not enough.

        No traceback is kept, since its frames would keep the role alive after the round's end.
        """
        with self._lock:
            faults: dict[bytes, Exception] = {h: SecAggError(x) for h, x in task.faults.items()}
            answered = set(task.answers)
            try:
                hand_in(task.answers, faults, accept)
            except RoundError as error:
                task.given_up |= answered - set(task.answers)
                return copy(error)
            finally:
                task.faults = {holder: str(fault) for holder, fault in faults.items()}
                faults.clear()
            self._task = None
        if task.missing:
            log.warning("the round goes on without %s", self._listed(task))
        return None

    def _listed(self, task: _Task) -> str:
        return ", ".join(
            f"key holder {self._names.get(holder)!r} ({task.faults.get(holder, 'silent')})"
            for holder in task.missing
        )

    @property
    def problem(self) -> str | None:
        """What holds the round up."""
        if (task := self._task) is None or not task.is_stuck or not (listed := self._listed(task)):
            return None
        need = f", and opens once {task.needed} of the {len(task.panel)} are there"
        return f"the round waits for {listed}{need * bool(task.needed)}. {_HOW_TO_SERVE}"

    @property
    def awaited(self) -> tuple[TaskKind | None, list[str]]:
        """What the key holders are being asked for, and the names of those that have yet to say."""
        if (task := self._task) is None:
            return None, []
        return task.kind, [name for holder, name in self._names.items() if holder in task.pending]

    def silence(self, holder: bytes) -> float:
        """Return for how many seconds a key holder has not called, or 0 if that is no concern."""
        task, silence = self._task, time.monotonic() - self._seen.get(holder, self._started)
        at_work = task is not None and holder in task.fetched and holder in task.pending
        return silence if silence > (max(SILENCE, self._grace) if at_work else SILENCE) else 0

    def absences(self) -> Iterator[str]:
        """Yield a line of the health check for each key holder that has refused, or is silent."""
        for holder, name in self._names.items():
            if fault := self._refused.get(holder):
                yield f"the round has opened without key holder {name!r} ({fault})"
            if silence := self.silence(holder):
                yield f"key holder {name!r} has not called for {silence:,.0f} seconds"

    def saw(self, caller: bytes) -> None:
        if caller in self._names:
            self._seen[caller] = time.monotonic()

    def due(self, caller: bytes) -> TaskStatus | None:
        if (task := self._task) is None or caller not in task.pending:
            return None
        return {"id": task.id, "kind": task.kind, "word": task.kind == "answer"}

    def duty(self, caller: bytes) -> Duty:
        return {"proposal": self.proposal, "task": self.due(caller)}

    def has(self, task_id: str) -> bool:
        return (task := self._task) is not None and task.id == task_id

    @contextmanager
    def while_due(self, caller: bytes, task_id: str) -> Iterator[_Task]:
        """Raise unless the task awaits the caller's answer, and keep it so within the block."""
        with self._lock:
            self.saw(caller)
            if (task := self._task) is None or task.id != task_id or caller not in task.pending:
                raise RoundError("the aggregator no longer waits for this")
            yield task

    def request(self, caller: bytes, task_id: str) -> list[bytes]:
        with self.while_due(caller, task_id) as task:
            try:
                messages = list(task.request(caller))
            except StorageError as error:
                task.damage = str(error)
                self.wake.set()
                raise
            task.fetched.setdefault(caller, time.monotonic())
            self.saw(caller)
            return messages

    def answer(self, caller: bytes, task_id: str, part: int, count: int, message: bytes) -> None:
        if not part < count <= _MOST_PARTS:
            raise MessageError("malformed", f"an answer has 1 to {_MOST_PARTS} parts")
        with self.while_due(caller, task_id) as task:
            parts = task.parts.setdefault(caller, {})
            parts[part] = message
            if all(number in parts for number in range(count)):
                task.answers[caller] = [parts[number] for number in range(count)]
                task.faults.pop(caller, None)
                self.wake.set()

    def refuse(self, caller: bytes, task_id: str, is_final: int, reason: bytes) -> None:
        with self.while_due(caller, task_id) as task:
            task.faults[caller] = f"it says: {reason.decode(errors='replace')[:500]!r}"
            if is_final:
                task.given_up.add(caller)
            self.wake.set()
