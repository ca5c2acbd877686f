"""The aggregator's inbox: it checks and keeps segments, and knows whose are complete (spec §5)."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import accumulate

from secagg._util.binary import Bytes, raw
from secagg.errors import MessageError, UsageError
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import UPLOAD_FIELDS, UPLOAD_PURPOSE
from secagg.protocol.messages.shares import ShareBundle, ShareCommitment, hash_digest
from secagg.ring.params import Words
from secagg.roles.aggregator.spool import Journaled, Spool, Stored, checksums
from secagg.roles.journal import Receipt, UploadJournal
from secagg.roles.result import Progress
from secagg.wire.envelope import Message, Subject
from secagg.wire.identity import public_identity
from secagg.wire.sealing import SealingKey, apply_seal


@dataclass
class Upload:
    client: int
    attempt: int
    degree: int
    series: bytes  # the upload's X25519 key, which tells it from another with the same attempt
    received: set[int] = field(default_factory=set, compare=False)
    size: int = field(default=0, compare=False)  # bytes received
    commitment: ShareCommitment | None = field(default=None, compare=False, repr=False)
    journaled: dict[int, Journaled] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True, repr=False)
class Arrival:
    """A segment that is verified. It has either its unsealed `words`, or its `checksums`."""

    upload: Upload
    index: int
    seal: bytes
    words: Words | None = None
    checksums: Words | None = None


class Intake:
    def __init__(
        self,
        opening: Opening,
        sizes: Sequence[int],
        counts: Sequence[int],
        spool: Spool,
        journal: UploadJournal | None,
        stated: Mapping[int, int] | None = None,
    ) -> None:
        """An upload has one segment for each of the `sizes`, which count words.

        `counts` has the ciphertexts in each segment but the last. After statements, only the
        `stated` clients may upload, with the sample counts there.
        """
        self.stated = stated
        self.opening, self._spool, self._journal = opening, spool, journal
        self._counts, self._has_files = [*counts, 1], journal is not None and journal.has_files
        self._sizes, self._offsets = sizes, [0, *accumulate(sizes)]
        self._seals: dict[int, tuple[bytes, bytes]] = {}  # each client's last series, and its key
        self.segments = len(sizes)
        self.uploads: dict[int, Upload] = {}

    def check(self, segment: Bytes, sender: bytes | None, key: SealingKey) -> Arrival:
        """Verify a segment. This keeps nothing, so threads may do it side by side."""
        if not isinstance(segment, Bytes):
            found = type(segment).__name__
            raise UsageError(f"an aggregator takes the bytes from Client.upload(), never {found}")
        message, proposal = Message.parse(segment, Subject.UPLOAD), self.opening.proposal
        if sender is not None and public_identity("sender", sender) != message.sender:
            raise MessageError("stranger", "a client may send only its own upload", party=sender)
        if (client := proposal.indices.get(message.sender)) is None:  # [E4]
            cause = f"{message.sender.hex()[:8]} is not on the roster"
            raise MessageError("stranger", cause, party=message.sender)
        reader = message.verify(message.sender, self.opening.round_id).reader()
        sealed = reader.take(max(len(message.body) - UPLOAD_FIELDS.size, 0))
        degree, attempt = UPLOAD_FIELDS.unpack(reader.take(UPLOAD_FIELDS.size))
        index = message.index
        if index >= self.segments or len(sealed) != 8 * self._sizes[index]:  # [U2]
            cause = f"client {client}'s segment {index} does not fit the layout"
            raise MessageError("wrong-layout", cause, party=client)
        if not proposal.parameters.allows(client, degree):  # [U3]
            cause = f"client {client} states a degree that it may not have"
            raise MessageError("degree", cause, party=client)
        if self.stated is not None and self.stated.get(client) != degree:  # [G4]
            cause = f"the round's ranges count no statement of client {client} with this degree"
            raise MessageError("degree", cause, party=client)
        seal = self._seal(message, client, key)
        upload = Upload(client, attempt, degree, message.series)
        if 0 < index == self.segments - 1:  # a robust statement is one segment, with no keys
            bundle = raw(apply_seal(seal, index, sealed))
            upload.commitment = self._commitment(bundle, message.sender, upload)
        if self._has_files:
            return Arrival(upload, index, seal, checksums=checksums(sealed, self._counts[index]))
        return Arrival(upload, index, seal, words=apply_seal(seal, index, sealed))

    def _seal(self, message: Message, client: int, key: SealingKey) -> bytes:
        series, seal = self._seals.get(client, (b"", b""))
        if series != message.series:  # [U4]
            seal = key.agree(message.series, message.round_id, message.sender, UPLOAD_PURPOSE)
            self._seals[client] = message.series, seal
        return seal

    def _commitment(self, bundle: Bytes, sender: bytes, upload: Upload) -> ShareCommitment:
        """Check [U5]. Key holders go by the commitment, so one that differed could stall them."""
        parts = ShareBundle.of(self.opening).split(bundle)
        with suppress(MessageError):
            message = Message.parse(bytes(parts.commitment), Subject.COMMITMENT)
            commitment = ShareCommitment.verified(message, self.opening)
            stated = Upload(upload.client, commitment.attempt, commitment.degree, message.series)
            expected = sender, upload, hash_digest(parts.hashed)
            if (message.sender, stated, commitment.hashed) == expected:
                return commitment
        cause = f"the commitment to client {upload.client}'s key shares is not its upload's"
        raise MessageError("malformed", cause, party=upload.client)

    def add(self, arrival: Arrival, segment: Bytes) -> bool:
        """Keep a checked segment, and return whether its upload is now complete.

        Threads may do this side by side for different clients.
        """
        index, earlier = arrival.index, self.uploads.get(arrival.upload.client)
        upload = self._upload_for(arrival, earlier)
        replaced = None if earlier is upload else earlier
        place = upload.client, upload.attempt, index
        receipt = Receipt(*place, replaced is not None, self.opening.is_for_statements)
        with self._journal.keeping(receipt, segment) if self._journal else nullcontext() as path:
            if arrival.words is not None:
                self._spool.put(place[:2], self._offsets[index], arrival.words)
            else:
                assert path is not None
                assert arrival.checksums is not None
                extent = path, 0, self._sizes[index]
                upload.journaled[index] = Journaled(*extent, arrival.seal, index, arrival.checksums)
        if replaced is not None:
            self._spool.drop((replaced.client, replaced.attempt))
        self.uploads[upload.client] = upload
        upload.received.add(index)
        upload.size += len(segment)
        upload.commitment = upload.commitment or arrival.upload.commitment
        return self._is_complete(upload)

    def _upload_for(self, arrival: Arrival, earlier: Upload | None) -> Upload:
        """Return the upload that a segment continues or begins."""
        upload, index, client = arrival.upload, arrival.index, arrival.upload.client
        if earlier is None:
            return upload
        if earlier == upload:
            if index in earlier.received:  # [U6]
                cause = f"client {client}'s segment {index} is here already"
                raise MessageError("duplicate", cause, party=client)
            return earlier
        # A client that has lost its update, as in a crash, may state another.
        if self._is_complete(earlier) and not self.opening.is_for_statements:  # [U6]
            cause = f"client {client} has sent a whole upload already"
            raise MessageError("duplicate", cause, party=client)
        if upload.attempt <= earlier.attempt:  # [U7]
            raise MessageError(
                "attempt",
                f"client {client} has begun another upload",
                option="attempt",
                party=client,
                remedies=[
                    "let that one finish",
                    f"replace it with {{attempt}}{earlier.attempt + 1}",
                ],
            )
        return upload

    def _is_complete(self, upload: Upload) -> bool:
        return len(upload.received) == self.segments

    def complete(self) -> list[int]:
        return [client for client, progress in self.progress().items() if progress.complete]

    def stored(self, clients: list[int], index: int) -> list[Stored]:
        """Return segment `index` of each of these clients' uploads."""
        if self._has_files:
            return [self.uploads[client].journaled[index] for client in clients]
        extent = self._offsets[index], self._sizes[index]
        return [self._spool.get((c, self.uploads[c].attempt), *extent) for c in clients]

    def progress(self) -> dict[int, Progress]:
        """This may be called from any thread."""
        return {
            client: Progress(upload.attempt, len(upload.received), self.segments, upload.series)
            for client, upload in sorted(self.uploads.copy().items())
        }

    def forget(self) -> None:
        self._seals = {}
        for upload in self.uploads.values():
            upload.journaled.clear()
            self._spool.drop((upload.client, upload.attempt))
