"""What a site or a committee's key holder keeps, so that `kill -9` makes it forget no promise."""

import os
from hashlib import sha256
from pathlib import Path

from secagg._util import files
from secagg._util.files import PathLike
from secagg.roles import Journal
from secagg.storage.store import Store
from secagg.wire.identity import Identity, state_folder


def folder_of(identity: Identity, aggregator: bytes, chosen: PathLike | None) -> Path:
    """One for each pair of identities: a key may serve several federations, or be replaced."""
    return state_folder(identity, chosen) / f"{identity.public.hex()[:8]}-{aggregator.hex()[:8]}"


class JoinedRound(Journal):
    """The one announcement that a site has joined under a round's number, whatever its rule.

    Several processes may share it. Of two that record different ones at once, one fails.
    """

    def __init__(self, folder: Path, number: int | str) -> None:
        self.path = folder / "joined" / str(number)

    @staticmethod
    def last(folder: Path) -> int:
        """The highest number that has been joined, or 0."""
        names = (path.name for path in (folder / "joined").glob("[0-9]*"))
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def read(self, name: str) -> bytes:
        return files.read(self.path) if self.path.exists() else b""

    def write(self, name: str, data: bytes) -> None:
        files.write_once(self.path, data)


class AgreedFile:
    """The federation file under which a site has accepted an announcement, and which so holds for
    that one after an edit. Only the last is kept."""

    def __init__(self, folder: Path, announcement: bytes) -> None:
        self._path = folder / "agreed" / f"{sha256(announcement).hexdigest()}.toml"

    def read(self) -> bytes | None:
        return files.read(self._path) if os.path.exists(self._path) else None

    def write(self, text: bytes) -> None:
        if not self._path.exists():  # as it does when `submit` follows `fetch --next`
            files.write_once(self._path, text)
        for earlier in set(self._path.parent.glob("*.toml")) - {self._path}:
            earlier.unlink(missing_ok=True)


class StoredJournal(Journal):
    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, name: str) -> bytes:
        return self._store.get_bytes(name)

    def write(self, name: str, data: bytes) -> None:
        self._store.put_bytes(name, data)
