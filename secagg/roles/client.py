"""`Client`: a site's side of one round."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from secagg._util.binary import Bytes, pack, raw
from secagg._util.checks import whole
from secagg._util.pool import mapped, thread_count
from secagg.ckks.engines import engine_class
from secagg.errors import MessageError, MismatchError, UsageError
from secagg.roles.intake import UPLOAD_FIELDS
from secagg.roles.job import agreed_scheme
from secagg.roles.scheme import Encrypt, Segment
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, boxed, plain
from secagg.wire.envelope import Series, Subject, signed
from secagg.wire.identity import Identity, own_identity, public_identity
from secagg.wire.release import Release
from secagg.wire.sealing import SealingKey, masked
from secagg.wire.terms import Announcement, plan_digest


class Client:
    """Check a round's announcement, encrypt an update for it, and check its result.

    The announcement must be signed by `key_holder`, proposed by `aggregator` if that is given, and
    promise a cohort of `min_clients` or more. `reference` and `plan` must be the round's.
    """

    def __init__(
        self,
        identity: Identity,
        announcement: Bytes,
        *,
        key_holder: bytes,
        aggregator: bytes | None = None,
        reference: Any = None,
        plan: bytes | None = None,
        min_clients: int = 2,
        engine: str = "seal",
        threads: int | None = None,
    ) -> None:
        self._identity, self._threads = own_identity(identity), thread_count(threads)
        self._engine = engine_class(engine)
        if aggregator is not None:
            public_identity("aggregator", aggregator)
        self._round = Announcement.open(
            announcement, public_identity("key_holder", key_holder), aggregator
        )
        proposal = self._round.proposal
        if identity.public not in proposal.members:
            raise MessageError("stranger", f"{identity!r} is not on this round's roster")
        proposal.require_min_clients(min_clients)
        if proposal.plan != plan_digest(plan):
            raise MismatchError(
                "the round pins another plan, or none; "
                "pass plan= with the digest of the round's plan"
            )
        self._scheme = agreed_scheme(proposal, reference)
        self._largest_change = 0.0

    @property
    def layout(self) -> Layout:
        return self._scheme.terms.layout

    @property
    def label(self) -> bytes:
        """Whatever the aggregator bound to the round, such as its number."""
        return self._round.proposal.label

    def upload(
        self, update: Any, *, degree: int | None = None, clip: bool = False, attempt: int = 0
    ) -> Iterator[bytes]:
        """Check the whole update now, and then encrypt it segment by segment.

        Pass `degree` if the round lets clients state theirs. `clip` cuts what is beyond the round's
        range in place of raising. A higher `attempt` replaces an upload that was left unfinished.
        """
        degree, attempt = self._degree(degree), whole("attempt", attempt, 0, 2**32 - 1)
        flat = plain(update, "the update")
        flat.conform(self.layout, "the update", "dtype")
        encrypt, self._largest_change = self._scheme.prepare(flat, degree, clip, self._threads)
        return self._sealed(encrypt, degree, attempt)

    def _degree(self, degree: int | None) -> int:
        terms, member = self._scheme.terms, self._round.proposal.members[self._identity.public]
        allowed = terms.degrees[member]
        if terms.declared:
            return whole("degree, the sample count,", degree, 1, allowed)
        if degree not in (None, allowed):
            raise UsageError(
                f"this round fixes the client's degree at {allowed}; leave out degree="
            )
        return allowed

    def _sealed(self, encrypt: Encrypt, degree: int, attempt: int) -> Iterator[bytes]:
        identity, round_id, sealing = (
            self._identity,
            self._round.round_id,
            SealingKey(os.urandom(32)),
        )
        key = sealing.agree(self._round.proposal.sealing_key, round_id, identity.public)
        ciphertexts = sum(segment.count for segment in self._scheme.segments)
        engine = self._engine(self._round.key, self._threads, ciphertexts)
        fields = pack(UPLOAD_FIELDS, degree, attempt)

        def message(segment: Segment) -> bytes:
            sealed = raw(masked(key, segment.index, raw(encrypt(segment, engine))))
            place: dict[str, Any] = {"series": sealing.public, "index": segment.index}
            return signed(identity, Subject.UPLOAD, round_id, fields, sealed, **place)

        return mapped(message, self._scheme.segments, self._threads)

    def result(self, release: Iterable[Bytes]) -> Weights:
        """The round's result, from `Aggregator.release()`, if the key holder signed it."""
        key_holder, round_id = self._round.proposal.key_holder, self._round.round_id
        series = Series(release, key_holder, round_id, Subject.RELEASE)
        return boxed(Release.read(series, self._scheme.result_layout).values)
