"""What the aggregator keeps of the rounds that have ended: their records, and the models.

A record, its model, the server optimiser's state and the signed head change in one transaction.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from secagg.audit import chain
from secagg.audit.head import Head, Kept
from secagg.errors import MessageError, RoundError, SecAggError, StorageError, UsageError
from secagg.federation import modelfile
from secagg.federation.file import Federation
from secagg.federation.records import RELEASED, Record
from secagg.federation.served import read_model, signed_model
from secagg.federation.store import Store
from secagg.net.link import log
from secagg.net.orders import Orders
from secagg.roles import model_digest
from secagg.weights import Payload, Weights
from secagg.wire.identity import Identity


@dataclass(frozen=True, repr=False)
class Successor:
    """The model that a round leaves."""

    model: Weights
    messages: list[bytes]  # as it is served
    state: list[bytes]  # the server optimiser's, if there is one


def _digest(path: Path) -> list[bytes]:
    digests = []
    try:
        for part in modelfile.files_of(path):
            with part.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
    except (OSError, SecAggError):
        return []
    return digests


class History:
    def __init__(
        self, store: Store, identity: Identity, orders: Orders, federation: Federation
    ) -> None:
        self._store, self._identity, self._orders = store, identity, orders
        self._first = federation.model
        if store.get("model", 0, 1):
            self._migrate()
        self._is_stored = bool(store.get("head") or store.get("records", 0, 1))
        if not self._is_stored:
            self.model = federation.start(modelfile.read(self._first))
            first = Kept(model_digest(self.model).hex(), 0)
            self.standing = Head(kept={0: first}, is_summed=federation.settings.summed)
            return
        try:
            self.standing = Head.verified(self.head(), identity.public)
        except MessageError as error:
            raise StorageError(f"in the state in {store.folder}, {error}") from None
        self.model = self._read(self.standing.model)
        self.require_suitable(federation)
        self._warn_if_unused(self._first)

    def _migrate(self) -> None:
        """Version 1 has one model, and records with no seals. They stay unsigned."""
        store, head, released = self._store, Head(), 0
        with store.transaction():
            if not store.upgrade():
                return
            for number, data in sorted(store.by_part("records").items()):
                record = chain.sealed({"metrics": {}} | json.loads(data), head.digest, None)
                store.set_part("records", number, json.dumps(record).encode())
                head = replace(head, ended=number, digest=chain.digest_of(record))
                if record["outcome"] == RELEASED:
                    head, released = replace(head, model=number, failures=0), released + 1
                else:
                    head = replace(head, failures=head.failures + 1, failure=record["reason"])
            model, _ = read_model(messages := store.get("model"), self._identity.public, head.model)
            head = replace(head, kept={head.model: Kept(model_digest(model).hex(), released)})
            store.put(f"models/{head.model}/model", messages)
            for name in ("model", "model/round"):
                store.put(name, [])
            store.put_json("head", head.signed_by(self._identity))

    def begin(self) -> None:
        """Make the first model final, once it is seen to suit the terms."""
        if not self._is_stored:
            with self._store.transaction():
                self._store.upgrade()
                self._store.put("models/0/model", Payload(self.model).to_segments())
                self._store.put("model/source", _digest(self._first))
                self._store.put_json("head", self.standing.signed_by(self._identity))
            self._is_stored = True

    def require_suitable(self, federation: Federation) -> None:
        if federation.settings.summed != self.standing.is_summed:
            raise UsageError(
                "a federation cannot change between sums and training, since a sum is no model; "
                "give the other one a file and an aggregator's identity of its own"
            )

    def notice(self, first: Path) -> None:
        """Hear what the federation file now has as its first model."""
        if first != self._first:
            self._first = first
            self._warn_if_unused(first)

    def _warn_if_unused(self, first: Path) -> None:
        if _digest(first) not in ([], self._store.get("model/source")):
            log.warning(
                "the model %s is not used: the federation goes on from the one in %s. To begin "
                "anew from it, every party needs a new --state",
                first,
                self._store.folder,
            )

    def require_kept(self, number: int) -> None:
        if number not in (kept := self.standing.kept):
            raise RoundError(
                f"round {number} has no model, or it is no longer kept. There are those of round "
                f"{', '.join(map(str, sorted(kept)))}; keep_models in the aggregator's federation "
                "file says how many past ones stay"
            )

    def _read(self, number: int) -> Weights:
        messages = self._store.get(f"models/{number}/model")
        try:
            model, _ = read_model(messages, self._identity.public, number)
            if model_digest(model).hex() == self.standing.kept[number].digest:
                return model
        except MessageError:
            pass
        raise StorageError(f"round {number}'s model in {self._store.folder} is changed or missing")

    def require_sound(self, number: int) -> None:
        self.require_kept(number)
        self._read(number)

    def stepped(self, federation: Federation, result: Weights, release: list[bytes]) -> Successor:
        """What follows from a round's result, after any server optimiser."""
        if federation.optimiser is None:
            return Successor(result, release, [])
        stored = self._store.get(f"models/{self.standing.model}/state")
        state = Payload.from_segments(stored).weights if stored else None
        model, state = federation.optimiser.step(self.model, result, state)
        return self._successor(model, Payload(state).to_segments())

    def restored(self, number: int) -> Successor:
        return self._successor(self._read(number), self._store.get(f"models/{number}/state"))

    def _successor(self, model: Weights, state: list[bytes]) -> Successor:
        return Successor(model, signed_model(self._identity, self.standing.ended + 1, model), state)

    def end(
        self, record: Record, evidence: Record, successor: Successor | None, past: int
    ) -> Record:
        """Seal and store a round's record, and forget all else of that round, in one step."""
        store, head, number = self._store, self.standing, record["round"]
        reference = head.kept[head.model].digest
        model = model_digest(successor.model).hex() if successor else reference
        record = record | {"reference": reference, "model": model}
        record = chain.sealed(record, head.digest, self._identity, **evidence)
        with store.lock:  # so that no request sees the store ahead of `standing`
            # A rollback that is ordered and still to come needs its model.
            wanted = self._orders.rollback if record["restored"] is None else None
            head = head.after(record).keeping(past, wanted)
            with store.transaction():
                for dropped in self.standing.kept.keys() - head.kept.keys():
                    store.delete(f"models/{dropped}/")
                if successor:
                    store.put(f"models/{number}/model", successor.messages)
                    store.put(f"models/{number}/state", successor.state)
                store.set_part("records", number, json.dumps(record).encode())
                store.put_json("head", head.signed_by(self._identity))
                store.delete("open/")
                self._orders.note_rollback(wanted)
            self.model = successor.model if successor else self.model
            self.standing, self._orders.rollback = head, wanted
        return record

    def head(self) -> Any:
        try:
            return self._store.get_json("head")
        except ValueError:
            return None

    def records(self, first: int, count: int, sections: tuple[str, ...]) -> list[Record | None]:
        """None stands for one that is taken out or spoiled, so that a reader can say which."""
        numbers = range(max(first, 1), min(max(first, 1) + count, self.standing.ended + 1))
        stored = self._store.by_part("records", numbers.start, numbers.stop) if numbers else {}
        return [_viewed(stored.get(number, b""), sections) for number in numbers]

    def part(self, number: int, part: int) -> bytes:
        """One message of a model; nothing after the last."""
        with self._store.lock:
            self.require_kept(number)
            return b"".join(self._store.get(f"models/{number}/model", min(part, 2**62), 1))


def _viewed(data: bytes, sections: tuple[str, ...]) -> Record | None:
    try:
        chain.canonical(record := chain.view(json.loads(data), sections))  # NaN is not JSON
    except chain.MISSHAPEN:
        return None
    return record
