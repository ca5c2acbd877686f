"""Sections 1, 3 and 4: fields, envelopes, layouts, proposals and announcements."""

import hashlib
import math
import struct
from collections import namedtuple

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from .ring import Q2, N, P, unpack

ZERO = bytes(32)
PROPOSAL, ANNOUNCEMENT, UPLOAD, QUERY, VERDICT, SUM, RELEASE = range(7)
MEAN, TOTAL, ROBUST = range(3)
PARAMETER, RUNNING_MEAN, RUNNING_VARIANCE, INTEGER = range(4)
# NumPy has no bfloat16, so dtype 1 is held as its bits.
DTYPES = [np.dtype("<" + code) for code in "f2 u2 f4 f8 b1 i1 i2 i4 i8 u1 u2 u4 u8".split()]  # noqa: SIM905

Message = namedtuple("Message", "subject round sender series index body digest")
Tensor = namedtuple("Tensor", "name dtype kind owner shape size")


class Refusal(Exception):
    """The arguments are the error code and the label of the rule."""


def need(condition, code, label):
    if not condition:
        raise Refusal(code, label)


def H(data):
    return hashlib.sha256(data).digest()


def blob(data):
    return struct.pack("<I", len(data)) + data


def identity(key):
    return key.public_key().public_bytes_raw()


class Reader:
    """As a context manager, it also refuses bytes after the last field."""

    def __init__(self, data):
        self.data, self.at = data, 0

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        need(error or self.at == len(self.data), "malformed", "F2")

    def take(self, size):
        need(size <= len(self.data) - self.at, "truncated", "F1")
        self.at += size
        return self.data[self.at - size : self.at]

    def uint(self, size):
        return int.from_bytes(self.take(size), "little")

    def choice(self, count=2):
        need((value := self.uint(1)) < count, "malformed", "F3")
        return value

    def array(self, dtype, *shape):
        data = self.take(np.dtype(dtype).itemsize * math.prod(shape))
        return np.frombuffer(data, dtype).reshape(shape)

    def ciphertext(self, k, label):
        values = np.array([[unpack(self.take(512 * 29), 29) for _ in range(k)] for _ in range(2)])
        need((values < P[:k]).all(), "malformed", label)
        return values


class Envelope:
    """One version's: its H, how many subjects it lists, and those that stand alone."""

    def __init__(self, version, H, listed, alone):
        self.version, self.H, self.listed, self.alone = version, H, listed, alone

    def sign(self, key, subject, body, round=ZERO, series=ZERO, index=0):
        header = b"SAMG" + bytes([self.version, subject]) + round + identity(key) + series
        header += struct.pack("<IQ", index, len(body))
        return header + body + key.sign(header + self.H(body))

    def signed(self, message):
        return message[:114] + self.H(message[114:-64])

    def digest(self, message):
        return self.H(self.signed(message))

    def read(self, data, subjects):
        """The checks up to [E3]."""
        with Reader(data) as r:
            need(r.take(4) == b"SAMG", "malformed", "E1")
            need(r.uint(1) == self.version, "version", "E2")
            subject = r.choice(self.listed)
            fields = r.take(32), r.take(32), r.take(32), r.uint(4), r.take(r.uint(8))
            r.take(64)
        need(subject in subjects, "unexpected", "E3")
        return Message(subject, *fields, self.digest(data))

    def check(self, data, subjects, senders, round=ZERO):
        """`senders` is None if the receiver does not know them, and `round` if it checks later."""
        m = self.read(data, subjects)
        need(senders is None or m.sender in senders, "stranger", "E4")
        try:
            Ed25519PublicKey.from_public_bytes(m.sender).verify(data[-64:], self.signed(data))
        except InvalidSignature:
            raise Refusal("signature", "E5") from None
        need(round in (None, m.round), "wrong-round", "E6")
        need(m.subject not in self.alone or (m.series, m.index) == (ZERO, 0), "malformed", "E7")
        return m


ENVELOPE = Envelope(1, H, 7, [PROPOSAL, ANNOUNCEMENT])
sign, digest, envelope = ENVELOPE.sign, ENVELOPE.digest, ENVELOPE.check


class Series:
    """Checks a head at once, and each part when it is asked for."""

    form, requests = ENVELOPE, (QUERY, SUM)

    def __init__(self, messages, subjects, sender, round):
        self.rest, self.sender, self.index = iter(messages), sender, 0
        self.head = self.next(subjects, round)
        need(self.head.index == 0, "order", "E8")
        need(self.head.subject not in self.requests or self.head.series == ZERO, "order", "E8")

    def next(self, subjects, round):
        need((data := next(self.rest, None)) is not None, "missing", "E9")
        return self.form.check(data, subjects, [self.sender], round)

    def part(self):
        self.index += 1
        m = self.next([self.head.subject], self.head.round)
        need((m.series, m.index) == (self.head.digest, self.index), "order", "E8")
        return Reader(m.body)

    def end(self):
        need(next(self.rest, None) is None, "order", "E8")


