"""The vectors' parties, and the valid messages of a round among them.

Wherever any bits would do, the sealed bytes are zeros, so that the messages compress.
"""

import struct

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import encoding, parameters, shares
from reference.client import CONFIGURED
from reference.fields import ZERO, Reader, blob, flags, identity
from reference.messages import (
    ANNOUNCEMENT,
    OFFER,
    PROPOSAL,
    UPLOAD,
    digest,
    parse,
    sign,
    write_long,
)
from reference.primitives import D, H, K, seal

from .suite import Suite, layout, step

SERVER, STRANGER, *_KEYS = (Ed25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in range(10))
CLIENTS, HOLDERS = _KEYS[:4], _KEYS[4:]
SEALING, FRESH, FRESH2, *ROUND_KEYS = (
    X25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in range(10, 17)
)
ROSTER, COMMITTEE = list(map(identity, CLIENTS)), list(map(identity, HOLDERS))
MANY = ROSTER + [i.to_bytes(32, "big") for i in range(4, 4097)]
W = (b"w", 2, 0, 0, (2,))  # name, dtype, kind, owner, shape
COUNT, MEAN = (b"x", 8, 3, 1, (1,)), (b"x.running_mean", 2, 1, 1, (1,))
DEFAULTS = {
    "sealing": identity(SEALING), "reference": ZERO, "plan": ZERO, "keys": 1, "c": 1,
    "committee": COMMITTEE[:3], "label": b"round 1", "mode": 0, "limit": 64.0, "min_clients": 2,
    "quorum": 2, "declared": 0, "all_pairs": 0, "rooted": 0, "reducer": 0, "f": 0, "degrees": None,
    "roster": ROSTER, "extensions": b"\0", "container": 0, "tensors": [W, COUNT],
    "described": b"\0",
}  # fmt: skip
ROBUST = {"mode": 2, "limit": 256.0, "all_pairs": 1, "tensors": [W]}
ALONE, FOUR = {"committee": COMMITTEE[:1], "c": 0}, {"committee": COMMITTEE}
STATED = {"declared": 1, "degrees": [5000] * 4}
SUITE = Suite([SERVER, *_KEYS], STRANGER)
add, edit = SUITE.add, SUITE.edit


def fields(changes):
    p = DEFAULTS | changes
    return p | {"degrees": p["degrees"] or [1] * len(p["roster"])}


def configuration(changes):
    p = fields(changes)
    own = {name: p[name] for name in ("c", "quorum", *CONFIGURED)}
    return own | {"committee": [holder.hex() for holder in p["committee"]]}


def agreeing(changes):
    """Return the further setup of a party whose own configuration has these changes too."""
    return {name: x for name, x in configuration(changes).items() if x != PARTIES[name]}


PARTIES = {
    "client": CLIENTS[0].private_bytes_raw().hex(),
    "aggregator": SERVER.private_bytes_raw().hex(),
    "sealing": SEALING.private_bytes_raw().hex(),
    "key-holders": [key.private_bytes_raw().hex() for key in HOLDERS],
    "round-keys": [key.private_bytes_raw().hex() for key in ROUND_KEYS],
    "holder": 0,
    "known": [member.hex() for member in ROSTER],
    "min_clients": 2,
    "label": DEFAULTS["label"].hex(),
} | configuration({})


class Draft:
    """A proposal with its offers and its announcement, whether or not it is valid."""

    def __init__(self, **changes):
        p, self.changes = fields(changes), changes
        self.description = layout(p["container"], p["tensors"]) + p["described"]
        body = p["sealing"] + p["reference"] + p["plan"] + D("model", self.description)
        body += bytes([p["keys"], p["c"], len(p["committee"])]) + b"".join(p["committee"])
        rules = "mode limit min_clients quorum declared all_pairs rooted reducer f"
        body += blob(p["label"]) + struct.pack("<BdII4BI", *map(p.get, rules.split()))
        body += struct.pack(f"<I{len(p['roster'])}Q", len(p["roster"]), *p["degrees"])
        self.body = body + b"".join(p["roster"]) + p["extensions"]
        self.proposal, self.id = (
            sign(SERVER, PROPOSAL, self.body),
            D("proposal", identity(SERVER) + self.body),
        )
        self.offers = [self.offer(COMMITTEE.index(h)) for h in p["committee"] if h in COMMITTEE]
        self.announcement = self.announce(self.offers)

    def offer(self, holder, key=None):
        return sign(HOLDERS[holder], OFFER, key or identity(ROUND_KEYS[holder]), self.id)

    def announce(self, offers, description=None):
        body = self.body + parameters.offers_field(offers) + blob(description or self.description)
        return sign(SERVER, ANNOUNCEMENT, body)


