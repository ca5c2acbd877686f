"""The signed frame around every message: a header, a body and a signature (spec §2).

The signature covers the header and the body's digest. The header holds the round's id, which binds
the message to the round's keys, layout, reference and roster.
"""

import enum
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Self

from blake3 import blake3

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError, UsageError
from secagg.wire.identity import Identity, is_signed, sign

VERSION = 2
_MAGIC = b"SAMG"
_FIELDS = "32s32s32sIQ"  # the round, the sender, the series, the index and the body's length
HEADER = 6 + struct.calcsize("<" + _FIELDS)  # bytes before the body
OVERHEAD = HEADER + 64
NOTHING = bytes(32)  # the specification's ZERO
MAX_BODY = 2**22 - 256  # bytes, so that a whole message stays within 4 MiB


class Subject(enum.IntEnum):
    PROPOSAL = 0
    ANNOUNCEMENT = 1
    UPLOAD = 2
    QUERY = 3
    RESERVED = 4  # no step takes it
    SUM = 5
    RELEASE = 6
    OFFER = 7
    COMMITMENT = 8
    SHARES = 9
    ANSWER = 10
    RANGES = 11


_SUBJECTS = tuple(Subject)
REQUESTS = (Subject.SHARES, Subject.QUERY, Subject.SUM)


def digest(*chunks: Bytes) -> bytes:
    """Return H of the joined chunks."""
    state = blake3()
    for chunk in chunks:
        state.update(chunk)
    return state.digest()


def _header(subject: Subject, *fields: bytes | int) -> bytes:
    return _MAGIC + pack("BB" + _FIELDS, VERSION, subject, *fields)


def signed(
    identity: Identity,
    subject: Subject,
    round_id: bytes,
    *body: Bytes,
    series: bytes = NOTHING,
    index: int = 0,
) -> bytes:
    """Return the message that carries this body."""
    header = _header(subject, round_id, identity.public, series, index, sum(map(len, body)))
    return b"".join([header, *body, sign(identity, header + digest(*body))])


@dataclass(frozen=True, repr=False)
class Message:
    """A parsed message. None of its fields can be trusted until `verify` has returned."""

    subject: Subject
    round_id: bytes
    sender: bytes
    series: bytes  # what the message belongs with: an upload's sealing key, or a head's digest
    index: int
    body: memoryview
    signature: bytes

    @classmethod
    def parse(cls, data: Bytes, *subjects: Subject) -> Self:
        """Read a message that must have one of these subjects."""
        expected = " or ".join(subject.name.lower() for subject in subjects)
        reader = Reader(data, f"the {expected} message")  # it checks [F1], [F2] and [F3]
        if reader.take(len(_MAGIC)) != _MAGIC:  # [E1]
            raise reader.malformed(f"it does not start with {_MAGIC.decode()}")
        if (version := reader.one("B")) != VERSION:  # [E2]
            raise MessageError(
                "version",
                f"{reader.what} has format version {version}, and this release reads version "
                f"{VERSION}",
                remedies=["upgrade secagg to the same release at every party"],
            )
        subject = reader.choice(_SUBJECTS)
        round_id, sender, series, index, length = reader.unpack(_FIELDS)
        body, signature = reader.take(length), reader.one("64s")
        reader.end()
        if subject not in subjects:  # [E3]
            raise MessageError("unexpected", f"got {subject.name.lower()}, expected {expected}")
        return cls(subject, round_id, sender, series, index, body, signature)

    @cached_property
    def body_digest(self) -> bytes:
        return digest(self.body)

    @property
    def _signed(self) -> bytes:
        fields = self.round_id, self.sender, self.series, self.index, len(self.body)
        return _header(self.subject, *fields) + self.body_digest

    @property
    def digest(self) -> bytes:
        return digest(self._signed)

    def verify(self, sender: bytes, round_id: bytes | None) -> Self:
        """Raise unless `sender` signed this for the round. With None, the caller checks that."""
        what = f"the {self.subject.name.lower()} message"
        if self.sender != sender:  # [E4]
            raise MessageError(
                "stranger",
                f"{what} comes from {self.sender.hex()[:8]}, not {sender.hex()[:8]}",
                party=self.sender,
            )
        if not is_signed(sender, self.signature, self._signed):  # [E5]
            raise MessageError("signature", f"{what} has a bad signature: it is forged or altered")
        if round_id is not None and self.round_id != round_id:  # [E6]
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
        """Return a reader of the body of a message that must belong to no series."""
        if self.series != NOTHING or self.index:  # [E7]
            raise self.reader().malformed("it claims to be part of a series")
        return self.reader()


def messages_of(messages: Iterable[Bytes]) -> Iterator[Bytes]:
    if isinstance(messages, Bytes) or not isinstance(messages, Iterable):
        raise UsageError("pass all of the messages, as a list or an iterator of bytes")
    return iter(messages)


class Series:
    """The receiver's side of a series: a head, and then parts that are each bound to the head."""

    def __init__(
        self, messages: Iterable[Bytes], sender: bytes, round_id: bytes | None, *subjects: Subject
    ) -> None:
        self._messages, self._count = messages_of(messages), 0
        self.head = Message.parse(self._next(), *subjects).verify(sender, round_id)
        if self.head.index:  # [E8]
            raise MessageError("order", "a part came before its head; send the messages in order")
        if self.head.subject in REQUESTS and self.head.series != NOTHING:  # [E8]
            raise MessageError("order", "a request's head claims to be part of a series")

    def _next(self) -> Bytes:
        if (data := next(self._messages, None)) is None:  # [E9]
            raise MessageError("missing", f"message {self._count} is missing; send them all again")
        self._count += 1
        return data

    def part(self) -> Message:
        """Return the next part, verified."""
        index, head = self._count, self.head
        message = Message.parse(self._next(), head.subject).verify(head.sender, head.round_id)
        if (message.series, message.index) != (head.digest, index):  # [E8]
            raise MessageError("order", f"part {index} is out of place; send the messages in order")
        return message

    def end(self) -> None:
        if next(self._messages, None) is not None:  # [E8]
            raise MessageError("order", "a message follows the last part")


def signed_series(
    identity: Identity,
    subject: Subject,
    round_id: bytes,
    head: bytes,
    parts: Iterable[Bytes],
    answers: bytes = NOTHING,
) -> tuple[Iterator[bytes], bytes]:
    """Return a series' messages and its head's digest. `answers` is the digest of a request."""
    message = partial(signed, identity, subject, round_id)
    first = message(head, series=answers)
    series = Message.parse(first, subject).digest
    rest = (message(part, series=series, index=index) for index, part in enumerate(parts, 1))
    return chain([first], rest), series
