"""The vectors' parties, and the valid messages of a round among them.

Wherever any bits would do, the sealed bytes are zeros, so that the messages compress.
"""

import copy
import math
import struct

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import encoding, hashing, parameters, shares
from reference.client import CONFIGURED
from reference.fields import ZERO, blob, flags, identity
from reference.holder import KeyHolder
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
from reference.primitives import ROW, D, H, K, log, seal
from reference.ring import N

from .suite import Suite, layout, step

SERVER, STRANGER, *_KEYS = (Ed25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in range(10))
CLIENTS, HOLDERS = _KEYS[:4], _KEYS[4:]
SEALING, FRESH, FRESH2, *ROUND_KEYS = (
    X25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in range(10, 17)
)
ROSTER, COMMITTEE = list(map(identity, CLIENTS)), list(map(identity, HOLDERS))
# These too make offers if they are in the committee, as a committee of 32 needs 17.
FURTHER = [Ed25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in range(17, 30)]
OFFERING = {identity(key): key for key in (SERVER, *FURTHER)}
MANY = ROSTER + [i.to_bytes(32, "big") for i in range(4, 4097)]
W = (b"w", 2, 0, 0, (2,))  # name, dtype, kind, owner, shape
COUNT, MEAN = (b"x", 8, 3, 1, (1,)), (b"x.running_mean", 2, 1, 1, (1,))
DEFAULTS = {
    "sealing": identity(SEALING), "reference": ZERO, "plan": ZERO, "keys": 1, "c": 1,
    "committee": COMMITTEE[:3], "label": b"round 1", "mode": 0, "limit": 64.0, "min_clients": 2,
    "quorum": 2, "declared": 0, "all_pairs": 0, "rooted": 0, "reducer": 0, "f": 0, "degrees": None,
    "roster": ROSTER, "container": 0, "tensors": [W, COUNT], "described": b"\0",
    "allow_dominance": 0, "may_reveal": [], "entries": [], "bits": 0,
}  # fmt: skip
ROBUST = {"mode": 2, "limit": 256.0, "all_pairs": 1, "tensors": [W]}
AUTOMATIC = {"limit": 0.0, "tensors": [(b"v", 2, 0, 0, (257,)), (b"w", 2, 0, 1, (2,))]}
ALONE, FOUR = {"committee": COMMITTEE[:1], "c": 0}, {"committee": COMMITTEE}
FIVE = {"committee": [*COMMITTEE, identity(STRANGER)]}
THREE = {"min_clients": 3, "quorum": 3}  # clients, where ALONE, FOUR and FIVE count key holders
STATED = {"declared": 1, "degrees": [5000] * 4}
# A name, the round's changes, the sample counts, and whether those are a cohort.
DOMINANCE = [
    ("the rest are 5% of the largest", THREE, (60, 2000, 1999, 40), True),
    ("the rest are under 5%", THREE, (60, 2001, 1999, 40), False),
    (
        "min_clients of 4 leaves aside two",
        {"min_clients": 4, "quorum": 4},
        (60, 2000, 99, 40),
        True,
    ),
    ("min_clients of 2, and 5%", {}, (1, 20), True),
    ("min_clients of 2, and under 5%", {}, (1, 21), False),
    ("min_clients of 1", {"min_clients": 1, "quorum": 1}, (1, 5000), True),
    ("dominance is allowed", THREE | {"allow_dominance": 1}, (1, 5000, 1), True),
]
SUITE = Suite([SERVER, *_KEYS], STRANGER)
add, edit = SUITE.add, SUITE.edit


def tensors(*forms):
    """Return the changes for tensors named 0, 1, …. Each form is a dtype, a kind and a size."""
    return {"tensors": [(b"%d" % i, *form, i, (size,)) for i, (*form, size) in enumerate(forms)]}


def fields(changes):
    p = DEFAULTS | changes
    return p | {"degrees": p["degrees"] or [1] * len(p["roster"])}


def configuration(changes):
    p = fields(changes)
    names = "c", "min_clients", "quorum", "allow_dominance", *CONFIGURED
    own = {name: p[name] for name in names}
    return own | {name: [x.hex() for x in p[name]] for name in ("committee", "may_reveal")}


