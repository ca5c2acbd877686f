"""What each role keeps on disk during a round, so that a crash makes it forget no promise."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from blake3 import blake3

from secagg._util import files
from secagg._util.binary import Bytes
from secagg._util.logs import log
from secagg.errors import MessageError, RoundError, StorageError
from secagg.roles import AggregatorRole, Journal, Phase, Receipt, UploadJournal
from secagg.storage.store import Store
from secagg.wire.identity import Identity, sign

STATEMENTS, UPLOADS = "statements", "uploads"  # the aggregator's folders of signed segments
_STATED, _DIGEST = b"SAST\1", b"SADG\1"


class DamagedError(RoundError):
    """A stored item is not what was written, so its round cannot go on. A retry cannot help."""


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


class StatedUpdates:
    """Which updates a site has stated in its last round, so that it knows after a restart.

    Each leaves a mark that only the site's key can link to the update.
    """

    def __init__(self, folder: Path, identity: Identity, round_id: bytes) -> None:
        self._folder, self._identity, self._round = folder / "stated", identity, round_id.hex()

    def mark(self, content: bytes) -> str:
        signature = sign(self._identity, _STATED + content + self._round.encode())
        return f"{self._round}-{sha256(signature).hexdigest()}"

    def marks(self) -> set[str]:
        return {path.name for path in self._folder.glob(f"{self._round}-*")}

    def add(self, mark: str) -> None:
        if mark not in self.marks():  # only the name counts
            files.write_once(self._folder / mark, _STATED)
        for path in self._folder.glob("[0-9a-f]*"):
            if not path.name.startswith(self._round):
                path.unlink(missing_ok=True)


class StoredJournal(Journal):
    def __init__(self, store: Store, prefix: str = "") -> None:
        """With a `prefix` for their names, several journals can share a store."""
        self.store, self._prefix = store, prefix

    def read(self, name: str) -> bytes:
        return self.store.get_bytes(self._prefix + name)

    def write(self, name: str, data: bytes) -> None:
        self.store.put_bytes(self._prefix + name, data)


class CheckedJournal(StoredJournal):
    """It stores a digest beside each item, and raises `DamagedError` if the two no longer agree.

    An item of an earlier release has no digest, and is taken as it is.
    """

    def read(self, name: str) -> bytes:
        with self.store.lock:
            data, digest = super().read(name), super().read(f"{name}/digest")
        return _checked(name, data, digest)

    def write(self, name: str, data: bytes) -> None:
        with self.store.transaction():
            super().write(name, data)
            super().write(f"{name}/digest", _digest(data))

    def read_parts(self, name: str) -> dict[int, bytes]:
        name = self._prefix + name
        with self.store.lock:
            parts, digests = self.store.by_part(name), self.store.by_part(f"{name}/digest")
        return {n: _checked(name, parts.get(n, b""), digests.get(n)) for n in parts | digests}

    def write_part(self, name: str, part: int, data: bytes) -> None:
        name = self._prefix + name
        with self.store.transaction():
            self.store.set_part(name, part, data)
            self.store.set_part(f"{name}/digest", part, _digest(data))


def _digest(data: bytes) -> bytes:
    return _DIGEST + blake3(data).digest()


def _checked(name: str, data: bytes, digest: bytes | None) -> bytes:
    if digest and digest != _digest(data):
        raise DamagedError(f"the stored item {name!r} is damaged; check the disk")
    return data


class SegmentJournal(CheckedJournal, UploadJournal):
    """The aggregator's journal. It keeps each signed segment as it came, in a file of its own."""

    has_files = True

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._replaying: Path | None = None

    @contextmanager
    def keeping(self, receipt: Receipt, segment: Bytes) -> Iterator[Path]:
        if self._replaying:
            yield self._replaying
            return
        folder = self.store.folder / (STATEMENTS if receipt.is_statement else UPLOADS)
        path = folder / f"{receipt.client:04}-{receipt.attempt:010}-{receipt.index:06}"
        try:
            with files.atomic(path) as file:
                file.write(segment)
            yield path
        except StorageError:
            path.unlink(missing_ok=True)
            raise
        if receipt.replaces:
            for replaced in folder.glob(f"{receipt.client:04}-*"):
                if replaced != path:
                    replaced.unlink()

    def replay(self, aggregator: AggregatorRole) -> None:
        """Give the aggregator what it had accepted in its present phase, before any site can."""
        folder = self.store.folder / (STATEMENTS if aggregator.phase is Phase.STATING else UPLOADS)
        try:
            for name in (STATEMENTS, UPLOADS):
                (self.store.folder / name).mkdir(0o700, exist_ok=True)
            files.sync_folder(self.store.folder)
            for path in sorted(folder.glob("[0-9]*")):
                self._replaying = path
                try:
                    aggregator.receive(path.read_bytes())
                except MessageError as error:
                    log.warning("the stored segment %s is left out: %s", path, error)
        except OSError as error:
            raise StorageError(f"cannot use {folder}: {error.strerror}") from error
        finally:
            self._replaying = None
