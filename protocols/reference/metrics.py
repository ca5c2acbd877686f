"""Section 10: a client's metrics message, and a key holder's part in the means."""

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

from .fields import Reader, Refusal, blob, identity, need
from .messages import UPLOAD, envelope, sign
from .primitives import D, K
from .private import below

PRIME = 2**255 - 19
NAME = re.compile("[^\0-\x1f\x7f-\x9f\u2028\u2029]{1,64}")

Metrics = namedtuple("Metrics", "client digest degree shares")  # `shares` are by name


def V(seed, count):
    r = Reader(blake3(key=seed).digest(64 * count))
    return [r.uint(64) % PRIME for _ in range(count)]


def pack(numbers):
    return b"".join((number % PRIME).to_bytes(32, "little") for number in numbers)


def share_cipher(params, sender, index, private, public):
    context = sender + params.holders[index]
    return AESGCM(K("secagg metric share 2", params.id, context, private, public))


def write(params, key, values, degree, random=os.urandom):
    """Return a client's metrics message. `values` maps names to numbers."""
    fresh, sender = X25519PrivateKey.from_private_bytes(random(32)), identity(key)
    names, polynomials = sorted(values, key=str.encode), []
    pads = V(K("secagg metric pad 2", params.id, sender, fresh, params.sealing), len(names))
    for name, pad in zip(names, pads, strict=True):
        X = round(degree * Fraction(values[name]) * 2**100)
        blur = abs(X) // 2**24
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


def read(params, index, round_key, data):
    """Check a metrics message, and open the shares of the key holder with this index."""
    m = envelope(data, [UPLOAD], params.roster, D("metrics", params.id))
    client = params.roster.index(m.sender)
    with Reader(m.body) as r:
        degree, count = r.uint(8), r.uint(1)
        allowed = max(params.degrees) == 1 or params.allows(client, degree)
        in_range = m.index == 0 and 1 <= degree <= 2**40 and 1 <= count <= 32
        need(allowed and in_range, "malformed", "§10")
        names = [r.take(r.uint(4)) for _ in range(count)]
        texts = [name.decode(errors="ignore") for name in names]
        need(names == sorted(set(map(str.encode, texts))), "malformed", "§10")
        need(all(map(NAME.fullmatch, texts)), "malformed", "§10")
        heading, encrypted = r.data[: r.at], [r.take(32 * count + 16) for _ in range(params.k)]
    try:
        cipher = share_cipher(params, m.sender, index, round_key, m.series)
        r = Reader(cipher.decrypt(bytes(12), encrypted[index], heading))
    except InvalidTag:
        raise Refusal("malformed", "§10") from None
    return Metrics(client, m.digest, degree, {name: r.uint(32) for name in names})


def cohort(params, having):
    """Return the messages that are summed, of those that have a name. That may be none."""
    having = list(having)
    while not params.is_cohort([x.degree for x in having]):
        if len(having) <= params.min_clients:
            return []
        having.remove(max(having, key=lambda x: x.degree))
    return having


def answer(params, index, round_key, panel, messages, request):
    """Return the body of a key holder's answer. `request` is the digest of the request's head."""
    factor = math.prod((j + 1) * pow(j - index, -1, PRIME) for j in panel if j != index)
    numbers = [
        factor * sum(x.shares[name] for x in members)
        for name in sorted({name for x in messages for name in x.shares})
        if (members := cohort(params, (x for x in messages if name in x.shares)))
    ]
    for other in set(panel) - {index}:
        context = params.holders[min(index, other)] + params.holders[max(index, other)] + request
        seed = K("secagg metric mask 2", params.id, context, round_key, params.round_keys[other])
        masks, direction = V(seed, len(numbers)), 1 if index < other else -1
        numbers = [x + direction * mask for x, mask in zip(numbers, masks, strict=True)]
    return pack(numbers)
