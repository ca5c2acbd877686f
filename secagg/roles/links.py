"""An aggregator's link to its key holder, wherever that runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from secagg.errors import RoundError
from secagg.roles.aggregator import Aggregator
from secagg.roles.key_holder import KeyHolder
from secagg.roles.result import Result
from secagg.weights import Weights
from secagg.wire.identity import Identity

Request = Callable[[], Iterable[bytes]]  # it gives the messages afresh for each try


class KeyHolderLink(ABC):
    @abstractmethod
    def announce(self, proposal: bytes, reference: Weights | None) -> bytes:
        """Have the key holder begin a round, in place of any other."""

    @abstractmethod
    def answer(self, request: Request) -> Iterable[bytes]: ...

    @abstractmethod
    def abort(self) -> None: ...


def conclude(aggregator: Aggregator, link: KeyHolderLink) -> Result:
    """Close the round if it is open, and run its exchanges."""
    return aggregator.finish(lambda _: link.answer(aggregator.request))


class LocalLink(KeyHolderLink):
    """A key holder in the aggregator's own process, which can then read every update."""

    def __init__(
        self, identity: Identity, aggregator: bytes, roster: Sequence[bytes], threads: int | None
    ) -> None:
        self._identity = identity
        self._aggregator = aggregator
        self._roster = roster
        self._threads = threads
        self._holder: KeyHolder | None = None

    def announce(self, proposal: bytes, reference: Weights | None) -> bytes:
        self._holder = KeyHolder(
            self._identity,
            proposal,
            aggregator=self._aggregator,
            roster=self._roster,
            reference=reference,
            min_clients=1,  # it has no policy apart from the aggregator's
            threads=self._threads,
        )
        return self._holder.announcement

    def answer(self, request: Request) -> Iterable[bytes]:
        if self._holder is None:
            raise RoundError("no round was announced")
        return self._holder.answer(request())

    def abort(self) -> None:
        if self._holder is not None:
            self._holder.abort()
