"""Sections 3, 5 and 7, for a client."""

import math
import os

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from . import encoding, private, query, repeats, shares
from .fields import ZERO, Reader, identity, need
from .layout import DTYPES, read_values, reference_digest
from .messages import RELEASE, UPLOAD, Series, sign
from .parameters import TOTAL, announced
from .primitives import K, seal

PART = 4194048  # the bytes in a part of a release
# The round parameters that [A9] compares with the client's configuration.
CONFIGURED = ("mode", "limit", "declared", "degrees", "all_pairs", "rooted", "reducer", "f")


def sealed(params, key, fresh, fields, segments):
    """Return the upload messages of these segments."""
    sealing = K("secagg upload 2", params.id, identity(key), fresh, params.sealing)
    return [
        sign(key, UPLOAD, seal(sealing, index, data) + fields, params.id, identity(fresh), index)
        for index, data in enumerate(segments)
    ]


class Client:
    """`key` is the client's Ed25519 private key.

    `own` has its configuration: `committee`, `c`, `min_clients`, `quorum`, each of `CONFIGURED`,
    and any `allow_dominance`, `bounds` by name or `noise`, as [z, t].
    With a `label`, which its user sets anew for each round, it keeps state.
    """

    def __init__(self, key, own, aggregator, plan=ZERO, label=None):
        self.key, self.own, self.aggregator, self.plan = key, own, aggregator, plan
        self.label = label
        self.rounds = {}  # by label. A deployment would keep these on disk

    def check(self, announcement, reference=None):
        """Return the round's parameters, checked up to [A10]."""
        if self.label == b"":
            raise ValueError("a client that keeps state needs a label that is not empty")
        params, own = announced(announcement, self.aggregator), self.own
        need(params.safeguarded, "version", "P16")
        need(params.has_committee(own["committee"], own["c"]), "policy", "A5")
        need(identity(self.key) in params.roster, "stranger", "A6")
        need(params.meets_minimum(own["min_clients"]), "policy", "A7")
        need(own.get("allow_dominance") or not params.allow_dominance, "policy", "A13")
        need(params.plan == self.plan, "mismatch", "A8")
        need(self.label in (None, params.label), "wrong-round", "A10")
        need(params.reference == reference_digest(params.stored, reference), "mismatch", "A8")
        same = all(getattr(params, name) == own[name] for name in CONFIGURED)
        same = same and params.bounds == own.get("bounds", {}) and params.noise == own.get("noise")
        need(same and params.quorum >= own["quorum"], "policy", "A9")
        need(params.topic == repeats.topic(params, reference), "malformed", "A14")
        if self.label:
            need(self.rounds.setdefault(self.label, params.id) == params.id, "wrong-round", "A10")
        return params

    def upload(
        self, announcement, model, reference=None, degree=None, attempt=0, random=os.urandom
    ):
        params = self.check(announcement, reference)
        client = params.roster.index(identity(self.key))
        degree = params.degrees[client] if degree is None else degree
        need(params.allows(client, degree), "degree", "U3")
        if params.noise:
            groups = [private.encode(params, model, reference, random)]
        else:
            groups = [
                encoding.encode(params, group, model, reference, degree, random) for group in (0, 1)
            ]
        return upload(params, self.key, groups, shares.FIELDS.pack(degree, attempt), random)

    def result(self, announcement, release):
        """Return the error bound and the result."""
        params = announced(announcement, self.aggregator)
        series = Series(release, [RELEASE], params.aggregator, params.id)
        with Reader(series.head.body) as r:
            bound = float(r.array("<f8"))
        need(0 <= bound < math.inf, "malformed", "D5")
        stored, data = params.stored, b""
        if params.mode == TOTAL:
            stored = [x._replace(dtype=8 if x.dtype > 3 else max(x.dtype, 2)) for x in stored]
        size = sum(x.size * DTYPES[x.dtype].itemsize for x in stored)
        while len(data) < size:
            with series.part() as r:
                data += r.take(min(PART, size - len(data)))
        series.end()
        return bound, read_values(stored, data)


def upload(params, key, groups, fields, random):
    """Return the messages of an upload. `groups` has each group's coefficients."""
    fresh, (keys, dealt) = (
        X25519PrivateKey.from_private_bytes(random(32)),
        shares.deal(params, random),
    )
    segments = []
    for segment in params.segments:
        g = params.g[segment.group]
        coefficients = groups[segment.group][g * segment.first : g * segment.end]
        segments.append(encoding.encrypt(params, segment, keys[segment.key], coefficients, random))
    projection = b""
    if params.robust:
        b, u = [encoding.ciphertexts(params, data) for data in segments], []
        for i in range(params.keys):
            mine = np.concatenate([b[x.number] for x in params.segments if x.key == i])
            u.append(query.project(query.public(params, i), mine))
        projection = query.projection_digest(u)
    segments.append(shares.bundle(params, key, fresh, fields, dealt, projection))
    return sealed(params, key, fresh, fields, segments)
