"""`KeyHolder`: the party that makes a round's key and decrypts one result with it."""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.pool import thread_count
from secagg.errors import MessageError, UsageError
from secagg.protocol.journal import Journal, Vault
from secagg.protocol.phases import Phase
from secagg.protocol.settings import Settings
from secagg.protocol.versions import protocol_of
from secagg.weights.flat import Flat
from secagg.weights.weights import Weights, weights_over
from secagg.wire.envelope import Subject
from secagg.wire.identity import Identity, own_identity, public_identities, public_identity


def request_id(head: Bytes) -> bytes:
    """What `KeyHolder.stored_answer` knows a request by, from the request's first message."""
    subjects = Subject.QUERY, Subject.SUM
    return protocol_of(head, *subjects).envelope.parse(head, *subjects).digest


def _view(flat: Flat | None) -> Weights | None:
    return None if flat is None else weights_over(flat.read_only())


class KeyHolder:
    """Accept a proposal, announce it with a fresh key, and answer the aggregator's requests.

    The proposal must come from `aggregator`, seat nobody outside `roster`, and promise a cohort of
    `min_clients` or more. `reference` must be the round's reference. `journal` is for drivers: with
    a proposal of None, the round that it holds goes on.
    """

    def __init__(
        self,
        identity: Identity,
        proposal: Bytes | None,
        *,
        aggregator: bytes,
        roster: Iterable[bytes],
        reference: Any = None,
        min_clients: int = Settings.min_clients,
        threads: int | None = None,
        journal: Journal | None = None,
    ) -> None:
        vault = Vault(own_identity(identity), journal)
        threads = thread_count(threads)
        saved = None
        if proposal is None:
            if (saved := vault.load()) is None:
                raise UsageError("there is no round to go on with; pass the aggregator's proposal")
            proposal = saved.proposal
        aggregator = public_identity("aggregator", aggregator)
        protocol = protocol_of(proposal, Subject.PROPOSAL)
        proposed = protocol.proposed(proposal, identity.public, aggregator)
        charter = proposed.charter
        if strangers := charter.members.keys() - public_identities(roster):
            cause = f"the proposal seats {min(strangers).hex()[:8]}, who is not on the roster"
            raise MessageError("policy", cause, option="roster", party=min(strangers))
        charter.require_min_clients(min_clients)
        self._proposal = bytes(proposal)
        self._encoding = charter.encoding(reference)
        self._side = proposed.accept(identity, self._encoding, threads, vault, saved)
        self._lock = threading.RLock()

    @property
    def proposal(self) -> bytes:
        """The proposal that this round began with."""
        return self._proposal

    @cached_property
    def announcement(self) -> bytes:
        """The message that the aggregator opens the round with, and the clients begin with."""
        return self._side.announcement

    @property
    def phase(self) -> Phase:
        """As `Aggregator.phase`, as far as the requests have shown it."""
        return self._side.phase

    @property
    def reference(self) -> Weights | None:
        """For drivers: the round's reference, read-only."""
        return _view(self._encoding.reference)

    @property
    def result(self) -> Weights | None:
        """For drivers: what was released, read-only."""
        return _view(self._side.result)

    def answer(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """Answer the messages of `Aggregator.request()`. A repeat gets the stored answer."""
        series = self._side.verify(request)
        with self._lock:
            return self._side.answer(series)

    def stored_answer(self, request_id: bytes) -> Iterator[bytes] | None:
        """For drivers: the answer that a request has had, without sending that request again."""
        with self._lock:
            return self._side.stored_answer(request_id)

    def abort(self) -> None:
        """Delete the key. Unless the round has released, it never will."""
        with self._lock:
            self._side.abort()
