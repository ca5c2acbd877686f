"""The aggregator's inbox: it verifies upload segments and keeps track of whose are complete."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from secagg._util.binary import Bytes
from secagg.ckks.params import Words
from secagg.errors import MessageError, UsageError
from secagg.roles.scheme import Segment
from secagg.roles.spool import Spool, Stored
from secagg.wire.envelope import Message, Subject
from secagg.wire.sealing import SealingKey, masked
from secagg.wire.terms import Announcement

UPLOAD_FIELDS = "QI"  # the degree and the attempt, before the sealed ciphertexts


@dataclass
class Upload:
    member: int
    attempt: int
    degree: int
    sealing_key: bytes
    received: set[int] = field(default_factory=set, compare=False)
    size: int = field(default=0, compare=False)


@dataclass(frozen=True, repr=False)
class Verified:
    upload: Upload
    segment: Segment
    words: Words
    size: int


class Intake:
    def __init__(self, segments: list[Segment], sealing: SealingKey, spool: Spool) -> None:
        self._segments, self._spool = segments, spool
        self._sealing: SealingKey | None = sealing
        self.uploads: dict[int, Upload] = {}

    def verify(self, data: Bytes, announcement: Announcement) -> Verified:
        """Check and unseal a segment. This changes nothing, so threads may do it side by side."""
        if not isinstance(data, Bytes):
            raise UsageError(
                f"an aggregator takes the bytes from Client.upload(), never {type(data).__name__}"
            )
        message, terms = Message.parse(data, Subject.UPLOAD), announcement.proposal.terms
        if (member := announcement.proposal.members.get(message.sender)) is None:
            raise MessageError("stranger", f"{message.sender.hex()[:8]} is not on the roster")
        reader = message.verify(message.sender, announcement.round_id).reader()
        (degree, attempt), sealed = reader.unpack(UPLOAD_FIELDS), reader.rest()
        segment = self._segments[message.index] if message.index < len(self._segments) else None
        if segment is None or len(sealed) != 8 * segment.words:
            raise MessageError(
                "wrong-layout", f"client {member}'s segment {message.index} does not fit the layout"
            )
        if not terms.allows(member, degree):
            raise MessageError("degree", f"client {member} states a degree that it may not have")
        if (sealing := self._sealing) is None:
            raise MessageError("wrong-round", "the round is over")
        key = sealing.agree(message.series, announcement.round_id, message.sender)
        upload = Upload(member, attempt, degree, message.series)
        return Verified(upload, segment, masked(key, segment.index, sealed), len(data))

    def add(self, verified: Verified, journal: AbstractContextManager[None]) -> bool:
        """Keep a segment, and say whether its upload is now complete."""
        upload, index = verified.upload, verified.segment.index
        earlier, who = self.uploads.get(upload.member), f"client {upload.member}"
        if earlier == upload:
            if index in (upload := self.uploads[upload.member]).received:
                raise MessageError("duplicate", f"{who}'s segment {index} is here already")
        elif earlier and self._is_complete(earlier):
            raise MessageError("duplicate", f"{who} has sent a whole upload already")
        elif earlier and upload.attempt <= earlier.attempt:
            raise MessageError(
                "attempt",
                f"{who} has begun another upload; to replace it, "
                f"pass attempt={earlier.attempt + 1}",
            )
        with journal:
            self._spool.put((upload.member, upload.attempt), verified.segment, verified.words)
        if earlier and earlier is not upload:
            self._spool.drop((earlier.member, earlier.attempt))
        self.uploads[upload.member] = upload
        upload.received.add(index)
        upload.size += verified.size
        return self._is_complete(upload)

    def _is_complete(self, upload: Upload) -> bool:
        return len(upload.received) == len(self._segments)

    def complete(self) -> list[int]:
        return sorted(member for member, u in self.uploads.items() if self._is_complete(u))

    def stored(self, members: list[int], segment: Segment) -> list[Stored]:
        return [self._spool.get((m, self.uploads[m].attempt), segment) for m in members]

    def park(self, segment: Segment, words: Words) -> Stored:
        """Keep a segment that the aggregator encrypted itself, under an index that no client
        has."""
        self._spool.put((-1, 0), segment, words)
        return self._spool.get((-1, 0), segment)

    def clear(self) -> None:
        self._spool.clear()
        self._sealing = None
