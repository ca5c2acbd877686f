"""What a key holder of protocol 2 reads: the three requests, and a client's ticket and share."""

from parsers.common import SITES, named, target
from parsers.v2_messages import CLEAR, receive_parcel
from parsers.v2_rounds import HOLDERS, PLAIN, PUBLICS, ROBUST, SINGLE, fresh, long_body_of
from secagg._util.binary import Reader, blob, pack
from secagg.ring.packing import RESIDUE_WORDS
from secagg.errors import MessageError
from secagg.protocol.messages import shares
from secagg.protocol.messages.framing import ENVELOPE, UPLOAD_FIELDS
from secagg.protocol.messages.requests import Handover, Listing, Query, Shape, Sums, flags, read_flags
from secagg.wire.envelope import NOTHING, REQUESTS, Subject
from secagg.wire.sealing import SealingKey

LISTED = len(HOLDERS) + len(SITES)  # the flags of the panel and the listing


def asked(played, number):
    return long_body_of(played.steps[number].requests[PUBLICS[0]])


def answer(holder, played, subject, *chunks):
    """A request that is refused must leave the holder as it was."""
    before = holder._side._state.parts()
    try:
        return list(holder.answer(played.request(subject, *chunks)))
    except BaseException:
        assert holder._side._state.parts() == before
        raise


def handover_target(name, played):
    @named(name, asked(played, 0))
    def parse(data):
        answer(fresh(played.steps[0].holders[0]), played, Subject.SHARES, data)
        parsed = Handover.read(Reader(data, "it"), played.opened.proposal)
        items = [(whole(ticket), box) for ticket, box in parsed.items.values()]
        assert b"".join(Handover.chunks(parsed.opened, parsed.place, items)) == data


def whole(message):
    return message._signed[:-32] + message.body + message.signature


handover_target("v2_plain_shares", PLAIN)
handover_target("v2_robust_shares", SINGLE)


def seed_of(played, number, subject, size=None):
    body = asked(played, number)[:size]
    return pack("B", REQUESTS.index(subject)) + body[:LISTED] + NOTHING + body[LISTED + 32 :]


def completed(data, holder):
    """The subject, the listed seats and the body. A listing's digest of zeros is put right."""
    reader = Reader(data, "it")
    subject, body = reader.choice(REQUESTS), bytearray(reader.rest())
    seats = [seat for seat, flag in enumerate(body[len(HOLDERS) : LISTED]) if flag]
    if body[LISTED : LISTED + 32] == NOTHING:
        tickets = {seat: held.ticket for seat, held in holder._side._state.held.items()}
        body[LISTED : LISTED + 32] = Listing.of(tickets, seats).uploads
    return subject, seats, bytes(body)


def sum_target(name, played):
    @named(name, seed_of(played, -1, Subject.SUM))
    def parse(data):
        holder, proposal = fresh(played.steps[-1].holders[0]), played.opened.proposal
        subject, _, body = completed(data, holder)
        answer(holder, played, subject, body)
        panel = read_flags(reader := Reader(body, "it"), len(HOLDERS))
        parsed = Sums.read(reader, proposal)
        assert flags(panel, len(HOLDERS)) + parsed.to_bytes(proposal.terms) == body


sum_target("v2_plain_sum", PLAIN)
sum_target("v2_robust_sum", ROBUST)
sum_target("v2_weighted_sum", SINGLE)
QUERY, FIELDS = memoryview(asked(SINGLE, 1)), LISTED + 64


@target(seed_of(SINGLE, 1, Subject.QUERY, FIELDS + 16))
def v2_query(data):
    """The listed clients' polynomials are supplied. They have several encodings by design."""
    holder, proposal = fresh(SINGLE.steps[1].holders[0]), SINGLE.opened.proposal
    subject, seats, body = completed(data, holder)
    size = Shape(proposal.terms, len(seats)).polynomials * 3 * 8 * RESIDUE_WORDS
    answer(holder, SINGLE, subject, body, QUERY[FIELDS + 16 : FIELDS + size])
    panel = read_flags(reader := Reader(body, "it"), len(HOLDERS))
    parsed = Query(Listing.read(reader, proposal.terms), reader.one("32s"), [])
    assert b"".join([flags(panel, len(HOLDERS)), *parsed.chunks(proposal.terms)]) == body[:FIELDS]


def hand(played, place, ticket, box):
    """Give a holder the first client's share. It answers whether or not that opens."""
    holder = fresh(played.steps[0].holders[place])
    chunks = Handover.chunks(played.opened, place, [(ticket, box)])
    opened = long_body_of(answer(holder, played, Subject.SHARES, *chunks))
    assert opened == flags(holder._side._state.held, len(SITES))
    if not any(opened):
        raise MessageError("malformed", "the share did not open")
    return holder


SIGNED, BOXES = shares.Parcel.of(PLAIN.opened).split(CLEAR)
TICKET = ENVELOPE.parse(SIGNED, Subject.TICKET)


def ticket_of(data):
    """The round, the series and the index, then the body."""
    reader = Reader(data, "it")
    round_id, series, index = reader.unpack("32s32sI")
    frame = SITES[0], Subject.TICKET, round_id
    return ENVELOPE.signed(*frame, reader.rest(), series=series, index=index)


UNSIGNED = TICKET.round_id + TICKET.series + pack("I", 0) + TICKET.body


@target(UNSIGNED)
def v2_ticket_at_aggregator(data):
    receive_parcel(ticket_of(data) + CLEAR[len(SIGNED) :])


@target(UNSIGNED)
def v2_ticket_at_holder(data):
    hand(PLAIN, 0, message := ticket_of(data), BOXES[0])
    parsed = shares.Ticket.verified(ENVELOPE.parse(message, Subject.TICKET), PLAIN.opened)
    assert UPLOAD_FIELDS.pack(parsed.degree, parsed.attempt) + b"".join(parsed.boxes) == data[68:]


_, DEALT = shares.deal(SINGLE.opened.proposal.secrets, len(HOLDERS), 1)
SEALING = SealingKey(bytes(range(32)))


@target(pack("B", 2) + UPLOAD_FIELDS.pack(1, 0) + blob(DEALT[2][:32]) + DEALT[2][-32:])
def v2_share(data):
    """The place, the degree and the attempt, and the two ends of a share, which is boxed afresh."""
    reader, opened = Reader(data, "it"), SINGLE.opened
    place, fields = reader.choice(range(len(HOLDERS))), bytes(reader.take(UPLOAD_FIELDS.size))
    share = b"".join([reader.blob(), DEALT[place][32:-32], reader.rest()])
    context = SITES[0].public + fields + PUBLICS[place]
    cipher = shares._cipher(SEALING, opened.offers[place].key, opened.round_id, context)
    box = cipher.encrypt(shares._NONCE, share, None)
    body = fields + ENVELOPE.digest(box) * len(HOLDERS)
    ticket = ticket_of(opened.round_id + SEALING.public + pack("I", 0) + body)
    side = hand(SINGLE, place, ticket, box)._side
    assert side._state.held[0].share == share
    side._share(0, place)
