"""What the aggregator keeps of its sums: a record of each try, and every result for good."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from secagg.audit import chain
from secagg.audit.records import RELEASED, Attestations, Draft, Record
from secagg.audit.sums import SumsCheckpoint
from secagg.errors import MessageError, RoundError, StorageError
from secagg.net.server.history import page_of
from secagg.roles import Announcement, Proposal, ServedSum, SumMemory, sum_over, topic_of_sums
from secagg.storage.store import Store
from secagg.sums.description import Description
from secagg.wire.identity import Identity

_HEAD, _RECORDS, _NAMES, _OPEN = "sums/head", "sums/records", "sums/names", "sums/open"


class SumHistory:
    def __init__(self, store: Store, identity: Identity) -> None:
        self._store, self._identity = store, identity
        self._memory = SumMemory(store.folder / "rosters")
        try:
            signed = store.get_json(_HEAD)
            self.checkpoint = SumsCheckpoint()
            if signed or store.get(_RECORDS, 0, 1):
                self.checkpoint = SumsCheckpoint.verified(signed, identity.public)
            # The number of each sum that has a result, by its name.
            self.done = {name.decode(): n for n, name in store.by_part(_NAMES).items()}
        except (MessageError, ValueError):
            raise StorageError(
                f"in the state in {store.folder}, the log of the sums is damaged",
                remedies=["restore the folder from a backup"],
            ) from None

    def rosters(self) -> frozenset[ServedSum]:
        """Return the sites of each announced sum without noise, as the sites remember them."""
        topic = topic_of_sums(self._identity.public)
        if not self._memory.recall(topic):  # an earlier release has kept only the results
            self._memory.add(topic, set(self._released_rosters()), lambda _: None)
        return frozenset().union(*self._memory.recall(topic))

    def _released_rosters(self) -> Iterator[ServedSum]:
        for number in self.done.values():
            for signed in self._store.get(f"sums/results/{number}", 1, 1):  # it follows the salt
                with suppress(MessageError):  # the sites and key holders have their own memory
                    proposal = Announcement.verified(signed, self._identity.public).proposal
                    if proposal.topic:
                        yield sum_over(proposal.roster)

    def begin(self, description: Description, proposal: Proposal) -> None:
        """Note that the next sum is announced, so that it gets a record even after a crash."""
        if proposal.topic:
            self._memory.add(proposal.topic, {sum_over(proposal.roster)}, lambda _: None)
        self._store.put_bytes(_OPEN, description.to_bytes())

    def unfinished(self) -> Description | None:
        """Return the description of a sum that was announced, and has no record."""
        try:
            return Description.from_json(self._store.get_json(_OPEN))
        except (MessageError, ValueError):
            return None

    def end(self, draft: Draft, attestations: Attestations, result: Iterable[bytes]) -> Record:
        """Sign and store a sum's record, with any result, in one step."""
        store, number, name = self._store, draft["round"], draft["sum"]["name"]
        record = chain.signed_record(draft, self.checkpoint.digest, self._identity, **attestations)
        latest, is_done = (
            SumsCheckpoint(number, chain.digest_of(record)),
            draft["outcome"] == RELEASED,
        )
        with store.lock:
            with store.transaction():
                if is_done:
                    store.put(f"sums/results/{number}", result)
                    store.set_part(_NAMES, number, name.encode())
                store.set_part(_RECORDS, number, json.dumps(record).encode())
                store.put_json(_HEAD, latest.signed_by(self._identity))
                store.put(_OPEN, [])
            self.checkpoint = latest
            if is_done:
                self.done[name] = number
        return record

    def signed_checkpoint(self) -> dict[str, Any]:
        return self.checkpoint.signed_by(self._identity)

    def records(self, first: int, count: int, sections: tuple[str, ...]) -> list[Any]:
        return page_of(self._store, _RECORDS, first, count, self.checkpoint.ended, sections)

    def result(self, number: int) -> list[bytes]:
        if not (messages := self._store.get(f"sums/results/{number}")):
            raise RoundError(f"sum {number} has no stored result")
        return messages
