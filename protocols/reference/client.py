"""Sections 3, 5 and 7, for a client."""

import os
import struct

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from . import encoding, hashing, private, query, ranges, repeats, shares
from .fields import ZERO, identity, need
from .layout import reference_digest
from .messages import UPLOAD, sign
from .parameters import announced
from .primitives import K, pack, seal
from .ring import N
from .verifier import verify

# The round parameters that [A9] compares with the client's configuration.
CONFIGURED = ("mode", "limit", "bits", "declared", "degrees", "all_pairs", "rooted", "reducer", "f")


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
        self.stated, self.levels, self.has_spoiled = None, [], False

    def check(self, announcement, reference=None):
        """Return the round's parameters, checked up to [A10]."""
        if self.label == b"":
            raise ValueError("a client that keeps state needs a label that is not empty")
        params, own = announced(announcement, self.aggregator), self.own
        need(params.is_current, "version", "P16")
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

    def degree(self, params, degree):
        client = params.roster.index(identity(self.key))
        degree = params.degrees[client] if degree is None else degree
        need(params.allows(client, degree), "degree", "U3")
        return degree

    def statement(self, announcement, model, reference=None, degree=None, attempt=0):
        """Return the messages of the update's statement, if the round takes any."""
        params = self.check(announcement, reference)
        if not params.has_statements:
            return []
        fields, stage = shares.FIELDS.pack(self.degree(params, degree), attempt), params.stating()
        self.stated, self.levels = model, ranges.levels_of(params, model, reference)
        if params.robust:
            level = struct.pack("<Q", *self.levels)
            return sealed(stage, self.key, X25519PrivateKey.generate(), fields, [level])
        y = ranges.statement(stage, self.levels, os.urandom)
        return upload(stage, self.key, [y], fields, os.urandom)

    def upload(self, announcement, model, reference=None, degree=None, attempt=0, signed=None):
        """Return the messages of an upload. `signed` is the ranges' message, after a statement."""
        params, random = self.check(announcement, reference), os.urandom
        degree = self.degree(params, degree)
        if params.has_statements:
            if model != self.stated:
                raise ValueError("this is not the update that the client has stated")
            agreed, client = ranges.read(params, signed), params.roster.index(identity(self.key))
            need(client in agreed.clients and degree <= agreed.total, "round", "G8")
            params = params.under(agreed)
        fits = params.robust or params.noise or encoding.fits(params, model, reference)
        if not fits and params.is_limited:
            raise ValueError("a value is outside the round's range")
        self.has_spoiled = not fits  # G9
        if params.noise:
            groups = [private.encode(params, model, reference, random)]
        else:
            groups = encoding.encode(params, model, reference, degree, random)
        fields = shares.FIELDS.pack(degree, attempt)
        return upload(params, self.key, groups, fields, random, self.has_spoiled)

    def result(self, announcement, release, reference=None):
        """Verify the release, and return the result."""
        return verify(self.check(announcement, reference), release, reference)


def upload(params, key, groups, fields, random, spoils=False):
    """Return the messages of an upload. `groups` has each group's coefficients."""
    fresh, segments = X25519PrivateKey.from_private_bytes(random(32)), []
    keys, dealt = shares.deal(params, random)
    keys = shares.expand(params, random(32)) if spoils else keys
    for segment in params.segments:
        coefficients = groups[segment.group][segment.g * segment.first : segment.g * segment.end]
        segments.append(encoding.encrypt(params, segment, keys[segment.key], coefficients, random))
    b = [encoding.ciphertexts(params, *x) for x in zip(params.segments, segments, strict=True)]
    projection = key_check = b""
    if params.robust:
        hashed = []
        for i in range(params.keys):
            mine = np.concatenate([b[x.number] for x in params.segments if x.key == i])
            hashed.append(hashing.robust(params, i, mine))
        projection = query.projection_digest([rows[:-1] for rows in hashed])
    else:
        y = np.frombuffer(random(3 * N), "u1") % 8 - 4.0
        key_check = encoding.encrypt(params, check := params.key_check(), keys[0], y, random)
        hashed = hashing.linear(params, [encoding.ciphertexts(params, check, key_check), *b])
    ending = projection, key_check, pack(hashed)
    segments.append(shares.bundle(params, key, fresh, fields, dealt, *ending))
    return sealed(params, key, fresh, fields, segments)