def safeguards(p):
    """Return the content of that extension.

    Unless `p` has others, the counts suit the layout, and the topic a round without a reference.
    """
    is_statistics = p["mode"] == 1 and not p["entries"]
    topic = p.get("topic", D("statistics", identity(SERVER)) if is_statistics else ZERO)
    rank = (len(p["roster"]) + 299) // 166 if p["all_pairs"] else 1
    size = sum(math.prod(shape) for _, _, kind, _, shape in p["tensors"] if kind == 0)
    suited = [max(rank + 2, -(-size // N)), *[rank + 2] * (p["keys"] - 1)]
    counts, named = p.get("counts", suited if p["mode"] == 2 else []), p["may_reveal"]
    content = topic + struct.pack("<BI", p["allow_dominance"], len(named)) + b"".join(named)
    return content + struct.pack(f"<B{len(counts)}I", len(counts), *counts)


def format_of(p):
    """Return the content of that extension. Unless `p` has others, the primes suit a limit."""
    more = log(len(p["roster"]))
    w = 27 + more + (log(max(p["degrees"])) if p["declared"] else 0)
    return bytes([p.get("primes", 2 + (p["mode"] == 2 or w > min(45, 54 - more))), p["bits"]])


def extension(tag, content):
    return struct.pack("<H", tag) + blob(content)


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
    "label": DEFAULTS["label"].hex(),
} | configuration({})


class Draft:
    """A proposal with its offers and its announcement, whether or not it is valid.

    Its extensions are `entries` and the three that every round has, unless `extensions` has all.
    """

    def __init__(self, **changes):
        p, self.changes = fields(changes), changes
        self.description = layout(p["container"], p["tensors"]) + p["described"]
        body = p["sealing"] + p["reference"] + p["plan"] + D("model", self.description)
        body += bytes([p["keys"], p["c"], len(p["committee"])]) + b"".join(p["committee"])
        rules = "mode limit min_clients quorum declared all_pairs rooted reducer f"
        body += blob(p["label"]) + struct.pack("<BdII4BI", *map(p.get, rules.split()))
        body += struct.pack(f"<I{len(p['roster'])}Q", len(p["roster"]), *p["degrees"])
        entries = [*p["entries"], extension(3, safeguards(p)), extension(4, format_of(p))]
        entries.append(extension(5, p.get("hash", b"\1")))
        extensions = p.get("extensions", bytes([len(entries)]) + b"".join(entries))
        self.body = body + b"".join(p["roster"]) + extensions
        self.proposal, self.id = (
            sign(SERVER, PROPOSAL, self.body),
            D("proposal", identity(SERVER) + self.body),
        )
        offers = {h: self.offer(j) for j, h in enumerate(COMMITTEE)}
        for h in OFFERING.keys() & p["committee"]:
            offers[h] = sign(OFFERING[h], OFFER, identity(FRESH), self.id)
        self.offers = [offers[h] for h in p["committee"] if h in offers]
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
        self.whole = self.params  # `staged` replaces `params`, and not this
        self.proposed = step("propose", self.proposal, self.description)
        self.opened = step("offers", *self.offers, announcement=H(self.announcement).hex())
        self.openings = {
            "client": [step("announcement", self.announcement)],
            "aggregator": [self.proposed, self.opened],
            "key-holder": [step("proposal", self.proposal)],
        }

    def staged(self, params, *steps):
        """Return the round at the stage of `params`, to which these steps lead its aggregator."""
        other, steps = copy.copy(self), [*self.openings["aggregator"], *steps]
        other.params, other.openings = params, self.openings | {"aggregator": steps}
        return other

    def add(self, label, name, role, *steps, **setup):
        add(label, name, role, *self.openings[role], *steps, **self.setup | setup)

    def refuse_each(self, role, before, good, faults):
        SUITE.refuse_each(role, [*self.openings[role], *before], good, faults, **self.setup)

    def commitment(
        self,
        client,
        degree=1,
        attempt=0,
        fresh=FRESH,
        *,
        encrypted_shares=None,
        projection=None,
        hashed=None,
    ):
        """The hash is that of zeros unless it is given, and the projection digest suits it."""
        params, stated = self.params, shares.FIELDS.pack(degree, attempt)
        hashed, size = hashed or self.hashed(), hashing.length(params) // params.keys
        if projection is None:
            u = (hashed[at : at + size - 3 * ROW] for at in range(0, len(hashed), size))
            projection = D("projection", b"".join(u)) if params.robust else b""
        ending = encrypted_shares or [b""] * params.k, projection, hashed
        return shares.commit(params, CLIENTS[client], fresh, stated, *ending)

    def numbers(self, segment, row, w):
        """Return a linear segment that begins with these numbers, packed at w bits."""
        b = np.zeros(N, object)
        b[: len(row)] = [x % 2**segment.w if x < 0 else x for x in row]
        return (encoding.pack_linear(b, w) if row else b"").ljust(
            segment.ciphertexts * 512 * w, b"\0"
        )

    def hashed(self, rows=(), check=()):
        """Return the hash of segments and a key check that begin with these numbers."""
        params, terms = self.params, [[] for _ in range(hashing.rows(self.params))]
        for x, row in zip(params.checked(), [check, *rows], strict=False):
            numbers = [[i, v % 2**x.w if x.w else v] for i, v in enumerate(row) if v]
            sources = [("a", t) for t in range(params.R)] + [("g", 0)] * params.robust
            for i, (purpose, t) in enumerate(sources if numbers else ()):
                seed = encoding.seed(params, purpose, x).hex()
                terms[x.key * len(sources) + i].append([seed, x.r, t, numbers])
        return b"".join(SUITE.hashed(params.r, each) for each in terms)

    def bundled(self, commitment, hashed, check=()):
        """Return a share bundle whose encrypted shares are zeros."""
        params, (_, *lengths, _, _, _) = self.params, shares.bundle_lengths(self.params)
        x = params.key_check()
        key_check = b"" if params.robust else self.numbers(x, check, x.w)
        return commitment + bytes(sum(lengths)) + key_check + hashed

    def upload(self, client, index=0, degree=1, attempt=0, fresh=FRESH, start=None):
        """Return a segment that begins with `start`, or a bundle of that and then zeros."""
        params, key = self.params, CLIENTS[client]
        if index == len(params.segments):
            size = sum(shares.bundle_lengths(params))
            start = (start or self.commitment(client, degree, attempt, fresh)).ljust(size, b"\0")
        else:
            size = encoding.length(params, params.segments[index])
        sealing = K("secagg upload 2", params.id, identity(key), fresh, params.sealing)
        body = seal(sealing, index, start or b"").ljust(size, b"\0")
        body += shares.FIELDS.pack(degree, attempt)
        message = sign(key, UPLOAD, body, params.id, identity(fresh), index)
        return SUITE.sealed(message, sealing, index, start) if start else message

    def uploads(self, *clients, contents=(), **options):
        last, starts = len(self.params.segments), dict(enumerate(contents))
        return [
            step(
                "upload", self.upload(client, i, start=starts.get(i), **options), complete=i == last
            )
            for client in clients
            for i in range(last + 1)
        ]

    def key_holder(self, holder, memory=None):
        """Return the reference as this key holder, whose answers the vectors expect."""
        p = self.params
        names = "aggregator", "committee", "c", "min_clients", "allow_dominance", "may_reveal"
        own = {name: getattr(p, name) for name in names} | {"known": p.roster}
        memory = {} if memory is None else memory
        return KeyHolder(HOLDERS[holder], ROUND_KEYS[holder], self.proposal, own, memory)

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
        body = parameters.offers_field(offers or self.offers) + blob(self.params.stage)
        body += struct.pack("<BI", index, len(items))
        return body + b"".join(
            blob(commitment) + blob(encrypted_share) for commitment, encrypted_share in items
        )

    def unsealed(self, message):
        params, m = self.params, parse(message, [UPLOAD])
        return seal(K("secagg upload 2", params.id, m.sender, SEALING, m.series), m.index, m.body)

    def bundle(self, message):
        """Return the commitment and the encrypted shares in an upload's last message."""
        return shares.read_bundle(self.params, self.unsealed(message))[:2]
