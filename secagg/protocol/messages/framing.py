"""Protocol 2's envelope, and bodies of any length whose first message binds all of them."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from blake3 import blake3

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError
from secagg.wire.envelope import NOTHING, OVERHEAD, Envelope, Message, Series, SeriesWriter, Subject
from secagg.wire.identity import Identity

ENVELOPE = Envelope(version=2, hash=blake3, last=Subject.ANSWER)
# The degree and the attempt follow a segment's sealed bytes. In front, they would put the hash's
# chunks out of step with the sender's buffer, which slows it by half.
UPLOAD_FIELDS = struct.Struct("<QI")
UPLOAD_OVERHEAD = OVERHEAD + UPLOAD_FIELDS.size
_PIECE = 2**22 - 2**12  # bytes in one message; the longest body, a query, takes 160 of 256


def digest_of(purpose: str, *chunks: Bytes) -> bytes:
    """A digest or a public seed. No purpose begins with another, or as a message does."""
    return ENVELOPE.digest(f"secagg 2 {purpose}".encode(), *chunks)


@dataclass(frozen=True)
class Written:
    """A long body as messages. The head has the digests of the other pieces, and the first one."""

    messages: list[bytes]
    digest: bytes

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
        head = b"".join([pack("B", len(rest)), *map(ENVELOPE.digest, rest), body[:_PIECE]])
        writer = SeriesWriter(ENVELOPE, identity, subject, round_id, head, answers)
        parts = (writer.part(number, piece) for number, piece in enumerate(rest))
        return cls([writer.head, *parts], writer.digest)


@dataclass(frozen=True, repr=False)
class Received:
    """A long body that is whole and verified."""

    head: Message
    body: Bytes

    @classmethod
    def of(
        cls, messages: Iterable[Bytes], sender: bytes, round_id: bytes | None, *subjects: Subject
    ) -> Self:
        series = Series(ENVELOPE, messages, sender, round_id, *subjects)
        reader = series.head.reader()
        digests = [reader.one("32s") for _ in range(reader.one("B"))]
        pieces = [reader.rest()]
        for digest, part in zip(digests, series.parts(len(digests)), strict=True):
            message = series.verified_message(part)
            # Otherwise one pinned head could go with two contents.
            if message.body_digest != digest:
                raise MessageError("order", f"part {message.index} is not the one in its head")
            pieces.append(message.body)
        series.end()
        return cls(series.head, b"".join(pieces) if digests else pieces[0])

    def reader(self) -> Reader:
        return Reader(self.body, self.head.reader().what)
