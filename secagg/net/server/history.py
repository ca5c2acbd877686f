"""What the aggregator keeps of the rounds that have ended: their records, and the models.

A record, its model, the server optimiser's state and the checkpoint change in one transaction.
"""

import gc
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from secagg._util.logs import log
from secagg.audit import chain
from secagg.audit.checkpoint import Checkpoint, KeptModel, state_digest
from secagg.audit.membership import Membership
from secagg.audit.models import read_model, salted, signed_model
from secagg.audit.records import RELEASED, Attestations, Draft, Record, ranges
from secagg.errors import MessageError, RoundError, SecAggError, StorageError, UsageError
from secagg.federation.file import Federation
from secagg.modelfiles import modelfile
from secagg.storage import migrations
from secagg.storage.progress import note_progress, require_progress
from secagg.storage.store import Store
from secagg.weights import Weights
from secagg.weights.weights import from_segments, segments_of
from secagg.wire.identity import Identity


class SpoiledStateError(RoundError):
    """A stored model or optimiser state is not what the checkpoint says. A retry cannot help."""


@dataclass(frozen=True, repr=False)
class Successor:
    """The model that a round leaves. Its messages are made one at a time, as they are stored."""

    model: Weights
    messages: Iterable[bytes]  # the model as it is served
    state: Iterable[bytes]  # the server optimiser's, if there is one
    kept: KeptModel
    release: Iterable[bytes] = ()  # the round's announcement and release, unless it is a rollback


def _digest(path: Path | None) -> list[bytes]:
    """Return the digests of a model's files, or none if they cannot be read."""
    digests = []
    try:
        for part in modelfile.files_of(path) if path else ():
            with part.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
    except (OSError, SecAggError):
        return []
    return digests


