"""The aggregator's side, up to the close. The round's scheme takes over from there."""

from typing import Any

from secagg._util.binary import Bytes
from secagg.errors import MessageError
from secagg.protocol.choice import Tally
from secagg.protocol.intake import Arrival, Intake, Upload
from secagg.protocol.interface import AggregatorSide, Exchange, Opener
from secagg.protocol.v1.desk import Desk
from secagg.protocol.v1.messages import UPLOAD_FIELDS, Announcement, Proposal
from secagg.protocol.v1.schemes import scheme_of
from secagg.wire.envelope import Message
from secagg.wire.sealing import SealingKey, masked


class Aggregating(AggregatorSide):
    _announcement: Announcement  # from `open` on

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._scheme = scheme_of(opener.job.terms, opener.job.encoding)
        self.words = self._scheme.words
        sealing = SealingKey(opener.vault.seed("sealing"))
        self._sealing: SealingKey | None = sealing
        self._proposal = Proposal(opener.charter, opener.key_holder, sealing.public)
        self.proposal = self._proposal.signed_by(opener.identity)

    def open(self, announcement: Bytes) -> bytes:
        key_holder, own = self._opener.key_holder, self._opener.identity.public
        announced = Announcement.verified(announcement, key_holder, own)
        if announced.proposal != self._proposal:
            raise MessageError(
                "wrong-round", "the announcement answers another proposal", party=key_holder
            )
        self._announcement = announced
        return announced.round_id

    def unseal(self, message: Message, member: int) -> Arrival:
        reader, blocks = message.reader(), self._scheme.encoding.blocks
        degree, attempt = reader.unpack(UPLOAD_FIELDS)
        sealed = reader.rest()
        block = blocks[message.index] if message.index < len(blocks) else None
        if block is None or len(sealed) != 8 * block.count * self.words:
            cause = f"client {member}'s segment {message.index} does not fit the layout"
            raise MessageError("wrong-layout", cause, party=member)
        if not self._scheme.terms.allows(member, degree):
            cause = f"client {member} states a degree that it may not have"
            raise MessageError("degree", cause, party=member)
        if (sealing := self._sealing) is None:
            raise MessageError("wrong-round", "the round is over")
        key = sealing.agree(message.series, message.round_id, message.sender)
        upload = Upload(member, attempt, degree, message.series)
        return Arrival(upload, block, masked(key, block.index, sealed))

    def close(self, intake: Intake, tally: Tally) -> Exchange[Any]:
        return self._scheme.close(Desk(self._opener, self._announcement, intake, tally))

    def forget(self) -> None:
        self._sealing = None
