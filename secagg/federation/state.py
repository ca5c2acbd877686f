"""What a site or a committee's key holder keeps, so that `kill -9` makes it forget no promise."""

from pathlib import Path

from secagg._util import files
from secagg._util.files import PathLike
from secagg.federation.store import Store
from secagg.roles import Journal
from secagg.wire.identity import Identity, state_folder


def folder_of(identity: Identity, aggregator: bytes, chosen: PathLike | None) -> Path:
    """One for each pair of identities: a key may serve several federations, or be replaced."""
    return state_folder(identity, chosen) / f"{identity.public.hex()[:8]}-{aggregator.hex()[:8]}"


class Joined(Journal):
    """The one announcement that a site has joined under a round's number, whatever its rule.

    Several processes may share it. Of two that record different ones at once, one fails.
    """

    def __init__(self, folder: Path, number: int | str) -> None:
        self.path = folder / "joined" / str(number)

    def read(self, name: str) -> bytes:
        return files.read(self.path) if self.path.exists() else b""

    def write(self, name: str, data: bytes) -> None:
        files.write_once(self.path, data)


class StoredJournal(Journal):
    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, name: str) -> bytes:
        return self._store.get_bytes(name)

    def write(self, name: str, data: bytes) -> None:
        self._store.put_bytes(name, data)
