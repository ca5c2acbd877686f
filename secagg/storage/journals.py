"""What each role keeps on disk during a round, so that a crash makes it forget no promise."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from secagg._util import files
from secagg._util.binary import Bytes
from secagg._util.logs import log
from secagg.errors import MessageError, StorageError
from secagg.roles import AggregatorRole, Journal, Receipt, UploadJournal
from secagg.storage.store import Store

UPLOADS = "uploads"


class JoinedRound(Journal):
    """The one announcement that a site has joined under a round's number, whatever its rule.

    Several processes may share it. Of two that record different ones at once, one fails.
    """

    def __init__(self, folder: Path, number: int | str) -> None:
        self.path = folder / "joined" / str(number)

    @staticmethod
    def last(folder: Path) -> int:
        """Return the last round that the site has joined, or 0."""
        names = (path.name for path in (folder / "joined").glob("[0-9]*"))
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def read(self, name: str) -> bytes:
        return files.read(self.path) if self.path.exists() else b""

    def write(self, name: str, data: bytes) -> None:
        files.write_once(self.path, data)


class AgreedFile:
    """A copy of the federation file under which a site has accepted its last announcement.

    The site keeps to that copy for the rest of the round, even if the file is edited.
    """

    def __init__(self, folder: Path, announcement: bytes) -> None:
        self._path = folder / "agreed" / f"{sha256(announcement).hexdigest()}.toml"

    def read(self) -> bytes | None:
        return files.read(self._path) if os.path.exists(self._path) else None

    def write(self, text: bytes) -> None:
        if not self._path.exists():  # it exists when `submit` follows `fetch --next`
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


class SegmentJournal(StoredJournal, UploadJournal):
    """The aggregator's journal. It keeps each signed segment as it came, in a file of its own."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.folder, self._replaying = store.folder / UPLOADS, False

    @contextmanager
    def keeping(self, receipt: Receipt, segment: Bytes) -> Iterator[None]:
        if self._replaying:
            yield
            return
        path = self.folder / f"{receipt.client:04}-{receipt.attempt:010}-{receipt.index:06}"
        try:
            with files.atomic(path) as file:
                file.write(segment)
            yield
        except StorageError:
            path.unlink(missing_ok=True)
            raise
        if receipt.replaces:
            for replaced in self.folder.glob(f"{receipt.client:04}-*"):
                if replaced != path:
                    replaced.unlink()

    def replay(self, aggregator: AggregatorRole) -> None:
        """Give the aggregator what it had accepted, before any site can reach it."""
        self._replaying = True
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            files.sync_folder(self.folder.parent)
            for path in sorted(self.folder.glob("[0-9]*")):
                try:
                    aggregator.receive(path.read_bytes())
                except MessageError as error:
                    log.warning("the stored segment %s is left out: %s", path, error)
        except OSError as error:
            raise StorageError(f"cannot use {self.folder}: {error.strerror}") from error
        finally:
            self._replaying = False
