"""A round that sets its own ranges: the statements, their stage and their sum, and the ranges."""

import copy

import numpy as np

from parsers.answers import answer_target
from parsers.common import SERVER, SITES, named, target
from parsers.messages import receive
from parsers.requests import answer, asked
from parsers.rounds import RANGED, ROBUST, body_of, fresh
from secagg._util.binary import Reader, blob, pack
from secagg.errors import SecAggError
from secagg.protocol.messages.framing import UPLOAD_FIELDS, flags
from secagg.protocol.messages.ranges import signed_ranges, verified_ranges
from secagg.protocol.ranges import LEVELS
from secagg.protocol.schemes.statements import StatementScheme
from secagg.ring.params import N
from secagg.roles.uploading import Uploader
from secagg.wire.envelope import Message, Subject, signed

STATING = RANGED.stating


def assert_readable(ranges, played):
    try:
        verified_ranges(ranges, played.first.announcement)
    except SecAggError as error:
        raise AssertionError("the aggregator has made ranges that a client refuses") from error


def ranges_target(name, played):
    announcement = played.first.announcement

    @named(name, body_of(played.ranges))
    def parse(data):
        """A client that takes the ranges must also be able to encrypt under them."""
        message = signed(SERVER, Subject.RANGES, announcement.opening.round_id, data)
        client = copy.copy(played.first)
        _, segments = client.upload(played.model, played.degree, ranges=message)
        assert len(list(segments)) == client.segment_count
        parsed = verified_ranges(message, announcement)
        assert signed_ranges(parsed, SERVER, announcement.opening) == message


ranges_target("linear_ranges", RANGED)
ranges_target("robust_ranges", ROBUST)
SEGMENT = Message.parse(STATING.upload[0], Subject.UPLOAD)


@target(SEGMENT.series + pack("I", 0) + SEGMENT.body[-16 - UPLOAD_FIELDS.size :])
def statement(data):
    """The input is the series, the index, and the end of the body."""
    reader = Reader(data, "it")
    series, index = reader.unpack("32sI")
    body = SEGMENT.body[: -16 - UPLOAD_FIELDS.size], reader.rest()
    receive(STATING, *body, series=series, index=index)


@target(b"".join(blob(pack("Q", level)) for level in (128, 0, 135)))
def stated_norms(data):
    """The input is each client's segment as a blob."""
    reader, aggregator = Reader(data, "it"), ROBUST.open()
    for site in SITES:
        aggregator.receive(Uploader(site, ROBUST.stating.opening, 1, 0).segment(0, reader.blob()))
    assert_readable(aggregator.settle({}), ROBUST)


SCHEME = StatementScheme(RANGED.first._unranged)


@target(b"".join(pack("Hb", at, 9) for at in (127, LEVELS + 5, 3 * LEVELS - 1)))
def statement_sum(data):
    """Each three bytes set one coefficient of the decrypted sum, which is otherwise zero."""
    reader, steps = Reader(data, "it"), np.zeros(2 * N)
    while reader._rest:
        at, value = reader.unpack("Hb")
        steps[at % len(steps)] = value
    ranges = SCHEME.decoded(lambda take: take(SCHEME.blocks[0], steps), np.array([5.0, 1, 2]))
    assert_readable(signed_ranges(ranges, SERVER, RANGED.first.announcement.opening), RANGED)


answer_target("statement_shares_answer", STATING, 0)
OFFERS, REQUEST = STATING.opening.to_bytes(), asked(STATING, 0)
SHARES = REQUEST.removeprefix(OFFERS + blob(STATING.opening.stage))


@target(blob(STATING.opening.stage), blob(RANGED.opening.stage), blob(b""))
def stage(data):
    """The input is that field of a request for shares, whose `round` the target puts right."""
    holder, played = fresh(STATING.steps[0].holders[0]), copy.copy(STATING)
    played.round_id = STATING.opening.at(data[4:]).round_id
    answer(holder, played, Subject.SHARES, OFFERS, data, SHARES)
    assert blob(holder._state.opening.stage) == data
    assert bool(holder._state.shares) == holder._state.opening.is_for_statements


STATED = "open/stated"


@target(STATING.notes[STATED])
def stated_note(data):
    aggregator, journal = STATING.resumed({STATED: data})
    aggregator.close()
    record = STATING.round_id + flags(aggregator._exchange._senders, len(SITES))
    assert journal.read(STATED) == STATING.notes[STATED][:5] + record
