"""The signed frame around every message: header, body, signature.

The signature covers the header and the body's digest. The header's round id comes from the
announcement, and so binds the message to the round's keys, layout, reference and roster. Its
version is that of the protocol, which also chooses the hash.
"""

import enum
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, Self

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError, UsageError
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC = b"SAMG"
_FIELDS = "32s32s32sIQ"  # round, sender, series, index, the body's length
OVERHEAD = 6 + struct.calcsize("<" + _FIELDS) + 64
NOTHING = bytes(32)
MAX_BODY = 2**22 - 256  # of a part, which keeps its message within 4 MiB
Hash = Callable[..., Any]  # a constructor like hashlib's, of 32-byte digests


class Subject(enum.IntEnum):
    PROPOSAL = 0
    ANNOUNCEMENT = 1
    UPLOAD = 2
    QUERY = 3
    VERDICT = 4
    SUM = 5
    RELEASE = 6
    # From protocol 2 on.
    OFFER = 7
    TICKET = 8
    SHARES = 9
    ANSWER = 10


REQUESTS = (Subject.SHARES, Subject.QUERY, Subject.SUM)


@dataclass(frozen=True, repr=False)
class Message:
    """A parsed message. Believe none of it before `verify`."""

    envelope: "Envelope"
    subject: Subject
    round_id: bytes
    sender: bytes
    series: bytes  # what the message belongs with: an upload's sealing key, or a head's digest
    index: int
    body: memoryview
    signature: bytes

    @cached_property
    def body_digest(self) -> bytes:
        return self.envelope.digest(self.body)

    @property
    def _signed(self) -> bytes:
        fields = self.subject, self.round_id, self.sender, self.series, self.index
        return _header(self.envelope.version, *fields, len(self.body)) + self.body_digest

    @property
    def digest(self) -> bytes:
        return self.envelope.digest(self._signed)

    def verify(self, sender: bytes, round_id: bytes | None) -> Self:
        what = f"the {self.subject.name.lower()} message"
        if self.sender != sender:
            raise MessageError(
                "stranger",
                f"{what} comes from {self.sender.hex()[:8]}, not {sender.hex()[:8]}",
                party=self.sender,
            )
        if not is_signed(sender, self.signature, self._signed):
            raise MessageError("signature", f"{what} has a bad signature: it is forged or altered")
        if round_id is not None and self.round_id != round_id:
            raise MessageError(
                "wrong-round",
                f"{what} was made for another round, key, layout or reference; make it again "
                "from this round's announcement",
                party=sender,
            )
        return self

    def reader(self) -> Reader:
        return Reader(self.body, f"the {self.subject.name.lower()} message")

    def alone(self) -> Reader:
        """The body of a message that belongs to no series."""
        if self.series != NOTHING or self.index:
            raise self.reader().malformed("it claims to be part of a series")
        return self.reader()


def _header(version: int, subject: Subject, *fields: bytes | int) -> bytes:
    return _MAGIC + pack("BB" + _FIELDS, version, subject, *fields)


def _names(subjects: Iterable[Subject]) -> str:
    return " or ".join(subject.name.lower() for subject in subjects)


def version_of(data: Bytes, known: Iterable[int], *subjects: Subject) -> int:
    """The version of a message that should have one of these subjects."""
    return Reader(data, f"the {_names(subjects)} message").preamble(_MAGIC, *known)


@dataclass(frozen=True)
class Envelope:
    """The frame as one protocol has it. It takes no message of another version."""

    version: int
    hash: Hash = sha256
    last: Subject = Subject.RELEASE  # of the subjects that it knows

    def digest(self, *chunks: Bytes) -> bytes:
        state = self.hash()
        for chunk in chunks:
            state.update(chunk)
        return bytes(state.digest())

    def parse(self, data: Bytes, *subjects: Subject) -> Message:
        expected = _names(subjects)
        reader = Reader(data, f"the {expected} message")
        reader.preamble(_MAGIC, self.version)
        subject = Subject(reader.choice(range(self.last + 1)))
        round_id, sender, series, index, length = reader.unpack(_FIELDS)
        body, signature = reader.take(length), reader.one("64s")
        reader.end()
        if subject not in subjects:
            raise MessageError("unexpected", f"got {subject.name.lower()}, expected {expected}")
        return Message(self, subject, round_id, sender, series, index, body, signature)

    def signed(
        self,
        identity: Identity,
        subject: Subject,
        round_id: bytes,
        *body: Bytes,
        series: bytes = NOTHING,
        index: int = 0,
    ) -> bytes:
        fields = round_id, identity.public, series, index, sum(map(len, body))
        header = _header(self.version, subject, *fields)
        return b"".join([header, *body, sign(identity, header + self.digest(*body))])


def messages_of(messages: Iterable[Bytes]) -> Iterator[Bytes]:
    if isinstance(messages, Bytes) or not isinstance(messages, Iterable):
        raise UsageError("pass all of the messages, as a list or an iterator of bytes")
    return iter(messages)


class Series:
    """A head, then parts that must follow in order. Each part is bound to the head."""

    def __init__(
        self,
        envelope: Envelope,
        messages: Iterable[Bytes],
        sender: bytes,
        round_id: bytes | None,
        *subjects: Subject,
    ) -> None:
        self._envelope = envelope
        self._messages, self._index = messages_of(messages), 0
        self.head = envelope.parse(self._next(), *subjects).verify(sender, round_id)
        if self.head.index:
            raise MessageError("order", "a part came before its head; send the messages in order")
        if self.head.subject in REQUESTS and self.head.series != NOTHING:
            raise MessageError("order", "a request's head claims to be part of a series")

    def _next(self) -> Bytes:
        if (data := next(self._messages, None)) is None:
            raise MessageError("missing", f"message {self._index} is missing; send them all again")
        self._index += 1
        return data

    def verified(self, part: tuple[int, Bytes]) -> Reader:
        return self.verified_message(part).reader()

    def verified_message(self, part: tuple[int, Bytes]) -> Message:
        index, data = part
        message = self._envelope.parse(data, self.head.subject)
        message.verify(self.head.sender, self.head.round_id)
        if (message.series, message.index) != (self.head.digest, index):
            raise MessageError("order", f"part {index} is out of place; send the messages in order")
        return message

    def parts(self, count: int) -> Iterator[tuple[int, Bytes]]:
        """The next parts, unchecked, for `verified`, which may run on another thread."""
        return ((self._index, self._next()) for _ in range(count))

    def end(self) -> None:
        if next(self._messages, None) is not None:
            raise MessageError("order", "a message follows the last part")


class SeriesWriter:
    """The sender's side of a `Series`. `series` names the request that the head answers."""

    def __init__(
        self,
        envelope: Envelope,
        identity: Identity,
        subject: Subject,
        round_id: bytes,
        body: bytes,
        series: bytes = NOTHING,
    ) -> None:
        self._signed = partial(envelope.signed, identity, subject, round_id)
        self.head = self._signed(body, series=series)
        self._parsed = envelope.parse(self.head, subject)

    @cached_property
    def digest(self) -> bytes:
        return self._parsed.digest

    def part(self, number: int, *body: Bytes) -> bytes:
        return self._signed(*body, series=self.digest, index=number + 1)
