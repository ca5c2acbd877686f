"""Section 10: a client's metrics message, a key holder's answer, and the aggregator's means."""

import math
import os
import re
import struct
from collections import namedtuple
from fractions import Fraction

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .fields import Reader, Refusal, blob, flags, identity, need
from .messages import ANSWER, SUM, UPLOAD, digest, envelope, read_long, sign, write_long
from .parameters import offers_field
from .primitives import D, K, below
from .ring import centre

PRIME = 2**255 - 19
NAME = re.compile("[^\0-\x1f\x7f-\x9f\u2028\u2029]{1,64}")

Metrics = namedtuple("Metrics", "client envelope degree names heading encrypted")


def V(seed, count):
    r = Reader(blake3(key=seed).digest(64 * count))
    return [r.uint(64) % PRIME for _ in range(count)]


def pack(numbers):
    return b"".join((number % PRIME).to_bytes(32, "little") for number in numbers)


def share_cipher(params, sender, index, private, public):
    context = sender + params.holders[index]
    return AESGCM(K("secagg metric share 2", params.id, context, private, public))


def pads(params, sender, names, private, public):
    seed = K("secagg metric pad 2", params.id, sender, private, public)
    return dict(zip(names, V(seed, len(names)), strict=True))


def write(params, key, values, degree, random=os.urandom):
    """Return a client's metrics message. `values` maps names to numbers."""
    fresh, sender = X25519PrivateKey.from_private_bytes(random(32)), identity(key)
    names, polynomials = sorted(values, key=str.encode), []
    for name, pad in pads(params, sender, names, fresh, params.sealing).items():
        X = round(degree * Fraction(values[name]) * 2**100)
        blur = abs(X) // 2**11
        total = X + below(2 * blur + 1, random) - blur + pad
        polynomials.append([total, *(below(PRIME, random) for _ in range(params.c))])
    body = heading = struct.pack("<QB", degree, len(names)) + b"".join(
        blob(name.encode()) for name in names
    )
    for j, round_key in enumerate(params.round_keys):
        shares = pack(sum(a * (j + 1) ** e for e, a in enumerate(f)) for f in polynomials)
        body += share_cipher(params, sender, j, fresh, round_key).encrypt(
            bytes(12), shares, heading
        )
    return sign(key, UPLOAD, body, D("metrics", params.id), identity(fresh))


def read(params, data):
    m = envelope(data, [UPLOAD], params.roster, D("metrics", params.id))
    client = params.roster.index(m.sender)
    with Reader(m.body) as r:
        degree, count = r.uint(8), r.uint(1)
        allowed = max(params.degrees) == 1 or params.allows(client, degree)
        in_range = m.index == 0 and 1 <= degree <= 2**40 and 1 <= count <= 32
        need(allowed and in_range, "malformed", "N1")
        names = [r.take(r.uint(4)) for _ in range(count)]
        texts = [name.decode(errors="ignore") for name in names]
        need(names == sorted(set(map(str.encode, texts))), "malformed", "N2")
        need(all(map(NAME.fullmatch, texts)), "malformed", "N2")
        heading, encrypted = r.data[: r.at], [r.take(32 * count + 16) for _ in range(params.k)]
    return Metrics(client, m, degree, texts, heading, encrypted)


def open_shares(params, index, round_key, sent):
    """Return a key holder's share of each name in a message."""
    cipher = share_cipher(params, sent.envelope.sender, index, round_key, sent.envelope.series)
    try:
        r = Reader(cipher.decrypt(bytes(12), sent.encrypted[index], sent.heading))
    except InvalidTag:
        raise Refusal("malformed", "N6") from None
    return {name: r.uint(32) for name in sent.names}


def cohorts(params, messages):
    """Return the messages that are summed for each name that has a cohort, in the names' order."""
    names = sorted({name for x in messages for name in x.names}, key=str.encode)
    having = {name: [x for x in messages if name in x.names] for name in names}
    return {name: c for name, c in having.items() if params.is_cohort([x.degree for x in c])}


def answer(params, index, round_key, panel, messages, request):
    """Return the body of a key holder's answer. `request` is the digest of the request's head."""
    shares = {x.client: open_shares(params, index, round_key, x) for x in messages}
    factor = math.prod((j + 1) * pow(j - index, -1, PRIME) for j in panel if j != index)
    numbers = [
        factor * sum(shares[x.client][name] for x in cohort)
        for name, cohort in cohorts(params, messages).items()
    ]
    for other in set(panel) - {index}:
        context = params.holders[min(index, other)] + params.holders[max(index, other)] + request
        seed = K("secagg metric mask 2", params.id, context, round_key, params.round_keys[other])
        masks, direction = V(seed, len(numbers)), 1 if index < other else -1
        numbers = [x + direction * mask for x, mask in zip(numbers, masks, strict=True)]
    return pack(numbers)


class Collector:
    """The aggregator's part. It checks the metrics messages, and asks the first key holders."""

    def __init__(self, params, key, sealing, messages):
        self.params, self.pads, sent = params, {}, []
        for data in messages:
            sent.append((x := read(params, data), data))
            self.pads[x.client] = pads(
                params, x.envelope.sender, x.names, sealing, x.envelope.series
            )
        sent.sort(key=lambda pair: pair[0].client)
        self.cohorts = cohorts(params, [x for x, _ in sent])
        self.panel = params.holders[: params.smallest_panel(False)]
        body = offers_field(params.offers) + flags(range(len(self.panel)), params.k)
        body += struct.pack("<I", len(sent)) + b"".join(blob(data) for _, data in sent)
        self.request = write_long(key, SUM, body, D("metrics", params.id))

    def unrounded(self, answers):
        """Return each name's exact mean. `answers` maps holders to their messages."""
        rows, means = [], {}
        for holder in filter(answers.__contains__, self.panel):
            head, body = read_long(answers[holder], [ANSWER], holder, D("metrics", self.params.id))
            need(head.series == digest(self.request[0]), "wrong-round", "R3")
            with Reader(body) as r:
                rows.append({name: r.uint(32) for name in self.cohorts})
        need(len(rows) == len(self.panel), "round", "N10")
        for name, cohort in self.cohorts.items():
            total = sum(row[name] for row in rows) - sum(self.pads[x.client][name] for x in cohort)
            means[name] = centre(total, PRIME) / (2**100 * sum(x.degree for x in cohort))
        return means

    def means(self, answers):
        exact = self.unrounded(answers)
        return {name: float(f"{x:.3g}") for name, x in exact.items() if abs(x) <= 1.001e18}  # N11