class Round(Draft):
    """A valid round, and the steps that lead each role to its open state."""

    def __init__(self, offers=None, **changes):
        """`offers` makes other offers than the whole committee's, from the draft."""
        super().__init__(**changes)
        if offers:
            self.offers = offers(self)
            self.announcement = self.announce(self.offers)
        self.params, self.setup = parameters.announced(self.announcement), agreeing(changes)
        self.proposed = step("propose", self.proposal, self.description)
        self.opened = step("offers", *self.offers, announcement=H(self.announcement).hex())
        self.openings = {
            "client": [step("announcement", self.announcement)],
            "aggregator": [self.proposed, self.opened],
            "key-holder": [step("proposal", self.proposal)],
        }

    def add(self, label, name, role, *steps, **setup):
        add(label, name, role, *self.openings[role], *steps, **self.setup | setup)

    def refuse_each(self, role, before, good, faults):
        SUITE.refuse_each(role, [*self.openings[role], *before], good, faults, **self.setup)

    def commitment(self, client, degree=1, attempt=0, fresh=FRESH, encrypted_shares=None):
        stated = shares.FIELDS.pack(degree, attempt)
        return shares.commit(
            self.params, CLIENTS[client], fresh, stated, encrypted_shares or [b""] * self.params.k
        )

    def upload(self, client, index=0, degree=1, attempt=0, fresh=FRESH, start=None):
        """Return a segment that begins with `start`, or a bundle that has its commitment."""
        params, key = self.params, CLIENTS[client]
        if index == len(params.segments):
            size = sum(shares.bundle_lengths(params))
            start = start or self.commitment(client, degree, attempt, fresh)
        else:
            size = encoding.length(params, params.segments[index])
        sealed = seal(
            K("secagg upload 2", params.id, identity(key), fresh, params.sealing),
            index,
            start or b"",
        )
        body = sealed.ljust(size, b"\0") + shares.FIELDS.pack(degree, attempt)
        return sign(key, UPLOAD, body, params.id, identity(fresh), index)

    def uploads(self, *clients, contents=(), **options):
        last, starts = len(self.params.segments), dict(enumerate(contents))
        return [
            step(
                "upload", self.upload(client, i, start=starts.get(i), **options), complete=i == last
            )
            for client in clients
            for i in range(last + 1)
        ]

    def request(self, subject, body):
        return write_long(SERVER, subject, body, self.params.id)

    def listing(self, commitments):
        """`commitments` maps client indices to share commitments."""
        digests = {client: digest(commitment) for client, commitment in commitments.items()}
        return flags(commitments, self.params.n) + shares.uploads_digest(
            digests, sorted(commitments)
        )

    def shares_body(self, index, items, offers=None):
        """Return the body of a request for shares. An item is a commitment and its share."""
        body = parameters.offers_field(offers or self.offers) + struct.pack(
            "<BI", index, len(items)
        )
        return body + b"".join(
            blob(commitment) + blob(encrypted_share) for commitment, encrypted_share in items
        )

    def bundle(self, message):
        """Return the commitment and the encrypted shares in an upload's last message."""
        params, m = self.params, parse(message, [UPLOAD])
        key = K("secagg upload 2", params.id, m.sender, SEALING, m.series)
        commitment, *encrypted_shares, _ = map(
            Reader(seal(key, m.index, m.body)).take, shares.bundle_lengths(params)
        )
        return commitment, encrypted_shares
