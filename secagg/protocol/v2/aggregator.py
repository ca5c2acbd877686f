"""The aggregator's side, up to the close. The exchanges take over from there."""

from typing import Any

from secagg._util.binary import Bytes, raw
from secagg.errors import MessageError, RoundError, StorageError, UsageError
from secagg.protocol.choice import Tally, drop_towering
from secagg.protocol.intake import Arrival, Intake, Upload, require_fitting
from secagg.protocol.interface import AggregatorSide, Exchange, Opener
from secagg.protocol.modes import PLAIN
from secagg.protocol.v2.asking import Desk
from secagg.protocol.v2.evaluating import Evaluating
from secagg.protocol.v2.framing import ENVELOPE, UPLOAD_FIELDS
from secagg.protocol.v2.handing import Handing, degrees_of
from secagg.protocol.v2.opening import Offer, Opened, Proposal, announcement_of, read_announcement
from secagg.protocol.v2.requests import flags, read_flags
from secagg.protocol.v2.schemes import scheme_of
from secagg.protocol.v2.shares import Parcel, Ticket
from secagg.wire.envelope import NOTHING, Message, Subject
from secagg.wire.sealing import SealingKey, masked

_CLOSED = "open/closed"  # a stored name


class Aggregating(AggregatorSide):
    _opened: Opened  # from `open` on

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._scheme = scheme_of(opener.job.terms, opener.job.encoding)
        self._key: SealingKey | None = SealingKey(opener.vault.seed("sealing"))
        # By member: the latest series, and its key.
        self._seals: dict[int, tuple[bytes, bytes]] = {}
        self._proposal = Proposal.of(opener.charter, opener.committee, self._sealing.public)
        self.proposal = self._proposal.signed_by(opener.identity)

    @property
    def _sealing(self) -> SealingKey:
        if (key := self._key) is None:
            raise MessageError("wrong-round", "the round is over")
        return key

    def open(self, offers: list[Bytes]) -> tuple[bytes, bytes]:
        """The announcement that an earlier process made of them serves too."""
        opener, subjects = self._opener, (Subject.OFFER, Subject.ANNOUNCEMENT)
        if (
            len(offers) == 1
            and ENVELOPE.parse(offers[0], *subjects).subject is Subject.ANNOUNCEMENT
        ):
            earlier, _ = read_announcement(offers[0], opener.identity.public)
            offers = [offer.message for offer in earlier.offers]
        verified = [self._verified(offer) for offer in offers]
        verified.sort(key=lambda offer: opener.committee.members.index(offer.holder))
        try:
            self._opened = opened = Opened(self._proposal, tuple(verified))
        except UsageError as error:
            raise RoundError(error.cause, remedies=error.remedies) from None
        self.sizes = self._scheme.sizes(len(verified), self._proposal.colluding)
        return announcement_of(opener.identity, opened, opener.charter), opened.round_id

    def _verified(self, data: Bytes) -> Offer:
        sender = ENVELOPE.parse(data, Subject.OFFER).sender
        try:
            offer = Offer.verified(data, self._proposal)
            self._sealing.agree(offer.key, NOTHING, b"")  # else no client could box a share for it
        except MessageError as error:
            error.party = sender
            raise
        return offer

    def unseal(self, message: Message, member: int) -> Arrival:
        reader = message.reader()
        sealed = reader.take(max(len(message.body) - UPLOAD_FIELDS.size, 0))
        degree, attempt = UPLOAD_FIELDS.unpack(reader.take(UPLOAD_FIELDS.size))
        upload = Upload(member, attempt, degree, message.series)
        require_fitting(self._scheme.terms, self.sizes, upload, message.index, len(sealed))
        words = masked(self._seal(message, member), message.index, sealed)
        if message.index == len(self._scheme.blocks):
            self._require_ticket(raw(words), message.sender, upload)
        return Arrival(upload, message.index, words)

    def _seal(self, message: Message, member: int) -> bytes:
        series, key = self._seals.get(member, (b"", b""))
        if series != message.series:
            context = message.round_id, message.sender, b"secagg upload 2"
            key = self._sealing.agree(message.series, *context)
            self._seals[member] = message.series, key
        return key

    def _require_ticket(self, parcel: Bytes, sender: bytes, upload: Upload) -> None:
        """Key holders go by the ticket, so with another degree there a client could stall them."""
        data, _ = Parcel.of(self._opened).split(parcel)
        try:
            ticket = Ticket.verified(ENVELOPE.parse(data, Subject.TICKET), self._opened)
            stated = Upload(upload.member, ticket.attempt, ticket.degree, ticket.message.series)
            is_its_own = (ticket.message.sender, stated) == (sender, upload)
        except MessageError:
            is_its_own = False
        if not is_its_own:
            cause = f"the ticket for client {upload.member}'s key shares is not its upload's"
            raise MessageError("malformed", cause, party=upload.member)

    def close(self, intake: Intake, tally: Tally) -> Exchange[Any]:
        desk = Desk(self._opener, self._opened, self._sealing, intake, tally)
        complete, senders = intake.complete(), self._recorded_senders()
        if senders is None:
            senders = complete
            if desk.terms.mode is PLAIN:  # so that the round stays open, if they are no cohort
                drop_towering(desk.terms, degrees_of(desk, senders))
            record = self._opened.round_id + flags(senders, desk.terms.clients)
            self._opener.vault.note(_CLOSED, record)
        elif missing := set(senders) - set(complete):
            raise RoundError(
                f"the round closed with client {min(missing)}'s upload, which is not here",
                remedies=["replay every journaled segment first", "start a new round"],
            )
        for late in set(complete) - set(senders):
            tally.rejected[late] = "it arrived after the round had closed"
        return Handing(desk, self._scheme, senders)

    def _recorded_senders(self) -> list[int] | None:
        """A round closes once, also across a restart: the directions are for these uploads."""
        if (reader := self._opener.vault.recall(_CLOSED)) is None:
            return None
        if reader.take(32) != self._opened.round_id:
            raise StorageError(
                "the aggregator's journal holds another round; empty it between rounds"
            )
        senders = read_flags(reader, self._scheme.terms.clients)
        reader.end()
        if len(senders) < self._scheme.terms.quorum:
            raise reader.malformed("it has too few senders")
        return senders

    def evaluation(self) -> Evaluating:
        return Evaluating(self._opener.identity, self._opened, self._sealing)

    def forget(self) -> None:
        self._key, self._seals = None, {}
