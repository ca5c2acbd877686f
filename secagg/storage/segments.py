"""The aggregator's journal: its seeds in the store, and the signed segments as they came."""

from collections.abc import Iterator
from contextlib import contextmanager

from secagg._util import files
from secagg._util.binary import Bytes
from secagg._util.logs import log
from secagg.errors import MessageError, StorageError
from secagg.roles import AggregatorRole, Receipt, UploadJournal
from secagg.storage.store import Store

UPLOADS = "uploads"
_SEGMENTS = "[0-9]*"


class SegmentJournal(UploadJournal):
    def __init__(self, store: Store) -> None:
        self._store = store
        self._replaying = False
        self.folder = store.folder / UPLOADS

    @property
    def holds_uploads(self) -> bool:
        return any(self.folder.glob(_SEGMENTS))

    def read(self, name: str) -> bytes:
        return self._store.get_bytes(name)

    def write(self, name: str, data: bytes) -> None:
        self._store.put_bytes(name, data)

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
            for path in sorted(self.folder.glob(_SEGMENTS)):
                try:
                    aggregator.receive(path.read_bytes())
                except MessageError as error:
                    log.warning("the stored segment %s is left out: %s", path, error)
        except OSError as error:
            raise StorageError(f"cannot use {self.folder}: {error.strerror}") from error
        finally:
            self._replaying = False
