"""What a key holder reads: the three requests, and a client's share commitment and share."""

import copy

from parsers.common import SITES, named, target
from parsers.messages import bundle_of, receive_bundle
from parsers.rounds import HOLDERS, LINEAR, PUBLICS, ROBUST, SINGLE, fresh, long_body_of
from secagg._util.binary import Reader, blob, pack
from secagg.errors import MessageError
from secagg.protocol.messages import shares
from secagg.protocol.messages.framing import UPLOAD_FIELDS, flags, read_flags
from secagg.protocol.messages.requests import Listing, Query, ShareRequest, SumRequest
from secagg.protocol.repeats import sums_to_bytes
from secagg.ring.packing import RESIDUE_WORDS
from secagg.wire.envelope import NOTHING, REQUESTS, Message, Subject, digest, signed
from secagg.wire.sealing import SealingKey

LISTED = len(HOLDERS) + len(SITES)  # the flags of the panel and the listing


def asked(played, number):
    return long_body_of(played.steps[number].requests[PUBLICS[0]])


def answer(holder, played, subject, *chunks):
    """Return a holder's answer. A request that is refused must leave the holder as it was.

    The one exception is a query with false probes, which ends the round.
    """
    before = holder._state.parts(), copy.deepcopy(holder._memory._entries)
    try:
        return list(holder.answer(played.request(subject, *chunks)))
    except BaseException:
        is_over = subject is Subject.QUERY and not holder._state.key
        assert is_over or (holder._state.parts(), holder._memory._entries) == before
        raise


def shares_target(name, played):
    @named(name, asked(played, 0))
    def parse(data):
        answer(fresh(played.steps[0].holders[0]), played, Subject.SHARES, data)
        parsed = ShareRequest.read(Reader(data, "it"), played.opening.proposal)
        items = [(whole(commitment), encrypted) for commitment, encrypted in parsed.shares.values()]
        assert b"".join(ShareRequest.chunks(parsed.opening, parsed.holder, items)) == data


def whole(message):
    return message._signed[:-32] + message.body + message.signature


shares_target("linear_shares", LINEAR)
shares_target("robust_shares", SINGLE)


def seed_of(played, number, subject, size=None):
    body = asked(played, number)[:size]
    return pack("B", REQUESTS.index(subject)) + body[:LISTED] + NOTHING + body[LISTED + 32 :]


def completed(data, holder):
    """Return the subject, the listed clients and the body, with a digest of zeros put right."""
    reader = Reader(data, "it")
    subject, body = reader.choice(REQUESTS), bytearray(reader.rest())
    clients = [client for client, flag in enumerate(body[len(HOLDERS) : LISTED]) if flag]
    if body[LISTED : LISTED + 32] == NOTHING:
        commitments = {client: held.commitment for client, held in holder._state.shares.items()}
        body[LISTED : LISTED + 32] = Listing.of(commitments, clients).uploads
    return subject, clients, bytes(body)


def sum_target(name, played):
    @named(name, seed_of(played, -1, Subject.SUM))
    def parse(data):
        holder, proposal = fresh(played.steps[-1].holders[0]), played.opening.proposal
        subject, _, body = completed(data, holder)
        answer(holder, played, subject, body)
        panel = read_flags(reader := Reader(body, "it"), len(HOLDERS))
        parsed = SumRequest.read(reader, proposal)
        assert flags(panel, len(HOLDERS)) + parsed.to_bytes(proposal.parameters) == body


sum_target("linear_sum", LINEAR)
sum_target("robust_sum", ROBUST)
sum_target("weighted_sum", SINGLE)
QUERY, FIELDS = memoryview(asked(SINGLE, 1)), LISTED + 96
SIZE = 3 * 8 * RESIDUE_WORDS  # of a polynomial


