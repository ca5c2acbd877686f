"""The aggregator's inbox: it keeps the blocks that arrive, and track of whose are complete."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from secagg._util.binary import Bytes
from secagg.ckks.params import Words
from secagg.encoding.base import Block
from secagg.errors import MessageError
from secagg.protocol.journal import Receipt, UploadJournal
from secagg.protocol.spool import Spool, Stored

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
    block: Block
    words: Words


class Intake:
    def __init__(
        self, blocks: int, words: int, spool: Spool, journal: UploadJournal | None
    ) -> None:
        """An upload has this many `blocks`, and a ciphertext this many `words`."""
        self.blocks = blocks
        self._words = words
        self._spool = spool
        self._journal = journal
        self.uploads: dict[int, Upload] = {}

    def add(self, arrival: Arrival, segment: Bytes) -> bool:
        """Keep a block, and say whether its upload is now complete."""
        block, earlier = arrival.block, self.uploads.get(arrival.upload.member)
        upload = self._upload_for(arrival, earlier)
        replaced = None if earlier is upload else earlier
        receipt = Receipt(upload.member, upload.attempt, block.index, replaced is not None)
        with nullcontext() if self._journal is None else self._journal.keeping(receipt, segment):
            self._put((upload.member, upload.attempt), block, arrival.words)
        if replaced is not None:
            self._spool.drop((replaced.member, replaced.attempt))
        self.uploads[upload.member] = upload
        upload.received.add(block.index)
        upload.size += len(segment)
        return self._is_complete(upload)

    def _upload_for(self, arrival: Arrival, earlier: Upload | None) -> Upload:
        """The upload that a block goes on with, or begins."""
        upload, index = arrival.upload, arrival.block.index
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
        return len(upload.received) == self.blocks

    def _put(self, key: tuple[int, int], block: Block, words: Words) -> None:
        self._spool.put(key, block.first * self._words, words)

    def _get(self, key: tuple[int, int], block: Block) -> Stored:
        return self._spool.get(key, block.first * self._words, block.count * self._words)

    def complete(self) -> list[int]:
        return sorted(member for member, u in self.uploads.items() if self._is_complete(u))

    def stored(self, members: list[int], block: Block) -> list[Stored]:
        return [self._get((member, self.uploads[member].attempt), block) for member in members]

    def park(self, block: Block, words: Words) -> Stored:
        """Keep a block that the aggregator has encrypted itself."""
        self._put(_OWN, block, words)
        return self._get(_OWN, block)

    def clear(self) -> None:
        self._spool.clear()
