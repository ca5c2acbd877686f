"""A committee's key holder. It listens nowhere, and calls the aggregator to ask what is due."""

import random
import threading
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.link import Link
from secagg.roles import KeyHolderRole, Phase
from secagg.storage.journals import StoredJournal
from secagg.storage.store import InUseError, Store
from secagg.wire.identity import Identity

_PATIENCE = 0.5  # seconds; `run` tries for ever, and keeps the key's deadline between its tries
_WEEK = 7 * 24 * 3600


class Duty:
    """Of several for one folder, one serves, and the others stand by to take over."""

    def __init__(self, file: Watched, identity: Identity, folder: Path) -> None:
        self._file = file
        self._identity = identity
        self._folder = folder
        self._stop = threading.Event()
        self._aggregator = file.latest.aggregator
        self._link = Link(self._aggregator, identity, _PATIENCE, self._stop)
        self._lock = threading.Lock()  # around all use of the store and the key holder
        self._store: Store | None = None
        self._holder: KeyHolderRole | None = None
        self._seen = 0
        self._refusal: str | None = None  # of the last request, which stays a problem
        self.problem: str | None = None

    def run(self) -> None:
        with closing(self._link):
            while not self._stop.is_set():
                try:
                    self._turn()
                    self.problem = self._refusal
                except Exception as error:
                    if not self._stop.is_set():
                        self._report(error)
                    self._stop.wait(random.uniform(0.2, 0.6))

    def close(self) -> bool:
        """Stop, and say whether a round may still need this key holder."""
        self._stop.set()
        with self._lock:
            if (store := self._store) is None:
                return False
            self._store = None
            with closing(store), suppress(SecAggError):
                if self._holder is not None:  # the round may have ended a moment ago
                    with closing(Link(self._aggregator, self._identity, 0, timeout=2)) as link:
                        self._retire(link.json("/v1/duty/0")["proposal"])
            return self._holder is not None

    def _report(self, error: Exception) -> None:
        ours = isinstance(error, SecAggError)
        problem = worded(error, FILE_KEYS) if isinstance(error, SecAggError) else repr(error)
        if problem != self.problem:
            tell = log.info if isinstance(error, InUseError) else log.warning
            tell("the key holder stands by: %s", problem, exc_info=not ours)
        self.problem = problem

    def _journal(self) -> StoredJournal:
        """Under the lock."""
        if self._stop.is_set():
            raise RoundError("the key holder has stopped")
        if self._store is None:
            store = Store(self._folder, self._identity, patience=0.05)
            try:
                self._holder = KeyHolderRole.resume(self._identity, StoredJournal(store))
            except BaseException:
                store.close()
                raise
            self._store = store
        return StoredJournal(self._store)

    def _turn(self) -> None:
        with self._lock:
            self._journal()
            if self._holder is not None and self._holder.phase is Phase.FAILED:
                self._holder = None  # which it is once its own deadline has passed
        try:
            duty = self._link.json(f"/v1/duty/{self._seen}")
        except MessageError as error:
            if error.code == "stranger":  # so no open round has this key holder
                self._keep_only(None)
            raise
        self._seen = int(duty["serial"])
        self._keep_only(duty["proposal"])
        if task := duty["task"]:
            path = f"/v1/tasks/{bytes.fromhex(task['id']).hex()}"
            self._work(path, task["kind"], bool(task.get("word")))  # an earlier release takes none

    def _keep_only(self, proposal: str | None) -> None:
        with self._lock:
            self._journal()
            self._retire(proposal)

    def _retire(self, proposal: str | None) -> None:
        holder = self._holder
        if holder is not None and sha256(holder.proposal).hexdigest() != proposal:
            holder.abort()
            self._holder = None

    def _work(self, path: str, kind: str, gives_word: bool) -> None:
        refusal, is_offer = None, kind == "offer"
        with suppress(RoundError):  # the aggregator has gone on meanwhile
            request = self._link.messages(path)
            try:
                with self._lock:
                    journal = self._journal()
                    answer = (
                        self._offer(request, journal) if is_offer else self._answer(request, kind)
                    )
                    word = self._held().attest(request) if gives_word and not is_offer else None
            except SecAggError as error:
                if self._stop.is_set():
                    return
                # A file or a disk can be mended, and the request is then still there.
                refusal, final = error, not (is_offer or isinstance(error, StorageError))
                self._refusal = worded(error, FILE_KEYS)
                reason = self._refusal[:500].encode(errors="replace")
                self._link.call("POST", f"{path}/refusal/{final:d}", reason)
            else:
                self._refusal = None
                if word:  # first, because the answer may end the round
                    self._link.call("POST", f"{path}/word", word)
                for part, message in enumerate(answer):
                    self._link.call("POST", f"{path}/answer/{part}/{len(answer)}", message)
        if refusal is not None:
            raise refusal

    def _offer(self, request: list[bytes], journal: StoredJournal) -> list[bytes]:
        proposal, federation, held = b"".join(request), self._file.read(), self._holder
        if held is None or held.proposal != proposal or held.phase is not Phase.OPEN:
            self._holder = held = KeyHolderRole.accept(  # this overwrites the last round's key
                self._identity,
                proposal,
                aggregator=federation.aggregator.identity,
                roster=federation.roster,
                min_clients=federation.configuration.min_clients,
                lifetime=_WEEK + 4 * federation.deadline,  # the uploads, and three exchanges
                journal=journal,
                committee=federation.committee,
            )
        return [held.offer]

    def _held(self) -> KeyHolderRole:
        if self._holder is None:
            raise RoundError("the key holder has no key for this round")
        return self._holder

    def _answer(self, request: list[bytes], kind: str) -> list[bytes]:
        holder = self._held()
        return list(holder.answer_metrics(request) if kind == "metrics" else holder.answer(request))
