"""`KeyHolder`: a party without which no result can be decrypted, and which allows one."""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.checks import positive
from secagg._util.pool import thread_count
from secagg.errors import MessageError, UsageError
from secagg.protocol.charter import Outline
from secagg.protocol.committee import Committee
from secagg.protocol.journal import Journal, Vault
from secagg.protocol.phases import Phase
from secagg.protocol.configuration import Settings
from secagg.protocol.versions import agreed_protocol, protocol_of
from secagg.weights.flat import Flat
from secagg.weights.weights import Weights, weights_over
from secagg.wire.envelope import REQUESTS, Subject
from secagg.wire.identity import Identity, own_identity, public_identities, public_identity


def request_id(head: Bytes) -> bytes:
    """What `KeyHolder.stored_answer` knows a request by, from the request's first message."""
    return protocol_of(head, *REQUESTS).envelope.parse(head, *REQUESTS).digest


def outline_of(proposal: Bytes, aggregator: bytes) -> tuple[Outline, Committee]:
    """What a proposal states, if this aggregator has signed it."""
    protocol = protocol_of(proposal, Subject.PROPOSAL)
    committee = protocol.parties(proposal).committee
    return protocol.proposed(
        proposal, committee.members[0], committee, aggregator
    ).charter, committee


def _view(flat: Flat | None) -> Weights | None:
    return None if flat is None else weights_over(flat.read_only())


class KeyHolder:
    """Accept a proposal, offer a fresh key for it, and answer the aggregator's requests.

    The proposal must come from `aggregator`, seat nobody outside `roster`, and promise a cohort of
    `min_clients` or more. In protocol 2 it must name these `key_holders` and `colluding`, and the
    key is deleted at the first call after `lifetime` seconds; by default, a week. Without
    `key_holders`, this is protocol 1's key holder, which needs the round's `reference`. `journal`
    is for drivers: with a proposal of None, the round that it holds goes on.
    """

    def __init__(
        self,
        identity: Identity,
        proposal: Bytes | None,
        *,
        aggregator: bytes,
        roster: Iterable[bytes],
        reference: Any = None,
        min_clients: int | None = None,
        threads: int | None = None,
        journal: Journal | None = None,
        key_holders: Iterable[bytes] | None = None,
        colluding: int | None = None,
        lifetime: float | None = None,
    ) -> None:
        vault = Vault(own_identity(identity), journal)
        threads = thread_count(threads)
        committee = Committee.of(
            identity.public if key_holders is None else None, key_holders, colluding
        )
        lifetime = None if lifetime is None else positive("lifetime", lifetime)
        saved = None
        if proposal is None:
            if (saved := vault.load()) is None:
                raise UsageError("there is no round to go on with; pass the aggregator's proposal")
            proposal = saved.proposal
        aggregator = public_identity("aggregator", aggregator)
        protocol = agreed_protocol(committee, proposal, Subject.PROPOSAL)
        proposed = protocol.proposed(proposal, identity.public, committee, aggregator)
        charter = proposed.charter
        if strangers := charter.members.keys() - public_identities(roster):
            cause = f"the proposal seats {min(strangers).hex()[:8]}, who is not on the roster"
            raise MessageError("policy", cause, option="roster", party=min(strangers))
        charter.require_min_clients(
            committee.min_clients(min_clients, charter.members, Settings.min_clients)
        )
        self._proposal = bytes(proposal)
        self._announces = committee.size is None
        self._side = proposed.accept(identity, reference, threads, lifetime, vault, saved)
        self._lock = threading.RLock()

    @property
    def proposal(self) -> bytes:
        """The proposal that this round began with."""
        return self._proposal

    @property
    def offer(self) -> bytes:
        """This key holder's message for `Aggregator.open`."""
        return self._side.offer

    @cached_property
    def announcement(self) -> bytes:
        """Protocol 1's offer, which is also the message that the clients begin with."""
        if not self._announces:
            raise UsageError(
                "in protocol 2 the aggregator announces; pass it each key holder's `offer`"
            )
        return self.offer

    @property
    def phase(self) -> Phase:
        """As `Aggregator.phase`, as far as the requests have shown it."""
        with self._lock:
            return self._side.phase

    @property
    def reference(self) -> Weights | None:
        """For drivers: the round's reference, read-only."""
        return _view(self._side.reference)

    @property
    def result(self) -> Weights | None:
        """For drivers: what was released, read-only."""
        return _view(self._side.result)

    def answer(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """Answer the messages of `Aggregator.request()`. A repeat gets the stored answer."""
        verified = self._side.verify(request)
        with self._lock:
            return self._side.answer(verified)

    def answer_metrics(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """For drivers: answer `Poll.request`, for one set of slips in a round."""
        verified = self._side.verify(request)
        with self._lock:
            return self._side.answer_metrics(verified)

    def cohort(self, request: Iterable[Bytes]) -> list[int] | None:
        """For drivers: the clients in the parameters' sums, if it has answered this as the sum."""
        verified = self._side.verify(request)
        with self._lock:
            return self._side.cohort(verified)

    def stored_answer(self, request_id: bytes) -> Iterator[bytes] | None:
        """For drivers: the answer that a request has had, without sending that request again."""
        with self._lock:
            return self._side.stored_answer(request_id)

    def abort(self) -> None:
        """Delete the key, and any shares. In protocol 2, call this after a release too.

        Until then the key holder stays ready to give the same sum to another panel.
        """
        with self._lock:
            self._side.abort()


def resumed(
    identity: Identity, journal: Journal, reference: Any = None, threads: int | None = None
) -> KeyHolder | None:
    """The key holder of the round in a journal, if there is one.

    It checked that round when it accepted it, and sealed what it checked. So the round goes on
    under those terms, whatever the party's settings have become since.
    """
    if (saved := Vault(identity, journal).load()) is None:
        return None
    parties = protocol_of(saved.proposal, Subject.PROPOSAL).parties(saved.proposal)
    committee = parties.committee.keywords
    committee.pop("key_holder", None)
    return KeyHolder(
        identity,
        None,
        aggregator=parties.aggregator,
        roster=parties.roster,
        reference=reference,
        min_clients=1,
        threads=threads,
        journal=journal,
        **committee,
    )
