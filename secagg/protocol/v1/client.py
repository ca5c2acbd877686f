"""The client's side: encrypt under the round's public key, and seal to the aggregator."""

import os
from collections.abc import Iterable, Iterator

from secagg._util.binary import Bytes, pack, raw
from secagg._util.pool import mapped
from secagg.encoding.base import Block, Checked, Encoding
from secagg.protocol.charter import Charter
from secagg.protocol.interface import Announced
from secagg.protocol.journal import Vault
from secagg.protocol.release import Release
from secagg.protocol.settings import Compute, Settings
from secagg.protocol.v1.messages import ENVELOPE, UPLOAD_FIELDS, Announcement
from secagg.protocol.v1.schemes import scheme_of
from secagg.wire.envelope import Series, Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey, masked


class Joining(Announced):
    minds_kinds = False

    def __init__(self, announcement: Announcement) -> None:
        self._round_id = announcement.round_id
        self._proposal = announcement.proposal
        self._key = announcement.key

    @property
    def charter(self) -> Charter:
        return self._proposal.charter

    def agree(self, settings: Settings, vault: Vault) -> None:
        """Beyond its charter, the client takes the key holder's word."""

    def segments(self, encoding: Encoding) -> int:
        return len(encoding.blocks)

    def upload(
        self,
        identity: Identity,
        encoding: Encoding,
        update: Checked,
        degree: int,
        attempt: int,
        compute: Compute,
    ) -> Iterator[bytes]:
        scheme = scheme_of(self.charter.terms, encoding)
        engine = compute.engine(self._key, encoding.ciphertexts)
        sealing = SealingKey(os.urandom(32))
        key = sealing.agree(self._proposal.sealing_key, self._round_id, identity.public)
        frame = identity, Subject.UPLOAD, self._round_id
        fields = pack(UPLOAD_FIELDS, degree, attempt)

        def segment(block: Block) -> bytes:
            ciphertexts = scheme.encrypt(update, block, degree, engine)
            sealed = raw(masked(key, block.index, raw(ciphertexts)))
            return ENVELOPE.signed(*frame, fields, sealed, series=sealing.public, index=block.index)

        return mapped(segment, encoding.blocks, compute.threads)

    def result(self, release: Iterable[Bytes]) -> Release:
        key_holder = self._proposal.key_holder
        series = Series(ENVELOPE, release, key_holder, self._round_id, Subject.RELEASE)
        return Release.read(series, self.charter.terms.result_layout)
