"""Section 2: the envelope, series and long bodies."""

from contextlib import contextmanager

from .. import wire
from ..wire import ANNOUNCEMENT, PROPOSAL, QUERY, SUM, ZERO, Reader, Refusal, need
from .primitives import H

OFFER, TICKET, SHARES, ANSWER = range(7, 11)
PIECE = 4190208
ENVELOPE = wire.Envelope(2, H, 11, [PROPOSAL, ANNOUNCEMENT, OFFER])
sign, digest, envelope = ENVELOPE.sign, ENVELOPE.digest, ENVELOPE.check


class Series(wire.Series):
    form, requests = ENVELOPE, (SHARES, QUERY, SUM)


def write_long(key, subject, body, round, series=ZERO):
    first, *rest = [body[at : at + PIECE] for at in range(0, len(body), PIECE)] or [b""]
    head = sign(key, subject, bytes([len(rest)]) + b"".join(map(H, rest)) + first, round, series)
    parts = (sign(key, subject, piece, round, digest(head), i) for i, piece in enumerate(rest, 1))
    return [head, *parts]


def read_long(messages, subjects, sender, round):
    """The head, and the whole body."""
    series = Series(messages, subjects, sender, round)
    r = Reader(series.head.body)
    digests = [r.take(32) for _ in range(r.choice(256))]
    pieces = [r.data[r.at :]]
    for stated in digests:
        pieces.append(series.part().data)
        need(H(pieces[-1]) == stated, "order", "E10")
    series.end()
    return series.head, b"".join(pieces)


def flags(members, count):
    return bytes(i in members for i in range(count))


def read_flags(r, count):
    return [i for i in range(count) if r.choice()]


@contextmanager
def inherited(label):
    """Version 1's rules P and R go by this label here. Its F and E keep their own."""
    try:
        yield
    except Refusal as refusal:
        code, theirs = refusal.args
        raise Refusal(code, label if theirs[0] in "PR" else theirs) from None
