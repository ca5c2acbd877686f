"""Where the aggregator keeps uploads until the round ends: in memory, or on disk."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from secagg._util.binary import Bytes, raw
from secagg._util.files import PathLike, trying_to
from secagg.ring.params import Words
from secagg.wire.envelope import HEADER
from secagg.wire.sealing import apply_seal

Key = tuple[int, int]  # a client's index and its attempt


@dataclass(frozen=True)
class Extent:
    """A spooled block, in a form that a worker process can read. Its numbers count words."""

    path: Path
    offset: int
    size: int


@dataclass(frozen=True, repr=False)
class Journaled:
    """Ciphertexts that are still sealed, in the journal's file of the message that brought them."""

    path: Path
    offset: int  # in words, like the next
    size: int
    seal: bytes
    index: int
    checksums: Words  # one for each ciphertext. A flipped bit could change the result unseen


Stored = Words | Extent | Journaled


def checksums(sealed: Bytes, ciphertexts: int) -> Words:
    sums: Words = np.frombuffer(sealed, np.uint64).reshape(ciphertexts, -1).sum(axis=1)
    return sums


def sliced(stored: Stored, first: int, count: int, words: int) -> Stored:
    """Return some of a segment's ciphertexts, each of which has this many `words`."""
    if isinstance(stored, np.ndarray):
        return stored[first * words :][: count * words]
    part = replace(stored, offset=stored.offset + first * words, size=count * words)
    if isinstance(part, Journaled):
        return replace(part, checksums=part.checksums[first:][:count])
    return part


def loaded(items: list[Stored]) -> Iterator[Words]:
    """Load items of one size. They share a buffer, so each lasts until the next is taken."""
    buffer = np.empty(0 if isinstance(items[0], np.ndarray) else items[0].size, np.uint64)
    return (item if isinstance(item, np.ndarray) else _read(item, buffer) for item in items)


def _read(stored: Extent | Journaled, out: Words) -> Words:
    path, is_sealed = stored.path, isinstance(stored, Journaled)
    ending = "" if is_sealed else "; every worker must see the spool folder under the same path"
    with trying_to(f"read the spooled upload {path}", ending), path.open("rb") as file:
        file.seek(HEADER * is_sealed + 8 * stored.offset)
        if file.readinto(raw(out)) != out.nbytes:
            raise OSError(0, "it is too short")
        if isinstance(stored, Extent):
            return out
        if not np.array_equal(checksums(raw(out), len(stored.checksums)), stored.checksums):
            raise OSError(0, "it has changed since it was written")
    return apply_seal(stored.seal, stored.index, raw(out), 8 * stored.offset)


class MemorySpool:
    def __init__(self) -> None:
        self._uploads: dict[Key, dict[int, Words]] = {}

    def put(self, key: Key, offset: int, words: Words) -> None:
        self._uploads.setdefault(key, {})[offset] = words

    def get(self, key: Key, offset: int, size: int) -> Stored:
        return self._uploads[key][offset]

    def drop(self, key: Key) -> None:
        self._uploads.pop(key, None)

    def clear(self) -> None:
        self._uploads.clear()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's exit must not take its parent's uploads
        shutil.rmtree(folder, ignore_errors=True)


class DiskSpool:
    """One file for each upload, in a new folder that its owner alone can enter."""

    def __init__(self, parent: PathLike) -> None:
        with trying_to(f"spool in {parent}"):
            Path(parent).mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="secagg-", dir=parent)).absolute()
        self._owner = os.getpid()
        self.clear = weakref.finalize(self, _remove, self._folder, self._owner)

    def _path(self, key: Key) -> Path:
        return self._folder / "{}-{}".format(*key)

    def put(self, key: Key, offset: int, words: Words) -> None:
        ending = ". Accepted segments are safe; make room, then send this one again"
        with trying_to(f"spool to {self._folder}", ending):
            self._path(key).touch(0o600)
            with self._path(key).open("r+b") as file:
                file.seek(8 * offset)
                file.write(raw(words))

    def get(self, key: Key, offset: int, size: int) -> Stored:
        return Extent(self._path(key), offset, size)

    def drop(self, key: Key) -> None:
        if os.getpid() == self._owner:
            with suppress(OSError):  # the round must go on, and `clear` will try again
                self._path(key).unlink()


Spool = MemorySpool | DiskSpool
