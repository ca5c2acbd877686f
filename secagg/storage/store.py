"""A party's SQLite store. Whatever a method here has written survives a crash."""

import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from secagg._util import files
from secagg.errors import StorageError
from secagg.wire.identity import Identity

VERSION = 2  # of an aggregator's store. A key holder's stays at 1
_APPLICATION = 0x53414747  # "SAGG"
_CHUNK = 2**22


class InUseError(StorageError):
    """Another process, or another object, holds the store."""


class CorruptError(StorageError):
    """The store's file is no longer a database."""


def erase(folder: Path) -> None:
    """Overwrite and delete a store that no process holds, as `Store.delete` would its secrets."""
    with files.trying_to(f"delete the state in {folder}"):
        for path in folder.glob("state.sqlite*"):
            files.erase(path)


class Store:
    """Named lists of byte strings in one SQLite file, which one process at a time may hold."""

    def __init__(self, folder: Path, identity: Identity, patience: float = 1) -> None:
        self.folder, self.lock = folder, threading.RLock()
        path = folder / "state.sqlite"
        files.make_folder(folder.absolute())
        try:
            path.touch(0o600)
            self._db = sqlite3.connect(
                path, timeout=patience, check_same_thread=False, isolation_level=None
            )
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"cannot keep state in {folder}: {error}") from error
        try:
            self._prepare(identity)
        except BaseException:
            self.close()
            raise

    def _prepare(self, identity: Identity) -> None:
        with self._translated():
            # A deleted key is overwritten, and no journal keeps a copy after the commit.
            for pragma in (
                "page_size=65536",  # a new file then stores a model in two thirds of the time
                "locking_mode=EXCLUSIVE",
                "journal_mode=TRUNCATE",
                "journal_size_limit=0",
                "secure_delete=ON",
                "temp_store=MEMORY",  # a read-only container has no temporary folder
                "synchronous=FULL",
                "fullfsync=ON",  # for macOS
            ):
                self._db.execute(f"PRAGMA {pragma}")
        with self.transaction():
            [(version,)] = self._db.execute("PRAGMA user_version")
            if version > VERSION:
                raise StorageError(
                    f"the state in {self.folder} has format version {version}, and this release "
                    f"reads versions 1 and {VERSION}; upgrade secagg"
                )
            if version == 0:
                self._db.execute(f"PRAGMA application_id={_APPLICATION}")
                self._db.execute("PRAGMA user_version=1")
                self._db.execute(
                    "CREATE TABLE items (name TEXT, part INTEGER, data BLOB, "
                    "PRIMARY KEY (name, part))"
                )
                self.put("owner", [identity.public])
            if self.get("owner") != [identity.public]:
                raise StorageError(
                    f"the state in {self.folder} belongs to another identity",
                    remedies=["use that one's key", "begin anew in another {state}"],
                )

    def upgrade(self) -> bool:
        """Mark the store with the present version. Return False if it had that already."""
        with self.transaction():
            [(version,)] = self._db.execute("PRAGMA user_version")
            self._db.execute(f"PRAGMA user_version={VERSION}")
        return bool(version < VERSION)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            with self.lock:
                yield
        except sqlite3.Error as error:
            # The low byte is the primary code. Errors of the Python module itself have none.
            if (code := getattr(error, "sqlite_errorcode", 0) & 0xFF) == sqlite3.SQLITE_BUSY:
                raise InUseError(f"another process is using the state in {self.folder}") from error
            cause = f"cannot use the state in {self.folder}: {error}"
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                remedy = "check the disk, and restore the folder from a backup"
                raise CorruptError(cause, remedies=[remedy]) from error
            raise StorageError(cause) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make all of the writes in the block, or none. Transactions may be nested."""
        with self._translated():
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN EXCLUSIVE")
            try:
                yield
                self._db.commit()
            finally:
                self._db.rollback()

    def put(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        with self.transaction():
            self._db.execute("DELETE FROM items WHERE name = ?", (name,))
            rows = ((name, part, data) for part, data in enumerate(parts))
            self._db.executemany("INSERT INTO items VALUES (?, ?, ?)", rows)

    def get(self, name: str, start: int = 0, count: int = -1) -> list[bytes]:
        with self._translated():
            query = "SELECT data FROM items WHERE name = ? AND part >= ? ORDER BY part LIMIT ?"
            return [data for (data,) in self._db.execute(query, (name, start, count))]

    def each(self, name: str) -> Iterator[bytes]:
        """Yield what `get` returns, one part at a time. Others may use the store in between."""
        for part in count():
            if not (found := self.get(name, part, 1)):
                return
            yield found[0]

    def by_part(self, name: str, start: int = 0, stop: int = 2**62) -> dict[int, bytes]:
        with self._translated():
            query = "SELECT part, data FROM items WHERE name = ? AND part >= ? AND part < ?"
            return dict(self._db.execute(query, (name, start, stop)))

    def set_part(self, name: str, part: int, data: bytes) -> None:
        with self.transaction():
            self._db.execute("REPLACE INTO items VALUES (?, ?, ?)", (name, part, data))

    def delete(self, prefix: str, *, is_secret: bool = True) -> None:
        """To overwrite what `is_secret`, SQLite first copies all of it into its journal."""
        with self.transaction():
            self._db.execute(f"PRAGMA secure_delete={is_secret}")
            try:
                self._db.execute(
                    "DELETE FROM items WHERE substr(name, 1, ?) = ?", (len(prefix), prefix)
                )
            finally:
                self._db.execute("PRAGMA secure_delete=ON")

    def put_bytes(self, name: str, data: bytes) -> None:
        """Store bytes of any length, in parts, because SQLite limits a value to a gigabyte."""
        self.put(name, (memoryview(data)[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)))

    def get_bytes(self, name: str) -> bytes:
        return b"".join(self.get(name))

    def put_json(self, name: str, value: object) -> None:
        self.put(name, [json.dumps(value).encode()])

    def get_json(self, name: str) -> Any:
        return json.loads(self.get_bytes(name) or b"null")

    def close(self) -> None:
        with self.lock:
            self._db.close()
