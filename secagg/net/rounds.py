"""The aggregator's sequence of rounds, each result the next reference.

Nothing of an open round is stored but its random seeds, its announcement, whether it has closed,
and the signed segments as they came. A restart replays those through the same `Aggregator`.
"""

import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

from secagg._util import files
from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError, SecAggError, StorageError, UsageError
from secagg.federation import modelfile
from secagg.federation.file import Federation
from secagg.federation.records import Record, record_of
from secagg.net.key_holder import RemoteKeyHolder
from secagg.net.link import log
from secagg.net.models import label_of, read_model
from secagg.net.store import Store
from secagg.roles import Aggregator
from secagg.roles.intake import Verified
from secagg.roles.phases import Phase
from secagg.weights import Payload
from secagg.wire.identity import Identity, decrypt_stored, encrypt_stored


class ReplayableAggregator(Aggregator):
    def __init__(self, store: Store, identity: Identity, **options: Any) -> None:
        self._store, self.folder = store, store.folder / "uploads"
        self.replaying, self.announcement, self.deadline = True, b"", 0.0
        super().__init__(identity, spool=store.folder / "spool", **options)

    def _entropy(self, purpose: str) -> bytes:
        name = f"open/seed/{purpose}"
        if not self._store.get(name):
            self._store.put(name, [encrypt_stored(self._identity, os.urandom(32), name.encode())])
        return decrypt_stored(self._identity, self._store.get_bytes(name), name.encode())

    @contextmanager
    def _journal(self, verified: Verified, segment: Bytes) -> Iterator[None]:
        if self.replaying:
            yield
            return
        upload = verified.upload
        path = self.folder / f"{upload.member:04}-{upload.attempt:010}-{verified.segment.index:06}"
        try:
            with files.atomic(path) as file:
                file.write(segment)
            yield
        except StorageError:
            path.unlink(missing_ok=True)
            raise
        if self._intake.uploads.get(upload.member, upload) != upload:
            for replaced in self.folder.glob(f"{upload.member:04}-*"):
                if replaced != path:
                    replaced.unlink()

    def replay(self, announcement: bytes) -> None:
        self.open(announcement)
        self.announcement = announcement
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            files.sync_folder(self.folder.parent)
            for path in sorted(self.folder.glob("[0-9]*")):
                try:
                    self.receive(path.read_bytes())
                except MessageError as error:
                    log.warning("the stored segment %s is left out: %s", path, error)
        except OSError as error:
            raise StorageError(f"cannot use {self.folder}: {error.strerror}") from error
        self.replaying = False


class Rounds:
    """`run` drives the rounds on a thread of its own. Requests read `current`."""

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        store: Store,
        key_holder: RemoteKeyHolder,
        stop: threading.Event,
        observe: Callable[[Record], None],
        threads: int | None,
    ) -> None:
        self._federation, self._identity, self._store = federation, identity, store
        self._key_holder, self._stop, self._observe, self._threads = (
            key_holder,
            stop,
            observe,
            threads,
        )
        self.wake = threading.Event()
        self.problem: str | None = None
        self.current: tuple[int, ReplayableAggregator] | None = None
        records = store.get_json("records")
        released = [record["round"] for record in records if record["outcome"] == "released"]
        self.ended, self.released, self.model_round = (
            len(records),
            len(released),
            max(released, default=0),
        )
        stored = store.get("model")
        self._model = (
            read_model(stored, federation, self.model_round)
            if stored
            else modelfile.read(federation.model)
        )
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
            shutil.rmtree(self._store.folder / "uploads", ignore_errors=True)

    def _propose(self) -> ReplayableAggregator:
        federation, store = self._federation, self._store
        self._sweep()
        aggregator = ReplayableAggregator(
            store,
            self._identity,
            key_holder=federation.key_holder.identity,
            roster=federation.roster,
            reference=self._model,
            label=label_of(self.ended + 1),
            engine=federation.engine,
            threads=self._threads,
            **federation.options(),
        )
        terms = sha256(aggregator.proposal + federation.rule.encode()).digest()
        if store.get("open/terms") != [terms]:
            if any(aggregator.folder.glob("[0-9]*")):
                raise UsageError(
                    f"round {self.ended + 1} holds uploads, "
                    "and the federation file has changed its "
                    "terms; undo the change until it ends, "
                    f"or delete {aggregator.folder} to drop them"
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
                    current[1].abort()
                if not self._stop.is_set():
                    self.problem = str(error) or repr(error)
                    log.error("%s", self.problem, exc_info=not isinstance(error, SecAggError))
                    self._stop.wait(2)

    def _round(self, aggregator: ReplayableAggregator) -> None:
        store, number, sites = self._store, self.ended + 1, len(self._federation.sites)
        if not store.get("open/announcement"):
            store.put(
                "open/announcement", [self._key_holder.announce(aggregator.proposal, self._model)]
            )
        aggregator.replay(store.get_bytes("open/announcement"))
        try:
            if store.get("open/closed"):
                aggregator.close()
            aggregator.deadline = time.monotonic() + self._federation.deadline
            self.current, self.problem = (number, aggregator), None
            log.info("round %d is %s", number, aggregator.phase)
            if aggregator.phase is Phase.OPEN:
                while len(aggregator.senders) < sites and time.monotonic() < aggregator.deadline:
                    self.wake.wait(aggregator.deadline - time.monotonic())
                    self.wake.clear()
                    if self._stop.is_set():
                        return
                aggregator.close()
                store.put("open/closed", [b"yes"])
            while aggregator.result is None:
                aggregator.accept(self._key_holder.answer(aggregator.request))
            failure = None
        except (RoundError, MessageError) as error:
            if getattr(error, "code", "") in ("stranger", "unauthenticated", "http"):
                raise  # the key holder is set up wrongly, which can be mended with nothing lost
            failure = str(error)
            aggregator.abort()  # the key goes when the next round is announced, which is at once
        self._end(aggregator, record_of(self._federation, number, aggregator, failure))

    def _end(self, aggregator: ReplayableAggregator, record: Record) -> None:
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
