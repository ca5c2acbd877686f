"""The aggregator's side, up to the close. The round's scheme takes over from there."""

from typing import Any

from secagg._util.binary import Bytes
from secagg.errors import MessageError, UsageError
from secagg.protocol.choice import Tally
from secagg.protocol.intake import Arrival, Intake, Upload, require_fitting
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
        self.sizes = [block.count * self._scheme.words for block in opener.job.encoding.blocks]
        [key_holder] = opener.committee.members
        sealing = SealingKey(opener.vault.seed("sealing"))
        self._sealing: SealingKey | None = sealing
        self._proposal = Proposal(opener.charter, key_holder, sealing.public)
        self.proposal = self._proposal.signed_by(opener.identity)

    def open(self, offers: list[Bytes]) -> tuple[bytes, bytes]:
        if len(offers) != 1:
            raise UsageError("a round with one key holder opens with its announcement alone")
        [announcement] = offers
        key_holder, own = self._proposal.key_holder, self._opener.identity.public
        announced = Announcement.verified(announcement, key_holder, own)
        if announced.proposal != self._proposal:
            raise MessageError(
                "wrong-round", "the announcement answers another proposal", party=key_holder
            )
        self._announcement = announced
        return bytes(announcement), announced.round_id

    def unseal(self, message: Message, member: int) -> Arrival:
        reader = message.reader()
        degree, attempt = reader.unpack(UPLOAD_FIELDS)
        upload, sealed = Upload(member, attempt, degree, message.series), reader.rest()
        require_fitting(self._scheme.terms, self.sizes, upload, message.index, len(sealed))
        if (sealing := self._sealing) is None:
            raise MessageError("wrong-round", "the round is over")
        key = sealing.agree(message.series, message.round_id, message.sender)
        return Arrival(upload, message.index, masked(key, message.index, sealed))

    def close(self, intake: Intake, tally: Tally) -> Exchange[Any]:
        return self._scheme.close(Desk(self._opener, self._announcement, intake, tally))

    def forget(self) -> None:
        self._sealing = None