class History:
    def __init__(self, store: Store, identity: Identity, federation: Federation) -> None:
        self._store, self._identity = store, identity
        self._first = federation.model
        with store.transaction():
            if earlier := migrations.take_version_1_history(store):
                self._adopt(*earlier)
        self._unstored: Weights | None = None  # the first model, until `begin`
        self._is_begun = False
        self.membership = Membership(())
        self._model: Weights | None = None
        self._is_lent = False  # whether a round may have overwritten it
        if not (store.get("head") or store.get("records", 0, 1)):
            require_progress(store.folder, None)
            self.checkpoint = Checkpoint()
            return
        try:
            self.checkpoint = Checkpoint.verified(self.signed_checkpoint(), identity.public)
            require_progress(store.folder, self.checkpoint.ended)
            self._model = self._read(self.checkpoint.model) if self.checkpoint.kept else None
        except (MessageError, SpoiledStateError) as error:
            raise StorageError(f"in the state in {store.folder}, {error}") from None
        self.membership = Membership(reversed(list(self._recent_records())))
        self.require_suitable(federation)
        self._warn_if_unused(self._first)

    def _recent_records(self) -> Iterator[Record]:
        """Yield the records, last first, back to one that lists the sites before any kept model.

        Earlier ones have no bearing on which of the kept models a site gets.
        """
        for number in range(self.checkpoint.ended, 0, -1):
            for record in filter(None, self.records(number, 1, ())):
                yield record
                if number <= min(self.checkpoint.kept) and record["seal"].get("proposal"):
                    return

    def _adopt(self, drafts: dict[int, Draft], messages: list[bytes]) -> None:
        """Chain the records of a store that had no audit log. They stay unsigned."""
        latest, released = Checkpoint(), 0
        for number, draft in sorted(drafts.items()):
            record = chain.signed_record(draft, latest.digest, None)
            self._store.set_part("records", number, json.dumps(record).encode())
            latest = replace(latest, ended=number, digest=chain.digest_of(record))
            if record["outcome"] == RELEASED:
                latest, released = replace(latest, model=number, failures=0), released + 1
            else:
                latest = replace(latest, failures=latest.failures + 1, failure=record["reason"])
        model = read_model(messages, self._identity.public, latest.model)
        self._store.put(f"models/{latest.model}/model", messages)
        self._save(replace(latest, kept={latest.model: KeptModel.of(model, [], [], released)}))

    def _save(self, checkpoint: Checkpoint) -> None:
        self._store.put_json("head", checkpoint.signed_by(self._identity))

    def take_first(self, federation: Federation) -> None:
        """Read the file's model, if the federation has none yet. It may get one at any time."""
        if self._unstored is not None or not self.checkpoint.kept:
            self._model = self._unstored = None
            self.checkpoint = Checkpoint()
            if federation.model:
                model = federation.start(modelfile.read(federation.model))
                kept = KeptModel.of(model, [], [], 0)
                if federation.model_digest not in (None, kept.whole):
                    raise UsageError(
                        f"{federation.model} is not the first model that the file's model_digest "
                        f"names, so every site would refuse it; put that model back, or set "
                        f'model_digest = "{kept.whole.hex()}" in every party\'s file'
                    )
                self._model = self._unstored = model
                self.checkpoint = Checkpoint(kept={0: kept})

    def begin(self) -> None:
        """Store any first model. Call this once it is known to suit the configuration."""
        if self._unstored is not None or not self._is_begun:
            with self._store.transaction():
                if self._unstored is not None:
                    self._store.put("models/0/model", segments_of(self._unstored))
                    self._store.put("model/source", _digest(self._first))
                if self._unstored is not None or not self._store.get("head"):
                    self._store.upgrade()
                    self._save(self.checkpoint)
            self._unstored, self._is_begun = None, True
            self._note_progress()

    def _note_progress(self) -> None:
        try:
            note_progress(self._store.folder, self.checkpoint.ended)
        except StorageError as error:  # the store has what matters, so the rounds go on
            log.warning("%s", error)

    def lend_model(self, federation: Federation) -> Weights:
        """Return the current model to a round, which may write its result over it.

        A server optimiser needs the model beside the result, so its round gets a copy.
        """
        number = self.checkpoint.model
        if (
            self._is_lent
            and self._model
            and not self.checkpoint.kept[number].is_of(self._model, [])
        ):
            self._model = None
            gc.collect()  # an error's traceback may still hold the round that has overwritten it
        self._model, self._is_lent = self._model or self._read(number), not federation.optimiser
        return self._model if self._is_lent else Weights(self._model)

    def require_suitable(self, federation: Federation) -> None:
        if federation.model and self.checkpoint.is_summed:
            raise UsageError(
                "this aggregator's rounds were sums, and a sum is no model; leave out model, or "
                "train in a federation that has an aggregator's identity of its own"
            )

    def notice(self, first: Path | None) -> None:
        """Warn if the federation file has been edited to name another first model."""
        if first != self._first:
            self._first = first
            self._warn_if_unused(first)

    def _warn_if_unused(self, first: Path | None) -> None:
        has_model = self.checkpoint.kept and self._unstored is None
        if has_model and _digest(first) not in ([], self._store.get("model/source")):
            log.warning(
                "the model %s is not used: the federation goes on from the one in %s. To begin "
                "anew from it, every party needs a new --state",
                first,
                self._store.folder,
            )

    def require_kept(self, number: int) -> None:
        if number in (latest := self.checkpoint).kept:
            return
        if not latest.kept:
            raise RoundError("this federation has no model")
        why = "has left no model"
        if number > latest.ended:
            why = "has not ended"
        elif number < min(latest.kept):
            why = "is no longer kept, by keep_models in the aggregator's federation file"
        raise RoundError(f"round {number} {why}; there are models of {ranges(latest.kept)}")

    def _read(self, number: int) -> Weights:
        salt, messages = salted(self._store.each(f"models/{number}/model"))
        with suppress(MessageError):
            model = read_model(messages, self._identity.public, number)
            if self.checkpoint.kept[number].is_of(model, salt):
                return model
        raise SpoiledStateError(f"round {number}'s stored model is changed or missing")

    def _state(self, number: int) -> Iterator[bytes]:
        name = f"models/{number}/state"
        if state_digest(self._store.each(name)) != self.checkpoint.kept[number].state:
            raise SpoiledStateError(
                f"the server optimiser's stored state of round {number} is changed or missing; "
                "roll back to another round"
            )
        return self._store.each(name)

    def order_rollback(self, to: int, order: str) -> None:
        """Store the order to go back to round `to`. A repeat with the same `order` does nothing."""
        with self._store.lock:
            if self._store.get_json("orders/last") == order:
                return
            if (pending := self.checkpoint.rollback) is not None:
                raise RoundError(f"the rollback to round {pending} is under way; wait for it")
            if not self.checkpoint.trains:
                raise RoundError("this federation has no model, so it cannot go back to one")
            self.require_kept(to)
            if self.checkpoint.kept[to] == self.checkpoint.kept[self.checkpoint.model]:
                raise RoundError(f"round {to}'s model is the current one; name an earlier round")
            self._read(to), self._state(to)
            latest = replace(self.checkpoint, rollback=to)
            with self._store.transaction():
                self._store.put_json("orders/last", order)
                self._save(latest)
            self.checkpoint = latest

    def stepped(
        self, federation: Federation, result: Weights, release: Iterable[bytes]
    ) -> Successor:
        """Return the model that follows from a round's result, which any optimiser overwrites."""
        released, current = self.checkpoint.released + 1, self.checkpoint.model
        if federation.optimiser is None:
            return self._successor(result, [], KeptModel.of(result, [], [], released), release)
        stored, has_state = self._state(current), self._store.get(f"models/{current}/state", 0, 1)
        state = from_segments(stored) if has_state else None
        assert self._model is not None
        model, state = federation.optimiser.step(self._model, result, state, in_place=True)
        kept = KeptModel.of(model, [], segments_of(state), released)
        return self._successor(model, segments_of(state), kept, release)

    def restored(self, number: int) -> Successor:
        self._model = None
        model, state = self._read(number), self._state(number)
        return self._successor(model, state, self.checkpoint.kept[number])

    def _successor(
        self, model: Weights, state: Iterable[bytes], kept: KeptModel, release: Iterable[bytes] = ()
    ) -> Successor:
        messages = signed_model(self._identity, self.checkpoint.ended + 1, model)
        return Successor(model, messages, state, kept, release)

    def end(
        self, draft: Draft, attestations: Attestations, successor: Successor | None, past: int
    ) -> Record:
        """Sign and store a round's record, and delete all else of that round, in one step.

        Besides the current model, `past` earlier ones are kept.
        """
        store, number = self._store, draft["round"]
        with store.lock:  # so that no request sees the store ahead of `checkpoint`
            latest, new = self.checkpoint, successor.kept if successor else None
            old = latest.kept[latest.model]
            draft = draft | {"reference": old.digest, "model": (new or old).digest}
            record = chain.signed_record(draft, latest.digest, self._identity, **attestations)
            latest = latest.after(record, new).keeping(past)
            with store.transaction():
                if successor:
                    store.put(f"models/{number}/model", successor.messages)
                    store.put(f"models/{number}/state", successor.state)
                    store.put(f"models/{number}/release", successor.release)
                # This comes second, or the journal would need a copy of each page that is reused.
                for dropped in self.checkpoint.kept.keys() - latest.kept.keys():
                    store.delete(f"models/{dropped}/", is_secret=False)
                store.set_part("records", number, json.dumps(record).encode())
                self._save(latest)
                store.delete("open/")
            self.membership.add(record)
            self.checkpoint = latest
            if successor:
                self._model, self._is_lent = successor.model, False
        self._note_progress()
        return record

    def signed_checkpoint(self) -> Any:
        try:
            return self._store.get_json("head")
        except ValueError:
            return None

    def records(self, first: int, count: int, sections: tuple[str, ...]) -> list[Any]:
        """Return unchecked records. None stands for a missing one, so that a reader can name it."""
        return page_of(self._store, "records", first, count, self.checkpoint.ended, sections)

    def part(self, number: int, item: str, part: int) -> bytes:
        """Return one message of a kept "model", "state" or "release". After the last, none."""
        with self._store.lock:
            self.require_kept(number)
            return b"".join(self._store.get(f"models/{number}/{item}", min(part, 2**62), 1))


def page_of(
    store: Store, name: str, first: int, count: int, last: int, sections: tuple[str, ...]
) -> list[Any]:
    numbers = range(max(first, 1), min(max(first, 1) + count, last + 1))
    stored = store.by_part(name, numbers.start, numbers.stop) if numbers else {}
    return [_viewed(stored.get(number, b""), sections) for number in numbers]


def _viewed(data: bytes, sections: tuple[str, ...]) -> Any:
    try:
        chain.canonical(record := chain.view(json.loads(data), sections))  # NaN is not JSON
    except chain.MISSHAPEN:
        return None
    return record
