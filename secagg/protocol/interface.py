"""What a protocol is to the roles. They know no more of it than this, and never ask which it is.

The roles check the caller's arguments and the charter, and hold the locks. A side's methods run
under its role's lock, unless they say otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from secagg._util.binary import Bytes
from secagg.encoding.base import Checked, Encoding
from secagg.errors import UsageError
from secagg.protocol.charter import Charter
from secagg.protocol.choice import Tally
from secagg.protocol.intake import Arrival, Intake
from secagg.protocol.job import Job
from secagg.protocol.journal import Saved, Vault
from secagg.protocol.modes import Mode
from secagg.protocol.phases import Phase, Step
from secagg.protocol.settings import Compute
from secagg.weights.flat import Flat
from secagg.wire.envelope import Envelope, Message, Series
from secagg.wire.identity import Identity

Answer = TypeVar("Answer")


class Announced(ABC):
    """A round whose announcement is verified: the client's side."""

    @property
    @abstractmethod
    def charter(self) -> Charter: ...

    @abstractmethod
    def upload(
        self,
        identity: Identity,
        encoding: Encoding,
        update: Checked,
        degree: int,
        attempt: int,
        compute: Compute,
    ) -> Iterator[bytes]:
        """A segment for each block."""

    @abstractmethod
    def result(self, release: Iterable[Bytes]) -> Flat: ...


@dataclass(frozen=True, repr=False)
class Opener:
    """All that the aggregator has when it proposes."""

    identity: Identity
    job: Job
    charter: Charter
    key_holder: bytes
    compute: Compute
    vault: Vault


@dataclass(frozen=True, repr=False)
class Released:
    values: Flat
    error_bound: float
    messages: list[bytes]  # from which a client reads the same values


class Exchange(ABC, Generic[Answer]):
    """A request of the aggregator's that awaits its answer."""

    step: Step  # which the answer takes

    @abstractmethod
    def request(self) -> Iterator[bytes]:
        """The same messages at each call. They may be read after the lock is let go."""

    @abstractmethod
    def read(self, answer: list[Bytes]) -> Answer:
        """Check the answer. This changes nothing, so a refused one may be sent again."""

    @abstractmethod
    def follow(self, answer: Answer) -> "Exchange[Any] | Released":
        """Go on from a sound answer. If this raises, the round fails."""


class AggregatorSide(ABC):
    proposal: bytes
    words: int  # of one ciphertext in an upload

    @abstractmethod
    def open(self, announcement: Bytes) -> bytes:
        """Check the announcement, and return the round's id."""

    @abstractmethod
    def unseal(self, message: Message, member: int) -> Arrival:
        """Read a member's verified segment. Threads do this side by side, without the lock."""

    @abstractmethod
    def close(self, intake: Intake, tally: Tally) -> Exchange[Any]:
        """The first exchange, for a quorum of uploads. It and the later ones fill in `tally`."""

    @abstractmethod
    def forget(self) -> None:
        """Let go of the round's secrets."""


class KeyHolderSide(ABC):
    """It saves its state in the vault before anything that rests on that state leaves."""

    @property
    @abstractmethod
    def announcement(self) -> bytes: ...

    @property
    @abstractmethod
    def phase(self) -> Phase: ...

    @property
    @abstractmethod
    def result(self) -> Flat | None: ...

    @abstractmethod
    def verify(self, request: Iterable[Bytes]) -> Series:
        """Read a request's head, without the lock: a stranger must not be able to hold that."""

    @abstractmethod
    def answer(self, series: Series) -> Iterator[bytes]: ...

    @abstractmethod
    def stored_answer(self, request_id: bytes) -> Iterator[bytes] | None: ...

    @abstractmethod
    def abort(self) -> None: ...


class Proposed(ABC):
    """A verified proposal to a key holder."""

    charter: Charter

    @abstractmethod
    def accept(
        self,
        identity: Identity,
        encoding: Encoding,
        threads: int,
        vault: Vault,
        saved: Saved | None,
    ) -> KeyHolderSide:
        """Begin the round, or go on from `saved`."""


class Protocol(ABC):
    envelope: Envelope
    most_clients: Mapping[Mode, int]

    def require_roster(self, mode: Mode, clients: int) -> None:
        if not 1 <= clients <= (most := self.most_clients[mode]):
            raise UsageError(
                f"a {mode.name} round takes 1 to {most:,} clients, not {clients:,}",
                remedies=["sample fewer for each round" if clients else "pass some"],
            )

    @abstractmethod
    def upload_bytes(self, job: Job) -> int: ...

    @abstractmethod
    def expected_error(self, job: Job) -> float:
        """The error bound when every client sends, before the cast to the model's dtypes."""

    @abstractmethod
    def propose(self, opener: Opener) -> AggregatorSide: ...

    @abstractmethod
    def proposed(self, proposal: Bytes, key_holder: bytes, aggregator: bytes) -> Proposed: ...

    @abstractmethod
    def announced(
        self, announcement: Bytes, key_holder: bytes, aggregator: bytes | None
    ) -> Announced: ...
