"""A key holder's side: it opens its shares, and answers one query and one sum with them."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from secagg._util.binary import Bytes, Reader
from secagg.ckks import shamir
from secagg.errors import MessageError, RoundError, UsageError
from secagg.protocol.committee import Committee
from secagg.protocol.interface import KeyHolderSide, Proposed
from secagg.protocol.journal import Saved, Vault
from secagg.protocol.modes import ROBUST
from secagg.protocol.phases import Phase, Step, after
from secagg.protocol.v2 import answers, metrics, shares
from secagg.protocol.v2.framing import ENVELOPE, Received, Written, digest_of
from secagg.protocol.v2.opening import Offer, Opened, Proposal
from secagg.protocol.v2.requests import (
    Handover,
    Listing,
    Query,
    Sums,
    flags,
    read_flags,
    read_panel,
)
from secagg.protocol.v2.state import Held, State
from secagg.rules.base import require_cohort
from secagg.wire.envelope import NOTHING, REQUESTS, Message, Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey

_LIFETIME = 7 * 24 * 3600.0  # seconds
_PINNED = "the key holder has answered another request of this round, and serves only that one"
_DELETED = "the round is over, and the key holder has deleted its key"
_METRICS = "metrics"  # a stored name


class Invited(Proposed):
    def __init__(
        self, proposal: Bytes, own: bytes, committee: Committee, aggregator: bytes
    ) -> None:
        reader = ENVELOPE.parse(proposal, Subject.PROPOSAL).verify(aggregator, NOTHING).alone()
        self.proposal = Proposal.read(reader, aggregator)
        reader.end()
        if own not in self.proposal.committee.members:
            raise MessageError("stranger", "the proposal is for other key holders")
        self.proposal.require_committee(committee)
        self.charter = self.proposal.outline
        self.message = bytes(proposal)

    def accept(
        self,
        identity: Identity,
        reference: Any,
        threads: int,
        lifetime: float | None,
        vault: Vault,
        saved: Saved | None,
    ) -> "Holding":
        if reference is not None:
            cause = "a committee's key holder never holds the model"
            raise UsageError(cause, option="reference", remedies=["leave out {reference}"])
        if saved is not None:
            state = State.read(saved, self.proposal)
        else:
            key = os.urandom(32)
            offer = Offer.signed_by(identity, self.proposal, SealingKey(key).public)
            state = State(offer, time.time() + (lifetime or _LIFETIME), key)
            vault.save(self.message, state.parts)
        return Holding(identity, self, vault, state)


class Holding(KeyHolderSide[Received]):
    def __init__(self, identity: Identity, invited: Invited, vault: Vault, state: State) -> None:
        """`state` is saved already."""
        self._identity = identity
        self._message = invited.message
        self._proposal = invited.proposal
        self._vault = vault
        self._state = state
        self._unsaved = False
        self._evaluated = b""  # the metrics' pin, where there is no journal
        self._settle()

    @property
    def offer(self) -> bytes:
        return self._state.offer

    @property
    def phase(self) -> Phase:
        self._settle()
        return self._state.phase

    def verify(self, request: Iterable[Bytes]) -> Received:
        return Received.of(request, self._proposal.outline.aggregator, None, *REQUESTS)

    def answer(self, request: Received) -> Iterator[bytes]:
        head, state = request.head, self._state
        if (stored := self.stored_answer(head.digest)) is not None:
            return stored
        if not state.key:
            raise RoundError(_DELETED)
        steps = {Subject.SHARES: self._open, Subject.QUERY: self._measure, Subject.SUM: self._add}
        body = steps[head.subject](head, request.reader())
        self._unsaved = True
        written = Written.of(
            self._identity, Subject.ANSWER, head.round_id, body, answers=head.digest
        )
        state.answers[head.subject] = head.digest, written.messages
        self._save()  # an answer leaves only once its pin is recorded
        return iter(written.messages)

    def answer_metrics(self, request: Received) -> Iterator[bytes]:
        """A repeat gets the same answer, which holds no randomness."""
        self._settle()
        head, state = request.head, self._state
        if not state.key:
            raise RoundError(_DELETED)
        asked = metrics.Request.read(request.reader(), self._proposal, state.offer)
        if (head.subject, head.round_id) != (Subject.SUM, metrics.metrics_id(asked.opened)):
            raise MessageError("wrong-round", "the request is not for this round's metrics")
        body = asked.answer(self._identity.public, SealingKey(state.key), head.digest)
        self._pin_metrics(asked.content)
        frame = self._identity, Subject.ANSWER, head.round_id
        return iter(Written.of(*frame, body, answers=head.digest).messages)

    def _pin_metrics(self, content: bytes) -> None:
        """Two sets of slips would show their difference. The note outlasts its round key."""
        key, stored = ENVELOPE.digest(self._state.offer), self._vault.recall(_METRICS)
        pin = self._evaluated if stored is None else bytes(stored.rest())
        if not pin.startswith(key):
            self._vault.note(_METRICS, pin := key + content)
            self._evaluated = pin
        if pin != key + content:
            raise RoundError(_PINNED)

    def cohort(self, request: Received) -> list[int] | None:
        state, reader = self._state, request.reader()
        answered, _ = state.answers.get(Subject.SUM, (b"", []))
        if state.opened is None or answered != request.head.digest:
            return None
        read_flags(reader, len(state.opened.offers))
        return sorted(seat for row in Sums.read(reader, self._proposal).rows()[0] for seat in row)

    def stored_answer(self, request_id: bytes) -> Iterator[bytes] | None:
        self._settle()
        for digest, messages in self._state.answers.values():
            if digest == request_id:
                return iter(messages)
        return None

    def abort(self) -> None:
        if self._state.key:
            self._state.phase = after(self._state.phase, Step.FAIL)
            self._state.forget()
            self._unsaved = True
        self._save()

    def _settle(self) -> None:
        """Keep the deadline, and record what an earlier call could not."""
        if time.time() > self._state.deadline:
            self.abort()
        self._save()

    def _save(self) -> None:
        if self._unsaved:
            self._vault.save(self._message, self._state.parts)
            self._unsaved = False

    def _open(self, head: Message, reader: Reader) -> bytes:
        """This pins nothing, or one spoiled share would stall the round for good."""
        state, handover = self._state, Handover.read(reader, self._proposal)
        opened, key = handover.opened, SealingKey(state.key)
        _require_round(head, opened)
        if opened.offers[handover.place].message != state.offer:
            raise MessageError("wrong-round", "the shares are for another key holder, or key")
        if state.measured or state.summed:
            raise RoundError(_PINNED)
        held = {}
        for seat, (message, box) in handover.items.items():
            try:
                ticket = shares.Ticket.verified(message, opened)
                share = ticket.open(opened, handover.place, key, box)
            except MessageError:
                continue
            if self._proposal.terms.allows(seat, ticket.degree):
                held[seat] = Held(message.digest, ticket.degree, share)
        state.opened, state.held = opened, held
        state.phase = after(Phase.OPEN, self._proposal.terms.mode.closing)
        return flags(held, self._proposal.terms.clients)

    def _measure(self, head: Message, reader: Reader) -> Bytes:
        state, terms, (opened, own) = self._state, self._proposal.terms, self._seated(head)
        if terms.mode is not ROBUST:
            raise RoundError("a plain round measures nothing")
        if state.measured:  # each other panel would measure every key once more
            raise RoundError(_PINNED)
        panel = read_panel(reader, opened, own, opened.smallest_measuring_panel)
        query = Query.read(reader, self._proposal)
        self._require_held(query.listing)
        value = answers.measured(query, lambda seat: self._share(seat, own), opened, panel, own)
        body = answers.hidden(value, SealingKey(state.key), opened, panel, own, head.digest)
        state.measured = flags(panel, len(opened.offers)) + query.listing.to_bytes(terms)
        state.phase = Phase.SELECTED
        return body

    def _add(self, head: Message, reader: Reader) -> Bytes:
        state, terms, (opened, own) = self._state, self._proposal.terms, self._seated(head)
        panel = read_panel(reader, opened, own, opened.smallest_panel)
        sums = Sums.read(reader, self._proposal)
        content, rows = digest_of("sum", sums.to_bytes(terms)), sums.rows()
        if state.summed not in (b"", content):
            raise RoundError(_PINNED)
        self._require_held(sums.listing)
        if terms.mode is ROBUST:
            self._require_measured(opened, panel, sums.listing)
            self._require_hiding(rows)
        else:
            degrees = [state.held[seat].degree for seat in sums.listing.seats]
            require_cohort(np.array(degrees, float), terms.min_clients)
        split = self._proposal.secrets.split
        totals = [
            shamir.combined((split(self._share(seat, own)[0])[key] for seat in row), row.values())
            for key, own_rows in enumerate(rows)
            for row in own_rows
        ]
        value = np.concatenate(totals)
        body = answers.hidden(value, SealingKey(state.key), opened, panel, own, head.digest)
        state.summed, state.phase = content, Phase.RELEASED
        return body

    def _seated(self, head: Message) -> tuple[Opened, int]:
        if (opened := self._state.opened) is None:
            raise RoundError("the key holder has no shares yet; hand those over first")
        _require_round(head, opened)
        return opened, opened.holders.index(self._identity.public)

    def _share(self, seat: int, own: int) -> answers.Share:
        proposal = self._proposal
        return shares.expanded(
            self._state.held[seat].share, proposal.secrets, own <= proposal.colluding
        )

    def _require_held(self, listing: Listing) -> None:
        tickets = {seat: held.ticket for seat, held in self._state.held.items()}
        if not tickets.keys() >= set(listing.seats) or listing != Listing.of(
            tickets, listing.seats
        ):
            raise RoundError(
                "the request counts an upload whose share this key holder has not opened"
            )
        self._proposal.terms.require_quorum(len(listing.seats))

    def _require_measured(self, opened: Opened, panel: list[int], listing: Listing) -> None:
        if not self._state.measured:
            raise RoundError("a robust round must be measured before it releases")
        pin = Reader(self._state.measured, "the pin")
        measuring = read_flags(pin, len(opened.offers))
        if not set(panel) <= set(measuring) or listing != Listing.read(pin, self._proposal.terms):
            raise RoundError("the sum has another panel or other uploads than were measured")

    def _require_hiding(self, keys: list[list[dict[int, int]]]) -> None:
        terms = self._proposal.terms
        for rows in keys:
            if len(rows) > 1 and terms.reducer.name == "single":
                raise RoundError("the round's rule has one sum, and no buckets")
            if (fewest := min(map(len, rows))) < terms.min_clients:
                raise RoundError(
                    f"a sum has {fewest} of the updates, and min_clients is {terms.min_clients}"
                )


def _require_round(head: Message, opened: Opened) -> None:
    if head.round_id != opened.round_id:
        raise MessageError("wrong-round", "the request was made for another announcement")
