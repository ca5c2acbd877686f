"""The key holder's side: it makes the round's key, and decrypts one result with it."""

from collections.abc import Iterable, Iterator
from typing import Any

from secagg._util.binary import Bytes
from secagg.ckks.keys import SecretKey
from secagg.errors import MessageError, RoundError
from secagg.protocol.charter import Charter
from secagg.protocol.committee import only_with_committee
from secagg.protocol.interface import KeyHolderSide, Proposed
from secagg.protocol.journal import Saved, Vault
from secagg.protocol.phases import Phase, Step, after
from secagg.protocol.v1.messages import ENVELOPE, Announcement, Proposal
from secagg.protocol.v1.robust.query import read_query_head
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.scheme import Scheme, Sums, WrongSumError
from secagg.protocol.v1.schemes import scheme_of
from secagg.protocol.v1.state import REQUESTS, State
from secagg.weights.flat import Flat
from secagg.wire.envelope import Message, Series, Subject
from secagg.wire.identity import Identity


class Invited(Proposed):
    charter: Charter

    def __init__(self, proposal: Bytes, key_holder: bytes, aggregator: bytes) -> None:
        verified = Proposal.verified(proposal, aggregator)
        if verified.key_holder != key_holder:
            raise MessageError("stranger", "the proposal is for another key holder")
        self.charter = verified.charter
        self.proposal = bytes(proposal)

    def accept(
        self,
        identity: Identity,
        reference: Any,
        threads: int,
        lifetime: float | None,
        vault: Vault,
        saved: Saved | None,
    ) -> "Holding":
        if lifetime is not None:
            raise only_with_committee("lifetime")
        scheme = scheme_of(self.charter.terms, self.charter.encoding(reference))
        if saved is not None:
            state = State.read(saved, scheme)
        else:
            key = SecretKey.generate()
            announcement = Announcement.signed_by(identity, self.proposal, key.make_public())
            state = State(announcement, key=key)
            vault.save(self.proposal, state.parts)
        return Holding(identity, self, scheme, threads, vault, state)


class Holding(KeyHolderSide[Series]):
    def __init__(
        self,
        identity: Identity,
        invited: Invited,
        scheme: Scheme,
        threads: int,
        vault: Vault,
        state: State,
    ) -> None:
        """`state` is saved already."""
        self._identity = identity
        self._invited = invited
        self._scheme = scheme
        self._threads = threads
        self._vault = vault
        self._state = state
        self._round_id = ENVELOPE.parse(state.announcement, Subject.ANNOUNCEMENT).digest
        self._saved_at = self._progress

    @property
    def offer(self) -> bytes:
        return self._state.announcement

    @property
    def phase(self) -> Phase:
        return self._state.phase

    @property
    def reference(self) -> Flat | None:
        return self._scheme.encoding.reference

    @property
    def result(self) -> Flat | None:
        release = self._state.release
        return None if release is None else release.values

    def verify(self, request: Iterable[Bytes]) -> Series:
        aggregator = self._invited.charter.aggregator
        return Series(ENVELOPE, request, aggregator, self._round_id, *REQUESTS)

    def answer(self, series: Series) -> Iterator[bytes]:
        if self._answer_to(series.head.digest) is None:
            if (key := self._state.key) is None:
                raise RoundError(f"the round is {self.phase}, and its key is deleted")
            step = self._measure if series.head.subject is Subject.QUERY else self._decrypt
            step(series, key)
        return self.stored_answer(series.head.digest) or iter(())

    def stored_answer(self, request_id: bytes) -> Iterator[bytes] | None:
        self._save()  # an answer leaves only once it is recorded
        return self._answer_to(request_id)

    def abort(self) -> None:
        self._end(after(self.phase, Step.FAIL))
        self._save()

    @property
    def _progress(self) -> tuple[Phase, int]:
        """Each change of the state changes this too."""
        return self._state.phase, len(self._state.asked)

    def _save(self) -> None:
        if self._saved_at != self._progress:
            self._vault.save(self._invited.proposal, self._state.parts)
            self._saved_at = self._progress

    def _end(self, phase: Phase) -> None:
        self._state.phase = phase
        self._state.key = self._state.verdict = None

    def _after(self, step: Step) -> Phase:
        """The key holder learns of the close from the first request."""
        phase = self.phase
        if phase is Phase.OPEN:
            phase = after(phase, self._scheme.terms.mode.closing)
        return after(phase, step)

    def _answer_to(self, request_id: bytes) -> Iterator[bytes] | None:
        state = self._state
        if state.told and request_id == state.asked[Subject.QUERY]:
            return iter([state.told])
        if state.release and request_id == state.asked[Subject.SUM]:
            return state.release.messages(ENVELOPE, self._identity, self._round_id, request_id)
        return None

    def _commit_to(self, head: Message) -> None:
        """From the first decryption on, only this cohort may be tried again.

        Parts of two cohorts' sums would show their difference, even if neither were finished.
        """
        if self._state.asked.setdefault(head.subject, head.digest) != head.digest:
            raise RoundError("the key holder has begun another request, and serves only that one")
        self._save()

    def _measure(self, series: Series, key: SecretKey) -> None:
        terms, geometry = self._scheme.terms, self._scheme.geometry()
        measured = self._after(Step.MEASURE)
        clients = read_query_head(series.head.reader(), terms.clients)
        terms.require_quorum(len(clients))
        self._commit_to(series.head)
        verdict = Verdict.reach(geometry, clients, series, key, self._threads)
        frame = self._identity, Subject.VERDICT, self._round_id
        body = verdict.blurred(geometry).to_bytes()
        self._state.told = ENVELOPE.signed(*frame, body, series=series.head.digest)
        self._state.phase = measured
        self._state.verdict = verdict
        if len(verdict.valid) < terms.quorum:
            self.abort()

    def _decrypt(self, series: Series, key: SecretKey) -> None:
        decrypt = self._scheme.approve(series.head.reader(), self._state.verdict)
        released = self._after(Step.RELEASE)
        self._commit_to(series.head)
        try:
            self._state.release = decrypt(Sums(series, key, self._threads))
        except WrongSumError:
            self.abort()
            raise
        self._end(released)
