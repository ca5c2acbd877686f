"""What a role needs from its driver in order to outlive its process.

A journal holds one round of one role at a time. Its driver must never put back an older copy, or
give it to two live roles at once, because either would allow a second release.
"""

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from secagg._util.binary import Bytes, Reader, blob, pack
from secagg.protocol.privacy import Noise
from secagg.wire.identity import Identity, decrypt_stored, encrypt_stored

# These names are stored, and the name of a seed is also bound into its encryption.
STATE = "round"
_SEED = "open/seed/{}"
_MAGIC, _NOTE, _VERSION = b"SAKH", b"SANT", 1
_DAMAGED_NOTE = "it counts only for its round, so wait for the next, or have this one dropped"
_DAMAGED_STATE = (
    "it counts only for its round, so stop the key holder, and delete the state.sqlite in its "
    "folder once that round has ended"
)


class Journal(ABC):
    """Durable byte strings by name. A role encrypts its secrets before it writes them here."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return what was last written under this name, or no bytes."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Return only once it is durable. If this raises, nothing that rests on it is sent."""


@dataclass(frozen=True)
class Receipt:
    """Where a segment belongs."""

    client: int
    attempt: int
    index: int
    replaces: bool  # whether the client's earlier segments stop counting
    is_statement: bool  # whether it is part of a statement, and not of an upload


class UploadJournal(Journal):
    """An aggregator's journal. To resume a round, propose with it again and replay the segments.

    The driver must empty it when the round ends, or the next round would have the same secrets.
    """

    has_files = False  # whether each segment is a file, from which the role can read it again

    @abstractmethod
    def keeping(self, receipt: Receipt, segment: Bytes) -> AbstractContextManager[Path | None]:
        """Store a valid segment on entry, and give its file if the journal `has_files`.

        If the block raises, the segment was not accepted.
        """


class Ledger(ABC):
    """A site's durable account of the private rounds that it has sent to."""

    @abstractmethod
    def admit(self, announcement: bytes, noise: Noise | None) -> None:
        """Raise if the site must keep out of this round. This changes nothing."""

    @abstractmethod
    def charge(self, announcement: bytes, noise: Noise, label: bytes) -> None:
        """Check as `admit` does, and return once the round is durably on the account, once."""


class SealedJournal:
    """A role's access to its journal, which encrypts secrets under the role's identity.

    If the driver has given no journal, this keeps nothing.
    """

    def __init__(self, identity: Identity, journal: Journal | None) -> None:
        self._identity = identity
        self._journal = journal
        self.is_durable = journal is not None

    def seed(self, purpose: str) -> bytes:
        """Return 32 secret random bytes. Ask once: without a journal, each call gives new ones."""
        if self._journal is None:
            return os.urandom(32)
        name = _SEED.format(purpose)
        if stored := self._journal.read(name):
            return decrypt_stored(self._identity, stored, name.encode())
        seed = os.urandom(32)
        self._journal.write(name, encrypt_stored(self._identity, seed, name.encode()))
        return seed

    def note(self, name: str, data: bytes) -> None:
        """Keep public bytes for `recall`."""
        if self._journal is not None:
            self._journal.write(name, _NOTE + pack("B", _VERSION) + data)

    def recall(self, name: str) -> Reader | None:
        if self._journal is None or not (data := self._journal.read(name)):
            return None
        reader = Reader(data, f"the journal's entry {name!r}", _DAMAGED_NOTE)
        reader.preamble(_NOTE, _VERSION)
        return reader

    def save(self, public: bytes, secret: bytes) -> None:
        """Keep a key holder's state. The secret's encryption authenticates the public part."""
        if self._journal is None:
            return
        sealed = encrypt_stored(self._identity, secret, sha256(public).digest())
        self._journal.write(STATE, b"".join([_MAGIC, pack("B", _VERSION), blob(sealed), public]))

    def load(self) -> tuple[Reader, Reader] | None:
        """Return readers of the public part and of the secret that `save` has kept."""
        if self._journal is None or not (data := self._journal.read(STATE)):
            return None
        reader = Reader(data, "the key holder's state", _DAMAGED_STATE)
        reader.preamble(_MAGIC, _VERSION)
        sealed, public = bytes(reader.blob()), reader.rest()
        secret = decrypt_stored(self._identity, sealed, sha256(public).digest())
        return Reader(public, reader.what), Reader(secret, reader.what)
