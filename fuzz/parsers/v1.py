"""Protocol 1's messages, and its key holder's state."""

import copy
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import secagg
from parsers.common import HEAD, HOLDER, MODEL, ROSTER, SERVER, SITES, named, target
from secagg._util.binary import Reader, blob
from secagg.protocol.journal import Vault
from secagg.protocol.v1.messages import ENVELOPE, Announcement, Proposal
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.schemes import scheme_of
from secagg.roles import Journal
from secagg.wire.envelope import NOTHING, SeriesWriter, Subject, _header

POLICY = {"roster": ROSTER, "reference": MODEL, "min_clients": 1, "threads": 1}


def body_of(message):
    return bytes(ENVELOPE.parse(message, *Subject).body)


class Stored(Journal):
    def __init__(self, state=b""):
        self.state = state

    def read(self, name):
        return self.state

    def write(self, name, data):
        self.state = data


def key_holder(proposal, journal):
    return secagg.KeyHolder(HOLDER, proposal, aggregator=SERVER.public, journal=journal, **POLICY)


def open_aggregator(rule, journal=None):
    aggregator = secagg.Aggregator(SERVER, key_holder=HOLDER.public, rule=rule, **POLICY)
    holder = key_holder(aggregator.proposal, journal)
    aggregator.open(holder.announcement)
    return aggregator, holder


def play(rule):
    """One round, with a copy of each server's state before each message."""
    aggregator, holder = open_aggregator(rule, journal := Stored())
    played = SimpleNamespace(aggregator=aggregator, state=journal.state, exchanges=[], pending=[])
    played.round = Announcement.verified(holder.announcement, HOLDER.public, None)
    for site in SITES:
        played.client = secagg.Client(
            site,
            holder.announcement,
            key_holder=HOLDER.public,
            reference=MODEL,
            min_clients=1,
        )
        played.upload = list(played.client.upload(MODEL))
        list(map(aggregator.receive, played.upload))
    aggregator.close()
    while not aggregator.result:
        request, before = list(aggregator.request()), fresh(holder._side)
        played.pending.append(aggregator._exchange)
        aggregator.accept(answer := list(holder.answer(request)))
        played.exchanges.append((before, request, answer))
    return played


def fresh(side):
    """A copy of a key holder's side, which stores nothing."""
    side = copy.copy(side)
    side._state = replace(side._state, asked=dict(side._state.asked))
    side._vault = Vault(HOLDER, None)
    return side


PLAIN = play(None)
ROBUST = play(secagg.rules.NearestNeighbourMixing(0, then=secagg.rules.CoordinateMedian(1)))


@target(ENVELOPE.signed(SERVER, Subject.SUM, NOTHING, b"body"))
def envelope(data):
    m = ENVELOPE.parse(data, *Subject)
    header = _header(
        m.envelope.version, m.subject, m.round_id, m.sender, m.series, m.index, len(m.body)
    )
    assert header + m.body + m.signature == data
    m.verify(m.sender, None)


@target(*(body_of(played.aggregator.proposal) for played in (PLAIN, ROBUST)))
def proposal(data):
    message = ENVELOPE.signed(SERVER, Subject.PROPOSAL, NOTHING, data)
    parsed = Proposal.verified(message, SERVER.public)
    assert parsed.signed_by(SERVER) == message
    terms = parsed.charter.terms
    scheme_of(terms, terms.mode.encoding(terms, None))


@target(blob(PLAIN.aggregator.proposal) + PLAIN.round.key.data[:HEAD])
def announcement(data):
    message = ENVELOPE.signed(
        HOLDER, Subject.ANNOUNCEMENT, NOTHING, data + PLAIN.round.key.data[HEAD:]
    )
    parsed = Announcement.verified(message, HOLDER.public, None)
    assert Announcement.signed_by(HOLDER, parsed.proposal.signed_by(SERVER), parsed.key) == message


UPLOAD = ENVELOPE.parse(PLAIN.upload[0], Subject.UPLOAD)
OPEN, _ = open_aggregator(None)


@target(UPLOAD.series + b"\0" + UPLOAD.body[:HEAD])
def upload(data):
    series, index = Reader(data, "it").unpack("32sB")
    frame, body = (SITES[0], Subject.UPLOAD, OPEN._round_id), data[33:] + UPLOAD.body[HEAD:]
    OPEN._verify(ENVELOPE.signed(*frame, body, series=series, index=index), None)


def request_target(name, played, number):
    holder, (head, first, *rest), _ = played.exchanges[number]
    subject = ENVELOPE.parse(head, *Subject).subject
    first, rest = body_of(first), list(map(body_of, rest))

    @named(name, blob(body_of(head)) + first[:64])
    def parse(data):
        reader = Reader(data, "it")
        writer = SeriesWriter(
            ENVELOPE, SERVER, subject, played.round.round_id, bytes(reader.blob())
        )
        parts = (
            writer.part(*part) for part in enumerate([bytes(reader.rest()) + first[64:], *rest])
        )
        side = fresh(holder)
        list(side.answer(side.verify(chain([writer.head], parts))))


request_target("plain_sum", PLAIN, 0)
request_target("query", ROBUST, 0)
request_target("robust_sum", ROBUST, 1)


@target(body_of(ROBUST.exchanges[0][2][0]))
def verdict(data):
    query = ROBUST.pending[0]
    parsed = Verdict.read(Reader(data, "it"), query._geometry, [0, 1, 2])
    assert parsed.to_bytes() == data
    query.follow(parsed)


@target(b"".join(map(body_of, PLAIN.exchanges[0][2])))
def release(data):
    writer = SeriesWriter(ENVELOPE, HOLDER, Subject.RELEASE, PLAIN.round.round_id, data[:8])
    result = PLAIN.client.result([writer.head, writer.part(0, data[8:])])
    assert result._store.buffer.tobytes() == data[8:]
    secagg.Payload.from_bytes(result.for_remote().to_bytes()).to_bytes()


@target(PLAIN.state[:HEAD])
def key_holder_state(data):
    key_holder(None, Stored(data + PLAIN.state[HEAD:]))
    assert data == PLAIN.state[:HEAD]
