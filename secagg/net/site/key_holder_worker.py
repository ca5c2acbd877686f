"""A running key holder. It listens on no port, but asks the aggregator for its next request."""

import random
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.audit.sums import SumsCheckpoint, description_in
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.link import Link
from secagg.net.http.status import KeyHolderStatus, TaskKind, TaskStatus
from secagg.net.site.consent import Consent
from secagg.net.site.held_round import HeldRound
from secagg.net.site.routes import AggregatorRoutes
from secagg.roles import SumMemory, topic_of_sums
from secagg.storage import earlier_sums
from secagg.storage.journals import DamagedError
from secagg.storage.store import CorruptError, InUseError, Store, erase
from secagg.wire.identity import Identity

_PATIENCE = 0.5  # seconds. It is short so that `run`, between its tries, can delete an expired key
_RESERVE_SECONDS = 1.5  # a running key holder makes its offer well within this time


class KeyHolderWorker:
    """If several workers share a folder, one serves, and the others stand by to take over."""

    def __init__(
        self,
        file: Watched,
        identity: Identity,
        folder: Path,
        threads: int | None = None,
        *,
        is_reserve: bool = False,
    ) -> None:
        """A worker that `is_reserve` leaves a round to one that runs on another folder."""
        self._is_reserve = is_reserve
        self._noticed: dict[HeldRound, tuple[str, float]] = {}  # a task, and since when
        self._file, self._identity, self._folder = file, identity, folder
        self._stop, memory = threading.Event(), SumMemory.of(identity, folder.parent)
        self._consent = consent = Consent(file, folder)
        self._round = HeldRound("", file, consent, identity, memory, threads)
        self._sum = HeldRound("sums/", file, consent, identity, memory, threads)
        self._held, self._memory = (self._round, self._sum), memory
        self._has_merged = False
        link = Link(file.latest.aggregator, identity, _PATIENCE, self._stop)
        self._routes = AggregatorRoutes(link)
        self._lock = threading.RLock()  # guards the store and the roles
        self._store: Store | None = None
        self._seen = 0
        self._refusal: str | None = None  # why it refused its last request, if it did
        self.problem: str | None = None

    def run(self) -> None:
        """Serve until `close` is called. Errors are logged and kept in `problem`, not raised."""
        with closing(self._routes.link):
            while not self._stop.is_set():
                try:
                    try:
                        self._poll()
                    except CorruptError as error:
                        self._start_afresh(error)
                    self.problem = self._refusal
                except Exception as error:
                    if not self._stop.is_set():
                        self._report(error)
                    self._stop.wait(random.uniform(0.2, 0.6))

    def start(self) -> Self:
        """Serve in the background."""
        threading.Thread(target=self.run, name="secagg key holder", daemon=True).start()
        return self

    @property
    def is_needed(self) -> bool:
        """Whether this worker, and not another on its folder, has the key of a round."""
        return self._store is not None and self._round.role is not None

    def close(self) -> bool:
        """Stop, and return whether a round may still need this key holder."""
        self._stop.set()
        with self._lock:
            if (store := self._store) is None:
                return False
            with closing(store), suppress(SecAggError):
                if self._round.role or self._sum.role:  # the round may have ended a moment ago
                    with closing(self._routes.link.impatient()) as link:
                        self._retire(AggregatorRoutes(link).key_holder_status())
            self._store = None
            return self._round.role is not None

    def _worded(self, error: SecAggError) -> str:
        return self._file.latest.named(worded(error, FILE_KEYS))

    def _report(self, error: Exception) -> None:
        ours = isinstance(error, SecAggError)
        problem = self._worded(error) if isinstance(error, SecAggError) else repr(error)
        if problem != self.problem:
            tell = log.info if isinstance(error, InUseError) else log.warning
            tell("the key holder stands by: %s", problem, exc_info=not ours)
        self.problem = problem

    def _opened(self) -> Store:
        """Open the store and resume its rounds, the first time. The caller holds the lock."""
        if self._stop.is_set():
            raise RoundError("the key holder has stopped")
        if self._store is None:
            store = Store(self._folder, self._identity, patience=0.05)
            try:
                for held in self._held:
                    held.resume(store)
            except BaseException:
                store.close()
                raise
            self._store = store
        return self._store

    def _start_afresh(self, error: CorruptError) -> None:
        """Replace a store that cannot be read. It held only the keys of open rounds, and pins."""
        with self._lock:
            if self._store is not None:
                self._store.close()
            self._store = self._round.role = self._sum.role = None
            erase(self._folder)
        log.warning("the key holder gives up its round, and serves the next: %s", error.cause)

    def _poll(self) -> None:
        with self._lock:
            self._opened()
            for held in self._held:
                held.expire()
        try:
            status = self._routes.key_holder_status(self._seen)
        except MessageError as error:
            if error.code == "stranger":  # so no open round has this key holder
                self._retire(None)
            raise
        self._seen = int(status["serial"])
        self._retire(status)
        self._consent.follow(status["file"], self._routes)
        if status["sums"]["task"] and not self._has_merged:
            self._merge_named_sums()
        refusals = []
        for held, duty in zip(self._held, (status, status["sums"]), strict=True):
            if (task := duty["task"]) and not self._leaves(held, task):
                refusals.append(self._work(held, bytes.fromhex(task["id"]), task["kind"]))
        for refusal in filter(None, refusals):  # only now, so that it holds up no other request
            raise refusal

    def _merge_named_sums(self) -> None:
        """An earlier release kept each sum under a digest of its name, which only the log has."""
        aggregator = self._file.latest.aggregator.identity
        if not self._memory.recall(topic_of_sums(aggregator)):
            last = SumsCheckpoint.verified(self._routes.sums_checkpoint(), aggregator).ended
            names = set()
            for record in filter(None, self._routes.sum_records(1, last)):
                with suppress(MessageError):  # a damaged record must not stop the key holder
                    names.add(description_in(record).name)
            earlier_sums.merge_named(self._memory, aggregator, names)
        self._has_merged = True

    def _leaves(self, held: HeldRound, task: TaskStatus) -> bool:
        """Return whether a reserve leaves this request alone. It waits before it makes an offer."""
        if not self._is_reserve or held.role is not None:
            return False
        if self._noticed.get(held, ("", 0))[0] != task["id"]:
            self._noticed[held] = task["id"], time.monotonic()
        is_early = time.monotonic() < self._noticed[held][1] + _RESERVE_SECONDS
        return task["kind"] != "offer" or is_early

    def _retire(self, status: KeyHolderStatus | None) -> None:
        """Delete the keys that the aggregator no longer needs."""
        with self._lock:
            if self._store is not None:  # `close` may have come first
                self._round.retire(status and status["proposal"])
                self._sum.retire(status and status["sums"]["proposal"])

    def _work(self, held: HeldRound, task: bytes, kind: TaskKind) -> SecAggError | None:
        """Answer one request, or tell the aggregator why not and return that error."""
        refusal = None
        with suppress(RoundError):  # the aggregator has gone on meanwhile
            request = self._routes.request_of(task)
            try:
                with self._lock:
                    answer, attestation = held.answer(request, kind, self._opened())
            except SecAggError as error:
                if self._stop.is_set():
                    return None
                if isinstance(error, DamagedError):
                    with self._lock:
                        held.resume(self._opened())
                # Someone can mend a federation file or a disk, so those refusals are not final.
                is_final = not (kind == "offer" or isinstance(error, StorageError))
                refusal, self._refusal = error, self._worded(error)
                self._routes.send_refusal(task, self._refusal, is_final=is_final)
            else:
                self._refusal = None
                if attestation:  # it goes first, because the answer may end the round
                    self._routes.send_attestation(task, attestation)
                self._routes.send_answer(task, answer)
        return refusal
