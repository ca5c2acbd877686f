"""What a protocol is to the roles. They know no more of it than this, and never ask which it is.

The roles check the caller's arguments and the charter, and hold the locks. A side's methods run
under its role's lock, unless they say otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from secagg._util.binary import Bytes
from secagg.encoding.base import Checked, Encoding
from secagg.errors import UsageError
from secagg.protocol.charter import Charter, Outline
from secagg.protocol.choice import Applied, Tally
from secagg.protocol.committee import Committee
from secagg.protocol.intake import Arrival, Intake
from secagg.protocol.job import Job
from secagg.protocol.journal import Saved, Vault
from secagg.protocol.metrics import Evaluation, only_in_protocol_2
from secagg.protocol.modes import Mode
from secagg.protocol.phases import Phase, Step
from secagg.protocol.release import Release
from secagg.protocol.settings import Compute, Settings
from secagg.protocol.terms import Terms
from secagg.weights.flat import Flat
from secagg.wire.envelope import Envelope, Message
from secagg.wire.identity import Identity

Answer = TypeVar("Answer")
Request = TypeVar("Request")
Answers = Mapping[bytes, list[Bytes]]  # by key holder; one that is missing has not answered


class Announced(ABC):
    """A round whose announcement is verified: the client's side."""

    minds_kinds: bool  # whether the client must itself give each tensor the round's kind

    @property
    @abstractmethod
    def charter(self) -> Charter: ...

    @abstractmethod
    def agree(self, settings: Settings, vault: Vault) -> None:
        """Check the round against a client's own settings, and its record of earlier rounds."""

    @abstractmethod
    def segments(self, encoding: Encoding) -> int: ...

    @abstractmethod
    def upload(
        self,
        identity: Identity,
        encoding: Encoding,
        update: Checked,
        degree: int,
        attempt: int,
        compute: Compute,
    ) -> Iterator[bytes]: ...

    @abstractmethod
    def result(self, release: Iterable[Bytes]) -> Release: ...

    def slip(self, identity: Identity, values: Mapping[str, float], degree: int) -> bytes:
        raise only_in_protocol_2("a metric")


@dataclass(frozen=True, repr=False)
class Opener:
    """All that the aggregator has when it proposes."""

    identity: Identity
    job: Job
    charter: Charter
    committee: Committee
    compute: Compute
    vault: Vault


@dataclass(frozen=True, repr=False)
class Released:
    values: Flat
    error_bound: float
    messages: list[bytes]  # from which a client reads the same values


class Exchange(ABC, Generic[Answer]):
    """A request of the aggregator's that awaits its panel's answers."""

    step: Step  # which the answers take, unless another exchange of this step follows
    panel: tuple[bytes, ...]  # the key holders to ask

    @abstractmethod
    def request(self, holder: bytes) -> Iterator[bytes]:
        """The same messages at each call. They may be read after the lock is let go."""

    @abstractmethod
    def read(self, answers: Answers) -> Answer:
        """Check the answers. This changes nothing, so refused ones may be sent again."""

    @abstractmethod
    def follow(self, answer: Answer) -> "Exchange[Any] | Released":
        """Go on from a sound answer. If this raises other than for storage, the round fails."""

    def recorded(self) -> Answers | None:
        """The answers that the journal has, if the round went past this point before a restart."""
        return None


class AggregatorSide(ABC):
    proposal: bytes
    sizes: Sequence[int]  # of each segment of an upload, in words; from `open` on

    @abstractmethod
    def open(self, offers: list[Bytes]) -> tuple[bytes, bytes]:
        """Check the key holders' offers, and return the announcement and the round's id."""

    @abstractmethod
    def unseal(self, message: Message, member: int) -> Arrival:
        """Read a member's verified segment. Threads do this side by side, without the lock."""

    @abstractmethod
    def close(self, intake: Intake, tally: Tally) -> Exchange[Any]:
        """The first exchange, for a quorum of uploads. It and the later ones fill in `tally`."""

    def evaluation(self) -> Evaluation:
        raise only_in_protocol_2("a metric")

    @abstractmethod
    def forget(self) -> None:
        """Let go of the round's secrets."""


class KeyHolderSide(ABC, Generic[Request]):
    """It saves its state in the vault before anything that rests on that state leaves."""

    @property
    @abstractmethod
    def offer(self) -> bytes: ...

    @property
    @abstractmethod
    def phase(self) -> Phase: ...

    @property
    def reference(self) -> Flat | None:
        return None

    @property
    def result(self) -> Flat | None:
        return None

    @abstractmethod
    def verify(self, request: Iterable[Bytes]) -> Request:
        """Read a request's head, without the lock: a stranger must not be able to hold that."""

    @abstractmethod
    def answer(self, request: Request, /) -> Iterator[bytes]: ...

    @abstractmethod
    def stored_answer(self, request_id: bytes) -> Iterator[bytes] | None: ...

    def answer_metrics(self, request: Request, /) -> Iterator[bytes]:
        raise only_in_protocol_2("a metric")

    def cohort(self, request: Request, /) -> list[int] | None:
        """The clients in the parameters' sums, if this is a sum that it has answered."""
        return None

    @abstractmethod
    def abort(self) -> None: ...


class Proposed(ABC):
    """A verified proposal to a key holder."""

    charter: Outline

    @abstractmethod
    def accept(
        self,
        identity: Identity,
        reference: Any,
        threads: int,
        lifetime: float | None,
        vault: Vault,
        saved: Saved | None,
    ) -> KeyHolderSide[Any]:
        """Begin the round, or go on from `saved`."""


@dataclass(frozen=True)
class Parties:
    """Whom a proposal names."""

    aggregator: bytes
    committee: Committee
    roster: tuple[bytes, ...]


class Protocol(ABC):
    envelope: Envelope
    most_clients: Mapping[Mode, int]
    applied: Applied | None = None

    def require_roster(self, mode: Mode, clients: int) -> None:
        if not 1 <= clients <= (most := self.most_clients[mode]):
            raise UsageError(
                f"a {mode.name} round takes 1 to {most:,} clients, not {clients:,}",
                remedies=["sample fewer for each round" if clients else "pass some"],
            )

    def require_terms(self, settings: Settings, terms: Terms) -> None:  # noqa: B027
        """Refuse what this protocol alone cannot serve."""

    @abstractmethod
    def segment_bytes(self, job: Job) -> list[int]:
        """The size of each message of an upload, if every key holder makes an offer."""

    @abstractmethod
    def expected_error(self, job: Job, degree: int) -> float:
        """The error bound when every client sends, before the cast to the model's dtypes.

        If clients state their degrees, each is taken to state `degree`.
        """

    @abstractmethod
    def parties(self, message: Bytes) -> Parties:
        """By a proposal's or an announcement's own word, which nothing here vouches for."""

    @abstractmethod
    def propose(self, opener: Opener) -> AggregatorSide: ...

    @abstractmethod
    def proposed(
        self, proposal: Bytes, own: bytes, committee: Committee, aggregator: bytes
    ) -> Proposed: ...

    @abstractmethod
    def announced(
        self, announcement: Bytes, committee: Committee, aggregator: bytes | None
    ) -> Announced: ...