def layout(r):
    """Reads a layout, and returns its stored tensors."""
    container, count, tensors = r.choice(3), r.uint(4), []
    need(1 <= count <= (1 if container == 2 else 65536), "malformed", "P1")
    for _ in range(count):
        name, dtype, kind, owner = r.take(r.uint(4)), r.choice(13), r.choice(4), r.uint(4)
        need(name.decode(errors="ignore").encode() == name, "malformed", "P1")
        need((axes := r.uint(1)) <= 32, "malformed", "P2")
        shape = tuple(r.uint(8) for _ in range(axes))
        need(math.prod(filter(None, shape)) <= 2**34, "malformed", "P2")
        need((kind == INTEGER) == (dtype > 3), "malformed", "P3")
        tensors.append(Tensor(name.decode(), dtype, kind, owner, shape, math.prod(shape)))
    need(len({t.name for t in tensors}) == count, "malformed", "P1")
    need(all(t.owner < count and tensors[t.owner][1:] == t[1:] for t in tensors), "malformed", "P4")
    stored = sorted((t for i, t in enumerate(tensors) if t.owner == i), key=lambda t: t[0].encode())
    need(sum(t.size for t in stored) <= 2**34, "malformed", "P2")
    return stored


def reference_digest(stored, reference, H=H):
    """`reference` is None, or maps each stored name to (dtype, the values' bytes)."""
    if reference is None:
        return ZERO
    data = b""
    for t in stored:
        dtype, values = reference[t.name]
        data += blob(t.name.encode()) + struct.pack("<BQ", dtype, t.size) + values
    return H(data)


class Rules:
    """The fields and conditions that the proposals of both versions have."""

    def read_rules(self, r):
        """From the mode to n."""
        self.mode, self.limit = r.choice(3), float(r.array("<f8"))
        self.robust, self.min_clients, self.quorum = self.mode == ROBUST, r.uint(4), r.uint(4)
        self.declared, self.all_pairs, self.rooted = r.choice(), r.choice(), r.choice()
        self.reducer, self.f, self.n = r.choice(4), r.uint(4), r.uint(4)

    def check_rules(self):
        need(1e-30 <= self.limit <= 1e30, "malformed", "P7")
        most = 1 if self.mode == TOTAL else 2**40
        need(all(1 <= d <= most for d in self.degrees), "malformed", "P8")
        need(self.mode == MEAN or not self.declared, "malformed", "P9")
        measured = self.all_pairs or self.rooted or self.reducer or self.f
        need(self.robust or not measured, "malformed", "P9")

    def make_groups(self):
        kinds = [PARAMETER], [RUNNING_MEAN, RUNNING_VARIANCE] + [INTEGER] * (not self.robust)
        self.groups = [[t for t in self.stored if t.kind in group] for group in kinds]
        self.sizes = [sum(t.size for t in group) for group in self.groups]
        need(self.sizes[0] if self.robust else sum(self.sizes), "malformed", "P5")
        integers = self.robust and any(t.kind == INTEGER and t.size for t in self.stored)
        need(not integers or self.reference != ZERO, "malformed", "P5")

    def allows(self, client, degree):
        return (1 if self.declared else self.degrees[client]) <= degree <= self.degrees[client]


class Terms(Rules):
    """A checked proposal, and what follows from it."""

    def __init__(self, proposal, aggregators=None):
        m = envelope(proposal, [PROPOSAL], aggregators)
        self.proposal, self.aggregator = proposal, m.sender
        with Reader(m.body) as r:
            self.key_holder, self.sealing, self.reference, self.plan = (
                r.take(32) for _ in range(4)
            )
            self.label = r.take(r.uint(4))
            self.read_rules(r)
            most = 256 if self.robust else 4096
            need(1 <= self.min_clients <= self.quorum <= self.n <= most, "malformed", "P6")
            self.degrees, self.stored = r.array("<u8", self.n).tolist(), layout(r)
            self.roster = [r.take(32) for _ in range(self.n)]
        self.make_groups()
        self.check_rules()
        need(len(set(self.roster)) == self.n, "malformed", "P10")
        need(m.sender not in [*self.roster, self.key_holder], "malformed", "P10")

        self.segments = []  # (group, first value, end, ciphertexts)
        for g, size in enumerate(self.sizes):
            step, width = (43690, 3) if g and not self.robust else (131072, 1)
            for first in range(0, size, step):
                end = min(first + step, size)
                self.segments.append((g, first, end, -(-(end - first) * width // N)))
        if not self.robust:
            self.plain_format(self.n, max(self.degrees) if self.declared else 1)

    def plain_format(self, n, h):
        self.L, self.D = n * h * 2**25, sum(self.degrees)
        self.delta, self.D2 = Q2 // (2 * (self.L + n) + 1), 1 << (self.D - 1).bit_length()
        V = max(self.delta // 2 - 128, 0) ** 2 // (100 * n) - 90000
        if V < N:
            return self.plain_format(n, h // 2)
        b0 = ((6 * V).bit_length() - 1) // 2
        self.dropped = b0, (((12 * V - 4**b0) // N).bit_length() - 1) // 2

    def pairs(self, k):
        rows = range(k + self.rooted)
        return [(i, j) for i in rows for j in range(i + 1) if i in (j, k) or self.all_pairs]


def announced(announcement, key_holder):
    """The terms, with `round` and `key` added."""
    m = envelope(announcement, [ANNOUNCEMENT], [key_holder])
    with Reader(m.body) as r:
        terms = Terms(r.take(r.uint(4)))
        terms.round, terms.key = m.digest, r.ciphertext(4, "A1")
    need(terms.key_holder == key_holder, "malformed", "A2")
    return terms
