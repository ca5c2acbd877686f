"""A client's signed word that a model follows from the agreed first one (spec §7).

A client that has missed a round cannot compute the model, so it takes it on these.
"""

import struct
from dataclasses import astuple, dataclass
from typing import ClassVar, Self

from secagg._util.binary import Bytes, Reader, pack
from secagg.errors import MessageError
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC, _VERSION = b"SAVM", 1
_FIELDS = "32s32sQ32s32s"


@dataclass(frozen=True)
class Endorsement:
    SIZE: ClassVar[int] = len(_MAGIC) + 1 + struct.calcsize("<" + _FIELDS) + 64

    signer: bytes
    first: bytes  # the digest of the model that the signer has verified from
    number: int  # of the round that has left the model
    model: bytes  # the digest of its values, as a reference
    context: bytes  # the digest of whatever else the next model follows from

    def _body(self) -> bytes:
        return _MAGIC + pack("B" + _FIELDS, _VERSION, *astuple(self))

    def signed_by(self, identity: Identity, aggregator: bytes) -> bytes:
        return self._body() + sign(identity, self._body() + aggregator)

    @classmethod
    def verified(cls, data: Bytes, aggregator: bytes) -> Self:
        """Read an endorsement of one of this aggregator's models. The caller judges its signer."""
        (reader := Reader(data, "the endorsement")).preamble(_MAGIC, _VERSION)
        endorsement, signature = cls(*reader.unpack(_FIELDS)), reader.one("64s")
        reader.end()
        if not is_signed(endorsement.signer, signature, endorsement._body() + aggregator):
            raise MessageError("signature", "the endorsement is forged, or another federation's")
        return endorsement
