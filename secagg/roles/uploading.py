"""How a client's values leave it: encrypted under a fresh key, sealed and signed (spec §5)."""

import os
from collections.abc import Iterator

from secagg._util.binary import Bytes, raw
from secagg._util.pool import mapped
from secagg.encoding.base import Block, Checked
from secagg.protocol.messages import shares
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import UPLOAD_FIELDS, UPLOAD_PURPOSE
from secagg.protocol.schemes import Scheme
from secagg.ring import samplers
from secagg.ring.arithmetic import reduced_sum
from secagg.ring.params import Words
from secagg.wire.envelope import Subject, signed
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey, apply_seal


class Uploader:
    """One attempt at an upload or a statement. Its keys are forgotten with it."""

    def __init__(self, identity: Identity, opening: Opening, degree: int, attempt: int) -> None:
        self._identity, self._opening, self._degree = identity, opening, degree
        self._fields = UPLOAD_FIELDS.pack(degree, attempt)
        self._sealing = SealingKey(os.urandom(32))
        context = opening.round_id, identity.public, UPLOAD_PURPOSE
        self._seal = self._sealing.agree(opening.proposal.sealing_key, *context)

    def segment(self, index: int, content: Bytes) -> bytes:
        """Seal the content for the aggregator, and sign it."""
        body = raw(apply_seal(self._seal, index, content)), self._fields
        frame = self._identity, Subject.UPLOAD, self._opening.round_id
        return signed(*frame, *body, series=self._sealing.public, index=index)

    def encrypted(
        self, scheme: Scheme, values: Checked, engine: str, threads: int, *, spoils: bool = False
    ) -> Iterator[bytes]:
        """Draw and share the keys, and return the segments, which are encrypted as they are read.

        If the client `spoils` its upload, it encrypts under other keys than it shares. Any sum
        with that upload in it is then random, and nothing else shows that it has done so.
        """
        opening = self._opening
        residues, dealt = shares.deal(scheme.secrets, len(opening.offers), opening.colluding)
        others = samplers.uniform(os.urandom(32), *residues.shape[:2])
        residues = others if spoils else residues
        key_of = scheme.keys(residues, engine)

        def segment(block: Block) -> tuple[bytes, int, Words]:
            key = key_of(block)
            words, hashed = scheme.encrypt(key, opening.round_id, values, block, self._degree)
            return self.segment(block.index, raw(words)), scheme.key_of(block), hashed

        def segments() -> Iterator[bytes]:
            key_check, totals = scheme.key_check(residues, opening.round_id)
            for data, key, hashed in mapped(segment, scheme.blocks, scheme.useful_threads(threads)):
                totals[key] += hashed
                yield data
            sender = self._identity, opening, self._sealing, self._fields
            bundle = shares.bundled(*sender, dealt, key_check, reduced_sum(totals))
            yield self.segment(len(scheme.blocks), bundle)

        return segments()
