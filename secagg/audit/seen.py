"""What a party remembers of the records, to notice a history that has been rewritten since."""

import os
import struct
from pathlib import Path

from secagg._util import files
from secagg._util.binary import Reader, pack
from secagg._util.logs import log
from secagg.audit.chain import Chain, Fault
from secagg.errors import StorageError

_MAGIC, _VERSION = b"SASN", 1
_ENTRY = "Q32s"  # a round's number, and its record's digest
_LARGEST = 2**28  # bytes, which is room for six million rounds
_REMEDY = (
    "delete that file to go on. This party then accepts the history as it is now, so afterwards "
    "compare the digest that `secagg verify` prints with another party's"
)


class SeenRecords:
    """The digests of the records that a party has seen. Without a folder, they stay in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / "seen"
        self._digests: dict[int, str] = {}

    @property
    def remedy(self) -> str:
        forget = f"delete {self._path}" if self._path else "connect again"
        return f"Ask the coordinator why. To accept the history as it is now, {forget}"

    def recall(self) -> int:
        """Read the stored digests, and return the last round among them.

        Call this before fetching the records. Later, another process may have stored newer ones.
        """
        if self._path is not None:
            self._digests = {}
            if os.path.exists(self._path):
                reader = Reader(files.read(self._path, limit=_LARGEST), str(self._path), _REMEDY)
                reader.preamble(_MAGIC, _VERSION)
                entries = reader.take(reader.one("I") * struct.calcsize("<" + _ENTRY))
                reader.end()
                self._digests = {n: d.hex() for n, d in struct.iter_unpack("<" + _ENTRY, entries)}
        return max(self._digests, default=0)

    def faults(self, chain: Chain) -> list[Fault]:
        """Return the first difference from what was seen. Every later digest differs with it."""
        for number, digest in sorted(self._digests.items()):
            if number > chain.last:
                return [
                    Fault(number, "this party has seen its record, which is gone now", chain.of)
                ]
            if chain.digests.get(number, digest) != digest:
                text = "its record, or an earlier one, is not what this party has seen before"
                return [Fault(number, text, chain.of)]
        return []

    def keep(self, chain: Chain) -> None:
        if chain.digests.keys() <= self._digests.keys():
            return
        self._digests |= chain.digests
        if self._path is None:
            return
        entries = (pack(_ENTRY, n, bytes.fromhex(d)) for n, d in sorted(self._digests.items()))
        try:
            files.make_folder(self._path.parent)
            with files.atomic(self._path) as file:
                file.write(b"".join([_MAGIC, pack("BI", _VERSION, len(self._digests)), *entries]))
        except StorageError as error:
            log.warning("this party cannot remember the records that it has seen: %s", error.cause)
