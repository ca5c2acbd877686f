"""The envelope, the messages that open a round, an upload, and an attestation."""

from parsers.common import HEAD, SERVER, SITES, target
from parsers.rounds import HOLDERS, LINEAR, RANGED, ROBUST, body_of, key_holder
from secagg._util.binary import Reader, blob, pack, raw
from secagg.errors import MessageError
from secagg.protocol.messages.announcement import Announcement, Offer, description_of
from secagg.protocol.messages.attestation import AttestedCohort
from secagg.protocol.messages.framing import UPLOAD_FIELDS, SignedBody, VerifiedBody, digest_of
from secagg.protocol.messages.proposal import Safeguards
from secagg.wire.envelope import NOTHING, Message, Subject, _header, digest, signed, signed_series
from secagg.wire.sealing import apply_seal


@target(signed(SERVER, Subject.ANSWER, NOTHING, b"body"))
def envelope(data):
    m = Message.parse(data, *Subject)
    header = _header(m.subject, m.round_id, m.sender, m.series, m.index, len(m.body))
    assert header + m.body + m.signature == data
    m.verify(m.sender, None)


@target(
    blob(b"\0first"),
    blob(b"\2" + digest(b"2nd") + digest(b"3rd") + b"1st") + b"".join(map(blob, (b"2nd", b"3rd"))),
)
def long_body(data):
    """The input is the head's body and each part's, as blobs. Pieces may have any length."""
    reader, parts = Reader(data, "it"), []
    head = bytes(reader.blob())
    while reader._rest:
        parts.append(bytes(reader.blob()))
    messages = list(signed_series(SERVER, Subject.SUM, NOTHING, head, parts)[0])
    body = VerifiedBody.of(messages, SERVER.public, NOTHING, Subject.SUM).body
    digests = b"".join(map(digest, parts))
    assert pack("B", len(parts)) + digests + body == head + b"".join(parts)
    assert parts or SignedBody.of(SERVER, Subject.SUM, NOTHING, body).messages == messages


@target(body_of(LINEAR.proposal), body_of(ROBUST.proposal))
def proposal(data):
    message = signed(SERVER, Subject.PROPOSAL, NOTHING, data)
    assert key_holder(0, message)._proposal.signed_by(SERVER) == message


@target(*(played.opening.proposal.safeguards.to_bytes() for played in (LINEAR, ROBUST)))
def safeguards(data):
    assert Safeguards.read(Reader(data, "it")).to_bytes() == data


@target(LINEAR.opening.proposal.digest + NOTHING + pack("I", 0) + body_of(LINEAR.offers[0]))
def offer(data):
    """The input is the round, the series and the index, then the body."""
    reader = Reader(data, "it")
    round_id, series, index = reader.unpack("32s32sI")
    frame = HOLDERS[0], Subject.OFFER, round_id
    message = signed(*frame, reader.rest(), series=series, index=index)
    (aggregator := LINEAR.proposed()).open([*LINEAR.offers[1:3], message])
    opening = Announcement.verified(aggregator.announcement, SERVER.public).opening
    assert Offer.signed_by(HOLDERS[0], opening.proposal, opening.offers[0].key) == message


def join(played, body):
    message = signed(SERVER, Subject.ANNOUNCEMENT, NOTHING, body)
    client = played.client(message)
    assert Announcement.signed_by(SERVER, client.announcement.opening, client.parameters) == message
    assert client.segment_count


@target(body_of(LINEAR.announcement))
def announcement(data):
    join(LINEAR, data)


def announced(number, played):
    description = description_of(played.first.parameters)
    return pack("B", number) + blob(description) + played.opening.proposal.body


@target(announced(0, LINEAR), announced(1, ROBUST), announced(2, RANGED))
def announced_parameters(data):
    """The input chooses a round's client, and has a description and a proposal for it to read.

    The target puts the description's digest right, and makes the offers.
    """
    reader = Reader(data, "it")
    played, description = reader.choice((LINEAR, ROBUST, RANGED)), reader.blob()
    proposal = bytearray(reader.rest())
    proposal[96:128] = digest_of("model", description)
    proposal_id = digest_of("proposal", SERVER.public, proposal)
    offers = [
        blob(signed(holder, Subject.OFFER, proposal_id, offer.key))
        for holder, offer in zip(HOLDERS[:3], played.opening.offers, strict=False)
    ]
    join(played, b"".join([proposal, pack("B", len(offers)), *offers, blob(description)]))


def bundle_of(played):
    """Return the first client's last upload message, its key for sealing, and its clear segment."""
    message, sender = Message.parse(played.upload[-1], Subject.UPLOAD), SITES[0].public
    seal = played.sealing.agree(message.series, played.round_id, sender, b"secagg upload 2")
    clear = apply_seal(seal, message.index, message.body[: -UPLOAD_FIELDS.size])
    return message, seal, bytes(raw(clear))


SEGMENT, CLEAR = Message.parse(LINEAR.upload[0], Subject.UPLOAD), bundle_of(LINEAR)[2]
SEALED, FIELDS = SEGMENT.body[: -UPLOAD_FIELDS.size], bytes(SEGMENT.body[-UPLOAD_FIELDS.size :])


def receive(played, *body, series, index):
    frame = SITES[0], Subject.UPLOAD, played.round_id
    played.open().receive(signed(*frame, *body, series=series, index=index))


@target(SEGMENT.series + pack("I", 0) + b"\1" + SEALED[:16] + FIELDS)
def upload(data):
    """The input is the series, the index, whether to supply the body's start, and its end."""
    reader = Reader(data, "it")
    series, index, supplied = reader.unpack("32sI?")
    receive(LINEAR, SEALED[16:] if supplied else b"", reader.rest(), series=series, index=index)


def receive_bundle(played, bundle):
    message, seal, clear = bundle_of(played)
    padded = bundle.ljust(len(clear), b"\0")[: len(clear)]  # or its length alone would refuse it
    body = raw(apply_seal(seal, message.index, padded)), message.body[-UPLOAD_FIELDS.size :]
    receive(played, *body, series=message.series, index=message.index)


@target(CLEAR[:HEAD])
def bundle(data):
    """The input is the start of an upload's last segment, before it is sealed."""
    receive_bundle(LINEAR, data + CLEAR[HEAD:])


@target(LINEAR.attestation)
def attestation(data):
    cohort = AttestedCohort.gathered(LINEAR.proposal, {HOLDERS[0].public: data})
    if not cohort.signers(LINEAR.proposal):
        raise MessageError("signature", "the attestation is left out")
    assert cohort.signatures[HOLDERS[0].public] + cohort.digits.encode() == data
