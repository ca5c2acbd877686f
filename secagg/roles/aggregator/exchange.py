"""What the aggregator's exchanges with a panel have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from secagg._util.binary import Bytes, Reader, blob, pack
from secagg.ring import shamir
from secagg.ring.params import Residues
from secagg.encoding.base import Block
from secagg.errors import MessageError, RoundError
from secagg.roles.aggregator import spool
from secagg.protocol.choice import Tally
from secagg.roles.aggregator.intake import Intake
from secagg.protocol.interface import Answers, Exchange, Opener, Released
from secagg.roles.aggregator.spool import Stored
from secagg.protocol.parameters import Terms
from secagg.protocol.messages import answers
from secagg.protocol.messages.framing import Received, Written
from secagg.protocol.messages.opening import Opened
from secagg.wire.envelope import Subject
from secagg.wire.sealing import SealingKey

Part = TypeVar("Part")


@dataclass(frozen=True, repr=False)
class Desk:
    """What the exchanges work from, once the round has closed."""

    opener: Opener
    opened: Opened
    sealing: SealingKey
    intake: Intake
    tally: Tally
    tickets: dict[int, bytes] = field(default_factory=dict)  # digests, by seat

    @property
    def terms(self) -> Terms:
        return self.opener.job.terms

    def written(self, subject: Subject, *chunks: Bytes) -> Written:
        return Written.of(self.opener.identity, subject, self.opened.round_id, *chunks)

    def stored(self, seats: list[int], piece: Block, words: int) -> list[Stored]:
        """A piece of each client's upload, whose ciphertexts have this many `words`."""
        whole = self.intake.stored(seats, piece.index)
        return [spool.sliced(item, piece.first * words, piece.count * words) for item in whole]


@dataclass(frozen=True, repr=False)
class Heard(Generic[Part]):
    parts: dict[int, Part]  # by place
    answers: Answers


class Asking(Exchange[Heard[Part]]):
    """Its answers are journaled before anything follows from them.

    Key holders pin what they are asked, so after a restart the round must take the same course,
    whoever is alive by then.
    """

    def __init__(self, desk: Desk, places: list[int], number: int) -> None:
        """`number` counts the round's exchanges."""
        self._desk = desk
        self._places = places
        self._number = number
        self.panel = desk.opened.identities(places)

    @abstractmethod
    def _digest(self, place: int) -> bytes:
        """Of the request to this holder."""

    @abstractmethod
    def _part(self, place: int, reader: Reader) -> Part: ...

    @abstractmethod
    def _require_enough(self, answered: list[int]) -> None: ...

    @abstractmethod
    def _follow(self, parts: dict[int, Part]) -> Exchange[Any] | Released: ...

    def read(self, answers: Answers) -> Heard[Part]:
        opened, parts = self._desk.opened, {}
        for place, holder in zip(self._places, self.panel, strict=True):
            if holder in answers:
                digest = self._digest(place)
                try:
                    answer = Received.of(answers[holder], holder, opened.round_id, Subject.ANSWER)
                    if answer.head.series != digest:
                        raise MessageError("wrong-round", "the answer is to another request")
                    parts[place] = self._part(place, answer.reader())
                except MessageError as error:
                    error.party = holder
                    raise
        self._require_enough(list(parts))
        return Heard(parts, answers)

    def follow(self, answer: Heard[Part]) -> Exchange[Any] | Released:
        if (vault := self._desk.opener.vault).lasts:
            record = [pack("B", len(answer.answers))]
            for holder, messages in answer.answers.items():
                record += [holder, pack("B", len(messages)), *map(blob, messages)]
            vault.note(self._name, b"".join(record))
        return self._follow(answer.parts)

    def recorded(self) -> Answers | None:
        if (reader := self._desk.opener.vault.recall(self._name)) is None:
            return None
        found: dict[bytes, list[Bytes]] = {}
        for _ in range(reader.one("B")):
            holder, count = reader.unpack("32sB")
            if holder in found:
                raise reader.malformed("it names a key holder twice")
            found[holder] = [reader.blob() for _ in range(count)]
        reader.end()
        return found

    @property
    def _name(self) -> str:
        return f"open/answers/{self._number}"

    def _too_few(self, need: str, answered: list[int], missed: Iterable[int] = ()) -> RoundError:
        """`missed` are holders that were silent before."""
        silent = self._desk.opened.identities(sorted({*self._places, *missed} - {*answered}))
        return RoundError(
            f"{need}, and there is no answer from {', '.join(h.hex()[:8] for h in silent)}",
            party=silent[0],
            remedies=["ask again once they are back", "abort and start a new round"],
        )


class Masked(Asking[Residues]):
    """One request for the whole panel, whose answers add up to `_rows` polynomials."""

    _rows: int

    @property
    @abstractmethod
    def _request(self) -> Written: ...

    def request(self, holder: bytes) -> Iterator[bytes]:
        return iter(self._request.messages)

    def _digest(self, place: int) -> bytes:
        return self._request.digest

    def _part(self, place: int, reader: Reader) -> Residues:
        desk = self._desk
        return answers.unsealed(
            reader, self._rows, desk.sealing, desk.opened, place, self._digest(place)
        )

    @staticmethod
    def _total(parts: dict[int, Residues]) -> Residues:
        return shamir.combined(parts.values(), [1] * len(parts))
