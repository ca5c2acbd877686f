"""Sections 3, 5 and 7, for a client. A model is as in version 1's `client`."""

import os

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from ..client import read_release
from ..wire import RELEASE, UPLOAD, ZERO, identity, need, reference_digest
from . import encoding, private, shares
from .messages import Series, inherited, sign
from .primitives import H, K, seal
from .terms import announced

SETTINGS = ("mode", "limit", "declared", "degrees", "all_pairs", "rooted", "reducer", "f")


def sealed(t, key, fresh, fields, segments):
    """The upload messages of these segments."""
    sealing = K("secagg upload 2", t.id, identity(key), fresh, t.sealing)
    return [
        sign(key, UPLOAD, seal(sealing, index, data) + fields, t.id, identity(fresh), index)
        for index, data in enumerate(segments)
    ]


class Client:
    """`key` is the client's Ed25519 private key.

    `own` has its settings: `committee`, `c`, `min_clients`, `quorum`, each of `SETTINGS`,
    and any `bounds` by name or `noise`, as [z, t].
    With a `label`, which its user sets anew for each round, it keeps state.
    """

    def __init__(self, key, own, aggregator=None, plan=ZERO, label=None):
        self.key, self.own, self.aggregator, self.plan = key, own, aggregator, plan
        self.label = label
        self.rounds = {}  # by label. A deployment would keep these on disk

    def check(self, announcement, reference=None):
        if self.label == b"":
            raise ValueError("a client that keeps state needs a label that is not empty")
        t, own = announced(announcement, self.aggregator), self.own
        need(t.has_committee(own["committee"], own["c"]), "policy", "A5")
        need(identity(self.key) in t.roster, "stranger", "A6")
        need(t.min_clients >= own["min_clients"], "policy", "A7")
        need(t.plan == self.plan, "mismatch", "A8")
        need(self.label in (None, t.label), "wrong-round", "A10")
        need(t.reference == reference_digest(t.stored, reference, H), "mismatch", "A8")
        same = all(getattr(t, name) == own[name] for name in SETTINGS)
        same = same and t.bounds == own.get("bounds", {}) and t.noise == own.get("noise")
        need(same and t.quorum >= own["quorum"], "policy", "A9")
        if self.label:
            need(self.rounds.setdefault(self.label, t.id) == t.id, "wrong-round", "A10")
        return t

    def upload(
        self, announcement, model, reference=None, degree=None, attempt=0, random=os.urandom
    ):
        t = self.check(announcement, reference)
        seat = t.roster.index(identity(self.key))
        degree = t.degrees[seat] if degree is None else degree
        need(t.allows(seat, degree), "degree", "U3")
        if t.noise:
            groups = [private.encode(t, model, reference, random)]
        else:
            groups = [encoding.encode(t, group, model, reference, degree) for group in (0, 1)]
        return upload(t, self.key, groups, shares.FIELDS.pack(degree, attempt), random)

    def result(self, announcement, release):
        """The error bound and the result."""
        t = announced(announcement, self.aggregator)
        with inherited("D5"):
            return read_release(t, Series(release, [RELEASE], t.aggregator, t.id))


def upload(t, key, groups, fields, random):
    """The messages for each group's coefficients."""
    fresh, (keys, dealt) = X25519PrivateKey.from_private_bytes(random(32)), shares.deal(t, random)
    segments = []
    for segment in t.segments:
        g = t.g[segment.group]
        coefficients = groups[segment.group][g * segment.first : g * segment.end]
        segments.append(encoding.encrypt(t, segment, keys[segment.key], coefficients, random))
    return sealed(t, key, fresh, fields, [*segments, shares.parcel(t, key, fresh, fields, dealt)])
