"""Section 2: the envelope, series and long bodies."""

import struct
from collections import namedtuple
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from .fields import ZERO, Reader, identity, need
from .primitives import H

PROPOSAL, ANNOUNCEMENT, UPLOAD, QUERY, RESERVED, SUM, RELEASE = range(7)
OFFER, COMMITMENT, SHARES, ANSWER, RANGES = range(7, 12)
STANDING_ALONE, REQUESTS = (PROPOSAL, ANNOUNCEMENT, OFFER, RANGES), (SHARES, QUERY, SUM)
PIECE = 4190208

Message = namedtuple("Message", "subject round sender series index body digest")


def sign(key, subject, body, round=ZERO, series=ZERO, index=0):
    header = b"SAMG" + bytes([2, subject]) + round + identity(key) + series
    header += struct.pack("<IQ", index, len(body))
    return header + body + key.sign(header + H(body))


@lru_cache(4096)  # most messages carry the same offers
def is_signed(signer, signature, statement):
    try:
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, statement)
    except InvalidSignature:
        return False
    return True


def signed_bytes(message):
    return message[:114] + H(message[114:-64])


def digest(message):
    return H(signed_bytes(message))


def parse(data, subjects):
    """Return a message's fields, checked up to [E3]."""
    with Reader(data) as r:
        need(r.take(4) == b"SAMG", "malformed", "E1")
        need(r.uint(1) == 2, "version", "E2")
        subject = r.choice(12)
        fields = r.take(32), r.take(32), r.take(32), r.uint(4), r.take(r.uint(8))
        r.take(64)
    need(subject in subjects, "unexpected", "E3")
    return Message(subject, *fields, digest(data))


def envelope(data, subjects, senders, round=ZERO):
    """Return a message's fields, checked up to [E7].

    `senders` is None if the receiver does not know them, and `round` if it checks that later.
    """
    m = parse(data, subjects)
    need(senders is None or m.sender in senders, "stranger", "E4")
    need(is_signed(m.sender, data[-64:], signed_bytes(data)), "signature", "E5")
    need(round in (None, m.round), "wrong-round", "E6")
    need(m.subject not in STANDING_ALONE or (m.series, m.index) == (ZERO, 0), "malformed", "E7")
    return m


class Series:
    """Checks a series' head at once, and each part when it is asked for."""

    def __init__(self, messages, subjects, sender, round):
        self.rest, self.sender, self.index = iter(messages), sender, 0
        self.head = self.next(subjects, round)
        need(self.head.index == 0, "order", "E8")
        need(self.head.subject not in REQUESTS or self.head.series == ZERO, "order", "E8")

    def next(self, subjects, round):
        need((data := next(self.rest, None)) is not None, "missing", "E9")
        return envelope(data, subjects, [self.sender], round)

    def part(self):
        self.index += 1
        m = self.next([self.head.subject], self.head.round)
        need((m.series, m.index) == (self.head.digest, self.index), "order", "E8")
        return Reader(m.body)

    def end(self):
        need(next(self.rest, None) is None, "order", "E8")


def write_long(key, subject, body, round, series=ZERO):
    first, *rest = [body[at : at + PIECE] for at in range(0, len(body), PIECE)] or [b""]
    head = sign(key, subject, bytes([len(rest)]) + b"".join(map(H, rest)) + first, round, series)
    parts = (sign(key, subject, piece, round, digest(head), i) for i, piece in enumerate(rest, 1))
    return [head, *parts]


def read_long(messages, subjects, sender, round):
    """Return the head, and the whole body."""
    series = Series(messages, subjects, sender, round)
    r = Reader(series.head.body)
    digests = [r.take(32) for _ in range(r.choice(256))]
    pieces = [r.data[r.at :]]
    for stated in digests:
        pieces.append(series.part().data)
        need(H(pieces[-1]) == stated, "order", "E10")
    series.end()
    return series.head, b"".join(pieces)
