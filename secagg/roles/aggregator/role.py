"""The aggregator's role: it opens a round, collects the uploads, and decrypts their sum."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from secagg._util.binary import Bytes
from secagg._util.files import PathLike
from secagg._util.pool import thread_count
from secagg.errors import MessageError, RoundError, SecAggError, StorageError, UsageError
from secagg.protocol.choice import Findings
from secagg.protocol.committee import Committee
from secagg.protocol.configuration import Configuration
from secagg.protocol.messages.announcement import Announcement, Offer, Opening, description_of
from secagg.protocol.messages.attestation import AttestedCohort
from secagg.protocol.messages.framing import digest_of, flags, read_flags
from secagg.protocol.messages.proposal import (
    Proposal,
    Safeguards,
    plan_digest,
    reference_digest,
    topic_of,
)
from secagg.protocol.messages.release import Release
from secagg.protocol.modes import Mode
from secagg.protocol.phases import Phase, Step, after, closing_step, out_of_phase
from secagg.protocol.schemes import Scheme
from secagg.protocol.sizes import ciphertext_counts
from secagg.roles.aggregator.exchange import ClosedRound, Exchange
from secagg.roles.aggregator.intake import Intake
from secagg.roles.aggregator.metrics import MetricsCollector
from secagg.roles.aggregator.polling import Ask, hand_in
from secagg.roles.aggregator.share_exchange import ShareExchange
from secagg.roles.aggregator.spool import DiskSpool, MemorySpool
from secagg.roles.journal import SealedJournal, UploadJournal
from secagg.roles.result import Outcome, Progress, Result, outcome_of, result_of
from secagg.wire.envelope import NOTHING, Message, Subject, messages_of
from secagg.wire.identity import Identity, own_identity, public_identities
from secagg.wire.sealing import SealingKey

_CLOSED = "open/closed"  # the stored name of the uploads that the round has closed with


class AggregatorRole:
    """The aggregator of one round. `secagg.Aggregator` documents the members that it shares."""

    def __init__(
        self,
        identity: Identity,
        configuration: Configuration,
        scheme: Scheme,
        committee: Committee,
        roster: Iterable[bytes],
        *,
        plan: bytes | None = None,
        label: bytes = b"",
        threads: int | None = None,
        spool: PathLike | None = None,
        executor: Executor | None = None,
        journal: UploadJournal | None = None,
    ) -> None:
        """Propose a round. `scheme` comes from `scheme_for`.

        With a `journal` that holds a round, this proposes that same round again.
        """
        if not isinstance(label, bytes):
            raise UsageError("label must be bytes", option="label")
        self._identity = own_identity(identity)
        self.configuration, self.scheme, self.parameters = configuration, scheme, scheme.parameters
        self._threads, self._executor = thread_count(threads), executor
        self._upload_journal, self._journal = journal, SealedJournal(identity, journal)
        self._sealing_key: SealingKey | None = SealingKey(self._journal.seed("sealing"))
        reference = scheme.encoding.reference
        topic = (
            topic_of(self.parameters, identity.public, reference)
            if configuration.hides
            else NOTHING
        )
        self._proposal = Proposal(
            aggregator=identity.public,
            sealing_key=self._sealing.public,
            committee=committee,
            roster=public_identities(roster),
            parameters=self.parameters,
            keys=scheme.secrets.keys,
            label=label,
            reference=reference_digest(reference, self.parameters.layout),
            plan=plan_digest(plan),
            description=digest_of("model", description_of(self.parameters)),
            safeguards=Safeguards(
                topic,
                configuration.allow_dominance,
                frozenset(configuration.may_reveal),
                ciphertext_counts(self.parameters),
            ),
        )
        self._spool = MemorySpool() if spool is None else DiskSpool(spool)
        self._left_out = configuration.left_out
        self._findings = Findings(np.zeros(self.parameters.clients), dict(self._left_out))
        self._lock = threading.RLock()
        self._intake: Intake | None = None  # from `open` on
        self._exchange: Exchange[Any] | None = None  # the one that awaits its answers
        self._release: list[bytes] = []
        self.phase = Phase.PROPOSED
        self.proposal = self._proposal.signed_by(identity)
        self.announcement = b""
        self.result: Result | None = None

    def open(self, offers: Iterable[Bytes]) -> None:
        """Announce the round with these offers (spec §3)."""
        with self._lock:
            opened, members = after(self.phase, Step.OPEN), self._proposal.committee.members
            verified = sorted(map(self._offer, offers), key=lambda o: members.index(o.holder))
            try:
                opening = Opening(self._proposal, tuple(verified))
            except UsageError as error:  # [O2]
                raise RoundError(error.cause, remedies=error.remedies) from None
            sizes = self.scheme.sizes(len(verified), opening.colluding)
            self._intake = Intake(opening, sizes, self._spool, self._upload_journal)
            self.announcement = Announcement.signed_by(self._identity, opening, self.parameters)
            self.phase = opened

    def reopen(self, announcement: Bytes) -> None:
        """Open the round with the offers in the announcement that an earlier process made."""
        earlier = Announcement.verified(announcement, self._identity.public)
        earlier.proposal.require_safeguards()
        self.open(offer.message for offer in earlier.opening.offers)

    def _offer(self, data: Bytes) -> Offer:
        sender = Message.parse(data, Subject.OFFER).sender
        try:
            offer = Offer.verified(data, self._proposal)
            self._sealing.require_valid(offer.key)  # [O1]: no client could encrypt a share for it
        except MessageError as error:
            error.party = sender
            raise
        return offer

    def receive(self, segment: Bytes, *, sender: bytes | None = None) -> bool:
        """Take one segment. The costly checks run outside the lock."""
        arrival = self._open_intake().check(segment, sender, self._sealing)
        with self._lock:
            intake = self._open_intake()
            return arrival.upload.client not in self._left_out and intake.add(arrival, segment)

    def close(self) -> None:
        """Stop taking uploads. After a restart, also replay the exchanges that are on record."""
        with self._lock:
            following = after(self.phase, closing_step(self.parameters.mode))
            self.parameters.require_quorum(len(self.senders))  # [U8]
            closed = ClosedRound(
                self._identity,
                self.configuration,
                self.scheme,
                self._sealing,
                self._open_intake(),
                self._findings,
                self._journal,
                self._threads,
                self._executor,
            )
            self._exchange = ShareExchange(closed, self._senders_at_close(closed))
            self.phase = following
            while self._exchange is not None and (answers := self._exchange.recorded()) is not None:
                self.accept(answers)

    def _senders_at_close(self, closed: ClosedRound) -> list[int]:
        """Record which uploads count, or recall that after a restart.

        A round closes only once, because its probe directions are drawn for those uploads.
        """
        complete, round_id, clients = self.senders, closed.opening.round_id, self.parameters.clients
        if (reader := self._journal.recall(_CLOSED)) is None:
            if self.parameters.mode is Mode.LINEAR:  # [U8]: without a cohort, the round stays open
                closed.require_cohort(complete)
            self._journal.note(_CLOSED, round_id + flags(complete, clients))
            return complete
        if reader.take(32) != round_id:
            raise StorageError(
                "the aggregator's journal holds another round; empty it between rounds"
            )
        senders = read_flags(reader, clients)
        reader.end()
        if len(senders) < self.parameters.quorum:
            raise reader.malformed("it has too few senders")
        if missing := set(senders) - set(complete):
            raise RoundError(
                f"the round closed with client {min(missing)}'s upload, which is not here",
                remedies=["replay every journaled segment first", "start a new round"],
            )
        for late in set(complete) - set(senders):
            self._findings.rejected[late] = "it arrived after the round had closed"
        return senders

    @property
    def panel(self) -> list[bytes]:
        with self._lock:
            return list(self._pending("name a panel").panel)

    def request(self, holder: bytes) -> Iterator[bytes]:
        with self._lock:
            return self._pending("make a request", [holder]).request(holder)

    def accept(self, answers: Mapping[bytes, Iterable[Bytes]]) -> None:
        """Take the panel's answers, and go on to the next exchange or to the release."""
        with self._lock:
            exchange = self._pending("take an answer", answers)
            answered = after(self.phase, exchange.step)
            messages = {holder: list(messages_of(each)) for holder, each in answers.items()}
            parts = exchange.read(messages)
            exchange.record(messages)
            try:
                following = exchange.follow(parts)
            except StorageError:  # a disk can be mended, and the same answers given again
                raise
            except Exception as error:
                # So can an executor or a root update, while no key holder has been given a query.
                if exchange.step is not Step.SHARE or isinstance(error, RoundError):
                    self.abort()
                raise
            if isinstance(following, Release):
                self._conclude(following)
                self.phase = answered
                self._findings.warn_if_coarse()
            else:
                self._exchange = following
                if following.step is not exchange.step:
                    self.phase = answered

    def finish(self, asks: Mapping[bytes, Ask]) -> Result:
        """Close the round if it is open, and run each exchange with these key holders."""
        if self.phase is Phase.OPEN:
            self.close()
        while self.result is None:
            self._poll(asks)
        return self.result

    def _poll(self, asks: Mapping[bytes, Ask]) -> None:
        """Run one exchange. If the round cannot go on, the error has each key holder's reason."""
        answers: dict[bytes, list[Bytes]] = {}
        faults: dict[bytes, Exception] = {}
        for holder in filter(asks.__contains__, self.panel):
            messages = self.request(holder)  # a fault in this call is the aggregator's own
            try:
                answers[holder] = list(asks[holder](messages))
            except (SecAggError, OSError, EOFError) as error:
                faults[holder] = error
        hand_in(answers, faults, self.accept)

    def _conclude(self, release: Release) -> None:
        assert self._intake is not None
        self._release = release.signed_by(self._identity, self._intake.opening.round_id)
        self.scheme.encoding.note_noise(release.values, release.error_bound)
        size, privacy = self._intake.uploads[self.senders[0]].size, self.configuration.privacy
        epsilon = privacy.epsilon() if privacy else None
        self.result = result_of(release.values, release.error_bound, self._findings, size, epsilon)
        self._forget()

    def release(self) -> list[bytes]:
        if self.result is None:
            raise RoundError(f"there is no release in the phase '{self.phase}'")
        return list(self._release)

    def abort(self) -> None:
        with self._lock:
            self.phase = after(self.phase, Step.FAIL)
            self._forget()

    def _forget(self) -> None:
        """Delete the uploads and the round's secrets."""
        self._spool.clear()
        self._sealing_key = self._exchange = None
        if self._intake is not None:
            self._intake.forget()

    def metrics_collector(self) -> MetricsCollector:
        """Return the way to this round's metrics. Ask for it while the round is open."""
        return MetricsCollector(self._identity, self._open_intake().opening, self._sealing)

    def attested(self, attestations: Mapping[bytes, bytes]) -> AttestedCohort:
        """Combine what `KeyHolderRole.attest` has returned, by key holder, for the record."""
        return AttestedCohort.gathered(self.proposal, attestations)

    @property
    def senders(self) -> list[int]:
        with self._lock:
            return self._intake.complete() if self._intake else []

    @property
    def uploads(self) -> dict[int, Progress]:
        """This takes no lock, so that it answers while the round computes."""
        if (intake := self._intake) is None:
            return {}
        return {
            client: Progress(upload.attempt, len(upload.received), intake.segments, upload.series)
            for client, upload in sorted(intake.uploads.copy().items())
        }

    @property
    def rejected(self) -> dict[int, str]:
        return dict(self._findings.rejected)

    @property
    def excluded(self) -> dict[bytes, str]:
        """The key holders that the round has done without although they answered, and why."""
        return dict(self._findings.excluded)

    @property
    def outcomes(self) -> list[Outcome]:
        with self._lock:
            senders, result = set(self.senders), self.result
            return [
                outcome_of(
                    rejected=client in self._findings.rejected,
                    sent=client in senders,
                    coefficient=None if result is None else result.coefficients[client],
                )
                for client in range(self.parameters.clients)
            ]

    @property
    def _sealing(self) -> SealingKey:
        if (key := self._sealing_key) is None:
            raise MessageError("wrong-round", "the round is over")
        return key

    def _open_intake(self) -> Intake:
        after(self.phase, Step.UPLOAD)  # [U1]
        assert self._intake is not None
        return self._intake

    def _pending(self, action: str, holders: Iterable[bytes] = ()) -> Exchange[Any]:
        """Return the exchange that awaits its answers. The `holders` must be in its panel."""
        if self._exchange is None:
            raise out_of_phase(action, self.phase)
        for holder in holders:
            if holder not in self._exchange.panel:
                cause = f"{holder.hex()[:8]} is not in the `panel` of this request"
                raise UsageError(cause, party=holder)
        return self._exchange
