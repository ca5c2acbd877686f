"""How a client's values leave it: encrypted under a fresh key, sealed and signed (spec §5)."""

import os
from collections.abc import Iterator

import numpy as np

from secagg._util.binary import Bytes, raw
from secagg._util.pool import mapped
from secagg.encoding.base import Block, Checked
from secagg.protocol.messages import shares
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import UPLOAD_FIELDS, UPLOAD_PURPOSE
from secagg.protocol.projections import projection_digest
from secagg.protocol.schemes import Scheme
from secagg.ring import samplers
from secagg.ring.params import MODULI, Words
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
        key_of = scheme.keys(others if spoils else residues, engine)

        def segment(block: Block) -> tuple[bytes, int, Words | None]:
            a = scheme.public(opening.round_id, block)
            words, u = scheme.encrypt(key_of(block), a, values, block, self._degree)
            return self.segment(block.index, raw(words)), scheme.key_of(block), u

        def segments() -> Iterator[bytes]:
            totals: dict[int, Words] = {}  # in a robust round, each key's u
            for data, key, u in mapped(segment, scheme.blocks, scheme.useful_threads(threads)):
                if u is not None:
                    totals[key] = totals.get(key, 0) + u
                yield data
            each = [(u % MODULI[:, None]).astype(np.uint32) for u in totals.values()]
            projection = projection_digest(each) if each else b""
            sender = self._identity, opening, self._sealing, self._fields
            yield self.segment(len(scheme.blocks), shares.bundled(*sender, dealt, projection))

        return segments()
