"""The aggregator's role: it opens a round, collects the uploads, and decrypts their sum."""

import threading
from collections import defaultdict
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
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.messages.proposal import (
    Proposal,
    Safeguards,
    plan_digest,
    reference_digest,
    topic_of,
)
from secagg.protocol.messages.ranges import opening_under, signed_ranges
from secagg.protocol.messages.release import signed_release
from secagg.protocol.modes import Mode
from secagg.protocol.phases import Phase, Step, after, closing_step, out_of_phase
from secagg.protocol.ranges import NORM_LEVELS, Ranges
from secagg.protocol.schemes import Scheme, scheme_of
from secagg.protocol.schemes.base import Decrypted
from secagg.protocol.sizes import ciphertext_counts, has_statements
from secagg.roles.aggregator import norms
from secagg.roles.aggregator.exchange import ClosedRound, Exchange
from secagg.roles.aggregator.metrics import MetricsCollector
from secagg.roles.aggregator.polling import Ask, hand_in
from secagg.roles.aggregator.release_draft import ReleaseDraft
from secagg.roles.aggregator.share_exchange import ShareExchange
from secagg.roles.aggregator.spool import DiskSpool, MemorySpool, loaded
from secagg.roles.aggregator.stage import Stage
from secagg.roles.journal import SealedJournal, UploadJournal
from secagg.roles.limits import Change, change_of
from secagg.roles.result import Outcome, Progress, Result, outcome_of, result_of
from secagg.wire.envelope import NOTHING, Message, Subject, messages_of
from secagg.wire.identity import Identity, own_identity, public_identities
from secagg.wire.sealing import SealingKey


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
        in_place: bool = False,
        scratch: PathLike | None = None,
    ) -> None:
        """Propose a round. `scheme` comes from `scheme_for`.

        With a `journal` that holds a round, this proposes that same round again. With `in_place`,
        the role takes the reference for its own and writes the result over it, which halves the
        memory. A round that fails may then leave it half overwritten. A long release waits in
        the folder `scratch`, or else in `spool`.
        """
        if not isinstance(label, bytes):
            raise UsageError("label must be bytes", option="label")
        self._identity = own_identity(identity)
        self.configuration, self.scheme, self.parameters = configuration, scheme, scheme.parameters
        self._threads, self._executor = thread_count(threads), executor
        self._in_place = in_place
        self._upload_journal, self._journal = journal, SealedJournal(identity, journal)
        self._sealing_key: SealingKey | None = SealingKey(self._journal.seed("sealing"))
        reference = scheme.encoding.reference
        topic = (
            topic_of(self.parameters, identity.public, reference)
            if configuration.hides
            else NOTHING
        )
        self.proposed = Proposal(  # what the message `proposal` says
            aggregator=identity.public,
            sealing_key=self._sealing.public,
            committee=committee,
            roster=public_identities(roster),
            parameters=self.parameters,
            keys=scheme.secrets.keys,
            primes=scheme.secrets.primes,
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
        self._draft = ReleaseDraft(scratch or spool, is_wanted=configuration.hides)
        self._left_out = configuration.left_out
        self._findings = Findings(np.zeros(self.parameters.clients), dict(self._left_out))
        self._lock = threading.RLock()
        self._adding = defaultdict[int, threading.Lock](threading.Lock)  # by client
        self._opening: Opening | None = None  # from `open` on
        self._statements: Stage | None = None
        self._uploads: Stage | None = None
        self._exchange: Exchange[Any] | None = None  # the one that awaits its answers
        self._decrypted: Decrypted | None = None
        self.phase = Phase.PROPOSED
        self.proposal = self.proposed.signed_by(identity)
        self.announcement = self.ranges = b""
        self.result: Result | None = None

    def open(self, offers: Iterable[Bytes]) -> None:
        """Announce the round with these offers (spec §3)."""
        with self._lock:
            step = Step.OPEN_STATEMENTS if has_statements(self.parameters) else Step.OPEN
            opened, members = after(self.phase, step), self.proposed.committee.members
            verified = sorted(map(self._offer, offers), key=lambda o: members.index(o.holder))
            try:
                opening = Opening(self.proposed, tuple(verified))
            except UsageError as error:  # [O2]
                raise RoundError(error.cause, remedies=error.remedies) from None
            self._opening = opening
            stage = self.scheme, opening, self._spool, self._upload_journal
            if step is Step.OPEN:
                self._uploads = Stage.of_uploads(*stage)
            else:
                self._statements = Stage.of_statements(*stage, self.configuration.hides)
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
            offer = Offer.verified(data, self.proposed)
            self._sealing.require_valid(offer.key)  # [O1]: no client could encrypt a share for it
        except MessageError as error:
            error.party = sender
            raise
        return offer

    def receive(self, segment: Bytes, *, sender: bytes | None = None) -> bool:
        """Take one segment of a statement or an upload. Clients do not wait for each other."""
        intake = self._open_stage().intake
        if self._statements and self._uploads and isinstance(segment, Bytes):
            round_id = Message.parse(segment, Subject.UPLOAD).round_id
            if round_id == self._statements.intake.opening.round_id:
                raise _too_late()
        arrival = intake.check(segment, sender, self._sealing)
        with self._lock:
            if self._open_stage().intake is not intake:
                raise _too_late()
            (adding := self._adding[client := arrival.upload.client]).acquire()
        try:
            return client not in self._left_out and intake.add(arrival, segment)
        finally:
            adding.release()

    def _await_additions(self) -> None:
        """Wait for the segments that are being stored. The caller's lock keeps new ones out."""
        for adding in self._adding.values():
            with adding:
                pass

    def reject(self, client: int, reason: str) -> None:
        """Close without this client, for a reason that only the driver knows of."""
        with self._lock:
            self._findings.rejected.setdefault(client, reason)

    def close(self) -> None:
        """Stop taking statements, or uploads. After a restart, replay the exchanges on record."""
        with self._lock:
            self._await_additions()
            is_stating, mode = self.phase is Phase.STATING, self.parameters.mode
            step = Step.CLOSE_STATEMENTS if is_stating else closing_step(mode)
            following, stage = after(self.phase, step), self._open_stage()
            closed = ClosedRound(
                self._identity,
                self.configuration,
                stage.scheme,
                self._sealing,
                stage.intake,
                self._findings,
                self._journal,
                self._threads,
                self._executor,
                self._in_place,
                self._draft,
            )
            senders = self._senders_at_close(stage, closed)
            if is_stating and mode is Mode.ROBUST:
                self._set_ranges(self._stated_limit(stage, senders))
                self.phase = after(following, Step.SET_RANGES)
                return
            self._exchange, self.phase = ShareExchange(closed, senders), following
            while self._exchange is not None and (answers := self._exchange.recorded()) is not None:
                self.accept(answers)

    def _stated_limit(self, stage: Stage, senders: list[int]) -> Ranges:
        """Read a robust round's statements. If too few are within the limit, the round fails."""
        words = loaded(stage.intake.stored(senders, 0))
        levels = {c: min(int(word[0]), NORM_LEVELS) for c, word in zip(senders, words, strict=True)}
        try:
            return norms.ranges_for(self.configuration, self.scheme, levels, self._findings)
        except RoundError:  # [G13]
            self.abort()
            raise

    def _senders_at_close(self, stage: Stage, closed: ClosedRound) -> list[int]:
        """Record whose statements or uploads count, or recall that after a restart."""
        complete = [c for c in stage.intake.complete() if c not in self._findings.rejected]
        self.parameters.require_quorum(len(complete), self._findings.rejected)  # [U8]
        if (senders := stage.recorded_close(self._journal)) is None:
            if self.parameters.mode is Mode.LINEAR:  # [U8]: without a cohort, the round stays open
                closed.require_cohort(complete)
            stage.record_close(self._journal, senders := complete)
        for late in set(complete) - set(senders):
            self._findings.rejected[late] = "it arrived after the round had closed"
        return senders

    @property
    def has_closed(self) -> bool:
        """Whether the journal says that an earlier process had closed what this one has open."""
        with self._lock:
            return self._open_stage().has_closed(self._journal)

    def _set_ranges(self, ranges: Ranges) -> None:
        """Delete the statements, and take uploads under these ranges."""
        assert self._opening is not None
        assert self._statements is not None
        statements, reference = self._statements.intake, self.scheme.encoding.reference
        stated = {client: statements.uploads[client].degree for client in ranges.clients}
        statements.forget()
        self.scheme = scheme_of(self.parameters, reference, self.configuration.hides, ranges)
        opening, journal = opening_under(ranges, self._opening), self._upload_journal
        self._uploads = Stage.of_uploads(self.scheme, opening, self._spool, journal, stated)
        self.ranges, self._exchange = signed_ranges(ranges, self._identity, self._opening), None

    @property
    def panel(self) -> list[bytes]:
        with self._lock:
            return list(self._pending("name a panel").panel)

    def request(self, holder: bytes) -> Iterator[bytes]:
        with self._lock:
            return self._pending("make a request", [holder]).request(holder)

    def accept(self, answers: Mapping[bytes, Iterable[Bytes]]) -> None:
        """Take the panel's answers, and go on to the next exchange, the ranges or the release."""
        with self._lock:
            exchange = self._pending("take an answer", answers)
            answered = after(self.phase, exchange.step)
            messages = {holder: list(messages_of(each)) for holder, each in answers.items()}
            parts = exchange.read(messages)
            exchange.record(messages)
            try:
                following = exchange.follow(parts)
            except StorageError:  # a disk can be mended, and the same answers given again
                if self._in_place and exchange.step is Step.RELEASE:  # but not to half a reference
                    self.abort()
                raise
            except Exception as error:
                # So can an executor or a root update, while no key holder has been given a query.
                if exchange.step is not Step.SHARE or isinstance(error, RoundError):
                    self.abort()
                raise
            if isinstance(following, Decrypted):
                self._conclude(following)
                self.phase = answered
                self._findings.warn_if_coarse()
            elif isinstance(following, Ranges):
                self._set_ranges(following)
                self.phase = answered
            else:
                self._exchange = following
                if following.step is not exchange.step:
                    self.phase = answered

    def settle(self, asks: Mapping[bytes, Ask]) -> bytes:
        """Close any statements, run their exchanges with these key holders, and return `ranges`."""
        if self.phase is Phase.STATING:
            self.close()
        while self.phase is Phase.RANGING:
            self._poll(asks)
        if self._uploads is None:
            raise out_of_phase(Step.SET_RANGES, self.phase)
        return self.ranges

    def finish(self, asks: Mapping[bytes, Ask]) -> Result:
        """Close the round if it is open, and run each exchange with these key holders."""
        self.require_settled()
        if self.phase is Phase.OPEN:
            self.close()
        while self.result is None:
            self._poll(asks)
        return self.result

    def require_settled(self) -> None:
        if self.phase in (Phase.STATING, Phase.RANGING):
            raise RoundError(
                "the round has no uploads, since it sets its own ranges and has not done so yet",
                remedies=[
                    "first receive each Client.statement(), and call Aggregator.settle()",
                    f"give every party a {{{self.parameters.mode.limit_option}}}",
                ],
            )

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

    def _conclude(self, decrypted: Decrypted) -> None:
        self._decrypted = decrypted
        size = sum(stage.intake.uploads[self.senders[0]].size for stage in self._stages)
        privacy = self.configuration.privacy
        epsilon = privacy.epsilon() if privacy else None
        values, error_bound = decrypted.values, decrypted.error_bound
        self.result = result_of(values, error_bound, self._findings, size, epsilon)
        self._forget()

    def release(self) -> Iterator[bytes]:
        """Sign what the clients verify and compute the result from, one message at a time."""
        if self._decrypted is None or self._opening is None:
            raise RoundError(f"there is no release in the phase '{self.phase}'")
        return signed_release(
            self._identity, self._opening.round_id, self.ranges, self._draft.parts()
        )

    @property
    def change(self) -> Change | None:
        """How far a result `in_place` has moved the parameters from the reference."""
        if self._decrypted is None or not self._in_place or self.scheme.encoding.reference is None:
            return None
        return change_of(self.parameters, self._decrypted.moves)

    def abort(self) -> None:
        with self._lock:
            self._await_additions()
            self.phase = after(self.phase, Step.FAIL)
            self._forget()
            if self._decrypted is None:
                self._draft.clear()

    def _forget(self) -> None:
        """Delete the uploads and the round's secrets."""
        for stage in self._stages:
            stage.intake.forget()
        self._spool.clear()
        self._sealing_key = self._exchange = None

    def metrics_collector(self) -> MetricsCollector:
        """Return the way to this round's metrics. Ask for it before the round has ended."""
        if self._opening is None or self._sealing_key is None:
            raise out_of_phase("take metrics", self.phase)
        return MetricsCollector(self._identity, self._opening, self._sealing_key)

    def attested(self, attestations: Mapping[bytes, bytes]) -> AttestedCohort:
        """Combine what `KeyHolderRole.attest` has returned, by key holder, for the record."""
        return AttestedCohort.gathered(self.proposal, attestations)

    @property
    def senders(self) -> list[int]:
        with self._lock:
            return self._uploads.intake.complete() if self._uploads else []

    @property
    def uploads(self) -> dict[int, Progress]:
        """This takes no lock, so that it answers while the round computes."""
        return self._uploads.intake.progress() if self._uploads else {}

    @property
    def statements(self) -> dict[int, Progress]:
        """As `uploads`, for the clients' statements."""
        return self._statements.intake.progress() if self._statements else {}

    @property
    def awaited(self) -> list[int]:
        """The clients whose statement, or else whose upload, the round would still take."""
        if self.phase not in (Phase.STATING, Phase.OPEN):
            return []
        intake = self._stages[-1].intake
        allowed = range(self.parameters.clients) if intake.stated is None else intake.stated
        done = {client for client, progress in intake.progress().items() if progress.complete}
        return [c for c in allowed if c not in done and c not in self._findings.rejected]

    @property
    def rejected(self) -> dict[int, str]:
        return dict(self._findings.rejected)

    @property
    def too_near(self) -> RoundError | None:
        """What a round in one process must raise, unless its updates are in fact equal."""
        return self._findings.too_near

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

    @property
    def _stages(self) -> list[Stage]:
        return [stage for stage in (self._statements, self._uploads) if stage]

    def _open_stage(self) -> Stage:
        after(self.phase, Step.UPLOAD)  # [U1]
        return self._stages[-1]

    def _pending(self, action: str, holders: Iterable[bytes] = ()) -> Exchange[Any]:
        """Return the exchange that awaits its answers. The `holders` must be in its panel."""
        if self._exchange is None:
            raise out_of_phase(action, self.phase)
        for holder in holders:
            if holder not in self._exchange.panel:
                cause = f"{holder.hex()[:8]} is not in the `panel` of this request"
                raise UsageError(cause, party=holder)
        return self._exchange


def _too_late() -> RoundError:
    cause = "the round has set its ranges, and takes no more statements"
    return RoundError(cause, remedies=["wait for the next round"])  # [G3]
