"""`KeyHolder`: the party that makes a round's key and decrypts one result with it."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.pool import thread_count
from secagg.ckks.keys import SecretKey
from secagg.errors import MessageError, RoundError
from secagg.roles import measuring, opening
from secagg.roles.choice import require_quorum
from secagg.roles.job import agreed_scheme
from secagg.roles.measuring import Verdict
from secagg.roles.phases import Phase, Step, after
from secagg.roles.robust import RobustScheme
from secagg.wire.envelope import Message, Series, Subject, signed
from secagg.wire.identity import Identity, own_identity, public_identity
from secagg.wire.release import Release
from secagg.wire.terms import Announcement, Proposal


class KeyHolder:
    """Accept a proposal, announce it with a fresh key, and answer the aggregator's requests.

    The proposal must come from `aggregator`, seat nobody outside `roster`, and promise a cohort of
    `min_clients` or more. `reference` must be the round's reference.
    """

    def __init__(
        self,
        identity: Identity,
        proposal: Bytes,
        *,
        aggregator: bytes,
        roster: Iterable[bytes],
        reference: Any = None,
        min_clients: int = 2,
        threads: int | None = None,
    ) -> None:
        self._identity, self._threads = own_identity(identity), thread_count(threads)
        self._proposal = Proposal.open(proposal, public_identity("aggregator", aggregator))
        if self._proposal.key_holder != identity.public:
            raise MessageError("stranger", "the proposal is for another key holder")
        known = {public_identity("a roster member", member) for member in roster}
        if strangers := self._proposal.members.keys() - known:
            raise MessageError(
                "policy", f"the proposal seats {min(strangers).hex()[:8]}, who is not on the roster"
            )
        self._proposal.require_min_clients(min_clients)
        self._scheme = agreed_scheme(self._proposal, reference)
        self._phase, self._lock = Phase.OPEN, threading.RLock()
        self._key: SecretKey | None = None
        self._verdict: Verdict | None = None
        self._asked: dict[Subject, bytes] = {}  # the digest of the one request of each kind
        self._told = b""  # the answer to the query
        self._release: Release | None = None
        self.announcement = self._announce(proposal)
        self._round_id = Message.parse(self.announcement, Subject.ANNOUNCEMENT).digest

    @property
    def phase(self) -> Phase:
        return self._phase

    def answer(self, request: Iterable[Bytes]) -> Iterator[bytes]:
        """Answer the messages of `Aggregator.request()`. A repeat gets the stored answer."""
        aggregator = self._proposal.aggregator
        series = Series(request, aggregator, self._round_id, Subject.QUERY, Subject.SUM)
        with self._lock:
            if self._stored(series.head.digest) is None:
                if self._key is None:
                    raise RoundError(f"the round is {self._phase}, and its key is deleted")
                step = self._measure if series.head.subject is Subject.QUERY else self._decrypt
                step(series, self._key)
            return self._recorded(series.head.digest) or iter(())

    def abort(self) -> None:
        """Delete the key. Unless the round has released, it never will."""
        with self._lock:
            self._phase = after(self._phase, Step.FAIL)
            self._key = self._verdict = None
            self._record()

    def _announce(self, proposal: Bytes) -> bytes:
        self._key = SecretKey.generate()
        return Announcement.signed_by(self._identity, proposal, self._key.make_public())

    def _record(self) -> None:
        """Called before each decryption and each answer. A service stores its state here."""

    def _stored(self, digest: bytes) -> Iterator[bytes] | None:
        if self._told and digest == self._asked[Subject.QUERY]:
            return iter([self._told])
        if self._release and digest == self._asked[Subject.SUM]:
            return self._release.messages(self._identity, self._round_id, digest)
        return None

    def _recorded(self, digest: bytes) -> Iterator[bytes] | None:
        """The stored answer to a request, which leaves only once it is recorded."""
        with self._lock:
            self._record()
            return self._stored(digest)

    def _commit_to(self, head: Message) -> None:
        """From the first decryption on, only this cohort may be tried again. Parts of two
        cohorts' sums would show their difference, even if neither were finished."""
        if self._asked.setdefault(head.subject, head.digest) != head.digest:
            raise RoundError("the key holder has begun another request, and serves only that one")
        self._record()

    def _measure(self, series: Series, key: SecretKey) -> None:
        scheme = self._scheme
        if not isinstance(scheme, RobustScheme):
            raise RoundError("a plain round measures nothing")
        measured = after(after(self._phase, Step.CLOSE_ROBUST), Step.MEASURE)
        clients = measuring.read_query_head(series.head.reader(), len(scheme.terms.degrees))
        require_quorum(scheme.terms, len(clients))
        self._commit_to(series.head)
        verdict = Verdict.reach(scheme, clients, series, key, self._threads)
        body = verdict.blurred(scheme).to_bytes()
        frame = self._identity, Subject.VERDICT, self._round_id
        self._told = signed(*frame, body, series=series.head.digest)
        self._phase, self._verdict = measured, verdict
        if len(verdict.valid) < scheme.terms.quorum:
            self.abort()

    def _decrypt(self, series: Series, key: SecretKey) -> None:
        scheme, head, verdict = self._scheme, series.head, self._verdict
        if not isinstance(scheme, RobustScheme):
            released = after(after(self._phase, Step.CLOSE_PLAIN), Step.RELEASE)
            degrees = opening.read_degrees(head.reader(), scheme.terms)
            self._commit_to(head)
            release = opening.open_plain(series, key, scheme, degrees, self._threads)
        elif verdict is None:
            raise RoundError("a robust round must be measured before it releases")
        else:
            released = after(self._phase, Step.RELEASE)
            selections = opening.read_selections(head.reader(), scheme, verdict)
            self._commit_to(head)
            try:
                release = opening.open_robust(
                    series, key, scheme, verdict, selections, self._threads
                )
            except opening.WrongSumError:
                self.abort()
                raise
        self._phase, self._release, self._key, self._verdict = released, release, None, None
