"""The aggregator's federation file, in which an edit is a proposal until the parties accept it."""

import json
from collections.abc import Callable, Set
from typing import NamedTuple

from secagg._util.logs import log
from secagg.errors import RoundError, StorageError, UsageError
from secagg.federation.editing import Editor
from secagg.federation.file import Federation
from secagg.federation.keys import UNAGREED
from secagg.federation.watched import Watched
from secagg.storage.journals import CheckedJournal, DamagedError
from secagg.storage.store import Store
from secagg.weights.names import some

VERSION = 1
_TEXT, _ACCEPTANCES = "file/text", "file/acceptances"


class Pending(NamedTuple):
    federation: Federation
    awaited: dict[bytes, str]  # the parties that have yet to accept it, with their names


class Standing(NamedTuple):
    """One consistent view, for a reader that takes no lock."""

    in_effect: str  # a fingerprint
    pending: Pending | None


class ApprovedFile(Watched):
    """`latest` is the version in effect, and `written` is the last usable one on disk."""

    def __init__(self, federation: Federation, store: Store) -> None:
        super().__init__(federation)
        self.written, self._journal = federation, CheckedJournal(store)
        self.on_change: Callable[[], None] = lambda: None
        self.standing = Standing(federation.fingerprint, None)
        self._accepted: tuple[str, Set[bytes]] = "", frozenset()  # a fingerprint, and by whom
        self._stored = b""
        try:
            if text := self._journal.read(_TEXT):
                self._accepted = self._stored_acceptances()
                self.latest, self._stored = federation.with_text(text), text
        except (DamagedError, UsageError) as error:  # each party still checks rounds by its copy
            log.warning("the federation file is in effect as it is, since %s", error.cause)
        if self._stored:
            self._adopt(federation)

    def _stored_acceptances(self) -> tuple[str, Set[bytes]]:
        fields = json.loads(self._journal.read(_ACCEPTANCES))
        if fields["version"] > VERSION:
            folder = self._journal.store.folder
            raise StorageError(f"the state in {folder} is from a later release; upgrade secagg")
        return fields["fingerprint"], frozenset(map(bytes.fromhex, fields["parties"]))

    def begin(self) -> None:
        """Store the first version. Call this once it is known to work, so as to keep no typo."""
        with self._lock:
            self._save(self.latest, self._accepted)

    def _save(self, in_effect: Federation, accepted: tuple[str, Set[bytes]]) -> None:
        if (in_effect.text, accepted) == (self._stored, self._accepted):
            return
        parties = sorted(party.hex() for party in accepted[1])
        fields = {"version": VERSION, "fingerprint": accepted[0], "parties": parties}
        with self._journal.store.transaction():
            self._journal.write(_TEXT, in_effect.text)
            self._journal.write(_ACCEPTANCES, json.dumps(fields).encode())
        self._stored, self._accepted = in_effect.text, accepted

    def _awaited(self, proposed: Federation, accepted: Set[bytes]) -> dict[bytes, str]:
        """Return the sites and key holders that are in both versions, and have not accepted."""
        needed = self.latest.parties - accepted - {proposed.aggregator.identity}
        members = (*proposed.sites, *proposed.holders)
        return {each.identity: each.name for each in members if each.identity in needed}

    def _adopt(self, federation: Federation) -> None:
        fingerprint, accepted = self._accepted
        accepted = accepted if fingerprint == federation.fingerprint else frozenset()
        if federation.fingerprint == self.latest.fingerprint:
            self._save(federation, ("", frozenset()))  # any proposal is withdrawn
            self._publish(federation, federation, None)
        elif awaited := self._awaited(federation, accepted):
            (editor := Editor(self.latest)).copy(federation, *UNAGREED)
            self._save(in_effect := editor.result(), self._accepted)
            self._publish(federation, in_effect, Pending(federation, awaited))
            log.warning(
                "the federation file has changed. That takes effect once `secagg accept` has been "
                "run by %s, or `secagg force` by the coordinator",
                some(awaited.values()),
            )
        else:
            self._enact(federation)

    def _enact(self, federation: Federation) -> None:
        self._save(federation, ("", frozenset()))
        self._publish(federation, federation, None)
        log.info("the federation file with the fingerprint %s is in effect", federation.fingerprint)

    def _publish(self, written: Federation, in_effect: Federation, pending: Pending | None) -> None:
        self.written = written
        if in_effect != self.latest:
            self.latest = in_effect
        self.standing = Standing(in_effect.fingerprint, pending)
        self.on_change()

    def _pending(self, fingerprint: str) -> Pending | None:
        """Return the change with this fingerprint, or None if it is in effect already."""
        in_effect, pending = self.standing
        if pending and pending.federation.fingerprint == fingerprint:
            return pending
        if fingerprint != in_effect:
            raise RoundError(
                "the aggregator's federation file has another fingerprint; run the command again, "
                "and see whether `secagg status` reports a fault in that file"
            )
        return None

    def accept(self, party: bytes, fingerprint: str) -> None:
        """Note a party's acceptance. With the last one that is needed, the change takes effect."""
        self.read()
        with self._lock:
            if not (pending := self._pending(fingerprint)) or party not in pending.awaited:
                return
            earlier, accepted = self._accepted
            accepted = {party, *(accepted if earlier == fingerprint else ())}
            log.info("%r has accepted the change to the federation file", pending.awaited[party])
            if awaited := self._awaited(pending.federation, accepted):
                self._save(self.latest, (fingerprint, accepted))
                self._publish(self.written, self.latest, pending._replace(awaited=awaited))
            else:
                self._enact(pending.federation)

    def force(self, fingerprint: str) -> None:
        self.read()
        with self._lock:
            if pending := self._pending(fingerprint):
                names = some(pending.awaited.values())
                log.warning("the change to the federation file is forced, without %s", names)
                self._enact(pending.federation)
