"""What the aggregator keeps of the rounds that have ended: their records, and the model."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Self

from secagg.errors import RoundError, SecAggError
from secagg.federation import modelfile
from secagg.federation.records import Record
from secagg.federation.store import Store
from secagg.net.link import log
from secagg.net.models import read_model
from secagg.roles import Aggregator
from secagg.weights import Payload


@dataclass(frozen=True)
class Standing:
    ended: int = 0
    released: int = 0
    model: int = 0  # the last round that released
    failure: str | None = None  # why the last round did not

    def after(self, record: Record) -> Self:
        number = record["round"]
        if record["outcome"] != "released":
            return replace(self, ended=number, failure=record["reason"])
        return replace(self, ended=number, released=self.released + 1, model=number, failure=None)

    @property
    def problem(self) -> str | None:
        if (failed := self.ended - self.model) < 2:
            return None
        return f"the last {failed} rounds have failed; round {self.ended}: {self.failure}"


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
    def __init__(self, store: Store, aggregator: bytes, first: Path) -> None:
        self._store, self._first = store, first
        self.standing = reduce(Standing.after, store.get_json("records"), Standing())
        self._is_stored = bool(stored := store.get("model"))
        if stored:
            self.model, _ = read_model(stored, aggregator, self.standing.model)
            self._warn_if_unused(first)
        else:
            self.model = modelfile.read(first)

    def begin(self) -> None:
        """Make the first model final, once it is seen to suit the terms."""
        if not self._is_stored:
            with self._store.transaction():
                self._keep(0, Payload(self.model).to_segments())
                self._store.put("model/source", _digest(self._first))
            self._is_stored = True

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

    def _keep(self, number: int, messages: list[bytes]) -> None:
        self._store.put("model", messages)
        self._store.put("model/round", [b"%d" % number])

    def end(self, aggregator: Aggregator, record: Record) -> None:
        """Record a round, and forget all else of it, in one step."""
        with self._store.transaction():
            if aggregator.result:
                self._keep(record["round"], [aggregator.announcement, *aggregator.release()])
            self._store.set_part("records", record["round"], json.dumps(record).encode())
            self._store.delete("open/")
        if aggregator.result:
            self.model = aggregator.result.weights
        self.standing = self.standing.after(record)

    def records(self, first: int, count: int) -> list[Record]:
        return self._store.get_json("records", min(first, 2**62), count)

    def part(self, number: int, part: int) -> bytes:
        """One message of the current model; nothing after the last."""
        with self._store.transaction():
            if self._store.get_json("model/round") != [number]:
                raise RoundError("that model is not the current one; ask for the status again")
            return b"".join(self._store.get("model", min(part, 2**62), 1))
