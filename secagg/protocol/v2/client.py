"""The client's side: encrypt under a fresh key of its own, and share that among the committee."""

import os
from collections.abc import Iterable, Iterator, Mapping

from secagg._util.binary import Bytes, raw
from secagg._util.pool import mapped
from secagg.ckks.symmetric import require_engine
from secagg.encoding.base import Checked, Encoding
from secagg.errors import MessageError
from secagg.protocol.charter import Charter
from secagg.protocol.committee import Committee
from secagg.protocol.interface import Announced
from secagg.protocol.journal import Vault
from secagg.protocol.privacy import no_metrics
from secagg.protocol.release import Release
from secagg.protocol.settings import Compute, Settings
from secagg.protocol.v2 import shares
from secagg.protocol.v2.framing import ENVELOPE, UPLOAD_FIELDS, digest_of
from secagg.protocol.v2.metrics import Slip
from secagg.protocol.v2.opening import read_announcement
from secagg.protocol.v2.schemes import scheme_of
from secagg.wire.envelope import Series, Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey, masked


class Joining(Announced):
    # A tensor that the aggregator called a statistic would be measured by itself.
    minds_kinds = True

    def __init__(self, announcement: Bytes, committee: Committee, aggregator: bytes | None) -> None:
        self._opened, self._charter = read_announcement(announcement, aggregator)
        self._opened.proposal.require_committee(committee)

    @property
    def charter(self) -> Charter:
        return self._charter

    def agree(self, settings: Settings, vault: Vault) -> None:
        require_engine(settings.engine)
        charter = self._charter
        own = settings.terms(charter.terms.clients, charter.terms.layout)
        charter.require_policy(own)
        charter.require_bounds(own["bounds"])
        if vault.lasts:
            self._record(vault)

    def _record(self, vault: Vault) -> None:
        """One update in two rounds would enter two sums, whose difference could show it."""
        label, round_id = self._charter.label, self._opened.round_id
        name = f"joined/{digest_of('label', label).hex()}"
        if (earlier := vault.recall(name)) is None:
            vault.note(name, round_id)
        elif earlier.rest() != round_id:
            raise MessageError(
                "wrong-round",
                f"this client has joined another announcement of the round {label!r}",
                remedies=["wait for the next round"],
            )

    def segments(self, encoding: Encoding) -> int:
        return len(scheme_of(self._charter.terms, encoding).blocks) + 1

    def upload(
        self,
        identity: Identity,
        encoding: Encoding,
        update: Checked,
        degree: int,
        attempt: int,
        compute: Compute,
    ) -> Iterator[bytes]:
        opened, scheme = self._opened, scheme_of(self._charter.terms, encoding)
        proposal, round_id = opened.proposal, opened.round_id
        sealing, fields = SealingKey(os.urandom(32)), UPLOAD_FIELDS.pack(degree, attempt)
        seal = sealing.agree(proposal.sealing_key, round_id, identity.public, b"secagg upload 2")
        residues, dealt = shares.deal(scheme.secrets, len(opened.offers), proposal.colluding)
        parcel = shares.boxed(identity, opened, sealing, fields, dealt)
        keys = [scheme.key(key, compute.engine_name) for key in scheme.secrets.split(residues)]

        def segment(index: int) -> bytes:
            content: Bytes = parcel
            if index < len(scheme.blocks):
                block = scheme.blocks[index]
                key, a = keys[scheme.key_of(block)], scheme.public(round_id, block)
                content = raw(scheme.encrypt(key, a, update, block, degree))
            body = raw(masked(seal, index, content)), fields
            frame = identity, Subject.UPLOAD, round_id
            return ENVELOPE.signed(*frame, *body, series=sealing.public, index=index)

        threads = min(compute.threads, len(scheme.blocks))
        return mapped(segment, range(len(scheme.blocks) + 1), threads)

    def slip(self, identity: Identity, values: Mapping[str, float], degree: int) -> bytes:
        if self._charter.terms.noise:
            raise no_metrics()
        return Slip.signed_by(identity, self._opened, values, degree)

    def result(self, release: Iterable[Bytes]) -> Release:
        charter = self._charter
        series = Series(
            ENVELOPE, release, charter.aggregator, self._opened.round_id, Subject.RELEASE
        )
        return Release.read(series, charter.terms.result_layout)
