"""The key holder's role: it holds a share of each client's key, and serves one sum (spec §6).

Privacy rests on the checks in this file. A key holder answers one query and one sum in a round,
and only for a cohort that hides its members, also from whoever has the sums of earlier rounds.
Before those it may answer one sum of statements, which have keys of their own. It records each
answer before that answer leaves.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Self

import numpy as np

from secagg._util.binary import Bytes, Reader
from secagg._util.checks import positive
from secagg._util.pool import mapped, thread_count
from secagg.encoding.robust import GROUP_NAMES
from secagg.errors import MessageError, RoundError
from secagg.protocol.cohort import is_even, require_cohort
from secagg.protocol.messages.announcement import Offer, Opening
from secagg.protocol.messages.answers import masked_answer, query_value
from secagg.protocol.messages.attestation import attestation_of
from secagg.protocol.messages.framing import SignedBody, VerifiedBody, digest_of, flags, read_flags
from secagg.protocol.messages.metrics import MetricsRequest, metrics_id
from secagg.protocol.messages.requests import Listing, Query, ShareRequest, SumRequest, read_panel
from secagg.protocol.messages.shares import Share, ShareCommitment, expanded, projection_digest
from secagg.protocol.modes import Mode
from secagg.protocol.phases import Phase, Step, after, closing_step
from secagg.protocol.projections import checked_squares
from secagg.protocol.repeats import LINEAR, ServedSum, sums_to_bytes
from secagg.ring import shamir
from secagg.ring.params import Residues
from secagg.roles.holder_configuration import HolderConfiguration
from secagg.roles.holder_state import HeldShare, HolderState
from secagg.roles.journal import Journal, SealedJournal
from secagg.roles.memory import SumMemory
from secagg.wire.envelope import REQUESTS, Message, Subject, digest
from secagg.wire.identity import Identity, own_identity
from secagg.wire.sealing import SealingKey

LIFETIME = 7 * 24 * 3600.0  # seconds for which a key holder keeps its key by default
_PINNED = "the key holder has answered another request of this round, and serves only that one"
_METRICS = "metrics"  # the stored name of the metrics' pin


class KeyHolderRole:
    """One key holder in one round. Make it with `accept` or `resume`."""

    def __init__(
        self,
        identity: Identity,
        state: HolderState,
        journal: SealedJournal,
        memory: SumMemory,
        threads: int | None,
    ) -> None:
        self._identity, self._state, self._journal = identity, state, journal
        self._proposal, self._parameters = state.proposal, state.proposal.parameters
        self._memory, self._threads = memory, thread_count(threads)
        self._lock = threading.RLock()
        self._is_saved = True
        self._metrics_pin = b""  # it is kept here if there is no journal
        self.proposal, self.offer = state.signed_proposal, state.offer

    @classmethod
    def accept(
        cls,
        identity: Identity,
        proposal: Bytes,
        configuration: HolderConfiguration,
        memory: SumMemory,
        *,
        lifetime: float | None = None,
        threads: int | None = None,
        journal: Journal | None = None,
    ) -> Self:
        """Check a proposal, and draw a round key for it. This replaces the journal's round."""
        sealed = SealedJournal(own_identity(identity), journal)
        deadline = time.time() + positive("lifetime", LIFETIME if lifetime is None else lifetime)
        proposed = configuration.check(identity.public, proposal)
        key = os.urandom(32)
        offer = Offer.signed_by(identity, proposed, SealingKey(key).public)
        state = HolderState(bytes(proposal), proposed, offer, deadline, key)
        state.remembered = len(memory.recall(proposed.topic)) if proposed.topic else 0
        holder = cls(identity, state, sealed, memory, threads)
        sealed.save(*state.parts())
        return holder

    @classmethod
    def resume(
        cls, identity: Identity, journal: Journal, memory: SumMemory, threads: int | None = None
    ) -> Self | None:
        """Go on with the round in a journal, if it has one.

        The round keeps the parameters that were accepted, whatever the party's configuration has
        become since.
        """
        sealed = SealedJournal(identity, journal)
        if (saved := sealed.load()) is None:
            return None
        holder = cls(identity, HolderState.read(*saved), sealed, memory, threads)
        if not holder._proposal.is_current:  # [P16]
            holder.abort()
        holder._settle()
        return holder

    @property
    def phase(self) -> Phase:
        with self._lock:
            self._settle()
            return self._state.phase

    def answer(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """Answer a request for the shares, the query or the sum."""
        verified, state = self._verified(request), self._state
        head = verified.head
        with self._lock:
            self._require_key()
            answered, messages = state.answers.get(head.subject, (b"", []))
            if answered != head.digest:  # [R1]: a repeat gets the stored answer
                step = {Subject.SHARES: self._take_shares, Subject.QUERY: self._measure}
                body = step.get(head.subject, self._add_keys)(head, verified.reader())
                self._is_saved = False
                messages = self._signed(head, body)
                state.answers[head.subject] = head.digest, messages
                self._save()  # the answer leaves only once its pin is durable
            return iter(messages)

    def attest(self, request: Iterable[Bytes]) -> bytes | None:
        """Sign the cohort of the sum that this key holder has answered (spec §11).

        Return None for any other request.
        """
        verified, state = self._verified(request), self._state
        with self._lock:
            self._settle()
            answered, _ = state.answers.get(Subject.SUM, (b"", []))
            if state.opening is None or answered != verified.head.digest:
                return None
            if state.opening.is_for_statements:
                return None
            read_flags(reader := verified.reader(), len(state.opening.offers))  # the panel
            rows = SumRequest.read(reader, self._proposal).rows()[0]  # under the parameters' key
            return attestation_of(self._identity, self.proposal, [c for row in rows for c in row])

    def answer_metrics(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """Answer the request for the metrics' sums (spec §10). A repeat gets the same answer."""
        verified, state = self._verified(request), self._state
        head = verified.head
        with self._lock:
            self._require_key()
            asked = MetricsRequest.read(verified.reader(), self._proposal, state.offer)
            if (head.subject, head.round_id) != (Subject.SUM, metrics_id(asked.opening)):  # [N5]
                raise MessageError("wrong-round", "the request is not for this round's metrics")
            body = asked.answer(self._identity.public, SealingKey(state.key), head.digest)
            self._pin_metrics(asked.content)
            if (topic := self._proposal.topic) is not None:
                same = partial(asked.opening.repeat_rule.require_same_cohorts, new=asked.sums)
                self._memory.add(digest_of("measured", topic), asked.sums, same)
            return iter(self._signed(head, body))

    def abort(self) -> None:
        """Delete the round key, the shares and the answers."""
        with self._lock:
            if self._state.key:
                self._state.phase = after(self._state.phase, Step.FAIL)
                self._state.forget()
                self._is_saved = False
            self._save()

    def _take_shares(self, head: Message, reader: Reader) -> bytes:
        """Decrypt this holder's shares, and answer with the valid ones and with any earlier sums.

        The aggregator may send the shares again, so that one bad share cannot stall the round.
        """
        state, request = self._state, ShareRequest.read(reader, self._proposal)
        opening, key = request.opening, SealingKey(state.key)
        _require_round(head, opening)  # [H3]
        if opening.offers[request.holder].message != state.offer:  # [H3]
            raise MessageError("wrong-round", "the shares are for another key holder, or key")
        was_stating = state.opening is not None and state.opening.is_for_statements
        if opening.is_for_statements and state.opening is not None and not was_stating:  # [H4]
            raise RoundError("the key holder has gone on to the uploads, and takes no statements")
        moves_on = was_stating and not opening.is_for_statements
        if (state.query_pin or state.sum_pin) and not moves_on:  # [H4]
            raise RoundError(_PINNED)
        shares = {}
        for client, (message, encrypted) in request.shares.items():  # [H5]
            try:
                commitment = ShareCommitment.verified(message, opening)
                share = commitment.open(opening, request.holder, key, encrypted)
            except MessageError:
                continue
            if self._parameters.allows(client, commitment.degree):
                shares[client] = HeldShare(
                    message.digest, commitment.degree, share, commitment.projection
                )
        topic = self._topic(opening)
        earlier = sums_to_bytes(frozenset().union(*(self._memory.recall(topic) if topic else ())))
        state.opening, state.shares = opening, shares
        state.sum_pin, state.answers = b"", {}  # any that there are belong to the statements
        if not opening.is_for_statements:
            state.phase = after(Phase.OPEN, closing_step(self._parameters.mode))
        return flags(shares, self._parameters.clients) + earlier

    def _measure(self, head: Message, reader: Reader) -> Bytes:
        """Answer a robust round's one query. Each further one would reveal more of the keys."""
        state, (opening, own) = self._state, self._opening_and_index(head)
        if self._parameters.mode is not Mode.ROBUST:  # [Q1]
            raise RoundError("a linear round measures nothing")
        if state.query_pin:  # [Q1]
            raise RoundError(_PINNED)
        panel = read_panel(reader, opening, own, self._proposal.committee.needed(Mode.ROBUST))
        query = Query.read(reader, self._proposal)
        self._require_held(query.listing)
        self._require_signed(query)
        squares = [self._squares(query, key, opening) for key in range(self._proposal.keys)]

        def shares_of(clients: list[int]) -> Iterator[Share]:
            return mapped(lambda client: self._share(client, own), clients, self._threads)

        value = query_value(query, squares, shares_of, opening, panel, own)
        body = masked_answer(value, SealingKey(state.key), opening, panel, own, head.digest)
        listing = query.listing.to_bytes(self._parameters)
        state.query_pin = flags(panel, len(opening.offers)) + listing
        state.phase = Phase.SELECTED
        return body

    def _add_keys(self, head: Message, reader: Reader) -> Bytes:
        """Answer with this holder's share of Σ W·s, for each key and each of its sums.

        Two different sums could be subtracted, so the holder pins the first. It serves that same
        sum to any other panel, so that the round survives a holder that fails.
        """
        state, (opening, own) = self._state, self._opening_and_index(head)
        panel = read_panel(reader, opening, own, opening.smallest_panel)
        request = SumRequest.read(reader, self._proposal)
        content, keys = digest_of("sum", request.to_bytes(self._parameters)), request.rows()
        if state.sum_pin not in (b"", content):  # [S1]
            raise RoundError(_PINNED)
        self._require_held(request.listing)
        if self._parameters.mode is Mode.ROBUST:
            self._require_measured(opening, panel, request.listing)
            self._require_hiding(keys)
            named = [(GROUP_NAMES[key], row) for key, rows in enumerate(keys) for row in rows]
        else:
            degrees = {client: state.shares[client].degree for client in request.listing.clients}
            self._require_cohort(degrees)
            named = [(LINEAR, degrees)]
        self._remember(opening, named, request.earlier)
        split = self._proposal.secrets.split
        totals = [
            shamir.combined((split(self._share(c, own)[0])[key] for c in row), row.values())
            for key, rows in enumerate(keys)
            for row in rows
        ]
        value = np.concatenate(totals)
        body = masked_answer(value, SealingKey(state.key), opening, panel, own, head.digest)
        state.sum_pin = content
        state.phase = Phase.OPEN if opening.is_for_statements else Phase.RELEASED
        return body

    def _opening_and_index(self, head: Message) -> tuple[Opening, int]:
        if (opening := self._state.opening) is None:  # [M1]
            raise RoundError("the key holder has no shares yet; hand those over first")
        _require_round(head, opening)
        return opening, opening.holders.index(self._identity.public)

    def _require_held(self, listing: Listing) -> None:
        """Check [M3]: the request is about a quorum of the uploads whose shares are here."""
        held = {client: share.commitment for client, share in self._state.shares.items()}
        if not held.keys() >= set(listing.clients) or listing != Listing.of(held, listing.clients):
            raise RoundError(
                "the request counts an upload whose share this key holder has not opened"
            )
        self._parameters.require_quorum(len(listing.clients))

    def _require_signed(self, query: Query) -> None:
        for row, client in enumerate(query.listing.clients):
            stated = projection_digest(each[:, row] for each in query.polynomials)
            if stated != self._state.shares[client].projection:  # [Q7]
                raise RoundError(f"the query does not have the u that client {client} has signed")

    def _squares(self, query: Query, key: int, opening: Opening) -> Residues:
        """Check [Q8]. A false query ends the round, so that the check cannot be tried again."""
        if (squares := checked_squares(query, key, opening, self._threads)) is None:
            self.abort()
            raise RoundError("the query's probes are not those of its seed, so the round is over")
        return squares

    def _require_cohort(self, degrees: dict[int, int]) -> None:
        counts = np.array([degrees.get(client, 0) for client in range(self._parameters.clients)])
        allow_dominance = self._proposal.require_safeguards().allow_dominance
        require_cohort(counts, self._parameters.min_clients, allow_dominance)  # [S2]

    def _topic(self, opening: Opening) -> bytes | None:
        """A sum of statements has no topic. It shows only the highest levels, and no update."""
        return None if opening.is_for_statements else self._proposal.topic

    def _remember(
        self,
        opening: Opening,
        named: list[tuple[str, dict[int, int]]],
        stated: frozenset[ServedSum],
    ) -> None:
        """Check new sums, each with its name, against the topic's earlier ones, and record them.

        This key holder may have missed some of those. But each member of the panel makes sure that
        the request states all that it knows of, and one honest member was in each earlier panel.
        """
        if (topic := self._topic(opening)) is None:
            return
        roster = self._proposal.roster
        new = {ServedSum.of(name, {roster[c]: w for c, w in row.items()}) for name, row in named}

        def check(served: list[frozenset[ServedSum]]) -> None:
            if not all(sums <= new for sums in served[self._state.remembered :]):  # [S7]
                raise RoundError(
                    "another round of this model has been summed while this one was open",
                    remedies=["start a new round"],
                )
            if not all(sums <= stated | new for sums in served):  # [S7]
                raise RoundError(
                    "the request leaves out a sum of this model that the key holder has served",
                    remedies=["start a new round"],
                )
            opening.repeat_rule.require_hiding(stated, new)

        self._memory.add(topic, new, check)

    def _require_measured(self, opening: Opening, panel: list[int], listing: Listing) -> None:
        """Check [S3]: a robust sum follows the query, with its uploads and within its panel."""
        if not self._state.query_pin:
            raise RoundError("a robust round must be measured before it releases")
        pin = Reader(self._state.query_pin, "the pin")
        measuring = read_flags(pin, len(opening.offers))
        if not set(panel) <= set(measuring) or listing != Listing.read(pin, self._parameters):
            raise RoundError("the sum has another panel or other uploads than were measured")

    def _require_hiding(self, keys: list[list[dict[int, int]]]) -> None:
        min_clients = self._parameters.min_clients
        for rows in keys:
            if len(rows) > 1 and self._parameters.reducer.name == "single":  # [S4]
                raise RoundError("the round's rule has one sum, and no buckets")
            if not all(is_even(row.values(), min_clients) for row in rows):  # [S5]
                raise RoundError(
                    f"in a sum, fewer than min_clients={min_clients} of the updates have at least "
                    "half of the largest weight"
                )

    def _pin_metrics(self, content: bytes) -> None:
        """Serve one set of metrics messages in a round, since two sums would show a difference.

        The journal's note outlasts the round, so it begins with the digest of this round's offer.
        """
        offer, stored = digest(self._state.offer), self._journal.recall(_METRICS)
        pin = self._metrics_pin if stored is None else bytes(stored.rest())
        if not pin.startswith(offer):
            self._journal.note(_METRICS, pin := offer + content)
            self._metrics_pin = pin
        if pin != offer + content:  # [N7]
            raise RoundError(_PINNED)

    def _share(self, client: int, own: int) -> Share:
        is_seed = own <= self._proposal.committee.colluding
        return expanded(self._state.shares[client].share, self._proposal.secrets, is_seed)

    def _verified(self, request: Iterable[Bytes]) -> VerifiedBody:
        """This runs outside the lock, so that a stranger's slow request cannot hold it."""
        return VerifiedBody.of(request, self._proposal.aggregator, None, *REQUESTS)

    def _signed(self, request: Message, body: Bytes) -> list[bytes]:
        frame = self._identity, Subject.ANSWER, request.round_id
        return SignedBody.of(*frame, body, answers=request.digest).messages

    def _require_key(self) -> None:
        self._settle()
        if not self._state.key:  # [R2]
            raise RoundError("the round is over, and the key holder has deleted its key")

    def _settle(self) -> None:
        """Delete the key if its deadline has passed, and save what an earlier call could not."""
        if time.time() > self._state.deadline:
            self.abort()
        self._save()

    def _save(self) -> None:
        if not self._is_saved and self._journal.is_durable:
            self._journal.save(*self._state.parts())
        self._is_saved = True


def _require_round(head: Message, opening: Opening) -> None:
    if head.round_id != opening.round_id:  # [E6]
        raise MessageError("wrong-round", "the request was made for another announcement")
