"""The aggregator's inbox: it keeps the segments that arrive, and track of whose are complete."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import accumulate

from secagg._util.binary import Bytes
from secagg.ring.params import Words
from secagg.errors import MessageError
from secagg.protocol.journal import Receipt, UploadJournal
from secagg.roles.aggregator.spool import Spool, Stored
from secagg.protocol.parameters import Policy

_OWN = (-1, 0)  # a spool key that no client has


@dataclass
class Upload:
    member: int
    attempt: int
    degree: int
    series: bytes  # what sets it apart from another upload with the same attempt
    received: set[int] = field(default_factory=set, compare=False)
    size: int = field(default=0, compare=False)


@dataclass(frozen=True, repr=False)
class Arrival:
    """A segment that is verified and unsealed."""

    upload: Upload
    index: int
    words: Words


def require_fitting(
    terms: Policy, sizes: Sequence[int], upload: Upload, index: int, length: int
) -> None:
    """Refuse a segment of `length` sealed bytes that has no place in the round."""
    member = upload.member
    if index >= len(sizes) or length != 8 * sizes[index]:
        cause = f"client {member}'s segment {index} does not fit the layout"
        raise MessageError("wrong-layout", cause, party=member)
    if not terms.allows(member, upload.degree):
        cause = f"client {member} states a degree that it may not have"
        raise MessageError("degree", cause, party=member)


class Intake:
    def __init__(self, spool: Spool, journal: UploadJournal | None) -> None:
        self._spool = spool
        self._journal = journal
        self.uploads: dict[int, Upload] = {}
        self.expect([])

    def expect(self, sizes: Sequence[int]) -> None:
        """An upload has a segment for each of the `sizes`, which count words."""
        self.segments = len(sizes)
        self._sizes = sizes
        self._offsets = [0, *accumulate(sizes)]

    def add(self, arrival: Arrival, segment: Bytes) -> bool:
        """Keep a segment, and say whether its upload is now complete."""
        index, earlier = arrival.index, self.uploads.get(arrival.upload.member)
        upload = self._upload_for(arrival, earlier)
        replaced = None if earlier is upload else earlier
        receipt = Receipt(upload.member, upload.attempt, index, replaced is not None)
        with nullcontext() if self._journal is None else self._journal.keeping(receipt, segment):
            self._put((upload.member, upload.attempt), index, arrival.words)
        if replaced is not None:
            self._spool.drop((replaced.member, replaced.attempt))
        self.uploads[upload.member] = upload
        upload.received.add(index)
        upload.size += len(segment)
        return self._is_complete(upload)

    def _upload_for(self, arrival: Arrival, earlier: Upload | None) -> Upload:
        """The upload that a segment goes on with, or begins."""
        upload, index = arrival.upload, arrival.index
        member = upload.member
        if earlier is None:
            return upload
        if earlier == upload:
            if index in earlier.received:
                cause = f"client {member}'s segment {index} is here already"
                raise MessageError("duplicate", cause, party=member)
            return earlier
        if self._is_complete(earlier):
            cause = f"client {member} has sent a whole upload already"
            raise MessageError("duplicate", cause, party=member)
        if upload.attempt <= earlier.attempt:
            raise MessageError(
                "attempt",
                f"client {member} has begun another upload",
                option="attempt",
                party=member,
                remedies=[
                    "let that one finish",
                    f"replace it with {{attempt}}{earlier.attempt + 1}",
                ],
            )
        return upload

    def _is_complete(self, upload: Upload) -> bool:
        return len(upload.received) == self.segments

    def _put(self, key: tuple[int, int], index: int, words: Words) -> None:
        self._spool.put(key, self._offsets[index], words)

    def _get(self, key: tuple[int, int], index: int) -> Stored:
        return self._spool.get(key, self._offsets[index], self._sizes[index])

    def complete(self) -> list[int]:
        return sorted(member for member, u in self.uploads.items() if self._is_complete(u))

    def stored(self, members: list[int], index: int) -> list[Stored]:
        return [self._get((member, self.uploads[member].attempt), index) for member in members]

    def park(self, index: int, words: Words) -> Stored:
        """Keep a block that the aggregator has encrypted itself."""
        self._put(_OWN, index, words)
        return self._get(_OWN, index)

    def clear(self) -> None:
        self._spool.clear()
