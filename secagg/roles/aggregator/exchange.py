"""`Exchange`: one request of the aggregator's to a panel of key holders, and their answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from secagg._util.binary import Bytes, Reader, blob, pack, raw
from secagg.encoding.base import Block
from secagg.errors import MessageError, RoundError
from secagg.protocol.choice import Findings
from secagg.protocol.cohort import require_cohort
from secagg.protocol.configuration import Configuration
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.answers import unsealed_answer
from secagg.protocol.messages.framing import SignedBody, VerifiedBody, flags
from secagg.protocol.messages.shares import Bundled, ShareBundle
from secagg.protocol.parameters import Parameters
from secagg.protocol.phases import Step
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes import Scheme
from secagg.protocol.schemes.base import Decrypted
from secagg.ring import shamir
from secagg.ring.params import Floats, Residues
from secagg.roles.aggregator import spool
from secagg.roles.aggregator.intake import Intake
from secagg.roles.aggregator.release_draft import ReleaseDraft
from secagg.roles.aggregator.spool import Stored
from secagg.roles.journal import SealedJournal
from secagg.wire.envelope import Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey

Part = TypeVar("Part")  # what one key holder's answer says
Answers = Mapping[bytes, list[Bytes]]  # by identity. A key holder that is missing has not answered


@dataclass(frozen=True, repr=False)
class ClosedRound:
    """Everything that the exchanges work from, once the round takes no more uploads."""

    identity: Identity
    configuration: Configuration
    scheme: Scheme
    sealing: SealingKey
    intake: Intake
    findings: Findings  # the exchanges fill these in
    journal: SealedJournal
    threads: int
    executor: Executor | None
    in_place: bool  # whether the result overwrites the reference
    release: ReleaseDraft  # the decryption writes its sum there

    @property
    def parameters(self) -> Parameters:
        return self.scheme.parameters

    @property
    def opening(self) -> Opening:
        return self.intake.opening

    @property
    def commitments(self) -> dict[int, bytes]:
        """By client index, the digest of its share commitment."""
        uploads = self.intake.uploads.items()
        return {
            client: each.commitment.message.digest for client, each in uploads if each.commitment
        }

    def signed(self, subject: Subject, *chunks: Bytes) -> SignedBody:
        return SignedBody.of(self.identity, subject, self.opening.round_id, *chunks)

    def degrees(self, clients: list[int]) -> Floats:
        """Return the sample counts of these clients' uploads, with 0 for the rest of the roster."""
        degrees = np.zeros(self.parameters.clients)
        degrees[clients] = [self.intake.uploads[client].degree for client in clients]
        return degrees

    def require_cohort(self, clients: list[int]) -> None:
        least, allow_dominance = self.parameters.min_clients, self.configuration.allow_dominance
        require_cohort(self.degrees(clients), least, allow_dominance)

    def bundles(self, clients: list[int]) -> Iterator[Bundled]:
        """Yield the last segment of each client's upload. Each lasts until the next is taken."""
        stored = self.intake.stored(clients, len(self.scheme.blocks))
        return map(ShareBundle.of(self.opening).split, map(raw, spool.loaded(stored)))

    def stored(self, clients: list[int], piece: Block) -> list[Stored]:
        """Return a piece of each client's upload."""
        whole, words = self.intake.stored(clients, piece.index), self.scheme.words(piece)
        return [spool.sliced(item, piece.first, piece.count, words) for item in whole]


class Exchange(ABC, Generic[Part]):
    """The role calls `request` for each of the `panel`, and then `read`, `record` and `follow`.

    Key holders pin what they are asked, so a restarted round must take the same course, whoever is
    online by then. That is why the answers are recorded before anything follows from them.
    """

    step: Step  # the step that the answers take, unless another exchange of that step follows

    def __init__(self, closed: ClosedRound, holders: list[int], number: int) -> None:
        """`number` counts the round's exchanges."""
        self._closed, self._holders, self._number = closed, holders, number
        kind = "ranging" if closed.opening.is_for_statements else "answers"
        self._name = f"open/{kind}/{number}"  # a stored name
        self.panel = closed.opening.identities(holders)

    @abstractmethod
    def request(self, holder: bytes) -> Iterator[bytes]:
        """Return the request to this key holder. It is the same at each call."""

    @abstractmethod
    def follow(self, parts: dict[int, Part]) -> "Exchange[Any] | Decrypted | Ranges":
        """Go on from valid answers. If this raises, other than for storage, the round fails."""

    @abstractmethod
    def _request_digest(self, holder: int) -> bytes: ...

    @abstractmethod
    def _part(self, holder: int, reader: Reader) -> Part: ...

    @abstractmethod
    def _require_enough(self, answered: list[int]) -> None: ...

    def read(self, answers: Answers) -> dict[int, Part]:
        """Check the answers. This changes nothing, so refused ones may be sent again."""
        round_id, parts = self._closed.opening.round_id, {}
        for holder, identity in zip(self._holders, self.panel, strict=True):
            if identity in answers:
                request = self._request_digest(holder)
                try:
                    answer = VerifiedBody.of_answer(answers[identity], identity, round_id, request)
                    parts[holder] = self._part(holder, answer.reader())
                except MessageError as error:
                    error.party = identity
                    raise
        self._require_enough(list(parts))
        return parts

    def record(self, answers: Answers) -> None:
        if self._closed.journal.is_durable:
            record = [pack("B", len(answers))]
            for holder, messages in answers.items():
                record += [holder, pack("B", len(messages)), *map(blob, messages)]
            self._closed.journal.note(self._name, b"".join(record))

    def recorded(self) -> Answers | None:
        """Return the recorded answers, if the round had got past this point before a restart."""
        if (reader := self._closed.journal.recall(self._name)) is None:
            return None
        found: dict[bytes, list[Bytes]] = {}
        for _ in range(reader.one("B")):
            holder, count = reader.unpack("32sB")
            if holder in found:
                raise reader.malformed("it names a key holder twice")
            found[holder] = [reader.blob() for _ in range(count)]
        reader.end()
        return found

    def _too_few(self, need: str, answered: list[int], missed: Iterable[int] = ()) -> RoundError:
        """`missed` are the key holders that were silent in an earlier exchange."""
        silent = self._closed.opening.identities(sorted({*self._holders, *missed} - {*answered}))
        return RoundError(
            f"{need}, and there is no answer from {', '.join(h.hex()[:8] for h in silent)}",
            party=silent[0],
            remedies=["ask again once they are back", "abort and start a new round"],
        )


class MaskedExchange(Exchange[Residues]):
    """One request for the whole panel. The answers' masks cancel in their total (spec §6)."""

    _rows: int  # the polynomials in an answer

    @property
    @abstractmethod
    def _request(self) -> SignedBody: ...

    def request(self, holder: bytes) -> Iterator[bytes]:
        return iter(self._request.messages)

    def _signed(self, subject: Subject, *chunks: Bytes) -> SignedBody:
        panel = flags(self._holders, len(self._closed.opening.offers))
        return self._closed.signed(subject, panel, *chunks)

    def _request_digest(self, holder: int) -> bytes:
        return self._request.digest

    def _part(self, holder: int, reader: Reader) -> Residues:
        sealing, opening = self._closed.sealing, self._closed.opening
        return unsealed_answer(reader, self._rows, sealing, opening, holder, self._request.digest)

    @staticmethod
    def _total(parts: dict[int, Residues]) -> Residues:
        return shamir.combined(parts.values(), [1] * len(parts))
