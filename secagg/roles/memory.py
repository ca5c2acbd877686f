"""A party's memory of the sums that it has served or joined, which outlasts its processes.

On disk, each topic has a folder of numbered files. Only one process can create the next file, so no
two can each serve a sum without having seen the other's.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Set
from pathlib import Path
from weakref import WeakKeyDictionary

from secagg._util import files
from secagg._util.binary import Reader, pack
from secagg._util.files import PathLike
from secagg.errors import MessageError, StorageError
from secagg.protocol.repeats import ServedSum, read_sums, sums_to_bytes
from secagg.wire.identity import Identity, has_file, state_folder

_MAGIC, _VERSION = b"SASM", 1
_UNSAVED = WeakKeyDictionary[Identity, "SumMemory"]()


class SumMemory:
    def __init__(self, folder: Path | None) -> None:
        """Without a folder, the memory lasts as long as this object."""
        self._folder, self._lock = folder, threading.Lock()
        self._entries = defaultdict[bytes, list[bytes]](list)

    @staticmethod
    def of(identity: Identity, state: PathLike | None) -> "SumMemory":
        """Return a key holder's memory, which is one for all the aggregators that it serves.

        An identity with no key file ends with this process, so its memory may too.
        """
        if state is None and not has_file(identity):
            return _UNSAVED.setdefault(identity, SumMemory(None))
        folder = state_folder(identity, state) / f"{identity.public.hex()[:8]}-sums"
        files.make_folder(folder)  # this raises now, and not after the clients have sent
        return SumMemory(folder)

    def recall(self, topic: bytes) -> list[frozenset[ServedSum]]:
        """Return the sums of each request that has added any to this topic, in order."""
        entries, where = self._entries.get(topic, []), "memory"
        if self._folder is not None and (folder := self._folder / topic.hex()).exists():
            with files.trying_to(f"read {folder}"):
                last = max(map(int, filter(str.isdecimal, os.listdir(folder))), default=0)
            entries, where = [files.read(folder / str(n)) for n in range(1, last + 1)], str(folder)
        return [_read(Reader(entry, f"the record of a sum in {where}")) for entry in entries]

    def add(
        self, topic: bytes, new: Set[ServedSum], check: Callable[[list[frozenset[ServedSum]]], None]
    ) -> None:
        """Record sums durably, unless `check` raises when it is given what `recall` returns."""
        entry = _MAGIC + pack("B", _VERSION) + sums_to_bytes(new)
        with self._lock:
            while True:
                check(served := self.recall(topic))
                if new <= frozenset().union(*served):
                    return
                if self._folder is None:
                    self._entries[topic].append(entry)
                    continue
                files.make_folder(folder := self._folder / topic.hex())
                with files.atomic(folder / str(len(served) + 1), replace=False) as file:
                    file.write(entry)


def _read(reader: Reader) -> frozenset[ServedSum]:
    try:
        reader.preamble(_MAGIC, _VERSION)
        sums = read_sums(reader)
        reader.end()
    except MessageError as error:
        raise StorageError(
            error.cause,
            remedies=["copy that folder from another key holder, or restore it from a backup"],
        ) from None
    return sums
