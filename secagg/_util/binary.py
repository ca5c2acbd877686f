"""Write and read the little-endian fields that make up every message and stored format."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from secagg.errors import MessageError, UsageError

Bytes = bytes | bytearray | memoryview
T = TypeVar("T")


def pack(fields: str, *values: object) -> bytes:
    return struct.pack("<" + fields, *values)


def blob(data: Bytes) -> bytes:
    return pack("I", len(data)) + data


def text(value: str) -> bytes:
    return blob(value.encode())


def raw(array: NDArray[Any]) -> memoryview:
    """Return an array's bytes, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Reader:
    """Read fields in order. A stated size is checked against the data before any allocation.

    `remedy` says what to do about damaged data. Give one for what a party has stored itself, which
    it cannot get again.
    """

    def __init__(self, data: object, what: str, remedy: str | None = None) -> None:
        if not isinstance(data, Bytes):
            raise UsageError(f"{what} must be bytes, not {type(data).__name__}")
        self._rest = memoryview(data).cast("B")
        self.what, self._remedies = what, [remedy] if remedy else []

    def malformed(self, reason: str) -> MessageError:
        cause = f"{self.what} is malformed: {reason}"
        return MessageError("malformed", cause, remedies=self._remedies)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Turn a `UsageError` about fields that were read into a `MessageError` for the sender."""
        try:
            yield
        except UsageError as error:
            raise self.malformed(error.cause) from None

    def preamble(self, magic: bytes, *versions: int) -> int:
        """Read the magic and return the format version. Raise unless it is one of `versions`."""
        if self.take(len(magic)) != magic:
            raise self.malformed(f"it does not start with {magic.decode()}")
        found: int = self.one("B")
        if found not in versions:
            raise MessageError(
                "version",
                f"{self.what} has format version {found}, and this release reads version "
                f"{' or '.join(map(str, versions))}; upgrade secagg",
            )
        return found

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            remedies = self._remedies or ["get it again"]
            raise MessageError("truncated", f"{self.what} is truncated", remedies=remedies)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def rest(self) -> memoryview:
        return self.take(len(self._rest))

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack("<" + fields, self.take(struct.calcsize("<" + fields)))

    def one(self, field: str) -> Any:
        return self.unpack(field)[0]

    def choice(self, options: Sequence[T]) -> T:
        index: int = self.one("B")
        if index >= len(options):
            raise self.malformed(f"{index} is not a known option")
        return options[index]

    def flag(self) -> bool:
        return self.choice((False, True))

    def blob(self) -> memoryview:
        return self.take(self.one("I"))

    def text(self) -> str:
        try:
            return str(self.blob(), "utf-8")
        except UnicodeDecodeError:
            raise self.malformed("a name is not UTF-8") from None

    def array(self, dtype: DTypeLike, count: int) -> NDArray[Any]:
        """Return a writable, aligned copy of the next `count` items."""
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype).copy()

    def end(self) -> None:
        if self._rest:
            raise self.malformed(f"{len(self._rest)} bytes follow its end")
