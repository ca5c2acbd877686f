"""The aggregator's way to one round's keys: a committee that calls in, or protocol 1's service."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress

from secagg.errors import MessageError, RoundError, SecAggError, UnreachableError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.board import Board
from secagg.net.link import Link
from secagg.net.remote_key_holder import RemoteKeyHolder
from secagg.roles import Aggregator, conclude
from secagg.weights import Weights
from secagg.wire.identity import Identity

PATIENCE = 10  # seconds of the service's silence, before the round says that it is held up


class Holding(ABC):
    @abstractmethod
    def open(self, aggregator: Aggregator, model: Weights) -> None: ...

    @abstractmethod
    def conclude(self, aggregator: Aggregator) -> None:
        """Run a closed round's exchanges."""

    @abstractmethod
    def problems(self) -> Iterable[str | None]:
        """For the health check, from any thread."""

    def watch(self) -> None:  # noqa: B027
        """Called now and then while the round is open."""

    def retire(self, aggregator: Aggregator) -> None:  # noqa: B027
        """Called once the round's end is on record."""

    def close(self) -> None: ...  # noqa: B027


class CommitteeHolding(Holding):
    def __init__(self, federation: Federation, board: Board) -> None:
        self._federation, self._board = federation, board

    def open(self, aggregator: Aggregator, model: Weights) -> None:
        federation = self._federation
        self._board.open(aggregator, federation.committee.to_open(federation.settings.mode))

    def conclude(self, aggregator: Aggregator) -> None:
        self._board.conclude(aggregator, self._federation.deadline)

    def problems(self) -> Iterable[str]:
        return self._board.absences()


class ServiceHolding(Holding):
    def __init__(
        self, federation: Federation, file: Watched, identity: Identity, stop: threading.Event
    ) -> None:
        self._committee, self._file = federation.committee, file
        if not self._is_replaced:
            federation = file.latest  # it may have moved
        self._service = RemoteKeyHolder(federation, identity, PATIENCE, stop)
        self._probe = Link(federation.key_holder_service(), identity, 0, stop, timeout=5)
        self._problem: str | None = None

    @property
    def _is_replaced(self) -> bool:
        return self._file.read().committee != self._committee

    def open(self, aggregator: Aggregator, model: Weights) -> None:
        aggregator.open(self._service.announce(aggregator.proposal, model))

    def conclude(self, aggregator: Aggregator) -> None:
        try:
            conclude(aggregator, self._service)
        except (UnreachableError, MessageError) as error:
            if self._is_replaced and self._health():  # nobody will bring it back
                raise RoundError(
                    f"its key holder is gone, and has been replaced: {error}"
                ) from None
            raise

    def _health(self) -> str | None:
        try:
            self._probe.call("GET", "/health")
        except SecAggError as error:
            return str(error)
        return None

    def watch(self) -> None:
        self._problem = self._health()

    def problems(self) -> Iterable[str | None]:
        return [self._problem]

    def retire(self, aggregator: Aggregator) -> None:
        if aggregator.result is None:  # a release has deleted the key already
            with suppress(SecAggError):
                self._probe.call("DELETE", "/v1/round")

    def close(self) -> None:
        self._service.close()
        self._probe.close()
