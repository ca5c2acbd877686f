"""Domain-separated digests, and bodies that are too long for one message (spec §1 and §2)."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError
from secagg.wire.envelope import NOTHING, Message, Series, Subject, digest, signed_series
from secagg.wire.identity import Identity

# A segment's sample count and attempt. They follow its sealed bytes: in front, they would put the
# hash's chunks out of step with the sender's buffer, which halves its speed.
UPLOAD_FIELDS = struct.Struct("<QI")
UPLOAD_PURPOSE = b"secagg upload 2"
_PIECE = 2**22 - 2**12  # bytes in one message. The longest body, a query, takes 160 of 256 pieces


def digest_of(purpose: str, *chunks: Bytes) -> bytes:
    """Return D(purpose, chunks). No purpose may begin with another one, or as a message does."""
    return digest(f"secagg 2 {purpose}".encode(), *chunks)


def flags(members: Iterable[int], count: int) -> bytes:
    """Encode a set of indices below `count`, one byte each."""
    chosen = set(members)
    return bytes(member in chosen for member in range(count))


def read_flags(reader: Reader, count: int) -> list[int]:
    return [member for member in range(count) if reader.flag()]


@dataclass(frozen=True)
class SignedBody:
    """A long body, ready to send. Its head has the first piece and the digests of the others."""

    messages: list[bytes]
    digest: bytes  # of the head, which binds the whole body

    @classmethod
    def of(
        cls,
        identity: Identity,
        subject: Subject,
        round_id: bytes,
        *chunks: Bytes,
        answers: bytes = NOTHING,
    ) -> Self:
        body = memoryview(b"".join(chunks))
        rest = [body[start : start + _PIECE] for start in range(_PIECE, len(body), _PIECE)]
        head = b"".join([pack("B", len(rest)), *map(digest, rest), body[:_PIECE]])
        messages, bound = signed_series(identity, subject, round_id, head, rest, answers)
        return cls(list(messages), bound)


@dataclass(frozen=True, repr=False)
class VerifiedBody:
    """A long body that has arrived whole, with a valid signature on each piece."""

    head: Message
    body: Bytes

    @classmethod
    def of(
        cls, messages: Iterable[Bytes], sender: bytes, round_id: bytes | None, *subjects: Subject
    ) -> Self:
        series = Series(messages, sender, round_id, *subjects)
        reader = series.head.reader()
        digests = [reader.one("32s") for _ in range(reader.one("B"))]
        pieces = [reader.rest()]
        for expected in digests:
            if (part := series.part()).body_digest != expected:  # [E10]
                raise MessageError("order", f"part {part.index} is not the one in its head")
            pieces.append(part.body)
        series.end()
        return cls(series.head, b"".join(pieces) if digests else pieces[0])

    @classmethod
    def of_answer(
        cls, messages: Iterable[Bytes], holder: bytes, round_id: bytes, request: bytes
    ) -> Self:
        """Verify a key holder's answer to the request with this digest."""
        answer = cls.of(messages, holder, round_id, Subject.ANSWER)
        if answer.head.series != request:  # [R3]
            raise MessageError("wrong-round", "the answer is to another request")
        return answer

    def reader(self) -> Reader:
        return Reader(self.body, self.head.reader().what)
