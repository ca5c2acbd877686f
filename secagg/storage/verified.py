"""What a party keeps of the models that it has verified: the first's digest, and the last."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from secagg._util import files
from secagg._util.binary import Reader, blob, pack
from secagg.errors import MessageError, StorageError

_FIRST, _LAST, _VERSION = b"SAFM", b"SALM", 1


class First(NamedTuple):
    """The model that a party verifies all later ones from."""

    digest: bytes
    number: int  # of the round that left it
    earlier: tuple[bytes, ...] = ()  # the digests of the models that were kept from before it


class VerifiedFiles:
    """A party that has no folder remembers only for as long as it runs."""

    def __init__(self, folder: Path | None) -> None:
        self.first_path = folder and folder / "first-model"
        self._last_path = folder and folder / "last-model"
        self._first: First | None = None

    def first(self) -> First | None:
        if self.first_path and self.first_path.exists():
            remedy = "restore it from a backup, or delete it and compare the digest that is logged"
            reader = Reader(files.read(self.first_path), str(self.first_path), remedy)
            try:
                reader.preamble(_FIRST, _VERSION)
                digest, number, count = reader.unpack("32sQI")
                self._first = First(digest, number, tuple(reader.one("32s") for _ in range(count)))
                reader.end()
            except MessageError as error:
                raise StorageError(str(error)) from None
        return self._first

    def keep_first(self, first: First) -> None:
        self._first = first
        if self.first_path:
            files.make_folder(self.first_path.parent)
            with files.atomic(self.first_path) as file:
                head = pack("B32sQI", _VERSION, first.digest, first.number, len(first.earlier))
                file.write(b"".join([_FIRST, head, *first.earlier]))

    def keep_last(self, name: bytes, messages: Iterable[bytes]) -> None:
        """Keep a model under a name. It only saves a download, so a failure is none."""
        if self._last_path:
            with suppress(StorageError), files.atomic(self._last_path) as file:
                file.write(_LAST + pack("B", _VERSION) + name)
                file.writelines(map(blob, messages))

    def last(self, name: bytes) -> Iterator[bytes]:
        """Yield the kept model's messages if it has this name. The caller checks them."""
        if self._last_path:
            with suppress(OSError), self._last_path.open("rb") as file:
                if file.read(5 + len(name)) == _LAST + pack("B", _VERSION) + name:
                    while size := file.read(4):
                        yield file.read(min(int.from_bytes(size, "little"), 2**24))
