"""The strategy's way to the key holder: a node, the HTTP service, or, insecurely, itself."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol

from secagg.errors import RoundError
from secagg.roles import KeyHolder
from secagg.weights import Weights
from secagg.wire.identity import Identity
from secagg.wire.terms import Proposal

if TYPE_CHECKING:
    from secagg.federation.file import Federation

Request = Callable[[], Iterable[bytes]]


class Holder(Protocol):
    def announce(self, proposal: bytes, reference: Weights) -> bytes: ...

    def answer(self, request: Request) -> list[bytes]: ...

    def abort(self) -> None: ...


class NodeHolder:
    """`exchange` takes a step's name and its messages to the node, and brings back the reply's."""

    def __init__(self, exchange: Callable[[str, Iterable[bytes]], list[bytes]]) -> None:
        self._exchange = exchange

    def announce(self, proposal: bytes, reference: Weights) -> bytes:
        return self._exchange("announce", [proposal])[0]

    def answer(self, request: Request) -> list[bytes]:
        return self._exchange("answer", request())

    def abort(self) -> None:
        self._exchange("abort", [b"abort"])


class InsecureHolder:
    """With the key in the ServerApp, the server can read every update."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._holder: KeyHolder | None = None

    def announce(self, proposal: bytes, reference: Weights) -> bytes:
        offer = Proposal.open(proposal, None)
        self._holder = KeyHolder(
            self._identity,
            proposal,
            aggregator=offer.aggregator,
            roster=offer.roster,
            reference=reference,
            min_clients=1,
        )
        return self._holder.announcement

    def answer(self, request: Request) -> list[bytes]:
        if self._holder is None:
            raise RoundError("no round was announced")
        return list(self._holder.answer(request()))

    def abort(self) -> None:
        self._holder = None


def service_holder(federation: "Federation", identity: Identity) -> Holder:
    from secagg.net.key_holder import RemoteKeyHolder
    from secagg.net.link import Link

    federation.require_role(identity, federation.aggregator)
    return RemoteKeyHolder(Link(federation.key_holder, identity, patience=60, timeout=3600))
