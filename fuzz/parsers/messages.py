"""Protocol 2's framing, the messages that open a round, an upload, and the release."""

import secagg
from parsers.common import HEAD, SERVER, SITES, target
from parsers.v2_rounds import HOLDERS, PLAIN, ROBUST, body_of, key_holder
from secagg._util.binary import Reader, blob, pack, raw
from secagg.protocol.messages.release import Release
from secagg.protocol.messages.framing import ENVELOPE, UPLOAD_FIELDS, Received, Written, digest_of
from secagg.protocol.messages.opening import Offer, _description, announcement_of
from secagg.wire.envelope import NOTHING, SeriesWriter, Subject, _header
from secagg.wire.sealing import masked


@target(ENVELOPE.signed(SERVER, Subject.ANSWER, NOTHING, b"body"))
def v2_envelope(data):
    m = ENVELOPE.parse(data, *Subject)
    header = _header(2, m.subject, m.round_id, m.sender, m.series, m.index, len(m.body))
    assert header + m.body + m.signature == data
    m.verify(m.sender, None)


@target(
    blob(b"\0first"),
    blob(b"\2" + ENVELOPE.digest(b"2nd") + ENVELOPE.digest(b"3rd") + b"1st")
    + b"".join(map(blob, (b"2nd", b"3rd"))),
)
def v2_long_body(data):
    """The head's body and each part's, as blobs. A reader takes pieces of any length."""
    reader, parts = Reader(data, "it"), []
    head = bytes(reader.blob())
    while reader._rest:
        parts.append(bytes(reader.blob()))
    writer = SeriesWriter(ENVELOPE, SERVER, Subject.SUM, NOTHING, head)
    messages = [writer.head, *(writer.part(*part) for part in enumerate(parts))]
    body = Received.of(messages, SERVER.public, NOTHING, Subject.SUM).body
    digests = b"".join(map(ENVELOPE.digest, parts))
    assert pack("B", len(parts)) + digests + body == head + b"".join(parts)
    assert parts or Written.of(SERVER, Subject.SUM, NOTHING, body).messages == messages


@target(body_of(PLAIN.proposal), body_of(ROBUST.proposal))
def v2_proposal(data):
    message = ENVELOPE.signed(SERVER, Subject.PROPOSAL, NOTHING, data)
    assert key_holder(0, message)._side._proposal.signed_by(SERVER) == message


@target(PLAIN.opened.proposal.digest + NOTHING + pack("I", 0) + body_of(PLAIN.offers[0]))
def v2_offer(data):
    """The round, the series and the index, then the body."""
    reader = Reader(data, "it")
    round_id, series, index = reader.unpack("32s32sI")
    frame = HOLDERS[0], Subject.OFFER, round_id
    message = ENVELOPE.signed(*frame, reader.rest(), series=series, index=index)
    (aggregator := PLAIN.proposed()).open([PLAIN.offers[1], message])
    opened = aggregator._side._opened
    assert Offer.signed_by(HOLDERS[0], opened.proposal, opened.offers[0].key) == message


def join(played, body):
    message = ENVELOPE.signed(SERVER, Subject.ANNOUNCEMENT, NOTHING, body)
    client = played.client(message)
    assert announcement_of(SERVER, client._round._opened, client._round.charter) == message
    assert client.segment_count


@target(body_of(PLAIN.announcement))
def v2_announcement(data):
    join(PLAIN, data)


def announced(number, played):
    description = _description(played.first._round.charter)
    return pack("B", number) + blob(description) + played.opened.proposal.body


@target(announced(0, PLAIN), announced(1, ROBUST))
def v2_announced_terms(data):
    """Whose client reads it, the description and the proposal. The digest and offers are made."""
    reader = Reader(data, "it")
    played, description = reader.choice((PLAIN, ROBUST)), reader.blob()
    proposal = bytearray(reader.rest())
    proposal[96:128] = digest_of("model", description)
    digest = digest_of("proposal", SERVER.public, proposal)
    offers = [
        blob(ENVELOPE.signed(holder, Subject.OFFER, digest, offer.key))
        for holder, offer in zip(HOLDERS[:3], played.opened.offers, strict=False)
    ]
    join(played, b"".join([proposal, pack("B", len(offers)), *offers, blob(description)]))


SEGMENT, PARCEL = (ENVELOPE.parse(PLAIN.upload[at], Subject.UPLOAD) for at in (0, -1))
SEAL = PLAIN.sealing.agree(PARCEL.series, PLAIN.round_id, SITES[0].public, b"secagg upload 2")
SEALED, FIELDS = SEGMENT.body[: -UPLOAD_FIELDS.size], bytes(SEGMENT.body[-UPLOAD_FIELDS.size :])
CLEAR = bytes(raw(masked(SEAL, PARCEL.index, PARCEL.body[: -UPLOAD_FIELDS.size])))


def receive(*body, series, index):
    frame = SITES[0], Subject.UPLOAD, PLAIN.round_id
    PLAIN.open().receive(ENVELOPE.signed(*frame, *body, series=series, index=index))


@target(SEGMENT.series + pack("I", 0) + b"\1" + SEALED[:16] + FIELDS)
def v2_upload(data):
    """The series, the index, whether most of the sealed bytes are supplied, and the body's end."""
    reader = Reader(data, "it")
    series, index, supplied = reader.unpack("32sI?")
    receive(SEALED[16:] if supplied else b"", reader.rest(), series=series, index=index)


def receive_parcel(parcel):
    padded = parcel.ljust(len(CLEAR), b"\0")[: len(CLEAR)]  # or its length alone would refuse it
    receive(
        raw(masked(SEAL, PARCEL.index, padded)), FIELDS, series=PARCEL.series, index=PARCEL.index
    )


@target(CLEAR[:HEAD])
def v2_parcel(data):
    """An upload's last segment, before it is sealed."""
    receive_parcel(data + CLEAR[HEAD:])


@target(b"".join(map(body_of, PLAIN.release)))
def v2_release(data):
    writer = SeriesWriter(ENVELOPE, SERVER, Subject.RELEASE, PLAIN.round_id, data[:8])
    result = PLAIN.first.result(messages := [writer.head, writer.part(0, data[8:])])
    release = Release(result._flat(), Reader(data, "it").one("d"))
    assert list(release.messages(ENVELOPE, SERVER, PLAIN.round_id)) == messages
    secagg.Payload.from_bytes(result.for_remote().to_bytes()).to_bytes()