@target(seed_of(SINGLE, 1, Subject.QUERY, FIELDS + 16))
def query(data):
    """The listed clients' polynomials are supplied. They have several encodings by design."""
    holder, proposal = fresh(SINGLE.steps[1].holders[0]), SINGLE.opening.proposal
    subject, clients, body = completed(data, holder)
    u = [QUERY[FIELDS + client * SIZE :][:SIZE] for client in clients]
    polynomials = b"".join([*u, QUERY[FIELDS + len(SITES) * SIZE :]])
    answer(holder, SINGLE, subject, body, polynomials[16:])
    panel = read_flags(reader := Reader(body + polynomials[16:], "it"), len(HOLDERS))
    chunks = Query.read(reader, proposal).chunks(proposal.parameters)
    assert b"".join([flags(panel, len(HOLDERS)), *chunks])[:FIELDS] == body[:FIELDS]


def hand(played, holder_index, commitment, encrypted):
    """Give a holder the first client's share. It answers whether or not that opens."""
    holder = fresh(played.steps[0].holders[holder_index])
    chunks = ShareRequest.chunks(played.opening, holder_index, [(commitment, encrypted)])
    opened = long_body_of(answer(holder, played, Subject.SHARES, *chunks))
    assert opened == flags(holder._state.shares, len(SITES)) + sums_to_bytes([])
    if not any(opened):
        raise MessageError("malformed", "the share did not open")
    return holder


def commitment_of(data):
    """Sign a commitment. `data` is its round, its series and its index, and then its body."""
    reader = Reader(data, "it")
    round_id, series, index = reader.unpack("32s32sI")
    frame = SITES[0], Subject.COMMITMENT, round_id
    return signed(*frame, reader.rest(), series=series, index=index)


def commitment_targets(name, played):
    clear = bundle_of(played)[2]
    whole, encrypted, *_ = shares.ShareBundle.of(played.opening).split(clear)
    honest = Message.parse(whole, Subject.COMMITMENT)
    seed = honest.round_id + honest.series + pack("I", 0) + honest.body

    @named(f"{name}_at_aggregator", seed)
    def at_aggregator(data):
        receive_bundle(played, commitment_of(data) + clear[len(whole) :])

    @named(f"{name}_at_holder", seed)
    def at_holder(data):
        hand(played, 0, message := commitment_of(data), encrypted[0])
        message = Message.parse(message, Subject.COMMITMENT)
        parsed = shares.ShareCommitment.verified(message, played.opening)
        fields = UPLOAD_FIELDS.pack(parsed.degree, parsed.attempt)
        assert b"".join([fields, *parsed.digests, parsed.projection, parsed.hashed]) == data[68:]


commitment_targets("commitment", LINEAR)
commitment_targets("robust_commitment", SINGLE)
_, DEALT = shares.deal(SINGLE.opening.proposal.secrets, len(HOLDERS), 1)
SEALING = SealingKey(bytes(range(32)))


@target(pack("B", 2) + UPLOAD_FIELDS.pack(1, 0) + blob(DEALT[2][:32]) + DEALT[2][-32:])
def key_share(data):
    """The input is a holder index, a sample count, an attempt, and the two ends of a share."""
    reader, opening = Reader(data, "it"), SINGLE.opening
    holder_index = reader.choice(range(len(HOLDERS)))
    fields = bytes(reader.take(UPLOAD_FIELDS.size))
    share = b"".join([reader.blob(), DEALT[holder_index][32:-32], reader.rest()])
    context = SITES[0].public + fields + PUBLICS[holder_index]
    cipher = shares._cipher(SEALING, opening.offers[holder_index].key, opening.round_id, context)
    encrypted = cipher.encrypt(shares._NONCE, share, None)
    body = fields + digest(encrypted) * len(HOLDERS) + NOTHING * 2  # the projection and the hash
    commitment = commitment_of(opening.round_id + SEALING.public + pack("I", 0) + body)
    holder = hand(SINGLE, holder_index, commitment, encrypted)
    assert holder._state.shares[0].share == share
    holder._share(0, holder_index)
