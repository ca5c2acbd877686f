"""The signed frame around every message: header, body, signature.

The signature covers the header and the body's SHA-256 digest. The header's round id is the digest
of the announcement, and so binds the message to the round's key, layout, reference and roster.
"""

import enum
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Self

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError, UsageError
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC, _VERSION = b"SAMG", 1
_FIELDS = "32s32s32sIQ"  # round, sender, series, index, the body's length
OVERHEAD = 6 + struct.calcsize("<" + _FIELDS) + 64
NOTHING = bytes(32)
MAX_BODY = 2**22 - 256  # of a part, which keeps its message within 4 MiB


class Subject(enum.IntEnum):
    PROPOSAL = 0
    ANNOUNCEMENT = 1
    UPLOAD = 2
    QUERY = 3
    VERDICT = 4
    SUM = 5
    RELEASE = 6


@dataclass(frozen=True, repr=False)
class Message:
    """A parsed message. Believe none of it before `verify`."""

    subject: Subject
    round_id: bytes
    sender: bytes
    series: bytes  # what the message belongs with: an upload's sealing key, or a head's digest
    index: int
    body: memoryview
    signature: bytes

    @classmethod
    def parse(cls, data: Bytes, *subjects: Subject) -> Self:
        expected = " or ".join(subject.name.lower() for subject in subjects)
        reader = Reader(data, f"the {expected} message")
        reader.preamble(_MAGIC, _VERSION)
        subject = reader.choice(list(Subject))
        round_id, sender, series, index, length = reader.unpack(_FIELDS)
        body, signature = reader.take(length), reader.one("64s")
        reader.end()
        if subject not in subjects:
            raise MessageError("unexpected", f"got {subject.name.lower()}, expected {expected}")
        return cls(subject, round_id, sender, series, index, body, signature)

    @cached_property
    def _signed(self) -> bytes:
        fields = self.subject, self.round_id, self.sender, self.series, self.index
        return _header(*fields, len(self.body)) + sha256(self.body).digest()

    @property
    def digest(self) -> bytes:
        return sha256(self._signed).digest()

    def verify(self, sender: bytes, round_id: bytes | None) -> Self:
        what = f"the {self.subject.name.lower()} message"
        if self.sender != sender:
            raise MessageError(
                "stranger", f"{what} comes from {self.sender.hex()[:8]}, not {sender.hex()[:8]}"
            )
        if not is_signed(sender, self.signature, self._signed):
            raise MessageError("signature", f"{what} has a bad signature: it is forged or altered")
        if round_id is not None and self.round_id != round_id:
            raise MessageError(
                "wrong-round",
                f"{what} was made for another round, key, layout or reference; make it again "
                "from this round's announcement",
            )
        return self

    def reader(self) -> Reader:
        return Reader(self.body, f"the {self.subject.name.lower()} message")

    def alone(self) -> Reader:
        """The body of a message that belongs to no series."""
        if self.series != NOTHING or self.index:
            raise self.reader().malformed("it claims to be part of a series")
        return self.reader()


def _header(subject: Subject, *fields: bytes | int) -> bytes:
    return _MAGIC + pack("BB" + _FIELDS, _VERSION, subject, *fields)


def signed(
    identity: Identity,
    subject: Subject,
    round_id: bytes,
    *body: Bytes,
    series: bytes = NOTHING,
    index: int = 0,
) -> bytes:
    digest = sha256()
    for chunk in body:
        digest.update(chunk)
    header = _header(subject, round_id, identity.public, series, index, sum(map(len, body)))
    return b"".join([header, *body, sign(identity, header + digest.digest())])


class Series:
    """A head, then parts that must follow in order. Each part is bound to the head."""

    def __init__(
        self, messages: Iterable[Bytes], sender: bytes, round_id: bytes, *subjects: Subject
    ) -> None:
        if isinstance(messages, Bytes):
            raise UsageError("pass all of the messages, as a list or an iterator")
        self._messages, self._index = iter(messages), 0
        self.head = Message.parse(self._next(), *subjects).verify(sender, round_id)
        if self.head.index:
            raise MessageError("order", "a part came before its head; send the messages in order")
        if self.head.subject in (Subject.QUERY, Subject.SUM) and self.head.series != NOTHING:
            raise MessageError("order", "a request's head claims to be part of a series")

    def _next(self) -> Bytes:
        if (data := next(self._messages, None)) is None:
            raise MessageError("missing", f"message {self._index} is missing; send them all again")
        self._index += 1
        return data

    def opened(self, part: tuple[int, Bytes]) -> Reader:
        index, data = part
        message = Message.parse(data, self.head.subject).verify(
            self.head.sender, self.head.round_id
        )
        if (message.series, message.index) != (self.head.digest, index):
            raise MessageError("order", f"part {index} is out of place; send the messages in order")
        return message.reader()

    def parts(self, count: int) -> Iterator[tuple[int, Bytes]]:
        """The next parts, unverified, for `opened`, which may run on another thread."""
        return ((self._index, self._next()) for _ in range(count))

    def end(self) -> None:
        if next(self._messages, None) is not None:
            raise MessageError("order", "a message follows the last part")


class SeriesWriter:
    """The sender's side of a `Series`. `series` names the request that the head answers."""

    def __init__(
        self,
        identity: Identity,
        subject: Subject,
        round_id: bytes,
        body: bytes,
        series: bytes = NOTHING,
    ) -> None:
        self._frame = identity, subject, round_id
        self.head = signed(*self._frame, body, series=series)
        self.digest = Message.parse(self.head, subject).digest

    def part(self, number: int, *body: Bytes) -> bytes:
        return signed(*self._frame, *body, series=self.digest, index=number + 1)
