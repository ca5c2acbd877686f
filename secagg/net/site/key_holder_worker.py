"""A running key holder. It listens on no port, but asks the aggregator for its next request."""

import random
import threading
import time
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path
from typing import Self

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.link import Link
from secagg.net.http.status import TaskKind, TaskStatus
from secagg.net.site.agreement import other_parties
from secagg.net.site.routes import AggregatorRoutes
from secagg.roles import (
    LIFETIME,
    STATE,
    HolderConfiguration,
    KeyHolderRole,
    Phase,
    Proposal,
    SumMemory,
)
from secagg.storage.journals import CheckedJournal, DamagedError
from secagg.storage.store import CorruptError, InUseError, Store, erase
from secagg.wire.identity import Identity

_PATIENCE = 0.5  # seconds. It is short so that `run`, between its tries, can delete an expired key
_RESERVE_SECONDS = 1.5  # a running key holder makes its offer well within this time
_DEADLINES = 7  # in a round at most: two for the statements, one for the uploads, four exchanges
_PINS = "metrics"  # what the role's journal has besides its state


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
        self._is_reserve, self._noticed = is_reserve, ("", 0.0)  # a task, and since when
        self._file, self._identity, self._folder, self._threads = file, identity, folder, threads
        self._stop, self._memory = threading.Event(), SumMemory.of(identity, folder.parent)
        self._aggregator = file.latest.aggregator
        self._routes = AggregatorRoutes(Link(self._aggregator, identity, _PATIENCE, self._stop))
        self._lock = threading.RLock()  # guards the store and the role
        self._store: Store | None = None
        self._holder: KeyHolderRole | None = None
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
        return self._store is not None and self._holder is not None

    def close(self) -> bool:
        """Stop, and return whether a round may still need this key holder."""
        self._stop.set()
        with self._lock:
            if (store := self._store) is None:
                return False
            with closing(store), suppress(SecAggError):
                if self._holder is not None:  # the round may have ended a moment ago
                    with closing(Link(self._aggregator, self._identity, 0, timeout=2)) as link:
                        self._retire(AggregatorRoutes(link).key_holder_status()["proposal"])
            self._store = None
            return self._holder is not None

    def _worded(self, error: SecAggError) -> str:
        return self._file.latest.named(worded(error, FILE_KEYS))

    def _report(self, error: Exception) -> None:
        ours = isinstance(error, SecAggError)
        problem = self._worded(error) if isinstance(error, SecAggError) else repr(error)
        if problem != self.problem:
            tell = log.info if isinstance(error, InUseError) else log.warning
            tell("the key holder stands by: %s", problem, exc_info=not ours)
        self.problem = problem

    def _journal(self) -> CheckedJournal:
        """Open the store and resume its round, the first time. The caller holds the lock."""
        if self._stop.is_set():
            raise RoundError("the key holder has stopped")
        if self._store is None:
            store = Store(self._folder, self._identity, patience=0.05)
            try:
                self._holder = self._resumed(store)
            except BaseException:
                store.close()
                raise
            self._store = store
        return CheckedJournal(self._store)

    def _resumed(self, store: Store) -> KeyHolderRole | None:
        """Return the stored round's role. If its state is damaged, delete the key and go on.

        Without the key, no share of that round opens here, so no pin is needed either.
        """
        journal = CheckedJournal(store)
        store.get(STATE)  # a disk that cannot be read may recover, so that must raise from here
        try:
            journal.read(_PINS)
            return KeyHolderRole.resume(self._identity, journal, self._memory, self._threads)
        except (DamagedError, MessageError, StorageError) as error:
            log.warning("the key holder gives up its round, and serves the next: %s", error.cause)
        with store.transaction():
            store.delete(STATE)
            store.delete(_PINS)
        return None

    def _start_afresh(self, error: CorruptError) -> None:
        """Replace a store that cannot be read. It held only one round's key, with its pins."""
        with self._lock:
            if self._store is not None:
                self._store.close()
            self._store = self._holder = None
            erase(self._folder)
        log.warning("the key holder gives up its round, and serves the next: %s", error.cause)

    def _poll(self) -> None:
        with self._lock:
            self._journal()
            if self._holder is not None and self._holder.phase is Phase.FAILED:
                self._holder = None  # its key has expired
        try:
            status = self._routes.key_holder_status(self._seen)
        except MessageError as error:
            if error.code == "stranger":  # so no open round has this key holder
                self._retire(None)
            raise
        self._seen = int(status["serial"])
        self._retire(status["proposal"])
        if (task := status["task"]) and not self._leaves(task):
            self._work(bytes.fromhex(task["id"]), task["kind"])

    def _leaves(self, task: TaskStatus) -> bool:
        """Return whether a reserve leaves this request alone. It waits before it makes an offer."""
        if not self._is_reserve or self._holder is not None:
            return False
        if self._noticed[0] != task["id"]:
            self._noticed = task["id"], time.monotonic()
        return task["kind"] != "offer" or time.monotonic() < self._noticed[1] + _RESERVE_SECONDS

    def _retire(self, proposal: str | None) -> None:
        """Delete the round's key, unless it is for the proposal with this digest."""
        with self._lock:
            holder = self._holder if self._store else None  # `close` may have come first
            if holder is not None and sha256(holder.proposal).hexdigest() != proposal:
                holder.abort()
                self._holder = None

    def _work(self, task: bytes, kind: TaskKind) -> None:
        """Answer one request, or tell the aggregator why not and raise."""
        refusal = None
        with suppress(RoundError):  # the aggregator has gone on meanwhile
            request = self._routes.request_of(task)
            try:
                with self._lock:
                    answer, attestation = self._answer(request, kind)
            except SecAggError as error:
                if self._stop.is_set():
                    return
                if isinstance(error, DamagedError):
                    with self._lock:
                        self._holder = self._resumed(self._journal().store)
                # Someone can mend a federation file or a disk, so those refusals are not final.
                is_final = not (kind == "offer" or isinstance(error, StorageError))
                refusal, self._refusal = error, self._worded(error)
                self._routes.send_refusal(task, self._refusal, is_final=is_final)
            else:
                self._refusal = None
                if attestation:  # it goes first, because the answer may end the round
                    self._routes.send_attestation(task, attestation)
                self._routes.send_answer(task, answer)
        if refusal is not None:
            raise refusal

    def _answer(self, request: list[bytes], kind: TaskKind) -> tuple[list[bytes], bytes | None]:
        """Return the answer, and the cohort attestation if the request is for the sum."""
        journal, holder = self._journal(), self._holder
        if kind == "offer":
            proposal = b"".join(request)
            if holder is None or holder.proposal != proposal or holder.phase is not Phase.OPEN:
                self._holder = holder = self._accept(proposal, journal)
            return [holder.offer], None
        if holder is None:
            raise RoundError(
                "the key holder has lost its key for this round, and can serve the next"
            )
        if kind == "metrics":
            return list(holder.answer_metrics(request)), None
        return list(holder.answer(request)), holder.attest(request)

    def _accept(self, proposal: bytes, journal: CheckedJournal) -> KeyHolderRole:
        """Check a proposal against the file, and draw a key that overwrites the last round's."""
        configuration = (federation := self._file.read()).configuration
        try:
            return KeyHolderRole.accept(
                self._identity,
                proposal,
                HolderConfiguration(
                    aggregator=federation.aggregator.identity,
                    roster=federation.roster,
                    committee=federation.committee,
                    min_clients=configuration.min_clients,
                    allow_dominance=configuration.allow_dominance,
                    may_reveal=configuration.may_reveal,
                ),
                self._memory,
                lifetime=LIFETIME + _DEADLINES * federation.deadline,
                threads=self._threads,
                journal=journal,
            )
        except MessageError as error:
            if error.option not in ("key_holders", "roster"):
                raise
            proposed = Proposal.verified(proposal, federation.aggregator.identity)
            cause = other_parties(proposed, federation, "this key holder's federation file")
            raise MessageError(error.code, f"{cause}; get the consortium's current file") from None
