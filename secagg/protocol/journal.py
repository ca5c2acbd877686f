"""How a role outlives its process: a driver gives it a journal, which it seals its secrets for.

A journal holds one round of one role at a time. Whoever keeps it must never put back an older copy,
nor give it to two live roles at once: either would allow a second release.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from hashlib import sha256

from secagg._util.binary import Bytes, Reader, blob, pack
from secagg.wire.identity import Identity, decrypt_stored, encrypt_stored

# These names are stored, and that of a seed is also bound into its encryption.
STATE = "round"
_SEED = "open/seed/{}"
_MAGIC, _NOTE, _VERSION = b"SAKH", b"SANT", 1


class Journal(ABC):
    """Named byte strings that last. None holds a secret in clear."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """What was last written under this name, or nothing."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Return only once it is durable. If this raises, nothing that rests on it is sent."""


@dataclass(frozen=True)
class Receipt:
    """Where a segment belongs."""

    client: int
    attempt: int
    index: int
    replaces: bool  # whether the client's earlier segments no longer count


class UploadJournal(Journal):
    """An aggregator's journal. To resume, propose again with it, and replay the segments.

    Its keeper empties it when the round ends. Otherwise the next round has the same secrets.
    """

    @abstractmethod
    def keeping(self, receipt: Receipt, segment: Bytes) -> AbstractContextManager[None]:
        """Store a sound segment on entry. If the block raises, the segment was not accepted."""


@dataclass(frozen=True, repr=False)
class Saved:
    """A key holder's state. Its public part begins with the proposal, read here already."""

    proposal: bytes
    public: Reader
    secret: Reader


class Vault:
    """A role's way to its journal. Without a journal, nothing is kept."""

    def __init__(self, identity: Identity, journal: Journal | None) -> None:
        self._identity = identity
        self._journal = journal

    def seed(self, purpose: str) -> bytes:
        """32 secret random bytes. Ask once: only a replay of the round gets the same again."""
        if self._journal is None:
            return os.urandom(32)
        name = _SEED.format(purpose)
        if stored := self._journal.read(name):
            return decrypt_stored(self._identity, stored, name.encode())
        seed = os.urandom(32)
        self._journal.write(name, encrypt_stored(self._identity, seed, name.encode()))
        return seed

    def note(self, name: str, data: bytes) -> None:
        """Keep public bytes, until `recall` in a later process."""
        if self._journal is not None:
            self._journal.write(name, _NOTE + pack("B", _VERSION) + data)

    def recall(self, name: str) -> Reader | None:
        if self._journal is None or not (data := self._journal.read(name)):
            return None
        reader = Reader(data, f"the journal's entry {name!r}")
        reader.preamble(_NOTE, _VERSION)
        return reader

    @property
    def lasts(self) -> bool:
        return self._journal is not None

    def save(self, proposal: bytes, state: Callable[[], tuple[Sequence[Bytes], bytes]]) -> None:
        """`state` gives the public parts and the secret, whose encryption vouches for them."""
        if self._journal is None:
            return
        parts, secret = state()
        public, digest = [blob(proposal), *parts], sha256()
        for part in public:
            digest.update(part)
        sealed = encrypt_stored(self._identity, secret, digest.digest())
        self._journal.write(STATE, b"".join([_MAGIC, pack("B", _VERSION), blob(sealed), *public]))

    def load(self) -> Saved | None:
        if self._journal is None or not (data := self._journal.read(STATE)):
            return None
        reader = Reader(data, "the key holder's state")
        reader.preamble(_MAGIC, _VERSION)
        sealed, rest = bytes(reader.blob()), reader.rest()
        secret = decrypt_stored(self._identity, sealed, sha256(rest).digest())
        public = Reader(rest, reader.what)
        return Saved(bytes(public.blob()), public, Reader(secret, reader.what))
