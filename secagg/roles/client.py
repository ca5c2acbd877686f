"""The client's role: it checks a round, encrypts one update, and reads the result (spec §3 to §5).

Each upload is encrypted under a fresh key of its own, which the client shares among the key holders
and then forgets.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from secagg._util.binary import Bytes, raw
from secagg._util.checks import whole
from secagg._util.pool import mapped, thread_count
from secagg.encoding.base import Block, Checked
from secagg.encoding.blur import Blur
from secagg.encoding.private import PrivateEncoding
from secagg.errors import MessageError, UsageError
from secagg.protocol import agreement
from secagg.protocol.committee import Committee
from secagg.protocol.configuration import Configuration
from secagg.protocol.messages import shares
from secagg.protocol.messages.announcement import Announcement
from secagg.protocol.messages.framing import UPLOAD_FIELDS, UPLOAD_PURPOSE, digest_of
from secagg.protocol.messages.metrics import MetricsMessage
from secagg.protocol.messages.proposal import reference_digest
from secagg.protocol.messages.release import Release
from secagg.protocol.metrics import usable
from secagg.protocol.parameters import MAX_DEGREE
from secagg.protocol.privacy import no_metrics
from secagg.protocol.projections import projection_digest
from secagg.protocol.schemes import scheme_of
from secagg.ring.params import MODULI, Words
from secagg.roles.journal import Journal, Ledger, SealedJournal
from secagg.weights.dtypes import DType
from secagg.weights.flat import Flat
from secagg.weights.layout import unlike
from secagg.weights.weights import Weights, as_weights, flat_of, weights_over
from secagg.wire.envelope import Message, Subject, signed
from secagg.wire.identity import Identity, own_identity
from secagg.wire.sealing import SealingKey, apply_seal


class ClientRole:
    """One client in one round. The constructor raises unless the client should join."""

    def __init__(
        self,
        identity: Identity,
        announcement: Announcement,
        configuration: Configuration,
        committee: Committee,
        *,
        reference: Any = None,
        plan: bytes | None = None,
        label: bytes | None = None,
        threads: int | None = None,
        journal: Journal | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        """With a `journal`, the client joins only one announcement under each `label`, ever. With
        a `ledger`, it keeps to a privacy budget."""
        self._identity, self._threads = own_identity(identity), thread_count(threads)
        self.announcement, self.configuration = announcement, configuration
        self.parameters = parameters = announcement.parameters
        proposal, layout = announcement.proposal, parameters.layout
        if journal is not None and not label:
            raise UsageError(
                "a client's journal tells rounds apart by labels that the client knows itself",
                option="label",
                remedies=["number the rounds with {label}, here and at the aggregator"],
            )
        proposal.require_safeguards()
        agreement.require_committee(proposal, committee)
        if identity.public not in proposal.indices:  # [A6]
            cause = f"{identity!r} is not on this round's roster"
            raise MessageError("stranger", cause, party=identity.public)
        self.index = proposal.indices[identity.public]
        agreement.require_min_clients(proposal, configuration.min_clients)
        agreement.require_safeguards(proposal, configuration.allow_dominance)
        agreement.require_plan(proposal, plan)
        agreement.require_label(proposal, label)
        self._kinds = layout.owners(configuration.kinds or {}, "kinds")
        agreement.require_kinds(layout, self._kinds)
        reference = None if reference is None else as_weights(reference)
        agreed = agreement.agreed_reference(proposal, layout, reference)
        agreement.require_parameters(parameters, configuration)
        if configuration.hides:
            agreement.require_topic(proposal, parameters, agreed)
        self.scheme = scheme_of(parameters, agreed, configuration.hides)
        # Every party has the reference's values in one order, so its row labels hold for all.
        self._labelled = layout if reference is None else layout.like(reference.layout)
        self._result_like = self._labelled
        self._record_joining(SealedJournal(identity, journal))
        self._ledger, self._has_samples = ledger, self.index not in configuration.left_out
        if ledger is not None and self._has_samples:
            ledger.admit(announcement.message, parameters.noise)

    def _record_joining(self, journal: SealedJournal) -> None:
        """Check [A10]. One update in two rounds would enter two sums, which could be subtracted."""
        label, round_id = self.announcement.proposal.label, self.announcement.opening.round_id
        name = f"joined/{digest_of('label', label).hex()}"
        if (earlier := journal.recall(name)) is None:
            journal.note(name, round_id)
        elif earlier.rest() != round_id:
            raise MessageError(
                "wrong-round",
                f"this client has joined another announcement of the round {label!r}",
                remedies=["wait for the next round"],
            )

    @property
    def segment_count(self) -> int:
        return len(self.scheme.blocks) + 1  # the last segment is the share bundle

    def is_left_out(self, degree: int | None) -> bool:
        """Return whether the client has nothing to send, because its sample count is 0."""
        if self.parameters.noise:  # there, a client that abstained would tell of its data
            return not self._has_samples
        return not self._degree(degree)

    def upload(
        self,
        update: Any,
        degree: int | None = None,
        clip: bool = False,
        attempt: int = 0,
        trained_as: Mapping[str, DType] | None = None,
    ) -> tuple[Checked, Iterator[bytes]]:
        """Check a whole update now. Return what was found, and the lazily encrypted segments.

        Call this unless `is_left_out`. `trained_as` has the dtype of any tensor that the driver has
        cast to the round's.
        """
        degree, attempt = self._degree(degree), whole("attempt", attempt, 0, 2**32 - 1)
        encoding, noise = self.scheme.encoding, self.parameters.noise
        if not degree and isinstance(encoding, PrivateEncoding):
            degree, checked = 1, encoding.blank([])
        else:
            whole("degree", degree, 1)
            flat = self._conformed(as_weights(update))
            blur = Blur(flat, encoding.reference, trained_as or {}) if encoding.blurs else None
            checked = encoding.check(flat, clip, self._threads, blur)
        if noise and self._ledger is not None:
            self._ledger.charge(self.announcement.message, noise, self.announcement.proposal.label)
        return checked, self._segments(checked, degree, attempt)

    def _segments(self, update: Checked, degree: int, attempt: int) -> Iterator[bytes]:
        """Draw and share the keys. Then encrypt, seal and sign each segment (spec §5)."""
        identity, opening, scheme = self._identity, self.announcement.opening, self.scheme
        round_id, fields = opening.round_id, UPLOAD_FIELDS.pack(degree, attempt)
        sealing, aggregator_key = SealingKey(os.urandom(32)), opening.proposal.sealing_key
        seal = sealing.agree(aggregator_key, round_id, identity.public, UPLOAD_PURPOSE)
        residues, dealt = shares.deal(scheme.secrets, len(opening.offers), opening.colluding)
        keys = [scheme.key(s, self.configuration.engine) for s in scheme.secrets.split(residues)]

        def message(index: int, content: Bytes) -> bytes:
            body = raw(apply_seal(seal, index, content)), fields
            frame = identity, Subject.UPLOAD, round_id
            return signed(*frame, *body, series=sealing.public, index=index)

        def segment(block: Block) -> tuple[bytes, int, Words | None]:
            key, a = scheme.key_of(block), scheme.public(round_id, block)
            words, u = scheme.encrypt(keys[key], a, update, block, degree)
            return message(block.index, raw(words)), key, u

        def messages() -> Iterator[bytes]:
            totals: dict[int, Words] = {}  # in a robust round, each key's u
            threads = min(self._threads, len(scheme.blocks))
            for data, key, u in mapped(segment, scheme.blocks, threads):
                if u is not None:
                    totals[key] = totals.get(key, 0) + u
                yield data
            each = [(u % MODULI[:, None]).astype(np.uint32) for u in totals.values()]
            projection = projection_digest(each) if each else b""
            bundle = shares.bundled(identity, opening, sealing, fields, dealt, projection)
            yield message(len(scheme.blocks), bundle)

        return messages()

    def metrics_message(self, metrics: Mapping[str, Any], degree: int) -> bytes:
        """Encrypt metrics, to be weighted by this sample count (spec §10)."""
        if self.parameters.noise:
            raise no_metrics()
        values, faults = usable(metrics)
        if faults or not values:
            raise UsageError(faults[0] if faults else "there are no metrics; pass at least one")
        degree = whole("degree", degree, 1, MAX_DEGREE)
        return MetricsMessage.signed_by(self._identity, self.announcement.opening, values, degree)

    def result(self, release: Iterable[Bytes]) -> Weights:
        """Verify the release, and return it in the form of this client's update."""
        released = Release.verified(release, self.announcement)
        flat = Flat(released.values.layout.like(self._result_like), buffer=released.values.buffer)
        self.scheme.encoding.note_noise(flat, released.error_bound)
        return weights_over(flat)

    def _conformed(self, update: Weights) -> Flat:
        """Return the update in the round's layout, or raise."""
        flat = flat_of(update, "the update").aligned(self._labelled, "the update")
        if self.parameters.noise:  # no value may cause an error, so the encoding checks the ties
            self._labelled.require(flat.layout, "the update", "dtype")
        else:
            flat.conform(self._labelled, "the update", "dtype")
        # An aggregator that called one tensor a statistic could have it measured by itself.
        for name, tensor in self.parameters.layout.items():
            if tensor.owner not in self._kinds and flat.layout[name].kind != tensor.kind:
                raise unlike(name, "the update", "kind", flat.layout[name].kind, tensor.kind)
        self._result_like = self._labelled.like(flat.layout)
        return flat

    def _degree(self, degree: int | None) -> int:
        """Return the sample count that the upload carries, given the caller's `degree=`."""
        allowed = self.parameters.degrees[self.index] if self._has_samples else 0
        if isinstance(degree, Integral) and degree == 0:
            return 0
        if self.parameters.noise and degree is not None:  # the true count stays at the client
            whole("degree", degree, 0, option="degree")
            return allowed
        if not self.parameters.declared:
            if degree not in (None, allowed):
                cause = f"this round fixes the client's degree at {allowed}"
                raise UsageError(cause, option="degree", remedies=["leave out {degree}"])
            return allowed
        if degree is None:
            cause = "this round weighs clients by their sample counts"
            raise UsageError(cause, option="degree", remedies=["pass {degree}"])
        return whole("degree, the sample count,", degree, 0, allowed, option="degree")


def model_digest(model: Weights) -> bytes:
    """Return the digest by which a proposal would name this model as its reference."""
    return reference_digest(flat_of(model, "the model"), model.layout)


def upload_id(segment: Bytes) -> bytes:
    """Return what tells an upload from any other of the same client, given one of its segments."""
    return Message.parse(segment, Subject.UPLOAD).series
