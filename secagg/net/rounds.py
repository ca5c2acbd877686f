"""The aggregator's sequence of rounds, each result the next reference.

Nothing of an open round is stored but its random seeds, its announcement, whether it has closed,
and the signed segments as they came. A restart replays those through the same `Aggregator`.
"""

import json
import math
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, UsageError
from secagg.federation import modelfile
from secagg.federation.file import FILE_KEYS, Federation
from secagg.federation.records import Record, record_of
from secagg.net.journal import UPLOADS, SegmentJournal
from secagg.net.link import log
from secagg.net.models import label_of, read_model
from secagg.net.store import Store
from secagg.roles import Aggregator, KeyHolderLink, Phase, conclude
from secagg.weights import Payload
from secagg.wire.identity import Identity

# Codes by which the key holder is set up wrongly, which can be mended with nothing lost.
_MENDABLE = ("stranger", "unauthenticated", "http")


@dataclass
class OpenRound:
    number: int
    aggregator: Aggregator
    deadline: float  # by time.monotonic()


class Rounds:
    """`run` drives the rounds on a thread of its own. Requests read `current`."""

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        store: Store,
        key_holder: KeyHolderLink,
        stop: threading.Event,
        observe: Callable[[Record], None],
        threads: int | None,
    ) -> None:
        self._federation = federation
        self._identity = identity
        self._store = store
        self._journal = SegmentJournal(store)
        self._key_holder = key_holder
        self._stop = stop
        self._observe = observe
        self._threads = threads
        self.wake = threading.Event()
        self.problem: str | None = None
        self.current: OpenRound | None = None
        records = store.get_json("records")
        released = [record["round"] for record in records if record["outcome"] == "released"]
        self.ended = len(records)
        self.released = len(released)
        self.model_round = max(released, default=0)
        if stored := store.get("model"):
            self._model = read_model(stored, federation, self.model_round)
        else:
            self._model = modelfile.read(federation.model)
        self._sweep()
        # Built here, so that a setting that cannot work stops the service at once.
        self._next = None if self.finished else self._propose()
        if not stored:
            self._keep_model(0, Payload(self._model).to_segments())

    @property
    def finished(self) -> bool:
        return self.released >= (self._federation.rounds or math.inf)

    def _keep_model(self, number: int, messages: list[bytes]) -> None:
        with self._store.transaction():
            self._store.put("model", messages)
            self._store.put("model/round", [b"%d" % number])

    def _sweep(self) -> None:
        """Delete what a round that has ended, or a crash, left behind."""
        shutil.rmtree(self._store.folder / "spool", ignore_errors=True)
        if not self._store.get("open/announcement"):
            shutil.rmtree(self._store.folder / UPLOADS, ignore_errors=True)

    def _propose(self) -> Aggregator:
        federation, store, number = self._federation, self._store, self.ended + 1
        self._sweep()
        aggregator = Aggregator.for_job(
            self._identity,
            federation.job(self._model),
            key_holder=federation.key_holder.identity,
            roster=federation.roster,
            label=label_of(number),
            threads=self._threads,
            spool=store.folder / "spool",
            journal=self._journal,
        )
        terms = sha256(aggregator.proposal + federation.rule.encode()).digest()
        if store.get("open/terms") != [terms]:
            if self._journal.holds_uploads:
                raise UsageError(
                    f"round {number} holds uploads, and the federation file has changed its terms; "
                    f"undo the change until it ends, or delete {self._journal.folder} to drop them"
                )
            with store.transaction():
                for name in ("open/announcement", "open/closed"):
                    store.delete(name)
                store.put("open/terms", [terms])
        return aggregator

    def run(self) -> None:
        while not self.finished and not self._stop.is_set():
            aggregator, self._next = self._next, None
            try:
                self._round(aggregator or self._propose())
            except Exception as error:
                # The round is neither over nor lost: like a restart, the next try replays it.
                current, self.current = self.current, None
                if current:
                    current.aggregator.abort()
                if not self._stop.is_set():
                    ours = isinstance(error, SecAggError)
                    self.problem = _told(error)
                    log.error("%s", self.problem, exc_info=not ours)
                    self._stop.wait(2)

    def _round(self, aggregator: Aggregator) -> None:
        store, number = self._store, self.ended + 1
        if not store.get("open/announcement"):
            announcement = self._key_holder.announce(aggregator.proposal, self._model)
            store.put("open/announcement", [announcement])
        aggregator.open(store.get_bytes("open/announcement"))
        self._journal.replay(aggregator)
        try:
            if store.get("open/closed"):
                aggregator.close()
            current = OpenRound(number, aggregator, time.monotonic() + self._federation.deadline)
            self.current, self.problem = current, None
            log.info("round %d is %s", number, aggregator.phase)
            if aggregator.phase is Phase.OPEN:
                if not self._collect(current):
                    return
                aggregator.close()
                store.put("open/closed", [b"yes"])
            conclude(aggregator, self._key_holder)
            failure = None
        except (RoundError, MessageError) as error:
            if isinstance(error, MessageError) and error.code in _MENDABLE:
                raise
            failure = _told(error)
            aggregator.abort()  # the key goes when the next round is announced, which is at once
        self._end(aggregator, record_of(self._federation, number, aggregator, failure))

    def _collect(self, current: OpenRound) -> bool:
        """Wait for every site, or for the deadline. Returns False if the service stops first."""
        sites = len(self._federation.sites)
        while len(current.aggregator.senders) < sites and time.monotonic() < current.deadline:
            self.wake.wait(current.deadline - time.monotonic())
            self.wake.clear()
            if self._stop.is_set():
                return False
        return True

    def _end(self, aggregator: Aggregator, record: Record) -> None:
        with self._store.transaction():
            if aggregator.result:
                self._keep_model(record["round"], [aggregator.announcement, *aggregator.release()])
            self._store.set_part("records", record["round"], json.dumps(record).encode())
            self._store.delete("open/")
        if aggregator.result:
            self._model, self.model_round = aggregator.result.weights, record["round"]
            self.released += 1
        self.ended, self.current = record["round"], None
        self._sweep()
        self._observe(record)


def _told(error: Exception) -> str:
    """An error, for the coordinator and the sites."""
    if isinstance(error, SecAggError):
        return worded(error, FILE_KEYS)
    return str(error) or repr(error)
