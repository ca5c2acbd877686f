"""Where the aggregator keeps a release, which outlives the uploads and is as large as the model."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secagg._util.binary import Bytes
from secagg._util.files import PathLike, trying_to
from secagg.wire.envelope import MAX_BODY

_IN_MEMORY = 2**25  # bytes. A longer sum goes to a file that has no name


class _Sum:
    """One sum's fields. They are encrypted, under a key that is only ever in memory."""

    def __init__(self, folder: PathLike | None) -> None:
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16)))
        self._encryptor, self._lock, self._size = self._cipher.encryptor(), threading.Lock(), 0
        place = None if folder is None else os.fspath(folder)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=place)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, field: Bytes) -> None:
        with trying_to("keep the release", remedies=["make room in the folder of {spool}"]):
            self._size += self._file.write(self._encryptor.update(field))

    def parts(self) -> Iterator[bytes]:
        decryptor = self._cipher.decryptor()
        for start in range(0, self._size, MAX_BODY):
            with self._lock, trying_to("read the release"):
                self._file.seek(start)
                sealed = self._file.read(MAX_BODY)
            yield decryptor.update(sealed)


class ReleaseDraft:
    def __init__(self, folder: PathLike | None, is_wanted: bool) -> None:
        """A round whose clients are all in this process has no use for a release."""
        self._folder, self._is_wanted = folder, is_wanted
        self._sums: dict[bytes, _Sum] = {}

    def begin(self, stage: bytes) -> None:
        """Begin this stage's sum, in place of any earlier try."""
        if self._is_wanted:
            self._sums[stage] = _Sum(self._folder)

    def write(self, *fields: Bytes) -> None:
        for field in fields if self._is_wanted else ():
            next(reversed(self._sums.values())).write(field)

    def parts(self) -> Iterator[bytes]:
        return (part for each in self._sums.values() for part in each.parts())

    def clear(self) -> None:
        self._sums = {}
